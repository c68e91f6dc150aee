"""From a data frame to unscaled numbers: which rows and columns are used, and how each is coded."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayes_cl.data.tables.cells import Cells
from bayes_cl.data.tables.files import find_column, fold, require_size
from bayes_cl.errors import InputError, unknown

MAX_LEVELS = 100  # of a text column that was not asked for by name
MAX_CLASSES = 1000
MAX_TASKS = 1000
_FEW = 20  # whole numbers with at most this many values are classes
_IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])(id|index|key|no|nr|number|row)\.?$|^unnamed: 0$)|[a-z](Id|ID)$"
)
_TOTAL = r"(?i)(grand )?(totals?|sum|mean|average):?"


@dataclass(frozen=True)
class Feature:
    """A column of numbers, or of labels if it has `levels`, each of which becomes an indicator."""

    name: str
    levels: tuple[str, ...] | None = None
    exact: bool = False  # whether letter case tells its labels apart

    @property
    def columns(self) -> list[str]:
        return (
            [self.name]
            if self.levels is None
            else [f"{self.name}={level}" for level in self.levels]
        )

    def code(self, cells: Cells) -> np.ndarray:
        """(N, columns). A missing number is NaN, and a missing label sets no indicator."""
        name = find_column(cells.frame, self.name)
        if self.levels is None:
            return cells.numbers(name)[:, None]
        key = str if self.exact else fold
        places = {key(level): place for place, level in enumerate(self.levels)}
        codes, labels = pd.factorize(cells.labels(name))
        for code, label in enumerate(labels):
            if key(label) not in places:
                row = cells.frame.index[(codes == code).argmax()]
                raise InputError(
                    f"row {row}, column {name!r}: {unknown('label', label, self.levels)}"
                )
        return np.array([*(places[key(label)] for label in labels), -1])[codes, None] == np.arange(
            len(self.levels)
        )


@dataclass(frozen=True, eq=False)
class Coded:
    """A table as numbers in the user's units: `x` (N, columns) with NaN for gaps, `y` (N,), and each task's rows."""

    x: np.ndarray
    y: np.ndarray
    tasks: dict[str, np.ndarray]
    features: tuple[Feature, ...]
    classes: tuple[Any, ...]  # none for regression
    notes: tuple[str, ...]


def code_rows(features: Sequence[Feature], cells: Cells) -> np.ndarray:
    require_size(len(cells.frame), sum(len(feature.columns) for feature in features))
    return np.concatenate([feature.code(cells) for feature in features], axis=1, dtype=float)


def code_table(
    frame: pd.DataFrame,
    target: str,
    task_column: str | None = None,
    tasks: int | None = None,
    kind: str | None = None,
    features: Sequence[str] | None = None,
    categorical: Sequence[str] = (),
    missing: str = "impute",
    decimal: str | None = None,
) -> Coded:
    """See `table` for the arguments."""
    target = find_column(frame, target)
    task_column = None if task_column is None else find_column(frame, task_column)
    if target == task_column:
        raise InputError(f"column {target!r} cannot be both the target and the task column")
    roles = [target] if task_column is None else [target, task_column]
    exact = {find_column(frame, name) for name in categorical}
    exact |= {
        str(name) for name, dtype in frame.dtypes.items() if isinstance(dtype, pd.CategoricalDtype)
    }
    names = [name for name in frame.columns if name not in roles]
    if features is not None:
        names = list(dict.fromkeys(find_column(frame, name) for name in features))
        if clash := set(names) & set(roles):
            raise InputError(
                f"column {clash.pop()!r} is the target or the task column, so it cannot be a feature"
            )
    if not names:
        raise InputError("the table has no column to predict from")

    notes: list[str] = []
    cells = _usable_rows(Cells(frame, decimal, exact), roles, names, notes)
    chosen = []
    for name in names:
        numeric = cells.holds_numbers(name)
        if features is None and (reason := _unusable(cells, name, numeric, len(frame))):
            notes.append(f"left out column {name!r}: {reason}")
        else:
            chosen.append(
                Feature(name, None if numeric else _levels(cells, name, notes), name in exact)
            )
    if empty := [feature.name for feature in chosen if not feature.columns]:
        raise InputError(f"column {empty[0]!r} is empty")
    if not chosen:
        raise InputError(
            f"no column is left to predict from ({'; '.join(notes)}); name some as features (--features)"
        )

    x = code_rows(chosen, cells)
    blocks = np.split(x, np.cumsum([len(feature.columns) for feature in chosen])[:-1], axis=1)
    gaps = {
        feature.name: np.isnan(block[:, 0]) if feature.levels is None else ~block.any(1)
        for feature, block in zip(chosen, blocks, strict=True)
    }
    incomplete = np.any(list(gaps.values()), axis=0)
    if incomplete.any():
        counts = _some([f"{gap.sum():,} in {name!r}" for name, gap in gaps.items() if gap.any()])
        if missing == "drop":
            notes.append(f"dropped {_rows(incomplete.sum())} with missing cells ({counts})")
            x, cells = x[~incomplete], cells.without(incomplete)
            if not len(x):
                raise InputError(f"every row has a missing cell ({counts})")
        else:
            notes.append(
                f"imputed the missing cells of {_rows(incomplete.sum())} ({counts}): "
                "a number by the first task's training mean, a label by no indicator"
            )
    y, classes = _target(cells, target, kind, notes)
    groups = _cut(len(x), tasks or 1) if task_column is None else _group(cells, task_column, notes)
    return Coded(x, y, groups, tuple(chosen), classes, tuple(notes))


def _rows(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"


def _some(items: Sequence[Any]) -> str:
    return ", ".join(map(str, items[:6])) + (", …" if len(items) > 6 else "")


def _usable_rows(cells: Cells, roles: list[str], names: list[str], notes: list[str]) -> Cells:
    def drop(rows: np.ndarray, reason: str) -> Cells:
        if rows.all():
            raise InputError(f"the table has only rows {reason}")
        if rows.any():
            notes.append(
                f"dropped {_rows(rows.sum())} {reason} (row {_some(cells.frame.index[rows].tolist())})"
            )
        return cells.without(rows)

    first = (
        cells.frame.iloc[:, 0]
        .tail(100)
        .astype(str)
        .str.strip()
        .str.fullmatch(_TOTAL)
        .to_numpy(bool, na_value=False)
    )
    if first[-1] and first.sum() == 1:
        cells = drop(np.arange(len(cells.frame)) == len(cells.frame) - 1, "of totals")
    for name in roles:
        cells = drop(~cells.present(name), f"with no {name!r}")
    cells = drop(
        ~np.any([cells.present(name) for name in names], axis=0), "with nothing to predict from"
    )
    for name in (
        roles
    ):  # a dash is a gap only among numbers, and remarks had to go before that could be told
        if cells.holds_numbers(name):
            cells = drop(cells.dashes(name), f"with no {name!r}")
    return cells


def _unusable(cells: Cells, name: str, numeric: bool, rows_read: int) -> str | None:
    """Why the column should be left out, if it should."""
    present = cells.present(name) & ~cells.dashes(name) if numeric else cells.present(name)
    count = present.sum()
    if 2 * count < len(present):
        return f"{1 - count / len(present):.0%} of it is empty"
    if numeric:
        values = np.unique(cells.numbers(name)[present])
        counts_rows = len(values) == count >= 10 and values[-1] - values[0] < rows_read
        named = _IDENTIFIER.search(name) and 2 * len(values) > count
        return "it identifies rows" if (values % 1 == 0).all() and (counts_rows or named) else None
    if name in cells.exact:
        return None
    if cells.holds_dates(name):
        return "it holds dates or times"
    levels = cells.labels(name).nunique()
    if levels == count > 2 or (levels > _FEW and 2 * levels > count):
        return f"it identifies rows, or is free text (such as {cells.text(name).dropna().iloc[0][:40]!r})"
    return (
        f"it has {levels:,} different labels, more than {MAX_LEVELS}"
        if levels > MAX_LEVELS
        else None
    )


def _labels(cells: Cells, name: str, notes: list[str]) -> pd.Series:
    labels, written = cells.labels(name), cells.text(name)
    if changed := (labels != written).sum():
        place = (labels != written).fillna(False).argmax()
        notes.append(
            f"respelt the label in {_rows(changed)} of {name!r}, such as {written.iloc[place]!r} as "
            f"{labels.iloc[place]!r}; name the column as categorical (--categorical) to keep them apart"
        )
    return labels


def _levels(cells: Cells, name: str, notes: list[str]) -> tuple[str, ...]:
    def order(label: str) -> tuple[float, str, str]:
        return (
            float(label) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", label) else np.inf,
            label.casefold(),
            label,
        )

    return tuple(sorted(_labels(cells, name, notes).dropna().unique(), key=order))


def _plain(value: float) -> float:
    return int(value) if value % 1 == 0 else float(value)


def _target(
    cells: Cells, name: str, kind: str | None, notes: list[str]
) -> tuple[np.ndarray, tuple[Any, ...]]:
    if kind == "regression" or cells.holds_numbers(name):
        if not cells.holds_numbers(name):
            raise InputError(
                f"regression needs numbers, but {name!r} holds labels such as {cells.text(name).iloc[0]!r}"
            )
        y = cells.numbers(name)
        values, codes = np.unique(y, return_inverse=True)
        few = (values % 1 == 0).all() and len(values) <= min(_FEW, max(2, len(y) // 2))
        if kind == "regression" or (kind is None and not few):
            notes.insert(0, f"regression: {name!r} has {len(values):,} different numbers")
            return y, ()
        classes: tuple[Any, ...] = tuple(map(_plain, values))
        hint = (
            "; for counts or scores, ask for regression (--kind)"
            if kind is None and len(classes) > 2
            else ""
        )
    else:
        classes, hint = _levels(cells, name, notes), ""
        codes = pd.Index(classes).get_indexer(pd.Index(cells.labels(name)))
    if not 2 <= len(classes) <= MAX_CLASSES or len(classes) == len(codes) > _FEW:
        raise InputError(
            f"classification needs 2 to {MAX_CLASSES:,} classes that recur, but {name!r} has {len(classes):,} "
            f"in {_rows(len(codes))} ({_some(classes)})"
        )
    notes.insert(0, f"classification: {name!r} has {len(classes)} classes ({_some(classes)}){hint}")
    return codes.astype(np.int64), classes


def _cut(rows: int, count: int) -> dict[str, np.ndarray]:
    if count > min(MAX_TASKS, rows // 2):
        raise InputError(
            f"{_rows(rows)} can be cut into at most {min(MAX_TASKS, rows // 2):,} tasks, not {count:,}"
        )
    return {
        f"part {index}": part for index, part in enumerate(np.array_split(np.arange(rows), count))
    }


def _group(cells: Cells, name: str, notes: list[str]) -> dict[str, np.ndarray]:
    """Numbers and ISO dates in rising order, and other labels in order of first appearance."""
    if cells.holds_numbers(name):
        values, codes = np.unique(cells.numbers(name), return_inverse=True)
        labels = [str(_plain(value)) for value in values]
    else:
        text = _labels(cells, name, notes)
        codes, found = pd.factorize(text, sort=bool(text.str.match(r"\d{4}-\d\d").all()))
        labels = found.tolist()
    if len(labels) > MAX_TASKS:
        raise InputError(
            f"column {name!r} names {len(labels):,} tasks, and the limit is {MAX_TASKS:,}; cut by row order (--tasks)"
        )
    groups = {label: np.flatnonzero(codes == code) for code, label in enumerate(labels)}
    for label, rows in groups.items():
        if len(rows) < 2:
            raise InputError(
                f"row {cells.frame.index[rows[0]]}, column {name!r}: task {label!r} has only this row, "
                "and needs one to train on and one to test on"
            )
    return groups
