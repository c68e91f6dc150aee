"""A past that is a belief alone: each posterior is the next prior, and the rows are gone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from bayes_cl.errors import InputError
from bayes_cl.models import Model
from bayes_cl.pasts.base import Account, Lesson, Past
from bayes_cl.pasts.coresets import Coreset
from bayes_cl.posteriors import Gaussian, Particles, Posterior, Sites
from bayes_cl.task import Task


@dataclass(frozen=True, eq=False)
class Carried(Past):
    """The scheme fades the belief itself, by `discounted`, since it may carry more than that sees.

    Attributes:
        anchors: what the last check noted of where the earlier rows were approximated.
    """

    anchors: Sites = field(default_factory=dict)

    @classmethod
    def following(cls, past: Past) -> Self:
        return past if isinstance(past, cls) else cls(past.posterior, past.held)

    def lesson(self, model: Model, tasks: Sequence[Task], forgetting: float) -> Lesson:
        return Lesson(self.posterior, tasks, anchors=self.anchors)

    def absorb(
        self, model: Model, lesson: Lesson, posterior: Posterior, coreset: Coreset | None
    ) -> tuple[Past, Account]:
        return Carried(posterior, lesson.held, lesson.anchors), Account()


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


def as_gaussian(belief: Posterior) -> Gaussian:
    """The Gaussian with the belief's moments. Too few particles give only its diagonal."""
    return belief.gaussian(full=belief.suffice) if isinstance(belief, Particles) else belief
