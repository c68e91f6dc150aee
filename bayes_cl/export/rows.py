"""The rows of an export: reading them, and holding them under the model's own names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bayes_cl.arguments import given_as_pair
from bayes_cl.errors import InputError
from bayes_cl.export.snapshots import LearnerLike
from bayes_cl.frames import is_frame
from bayes_cl.labels import with_labels
from bayes_cl.models import Model
from bayes_cl.posteriors import Sites
from bayes_cl.task import Head, Task, as_task, groupings_of

Variables = dict[str, tuple[list[str], np.ndarray]]


def read_rows(
    learner: LearnerLike, x: Any, y: Any, head: Head, data: Mapping[str, Any]
) -> list[Task]:
    """The rows as the model takes them. Outcomes that are not given are blank."""
    if x is None and not data:
        if y is not None and given_as_pair(learner.template(head)):
            raise InputError("y needs its inputs x")
        if y is None:
            return []
    if reason := learner.template(learner.heads[-1]).roles.dependence:
        raise InputError(
            f"{reason}, so rows cannot be exported one by one; export without rows, and use "
            "predict for new ones"
        )
    if not (isinstance(x, Sequence) and len(x) and all(map(_is_task, x))):
        return [learner.read(x, y, head, data, "optional")]
    if y is not None or head is not None or data:
        raise InputError("a list of tasks has its own targets and heads, so leave y and head out")
    tasks: list[Task] = []
    for item in x:
        latest = tasks[-1] if tasks else None  # a label that is new in two of them is one group
        tasks.append(learner.read(_as_data(item), None, None, {}, "optional", latest))
        learner.template(tasks[-1].head)  # refuses a head that is not known
    if len({tuple(rows.shape[1:] for rows in task.rows.values()) for task in tasks}) > 1:
        raise InputError(
            "the tasks' rows differ in shape, so they cannot share one export; "
            "give one head at a time"
        )
    return tasks


@dataclass(frozen=True)
class RowNames:
    """What the rows' dimension and variables are called.

    Inputs x and targets y are x, y and row, whatever the model calls them. Named data take the
    names of the model's arguments, sites and plate.

    Attributes:
        observed, derived: the exported name of each site with a value for each row.
    """

    dim: str
    observed: dict[str, str]
    derived: dict[str, str]

    @classmethod
    def of(cls, model: Model, task: Task, taken: Sequence[str]) -> RowNames:
        sites = model.schema([task]).row_sites
        observed = {name: name for name, site in sites.items() if site.observed}
        derived = {name: name for name in sites if name not in observed}
        if given_as_pair(task):
            plain = [name for name in observed if sites[name].column in task.outcomes]
            return cls("row", observed | dict.fromkeys(plain[-1:], "y"), derived)
        plates = model.schema([task]).plates
        names = [plates[name][0] for name in observed if 0 in plates.get(name, {})]
        free = [name for name in names if name not in (*taken, *sites, *task.inputs)]
        return cls(next(iter(free), "row"), observed, derived)

    @property
    def likelihood(self) -> str:
        """The one variable of pointwise log-likelihoods, each of which is a whole row's."""
        return next(iter(self.observed.values())) if len(self.observed) == 1 else "joint"

    def dims(self, name: str, count: int) -> list[str]:
        return [self.dim, *(f"{name}_dim_{axis}" for axis in range(count))][:count]


def observed_data(model: Model, theta: Sites, tasks: Sequence[Task], names: RowNames) -> Variables:
    """Each observed site's values. `theta` is any one draw."""
    parts = [model.replicate(theta, task, draw=False) for task in tasks]
    variables = {}
    for site, name in names.observed.items():
        values = torch.cat([part[site][0] for part in parts]).cpu().numpy()
        variables[name] = names.dims(name, values.ndim), values
    return variables


def constant_data(tasks: Sequence[Task], names: RowNames) -> tuple[Variables, dict[str, Any]]:
    """The inputs, and the names of the columns of those that came as data frames."""
    variables = {}
    first = tasks[0]
    for name in (name for name in first.inputs if name not in first.roles.blank):
        rows = torch.cat([task.rows[name] for task in tasks]).cpu()
        values = np.asarray(with_labels(groupings_of(tasks), name, rows))
        shown = "x" if given_as_pair(first) else name
        variables[shown] = names.dims(shown, values.ndim), values
    if len(tasks) > 1:
        origins = np.repeat(np.arange(len(tasks)), [len(task) for task in tasks])
        variables["from_task"] = [names.dim], origins
    columns = {} if given_as_pair(first) else first.roles.columns
    matrices = (name for name in columns if first.rows[name].dim() == 2)
    return variables, {f"{name}_dim_0": list(columns[name]) for name in matrices}


def _is_task(item: Any) -> bool:
    return (
        isinstance(item, Mapping)
        or is_frame(item)
        or (hasattr(item, "head") and hasattr(item, "y"))
    )


def _as_data(item: Any) -> Any:
    if isinstance(item, Mapping | Task) or is_frame(item):
        return item
    named = getattr(item, "data", None)
    return named if isinstance(named, Task) else as_task(item.x, item.y, item.head)
