"""The rows that are stored, each with two weights: in the reserve, and among the working rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bayes_cl.pasts.coresets.reduction import STAND_INS
from bayes_cl.task import Task, count_rows, even_sizes, merge_by_head

WEIGHT, WORKING, ORIGIN, ERRORS = 0, 1, 2, slice(3, None)  # the columns of a ledger


@dataclass(frozen=True, eq=False)
class Reserve:
    """One task for each head and set of constants.

    In place of weights a task has a ledger (N, 3 + STAND_INS), which follows its rows when they are
    chosen, faded or merged: the two weights, the update that gave the row, and the stand-ins for
    the errors of past reductions.
    """

    tasks: tuple[Task, ...] = ()

    @classmethod
    def of(
        cls,
        tasks: Sequence[Task],
        working: Sequence[Tensor] = (),
        errors: Sequence[Tensor] = (),
        origins: Sequence[Tensor] | int = -1,
    ) -> Reserve:
        """Unless told otherwise, all these rows work, and they have no error."""
        entered = []
        for index, task in enumerate(task[:] for task in tasks):  # a streamed task is read once
            ledger = torch.zeros(len(task), 3 + STAND_INS, dtype=torch.float64)
            ledger[:, WEIGHT] = 1 if task.weights is None else task.weights
            ledger[:, WORKING] = working[index] if working else ledger[:, WEIGHT]
            ledger[:, ORIGIN] = origins if isinstance(origins, int) else origins[index]
            ledger[:, ERRORS] = errors[index] if errors else 0
            entered.append(task.replace(weights=ledger))
        return cls(tuple(merge_by_head(entered)))

    def __len__(self) -> int:
        return count_rows(self.tasks)

    def __add__(self, other: Reserve) -> Reserve:
        """In memory of its own, and without rows that have no weight."""
        both = Reserve(tuple(merge_by_head([*self.tasks, *other.tasks])))
        return both.with_ledger(both.ledger)

    def faded(self, factor: float) -> Reserve:
        factors = torch.full((3 + STAND_INS,), factor, dtype=torch.float64)
        factors[ORIGIN] = 1
        return Reserve(tuple(task.replace(weights=factors * _ledger(task)) for task in self.tasks))

    @cached_property
    def ledger(self) -> Tensor:
        none = torch.zeros(0, 3 + STAND_INS, dtype=torch.float64)
        return torch.cat([none, *map(_ledger, self.tasks)])

    def column(self, which: int | slice) -> tuple[Tensor, ...]:
        return tuple(_ledger(task)[:, which].clone() for task in self.tasks)

    def rows(self, which: int) -> tuple[Task, ...]:
        """Plain tasks, with the rows that have a weight in this column."""
        pairs = zip(self.tasks, self.column(which), strict=True)
        return tuple(
            task.replace(weights=own)[own.nonzero()[:, 0]] for task, own in pairs if own.any()
        )

    def take(self, chosen: Tensor) -> Reserve:
        """The rows at these places, which ascend."""
        tasks, start = [], 0
        for task in self.tasks:
            own = chosen[(start <= chosen) & (chosen < start + len(task))] - start
            tasks += [task[own]] if len(own) else []
            start += len(task)
        return Reserve(tuple(tasks))

    def with_ledger(self, ledger: Tensor) -> Reserve:
        """A row that it leaves with neither weight goes."""
        parts = zip(self.tasks, ledger.split([*map(len, self.tasks)]), strict=True)
        entered = Reserve(tuple(task.replace(weights=own) for task, own in parts))
        return entered.take(ledger[:, [WEIGHT, WORKING]].any(1).nonzero()[:, 0])

    def distinct(self) -> Reserve:
        """With each set of identical rows of one origin as one."""
        return self.with_ledger(torch.cat([_pooled(task) for task in self.tasks]))

    def blocks(self, most: int) -> list[Tensor]:
        """The rows' places in even groups of at most `most`, with like rows together."""
        orders, start = [], 0
        for task in self.tasks:
            leaves = _leaves(*_coordinates(task), even_sizes(len(task), most))
            orders += [torch.from_numpy(leaf) + start for leaf in leaves]
            start += len(task)
        return [own.sort().values for own in torch.cat(orders).split(even_sizes(start, most))]


def _ledger(task: Task) -> Tensor:
    assert task.weights is not None
    return task.weights


def _pooled(task: Task) -> Tensor:
    """The task's ledger, with the entries of identical rows added to the first of them."""
    ledger = _ledger(task)
    each = [*task.rows.values(), ledger[:, [ORIGIN]]]
    columns = (values.cpu().reshape(len(task), -1).contiguous() for values in each)
    bits = torch.cat([values.view(torch.uint8) for values in columns if values.numel()], 1).numpy()
    keys = bits.view(f"V{bits.shape[1]}")[:, 0]
    _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
    pooled = torch.zeros_like(ledger).index_add_(0, torch.from_numpy(firsts[kinds]), ledger)
    pooled[:, ORIGIN] = ledger[:, ORIGIN]
    return pooled


def _coordinates(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """(N, C) ranks, and each column's priority. Rows of different groups have least in common."""
    columns, priorities = [], []
    for name, values in task.rows.items():
        for column in values.cpu().reshape(len(task), -1).T.double().numpy():
            priority = 1.0
            if name in task.roles.ranges:
                priority = math.ldexp(1, 40 - 10 * list(task.roles.ranges).index(name))
            columns.append(np.searchsorted(np.sort(column), column))
            priorities.append(priority)
    return np.stack(columns, 1), np.array(priorities)


def _leaves(
    points: np.ndarray, priorities: np.ndarray, sizes: list[int], places: np.ndarray | None = None
) -> Iterator[np.ndarray]:
    """The leaves of a k-d tree, which have these sizes."""
    places = np.arange(len(points)) if places is None else places
    if len(sizes) == 1:
        yield places
        return
    widest = (priorities * points[places].std(0)).argmax()
    places = places[points[places, widest].argsort(kind="stable")]
    half = len(sizes) // 2
    cut = sum(sizes[:half])
    yield from _leaves(points, priorities, sizes[:half], places[:cut])
    yield from _leaves(points, priorities, sizes[half:], places[cut:])
