"""A user's arguments as rows for a module: named inputs, their dtypes, and the targets y."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bayes_cl.arguments import Arguments, read_labels, read_pair, read_rows
from bayes_cl.arrays import require_finite, require_unrounded
from bayes_cl.errors import InputError, unknown
from bayes_cl.frames import column_names
from bayes_cl.models.networks.anatomy.survey import MISFITS
from bayes_cl.task import Rows, Task

_TARGETS = ("labels", "label")  # what Hugging Face's collators and data sets call y


def read(given: Arguments, like: Task | None, required: Sequence[str], grows: bool) -> Task:
    """`required` are the module's own arguments. If it `grows`, y holds labels of any kind."""
    given = _by_name(given, required)
    classes = () if like is None else like.roles.classes
    if grows and given.y is None and not given.named and "y" in column_names(given.x):
        given = replace(given, x=given.x.drop("y"), y=given.x["y"])
    if grows and given.y is not None and given.outcomes != "unused":
        places, classes = read_labels(given.y)
        given = replace(given, y=places)
    task = _read_named(given, like) if given.named else read_pair(given, like)
    if missing := [name for name in task.roles.blank if name != "y"]:
        raise InputError(f"{missing[0]} is missing; it was given in earlier tasks")
    if like is not None:
        require_same_numbers(task, like.rows)
    return task.replace(roles=replace(task.roles, classes=classes))


def require_same_numbers(given: Task, cast: Rows) -> None:
    """Refuse rows that would lose whole units in the module's dtype, which is the user's choice."""
    for name in (name for name in given.rows if name in cast and cast[name].is_floating_point()):
        advice = "subtract an origin or take larger units, or use module.double()"
        columns = given.roles.columns.get(name, ())
        require_unrounded(given.rows[name], cast[name].dtype, name, advice, columns)


def fitted_inputs(
    rows: Rows, like: Tensor, run: Callable[[Rows], Tensor], padded: bool
) -> tuple[Rows, Tensor]:
    """The inputs in dtypes that the module takes, and its outputs for a few of them.

    A lone x of integers holds numbers, unless the module can only take indices. Named integers are
    tried as indices first, and then each of them as numbers. Floats that are whole come last.
    """
    failures = []
    for indices in _possible_indices(rows):
        dtypes = {name: _index_dtype(name, rows[name]) for name in indices}
        few = _extreme_rows([rows[name] for name in indices], padded)
        try:
            with _WithinVocabulary():
                outputs = run(_cast({name: rows[name][few] for name in rows}, dtypes, like))
        except InputError:
            raise
        except MISFITS as error:
            failures.append(error)
        else:
            return _cast(rows, dtypes, like), outputs
    shapes = ", ".join(f"{name} of shape {tuple(values.shape)}" for name, values in rows.items())
    causes = "; or else ".join(dict.fromkeys(map(str, failures)))
    raise InputError(f"{shapes} does not fit the module: {causes}")


def _by_name(given: Arguments, required: Sequence[str]) -> Arguments:
    """With the targets as y, and a tuple of inputs under the names of the module's arguments."""
    named = dict(given.named)
    x = given.x
    y = given.y
    for name in _TARGETS:
        if y is None and name not in required:
            y = named.pop(name, None)
    if isinstance(x, tuple | list) and len(x) == len(required) > 1 and not named:
        x, *others = x
        named = dict(zip(required[1:], others, strict=True))
    if required and required[0] in named and x is None:  # so that it may come either way
        x = named.pop(required[0])
    return replace(given, x=x, y=y, named=named)


def _read_named(given: Arguments, like: Task | None) -> Task:
    if given.y is None and given.outcomes == "required":
        raise InputError("update needs targets, as y or labels")
    values = {"x": given.x, **given.named, "y": None if given.outcomes == "unused" else given.y}
    values = {name: value for name, value in values.items() if value is not None}
    if like is not None and (strange := [name for name in values if name not in like.rows]):
        raise unknown("argument", strange[0], [*like.rows, "head"])
    task = read_rows(values, given.head, like)
    for name in values:
        require_finite(task.rows[name], name, name == "y", task.roles.columns.get(name, ()))
    return task


def _possible_indices(rows: Rows) -> Iterator[list[str]]:
    integers = [name for name, values in rows.items() if not values.is_floating_point()]
    if rows.keys() == {"x"}:
        yield from [[], integers][: 1 + len(integers)]
    else:
        yield from [integers, *([one for one in integers if one != name] for name in integers), []]
    floats = [name for name in rows if name not in integers and (rows[name] % 1 == 0).all()]
    yield from ([*integers, name] for name in floats)
    if len(floats) > 1:
        yield integers + floats


def _index_dtype(name: str, values: Tensor) -> torch.dtype:
    return torch.bool if values.dtype == torch.bool and name != "x" else torch.long


def _cast(rows: Rows, dtypes: dict[str, torch.dtype], like: Tensor) -> Rows:
    return {name: rows[name].to(like.device, dtypes.get(name, like.dtype)) for name in rows}


def _extreme_rows(indices: Sequence[Tensor], padded: bool) -> list[int]:
    """Rows with each column's lowest and highest index. All tokens count as one column."""
    rows = {0}
    for values in indices:
        columns = values.reshape(len(values), -1).long()
        lowest, highest = columns, columns
        if padded or columns.shape[1] > 64:
            lowest, highest = columns.aminmax(dim=1, keepdim=True)
        rows |= {*lowest.argmin(0).tolist(), *highest.argmax(0).tolist()}
    return [0, *sorted(rows)]  # two or more, since a module may squeeze a lone row


class _WithinVocabulary(TorchFunctionMode):
    """Checks ids before they are looked up: on a GPU, a bad one would end the process."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.embedding, F.embedding_bag) and not args[0].is_floating_point():
            ids, table = args[:2]
            if len(beyond := ids[(ids < 0) | (ids >= len(table))]):
                raise InputError(
                    f"id {int(beyond[0])} is beyond the vocabulary of an embedding, which takes 0 "
                    f"to {len(table) - 1}; check the tokenizer, and the length of the sequences"
                )
        return func(*args, **kwargs or {})
