"""Finding which plate each column indexes, and which argument is its size."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from bayes_cl.errors import InputError
from bayes_cl.labels import Axis, Grouping, joined
from bayes_cl.models.programs.reading.labels.probe import Probe, cycling
from bayes_cl.models.programs.reading.roles import as_constant
from bayes_cl.task import Head, Task

SIZE = 7  # of a plate on trial
_MOST_UNKNOWN = 5  # arguments whose values are looked for


def set_up(
    values: Mapping[str, Any],
    labelled: Collection[str],
    tables: Collection[str],
    lacking: Sequence[str],
    head: Head,
    probe: Callable[[Task], Probe],
) -> Probe:
    """The batch on trial, under the first sizes with which the program runs.

    Args:
        values: with zeros in place of labels, and `SIZE` equal entries in each of the `tables`.
    """
    given = {name: as_constant(value, name) for name, value in values.items()}
    arrays = {name: one for name, one in given.items() if isinstance(one, Tensor) and one.dim()}
    columns = [name for name in labelled if name not in tables]
    given |= {name: _zeros_and_ones(arrays[name], place) for place, name in enumerate(columns)}
    lengths = {name: len(arrays[name]) for name in (*columns, *arrays) if name not in tables}
    if not lengths or len(lacking) > _MOST_UNKNOWN:
        raise InputError("the sizes cannot be found")
    count = lengths[columns[0]] if columns else max(lengths.values())
    options = {name: [*dict.fromkeys([SIZE, *lengths.values()])] for name in lacking}
    for name, value in given.items():
        if type(value) is int and (tables or value == 1):
            options[name] = [SIZE, value]
    others = {name: one for name, one in arrays.items() if name not in (*labelled, *tables)}
    # A column of zeros would hide its slope, and an index may not fit a plate on trial.
    ones = {name: torch.ones_like(one) for name, one in others.items() if not one.any()}
    small = {name: one.clamp(0, 1) for name, one in others.items() if _holds_numerals(one)}
    ways = [given | ones, *[given | ones | small] * bool(small), *[given] * bool(ones)]
    failures = []
    for sizes, data in product(product(*options.values()), ways):
        rows = {name: _wide(data[name]) for name in lengths if lengths[name] == count}
        constants = {name: data[name] for name in data if name not in rows}
        constants |= dict(zip(options, sizes, strict=True))
        try:
            return probe(Task(rows=rows, head=head, constants=constants))
        except InputError as error:
            failures.append(error)
    raise failures[0]


def of_indices(probe: Probe, size: str, columns: Sequence[str]) -> Grouping | None:
    """Those of the columns whose greatest index is one less than this argument, if any is."""
    value = probe.values[size]
    arrays = [one for one in probe.task.constants.values() if isinstance(one, Tensor)]
    # Data about the groups keep the plate from growing alone.
    pinned = any(value in one.shape for one in arrays) and not probe.in_range({size: value + 1})

    def fits(name: str, index: int, others: Mapping[str, int]) -> bool:
        return probe.in_range({**others, name: torch.full_like(probe.values[name], index)})

    found = tuple(
        name
        for name in columns
        if fits(name, value - 1, {}) and not fits(name, value, {})
        if pinned or fits(name, value, {size: value + 1})
    )
    return Grouping(found, (size,)) if found else None


def of_labels(
    probe: Probe, told: Mapping[str, str], tables: Mapping[str, Collection[str]]
) -> tuple[Grouping, ...]:
    """The groupings of the columns of labels, with none of the labels yet.

    Args:
        told: for each such column, how an error describes it.
        tables: for each constant that is given by label, the columns whose labels it has.
    """
    groupings = joined(_of_column(probe, name, told[name], tables) for name in told)
    numbered = [*_numbered(probe, [name for name in indices(probe) if name not in told])]
    joined(groupings, numbered)  # refuses labels and indices on one plate
    for table in tables:
        if len(owners := [one.columns[0] for one in groupings if table in one.tables]) > 1:
            raise InputError(
                f"{table} has an entry for each label of {' and of '.join(owners)}, so it is "
                "unclear which it is about; give the two plates labels that differ"
            )
    claimed = {axis for one in (*groupings, *numbered) for axis in one.axes}
    sized = [_sized(probe, grouping) for grouping in groupings]
    for grouping in sized:
        _require_exchangeable(probe, grouping, claimed, told[grouping.columns[0]], [*told, *tables])
    return tuple(_with_other_axes(probe, one, sized) for one in sized)


def indices(probe: Probe) -> list[str]:
    """The arrays that the program takes as whole numbers."""
    return [name for name, one in probe.values.items() if getattr(one, "dtype", 0) == torch.long]


def _of_column(
    probe: Probe, name: str, told: str, tables: Mapping[str, Collection[str]]
) -> Grouping:
    try:
        uneven = probe.tells_apart(name, probe.level)
    except Exception:
        uneven = True
    if uneven:
        raise _not_exchangeable(told, _other_arrays(probe, [name, *tables], 0))
    axes = tuple(probe.axes(name))
    own = tuple(table for table, columns in tables.items() if name in columns)
    if not (axes or own):
        raise InputError(f"{told}, but it indexes no plate of the program; give it as numbers")
    return Grouping((name,), labels=(), plates=_plates(probe, axes), axes=axes, tables=own)


def _numbered(probe: Probe, columns: Sequence[str]) -> Iterator[Grouping]:
    """What the columns of whole numbers index, where that can be told."""
    for name in columns:
        with suppress(Exception):
            if not probe.tells_apart(name, probe.level):
                axes = tuple(probe.axes(name))
                yield Grouping((name,), plates=_plates(probe, axes), axes=axes)


def _plates(probe: Probe, axes: Sequence[Axis]) -> tuple[str, ...]:
    names = (probe.sketch.plates[site].get(axis) for site, axis in axes)
    return tuple(dict.fromkeys(filter(None, names)))


def _sized(probe: Probe, grouping: Grouping) -> Grouping:
    """With the arguments that lengthen its axes. Its tables may do so, or its own columns."""
    axes = set(grouping.axes)
    numbers = [name for name, value in probe.values.items() if type(value) is int]
    grown = probe.resized(_longer(probe, grouping.tables)) if grouping.tables else set()
    sizes = {}
    for name in numbers:
        sizes[name] = probe.resized(_longer(probe, [name, *grouping.tables])) & axes - grown
    grown = grown.union(*sizes.values())
    if not axes <= grown:
        grown |= probe.resized(
            {name: torch.zeros_like(probe.values[name]) for name in grouping.columns}
        )
    room = min((probe.shapes[site][axis] for site, axis in axes - grown), default=None)
    return replace(grouping, sizes=tuple(name for name in sizes if sizes[name]), room=room)


def _with_other_axes(probe: Probe, grouping: Grouping, everyone: Sequence[Grouping]) -> Grouping:
    """With those in its plates, and those of deterministic sites that grow as it does."""
    axes = [
        (site, axis)
        for site, plates in probe.sketch.plates.items()
        for axis, plate in plates.items()
        if plate in grouping.plates
    ]
    shared = {size for other in everyone if other is not grouping for size in other.sizes}
    if (own := [*grouping.sizes, *grouping.tables]) and shared.isdisjoint(own):
        grown = probe.resized(_longer(probe, own))
        axes += sorted(axis for axis in grown if axis[0] in probe.sketch.derived)
    return replace(grouping, axes=tuple(dict.fromkeys([*grouping.axes, *axes])))


def _require_exchangeable(
    probe: Probe, grouping: Grouping, claimed: Collection[Axis], told: str, keyed: Sequence[str]
) -> None:
    """A label's entry depends on when it arrives, so that must make no difference."""
    size = max((probe.shapes[site][axis] for site, axis in grouping.axes), default=SIZE)
    indexed = {site for site, _ in claimed}
    # Such a site may lie along the plate too, and be read by a prior alone.
    level = [name for name, shape in probe.shapes.items() if size in shape and name not in indexed]
    point = probe.rough | {name: probe.level[name] for name in level}
    others = _other_arrays(probe, keyed, size)
    if not probe.is_exchangeable(grouping.columns, grouping.axes, size, point, {}):
        raise _not_exchangeable(told, others)
    for name in others:  # its entries may be equal so far
        values = probe.values[name]
        if (values[:size] == values[0]).all():
            varied = values[[0] * size] if len(values) == 1 else values.clone()
            varied[1:] = (varied[1:] == 0).to(varied)
            if probe.in_range(given := {name: varied}) and not probe.is_exchangeable(
                grouping.columns, grouping.axes, size, point, given
            ):
                raise _not_exchangeable(told, [name])


