"""The truth about a target: its closed form, or NUTS if the chains pass their checks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from bayes_cl.diagnostics.auditing import gaps
from bayes_cl.diagnostics.auditing.beliefs import Belief, Evaluator, Summary
from bayes_cl.engines import nuts
from bayes_cl.engines.target import Target
from bayes_cl.posteriors import Full, Gaussian, Posterior
from bayes_cl.randomness import seeded
from bayes_cl.schemes.nuts import mixing
from bayes_cl.schemes.nuts.mixing import LEAST_ESS, MOST_R_HAT

_HOPELESS_R_HAT = 1.3
_FEW_VALUES = 30
_REPLICATES = 40
_BLOCKS = 10


@dataclass(frozen=True)
class Checks:
    """The worst R-hat and the least bulk or tail ESS. A closed form has none."""

    r_hat: float = math.nan
    ess: float = math.nan
    divergences: int | None = None

    @property
    def problem(self) -> str:
        """Why the draws are not to be trusted, or nothing."""
        failures = [
            f"R-hat is {self.r_hat:.3f}" * (self.r_hat > MOST_R_HAT),
            f"ESS is {self.ess:.0f}" * (self.ess < LEAST_ESS),
            f"{self.divergences} transitions diverged" * bool(self.divergences),
        ]
        return ", ".join(filter(None, failures))


@dataclass(eq=False)
class Reference:
    posterior: Posterior
    belief: Belief
    parameters: bool  # whether the parameters are judged, or the predictions alone
    checks: Checks = Checks()
    chains: int = 0  # none for a closed form
    log_evidence: float = math.nan
    evidence_floor: float = 0.0
    _particle_floors: dict[int, gaps.Gaps] = field(default_factory=dict)

    def copies(self) -> Iterator[Summary]:
        """Block-bootstrap copies of the chains, which keep their autocorrelation.

        A closed form has none.
        """
        if self.chains:
            blocks = np.array_split(np.arange(len(self.belief.theta)), self.chains * _BLOCKS)
            choices = np.random.default_rng(0).integers(
                len(blocks), size=(_REPLICATES, len(blocks))
            )
            yield from self.belief.resampled(
                [np.concatenate([blocks[index] for index in own]) for own in choices]
            )

    @cached_property
    def floors(self) -> list[gaps.Gaps]:
        """What an exact posterior would show against this reference.

        A copy plays the reference's part.
        """
        found = (gaps.gaps(self.belief.summary, copy, self.parameters) for copy in self.copies())
        return [gaps.floor(found)] if self.chains else []

    def particle_floor(self, count: int) -> gaps.Gaps:
        """What `count` independent, exact draws would show."""
        if count not in self._particle_floors:
            picks = np.random.default_rng(1).integers(
                len(self.belief.theta), size=(_REPLICATES, count)
            )
            found = (
                gaps.gaps(own, self.belief.summary, self.parameters)
                for own in self.belief.resampled(list(picks))
            )
            self._particle_floors[count] = gaps.floor(found)
        return self._particle_floors[count]


def reference(
    target: Target,
    evaluator: Evaluator,
    parameters: bool,
    chains: int,
    draws: int | None,
    whole: bool,
    keep: Callable[[int, Callable[[], tuple[Tensor, int]]], tuple[Tensor, int]],
) -> Reference:
    """A run that fails narrowly is made once more, longer and with smaller steps.

    The `whole` posterior also gets its evidence, and a wider search for modes than a step from one
    Gaussian needs. Each run is made through `keep`, under its thinning.
    """
    small = target.model.is_small(target.tasks)
    if small and target.is_gaussian():
        mode = target.mode()[0]
        precision, jitter = Full(target.precision(mode)).repaired()
        if not jitter:  # else the posterior is improper, which NUTS will show
            exact = Gaussian.from_flat(target.layout, mode, precision)
            log_evidence = float(target.log_prob(mode[None])) - exact.log_normaliser
            joined = target.model.growth.join_belief(exact)
            return Reference(
                joined, evaluator.belief(joined), parameters, log_evidence=log_evidence
            )
    searches = _count_searches(target.layout.size, whole) if small and parameters else 0
    seed = int(torch.randint(2**31, ()))

    @cache
    def launch() -> nuts.Launch:
        with seeded(seed):
            return nuts.plan_launch(target, chains, searches)

    def sample(effort: nuts.Effort) -> tuple[Tensor, int]:
        with seeded(seed + effort.thinning):
            sampled = nuts.sample(target, launch(), effort)
        return sampled.draws, int(sampled.divergences.sum())

    compiled = nuts.is_compiled(target)
    effort = nuts.Effort(draws or (1000 if compiled else 400), acceptance=0.9 if compiled else 0.8)
    for _ in range(2):
        flat, divergences = keep(effort.thinning, partial(sample, effort))
        flat = flat.to(target.model.device)
        theta = target.model.growth.join(target.layout.unflatten(flat))
        posterior = evaluator.particles(evaluator.layout.flatten(theta))
        belief = evaluator.belief(posterior)
        checks = _check(belief, chains, divergences, parameters)
        if not checks.problem or checks.r_hat > _HOPELESS_R_HAT:
            break
        effort = nuts.Effort(
            effort.draws, 8 if compiled else 2, 0.99 if divergences else effort.acceptance
        )
    found = (
        _bridge(target, flat) if whole and parameters and not checks.problem else (math.nan, 0.0)
    )
    return Reference(posterior, belief, parameters, checks, chains, *found)


def _count_searches(size: int, whole: bool) -> int:
    """Among many values a climb takes hundreds of steps, and a few random ones cover little."""
    if size <= _FEW_VALUES:
        return 8 if whole else 2
    return 2 if whole else 1


def _check(belief: Belief, chains: int, divergences: int, parameters: bool) -> Checks:
    """A network's chains need only agree on predictions: its weights have many equivalent modes."""
    means = belief.forecasts.mean[:, np.isfinite(gaps.spread(belief.forecasts.mean))]
    draws = (
        belief.theta
        if parameters or not means.size
        else means[:, :: math.ceil(means.shape[1] / 32)]
    )
    by_chain = torch.as_tensor(draws).reshape(chains, -1, draws.shape[1])
    ess = min(mixing.bulk_ess(by_chain), mixing.tail_ess(by_chain))
    return Checks(mixing.r_hat(by_chain), ess, divergences)


