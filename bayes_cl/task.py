"""A task: rows of inputs and targets, and the head that they train."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayes_cl.errors import InputError

Head = int | str | None


class Task:
    """Inputs `x` (N, …) and targets `y` (N, …).

    Code that reads a task through `len` and `batches` alone also works on one that is streamed from disk.
    """

    def __init__(self, x: Tensor, y: Tensor, head: Head = None) -> None:
        self._x, self._y, self.head = x, y, head

    @property
    def x(self) -> Tensor:
        return self._x

    @property
    def y(self) -> Tensor:
        return self._y

    def __len__(self) -> int:
        return self.y.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> Task:
        if isinstance(rows, Tensor) and rows.dtype == torch.long:
            rows = rows.to(
                self.x.device
            )  # index_select copies whole rows, twice as fast as x[rows]
            return Task(self.x.index_select(0, rows), self.y.index_select(0, rows), self.head)
        return Task(self.x[rows], self.y[rows], self.head)

    def __repr__(self) -> str:
        return f"Task({len(self)} rows, head={self.head!r})"

    def batches(self, size: int, shuffle: bool = False) -> Iterator[Task]:
        """One pass over the rows. The last batch may be short."""
        if shuffle and size < len(self):
            return (self[rows] for rows in torch.randperm(len(self)).to(self.x.device).split(size))
        return (self[start : start + size] for start in range(0, len(self), size))

    def peek(self, rows: int = 8) -> Task:
        """The first few rows."""
        return next(self.batches(rows))

    def map(self, convert: Callable[[Task], Task]) -> Task:
        """The task with `convert`, which treats each row alone, applied to its rows."""
        return convert(self)

    def template(self) -> Task:
        """Two made-up rows with this task's shapes and dtypes: enough to run a model on, and no one's data."""
        first = self.peek(1)
        x, y = (part.new_zeros(2, *part.shape[1:]) for part in (first.x, first.y))
        if x.is_floating_point():
            x = torch.linspace(0.1, 0.9, x.numel()).to(x).view_as(x)
        return Task(x, y + 1 if y.is_floating_point() else y, self.head)


Step = list[tuple[Task, float]]  # a batch of each task, and its weight N/n


def count_rows(tasks: Sequence[Task]) -> int:
    return sum(len(task) for task in tasks)


def merge_by_head(tasks: Sequence[Task]) -> list[Task]:
    """One task for each head that has rows, in order of first appearance."""
    groups: dict[Head, list[Task]] = {}
    for task in tasks:
        if len(task):
            groups.setdefault(task.head, []).append(task)
    return [
        group[0]
        if len(group) == 1
        else Task(
            torch.cat([task.x for task in group]), torch.cat([task.y for task in group]), head
        )
        for head, group in groups.items()
    ]


def minibatches(tasks: Sequence[Task], size: int) -> Iterator[Step]:
    """Endless shuffled steps. Each has a batch of every task, with the weight N/n that keeps sums unbiased."""
    total = count_rows(tasks)

    def endless(task: Task) -> Iterator[tuple[Task, float]]:
        share = max(1, round(size * len(task) / total))
        while True:
            for batch in task.batches(share, shuffle=True):
                yield batch, len(task) / len(batch)

    return (list(step) for step in zip(*map(endless, tasks), strict=True))


def as_rows(values: Any, name: str) -> Tensor:
    """A tensor of finite rows from a tensor, an array, a data frame or nested lists."""
    if not isinstance(values, Tensor):
        try:
            array = np.asarray(values)
            values = torch.from_numpy(
                np.array(array, float if array.dtype == object else None, order="C")
            )
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must be a rectangular array of numbers: {error}") from None
    if values.dim() == 0:
        raise InputError(f"{name} must have one row for each example, but it is a single number")
    if len(values) == 0:
        raise InputError(f"{name} is empty: a task needs at least one row")
    require_finite(values, name)
    return values.detach()


def require_finite(values: Tensor, name: str) -> None:
    if not values.sum().isfinite() and not values.isfinite().all():
        place = (~values.isfinite()).nonzero()[0].tolist()
        kind = "NaN" if values[tuple(place)].isnan() else "an infinite value"
        raise InputError(f"{name} has {kind} in row {place[0]}")


def as_task(x: Any, y: Any, head: Any = None) -> Task:
    x, y = as_rows(x, "x"), as_rows(y, "y")
    if len(x) != len(y):
        raise InputError(f"x and y differ in length: {len(x)} rows of x and {len(y)} of y")
    return Task(x, y, as_head(head))


def as_head(head: Any) -> Head:
    head = head.item() if isinstance(head, np.generic | Tensor) else head
    if head is not None and not isinstance(head, int | str):
        raise InputError(f"head must be an integer or a string, not {head!r}")
    return head
