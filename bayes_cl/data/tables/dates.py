"""Dates, in each of the ways in which pandas can read their spelling."""

import re

import pandas as pd

from bayes_cl.data.tables.cells import Column

_QUARTERS = {rf"^Q{q}\W(\d{{4}})$|^(\d{{4}})\W?Q{q}$": rf"\1\2/{3 * q - 2}" for q in (1, 2, 3, 4)}
_RESPELLINGS = {r"^(\d+)\.(\d+)$": r"\1/\2", r"-W(\d\d)$": r"-W\1-1", **_QUARTERS}
_FORMATS = ("%b-%y", "%b-%d", "%G-W%V-%u")  # which pandas does not find by itself
_TIME = r"(-?\d+ days( \+?)?)?(\d\d?:\d\d([ :].*)?)?"  # of day, or a duration
# pandas makes up a year for "T1", "10-20", "1.2.3" and "12:30", so one must be written.
_HAS_YEAR = r"(?!\d+$|\d\d?:).*((1[5-9]|2[01])\d\d|\w[-./ ]\w+,?[-./ ]\d\d\b)"


def readings(labels: pd.Series) -> pd.DataFrame:
    """A row for each distinct label, a column for each way to read it, and NaT where that fails."""
    distinct = labels.dropna().unique()
    text = pd.Series(distinct, distinct, dtype=object).replace(_RESPELLINGS, regex=True)
    found = {way: pd.to_datetime(text, "coerce", format=way, utc=True) for way in _FORMATS}
    dated = text.where(text.str.match(_HAS_YEAR))
    # pandas swaps day and month cell by cell, so hold each reading to the number in front.
    front = text.str.extract(r"^(\d\d?)[-./ ]\d\d?[-./ ]", expand=False).astype(float)
    usual = pd.to_datetime(dated, "coerce", format="mixed", utc=True)
    swapped = pd.to_datetime(dated.where(front > 0), "coerce", True, format="mixed", utc=True)
    found["month first"] = usual.where(front.isna() | (front == usual.dt.month))
    found["day first"] = usual.where(front.isna(), swapped.where(front == swapped.dt.day))
    return pd.DataFrame({way: times.mask(times.dt.year < 1000) for way, times in found.items()})


def holds_dates(column: Column, or_times: bool = False) -> bool:
    """Whether most of the first cells are dates. Among numbers, only 11.2020 and 01.2021 are."""
    sample = [str(cell).strip() for cell in column.cells.array[~column.missing][:200]]
    if column.holds_numbers:
        months = all(re.fullmatch(r"(0?[1-9]|1[0-2])\.(19|20)\d\d", text) for text in sample)
        return months and len({text[:-5] for text in sample}) > 1
    dated = readings(pd.Series(sample, dtype=object)).notna().any(axis=1)
    found = [dated[text] or (or_times and re.fullmatch(_TIME, text)) for text in sample]
    return not column.exact and 2 * sum(map(bool, found)) > len(sample)


def days(column: Column, ways: tuple[str, ...] = ()) -> pd.DataFrame:
    """Days since 1970, in those of the `ways` that read every cell. They must all agree."""
    found = readings(column.text.mask(column.missing)).reindex(column.text)
    found = found[list(ways or found)].set_axis(column.text.index)
    found = found.loc[:, found.count() == found.count().max()]
    column.refuse(~column.missing & found.isna().any(axis=1), "is not a date like the table's")
    column.refuse(found.max(axis=1) > found.min(axis=1), "has two readings; write 2024-01-31")
    return (found - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)
