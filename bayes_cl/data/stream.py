"""A sequence of tasks with test rows, held as views of one data set."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, overload

import torch
from torch import Tensor

from bayes_cl.arrays import as_rows
from bayes_cl.errors import InputError
from bayes_cl.memory import require_memory
from bayes_cl.randomness import derive_seed
from bayes_cl.task import Head, Task, as_task


@dataclass(frozen=True, eq=False)
class View:
    """Some rows of a data set, perhaps with their features permuted and their labels renamed.

    `x` and `y` are made on each access and not kept, so a stream of many tasks holds the data once.
    """

    inputs: Tensor
    targets: Tensor
    rows: Tensor
    permutation: Tensor | None = None  # of the flattened features
    labels: Tensor | None = None  # the new label of each old one

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def x(self) -> Tensor:
        x = self.inputs.index_select(0, self.rows)
        if self.permutation is None:
            return x
        return x.flatten(1).gather(1, self.permutation.expand(len(x), -1)).view_as(x)

    @property
    def y(self) -> Tensor:
        y = self.targets[self.rows]
        return y if self.labels is None else self.labels[y]


@dataclass(frozen=True, eq=False)
class StreamTask:
    """Training rows `x`, `y` and held-out rows `test_x`, `test_y`.

    It has a `head` if the scenario reveals the task.
    """

    name: str
    train: View
    test: View
    outputs: int  # the classes of its head, or the width of a regression target
    head: Head = None

    def __repr__(self) -> str:
        return (
            f"StreamTask({self.name!r}, {len(self.train)} + {len(self.test)} "
            f"rows, head={self.head!r})"
        )

    @property
    def x(self) -> Tensor:
        return self.train.x

    @property
    def y(self) -> Tensor:
        return self.train.y

    @property
    def test_x(self) -> Tensor:
        return self.test.x

    @property
    def test_y(self) -> Tensor:
        return self.test.y

    @property
    def data(self) -> Task:
        """The training rows, as `Learner.update` takes them."""
        return as_task(self.x, self.y, self.head)

    @property
    def test_data(self) -> Task:
        return as_task(self.test_x, self.test_y, self.head)


@dataclass(frozen=True, eq=False)
class Stream(Sequence[StreamTask]):
    """Tasks in order.

    Attributes:
        scenario: what is known at prediction time. "task": the task, which has its own head.
            "domain": nothing, and all tasks share their labels. "class": nothing, and each task
            brings new labels.
        kind: "classification" or "regression".
        notes: what was decided while reading the data.
        ood: inputs from another distribution, which a learner should tell from the test rows.
    """

    name: str
    tasks: tuple[StreamTask, ...]
    scenario: str
    kind: str = "classification"
    notes: tuple[str, ...] = ()
    ood: Tensor | None = field(default=None, kw_only=True)

    @overload
    def __getitem__(self, index: int) -> StreamTask: ...
    @overload
    def __getitem__(self, index: slice) -> Stream: ...
    def __getitem__(self, index: int | slice) -> Any:
        return (
            replace(self, tasks=self.tasks[index])
            if isinstance(index, slice)
            else self.tasks[index]
        )

    def __iter__(self) -> Iterator[StreamTask]:
        return iter(self.tasks)

    def __len__(self) -> int:
        return len(self.tasks)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.tasks[0].train.inputs.shape[1:])

    def reordered(self, order: Sequence[int]) -> Stream:
        """The same tasks in another order. Each keeps its head."""
        if sorted(order) != list(range(len(self))):
            raise InputError(
                f"a task order must hold each of 0 to {len(self) - 1} once, not {list(order)}"
            )
        return replace(self, tasks=tuple(self.tasks[index] for index in order))

    def with_ood(self, rows: Any) -> Stream:
        """With these inputs as its `ood`; or with another stream's test inputs."""
        if type(self) is not Stream or type(self[0]) is not StreamTask:
            raise InputError("ood is for streams of arrays, such as split and permuted give")
        rows = as_rows(rows[0].test.inputs if isinstance(rows, Stream) else rows, "ood")
        if rows[0].numel() != math.prod(self.input_shape):
            raise InputError(
                f"each row of ood has shape {tuple(rows.shape[1:])}, but the stream's inputs have "
                f"shape {self.input_shape}"
            )
        return replace(self, ood=rows.reshape(len(rows), *self.input_shape))

    def prequential(self) -> Stream:
        """A stream whose test rows are its training rows, to predict before they are learnt."""
        return replace(self, tasks=tuple(replace(task, test=task.train) for task in self))

    def validation(self, fraction: float = 0.1, seed: int = 0) -> Stream:
        """A stream for tuning: a share of each task's training rows replaces its test rows."""
        if not 0 < fraction < 1:
            raise InputError(f"the validation fraction must lie between 0 and 1, not {fraction!r}")

        indices = sum(task.train.rows.nbytes for task in self)
        require_memory(f"a split of {len(self):,} tasks", indices, "use fewer tasks", copies=2)

        def carve(task: StreamTask) -> StreamTask:
            if len(task.train) < 2:
                raise InputError(
                    f"task {task.name!r} has too few rows to set some aside for validation"
                )
            # One order for all, since permuted tasks must hold out the same shared rows.
            order = torch.randperm(
                len(task.train), generator=torch.Generator().manual_seed(derive_seed(seed))
            )
            held = min(max(1, round(fraction * len(order))), len(order) - 1)
            test, train = (
                replace(task.train, rows=task.train.rows[part.sort().values])
                for part in (order[:held], order[held:])
            )
            return replace(task, train=train, test=test)

        return replace(self, tasks=tuple(map(carve, self.tasks)))
