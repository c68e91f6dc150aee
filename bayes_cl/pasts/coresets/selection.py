"""Keeping some rows of each task as they are, for any scheme.

With memory C_t, the carried posterior absorbs (D_t ∪ C_{t-1}) \\ C_t, and predictions refine it on
C_t. So every row counts exactly once: when it is passed over, or when it is evicted.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayes_cl.errors import InputError, require_choice, require_count
from bayes_cl.task import Task, count_rows


@dataclass(frozen=True)
class Coreset:
    """A memory policy. A subclass supplies `select`.

    Attributes:
        size: rows kept from each task.
        budget: instead, rows kept in all. Tasks share it equally; older ones drop their last picks.
            Once they outnumber it, a uniform sample of them keeps one row each.
        refine: "all" refines on the whole memory; "head" on the rows of the head that predicts.
        scheme: other settings of the learner's scheme, to refine with.
    """

    size: int | None = None
    _: KW_ONLY
    budget: int | None = None
    refine: str = "all"
    scheme: Any = None

    def __post_init__(self) -> None:
        if (self.size is None) == (self.budget is None):
            raise InputError(
                "a coreset needs either a size for each task or a total budget, and not both"
            )
        require_count(size=self.size, budget=self.budget)
        require_choice("refine", self.refine, "all", "head")

    def select(self, x: Tensor, y: Tensor, count: int) -> Any:
        """The indices of `count` distinct rows, most valuable first.

        Several named inputs come side by side in `x`, and several outcomes in `y`.
        """
        raise NotImplementedError

    def withhold(self, memory: Sequence[Task], task: Task) -> tuple[tuple[Task, ...], list[Task]]:
        """The new memory, with an entry for each task so far, and the rows that it lets go."""
        shares = self._shares(memory, len(task))
        task = task[:]  # a streamed task is read once
        chosen = self._checked_selection(task, min(shares[-1], len(task)))
        passed = torch.ones(len(task), dtype=torch.bool).index_fill_(0, chosen, False)
        old = list(zip(memory, shares, strict=False))
        kept = (*(rows[torch.arange(min(share, len(rows)))] for rows, share in old), task[chosen])
        return kept, [task[passed.nonzero()[:, 0]], *(rows[share:] for rows, share in old)]

    def _shares(self, memory: Sequence[Task], offered: int) -> list[int]:
        """How many rows each task may keep, the new one last. No share ever has to grow."""
        tasks, budget = len(memory) + 1, self.budget
        if budget is None:
            return [self.size or 0] * tasks
        if tasks <= budget:  # the remainder goes to the oldest
            return [budget // tasks + (index < budget % tasks) for index in range(tasks)]
        # Reservoir sampling (Vitter, 1985): each task has a place with the chance budget / tasks.
        holders = [index for index, rows in enumerate(memory) if len(rows)][:budget]
        if (place := int(torch.randint(tasks, ()))) < budget:
            holders[place : place + 1] = [tasks - 1]
        return torch.tensor(holders, dtype=torch.long).bincount(minlength=tasks).tolist()

    def _checked_selection(self, task: Task, count: int) -> Tensor:
        if count == 0:
            return torch.zeros(0, dtype=torch.long)
        chosen = torch.as_tensor(self.select(task.x, task.y, count)).cpu()
        whole = chosen.dim() == 1 and not chosen.is_floating_point() and chosen.dtype != torch.bool
        if not (
            whole
            and len(chosen) == len(chosen.unique()) == count
            and 0 <= chosen.min() <= chosen.max() < len(task)
        ):
            raise InputError(
                f"the coreset's selector must return {count} distinct row indices below {len(task)}"
            )
        return chosen.long()


@dataclass(frozen=True)
class Random(Coreset):
    """A uniform sample of each task."""

    def select(self, x: Tensor, y: Tensor, count: int) -> Tensor:
        return torch.randperm(len(x))[:count]


@dataclass(frozen=True)
class Reservoir(Random):
    """A uniform sample of `budget` rows of the whole stream, however it is cut (Vitter, 1985)."""

    size: None = field(default=None, init=False, repr=False)
    budget: int = 200

    def withhold(self, memory: Sequence[Task], task: Task) -> tuple[tuple[Task, ...], list[Task]]:
        """Empty entries go, but for the last, whose `seen` counts the rows of every head."""
        (*old, new), released = super().withhold(memory, task)
        roles = replace(new.roles, seen=_seen(memory) + len(task))
        return (*filter(len, old), new.replace(roles=roles)), released

    def _shares(self, memory: Sequence[Task], offered: int) -> list[int]:
        held = torch.tensor([len(rows) for rows in memory], dtype=torch.long)
        room = min(self.budget, int(held.sum()) + offered)
        random = np.random.default_rng(int(torch.randint(2**62, ())))
        new = int(random.hypergeometric(offered, _seen(memory), room))
        new = max(new, room - int(held.sum()))  # if another policy had kept fewer
        owners = torch.repeat_interleave(held)[torch.randperm(int(held.sum()))[: room - new]]
        return [*owners.bincount(minlength=len(memory)).tolist(), new]


def _seen(memory: Sequence[Task]) -> int:
    return max(memory[-1].roles.seen, count_rows(memory)) if memory else 0


@dataclass(frozen=True)
class KCenter(Coreset):
    """Greedy k-center (Gonzalez, 1985): a random row, then the input farthest from those chosen."""

    def select(self, x: Tensor, y: Tensor, count: int) -> Tensor:
        points = (x if x.numel() else y.nan_to_num()).reshape(len(x), -1)  # there may be no inputs
        points = points.to(torch.promote_types(points.dtype, torch.float32))
        points = points - points.mean(0)  # or a large offset would swamp the distances below
        norms = points.square().sum(1)
        nearest = torch.full_like(norms, torch.inf)
        chosen = [int(torch.randint(len(x), ()))]
        while len(chosen) < count:
            nearest = nearest.minimum(norms + norms[chosen[-1]] - 2 * (points @ points[chosen[-1]]))
            nearest[chosen[-1]] = -torch.inf
            chosen.append(int(nearest.argmax()))
        return torch.tensor(chosen)


@dataclass(frozen=True, kw_only=True)
class Custom(Coreset):
    """Your own `selector(x, y, count)`, which returns row indices, most valuable first."""

    selector: Callable[[Tensor, Tensor, int], Any]

    def select(self, x: Tensor, y: Tensor, count: int) -> Any:
        return self.selector(x, y, count)
