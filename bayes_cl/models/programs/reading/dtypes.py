"""The dtypes in which a program gets its data. Only their values decide, not how they were held."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bayes_cl.arrays import require_finite, rounds
from bayes_cl.task import Rows, Task

Kept = dict[str, torch.dtype]  # the rows that stay whole: long for indices, bool for masks

EXACT_IN_FLOAT32 = 2**24
_EXACT_IN_FLOAT64 = 2**53
# A count's density is a difference of terms near n·log n, so float32 is off by 4e-4 nats here.
LARGE_COUNT = 2**10


def as_given(task: Task) -> Kept:
    return {
        name: _whole_dtype(one) for name, one in task.rows.items() if not one.is_floating_point()
    }


def too_long(task: Task) -> Kept:
    """The rows of whole numbers that no float can hold."""
    long = (name for name in as_given(task) if _exceeds(task.rows[name], _EXACT_IN_FLOAT64))
    return dict.fromkeys(long, torch.long)


def as_whole(rows: Rows) -> Rows:
    """The rows that hold whole numbers, in a dtype for those. Zeros stand in their gaps."""
    return {
        name: values.nan_to_num(0, 0, 0).to(_whole_dtype(values))
        for name, values in rows.items()
        if _is_whole(values)
    }


def suitable(found: Kept, whole: Rows) -> Kept:
    """What a trace asks for, but a mask must be all 0 or 1, and stays one if it is an index."""
    flags = {name: bool(((one == 0) | (one == 1)).all()) for name, one in whole.items()}
    return {
        name: torch.bool if dtype == torch.bool and flags[name] else whole[name].dtype
        for name, dtype in found.items()
    }


def floats(task: Task, kept: Kept, usual: torch.dtype, large: int) -> list[torch.dtype]:
    """The dtypes to try for all other rows, the best first. None rounds a whole number.

    Args:
        usual: for data with no floats.
        large: whole numbers beyond it call for float64.
    """
    made_floats = [values for name, values in task.rows.items() if name not in kept]
    rounded = [values for values in made_floats if rounds(values, torch.float32).any()]
    if any(map(_is_whole, rounded)):
        return [torch.float64]
    counts = any(_exceeds(one, large) and _is_whole(one) for one in _arrays(task))
    if counts or rounded or (float_dtype(task) or usual) == torch.float64:
        return [torch.float64, torch.float32]
    return [torch.float32, torch.float64]


def cast(task: Task, kept: Kept, dtype: torch.dtype, device: torch.device) -> Task:
    def constant(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(device, dtype if value.is_floating_point() else _whole_dtype(value))

    for name in kept:
        require_finite(task.rows[name], name, columns=task.roles.columns.get(name, ()))
    return task.replace(
        rows={name: values.to(device, kept.get(name, dtype)) for name, values in task.rows.items()},
        constants={name: constant(value) for name, value in task.constants.items()},
        weights=None if task.weights is None else task.weights.to(device, dtype),
    )


def float_dtype(task: Task) -> torch.dtype | None:
    """That of the first array that has one."""
    return next((one.dtype for one in _arrays(task) if one.is_floating_point()), None)


def _arrays(task: Task) -> list[Tensor]:
    return [
        one for one in (*task.rows.values(), *task.constants.values()) if isinstance(one, Tensor)
    ]


def _whole_dtype(values: Tensor) -> torch.dtype:
    return torch.bool if values.dtype == torch.bool else torch.long


def _is_whole(values: Tensor) -> bool:
    if not values.is_floating_point():
        return True
    return not (values.frac().nan_to_num(0).any() or _exceeds(values, 2**62))


def _exceeds(values: Tensor, limit: int) -> bool:
    values = values if values.is_floating_point() else values.long()
    return bool((values.abs() > limit).any())
