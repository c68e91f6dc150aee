"""Data frames of any library, through narwhals, and the names of their columns."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_pandas_like_dataframe, is_pyarrow_table
from torch import Tensor

from bayes_cl.errors import InputError

_PLAIN = {type(None), np.ndarray, Tensor}  # the usual arguments, of which nothing need be asked


def as_frame(values: Any, name: str) -> Any:
    """A table as a narwhals frame in memory, with text for names. Anything else stays as it is.

    A table's columns have names, and not just pandas' 0, 1, 2, … So may those of xarray's matrices.
    """
    if type(values) in _PLAIN:
        return values
    if _is_a(values, "xarray", "DataArray") and values.ndim == 2 and _label_axes(values):
        values = values.to_pandas()
    elif _is_a(values, "pyarrow", "RecordBatch"):
        values = sys.modules["pyarrow"].table(values)
    if isinstance(values, nw.DataFrame) or not hasattr(type(values), "columns"):
        return values
    if is_pandas_like_dataframe(values):
        if (labels := list(values.columns)) == [*range(len(labels))]:
            return values
        names = [str(label) for label in labels]
        _require_distinct(names, name)
        values = values if names == labels else values.set_axis(names, axis=1)
    elif is_pyarrow_table(values):
        _require_distinct(values.column_names, name)
    frame = nw.from_native(values, pass_through=True)
    return frame.collect() if isinstance(frame, nw.LazyFrame) else frame


def is_frame(values: Any) -> bool:
    if type(values) in _PLAIN:
        return False
    if _is_a(values, "polars", "LazyFrame"):  # which need not be computed for this
        return True
    return isinstance(as_frame(values, "the data frame"), nw.DataFrame)


def column_names(values: Any) -> tuple[str, ...]:
    """Those of a table; "axis=label" for a DataArray with more axes; or else none."""
    if is_frame(values):
        return tuple(as_frame(values, "the data frame").columns)
    axes = _label_axes(values) if _is_a(values, "xarray", "DataArray") and values.ndim > 2 else []
    return tuple(f"{axis}={label}" for axis in axes for label in values.indexes[axis])


def aligned(values: Any, expected: Sequence[str], name: str) -> Any:
    """With the `column_names` that are `expected`, in their order."""
    found = column_names(values)
    if found == tuple(expected):
        return values
    missing = [column for column in expected if column not in found]
    extra = [column for column in found if column not in expected]
    if missing or extra:
        faults = [f"lacks {column!r}" for column in missing] + [f"has {one!r}" for one in extra]
        raise InputError(f"{name} must have the columns of earlier tasks, but {', '.join(faults)}")
    if is_frame(values):
        return as_frame(values, name)[list(expected)]
    _require_distinct(found, name)
    for axis in _label_axes(values):
        labels = sorted(values.indexes[axis], key=lambda one: expected.index(f"{axis}={one}"))
        values = values.sel({axis: labels})
    if column_names(values) != tuple(expected):
        raise InputError(f"{name} has its axes {values.dims} in another order than earlier tasks")
    return values


def _label_axes(array: Any) -> list[Any]:
    """The axes after the rows' that have names for entries. Dates move on, and so name nothing."""
    kinds = "OUiuf" if array.ndim == 2 else "OU"
    return [
        axis for axis in array.dims[1:] if axis in array.indexes and array[axis].dtype.kind in kinds
    ]


def _require_distinct(names: Sequence[str], name: str) -> None:
    if twice := [column for column, count in Counter(names).items() if count > 1]:
        raise InputError(f"{name} has two columns of one name, {twice[0]!r}; rename one")


def _is_a(values: Any, library: str, kind: str) -> bool:
    """Without importing the library: if nobody has, this is none of its objects."""
    return isinstance(values, getattr(sys.modules.get(library), kind, ()))
