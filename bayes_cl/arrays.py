"""From users' arrays and data frames to tensors that hold the same values."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayes_cl.errors import InputError


def is_frame(values: Any) -> bool:
    """Whether these are a table whose columns have names, and not just pandas' 0, 1, 2, …"""
    return hasattr(values, "columns") and list(values.columns) != [*range(len(values.columns))]


def aligned(frame: Any, expected: Collection[str], name: str) -> Any:
    found = [str(column) for column in frame.columns]
    if found == list(expected):
        return frame
    missing = [column for column in expected if column not in found]
    extra = [column for column in found if column not in expected]
    if missing or extra:
        faults = [f"lacks {column!r}" for column in missing] + [f"has {one!r}" for one in extra]
        raise InputError(f"{name} must have the columns of earlier tasks, but {', '.join(faults)}")
    if len(set(found)) < max(len(found), len(expected)):
        raise InputError(f"{name} has two columns of one name, so they cannot be put in order")
    labels = dict(zip(found, frame.columns, strict=True))
    return frame[[labels[column] for column in expected]]


def as_tensor(values: Any, name: str) -> Tensor:
    """From a tensor, an array, a data frame or nested lists. Masked and empty cells become NaN."""
    if isinstance(values, Tensor):
        return values.detach()
    try:
        if isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values)):
            values = np.ma.stack(values)
        if np.ma.is_masked(values):
            values = values.astype(float).filled(np.nan)
        array = np.asarray(values)
        if array.dtype == object and hasattr(values, "to_numpy"):
            array = values.to_numpy(float, na_value=np.nan)
        return torch.from_numpy(
            np.array(array, float if array.dtype == object else None, order="C")
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers: {error}") from None


def as_rows(values: Any, name: str, finite: bool = True) -> Tensor:
    """A tensor with one or more rows."""
    values = as_tensor(values, name)
    if values.dim() == 0:
        raise InputError(f"{name} must have one row for each example, but it is a single number")
    if len(values) == 0:
        raise InputError(f"{name} is empty: a task needs at least one row")
    if finite:
        require_finite(values, name)
    return values


def require_finite(values: Tensor, name: str, missing: bool = False) -> None:
    """With `missing`, NaN is let through."""
    if values.sum().isfinite():
        return
    wrong = values.isinf() if missing else ~values.isfinite()
    if wrong.any():
        place = wrong.nonzero()[0].tolist()
        kind = "NaN" if values[tuple(place)].isnan() else "an infinite value"
        raise InputError(f"{name} has {kind} in row {place[0]}")


def require_equal_lengths(rows: Mapping[str, Tensor]) -> None:
    if len({len(values) for values in rows.values()}) > 1:
        *others, last = rows
        lengths = ", ".join(f"{len(values)} rows of {name}" for name, values in rows.items())
        raise InputError(f"{', '.join(others)} and {last} differ in length: {lengths}")
