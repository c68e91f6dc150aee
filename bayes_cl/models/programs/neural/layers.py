"""The curvature of the dense and convolutional layers among a program's sites."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from bayes_cl.models.networks.curvature import LayerSums
from bayes_cl.models.networks.layers import Hook, Layer, Taps
from bayes_cl.posteriors import Block, Sites
from bayes_cl.task import Task

# (hooks, batch) → (N,): the log-likelihood of outcomes that are drawn from the model.
Simulated = Callable[[Mapping[str, Hook], Task], Tensor]


def fisher(
    simulated: Simulated,
    layers: Sequence[Layer],
    point: Sites,
    batches: Iterable[Task],
    structure: str,
) -> list[Block]:
    """The layers' Fisher information, from the score of one simulated outcome for each row."""
    sums = LayerSums(structure)
    for batch in batches:
        taps = Taps(layers)
        with torch.enable_grad():
            terms = simulated(taps.hooks(), batch)
        sums.add(taps.gradients(terms, torch.ones_like(terms)[:, None]), taps.inputs, batch)
    return sums.blocks(point)
