"""Which columns of a table are which arguments of a program, in Python and in the command."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from bayes_cl.errors import InputError
from bayes_cl.frames import as_frame

Matches = dict[str, str | list[str]]  # for each argument its column, or those of its matrix
_NUMBERED = re.compile(r"(.*?\D)[ .-]?(\d+)")
_NEAR = 0.8  # the share of letters that a misspelt name has right


def fold(text: object) -> str:
    """What is left of a name or label when letter case and stray spaces do not count."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).split()).casefold()


def fold_name(name: object) -> str:
    """As `fold`, and an argument's underscores are a header's spaces."""
    return fold(str(name).replace("_", " "))


def columns_by_argument(
    names: Sequence[str], frame: Any, others: Mapping[str, Any], valued: Collection[str] = ()
) -> dict[str, Any]:
    """The frame's columns under the `names` of their arguments, and the `others` beside them."""
    frame = as_frame(frame, "the data frame")
    if twice := [name for name in names if name in others and name in frame.columns]:
        raise InputError(f"{twice[0]} is given twice: as a column, and beside the data frame")
    matches = match_columns([name for name in names if name not in others], frame.columns, valued)
    return {name: frame[columns] for name, columns in matches.items()} | dict(others)


def match_columns(
    names: Sequence[str], columns: Sequence[str], valued: Collection[str] = ()
) -> Matches:
    """A column is the argument of its name, and `lag1`, `lag 2`, … together are the matrix `lag`.

    A name's own spelling comes first; then case, spaces and underscores do not count. But `N` is
    not `n` if it is `valued`: if it has a value without any column.
    A column that is left over, and looks like a misspelt one, is refused.
    """
    matches: Matches = {name: name for name in names if name in columns}
    loose = [name for name in names if name not in matches and (name[1:] or name not in valued)]
    spare = [column for column in columns if column not in matches]
    for name in loose:
        alike = [column for column in spare if fold_name(column) == fold_name(name)]
        if alike:
            matches[name] = _only(alike, name)
            spare.remove(alike[0])
    numbered = {
        column: (parts[1].rstrip(" .-"), int(parts[2]))
        for column in spare
        if (parts := _NUMBERED.fullmatch(fold_name(column)))
    }
    # Of the arguments `X` and `x`, the columns `x1`, `x2` go to the second.
    for name in sorted(loose, key=lambda name: not any(one.startswith(name) for one in numbered)):
        by_number: dict[int, list[str]] = {}
        for column, (stem, number) in numbered.items():
            if name not in matches and column in spare and stem == fold_name(name):
                by_number.setdefault(number, []).append(column)
        if by_number:
            matches[name] = [_only(by_number[key], f"{name}{key}") for key in sorted(by_number)]
            spare = [column for column in spare if column not in matches[name]]
    stems = {numbered[column][0]: column for column in spare if column in numbered}
    spellings = stems | {fold_name(column): column for column in spare}
    for name in (name for name in loose if not isinstance(matches.get(name), str)):
        suspects = stems if name in matches else spellings
        if near := get_close_matches(fold_name(name), suspects, 1, _NEAR):
            raise InputError(
                f"the program takes {name}, but the table has {suspects[near[0]]!r}; "
                "rename that column, or remove it"
            )
    return {name: matches[name] for name in names if name in matches}


def _only(columns: list[str], name: str) -> str:
    if len(columns) > 1:
        raise InputError(f"the columns {columns[0]!r} and {columns[1]!r} could both be {name}")
    return columns[0]
