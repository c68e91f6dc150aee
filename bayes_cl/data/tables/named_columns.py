"""A table's columns by name and unscaled, for programs that take them as arguments."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bayes_cl.columns import fold_name, match_columns
from bayes_cl.data.tables.cells import Column, Table, some
from bayes_cl.data.tables.coding import warn_of_slips
from bayes_cl.data.tables.files import read
from bayes_cl.data.tables.tasks import PERIODS, cut, cut_by_period, usable_rows
from bayes_cl.errors import InputError

_ERROR = r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)"
_TRUTHS = dict.fromkeys(["true", "t", "yes", "y"], 1.0) | dict.fromkeys(
    ["false", "f", "no", "n"], 0.0
)


@dataclass(frozen=True)
class NamedColumns:
    """The columns that a program takes.

    Attributes:
        headers: each one's name in the table, by the name under which the program finds it.
        arguments: the argument of each, by that name too. A matrix has several columns.
        period: the year or the month, if that of the date in the column `task` is a row's task.
    """

    table: Table
    headers: dict[str, str]
    arguments: dict[str, str]
    task: str | None
    period: str | None = None

    def __getitem__(self, name: str) -> Column:
        return self.table[self.headers[name]]

    def values(self) -> pd.DataFrame:
        """Numbers or labels, with NaN for gaps, and the rows' numbers as the index."""
        return with_integers(pd.DataFrame({name: _values(self[name]) for name in self.headers}))

    def without_gaps(self, name: str) -> Self:
        reason = f"with no {self.headers[name]!r}"
        return replace(self, table=self.table.without(self[name].missing, reason))

    def cut(self, count: int | None) -> dict[str, np.ndarray]:
        """The places of each task's rows, as in `table`, but a task may have a single row."""
        if self.period and count is None:
            return cut_by_period(self.table[self.task], self.period)
        return cut(self.table, self.task, count, least=1)


def read_columns(
    source: Any,
    names: Sequence[str],
    task: str | None = None,
    *,
    valued: Collection[str] = (),
    categorical: Collection[str] = (),
    decimal: str | None = None,
    encoding: str | None = None,
) -> NamedColumns:
    """The columns that `match_columns` finds for these arguments. A note names the others."""
    dated, colon, period = (task or "").rpartition(":")
    task, period = (dated, period) if colon and period in PERIODS else (task, "")
    required = [] if task is None else [task]
    frame = read(source, [*names, *required], encoding)
    table = Table(frame, [*frame.attrs["notes"]], decimal, categorical)
    cuts_only = [table.find(one) for one in required if fold_name(one) not in map(fold_name, names)]
    offered = [column for column in frame if column not in cuts_only]
    headers: dict[str, str] = {}
    arguments: dict[str, str] = {}
    for argument, found in match_columns(names, offered, valued).items():
        own = {argument: found} if isinstance(found, str) else {one: one for one in found}
        if not isinstance(found, str):
            table.notes.append(f"{argument} has the columns {', '.join(map(repr, found))}")
        headers |= own
        arguments |= dict.fromkeys(own, argument)
    if not (used := list(headers.values())):
        raise InputError(
            f"the table has none of the columns {', '.join(names)}; "
            f"it has {', '.join(frame.columns[:20])}"
        )
    if spare := [repr(column) for column in offered if column not in used]:
        table.notes.append(f"left out what the program does not take: {some(spare)}")
    table = _with_gaps_emptied(table, used)
    table = usable_rows(table, required, used)
    table = table.without(np.all([table[name].missing for name in used], axis=0), "of gaps alone")
    for column in (table[name] for name in used if not table[name].holds_numbers):
        warn_of_slips(column, [*column.text.dropna().unique()])
    return NamedColumns(table, headers, arguments, task, period or None)


def _with_gaps_emptied(table: Table, names: Sequence[str]) -> Table:
    """A spreadsheet's error is no label. Nor is "NA" among codes, though it is one among words."""
    emptied = {}
    for column in (table[name] for name in names if not table[name].holds_numbers):
        gaps = column.text.str.fullmatch(_ERROR, na=False).to_numpy(bool)
        if column.exact and (plain := Column(table, column.name, exact=False)).holds_numbers:
            gaps = gaps | plain.missing
        if (gaps & ~column.blank).any():
            emptied[column.name] = column.cells.mask(gaps, "")
    return replace(table, frame=table.frame.assign(**emptied)) if emptied else table


def with_integers(values: pd.DataFrame) -> pd.DataFrame:
    """A column of whole numbers with no gap as int64, so that it can be an index."""
    numbers = values.select_dtypes("number")
    whole = ((numbers % 1 == 0) & (numbers.abs() <= 2**53)).all()
    return values.astype(dict.fromkeys(numbers.columns[whole], "int64"))


def _values(column: Column) -> pd.Series:
    if column.holds_numbers or column.blank.all():
        return pd.Series(column.numbers(), column.cells.index)
    values = column.text.str.lower().map(_TRUTHS).astype(float)
    if not (column.exact or (~column.blank & values.isna()).any()):
        return values
    twice = column.text.str.fullmatch(r"\d+\.0", na=False) & column.text.str[:-2].isin(column.text)
    column.refuse(twice.to_numpy(bool), "is also written with no decimal point; spell them alike")
    written = column.cells[~column.blank].astype(str)
    if written.nunique() > column.text.nunique():
        column.table.notes.append(f"took the spaces off the ends of labels in {column.name!r}")
    return column.labels().astype(object).where(~column.blank, np.nan)
