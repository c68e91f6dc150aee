"""What the cells of a column mean: numbers, labels, or nothing."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_float

from bayes_cl.columns import fold, fold_name
from bayes_cl.data.tables.files import TEXT
from bayes_cl.errors import InputError, require_choice, unknown

_MISSING = ["", "na", "n/a", "#n/a", "nan", "-nan", "null", "<na>", "?"]
_MISSING_NUMBER = ["none", "-", "--", "–", "—", ".", "missing"]  # among labels, they are labels
_MARKS = (".", ",")
_SPELLINGS = {"[ \u00a0]?[$€£¥][ \u00a0]?|^'": "", "[ \u00a0]%": "%", "−": "-"}
_NEGATIVES = {r"^\((.*)\)$": r"-\1", r"^(.*\d)-$": r"-\1"}  # as accounts write them


def some(items: Any) -> str:
    return ", ".join(map(str, items[:6])) + (", …" if len(items) > 6 else "")


def count_rows(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"


@dataclass(eq=False)
class Table:
    """A frame's columns by name, and `notes` on what was decided about them."""

    frame: pd.DataFrame
    notes: list[str]
    decimal: str | None = None
    categorical: Collection[str] = ()  # these hold labels as written, even "NA" and numbers
    earlier_marks: Collection[str] = ()  # for new rows, the decimal marks of their table

    def __post_init__(self) -> None:
        require_choice("decimal mark", self.decimal, None, *_MARKS)
        exact = set(map(self.find, self.categorical))
        self.columns = {name: Column(self, name, name in exact) for name in self.frame}
        proved = set(self.earlier_marks).union(*(column.marks for column in self.columns.values()))
        self.marks = {self.decimal} if self.decimal else proved

    def find(self, name: object) -> str:
        """This name, or the only one that differs from it in case, spaces or underscores alone."""
        alike = (column for column in self.frame if fold_name(column) == fold_name(name))
        if len(matches := [str(name)] if str(name) in self.frame else list(alike)) != 1:
            raise unknown("column", str(name), self.frame)
        return matches[0]

    def __getitem__(self, name: object) -> "Column":
        return self.columns[self.find(name)]

    def without(self, rows: Any, reason: str, detail: str = "") -> Self:
        if not rows.any():
            return self
        reason += f" ({detail or 'row ' + some(self.frame.index[rows])})"
        if rows.all():
            raise InputError(f"the table has only rows {reason}")
        self.notes.append(f"dropped {count_rows(rows.sum())} {reason}")
        return replace(self, frame=self.frame[~rows])


class Column:
    """`readings` (2, N) are the numbers under a decimal point and comma; `marks`, those needed."""

    def __init__(self, table: Table, name: str, exact: bool) -> None:
        self.table = table
        self.name = name
        self.exact = exact
        self.cells = table.frame[name]
        if typed := self.cells.dtype.kind in "fiu" and not exact:
            self.readings = np.tile(self.cells.to_numpy(float, na_value=np.nan), (2, 1))
            self.blank = gaps = np.isnan(self.readings[0])
        else:
            self.readings = _readings(self.text)
            self.blank = self.text.isna().to_numpy()
            gaps = self.blank | self.text.str.lower().isin(_MISSING_NUMBER).to_numpy()
        if self.cells.dtype == object:  # a workbook's numbers have no mark, even beside text
            self.readings = np.where(self.cells.map(is_float), self.readings[0], self.readings)
        fits = ~np.isnan(self.readings)
        self.holds_numbers = typed or (not exact and 2 * fits.any(0).sum() > (~gaps).sum())
        self.missing = gaps if self.holds_numbers else self.blank
        self.marks = set(np.compress((fits > fits[::-1]).any(1) & self.holds_numbers, _MARKS))

    @cached_property
    def text(self) -> pd.Series:
        """The cells without surrounding spaces, and NA where they are blank."""
        text = self.cells.astype(TEXT).str.strip()
        if self.cells.dtype.kind == "f":  # a gap turns a column of codes into floats
            text = text.str.removesuffix(".0")
        return text.mask(text.str.lower().isin([""] if self.exact else _MISSING))

    def numbers(self) -> np.ndarray:
        """Floats, and NaN where a cell is missing."""
        words = ~self.missing & np.isnan(self.readings).all(0)
        self.refuse(words, "is not a finite number; correct or empty it, or use --categorical")
        mark = self.table.decimal or self._decimal_mark()
        values = self.readings[_MARKS.index(mark)]
        self.refuse(~self.missing & np.isnan(values), f"lacks the column's decimal mark, {mark!r}")
        self.refuse(abs(values) > 1e150, "is infinite or too large; correct or empty it")
        return values

    def _decimal_mark(self) -> str:
        """By the column's own cells, or for 1.234 and 1,234 by the table's other numbers."""
        doubtful = self.readings.max(0) > self.readings.min(0)
        if self.marks or not doubtful.any():
            return _MARKS[np.isnan(self.readings).sum(1).argmin()]
        separator = self.table.frame.attrs.get("separator")
        commas = self.text.str.contains(",").any() or "," in self.table.earlier_marks
        if not commas and (separator == "," or (separator != ";" and self.table.marks != {","})):
            return "."
        if len(self.table.marks) != 1:
            self.refuse(doubtful, "may be a fraction or thousands; give the mark (--decimal)")
        return min(self.table.marks)

    def labels(self) -> pd.Series:
        """Text, and NA where it is blank. Unless exact, a label takes its commonest spelling."""
        if self.exact:
            return self.text
        counts = self.text.value_counts().sort_index().sort_values(ascending=False, kind="stable")
        commonest = {fold(label): " ".join(label.split()) for label in reversed(counts.index)}
        labels = self.text.map({text: commonest[fold(text)] for text in counts.index}).astype(TEXT)
        if (changed := (labels != self.text).fillna(False)).any():
            self.table.notes.append(
                f"respelt the label in {count_rows(changed.sum())} of {self.name!r}, such as "
                f"{self.text[changed].iloc[0]!r} as {labels[changed].iloc[0]!r}; "
                "name the column as categorical (--categorical) to keep them apart"
            )
        return labels

    def refuse(self, wrong: Any, cause: str) -> None:
        if wrong.any():
            row, cell = next(self.cells[wrong].items())
            raise InputError(f"row {row}, column {self.name!r}: {str(cell)[:40]!r} {cause}")


def _readings(text: pd.Series) -> np.ndarray:
    try:  # usual, and much quicker than patterns
        point = text.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
    except ValueError:
        for written, meant in (_SPELLINGS | _NEGATIVES).items():
            text = text.str.replace(written, meant, regex=True)
        point = _parse(text, ".", ",")
    return np.array([point, _parse(text, ",", ".")])


def _parse(text: pd.Series, decimal: str, thousands: str) -> np.ndarray:
    groups = thousands + " \u00a0\u202f'’"  # these group digits in any locale
    whole = rf"([1-9]\d{{0,2}}([{groups}]\d{{3}})+|\d+)"
    number = rf"[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?%?"
    text = text.where(text.str.fullmatch(number.replace(r"\d", "[0-9]"), na=False))
    digits = text.str.replace(f"[{groups}%+]", "", regex=True).str.replace(",", ".")
    values = digits.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
    return np.where(text.str.endswith("%", na=False), values / 100, values)
