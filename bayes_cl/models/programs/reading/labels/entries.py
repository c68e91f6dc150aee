"""A batch with indices in place of its labels, and with the sizes that it leaves out."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from bayes_cl.arguments import Arguments
from bayes_cl.arrays import as_tensor
from bayes_cl.errors import InputError, warn
from bayes_cl.labels import (
    Grouping,
    as_entries,
    as_labels,
    by_column,
    extended,
    has_text,
    is_categorical,
    joined,
)
from bayes_cl.models.programs.call import ITEM, Signature
from bayes_cl.models.programs.reading.labels import plates
from bayes_cl.models.programs.reading.labels.probe import Probe
from bayes_cl.models.programs.reading.roles import as_constant
from bayes_cl.task import Task

Cells = dict[str, np.ndarray]  # the labels in each column
Tables = dict[str, dict[Any, Any]]  # the constants that are given as {label: value}

_LEAST_CODE = 1000  # a first batch whose indices all lie beyond it probably holds codes


@dataclass
class Batch:
    """A user's `values` by argument.

    Attributes:
        like: an earlier task of their head.
        marked: the arguments whose whole numbers are labels.
        probe: sets up a task for experiments.
    """

    signature: Signature
    values: dict[str, Any]
    given: Arguments
    like: Task | None
    marked: Collection[str]
    probe: Callable[[Task], Probe]

    def __post_init__(self) -> None:
        self.earlier = [one for one in (self.like, self.given.latest) if one is not None]
        self.known = joined(*(one.roles.groupings for one in self.earlier))

    def readings(self) -> Iterator[list[str]]:
        """Each way to say which columns hold labels, the likeliest first.

        A list of words may be a constant, and a categorical of numbers may be just those numbers.
        """
        labelled = by_column(self.known)
        numbered = {name for one in self.earlier for name in one.rows if name not in labelled}
        if late := numbered.intersection(self.marked):
            raise InputError(f"{min(late)} has held indices so far, so it cannot hold labels now")
        tables = self._dicts()
        single = {name: one for name, one in self.values.items() if name not in tables}
        sure = [name for name in single if name in labelled or name in self.marked]
        if self.like is not None:
            yield sure
            return
        new = {name: one for name, one in single.items() if name not in {*sure, *numbered}}
        texts = [name for name in new if has_text(new[name])]
        sure += [name for name in texts if not isinstance(new[name], list | tuple)]
        lengths = {len(one) for one in single.values() if _is_column(one) and not has_text(one)}
        lengths |= {len(single[name]) for name in sure if _is_column(single[name])}
        words = [name for name in texts if not lengths or len(new[name]) in lengths]
        codes = [name for name in new if is_categorical(new[name])]
        ways = [sure + words, sure]
        ways.insert(0 if self._lacking() else 2, sure + words + codes)
        distinct = dict.fromkeys(tuple(name for name in single if name in way) for way in ways)
        yield from map(list, distinct)

    def indexed(self, columns: Sequence[str]) -> tuple[dict[str, Any], tuple[Grouping, ...]]:
        """The values as the program takes them, and all the groupings so far."""
        unused = self.like.roles.outcomes if self.like and self.given.outcomes == "unused" else ()
        values = dict(self.values)
        cells: Cells = {}
        for name in columns:
            try:
                cells[name] = as_labels(values[name], name)
            except InputError:
                if name not in unused:  # which may be yet to be filled in
                    raise
                del values[name]
        tables, about = self._tables(cells)
        values = {name: one for name, one in values.items() if _argument(name) not in tables}
        groupings = self.known
        if self.like is None and cells:
            groupings = joined(groupings, self._find(values, cells, tables, about))
        done: list[Grouping] = []
        for grouping in _outermost_last(groupings):
            if grouping.labels is not None:
                grouping = self._number(grouping, values, cells, tables)
            done.append(grouping)
        groupings = joined(groupings, done)
        if not cells or self.like is not None:
            groupings = joined(groupings, self._find_sizes(values, groupings))
        return values | self._sizes(values, groupings), groupings

    def _lacking(self, groupings: Sequence[Grouping] = ()) -> list[str]:
        """The arguments that are needed, and that only a plate's size could fill."""
        spared = [*self.values, *(name for one in groupings for name in one.sizes + one.tables)]
        if self.like is not None:
            spared += [*self.like.rows, *self.like.roles.counts]
        present = {_argument(name) for name in spared}
        return [name for name in self.signature.required if name not in present]

    def _is_taken(self, name: str) -> bool:
        """Whether this head needs the constant."""
        return name in (self.signature.required if self.like is None else self.like.constants)

    def _dicts(self) -> Tables:
        """Those with text for keys have been taken apart."""
        found: Tables = {}
        for name, value in self.values.items():
            argument, is_item, key = name.partition(ITEM)
            if is_item:
                found.setdefault(argument, {})[key] = value
            elif isinstance(value, Mapping):
                found[name] = dict(value)
        return found

    def _tables(self, cells: Cells) -> tuple[Tables, dict[str, list[str]]]:
        """The dicts whose keys are labels; and on a first batch, the columns that have those."""
        dicts = self._dicts()
        if self.like is not None:
            names = [name for one in self.known for name in one.tables]
            if plain := [name for name in names if name in self.values and name not in dicts]:
                raise InputError(f"{plain[0]} must be a dict from each label to its value")
            return {name: dicts[name] for name in names if name in dicts}, {}
        labels = {name: set(own.flat) for name, own in cells.items()}
        about: dict[str, list[str]] = {}
        for _ in dicts:  # one may be about the values of another
            for name, table in dicts.items():
                if columns := [one for one in labels if one != name and labels[one] <= {*table}]:
                    about[name] = columns
                    used = [table[key] for column in columns for key in labels[column]]
                    if name in self.marked or has_text(used):
                        labels[name] = set(as_labels(used, name).flat)
        for name in dicts.keys() - about.keys():
            for column, own in labels.items():
                if own & {*dicts[name]} and not any(map(_is_column, dicts[name].values())):
                    raise _no_value(name, min(own - {*dicts[name]}), column)
        return {name: dicts[name] for name in about}, about

    def _find(
        self, values: dict[str, Any], cells: Cells, tables: Tables, about: dict[str, list[str]]
    ) -> list[Grouping]:
        """The groupings of a head's first batch."""
        told = {name: _told(name, own) for name, own in cells.items()}
        trial = values | {name: np.zeros(own.shape, int) for name, own in cells.items()}
        for name, table in tables.items():
            example = [next(iter(table.values()))] * plates.SIZE
            if name in self.marked or has_text(example):
                told[name] = f"{name} holds labels"
                trial[name] = np.zeros(np.shape(example), int)
            else:
                trial[name] = torch.ones_like(as_tensor(example, name))
        probe = self._set_up(trial, told, tables)
        found = plates.of_labels(probe, told, about)
        columns = [name for name in plates.indices(probe) if name not in told]
        sizes = (plates.of_indices(probe, size, columns) for size in self._lacking(found))
        return [*found, *filter(None, sizes)]

    def _set_up(self, trial: dict[str, Any], told: dict[str, str], tables: Tables) -> Probe:
        """A size may also be an argument whose default is None."""
        lacking = self._lacking()
        taken = {*map(_argument, self.values), *self.signature.required, *self.signature.valued}
        optional = [name for name in self.signature.names if name not in taken]
        failures = []
        for extra in dict.fromkeys([(), *((name,) for name in optional), tuple(optional)]):
            try:
                sizes = [*lacking, *extra]
                return plates.set_up(trial, told, tables, sizes, self.given.head, self.probe)
            except InputError as error:
                failures.append(error)
        guess = f" and a guess for {', '.join(lacking)}, which is not given" * bool(lacking)
        first = next(iter(told.values()))
        cause = failures[0]
        raise InputError(f"{first}. With indices in its place{guess}, {cause}") from cause

    def _find_sizes(self, values: dict[str, Any], known: Sequence[Grouping]) -> list[Grouping]:
        """The groupings of whole numbers whose sizes are left out. Any others are missed later."""
        if not (lacking := self._lacking(known)):
            return []
        with suppress(InputError):
            if self.like is None:
                probe = plates.set_up(values, (), (), lacking, self.given.head, self.probe)
            else:
                probe = self.probe(self.like)
            columns = [name for name in plates.indices(probe) if name not in by_column(known)]
            sizes = [size for size in lacking if type(probe.values.get(size)) is int]
            return [*filter(None, (plates.of_indices(probe, size, columns) for size in sizes))]
        return []

    def _number(
        self, grouping: Grouping, values: dict[str, Any], cells: Cells, tables: Tables
    ) -> Grouping:
        """With its new labels, row by row. Its columns and tables in `values` follow them."""
        labels = grouping.labels or ()
        columns = [name for name in grouping.columns if name in cells]
        by_length: dict[int, list[np.ndarray]] = {}
        for name in columns:
            own = cells[name]
            by_length.setdefault(len(own), []).append(own.reshape(len(own), -1))
        for parts in by_length.values():
            labels = extended(labels, np.hstack(parts).flat, " and ".join(columns))
        values |= {name: as_entries(cells[name], labels, name) for name in columns}
        if grouping.room is not None and len(labels) > grouping.room:
            raise InputError(
                f"{labels[grouping.room]!r} is label number {grouping.room + 1} of "
                f"{grouping.columns[0]}, but the program's plate has {grouping.room} entries; "
                "make its size an argument"
            )
        grouping = replace(grouping, labels=labels)
        for name in grouping.tables:
            if name in tables or self._is_taken(name):
                self._look_up(name, tables.get(name, {}), grouping, values, cells)
        return grouping

    def _look_up(
        self,
        name: str,
        table: Mapping[Any, Any],
        grouping: Grouping,
        values: dict[str, Any],
        cells: Cells,
    ) -> None:
        """A table as an array in the order of the entries. Earlier ones need not be given again."""
        held = [one.constants[name] for one in self.earlier if name in one.constants]
        earlier = max(held, key=len).tolist() if held else []
        if outer := by_column(self.known).get(name):
            earlier = np.array(outer.labels, object)[np.array(earlier, int)].tolist()
        labels = grouping.labels or ()
        found = dict(zip(labels, earlier, strict=False)) | dict(table)
        if lacking := [label for label in labels if label not in found]:
            raise _no_value(name, lacking[0], grouping.columns[0])
        column = [found[label] for label in labels]
        if name in self.marked or outer or has_text(column):
            cells[name] = as_labels(column, name)
        else:
            values[name] = as_tensor(column, name)

    def _sizes(self, values: dict[str, Any], groupings: Sequence[Grouping]) -> dict[str, int]:
        """A plate never shrinks. One that is given larger has entries to spare."""
        sizes: dict[str, int] = {}
        for grouping in groupings:
            columns = [name for name in grouping.columns if name in values]
            for name in grouping.sizes:
                if name in values:
                    _require_room(grouping, name, as_constant(values[name], name))
                elif columns or self._is_taken(name):
                    needed = [len(grouping.labels or ()), sizes.get(name, 1)]
                    needed += [one.constants.get(name, 0) for one in self.earlier]
                    if grouping.labels is None:
                        needed += [_extent(values[c], c, name, not self.earlier) for c in columns]
                    sizes[name] = max(needed)
        return sizes


