"""From the arguments of `update` or `predict` to a task that is like the earlier ones."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayes_cl.arrays import (
    as_cells,
    as_rows,
    require_equal_lengths,
    require_finite,
    require_unrounded,
    rounds,
)
from bayes_cl.errors import InputError, unknown
from bayes_cl.frames import aligned, as_frame, column_names, is_frame
from bayes_cl.frozen import replace
from bayes_cl.task import Head, Label, Roles, Task, as_head


@dataclass(frozen=True)
class Arguments:
    """Data as a user passes them. Only the model knows what the names mean.

    Attributes:
        outcomes: "required" to learn from; "optional"; or "unused" in a prediction, where one
            may be given only so that a later site can depend on it.
        latest: the last task that was read, of any head, whose labels these data go on from.
    """

    x: Any = None
    y: Any = None
    head: Head = None
    named: dict[str, Any] = field(default_factory=dict)
    outcomes: str = "required"
    latest: Task | None = None

    @classmethod
    def of(
        cls,
        x: Any,
        y: Any,
        head: Any,
        named: Mapping[str, Any],
        outcomes: str = "required",
        latest: Task | None = None,
    ) -> Arguments:
        """A dict in place of x stands for its items."""
        given = {"x": x, "y": y, "head": head, **named}
        if isinstance(x, Mapping):
            keywords = {name: value for name, value in given.items() if value is not None}
            del keywords["x"]
            if twice := keywords.keys() & x.keys():
                raise InputError(f"{min(twice)} is given twice: in the dict, and beside it")
            given = {**x, **keywords}
        head = as_head(given.pop("head", None))
        given = {name: as_frame(value, name) for name, value in given.items()}
        return cls(given.pop("x", None), given.pop("y", None), head, given, outcomes, latest)


def read_pair(given: Arguments, like: Task | None) -> Task:
    """Inputs x and targets y. A lone data frame holds the targets in its column y."""
    if given.named:
        raise unknown("argument", next(iter(given.named)), ["x", "y", "head"])
    values = {"x": given.x, "y": given.y}
    y_is_input = like is not None and "y" in like.roles.columns.get("x", ())
    if is_frame(given.x) and given.y is None and "y" in given.x.columns and not y_is_input:
        values = {"x": given.x.drop("y"), "y": given.x["y"]}
    if values["x"] is None:
        raise InputError("the inputs x are missing")
    if values["y"] is None and given.outcomes == "required":
        raise InputError("update needs targets y, unless x is a Dataset or DataLoader")
    if values["y"] is None or given.outcomes == "unused":
        del values["y"]
    task = read_rows(values, given.head, like)
    for name, rows in task.rows.items():
        require_finite(rows, name, name == "y", task.roles.columns.get(name, ()))
    return task


def given_as_pair(task: Task) -> bool:
    """Whether the user calls these rows x and y, and gave nothing beside them."""
    x, y = (task.roles.aliases.get(name, name) for name in "xy")
    others = task.constants or task.roles.counts
    return task.rows.keys() == {x, y} and task.roles.outcomes == (y,) and not others


def read_rows(values: Mapping[str, Any], head: Head, like: Task | None, count: int = 1) -> Task:
    """These arrays as rows, with the roles of `like`, and placeholders for its other rows.

    Data frames are matched to earlier ones by their columns' names. With no array at all there are
    `count` rows.
    """
    roles = Roles() if like is None else like.roles
    columns = dict(roles.columns)
    rows = {}
    for name, value in values.items():
        if own := column_names(value):
            value = aligned(value, columns.setdefault(name, own), name)
        rows[name] = as_rows(value, name, finite=False)
    require_equal_lengths(rows)
    count = next((one.shape[0] for one in rows.values()), count)
    earlier = {} if like is None else like.rows
    blank = {
        name: example[:1] if count == 1 else example[:1].expand(count, *example.shape[1:])
        for name, example in earlier.items()
        if name not in rows
    }
    roles = replace(roles, columns=columns, blank=tuple(blank), batch_size=None)
    return Task(rows=earlier | blank | rows, head=head, roles=roles)


def conform(task: Task, like: Task) -> Task:
    """The task in the shapes and dtypes of an earlier one, whose count of rows it goes on from."""
    if differing := task.rows.keys() ^ like.rows.keys():
        raise InputError(f"{min(differing)} must be in every task or in none")
    if like.roles.classes:
        task = with_classes(task, like.roles.classes)
    rows = {
        name: _conform(task.rows[name], example, name, like.roles)
        for name, example in like.rows.items()
    }
    columns = like.roles.columns | task.roles.columns
    own = {name: getattr(task.roles, name) for name in ("blank", "classes", "batch_size")}
    roles = replace(
        like.roles,
        columns=columns,
        grown=_grown(task, like),
        seen=like.roles.seen + len(task),
        **own,
    )
    return task.replace(rows=rows, roles=roles).with_groupings(task.roles.groupings)


def _grown(task: Task, like: Task) -> tuple[str, ...]:
    before, now = like.constants, task.constants
    if not now:
        return ()
    whole = (name for name in sorted(now) if type(now[name]) is type(before.get(name)) is int)
    return tuple(name for name in whole if now[name] > before[name] or name in like.roles.grown)


def read_labels(values: Any) -> tuple[Tensor, tuple[Label, ...]]:
    """Each row's place among the distinct labels, and those labels in order."""
    if isinstance(values, Tensor):
        values = values.numpy(force=True)
    elif not isinstance(values, list | tuple):  # NumPy would make text of numbers among text
        values = as_cells(as_frame(values, "y"), "y")
    cells: Any = np.ma.asarray(values, dtype=object).filled(np.nan)
    if cells.ndim == 0 or cells.size != len(cells):
        raise InputError(f"y must hold one class label a row, but its shape is {cells.shape}")
    labels = [_label(cell, row) for row, cell in enumerate(cells.flat)]
    classes = sorted(set(labels), key=lambda label: (isinstance(label, str), label))
    places = {label: place for place, label in enumerate(classes)}
    return torch.tensor([places[label] for label in labels], dtype=torch.long), tuple(classes)


