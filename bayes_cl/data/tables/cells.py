"""What the cells of a column mean: numbers, labels, or nothing."""

from collections.abc import Collection
from functools import cache, cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from bayes_cl.data.tables.files import TEXT, fold
from bayes_cl.errors import InputError

_MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "<na>", "?"]
_MISSING_NUMBER = [
    "none",
    "-",
    "--",
    "–",
    "—",
    ".",
    "missing",
]  # among labels, these mean something
_GAPS = " \u00a0\u202f'’"  # group digits in any locale
_SPELLINGS = [
    ("[ \u00a0]?[$€£¥][ \u00a0]?|^'", ""),
    ("[ \u00a0]%", "%"),
    ("−", "-"),
    (r"^\((.*)\)$", r"-\1"),  # the two ways in which accounts write a negative number
    (r"^(.*\d)-$", r"-\1"),
]
_DATE = r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d\d(\d\d)?|\d\d?:\d\d)([ T:].*)?"


def _pattern(decimal: str) -> str:
    group = "," if decimal == "." else "."
    whole = rf"([1-9]\d{{0,2}}([{group}{_GAPS}]\d{{3}})+|\d+)"
    return rf"[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?%?"


def _bare(text: pd.Series) -> pd.Series:
    """Text without what a spreadsheet puts around a number."""
    text = text.mask(text.str.lower().isin(_MISSING_NUMBER))
    for written, meant in _SPELLINGS:
        text = text.str.replace(written, meant, regex=True)
    return text


def _fits(text: pd.Series, pattern: str) -> np.ndarray:
    return text.str.fullmatch(pattern).to_numpy(bool, na_value=False)


