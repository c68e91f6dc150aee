"""A task: named rows, their constants and weights, and the head that they train."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from bayes_cl.arrays import as_rows, require_equal_lengths
from bayes_cl.errors import InputError
from bayes_cl.frozen import replace
from bayes_cl.labels import Grouping, joined
from bayes_cl.labels import Label as Label

Head = int | str | None
Rows = dict[str, Tensor]  # {name: (N, …)}

SITE_VALUE = "="  # a row named "=site" holds that site's values: observed, or local


@dataclass(frozen=True)
class Roles:
    """What the names of a task stand for.

    Attributes:
        outcomes: the rows that the model explains. The others are its inputs.
        blank: the rows that were not given, and hold placeholders, as outcomes do in a prediction.
        counts: the model's arguments that take the number of rows.
        columns: for rows that came as a data frame, the names of its columns.
        ranges: the least and the greatest value so far of each array of indices into a plate.
        padding: for rows that are padded sequences, the value that makes them longer.
        classes: where classes arrive, the labels so far. The outcome holds places in this list.
        groupings: the labels of each plate so far, of all heads, and what indexes and sizes it.
        aliases: the rows that `update(x, y)` filled, if x and y are not their own names.
        seen: how many rows of this head have been read, this task's among them.
        checked: how many had been when they were last shown to be independent.
        grown: the whole-number constants that have risen, as the size of a plate does.
        dependence: why they cannot be taken apart, if so. The task is then all of them as one row.
        filler: what made-up rows hold for whole inputs. A module may not take a row of padding.
        batch_size: that of the DataLoader which these rows came from.
        notes: the rows that a scheme has added to those that it keeps. The model never sees them.
    """

    outcomes: tuple[str, ...] = ("y",)
    blank: tuple[str, ...] = ()
    counts: tuple[str, ...] = ()
    columns: dict[str, tuple[str, ...]] = field(default_factory=dict)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    padding: dict[str, int] = field(default_factory=dict)
    classes: tuple[Label, ...] = ()
    groupings: tuple[Grouping, ...] = ()
    aliases: dict[str, str] = field(default_factory=dict)
    seen: int = 0
    checked: int = 0
    grown: tuple[str, ...] = ()
    dependence: str = ""
    filler: int = 0
    batch_size: int | None = None
    notes: tuple[str, ...] = ()


class Constants(dict[str, Any]):
    """Values that never change, with a `key` that is hashable, and equal for equal values."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.key = tuple([(name, self._key(values[name])) for name in sorted(values)])

    @staticmethod
    def _key(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.dtype, value.shape, value.numpy(force=True).tobytes()
        if value is None or isinstance(value, int | float | str):
            return repr(value)
        return id(value) if callable(value) else cloudpickle.dumps(value)


class Task:
    """Named arrays with one entry for each row. `Task(x, y, head)` has the two names x and y.

    Code that uses only `len`, `batches` and `peek` also works on a task that is streamed from disk.

    Attributes:
        rows: {name: (N, …)}.
        constants: the model's other arguments, which all the rows share.
        weights: (N,), how many times each row's log-likelihood counts, or None for once.
    """

    __slots__ = ("__dict__", "__weakref__", "_form")  # so that `vars` has the fields alone
    _form: tuple

    def __init__(
        self,
        x: Tensor | None = None,
        y: Tensor | None = None,
        head: Head = None,
        *,
        rows: Rows | None = None,
        roles: Roles | None = None,
        constants: Mapping[str, Any] | None = None,
        weights: Tensor | None = None,
    ) -> None:
        pair = {} if x is None else {"x": x}
        self.rows = (pair if y is None else pair | {"y": y}) | (rows or {})
        self.head = head
        self.roles = roles or Roles()
        self.constants = (
            constants if isinstance(constants, Constants) else Constants(constants or {})
        )
        self.weights = weights

    @property
    def inputs(self) -> Rows:
        others = self.roles.outcomes + self.roles.notes
        return {name: rows for name, rows in self.rows.items() if name not in others}

    @property
    def outcomes(self) -> Rows:
        return {name: self.rows[name] for name in self.roles.outcomes}

    @property
    def x(self) -> Tensor:
        """The one input, or else all of them side by side: (N, ·)."""
        return self._side_by_side(self.inputs)

    @property
    def y(self) -> Tensor:
        """The one outcome, or else all of them side by side: (N, ·)."""
        return self._side_by_side(self.outcomes)

    @property
    def input_size(self) -> int:
        """The numbers in one row's inputs."""
        return sum(values[0].numel() for values in self.peek(1).inputs.values())

    @property
    def form(self) -> tuple:
        """Equal for tasks that a program cannot tell apart but by their rows' number and values."""
        form = getattr(self, "_form", None)
        if form is None or type(self) is not Task:
            rows = [
                (name, values.shape[1:], values.dtype, values.device)
                for name, values in self.rows.items()
                if not name.startswith(SITE_VALUE)
            ]
            own = self.roles
            form = self.head, *rows, own.outcomes, own.counts, own.grown, self.constants.key
            self._form = form
        return form

    def __len__(self) -> int:
        return next(iter(self.rows.values())).shape[0]

    def __getitem__(self, chosen: slice | Tensor) -> Task:
        def take(values: Tensor) -> Tensor:
            if isinstance(chosen, Tensor) and chosen.dtype == torch.long:
                return values.index_select(0, chosen.to(values.device))  # twice as fast as [ ]
            return values[chosen]

        rows = {name: take(values) for name, values in self.rows.items()}
        return self.replace(rows=rows, weights=None if self.weights is None else take(self.weights))

    def __repr__(self) -> str:
        return f"Task({len(self)} rows, head={self.head!r})"

    def replace(self, **changes: Any) -> Task:
        """This task with other `rows`, `head`, `roles`, `constants` or `weights`."""
        return Task(**(self.fields() | changes))

    def fields(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "head": self.head,
            "roles": self.roles,
            "constants": self.constants,
            "weights": self.weights,
        }

    def weighted(self, factor: float) -> Task:
        """The task with each row's weight multiplied by `factor`: its likelihood to that power."""
        if factor == 1:
            return self
        if self.weights is not None:
            return self.replace(weights=factor * self.weights)
        like = next(iter(self.rows.values()))
        return self.replace(weights=like.new_full((len(self),), factor, dtype=torch.float64))

    def is_wider_than(self, other: Task) -> bool:
        """Whether it has in float64 some rows that the other has in float32."""
        if self.form == other.form:
            return False
        pairs = ((values, other.rows.get(name, values)) for name, values in self.rows.items())
        return any((a.dtype, b.dtype) == (torch.float64, torch.float32) for a, b in pairs)

    def with_groupings(self, *others: Sequence[Grouping]) -> Task:
        """With these labels too, which must go on from its own, or its own from them."""
        if not any(others):
            return self
        groupings = joined(*others, self.roles.groupings)
        if groupings == self.roles.groupings:
            return self
        return self.replace(roles=replace(self.roles, groupings=groupings))

    def renamed(self, names: Mapping[str, str]) -> Task:
        """With the rows that `update(x, y)` gave under other names, as {"x": "dose"} says."""
        own = {name: names.get(name, name) for name in self.rows}
        if all(old == new for old, new in own.items()):
            return self
        roles = replace(
            self.roles,
            outcomes=tuple(own[name] for name in self.roles.outcomes),
            blank=tuple(own[name] for name in self.roles.blank),
            columns={own[name]: columns for name, columns in self.roles.columns.items()},
            aliases={old: new for old, new in own.items() if old != new},
        )
        return self.replace(rows={own[name]: self.rows[name] for name in own}, roles=roles)

    def copy(self) -> Task:
        """In memory of its own, so that the caller may reuse its arrays."""
        return self.replace(rows={name: values.clone() for name, values in self.rows.items()})

    def batches(self, size: int, shuffle: bool = False) -> Iterator[Task]:
        """One pass over the rows. In order, the last batch may be short; shuffled, none is."""
        if 0 < len(self) <= size:
            return iter([self])
        if shuffle and size < len(self):
            order = torch.randperm(len(self)).to(next(iter(self.rows.values())).device)
            return (self[chosen] for chosen in order.split(even_sizes(len(self), size)))
        return (self[start : start + size] for start in range(0, len(self), size))

    def peek(self, rows: int = 8) -> Task:
        """The first few rows."""
        return next(self.batches(rows))

    def map(self, convert: Callable[[Task], Task]) -> Task:
        """The task with `convert`, which treats each row alone, applied to its rows."""
        return convert(self)

    def template(self, like: Task | None = None) -> Task:
        """Two made-up rows with this task's shapes, dtypes and constants, and no one's data.

        They are those of an earlier template, `like`, if it has the same.
        """
        first = self.peek(1)
        if (
            like
            and (like.form, like.roles.filler) == (first.form, first.roles.filler)
            and like.rows.keys() == first.rows.keys()
        ):
            return first.replace(rows=like.rows, weights=None)
        rows = {}
        for name, values in first.rows.items():
            zeros = values.new_zeros(2, *values.shape[1:])
            if zeros.is_floating_point() and name not in first.roles.outcomes:
                rows[name] = torch.linspace(0.1, 0.9, zeros.numel()).to(zeros).view_as(zeros)
            elif first.roles.filler and name not in first.roles.outcomes:
                rows[name] = torch.full_like(zeros, first.roles.filler)
            else:  # 0 is always an index, and 1 is in most supports
                rows[name] = zeros if zeros.dtype == torch.long else torch.ones_like(zeros)
        return first.replace(rows=rows, weights=None)

    def _side_by_side(self, rows: Rows) -> Tensor:
        if len(rows) == 1:
            return next(iter(rows.values()))
        none = next(iter(self.rows.values())).new_zeros(len(self), 0)
        return torch.cat([none, *(values.reshape(len(self), -1) for values in rows.values())], 1)


Step = list[tuple[Task, float]]  # a batch of each task, and its weight N/n


def even_sizes(total: int, most: int) -> list[int]:
    """The fewest parts of at most `most`, which differ by no more than one."""
    parts = math.ceil(total / most)
    return [total // parts + (index < total % parts) for index in range(parts)]


def groupings_of(tasks: Iterable[Task]) -> tuple[Grouping, ...]:
    """With all the labels that any of the tasks knows."""
    return joined(*(task.roles.groupings for task in tasks))


def count_rows(tasks: Sequence[Task]) -> int:
    return sum(len(task) for task in tasks)


def held_out(task: Task) -> tuple[Task, Task]:
    """A random quarter of the rows, and the others."""
    rows = task[torch.randperm(len(task))]
    return rows[: len(rows) // 4], rows[len(rows) // 4 :]


def merge_by_head(tasks: Sequence[Task]) -> list[Task]:
    """One task for each head that has rows, or several if their constants differ, in order."""
    groups: dict[tuple, list[Task]] = {}
    for task in tasks:
        if len(task):
            groups.setdefault((task.head, task.constants.key), []).append(task)
    return [group[0] if len(group) == 1 else _concatenate(group) for group in groups.values()]


def _concatenate(tasks: Sequence[Task]) -> Task:
    tasks = [task[:] for task in tasks]
    if padded := next(iter(tasks[-1].roles.padding), None):
        longest = max(task.rows[padded].shape[1] for task in tasks)
        padding = tasks[-1].roles.padding
        tasks = [task.replace(rows=pad_rows(task.rows, padding, longest)) for task in tasks]
    rows = {name: torch.cat([task.rows[name] for task in tasks]) for name in tasks[0].rows}
    like = next((task.weights for task in tasks if task.weights is not None), None)
    if like is None:
        return tasks[-1].replace(rows=rows)
    weights = [like.new_ones(len(task)) if task.weights is None else task.weights for task in tasks]
    return tasks[-1].replace(rows=rows, weights=torch.cat([one.to(like.device) for one in weights]))


def pad_rows(rows: Rows, padding: Mapping[str, int], length: int) -> Rows:
    """The rows that `padding` names, lengthened at their ends to (N, length, …)."""

    def lengthen(values: Tensor, fill: int) -> Tensor:
        end = values.new_full((len(values), length - values.shape[1], *values.shape[2:]), fill)
        return torch.cat([values, end], 1)

    return rows | {name: lengthen(rows[name], fill) for name, fill in padding.items()}


def minibatches(tasks: Sequence[Task], size: int) -> Iterator[Step]:
    """Endless shuffled steps: a batch of each task, weighted by N/n to keep sums unbiased."""
    total = count_rows(tasks)

    def endless(task: Task) -> Iterator[tuple[Task, float]]:
        share = max(1, round(size * len(task) / total))
        while True:
            for batch in task.batches(share, shuffle=True):
                yield batch, len(task) / len(batch)

    return (list(step) for step in zip(*map(endless, tasks), strict=True))


def as_task(x: Any, y: Any, head: Any = None) -> Task:
    task = Task(as_rows(x, "x"), as_rows(y, "y"), as_head(head))
    require_equal_lengths(task.rows)
    return task


def as_head(head: Any) -> Head:
    head = head.item() if isinstance(head, np.generic | Tensor) else head
    if head is not None and not isinstance(head, int | str):
        raise InputError(f"head must be an integer or a string, not {head!r}")
    return head
