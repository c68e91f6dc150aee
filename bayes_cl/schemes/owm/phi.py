"""Reading Φ out of an OWM posterior."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from bayes_cl.task import Task


def read_phi(model: Any, posterior: Any, tasks: Sequence[Task], layer: int | str | None) -> Tensor:
    """Φ of a layer, given by name or by its place in the last task's forward pass."""
    if isinstance(layer, str):
        by_name = {found.weight.rpartition(".")[0]: found for found in model.layers(tasks)}
        chosen = by_name[layer]
    else:
        chosen = model.layers(tasks[-1:])[-1 if layer is None else layer]
    return posterior.layer_precision(chosen.sites).inputs.clone()