def with_classes(task: Task, known: Sequence[Label]) -> Task:
    """The task with its labels as places in `known`, which its new labels join at the end."""
    places, own = (task.y, task.roles.classes) if task.roles.classes else read_labels(task.y)
    classes = tuple(dict.fromkeys([*known, *own]))
    if len({isinstance(label, str) for label in classes}) > 1:
        raise InputError(f"labels mix text and numbers, such as {classes[0]!r} and {classes[-1]!r}")
    order = {label: place for place, label in enumerate(classes)}
    y = torch.tensor([order[label] for label in own], device=places.device)[places]
    return task.replace(rows=task.rows | {"y": y}, roles=replace(task.roles, classes=classes))


def _label(cell: Any, row: int) -> Label:
    label = cell.item() if isinstance(cell, np.generic | Tensor) else cell
    if isinstance(label, float) and label.is_integer():
        return int(label)
    if not isinstance(label, int | str):
        raise InputError(f"the label in row {row} is {label!r}, and not a whole number or text")
    return label


def _conform(values: Tensor, example: Tensor, name: str, roles: Roles) -> Tensor:
    outcome = name in roles.outcomes
    if (values.shape[1:], values.dtype, values.device) == (
        example.shape[1:],
        example.dtype,
        example.device,
    ):
        return values
    shape = tuple(example.shape[1:])
    if name in roles.padding and values.dim() > 1:
        shape = (values.shape[1], *shape[1:])
    if outcome and same_axes(values.shape[1:], shape):
        values = values.reshape(len(values), *shape)
    if values.shape[1:] != shape:
        raise InputError(
            f"each row of {name} has shape {tuple(values.shape[1:])}, "
            f"but in earlier tasks it had shape {shape}"
        )
    if example.is_floating_point() and rounds(values, example.dtype).any():
        require_unrounded(values, torch.float64, name, "subtract an origin from it")
        return values.to(example.device, torch.float64)  # the model widens, or refuses it
    cast = values.to(example)
    if example.is_floating_point() or (cast == values.to(cast.device)).all():
        return cast
    if outcome:  # the model says what is wrong with it
        return values
    require_finite(values, name, columns=roles.columns.get(name, ()))
    if example.dtype == torch.bool:
        raise InputError(f"{name} must hold True or False, as it did in earlier tasks")
    raise InputError(f"{name} must hold whole numbers, since the model uses it as indices")


def long_axes(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape without its axes of length 1."""
    return tuple(size for size in shape if size != 1)


def same_axes(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes agree, or one is the other as a vector, so that no axes can be swapped."""
    first, second = long_axes(first), long_axes(second)
    vector = min(len(first), len(second)) <= 1
    return first == second or (vector and math.prod(first) == math.prod(second))
