"""A past that is a belief alone: each posterior is the next prior, and the rows are gone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from bayes_cl.errors import InputError
from bayes_cl.models import Density, Model
from bayes_cl.pasts.base import Account, Lesson, Past
from bayes_cl.pasts.coresets import Coreset
from bayes_cl.posteriors import Gaussian, Particles, Posterior, Sites
from bayes_cl.task import Task, count_rows

_FEW_ROWS = 8


@dataclass(frozen=True, eq=False)
class Step:
    """One update, whose factor is the ratio of the beliefs on either side of it.

    Attributes:
        templates: made-up rows like its own.
        after: None while it is the next step's `before`, or else the posterior.
        earlier: the learner's templates before it, if it brought a head or groups.
    """

    update: int
    templates: tuple[Task, ...]
    before: Posterior
    after: Posterior | None = None
    earlier: tuple[Task, ...] | None = None


@dataclass(frozen=True, eq=False)
class Carried(Past):
    """The scheme fades the belief itself, by `discounted`, since it may carry more than that sees.

    Attributes:
        anchors: what the last check noted of where the earlier rows were approximated.
        trail: the latest updates.
    """

    anchors: Sites = field(default_factory=dict)
    trail: tuple[Step, ...] = ()

    @classmethod
    def following(cls, past: Past) -> Self:
        return past if isinstance(past, cls) else cls(past.posterior, past.held)

    def lesson(self, model: Model, tasks: Sequence[Task], forgetting: float) -> Lesson:
        return Lesson(self.posterior, tasks, anchors=self.anchors)

    def absorb(
        self, model: Model, lesson: Lesson, posterior: Posterior, coreset: Coreset | None
    ) -> tuple[Past, Account]:
        turn = lesson.turn
        trail: tuple[Step, ...] = ()
        is_legible = count_rows(lesson.new) < min(posterior.layout.size, _FEW_ROWS)
        # The steps on either side of this one would give its factor away too.
        if turn.window and turn.template is not None and not (turn.is_discreet and is_legible):
            earlier = None if self.posterior.layout == posterior.layout else turn.earlier
            step = Step(turn.number, (turn.template,), _brief(self.posterior), None, earlier)
            trail = (*self.trail, step)[-turn.window :]
        return Carried(posterior, lesson.held, lesson.anchors, trail), Account()

    @property
    def apart(self) -> set[int]:
        return {step.update for step in self.trail}

    @property
    def steps(self) -> tuple[Step, ...]:
        """The trail, with each `after` filled in."""
        afters = [*(step.before for step in self.trail[1:]), _brief(self.posterior)]
        return tuple(
            replace(step, after=after) if step.after is None else step
            for step, after in zip(self.trail, afters, strict=False)
        )


def _brief(belief: Posterior) -> Posterior:
    """All that the next update takes from it."""
    return as_gaussian(belief) if isinstance(belief, Particles) and len(belief) > 1 else belief


def discounted(
    model: Model, prior: Posterior, tasks: Sequence[Task], forgetting: float
) -> Gaussian:
    """This update's prior: q^γ · p₀^(1−γ), with new sites under their declared Gaussian priors."""
    if not isinstance(prior, Gaussian):
        raise InputError("this scheme carries a Gaussian, but the prior is a set of particles")
    if forgetting != 1:
        # Another head's sites in the same block are drawn to their marginals, and so stay as wide.
        others = {name: loc for name, loc in prior.loc.items() if name not in model.layout(tasks)}
        marginals = Gaussian.from_diagonal(
            others, {name: 1 / prior.variance[name] for name in others}
        )
        prior = prior.forget(forgetting, model.gaussian_prior(tasks) | marginals)
    return model.extend(prior, tasks)


def density_after(
    model: Model, belief: Gaussian, tasks: Sequence[Task], forgetting: float = 1.0
) -> Density:
    """That of an update on these tasks, over the blocks that they touch, with grown sites split."""
    belief = model.grow(belief, tasks)
    model = model.growing(belief.layout, tasks)
    touched = belief.split(model.layout(tasks))[0]
    return Density(model, discounted(model, touched, tasks, forgetting), tasks)


def as_gaussian(belief: Posterior) -> Gaussian:
    """The Gaussian with the belief's moments. Too few particles give only its diagonal."""
    return belief.gaussian(full=belief.suffice) if isinstance(belief, Particles) else belief