def _other_arrays(probe: Probe, keyed: Collection[str], size: int) -> list[str]:
    """Those that may hold data about the groups, in an order that only the user knows."""
    return [
        name
        for name, one in probe.values.items()
        if isinstance(one, Tensor) and one.dim() and len(one) and name not in keyed
        if name in probe.task.constants or len(one) == size
    ]


def _not_exchangeable(told: str, arrays: Sequence[str]) -> InputError:
    remedy = "Give it as numbers"
    if arrays:
        remedy = (
            f"If {' or '.join(arrays)} holds data about its groups, give that as a dict from "
            "each label to its value; else give the column as numbers"
        )
    return InputError(
        f"{told}, but the program tells its values apart by number, as arithmetic, an order, a "
        f"baseline or an array about the groups does, and labels are numbered as they arrive. "
        f"{remedy}"
    )


def _longer(probe: Probe, names: Collection[str]) -> dict[str, Any]:
    values = {name: probe.values[name] for name in names}
    return {
        name: one + 1 if type(one) is int else torch.cat([one, one[:1]])
        for name, one in values.items()
    }


def _zeros_and_ones(like: Tensor, start: int) -> Tensor:
    """Not as many of each in every row of a matrix, whose entries may be summed."""
    return cycling(like, 2 if like.dim() == 1 else 3, start) % 2


def _holds_numerals(values: Tensor) -> bool:
    """Whether they are whole numbers, and not just zeros and ones."""
    values = values.double().nan_to_num()
    return not values.frac().any() and not values.equal(values.clamp(0, 1))


def _wide(values: Tensor) -> Tensor:
    return values.double() if values.is_floating_point() else values
