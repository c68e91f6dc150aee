"""A past that is the rows themselves, which each update fits again under the declared prior."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from bayes_cl.models import Model
from bayes_cl.pasts.base import Account, Earlier, Lesson, Past, grown
from bayes_cl.pasts.carried import as_gaussian, discounted
from bayes_cl.pasts.coresets import Coreset
from bayes_cl.posteriors import Gaussian, Particles, Posterior
from bayes_cl.task import Task, count_rows, merge_by_head

_NEGLIGIBLE = 1e-3  # a row whose weight has faded below this is dropped


@dataclass(frozen=True, eq=False)
class Kept(Past):
    """Forgetting is exact here: it multiplies the rows' weights by γ.

    Attributes:
        rows: one task for each head and set of constants; or one in all, if they are dependent.
        base: the Gaussian that stands for any rows from before these. Mostly it covers no site.
    """

    rows: tuple[Task, ...] = ()
    base: Gaussian = field(default_factory=Gaussian)

    @classmethod
    def following(cls, past: Past) -> Self:
        if isinstance(past, Kept):
            return cls(past.posterior, past.held, past.rows, past.base)
        is_point = isinstance(past.posterior, Particles) and len(past.posterior) == 1
        base = Gaussian() if is_point else as_gaussian(past.posterior)
        return cls(past.posterior, past.held, base=base)

    def lesson(self, model: Model, tasks: Sequence[Task], forgetting: float) -> Lesson:
        if tasks[0].roles.dependence:  # it holds the kept rows too
            return Lesson(Gaussian(), tasks, earlier=Kept(self.posterior)._earlier((), 1.0))
        rows = grown(model, self.rows, tasks)
        old = [task.weighted(forgetting) for task in rows]
        prior = self._faded_base(model, [*old, *tasks], forgetting)
        return Lesson(prior, tasks, old, self._earlier(rows, forgetting), forgetting)

    def absorb(
        self, model: Model, lesson: Lesson, posterior: Posterior, coreset: Coreset | None
    ) -> tuple[Past, Account]:
        old = lesson.old if lesson.faded == 1 else map(_without_negligible, lesson.old)
        rows = merge_by_head([*old, *(task.copy() for task in lesson.new)])
        return Kept(posterior, lesson.held, tuple(rows), as_gaussian(lesson.prior)), Account()

    @property
    def stored(self) -> int:
        own = (task.roles.seen if task.roles.dependence else len(task) for task in self.rows)
        return count_rows(self.held) + sum(own)

    def _faded_base(self, model: Model, tasks: Sequence[Task], forgetting: float) -> Gaussian:
        """Over the entries that it had. Later ones have their declared priors."""
        if forgetting == 1 or not self.base.loc:
            return self.base
        base = model.grow(self.base, tasks)
        model = model.growing(base.layout, tasks)
        return discounted(model, base, tasks, forgetting).split(base.loc)[0]

    def _earlier(self, rows: Sequence[Task], forgetting: float) -> Earlier | None:
        """Draws are no start under a base that fades, or that lacks some of a site's entries."""
        draws = self.posterior
        if not isinstance(draws, Particles):
            return None
        whole = self.base.layout.items() <= draws.layout.items()
        if self.base.loc and not (whole and forgetting == 1):
            return None
        # A new group leaves a row's likelihood as it was, but a new class does not.
        pairs = zip(self.rows, rows, strict=True)
        absorbed = tuple(before if before.roles.classes else now for before, now in pairs)
        return Earlier(draws, absorbed, forgetting)


def _without_negligible(task: Task) -> Task:
    assert task.weights is not None
    return task[(task.weights > _NEGLIGIBLE).nonzero()[:, 0]]
