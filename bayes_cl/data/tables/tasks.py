"""Which rows are used, and which task each belongs to."""

import numpy as np
import pandas as pd

from bayes_cl.data.tables import dates
from bayes_cl.data.tables.cells import Column, Table, count_rows, some
from bayes_cl.errors import InputError, require_count, warn

MAX_TASKS = 1000
PERIODS = {"year": "%Y", "month": "%Y-%m"}
_TOTAL = r"(?i)\s*(grand )?(totals?|sum|mean|average):?\s*"


def usable_rows(table: Table, required: list[str], others: list[str]) -> Table:
    """Without a last row of totals, and rows that lack a required cell or all of the others."""
    totals = table.frame.iloc[-100:, 0].astype(str).str.fullmatch(_TOTAL, na=False)
    if totals.iloc[-1] and totals.sum() == 1:
        table = table.without(table.frame.index == totals.index[-1], "of totals")
    for name in required:
        table = table.without(table[name].blank, f"with no {name!r}")
    blank = np.all([table[name].blank for name in others], axis=0)
    table = table.without(blank, "with nothing to predict from")
    for name in required:  # a dash is a gap only among numbers, which shows once remarks are gone
        table = table.without(table[name].missing, f"with no {name!r}")
    return table


def cut(table: Table, name: str | None, count: int | None, least: int) -> dict[str, np.ndarray]:
    """The places of each task's rows, `least` or more, by a column or in `count` equal parts."""
    if (name is None) == (count is None):
        raise InputError("give either the tasks' column (--task-column) or their number (--tasks)")
    require_count(tasks=count)
    size = len(table.frame)
    if count is not None:
        if count > (most := min(MAX_TASKS, size // least)):
            raise InputError(f"{count_rows(size)} give at most {most:,} tasks, not {count:,}")
        return {f"part {i}": part for i, part in enumerate(np.array_split(np.arange(size), count))}
    column = table[name]
    labels = column.labels()
    if column.holds_numbers:
        labels = labels.str.replace(r"(\d)[.,]00?$", r"\1", regex=True)
    if len(rows := labels.groupby(labels).indices) > MAX_TASKS:
        raise InputError(f"{column.name!r} names over {MAX_TASKS:,} tasks; cut by order (--tasks)")
    alone = labels.map(labels.value_counts()) < least
    column.refuse(alone, "has only this row; a task needs one to train on and one to test on")
    return {name: rows[label] for label, name in _in_order(column, labels).items()}


def cut_by_period(column: Column, period: str) -> dict[str, np.ndarray]:
    """The places of the rows of each year or month, in the order of time."""
    times = pd.to_datetime(dates.days(column).iloc[:, 0], unit="D").dt.round("ms")
    names = times.dt.strftime(PERIODS[period])
    if len(rows := names.groupby(names).indices) > MAX_TASKS:
        raise InputError(f"{column.name!r} spans over {MAX_TASKS:,} {period}s")
    return dict(sorted(rows.items()))


def _in_order(column: Column, labels: pd.Series) -> pd.Series:
    """Each label's task name: dates and numbers rising, and others as they first appear."""
    labels = labels[first := ~labels.duplicated()]
    names = labels.set_axis(labels).astype(object)
    times = dates.readings(labels).dropna(axis=1)
    orders = [names[times[way].sort_values(kind="stable").index] for way in times]
    if column.holds_numbers and np.isfinite(column.readings).all(1).any():
        pairs = zip(labels, column.numbers()[first], strict=True)
        exact = {label: int(label) if label.isdecimal() else value for label, value in pairs}
        rising = pd.Series(exact, dtype=object).sort_values().map(str).str.removesuffix(".0")
        # 2020.1 beside 2020.10 is not a number, and nor is a date with a zero, as in 01.2021.
        if rising.is_unique and (not orders or (rising == rising.index).all()):
            orders.append(rising)
    if len({tuple(order.index) for order in orders}) == 1:
        return orders[-1]
    if not orders and labels.str.match(r"\d{4}-\d\d").all():  # seasons, such as 2019-20
        return names.sort_index()
    doubt = f"the tasks in {column.name!r} ({some(list(labels))}) have an ambiguous order"
    if orders and not any(order.index.equals(names.index) for order in orders):
        raise InputError(f"{doubt}; write dates as 2024-01-31, or sort the rows by task")
    if orders or column.holds_numbers or dates.holds_dates(column):
        warn(f"{doubt}, and run as they first appear")
    return names
