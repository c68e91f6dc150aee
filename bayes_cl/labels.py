"""Labels, and the entries of a plate that they stand for."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import get_pandas
from torch import Tensor

from bayes_cl.arrays import as_cells
from bayes_cl.errors import InputError, unknown

Label = int | str
Axis = tuple[str, int]  # a site, and one of its axes

_GAPS = ("", "nan", "<NA>")  # what NumPy and pandas make of a gap that is cast to text
_SPARE = "(unseen {})"


@dataclass(frozen=True)
class Grouping:
    """Columns that index the same entries, and what those entries are called.

    Attributes:
        columns: the arguments that hold its labels or indices, one for each row or for each entry
            of another grouping.
        sizes: the arguments that take its number of entries.
        labels: of its entries so far, in the order of arrival; None if the columns hold indices.
        plates: the program's names for it.
        axes: along which its entries lie.
        tables: the constants that are given as {label: value}.
        room: how many entries it has, if the program fixes that.
    """

    columns: tuple[str, ...]
    sizes: tuple[str, ...] = ()
    labels: tuple[Label, ...] | None = None
    plates: tuple[str, ...] = ()
    axes: tuple[Axis, ...] = ()
    tables: tuple[str, ...] = ()
    room: int | None = None

    def meets(self, other: Grouping) -> bool:
        parts = ("columns", "plates", "axes")
        return any(set(getattr(self, part)) & set(getattr(other, part)) for part in parts)

    def __or__(self, other: Grouping) -> Grouping:
        """The two as one, if the labels of either go on from the other's."""
        shorter, longer = sorted((self.labels, other.labels), key=lambda one: len(one or ()))
        if (shorter is None) != (longer is None):
            numbered, labelled = (self, other) if self.labels is None else (other, self)
            raise InputError(
                f"{labelled.columns[0]} holds labels and {numbered.columns[0]} holds indices, "
                "but they index the same plate; give labels in both, and name codes in labels=[…]"
            )
        if shorter and longer and shorter != longer[: len(shorter)]:
            raise InputError(
                f"the labels of {other.columns[0]} have other entries here than those of "
                f"{self.columns[0]} have had so far; give the data with their labels"
            )
        parts: dict[str, Any] = {
            part: tuple(dict.fromkeys(getattr(self, part) + getattr(other, part)))
            for part in ("columns", "sizes", "plates", "axes", "tables")
        }
        rooms = [room for room in (self.room, other.room) if room]
        return Grouping(**parts, labels=longer, room=min(rooms, default=None))

    def name(self, entry: int) -> Label:
        labels = self.labels or ()
        return labels[entry] if entry < len(labels) else _SPARE.format(entry)

    def names(self, size: int) -> list[Label]:
        """Of a plate's first entries. Those that no label has taken yet make them all text."""
        names = list(map(self.name, range(size)))
        return list(map(str, names)) if size > len(self.labels or ()) else names


def joined(*each: Iterable[Grouping]) -> tuple[Grouping, ...]:
    """All of them, with those that share a column, a plate or an axis as one."""
    found: list[Grouping] = []
    for grouping in (one for groupings in each for one in groupings):
        met = [one for one in found if one.meets(grouping)]
        place = found.index(met[0]) if met else len(found)
        found = [one for one in found if one not in met]
        for one in reversed(met):
            grouping = one | grouping
        found.insert(place, grouping)
    return tuple(found)


def labels_of(groupings: Sequence[Grouping], name: str) -> list[Label]:
    """Those of the plate, or of the column, of this name."""
    labelled = [one for one in groupings if one.labels is not None]
    by_name = {column: one for one in labelled for column in one.columns}
    by_name |= {plate: one for one in labelled for plate in one.plates}
    if not by_name:
        raise InputError(
            f"{name!r} has no labels, and nor has any plate. Whole numbers are indices, unless "
            "from_pyro or from_numpyro names their column in labels=[…]"
        )
    if name not in by_name:
        raise unknown("plate with labels", name, by_name)
    return list(by_name[name].labels or ())


def by_column(groupings: Iterable[Grouping]) -> dict[str, Grouping]:
    """The grouping of each column that holds labels."""
    return {name: one for one in groupings if one.labels is not None for name in one.columns}


def by_axis(groupings: Iterable[Grouping]) -> dict[Axis, Grouping]:
    """The grouping of each axis whose entries have labels."""
    return {axis: one for one in groupings if one.labels is not None for axis in one.axes}


def entry_name(groupings: Iterable[Grouping], site: str, index: Sequence[int]) -> str:
    """Such as "level[Oslo, 2]"."""
    labelled = by_axis(groupings)
    parts = [
        labelled[site, axis].name(entry) if (site, axis) in labelled else entry
        for axis, entry in enumerate(index)
    ]
    return f"{site}[{', '.join(map(str, parts))}]" if parts else site