class Cells:
    """Reads the columns of a frame, whether they hold numbers already or text.

    Args:
        frame: from `table_files.read`.
        decimal: "." or ",", or None to tell from the cells.
        exact: the columns that hold labels just as they are written, even "NA" and numbers.
    """

    def __init__(
        self, frame: pd.DataFrame, decimal: str | None = None, exact: Collection[str] = ()
    ) -> None:
        self.frame, self.decimal, self.exact = frame, decimal, exact
        self.text, self.numbers = cache(self._find_text), cache(self._find_numbers)
        self._plain, self._numerals = cache(self._find_plain), cache(self._find_numerals)

    def without(self, rows: np.ndarray) -> "Cells":
        return Cells(self.frame[~rows], self.decimal, self.exact) if rows.any() else self

    def _find_text(self, name: str) -> pd.Series:
        """The cells without surrounding spaces, and NA where they are missing."""
        text = self.frame[name].astype(TEXT).str.strip()
        if types.is_float_dtype(self.frame[name]):  # a gap turns a column of codes into floats
            text = text.str.replace(r"\.0$", "", regex=True)
        return text.mask(text.str.lower().isin([""] if name in self.exact else _MISSING))

    def _find_plain(self, name: str) -> np.ndarray | None:
        """The column's numbers, if there is no doubt about any cell. That is usual, and needs no patterns."""
        column = self.frame[name]
        if name in self.exact:
            return None
        if types.is_float_dtype(column) or types.is_integer_dtype(column):
            return column.to_numpy(float, na_value=np.nan)
        if self.decimal == "," or self.frame.attrs.get("separator") != ",":
            return None
        try:
            return pa.array(column).cast(pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            return None

    def _find_numerals(self, name: str) -> tuple[pd.Series, dict[str, np.ndarray]]:
        """The bare cells, and for each decimal mark, those that it makes numbers of."""
        text = self.text(name)
        plain = (
            _fits(text, r"-?\d+(\.\d+)?([eE][-+]?\d+)?").sum() == text.count()
        )  # usual, and much quicker
        text = text if plain else _bare(text)
        return text, {mark: _fits(text, _pattern(mark)) for mark in ".,"}

    def present(self, name: str) -> np.ndarray:
        plain = self._plain(name)
        return self.text(name).notna().to_numpy() if plain is None else ~np.isnan(plain)

    def dashes(self, name: str) -> np.ndarray:
        """The cells that are gaps if the column holds numbers, and labels otherwise."""
        if self._plain(name) is not None:
            return np.zeros(len(self.frame), bool)
        return self.text(name).str.lower().isin(_MISSING_NUMBER).to_numpy()

    def holds_dates(self, name: str) -> bool:
        return (
            self.frame[name].dtype.kind in "mM"
            or _fits(self.text(name).dropna(), _DATE).mean() > 0.5
        )

    def holds_numbers(self, name: str) -> bool:
        """Whether more than half of the cells that are present are numbers."""
        if name in self.exact or self._plain(name) is not None:
            return name not in self.exact
        text, fits = self._numerals(name)
        return 2 * (fits["."] | fits[","]).sum() > text.count()

    def _find_numbers(self, name: str) -> np.ndarray:
        """Floats, and NaN where a cell is missing."""
        plain = self._plain(name)
        values = self._parse(name) if plain is None else plain
        self._refuse(name, np.isinf(values), "is infinite; correct or empty the cell")
        return values

    def labels(self, name: str) -> pd.Series:
        """Text, and NA where a cell is missing. Unless the column is exact, each label takes its commonest spelling."""
        text = self.text(name)
        if name in self.exact:
            return text
        spellings: dict[str, str] = {}
        commonest_first = (
            text.value_counts().sort_index().sort_values(ascending=False, kind="stable").index
        )
        usual = {
            label: spellings.setdefault(fold(label), " ".join(label.split()))
            for label in commonest_first
        }
        return text.map(usual).astype(TEXT)

    def _parse(self, name: str) -> np.ndarray:
        text, fits = self._numerals(name)
        present = text.notna().to_numpy()
        mark = self.decimal or ("," if fits[","].sum() > fits["."].sum() else ".")
        other = "," if mark == "." else "."
        self._refuse(
            name,
            present & ~fits[mark] & ~fits[other],
            "is not a finite number; correct or empty the cell, or name the column as categorical (--categorical)",
        )
        self._refuse(
            name, present & ~fits[mark], f"does not have the column's decimal mark, {mark!r}"
        )
        if self.decimal is None and (fits["."] == fits[","]).all():
            # Such as 1.234 or 1,234. The table's other numbers decide, but beside commas a point is always decimal.
            marked = _fits(text, ".*[.,].*")
            pointed = not _fits(text, ".*,.*").any() and self.frame.attrs.get("separator") != ";"
            if (
                marked.any()
                and len(self._marks) == 1
                and not (pointed and self.frame.attrs.get("separator") == ",")
            ):
                (mark,) = self._marks
            elif not pointed:
                self._refuse(
                    name,
                    marked,
                    "may be a fraction or thousands; give the decimal mark (--decimal)",
                )
        plain = text.str.replace(
            f"[{',' if mark == '.' else '.'}{_GAPS}%]|^[+]", "", regex=True
        ).str.replace(",", ".")
        values = plain.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
        return np.where(_fits(text, ".*%"), values / 100, values)

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that some number in the table can only be read with."""
        marks = set()
        for name in self.frame.columns:
            if not types.is_numeric_dtype(self.frame[name]) and self.holds_numbers(name):
                point, comma = self._numerals(name)[1].values()
                marks |= {
                    mark
                    for mark, only in ((".", point & ~comma), (",", comma & ~point))
                    if only.any()
                }
        return marks

    def _refuse(self, name: str, wrong: np.ndarray, cause: str) -> None:
        if wrong.any():
            place = int(wrong.argmax())
            cell = str(self.frame[name].iloc[place])[:40]
            more = f" ({wrong.sum()} such cells)" if wrong.sum() > 1 else ""
            raise InputError(
                f"row {self.frame.index[place]}, column {name!r}{more}: {cell!r} {cause}"
            )
