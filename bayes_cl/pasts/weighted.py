"""A past that is a few weighted rows. Those that go live on in the weights of the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self

from torch import Tensor

from bayes_cl.models import Model
from bayes_cl.pasts.base import Account, Lesson, Past
from bayes_cl.pasts.carried import as_gaussian
from bayes_cl.pasts.coresets import Coreset, Weighted
from bayes_cl.pasts.coresets.weighted import Summary, require_reducible
from bayes_cl.pasts.kept import Kept
from bayes_cl.posteriors import Posterior
from bayes_cl.task import Task


@dataclass(frozen=True, eq=False)
class WeightedRows(Kept):
    """Each update fits these rows and the new ones, and `coresets.Weighted` then reduces them.

    Attributes:
        errors: for each task of `rows`, the stand-ins (N, ·) for the errors of its reductions.
        error: their size at the last posterior, in nats.
    """

    errors: tuple[Tensor, ...] = ()
    error: float = 0.0

    @classmethod
    def following(cls, past: Past) -> Self:
        if isinstance(past, cls):
            return past
        kept = Kept.following(past)
        rows, errors = reduce(Summary.joined, kept.rows, Summary())
        return cls(kept.posterior, kept.held, rows, kept.base, errors)

    def lesson(self, model: Model, tasks: Sequence[Task], forgetting: float) -> Lesson:
        lesson = super().lesson(model, tasks, forgetting)
        require_reducible(model, lesson.tasks)
        return lesson

    def absorb(
        self, model: Model, lesson: Lesson, posterior: Posterior, coreset: Coreset | None
    ) -> tuple[Past, Account]:
        assert isinstance(coreset, Weighted)
        *others, last = lesson.new
        summary = Summary(tuple(lesson.old), tuple(lesson.faded * own for own in self.errors))
        summary = reduce(Summary.joined, others, summary)
        (rows, errors), accuracy = coreset.reduce(model, posterior, summary, last)
        past = WeightedRows(posterior, (), rows, as_gaussian(lesson.prior), errors, accuracy.error)
        return past, Account("weighted rows", accuracy.details(), accuracy.doubts(self.error))

    @property
    def carried(self) -> Posterior:
        return self.base

    @property
    def memory(self) -> tuple[Task, ...]:
        return self.rows
