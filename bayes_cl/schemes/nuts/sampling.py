"""Sampling to a set accuracy, by the cheapest way that reaches it.

    importance sampling → chains from the last draws → smaller steps, or a fresh start

With an ESS of 2,000 a mean's error is 0.022 sd, so 0.1 sd is 4.5 standard errors. Chains also
go on until 10% is 4 standard errors of each sd, in the model's own space.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bayes_cl.engines import nuts
from bayes_cl.engines.importance import importance_sample
from bayes_cl.engines.target import Target
from bayes_cl.errors import Doubt
from bayes_cl.models import Model
from bayes_cl.pasts import Earlier
from bayes_cl.posteriors import Particles, Posterior
from bayes_cl.posteriors.particles import systematic_resample
from bayes_cl.schemes.base import Info, Traits, reproducible, unkept_warnings
from bayes_cl.schemes.nuts.chains import STUCK_R_HAT, as_chains, run_chains, sampler_target
from bayes_cl.schemes.nuts.mixing import (
    MOST_R_HAT,
    Mixing,
    bulk_ess,
    folded_ess,
    judge_mixing,
    r_hat,
    sd_error,
)
from bayes_cl.schemes.nuts.starts import cold_start, warm_start
from bayes_cl.task import Task

WANTED_ESS = 2000
_MOST_WEIGHED = 500  # values. Beyond them a posterior is seldom near enough to a Gaussian.
_DISPERSION = 1.5  # of the starts, which must all lead to one mode
_RESAMPLED = 4096
_CHAINS = 8
_FIRST_DRAWS = 300  # of each chain
_MOST_DRAWS = 5000
_MOST_KEPT = 2000
_ACCEPTANCES = (0.9, 0.99)
_SD_ERROR = 0.025  # of each value's sd, as a share
_FOR_TAILS = 4  # times the ESS, at most: a value may have no variance at all


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """What `Auto` takes for a model of few values."""

    forgetting: float = 1.0

    @property
    def traits(self) -> Traits:
        return Traits(forgetting=self.forgetting, keeps_rows=True, row_latents="sampled")

    @reproducible
    def update(
        self,
        model: Model,
        prior: Posterior,
        tasks: Sequence[Task],
        seed: int,
        earlier: Earlier | None = None,
    ) -> tuple[Particles, Info]:
        target = sampler_target(model, prior, tasks, self.forgetting)
        warm = warm_start(target, earlier.draws, _CHAINS) if earlier else None
        doubts = unkept_warnings(self, prior)
        return _weighed(target, warm, doubts) or _chains(target, warm, doubts)


def _weighed(
    target: Target, warm: nuts.Launch | None, doubts: tuple[Doubt, ...]
) -> tuple[Particles, Info] | None:
    if target.layout.size > _MOST_WEIGHED or target.model.schema(target.tasks).local:
        return None
    launch = warm or nuts.plan_launch(target, _CHAINS // 2, searches=0)
    # Mirrored, as modes often are. A cold launch's starts already come in such pairs.
    z = launch.starts[launch.starts.norm(dim=1).topk(2).indices] if warm else launch.starts[::2]
    starts = launch.place(_DISPERSION * torch.cat([z, -z]))
    if (found := importance_sample(target, starts, launch.root, WANTED_ESS)) is None:
        return None
    weighed, k = found
    chosen = systematic_resample(weighed.log_weights.softmax(0), _RESAMPLED)
    flat = weighed.draws[chosen[torch.randperm(_RESAMPLED)]]
    return Particles(target.layout.unflatten(flat), flat.new_zeros(_RESAMPLED)), Info(
        f"{_RESAMPLED} draws by importance sampling",
        details={"sampler": "importance", "ess": round(weighed.ess), "pareto_k": round(k, 2)},
        warnings=doubts,
        note="keeps data",
    )


def _chains(
    target: Target, warm: nuts.Launch | None, doubts: tuple[Doubt, ...]
) -> tuple[Particles, Info]:
    """Each remedy is tried once: smaller steps for divergences, a fresh start for stuck chains."""
    launch = warm or cold_start(target, _CHAINS)
    acceptances = list(_ACCEPTANCES)
    more = partial(_shortfall, target)
    runs = 0
    while True:
        effort = nuts.Effort(_FIRST_DRAWS, acceptance=acceptances[0], more=more)
        sampled = run_chains(target, launch, effort)
        mixing = judge_mixing(target, sampled)
        runs += 1
        if mixing.r_hat >= STUCK_R_HAT and warm:
            launch = cold_start(target, _CHAINS)
            warm = None
        elif mixing.divergences and acceptances[1:]:
            del acceptances[0]
            launch = nuts.Launch.at(sampled.draws[:, -1], sampled.root)
        else:
            break
    kept = sampled.thinned(math.ceil(sampled.draws.shape[1] / _MOST_KEPT))
    return as_chains(target, kept), Info(
        f"{_CHAINS} chains of {kept.draws.shape[1]} draws by NUTS",
        details={
            "sampler": "NUTS",
            **mixing._asdict(),
            "runs": runs,
            "acceptance": acceptances[0],
            "start": "warm" if warm else "cold",
        },
        warnings=_doubts(mixing) + doubts,
        note="keeps data",
    )


def _shortfall(target: Target, draws: Tensor) -> int:
    """How many more transitions each chain needs; none if more would not help."""
    made = draws.shape[1]
    # A Gaussian's sd has the error of twice as many draws, but a skewed scale's has far more.
    ess = min(bulk_ess(draws), 2 * folded_ess(draws))
    if WANTED_ESS <= ess < _FOR_TAILS * WANTED_ESS and made < _MOST_DRAWS:
        by_sds = WANTED_ESS * (_SD_ERROR / sd_error(_constrained(target, draws))) ** 2
        ess = max(by_sds, ess / _FOR_TAILS)
    if ess >= WANTED_ESS and r_hat(draws) <= MOST_R_HAT:
        return 0
    wanted = max(1.2 * WANTED_ESS / max(ess, 1), 1.3) * made
    return 0 if wanted > 4 * _MOST_DRAWS else min(math.ceil(wanted), _MOST_DRAWS) - made


@torch.no_grad()
def _constrained(target: Target, draws: Tensor) -> Tensor:
    """(chains, draws, values), in the model's own space and with its deterministic sites."""
    theta = target.layout.unflatten(draws[..., : target.layout.size].flatten(0, 1))
    values = target.model.constrain(theta, [task.template() for task in target.tasks])
    return torch.cat([one.reshape(*draws.shape[:2], -1).double() for one in values.values()], 2)


def _doubts(mixing: Mixing) -> tuple[Doubt, ...]:
    """All that settings can do has been tried."""
    advice = "Reparameterise the model, as by non-centring a hierarchy or ordering a mixture"
    return tuple(fault.advising(advice) for fault in mixing.faults(WANTED_ESS // 2))
