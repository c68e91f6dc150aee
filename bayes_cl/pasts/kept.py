"""A past that is the rows themselves, which each update fits again under the declared prior."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from bayes_cl.models import Model
from bayes_cl.pasts.base import Account, Earlier, Lesson, Past, grown
from bayes_cl.pasts.carried import as_gaussian, discounted
from bayes_cl.pasts.coresets import Coreset
from bayes_cl.posteriors import Gaussian, Particles, Posterior
from bayes_cl.task import Task, count_rows, merge_by_head

_NEGLIGIBLE = 1e-3  # a row whose weight has faded below this is dropped
MIXED = -1  # the origin of a row that may stand for those of several updates
_ORIGIN = "(origin)"


@dataclass(frozen=True, eq=False)
class Kept(Past):
    """Forgetting is exact here: it multiplies the rows' weights by γ.

    Attributes:
        rows: one task for each head and set of constants; or one in all, if they are dependent.
        base: the Gaussian that stands for any rows from before these. Mostly it covers no site.
        origins: for each task of `rows`, the update (N,) that gave each row; or none, if unknown.
    """

    rows: tuple[Task, ...] = ()
    base: Gaussian = field(default_factory=Gaussian)
    origins: tuple[Tensor, ...] = field(default=(), kw_only=True)

    @classmethod
    def following(cls, past: Past) -> Self:
        if isinstance(past, Kept):
            return cls(past.posterior, past.held, past.rows, past.base, origins=past.origins)
        is_point = isinstance(past.posterior, Particles) and len(past.posterior) == 1
        base = Gaussian() if is_point else as_gaussian(past.posterior)
        return cls(past.posterior, past.held, base=base)

    def lesson(self, model: Model, tasks: Sequence[Task], forgetting: float) -> Lesson:
        if any(task.roles.dependence for task in tasks):  # it holds the kept rows too
            return Lesson(Gaussian(), tasks, earlier=Kept(self.posterior)._earlier((), 1.0))
        rows = grown(model, self.rows, tasks)
        old = [task.weighted(forgetting) for task in rows]
        prior = self._faded_base(model, [*old, *tasks], forgetting)
        earlier = self._earlier(rows, forgetting)
        return Lesson(prior, tasks, old, earlier, forgetting, last=self.posterior)

    def absorb(
        self, model: Model, lesson: Lesson, posterior: Posterior, coreset: Coreset | None
    ) -> tuple[Past, Account]:
        base, number = as_gaussian(lesson.prior), lesson.turn.number
        if lesson.new and lesson.new[0].roles.dependence:
            origins = torch.full((lesson.new[0].roles.seen,), number)
            for known in self._origins()[:1]:
                origins[: len(known)] = known[: len(origins)]
            rows = (lesson.new[0].copy(),)
            return Kept(posterior, lesson.held, rows, base, origins=(origins,)), Account()
        old = [*map(_tagged, lesson.old, self._origins())]
        old = old if lesson.faded == 1 else [*map(_without_negligible, old)]
        new = [_tagged(task[:].copy(), torch.full((len(task),), number)) for task in lesson.new]
        return Kept(posterior, lesson.held, base=base)._with_tagged([*old, *new]), Account()

    @property
    def apart(self) -> set[int]:
        return {one for origins in self.origins for one in origins.unique().tolist()} - {MIXED}

    def chosen(self, numbers: Mapping[int, int]) -> Self:
        """With only the rows of these updates, under these new numbers. `posterior` is stale."""
        tasks = []
        for task, origins in zip(self.rows, self._origins(), strict=True):
            origins, places = renumbered(origins, numbers)
            tasks.append(_tagged(task, origins)[places])
        return self._with_tagged(tasks)

    def without_dependent(self, remove: Callable[[Task, Tensor], Task], update: int) -> Self:
        """`remove` takes all the rows, and which of them (N,) are to go or to become missing."""
        [origins] = self.origins
        if (gone := origins == update).all():
            return replace(self, rows=(), origins=())
        rows = remove(self.rows[0], gone)
        left = origins.masked_fill(gone, MIXED) if _count(rows) == len(gone) else origins[~gone]
        return replace(self, rows=(rows,), origins=(left,))

    def joined(self, other: Self) -> Self:
        """With another's rows, whose plates must be as these are. `posterior` is stale."""
        tasks = [*self.rows, *other.rows]
        return self._with_tagged([*map(_tagged, tasks, [*self._origins(), *other._origins()])])

    def _origins(self) -> tuple[Tensor, ...]:
        return self.origins or tuple(torch.full((_count(task),), MIXED) for task in self.rows)

    def _with_tagged(self, tasks: Sequence[Task]) -> Self:
        tasks = merge_by_head(tasks)
        rows = ({name: one.rows[name] for name in one.rows if name != _ORIGIN} for one in tasks)
        return replace(
            self,
            rows=tuple(task.replace(rows=own) for task, own in zip(tasks, rows, strict=True)),
            origins=tuple(task.rows[_ORIGIN].cpu() for task in tasks),
        )

    @property
    def stored(self) -> int:
        return count_rows(self.held) + sum(map(_count, self.rows))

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


def renumbered(origins: Tensor, numbers: Mapping[int, int]) -> tuple[Tensor, Tensor]:
    """The origins (N,) under new numbers, and the places of those that have one."""
    distinct, kinds = origins.unique(return_inverse=True)
    own = [numbers.get(one, MIXED - 1) for one in distinct.tolist()]
    origins = torch.tensor(own, dtype=torch.long)[kinds]
    return origins, (origins >= MIXED).nonzero()[:, 0]


def _count(task: Task) -> int:
    return task.roles.seen if task.roles.dependence else len(task)


def _tagged(task: Task, origins: Tensor) -> Task:
    """With a column that follows its rows as they are chosen and merged."""
    like = next(iter(task.rows.values()))
    return task.replace(rows=task.rows | {_ORIGIN: origins.to(like.device)})


def _without_negligible(task: Task) -> Task:
    assert task.weights is not None
    return task[(task.weights > _NEGLIGIBLE).nonzero()[:, 0]]