def _outermost_last(groupings: Sequence[Grouping]) -> Iterator[Grouping]:
    """A state's labels come from the table of each county's state, so the counties go first."""
    left = list(groupings)
    while left:
        tables = {name for one in left for name in one.tables}
        yield left.pop(next((at for at, one in enumerate(left) if not tables & {*one.columns}), 0))


def _require_room(grouping: Grouping, name: str, size: Any) -> None:
    count = len(grouping.labels or ())
    if type(size) is int and (size < count or (size > count and grouping.tables)):
        raise InputError(
            f"{name} is {size}, but {' and '.join(grouping.columns)} have had {count} labels "
            "with these rows; leave it out, and it follows them"
        )


def _extent(values: Any, column: str, size: str, first: bool) -> int:
    """The greatest index plus one. Gaps and fractions are refused later."""
    indices = as_tensor(values, column).double().nan_to_num(0, 0, 0)
    extent = int(indices.max()) + 1 if indices.numel() else 1
    if first and extent > _LEAST_CODE and indices.min() >= _LEAST_CODE:
        warn(
            f"{column} begins at {int(indices.min()):,}, so {size} is {extent:,}. If it holds "
            f"codes, give the model labels=[{column!r}], or the command --categorical {column}"
        )
    return extent


def _told(name: str, cells: np.ndarray) -> str:
    label = cells.flat[0]
    if isinstance(label, str):
        return f"{name} has text in row 0, {label[:40]!r}"
    return f"{name} holds labels, such as {label}"


def _no_value(table: str, label: Any, column: str) -> InputError:
    return InputError(f"{table} has no value for {label!r}, which is a label of {column}")


def _argument(name: str) -> str:
    return name.partition(ITEM)[0]


def _is_column(value: Any) -> bool:
    sized = hasattr(value, "__len__") and getattr(value, "shape", None) != ()
    return sized and not isinstance(value, str | bytes | Mapping)