@torch.no_grad()
def _bridge(target: Target, chains: Tensor) -> tuple[float, float]:
    """log ∫ target and its noise floor, by optimal bridge sampling (Meng and Wong, 1996).

    The first half of each chain fits a Gaussian g, and the second is bridged with as many draws of
    g. With r = log target − log g, log Z solves  E_g σ(r − log Z) = E_target σ(log Z − r).
    """
    from scipy.optimize import brentq

    layout = target.layout
    (first, second) = (half.flatten(0, 1) for half in chains.tensor_split(2, 1))
    covariance = Full(torch.atleast_2d(first.double().T.cov())).repaired()[0].matrix
    proposal = Gaussian.from_flat(layout, first.mean(0), Full.from_covariance(covariance))
    proposed, sampled = (
        (target.log_prob(flat).double() - proposal.log_prob(layout.unflatten(flat)))
        .nan_to_num(-1e30)
        .numpy(force=True)
        for flat in (layout.flatten(proposal.sample(len(second))), second)
    )
    middle = np.median(sampled)
    reach = 50 + 2 * np.ptp(sampled) + abs(proposed.max() - np.median(sampled))
    log_z = brentq(
        lambda z: expit(proposed - z).mean() - expit(z - sampled).mean(),
        middle - reach,
        middle + reach,
    )
    left = expit(proposed - log_z)
    right = expit(log_z - sampled)
    effective = float(mixing.ess(torch.from_numpy(right).reshape(len(chains), -1, 1)))
    return float(log_z), 2.6 * math.sqrt(
        left.var() / len(left) + right.var() / effective
    ) / right.mean()
