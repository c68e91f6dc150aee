"""Sequential Monte Carlo with adaptive tempering (Chopin, 2002; Del Moral et al., 2006).

    π_β(θ) ∝ past(θ) · p(D_t | θ)^β,    β from 0 to 1

Each stage raises β as far as the target ESS allows, resamples systematically, and moves the
particles under π_β. The mean weight of each stage is a factor of the evidence.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from bayes_cl.errors import DivergenceError, Doubt, InputError, require_count, require_positive
from bayes_cl.memory import require_memory
from bayes_cl.models import Model, Target
from bayes_cl.models.base import SMALL
from bayes_cl.posteriors import Gaussian, Particles, Posterior, Sites
from bayes_cl.posteriors.particles import systematic_resample
from bayes_cl.schemes.base import Info, Traits, reproducible, require_forgetting
from bayes_cl.schemes.shared.descent import OPTIONS, Descent
from bayes_cl.schemes.shared.past import Past, fitted_past, remembered, unkept_past
from bayes_cl.schemes.shared.tempering import ess_fraction, largest_power
from bayes_cl.schemes.smc.bridge import Bridge
from bayes_cl.schemes.smc.moves import move
from bayes_cl.task import Task

_MOST_STAGES = 500

Stage = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class SMC(Descent):
    """Reweight, resample and move.

    Attributes:
        particles: how many. By default 1,000, or 200 for part of a network.
        ess: the fraction of effective particles that each tempering stage aims at.
        moves: the most Hamiltonian transitions in a stage. They stop once the particles have mixed.
        keep_data: True moves under all the data so far, and is exact in the limit. False stores
            none, and takes the past to be the Gaussian with the previous particles' moments.
        select: the parameters of a module to sample, as in `from_module`. The others are fitted to
            the first task, with `epochs`, `batch_size` and `lr`, and then fixed. For a large
            network, by default the last layer.
        forgetting: γ in (0, 1]; each update starts from q^γ · p₀^(1−γ).
    """

    particles: int | None = None
    ess: float = 0.5
    moves: int = 8
    keep_data: bool = True
    select: str | tuple[str, ...] | None = None
    forgetting: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(particles=self.particles, moves=self.moves)
        require_positive(ess=self.ess)
        require_forgetting(self.forgetting)
        if self.ess >= 1 or (self.particles or 10) < 10:
            raise InputError("SMC needs 10 or more particles, and an ess fraction between 0 and 1")

    @property
    def traits(self) -> Traits:
        return Traits(
            forgetting=self.forgetting,
            keeps_rows=self.keep_data,
            row_latents=None,
            particles=self.particles,
            idle_options=self.idle_options,
        )

    @reproducible
    def update(
        self, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int
    ) -> tuple[Particles, Info]:
        select = self._selection(model, prior, tasks)
        count = self.particles or (200 if select else 1000)
        if isinstance(prior, Particles):
            count = len(prior)
        sampled = _restricted(model, select, {})
        size = sampled.layout(tasks).size
        require_memory(
            f"{count:,} particles of {size:,} values",
            8 * count * size,
            "use fewer, or select=",
            copies=12,
        )
        fixed = self._fixed_sites(model, sampled, prior, tasks)
        sampled = _restricted(model, select, fixed)
        values, past = (
            (dict(prior.values), prior.data) if isinstance(prior, Particles) else ({}, ())
        )
        base = unkept_past(model, prior, tasks, self.forgetting)
        if base.loc and isinstance(prior, Particles) and self.forgetting != 1:
            raise InputError("SMC cannot forget an earlier fit's Gaussian; use keep_data=False")
        stages: list[Stage] = []
        apart = sampled.factorises(tasks)  # heads that share no site are sampled apart
        for group in [[task] for task in tasks] if apart else [list(tasks)]:
            related = tuple(entry for entry in past if not apart or entry[0].head == group[0].head)
            own = {
                name: value
                for name, value in values.items()
                if not apart or name in sampled.layout(group)
            }
            first = (prior if isinstance(prior, Gaussian) else base).split(sampled.layout(group))[0]
            values |= self._absorb(sampled, first, own, related, group, count, stages)
            if self.keep_data:
                others = (entry for entry in past if entry not in related)
                past = (*others, *remembered(related, group, self.forgetting))
        uniform = next(iter(values.values())).new_zeros(count)
        kept = base if self.keep_data and base.loc else None
        posterior = Particles(values, uniform, fixed, past, base=kept)
        return posterior, self._info(posterior, stages, select, size)

    def idle_options(self, model: Model, tasks: Sequence[Task]) -> dict[str, str]:
        fits_a_part = self._selection(model, Gaussian(), tasks)
        return {} if fits_a_part else dict.fromkeys(OPTIONS, "every site is sampled, none fitted")

    def _absorb(
        self,
        model: Model,
        first: Gaussian,
        values: Sites,
        past: Past,
        tasks: list[Task],
        count: int,
        stages: list[Stage],
    ) -> Sites:
        if values and not self.keep_data:
            fitted = Particles(values, next(iter(values.values())).new_zeros(count))
            first = fitted_past(model, fitted, tasks, self.forgetting)
            values = {}
        # Each term of the target, with its power before and after. A new class changes the
        # likelihood of past rows, so that their old term fades out as their new one fades in.
        terms = []
        for task, power in past:
            widened = reduce(model.widen, tasks, task) if task.roles.classes else task
            if widened is not task:
                terms.append((task, power, 0.0))
            terms.append((widened, power * (widened is task), power * self.forgetting))
        every, *powers = zip(*terms, *((task, 0.0, 1.0) for task in tasks), strict=True)
        before, after = torch.tensor(powers, dtype=torch.float64)
        change = after - before
        bridge = Bridge(model, first, every, before, change, known=values.keys())
        particles = bridge.start(values, count)
        uniform = torch.full(
            (count,), -math.log(count), dtype=torch.float64, device=particles.device
        )
        power = 0.0
        step_size = bridge.step.layout.size**-0.25
        for _ in range(_MOST_STAGES):
            log_ratios = bridge.log_ratios(particles)
            rise = largest_power(log_ratios, uniform, self.ess, 1 - power)
            power = 1.0 if rise == 1 - power else power + rise
            particles = particles[systematic_resample((rise * log_ratios).softmax(0), count)]
            moved = move(
                bridge.at(power),
                particles,
                step_size,
                self.moves,
            )
            particles = moved.particles
            step_size = moved.step_size
            stages.append(
                {
                    "power": power,
                    "ess": count * ess_fraction(rise * log_ratios, uniform),
                    "log_evidence": float((rise * log_ratios + uniform).logsumexp(0)),
                    "acceptance": moved.acceptance,
                    "correlation": moved.correlation,
                    "gradients": moved.gradients,
                }
            )
            if power == 1:
                # Resampling leaves copies side by side, which would tie independent heads together.
                return bridge.step.layout.unflatten(particles[torch.randperm(count)])
        raise DivergenceError(
            f"SMC reached only power {power:.2g} in {_MOST_STAGES} stages; use narrower priors"
        )

    def _selection(self, model: Model, prior: Posterior, tasks: Sequence[Task]) -> Any:
        if self.select:
            model.require_network("SMC(select=…)")
        if isinstance(prior, Particles):
            return (self.select or "last") if prior.fixed and model.network else None
        large = model.anatomy(tasks).hidden_layers and model.layout(tasks).size > SMALL
        return self.select or ("last" if large else None)

    def _fixed_sites(
        self, model: Model, sampled: Model, prior: Posterior, tasks: Sequence[Task]
    ) -> Sites:
        fixed = prior.fixed if isinstance(prior, Particles) else {}
        names = [name for name in model.layout(tasks) if name not in sampled.layout(tasks)]
        if set(names) <= set(fixed):
            return fixed
        if fixed:
            raise InputError(
                "SMC: select must cover each head whole, "
                "since only the first task fits the fixed part"
            )
        point = self.descend(Target(model, Gaussian(), tasks))
        return {name: point[name] for name in names}

    def _info(self, posterior: Particles, stages: list[Stage], select: Any, size: int) -> Info:
        count = len(posterior)
        distinct = posterior.distinct
        doubts = []
        if distinct < count / 2:
            text = f"the particles have collapsed: {distinct} of {count} are distinct"
            doubts.append(Doubt(text, "collapsed", size=count / 2 / distinct))
        elif stages[-1]["correlation"] > 0.9 and size > 10:
            text = "the particles have probably collapsed: the moves hardly separate copies"
            doubts.append(Doubt(text, "collapsed"))
        notes = ["keeps data" if self.keep_data else "Gaussian past"]
        if posterior.fixed:
            notes.insert(0, "last layer only" if select == "last" else f"{select} only")
        exact = self.forgetting == 1 or not self.keep_data
        return Info(
            f"{count} particles, moved under "
            + ("all the data so far" if self.keep_data else "a Gaussian fitted to the past"),
            evidence=sum(stage["log_evidence"] for stage in stages) if exact else None,
            evidence_kind="SMC" if exact else None,
            details={
                "particles": count,
                "distinct": distinct,
                "keep_data": self.keep_data,
                "forgetting": self.forgetting,
                **{
                    name: [stage[name] for stage in stages]
                    for name in ("power", "ess", "acceptance", "correlation")
                },
                "gradients": sum(stage["gradients"] for stage in stages),
            },
            warnings=tuple(doubt.advising("Raise moves, or select less") for doubt in doubts),
            note=", ".join(notes),
        )


def _restricted(model: Model, select: Any, fixed: Sites) -> Model:
    return model.network.restricted(select, fixed) if select and model.network else model
