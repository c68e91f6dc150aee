"""The no-U-turn sampler (Hoffman and Gelman, 2014) as a scheme: each update samples

    past(θ) · p(D_t | θ)

where the past is the prior and the rows that are kept, or else a Gaussian fitted to the last draws.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from bayes_cl.engines import nuts
from bayes_cl.engines.target import Target
from bayes_cl.errors import InputError, require_count, require_positive
from bayes_cl.memory import require_memory
from bayes_cl.models import Model
from bayes_cl.pasts import Earlier
from bayes_cl.posteriors import Chains, Particles, Posterior
from bayes_cl.schemes.base import Info, Traits, reproducible, require_forgetting, unkept_warnings
from bayes_cl.schemes.nuts.chains import STUCK_R_HAT, as_chains, run_chains, sampler_target
from bayes_cl.schemes.nuts.mixing import LEAST_ESS, Mixing, judge_mixing
from bayes_cl.schemes.nuts.starts import cold_start, warm_start
from bayes_cl.task import Task


@dataclass(frozen=True, kw_only=True)
class NUTS:
    """Sample the target, starting from the last update's step size, mass matrix and positions.

    Attributes:
        draws: kept from each chain, after a warm-up that lasts until the mass matrix has settled.
        chains: how many. A torch model advances them as one batch.
        acceptance: what the step size aims at. Nearer to 1 is slower, with fewer divergences.
        keep_data: True refits on all the rows, or on those that `coresets.Weighted` leaves of them.
            False stores none, and takes the past to be the Gaussian with the last draws' moments.
        forgetting: γ in (0, 1]; each update starts from q^γ · p₀^(1−γ).
    """

    draws: int = 500
    chains: int = 8
    acceptance: float = 0.9
    keep_data: bool = True
    forgetting: float = 1.0

    def __post_init__(self) -> None:
        require_count(draws=self.draws, chains=self.chains)
        require_positive(acceptance=self.acceptance)
        require_forgetting(self.forgetting)
        if self.chains < 2 or self.draws < 10:
            raise InputError("NUTS needs 2 or more chains of 10 or more draws, to have an R-hat")
        if self.acceptance >= 1:
            raise InputError(f"acceptance must lie between 0 and 1, not {self.acceptance!r}")

    @property
    def traits(self) -> Traits:
        return Traits(forgetting=self.forgetting, keeps_rows=self.keep_data, row_latents="sampled")

    @reproducible
    def update(
        self,
        model: Model,
        prior: Posterior,
        tasks: Sequence[Task],
        seed: int,
        earlier: Earlier | None = None,
    ) -> tuple[Chains, Info]:
        target = sampler_target(model, prior, tasks, self.forgetting)
        count, size = self.chains * self.draws, target.layout.size
        purpose = f"{count:,} draws of {size:,} values"
        require_memory(purpose, 8 * count * size, "use fewer draws or chains", copies=12)
        sampled, mixing, start = self._sample(target, earlier.draws if earlier else prior)
        advice = "Try bcl.Learner(model), which draws longer and with smaller steps"
        doubts = tuple(fault.advising(advice) for fault in mixing.faults(LEAST_ESS))
        past_form = "the rows that are kept" if self.keep_data else "a Gaussian fitted to the past"
        return as_chains(target, sampled), Info(
            f"{self.chains} chains of {self.draws} draws, given {past_form}",
            details={
                **mixing._asdict(),
                "start": start,
                "warm_up": sampled.warm_up,
                "step_size": sampled.step_size,
                "keep_data": self.keep_data,
                "forgetting": self.forgetting,
            },
            warnings=doubts + unkept_warnings(self, prior),
            note="keeps data" if self.keep_data else "Gaussian past",
        )

    def _sample(self, target: Target, prior: Posterior) -> tuple[nuts.Sampled, Mixing, str]:
        """If the warm chains are stuck, all start afresh."""
        if isinstance(prior, Particles):
            launch = warm_start(target, prior, self.chains)
            sampled, mixing = self._run(target, launch)
            if mixing.r_hat < STUCK_R_HAT:
                return sampled, mixing, "warm"
        return *self._run(target, cold_start(target, self.chains)), "cold"

    def _run(self, target: Target, launch: nuts.Launch) -> tuple[nuts.Sampled, Mixing]:
        sampled = run_chains(target, launch, nuts.Effort(self.draws, acceptance=self.acceptance))
        return sampled, judge_mixing(target, sampled)
