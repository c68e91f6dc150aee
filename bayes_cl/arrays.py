"""From users' arrays and data frames to tensors that hold the same values."""

from __future__ import annotations

import datetime
from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse
import torch
from narwhals.dependencies import get_pandas, is_polars_series
from torch import Tensor

from bayes_cl.errors import InputError
from bayes_cl.frames import as_frame
from bayes_cl.memory import require_memory

_NUMBERS = (Real, Decimal, np.bool_)
_USUAL = {*map(np.dtype, ("float64", "float32", "int64"))}  # which need no mending
_DATES = (datetime.date, np.datetime64)
_DURATIONS = (datetime.timedelta, np.timedelta64)
_TO_DAYS = {  # by whether they are durations, and whether they are polars'
    (False, False): (
        '(pd.to_datetime(values, utc=True) - pd.Timestamp("2020-01-01", tz="UTC"))'
        " / pd.Timedelta(days=1)"
    ),
    (False, True): 'values.dt.epoch("ms") / 86_400_000 - 18_262',
    (True, False): "pd.to_timedelta(values) / pd.Timedelta(days=1)",
    (True, True): "values.dt.total_milliseconds() / 86_400_000",
}


def as_tensor(values: Any, name: str) -> Tensor:
    """From a tensor, an array, a sparse matrix, a data frame, one of its columns or nested lists.

    Masked and empty cells become NaN. The dtype is bool, or signed with 32 or 64 bits, so that no
    arithmetic on it wraps round.
    """
    if isinstance(values, Tensor):
        values = values.clone() if values.is_inference() else values  # which autograd refuses
        return _widened(values.detach().to_dense(), name)
    if type(values) is np.ndarray and values.dtype in _USUAL:
        return torch.from_numpy(values.copy())
    if isinstance(values, np.ndarray):
        return _numbers(as_cells(values, name), name)
    if isinstance(frame := nw.from_native(as_frame(values, name), pass_through=True), nw.DataFrame):
        return _side_by_side(frame, name)
    return _numbers(as_cells(values, name), name)


def as_cells(values: Any, name: str) -> np.ndarray:
    """An array of numbers, text or gaps. Dates and durations, which have no unit, are refused."""
    column = values
    if not isinstance(values, np.ndarray):
        column = nw.from_native(values, allow_series=True, pass_through=True)
    polars = isinstance(column, nw.Series) and is_polars_series(column.to_native())
    if polars and column.dtype in (nw.Int128, nw.UInt128):  # NumPy has none
        column = column.cast(nw.Decimal(38, 0))
    if isinstance(column, nw.Series) and column.dtype == nw.Categorical:
        values = column = np.array(column.to_list(), object)  # Arrow's to_numpy fills the gaps
    try:
        cells = column.to_numpy() if isinstance(column, nw.Series) else _as_array(values)
        if cells.dtype == object and cells.size and np.ndim(cells.flat[0]):  # a column of vectors
            cells = np.array(cells.tolist())
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers: {error}") from None
    kinds = set(map(type, cells.flat)) if cells.dtype == object else {cells.dtype.type}
    periods = False
    if pd := get_pandas():  # it is slow to import, and its values exist only once it has been
        periods = pd.Period in kinds
        kinds -= {type(pd.NaT)}
    for durations, times in ((False, _DATES), (True, _DURATIONS)):
        if periods or any(issubclass(kind, times) for kind in kinds):
            line = _TO_DAYS[durations, polars]
            line = line.replace("values", "values.astype(str)") if periods else line
            raise InputError(
                f"{name} holds {'durations' if durations else 'dates'}, which have no unit as "
                f"numbers; turn these values into days: {line}"
            )
    return cells


def as_rows(values: Any, name: str, finite: bool = True) -> Tensor:
    """A tensor with one or more rows."""
    values = as_tensor(values, name)
    if values.dim() == 0:
        raise InputError(f"{name} must have one row for each example, but it is a single number")
    if values.shape[0] == 0:
        raise InputError(f"{name} is empty: a task needs at least one row")
    if finite:
        require_finite(values, name)
    return values


