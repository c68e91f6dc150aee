"""New rows from the posterior predictive distribution."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from bayes_cl.errors import InputError
from bayes_cl.memory import require_memory
from bayes_cl.models.base import Model
from bayes_cl.models.prediction import predict, quick_draws
from bayes_cl.posteriors import Gaussian, Posterior, Sites
from bayes_cl.task import Task, even_sizes


def new_rows(
    template: Task, count: int, data: Mapping[str, Any], read: Callable[[dict[str, Any]], Task]
) -> Task:
    """`count` rows with these inputs. Constants that are left out are the last task's."""
    size = sum(values[0].numel() * values.element_size() for values in template.rows.values())
    require_memory(f"{count:,} new rows", count * size, "take fewer", copies=4)
    if given := [name for name in template.roles.outcomes if name in data]:
        raise InputError(f"generate draws {given[0]}, so leave it out")
    if missing := [name for name in template.inputs if name.partition("/")[0] not in data]:
        raise InputError(f"to generate rows the model needs {', '.join(missing)}, by name")
    if not data:
        return template[torch.zeros(count, dtype=torch.long)]
    following = {name for one in template.roles.groupings for name in one.sizes + one.tables}
    constants = {name: one for name, one in template.constants.items() if name not in following}
    task = read({**constants, **data})
    if not template.inputs:
        return task[torch.zeros(count, dtype=torch.long)]
    if len(task) != count:
        raise InputError(f"{count} rows are asked for, but the inputs have {len(task)}")
    return task


@torch.no_grad()
def generate(model: Model, posterior: Posterior, task: Task, method: str) -> Sites:
    """Each row has its own draw of θ, up to as many as a prediction takes; then they share."""
    if method not in ("sampled", "mean"):  # a network whose draws would not do
        seed = int(torch.randint(2**31, ()))
        return {"y": predict(model, posterior, task, method).sample(1, seed=seed)[0]}
    layout = model.layout([task])
    draws = min(len(task), quick_draws(layout.size, method))
    if method == "mean":
        draws = 1
        theta = {name: value[None] for name, value in posterior.mean.items()}
    else:
        own = posterior.split(layout)[0] if isinstance(posterior, Gaussian) else posterior
        theta = own.sample(draws)
    order = torch.randperm(len(task))  # so that neighbours do not share a draw
    parts = []
    for index, chosen in enumerate(order.split(even_sizes(len(task), -(-len(task) // draws)))):
        draw = {name: values[index, None] for name, values in theta.items()}
        parts.append(model.replicate(draw, task[chosen]))
    return {
        name: torch.cat([part[name][0] for part in parts])[order.argsort()] for name in parts[0]
    }
