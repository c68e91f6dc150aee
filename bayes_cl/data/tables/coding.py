"""Which columns are used, and how each becomes numbers in the user's units."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_cl.columns import fold
from bayes_cl.data.tables import dates
from bayes_cl.data.tables.cells import Column, Table, count_rows, some
from bayes_cl.data.tables.files import require_size
from bayes_cl.errors import InputError, warn

MAX_LEVELS = 100  # of a text column that was not asked for by name
MAX_CLASSES = 1000
_FEW = 20  # whole numbers with at most this many values are classes
_IDENTIFIER = r"(?i:(^|[\W_])(id|index|key|no|nr|number|row)\.?$|^unnamed: 0$)|[a-z](Id|ID)$"


@dataclass(frozen=True)
class Feature:
    """A column of numbers or dates, or of labels, whose `levels` each become an indicator."""

    name: str
    levels: tuple[str, ...] = ()
    exact: bool = False  # whether letter case tells its labels apart
    date_readings: tuple[str, ...] = ()  # those that fit the table's dates

    @property
    def columns(self) -> list[str]:
        return [f"{self.name}={level}" for level in self.levels] or [self.name]

    def code(self, column: Column) -> np.ndarray:
        """(N, columns). A missing number is NaN, and a missing label sets no indicator."""
        if self.date_readings:
            return dates.days(column, self.date_readings).to_numpy()[:, :1]
        if not self.levels:
            return column.numbers()[:, None]
        key = str if self.exact else fold
        keys = column.text.astype("category").map(key, na_action="ignore")
        places = pd.Index(map(key, self.levels)).get_indexer(keys)
        column.refuse(~column.blank & (places < 0), f"is none of the labels {some(self.levels)}")
        return places[:, None] == np.arange(len(self.levels))


def choose_features(table: Table, names: list[str], rows_read: int | None) -> list[Feature]:
    """A feature for each name. Given `rows_read`, columns that are of no use are left out."""
    features = []
    for column in map(table.__getitem__, names):
        if rows_read and (reason := _why_unusable(column, rows_read)):
            table.notes.append(f"left out column {column.name!r}: {reason}")
        elif dates.holds_dates(column):
            features.append(Feature(column.name, date_readings=tuple(dates.days(column))))
        else:
            if column.cells.dtype.kind == "m" and not column.exact:
                column.refuse(~column.blank, "is a duration; divide it by pd.Timedelta(days=1)")
            levels = () if column.holds_numbers else _levels(column.labels())
            features.append(Feature(column.name, levels, column.exact))
            warn_of_slips(column, levels)
    if not features:
        raise InputError("; ".join([*table.notes, "no column is left as a feature (--features)"]))
    return features


def code_rows(table: Table, features: list[Feature]) -> np.ndarray:
    require_size(len(table.frame), sum(len(feature.columns) for feature in features))
    return np.hstack([feature.code(table[feature.name]) for feature in features], dtype=float)


def code_features(table: Table, features: list[Feature], missing: str) -> tuple[Table, np.ndarray]:
    """The rows that are kept, and their `x` (N, columns) with NaN for gaps."""
    x = code_rows(table, features)
    gaps = pd.DataFrame({feature.name: table[feature.name].missing for feature in features})
    incomplete = gaps.to_numpy().any(1)
    counts = some([f"{count:,} in {name!r}" for name, count in gaps.sum().items() if count])
    if missing == "drop":
        return table.without(incomplete, "with missing cells", counts), x[~incomplete]
    if incomplete.any():
        table.notes.append(
            f"imputed the missing cells of {count_rows(incomplete.sum())} ({counts}): "
            "a number by the first task's training mean, a label by no indicator"
        )
    return table, x


def code_target(column: Column, kind: str | None) -> tuple[np.ndarray, tuple[object, ...], str]:
    """`y` (N,), the classes that it indexes if there are any, and a note that says which."""
    if column.holds_numbers:
        values, y = np.unique(column.numbers(), return_inverse=True)
        few = (values % 1 == 0).all() and len(values) <= min(_FEW, max(2, len(y) // 2))
        if kind == "regression" or (kind is None and not few):
            note = f"regression: {column.name!r} has {len(values):,} different numbers"
            return column.numbers(), (), note
        classes = tuple(int(value) if value % 1 == 0 else value for value in values.tolist())
    elif kind == "regression":
        column.refuse(~column.blank, "is among labels, but regression needs numbers")
    else:
        classes = _levels(labels := column.labels())
        y = pd.Index(classes).get_indexer(labels)
    found = f"{column.name!r} has {len(classes)} classes ({some(classes)})"
    if not 2 <= len(classes) <= MAX_CLASSES or len(classes) == len(y) > _FEW:
        raise InputError(f"{found}, but classification needs 2 to {MAX_CLASSES:,} that recur")
    if column.holds_numbers and kind is None and len(classes) > 2:
        found += "; for counts or scores, ask for regression (--kind)"
    return y.astype(np.int64), classes, f"classification: {found}"


def _why_unusable(column: Column, rows_read: int) -> str | None:
    count = (~column.missing).sum()
    if 2 * count < len(column.cells):
        return f"{1 - count / len(column.cells):.0%} of it is empty"
    if column.exact:
        return None
    if dates.holds_dates(column, or_times=True):
        return "it holds dates or times"
    if column.holds_numbers:
        values = np.unique(column.numbers()[~column.missing])
        counts_rows = len(values) == count >= 10 and np.ptp(values) < rows_read
        named = re.search(_IDENTIFIER, column.name) and 2 * len(values) > count
        return "it identifies rows" if (values % 1 == 0).all() and (counts_rows or named) else None
    levels = len(set(map(fold, column.text.dropna().unique())))
    if levels == count > 2 or (levels > _FEW and 2 * levels > count):
        example = column.text.dropna().iloc[0][:40]
        return f"it identifies rows, or is free text (such as {example!r})"
    too_many = f"it has {levels:,} different labels, more than {MAX_LEVELS}"
    return too_many if levels > MAX_LEVELS else None


def warn_of_slips(column: Column, levels: Collection[str]) -> None:
    """Of labels that look like another one or like a number; or, with none, of numbered dates."""
    if column.exact:
        return
    name = f"column {column.name!r}"
    twins = sorted(set(levels) & {f"{level}." for level in levels})
    if odd := twins or [text for text in levels if re.match(r"-?\d+[.,]\d+ ?[^\W\d]", text)]:
        warn(f"{name} has the label {odd[0]!r}; remove its full stop or unit, or use --categorical")
    elif not levels and re.search(r"(?i)(\b|_)date", column.name):
        warn(f"{name} is taken as plain numbers, not as dates")


def _levels(labels: pd.Series) -> tuple[str, ...]:
    """Numerals by value, and then other labels alphabetically."""
    levels = pd.Series(sorted(sorted(labels.dropna().unique()), key=str.casefold), dtype=object)
    numbers = levels.where(levels.str.fullmatch(r"-?[0-9]+(\.[0-9]+)?")).astype(float)
    return tuple(levels[numbers.sort_values(kind="stable").index])