def without_spares(names: Sequence[Any]) -> list[Any]:
    """The labels among what `Grouping.names` gave."""
    return [name for entry, name in enumerate(names) if name != _SPARE.format(entry)]


def has_text(values: Any) -> bool:
    """Whether this is an array or a list, and some of it is text."""
    if isinstance(values, Tensor) or not (isinstance(values, list | tuple) or _is_array(values)):
        return False
    try:
        cells = _cells(values, "")
    except (InputError, ValueError):
        return False
    kinds = set(map(type, cells.flat)) if cells.dtype == object else {cells.dtype.type}
    return any(issubclass(kind, str | bytes) for kind in kinds)


def is_categorical(values: Any) -> bool:
    column = nw.from_native(values, allow_series=True, pass_through=True)
    if isinstance(column, nw.Series):
        return column.dtype in (nw.Categorical, nw.Enum)
    return bool(pd := get_pandas()) and isinstance(values, pd.Categorical | pd.CategoricalIndex)


def as_labels(values: Any, name: str) -> np.ndarray:
    """An array of Python's own strings, or else of its whole numbers."""
    import pandas as pd  # a job without labels need not wait for it

    cells = _cells(values, name).astype(object)
    if not cells.ndim or not cells.size:
        raise InputError(f"{name} must have a label for each row, and there must be a row")
    try:
        codes, distinct = pd.factorize(cells.ravel(), use_na_sentinel=False)
    except TypeError:
        raise InputError(f"{name} must be a rectangular array of labels") from None
    rows = np.unique(codes, return_index=True)[1] // (cells.size // len(cells))
    labels = [_label(cell, name, row) for cell, row in zip(distinct, rows, strict=True)]
    texts = [isinstance(label, str) for label in labels]
    if any(texts) and not all(texts):
        text, number = texts.index(True), texts.index(False)
        raise InputError(
            f"{name} has text in row {rows[text]}, {labels[text]!r}, and the number "
            f"{labels[number]} in row {rows[number]}; it must hold numbers or labels of one type"
        )
    return np.array(labels, object)[codes].reshape(cells.shape)


def extended(known: Sequence[Label], arrived: Iterable[Label], name: str) -> tuple[Label, ...]:
    """`known`, and then the new labels. One that may be a slip for another is refused."""
    labels = tuple(dict.fromkeys([*known, *arrived]))
    if len(labels) == len(known):
        return tuple(known)
    if odd := [one for one in labels if isinstance(one, str) != isinstance(labels[0], str)]:
        raise InputError(
            f"the labels of {name} mix text and numbers, such as {labels[0]!r} and {odd[0]!r}; "
            "give them all in one type"
        )
    spellings: dict[str, Label] = {}
    for label in labels:
        plain = " ".join(unicodedata.normalize("NFC", str(label)).split())
        if (first := spellings.setdefault(plain, label)) != label:
            raise InputError(
                f"the labels {first!a} and {label!a} of {name} differ only in spaces or in how "
                "their accents are stored; spell them alike, as with .str.strip()"
            )
    return labels


def as_entries(cells: np.ndarray, labels: Sequence[Label], name: str) -> np.ndarray:
    """The place of each cell among the labels."""
    import pandas as pd

    entries = pd.Index(labels, dtype=object).get_indexer(pd.Index(cells.ravel(), dtype=object))
    if (entries < 0).any():
        raise unknown(f"label of {name}", cells.flat[entries.argmin()], map(repr, labels))
    return entries.astype(np.int64).reshape(cells.shape)


def with_labels(groupings: Iterable[Grouping], column: str | None, values: Tensor) -> Any:
    """The labels of these entries, if the column has labels; and else the values themselves."""
    if column not in (labelled := by_column(groupings)):
        return values
    return np.array(labelled[column].labels)[values.long().numpy(force=True)]


def _is_array(values: Any) -> bool:
    return bool(getattr(values, "shape", ())) or hasattr(values, "to_pylist")


def _cells(values: Any, name: str) -> np.ndarray:
    if isinstance(values, Tensor):
        return values.numpy(force=True)
    if isinstance(values, list | tuple):  # NumPy would make text of numbers and gaps among text
        return np.array(values, object)
    if hasattr(values, "to_pylist") and not hasattr(values, "columns"):  # Arrow's
        return np.array(values.to_pylist(), object)
    return as_cells(values, name)


def _label(cell: Any, name: str, row: int) -> Label:
    import pandas as pd

    label = cell.item() if isinstance(cell, np.generic | Tensor) else cell
    label = label.decode(errors="backslashreplace") if isinstance(label, bytes) else label
    if label.strip() in _GAPS if isinstance(label, str) else pd.isna(label) is True:
        raise InputError(f"{name} has no label in row {row}; fill it in, or drop the row")
    if isinstance(label, str):
        return str.__str__(label)  # an enum's member as its text
    if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        return int(label)
    raise InputError(f"{name} has {label!r} in row {row}, but a label is text or a whole number")