def rounds(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Where a cast to these floats changes a value that lies beyond their last whole number.

    In float32 that is 2²⁴, and a Unix time moves by up to a minute. Overflow does not count.
    """
    limit = 2 / torch.finfo(dtype).eps
    harmless = values.dtype in (dtype, torch.bool) or not values.numel()
    if harmless or -limit <= values.min().item() <= values.max().item() <= limit:
        return values.new_zeros((), dtype=torch.bool).expand(values.shape)
    cast = values.to(dtype)
    return (cast.abs() >= limit) & cast.isfinite() & (cast.to(values.dtype) != values)


def require_unrounded(
    values: Tensor, dtype: torch.dtype, name: str, advice: str, columns: Sequence[str] = ()
) -> None:
    if (wrong := rounds(values, dtype)).any():
        value, place = _first(values, wrong, columns)
        raise InputError(
            f"{name} has {value} in {place}, which {dtype} would round to "
            f"{value.to(dtype).item():.0f}; {advice}"
        )


def require_finite(
    values: Tensor, name: str, missing: bool = False, columns: Sequence[str] = ()
) -> None:
    """With `missing`, NaN is let through. `columns` are the names of a matrix's columns."""
    if values.sum().isfinite():
        return
    wrong = values.isinf() if missing else ~values.isfinite()
    if wrong.any():
        value, place = _first(values, wrong, columns)
        raise InputError(f"{name} has {'NaN' if value.isnan() else 'an infinite value'} in {place}")


def require_equal_lengths(rows: Mapping[str, Tensor]) -> None:
    if len({values.shape[0] for values in rows.values()}) > 1:
        *others, last = rows
        lengths = ", ".join(f"{len(values)} rows of {name}" for name, values in rows.items())
        raise InputError(f"{', '.join(others)} and {last} differ in length: {lengths}")


def _first(values: Tensor, wrong: Tensor, columns: Sequence[str]) -> tuple[Tensor, str]:
    """The first value that is wrong, and its place in words."""
    place = wrong.nonzero()[0].tolist()
    column = f", column {columns[place[1]]!r}" if columns and len(place) == 2 else ""
    return values[tuple(place)], f"row {place[0]}{column}"


def _as_array(values: Any) -> np.ndarray:
    if scipy.sparse.issparse(values):
        size = int(np.prod(values.shape, dtype=float)) * values.dtype.itemsize
        require_memory(f"a sparse matrix of shape {values.shape}, filled in,", size, "send batches")
        return values.toarray()
    if isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values)):
        values = np.ma.stack(values)
    if np.ma.is_masked(values) and values.dtype.kind not in "mM":
        return values.astype(float if values.dtype.kind in "biuf" else object).filled(np.nan)
    return np.asarray(values)


def _side_by_side(frame: nw.DataFrame, name: str) -> Tensor:
    """(N, columns), in the narrowest dtype that holds them all."""
    plain = set(frame.schema.dtypes()) in ({nw.Float32()}, {nw.Float64()}, {nw.Int64()})
    if plain:  # for a wide frame, many times quicker than column by column
        return _numbers(frame.to_numpy(), name)
    named = {f"column {column.name!r} of {name}": column for column in frame.iter_columns()}
    columns = {told: _numbers(as_cells(column, told), told) for told, column in named.items()}
    if not columns or any(values.dim() > 1 for values in columns.values()):
        raise InputError(f"{name} must have one or more columns, with a single number in each cell")
    dtypes = {values.dtype for values in columns.values()}
    whole = not any(dtype.is_floating_point for dtype in dtypes)
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.long if whole else torch.float64
    for told, values in columns.items() if not whole else ():
        require_unrounded(values, dtype, told, "subtract an origin from it")
    return torch.stack([values.to(dtype) for values in columns.values()], 1)


def _numbers(cells: np.ndarray, name: str) -> Tensor:
    if cells.dtype.kind in "OSUT":
        cells = _unboxed(cells.astype(object), name)
    if cells.dtype.kind not in "biuc" and cells.dtype.type not in (np.float32, np.float64):
        if not np.can_cast(cells.dtype, float, "same_kind"):
            raise InputError(f"{name} must be a rectangular array of numbers, not of {cells.dtype}")
        cells = cells.astype(np.float32 if cells.itemsize < 4 else float)
    native = np.dtype(f"{cells.dtype.kind}{cells.itemsize}")
    return _widened(torch.from_numpy(np.array(cells, native, order="C")), name)


def _unboxed(cells: np.ndarray, name: str) -> np.ndarray:
    """Python's own objects as numbers, whole ones if they all are."""
    import pandas as pd

    gaps = np.asarray(pd.isna(cells))
    others = {kind for kind in set(map(type, cells[~gaps])) if not issubclass(kind, _NUMBERS)}
    for place, cell in np.ndenumerate(cells) if others else ():
        if type(cell) in others and not gaps[place]:
            kind = "text" if isinstance(cell, str | bytes) else f"the {type(cell).__name__}"
            row = f" in row {place[0]}" if place else ""
            raise InputError(f"{name} has {kind}{row}, {str(cell)[:40]!r}, but must hold numbers")
    numbers = np.array(np.where(gaps, np.nan, cells).tolist())
    return numbers.astype(float) if numbers.dtype == object else numbers


def _widened(values: Tensor, name: str) -> Tensor:
    if values.is_complex():
        raise InputError(f"{name} holds complex numbers; give the real and imaginary parts apart")
    if values.is_floating_point():
        return values if values.itemsize >= 4 else values.float()
    if values.dtype in (torch.bool, torch.int32, torch.long):
        return values
    whole = values.to(torch.int32 if values.itemsize < 4 else torch.long)
    if values.dtype == torch.uint64 and (whole < 0).any():
        raise InputError(f"{name} holds whole numbers beyond 2⁶³; subtract an origin from it")
    return whole
