"""Sequential Monte Carlo with adaptive tempering (Chopin, 2002; Del Moral et al., 2006).

    π_β(θ) ∝ past(θ) · p(D_t | θ)^β,    β from 0 to 1

Each stage raises β as far as the target ESS allows, resamples systematically, and moves the
particles under π_β. The mean weight of each stage is a factor of the evidence.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from bayes_cl.engines.target import Target
from bayes_cl.errors import DivergenceError, Doubt, InputError, require_count, require_positive
from bayes_cl.memory import require_memory
from bayes_cl.models import Model
from bayes_cl.models.base import SMALL
from bayes_cl.pasts import Earlier
from bayes_cl.pasts.carried import as_gaussian, discounted
from bayes_cl.posteriors import Gaussian, Particles, Posterior, Sites
from bayes_cl.posteriors.particles import systematic_resample
from bayes_cl.schemes.base import Info, Traits, reproducible, require_forgetting, unkept_warnings
from bayes_cl.schemes.shared.descent import OPTIONS, Descent
from bayes_cl.schemes.shared.tempering import ess_fraction, largest_power
from bayes_cl.schemes.smc.bridge import Bridge, Term
from bayes_cl.schemes.smc.moves import move
from bayes_cl.schemes.smc.series import SERIES_PARTICLES, Follower, Stage
from bayes_cl.task import Task

_MOST_STAGES = 500


@dataclass(frozen=True, kw_only=True)
class SMC(Descent):
    """Reweight, resample and move.

    Attributes:
        particles: how many. By default 1,000; or 200 for part of a network, and 2,048 for a series.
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
        self,
        model: Model,
        prior: Posterior,
        tasks: Sequence[Task],
        seed: int,
        earlier: Earlier | None = None,
    ) -> tuple[Particles, Info]:
        last = earlier.draws if earlier else prior
        if model.series and self.keep_data:
            return self._follow(model, last, tasks)
        select = self._selection(model, last, tasks)
        count = self.particles or (200 if select else 1000)
        if isinstance(last, Particles):
            count = len(last)
        sampled = _restricted(model, select, {})
        size = sampled.layout(tasks).size
        require_memory(
            f"{count:,} particles of {size:,} values",
            8 * count * size,
            "use fewer, or select=",
            copies=12,
        )
        fixed = self._fixed_sites(model, sampled, last, tasks)
        sampled = _restricted(model, select, fixed)
        values = dict(last.values) if isinstance(last, Particles) else {}
        stages: list[Stage] = []
        for terms in _independent(sampled, _terms(tasks, earlier)):
            group = [term.task for term in terms]
            sites = sampled.layout(group) if sampled.factorises(tasks) else values
            own = {name: values[name] for name in values if name in sites}
            first = (
                prior.split(sampled.layout(group))[0]
                if isinstance(prior, Gaussian)
                else (as_gaussian(Particles(own, prior.log_weights)) if own else Gaussian())
            )
            first = discounted(sampled, first, group, self.forgetting)
            near = earlier.draws if earlier and sampled.schema(group).dependence else None
            start = own if earlier and near is None else {}
            bridge = Bridge(sampled, first, terms, start.keys(), near)
            values |= self._temper(bridge, start, count, stages)
        posterior = Particles(values, next(iter(values.values())).new_zeros(count), fixed)
        info = self._info(posterior, stages, select, size)
        return posterior, replace(info, warnings=info.warnings + unkept_warnings(self, prior))

    def idle_options(self, model: Model, tasks: Sequence[Task]) -> dict[str, str]:
        fits_a_part = self._selection(model, Gaussian(), tasks)
        return {} if fits_a_part else dict.fromkeys(OPTIONS, "every site is sampled, none fitted")

    def _follow(
        self, model: Model, last: Posterior, tasks: Sequence[Task]
    ) -> tuple[Particles, Info]:
        self._selection(model, last, tasks)  # refuses a choice of layers
        [task] = tasks
        follower = Follower(model, task, last, self.forgetting)
        count = self.particles or SERIES_PARTICLES
        posterior, evidence, stages = follower.follow(count, self.ess, self.moves)
        doubts = []
        if (left := max((stage["correlation"] for stage in stages), default=0)) > 0.5:
            text = (
                f"the particles have not mixed: moves left a correlation of {left:.2f}. Raise "
                "moves, or use NUTS()"
            )
            doubts.append(Doubt(text, "collapsed", size=2 * left))
        each = {name: [stage[name] for stage in stages] for name in (stages[0] if stages else ())}
        return posterior, Info(
            f"{len(posterior)} particles, each with a filter, moved under the whole series",
            evidence=evidence,
            evidence_kind=None if evidence is None else "SMC",
            details={"effective": round(posterior.ess), "forgetting": self.forgetting, **each},
            warnings=tuple(doubts),
            note="keeps data",
        )

    def _temper(self, bridge: Bridge, values: Sites, count: int, stages: list[Stage]) -> Sites:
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
            moved = move(bridge.at(power), particles, step_size, self.moves, last=power == 1)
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
        return Info(
            f"{count} particles, moved under "
            + ("all the data so far" if self.keep_data else "a Gaussian fitted to the past"),
            evidence=sum(stage["log_evidence"] for stage in stages),
            evidence_kind="SMC",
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


def _terms(tasks: Sequence[Task], earlier: Earlier | None) -> list[Term]:
    """A new class changes the likelihood of old rows: one term fades out as the other fades in."""
    if earlier is None:
        return [Term(task, 0.0, 1.0) for task in tasks]
    terms = []
    for before, now in zip(earlier.rows, tasks, strict=False):
        if before.roles.classes == now.roles.classes:
            terms.append(Term(before, 1.0, earlier.forgetting))
        else:
            terms += [Term(before, 1.0, 0.0), Term(now, 0.0, 1.0)]
    return terms + _terms(tasks[len(earlier.rows) :], None)


def _independent(model: Model, terms: list[Term]) -> list[list[Term]]:
    """Heads that share no site are sampled apart, and only if their terms change."""
    if not model.factorises([term.task for term in terms]):
        return [terms]
    heads = dict.fromkeys(term.task.head for term in terms if term.before != term.after)
    return [[term for term in terms if term.task.head == head] for head in heads]


def _restricted(model: Model, select: Any, fixed: Sites) -> Model:
    return model.network.restricted(select, fixed) if select and model.network else model
