"""Several tasks of one model, made to agree in names, dtypes and sizes of plates."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bayes_cl.arguments import Arguments, conform
from bayes_cl.arrays import require_finite
from bayes_cl.errors import InputError
from bayes_cl.frozen import replace
from bayes_cl.models.base import Model
from bayes_cl.task import Head, Task, groupings_of


def by_name(
    model: Model, places: Sequence[Any], named: Mapping[str, Any], usual: Sequence[str]
) -> tuple[Any, Any, Any, dict[str, Any]]:
    """A call's x, y, head and other data.

    Values that are given by position take the `usual` names, such as x, y and head. Where those do
    not fit, they are a program's own arguments, in its order.
    """
    names = usual
    if (own := model.signature) is not None:
        head = dict(zip(usual, places, strict=False)).get("head")
        is_head = head is None or ((own.has_heads or own.any_head) and np.ndim(head) == 0)
        fits = len(places) <= len(usual) and is_head and not named.keys() & usual[: len(places)]
        if not fits and (len(places) <= len(own.ordered) or len(places) > len(usual)):
            names = own.ordered
    if len(places) > len(names):
        raise InputError(
            f"{len(places)} values are given by position, but the model takes {', '.join(names)}"
        )
    data = dict(zip(names, places, strict=False))
    if twice := data.keys() & named.keys():
        raise InputError(f"{min(twice)} is given twice: by position, and by name")
    data |= named
    return data.pop("x", None), data.pop("y", None), data.pop("head", None), data


def with_own_names(model: Model, task: Task) -> Task:
    """`Task(x, y)` under the names that a program has for x and y."""
    return task if model.signature is None else model.signature.named(task)


def prepare_like(model: Model, task: Task, like: Task | None) -> Task:
    """The task checked against the model, in the shapes and dtypes of an earlier one."""
    if task.roles.dependence:  # reading it has joined it to the earlier rows
        return task
    task = with_own_names(model, task)
    if like is None:
        task = model.prepare(task.replace(roles=replace(task.roles, seen=len(task))))
    else:
        task = model.prepare(conform(task, like))
    if model.signature is None:  # a program judges its own values
        for name, values in task.rows.items():  # a narrower dtype can overflow
            require_finite(values, name, missing=True)
    return task


def read_batches(model: Model, batches: Iterable[Any], latest: Task | None = None) -> list[Task]:
    """Each batch as `update` would read it: a task, or a dict or data frame of named data.

    Their labels go on from those of `latest`.
    """
    model = model.by_rows
    templates: dict[Head, Task] = {}
    tasks = []
    for batch in batches:
        if not isinstance(batch, Task):
            given = replace(Arguments.of(batch, None, None, {}), latest=latest)
            batch = model.read(given, templates.get(given.head))
        tasks.append(prepare_like(model, batch, templates.get(batch.head)))
        latest = templates[batch.head] = tasks[-1].template()
    return tasks


def widened(model: Model, tasks: Sequence[Task]) -> list[Task]:
    """The tasks, each with all the groups that any of them has."""
    if groupings := groupings_of(tasks):  # a plate with room to spare gains labels, but no entry
        tasks = [task.with_groupings(groupings) for task in tasks]
    if not any(task.constants for task in tasks):
        return list(tasks)
    widest = max(tasks, key=lambda task: model.layout([task]).size)
    return [model.widen(task, widest) for task in tasks]
