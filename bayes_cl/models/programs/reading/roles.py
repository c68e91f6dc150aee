"""Sorting a user's arguments into a program's rows, counts and constants."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from bayes_cl.arguments import Arguments, read_rows
from bayes_cl.arrays import as_tensor, require_equal_lengths, require_finite
from bayes_cl.columns import columns_by_argument
from bayes_cl.errors import InputError, unknown
from bayes_cl.frames import is_frame
from bayes_cl.frozen import replace
from bayes_cl.models.programs.call import ITEM, Signature
from bayes_cl.models.programs.reading.dtypes import too_long
from bayes_cl.task import Task


def by_argument(signature: Signature, given: Arguments, like: Task | None) -> dict[str, Any]:
    """All that is given, under the function's own names."""
    named = like is not None and not like.roles.aliases  # earlier tasks went by name
    values = dict(given.named)
    if _is_table(signature, given, like):
        valued = [*signature.valued, *(() if like is None else like.roles.counts)]
        values = columns_by_argument(signature.names, given.x, values, valued)
    else:
        for index, (name, value) in enumerate({"x": given.x, "y": given.y}.items()):
            if value is None:
                continue
            by_name = name in signature.names and (named or given.named or given.x is None)
            if not by_name and (index >= len(signature.pair) or signature.pair[index] in values):
                raise unknown("argument", name, signature.names)
            values[name if by_name else signature.pair[index]] = value
    for name in values:
        if name not in signature.names and not signature.open and name not in signature.pair:
            raise unknown("argument", name, signature.names)
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping) and value and all(isinstance(key, str) for key in value):
            flat |= {f"{name}{ITEM}{key}": item for key, item in value.items()}
        elif value is not None or name in signature.required:
            flat[name] = value
    return flat


def require_arguments(
    signature: Signature, values: Collection[str], like: Task | None, complete: bool
) -> None:
    """Only a prediction's outcomes, and what has a default or counts the rows, may be left out."""
    needed = [*signature.required]
    spared: list[str] = []
    if like is not None:
        needed += like.rows if complete else ()
        spared += [*like.roles.counts, *(() if complete else like.roles.outcomes)]
    present = {*values, *(name.partition(ITEM)[0] for name in (*values, *spared)), *spared}
    if missing := [name for name in dict.fromkeys(needed) if name not in present]:
        raise InputError(f"the program needs {', '.join(missing)}, which is not given")


def like_earlier(values: dict[str, Any], given: Arguments, like: Task) -> Task:
    """The task in which each name has the role that it had in `like`."""
    rows = {name: value for name, value in values.items() if name in like.rows}
    if given.outcomes == "unused":  # a column that is yet to be filled in says nothing
        unfilled = [
            name
            for name in like.roles.outcomes
            if name in rows and _is_unfilled(rows[name], name, like)
        ]
        values = {name: values[name] for name in values if name not in unfilled}
        rows = {name: rows[name] for name in rows if name not in unfilled}
    counts = {name: as_constant(values[name], name) for name in like.roles.counts if name in values}
    task = read_rows(rows, given.head, like, max([1, *counts.values()]))
    for name, count in counts.items():
        if count != len(task):
            raise InputError(f"{name} counts the rows, but it is {count} and they are {len(task)}")
    constants = {
        name: as_constant(values[name], name) for name in values if name not in rows | counts
    }
    for name, value in constants.items():
        if name not in like.constants and isinstance(value, Tensor) and value.dim():
            raise InputError(f"{name} was not given in earlier tasks; give it in all or in none")
    return task.replace(constants=constants) if constants else task


def possible_tasks(
    values: dict[str, Any], given: Arguments, rows: Collection[str], constants: Collection[str]
) -> Iterator[Task]:
    """Each way to take the arrays of one length as the rows, unless the user has named them."""
    converted = {name: as_constant(value, name) for name, value in values.items()}
    arrays = {
        name: value
        for name, value in converted.items()
        if isinstance(value, Tensor) and value.dim() and name not in constants
        if not rows or name in rows
    }
    if not arrays:
        raise InputError("there are no rows: give an array with one entry for each example")
    if rows:
        require_equal_lengths(arrays)
    for length in dict.fromkeys(map(len, arrays.values())):
        own = {name: values[name] for name, array in arrays.items() if len(array) == length}
        task = read_rows(own, given.head, None)
        others = {name: value for name, value in converted.items() if name not in own}
        yield task.replace(constants=others, roles=replace(task.roles, outcomes=()))


def possible_counts(task: Task) -> Iterator[Task]:
    """Each way to take whole numbers that equal the number of rows as counts, the fewest first."""
    equal = [name for name, one in task.constants.items() if type(one) is int and one == len(task)]
    equal = [name for name in equal if not any(name in one.sizes for one in task.roles.groupings)]
    # A plate of one row broadcasts to any number, so it would pass for a constant.
    for counts in _subsets(equal, lambda size: -size if len(task) == 1 else size):
        constants = {name: one for name, one in task.constants.items() if name not in counts}
        yield task.replace(constants=constants, roles=replace(task.roles, counts=counts))


def with_ranges(task: Task) -> Task:
    """The task, with the ranges of its indices joined to those of earlier tasks."""
    if all(values.dtype != torch.long for values in task.rows.values()):
        return task
    ranges = dict(task.roles.ranges)
    others = {*task.roles.blank, *too_long(task)}
    for name, values in task.rows.items():
        if values.dtype == torch.long and name not in others:
            ends = [int(values.min()), int(values.max()), *ranges.get(name, ())]
            ranges[name] = min(ends), max(ends)
    return task.replace(roles=replace(task.roles, ranges=ranges))


def as_constant(value: Any, name: str) -> Any:
    """Numbers as Python's, arrays as tensors of their own, and anything else as it is."""
    if getattr(value, "ndim", None) == 0:
        keeps_methods = isinstance(value, Tensor) and value.is_floating_point()
        if getattr(value.dtype, "kind", "") in ("M", "m"):  # `item` would give its raw ticks
            as_tensor(value, name)
        return value.detach().clone() if keeps_methods else value.item()
    words = isinstance(value, list) and any(isinstance(item, str) for item in value)
    if words or not (isinstance(value, list | range) or hasattr(value, "shape")) or callable(value):
        return value if callable(value) else copy.deepcopy(value)  # the caller may change it
    return as_tensor(value, name).clone()


def require_finite_constants(task: Task) -> None:
    for name, value in task.constants.items():
        if isinstance(value, Tensor | float) and torch.as_tensor(value).isnan().any():
            require_finite(torch.atleast_1d(torch.as_tensor(value)), name)


def _is_table(signature: Signature, given: Arguments, like: Task | None) -> bool:
    """Whether x is a data frame of the arguments, rather than the matrix of the first one."""
    if not is_frame(given.x) or given.y is not None:
        return False
    columns = set(map(str, given.x.columns))
    first = next(iter(signature.pair), "")
    if like is not None and first in like.rows and like.rows[first].dim() > 1:
        known = like.roles.columns.get(first)
        if columns == set(known) if known else len(columns) == like.rows[first].shape[1]:
            return False
    return bool(columns & set(signature.names))


def _is_unfilled(values: Any, name: str, like: Task) -> bool:
    """Gaps in a lone outcome do not matter, but another outcome may depend on this one."""
    gaps = as_tensor(values, name).isnan()
    return bool(gaps.any() if len(like.roles.outcomes) == 1 else gaps.all())


def _subsets(names: list[str], rank: Any) -> Iterator[tuple[str, ...]]:
    for size in sorted(range(len(names) + 1), key=rank):
        yield from combinations(names, size)
