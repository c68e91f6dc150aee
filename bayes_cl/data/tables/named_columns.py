"""A table's columns by name and unscaled, for programs that take them as arguments."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayes_cl.data.tables.cells import Column, Table
from bayes_cl.data.tables.files import fold_name, read
from bayes_cl.data.tables.tasks import cut, usable_rows
from bayes_cl.errors import InputError


def read_columns(
    source: Any,
    names: Sequence[str],
    task: str | None = None,
    tasks: int | None = None,
    *,
    decimal: str | None = None,
    encoding: str | None = None,
) -> list[pd.DataFrame]:
    """A frame for each task, with those of the `names` that the table has, spelt as in `names`.

    Columns such as `lag1` and `lag2` count as the name `lag`.
    A column of whole numbers with no gap is int64, and any other is float64 with NaN for gaps.
    `task` and `tasks` cut the rows as in `table`, but a task may have a single row. A frame's
    `attrs` hold its task's "name" and the table's "notes", and its index the rows' numbers.
    """
    required = [] if task is None else [task]
    frame = read(source, [*names, *required], encoding)
    table = Table(frame, [*frame.attrs["notes"]], decimal)
    # A program may take both `n` and `N`, and then a column goes to its own spelling alone.
    unclaimed = {fold_name(name) for name in frame.columns if name not in names}
    found = [name for name in names if name in frame.columns or fold_name(name) in unclaimed]
    found += [
        column for column in frame.columns if _numbered(column, names) and column not in found
    ]
    if not found:
        raise InputError(
            f"the table has none of the columns {', '.join(names)}; "
            f"it has {', '.join(frame.columns[:20])}"
        )
    table = usable_rows(table, required, found)
    table = table.without(np.all([table[name].missing for name in found], axis=0), "of gaps alone")
    numbers = pd.DataFrame({name: _numbers(table[name]) for name in found})
    parts = []
    for name, rows in cut(table, task, tasks, least=1).items():
        parts.append(numbers.iloc[rows])
        parts[-1].attrs = {"name": name, "notes": tuple(table.notes)}
    return parts


def _numbered(column: str, names: Sequence[str]) -> bool:
    stem = column.rstrip("0123456789")
    return stem != column and (stem in names or stem.removesuffix("_") in names)


def _numbers(column: Column) -> pd.Series:
    if column.holds_numbers or column.blank.all():
        values = pd.Series(column.numbers(), column.cells.index)
    else:
        values = column.text.str.lower().map({"false": 0.0, "true": 1.0}).astype(float)
        column.refuse(~column.blank & values.isna(), "is text, but the model needs numbers")
    whole = (values % 1 == 0) & (values.abs() <= 2**53)
    return values.astype("int64") if whole.all() else values
