"""Several tasks of one model, made to agree in names, dtypes and sizes of plates."""

from collections.abc import Iterable, Sequence
from typing import Any

from bayes_cl.arguments import Arguments, conform
from bayes_cl.arrays import require_finite
from bayes_cl.models.base import Model
from bayes_cl.task import Head, Task


def prepare_like(model: Model, task: Task, like: Task | None) -> Task:
    """The task checked against the model, in the shapes and dtypes of an earlier one."""
    task = model.prepare(task if like is None else conform(task, like))
    for name, values in task.rows.items():  # a narrower dtype can overflow
        require_finite(values, name, missing=True)
    return task


def read_batches(model: Model, batches: Iterable[Any]) -> list[Task]:
    """Each batch as `update` would read it: a task, or a dict or data frame of named data."""
    templates: dict[Head, Task] = {}
    tasks = []
    for batch in batches:
        if not isinstance(batch, Task):
            given = Arguments.of(batch, None, None, {})
            batch = model.read(given, templates.get(given.head))
        tasks.append(prepare_like(model, batch, templates.get(batch.head)))
        templates[batch.head] = tasks[-1].template()
    return tasks


def widened(model: Model, tasks: Sequence[Task]) -> list[Task]:
    """The tasks, each with all the groups that any of them has."""
    if not any(task.constants for task in tasks):
        return list(tasks)
    widest = max(tasks, key=lambda task: model.layout([task]).size)
    return [model.widen(task, widest) for task in tasks]
