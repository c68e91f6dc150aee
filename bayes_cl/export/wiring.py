"""Which layers of a network are hidden, and which weights lead out of each of their units."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from bayes_cl.models.base import NetworkModel
from bayes_cl.models.networks.layers import Layer, Operation
from bayes_cl.randomness import seeded
from bayes_cl.task import Task


@dataclass(frozen=True)
class Hidden:
    """A layer of `size` units or channels, each feeding its own columns of every reader."""

    layer: Layer
    size: int
    readers: tuple[Layer, ...]

    @property
    def name(self) -> str:
        return self.layer.weight.removesuffix(".weight")

    def by_unit(self, weight: Tensor) -> Tensor:
        """A reader's weight (outputs, columns, …) as (outputs, units, weights from each unit)."""
        return weight.reshape(len(weight), self.size, -1)


def hidden_layers(model: NetworkModel, templates: Sequence[Task]) -> list[Hidden]:
    """In the order of the forward pass, with the readers of every head.

    A layer is left out if its units have no weights of their own to leave by: if something mixes
    them before the next Bayesian layer, as LayerNorm does, or adds them to others, as a residual
    connection does.
    """
    found: dict[Layer, Hidden] = {}
    refused: set[Layer] = set()
    for template in templates:
        for layer, hidden in _probe(model, template).items():
            if hidden is None:
                refused.add(layer)
            else:
                earlier = found[layer].readers if layer in found else ()
                found[layer] = replace(
                    hidden, readers=tuple(dict.fromkeys(earlier + hidden.readers))
                )
    return [hidden for layer, hidden in found.items() if layer not in refused]


def _units_first(layer: Layer, values: Tensor) -> Tensor:
    """A layer's inputs or outputs as (features or channels, everything else)."""
    return values.movedim(1 if layer.convolution else -1, 0).flatten(1)


def _probe(model: NetworkModel, template: Task) -> dict[Layer, Hidden | None]:
    """Cut the network after each layer, and let autograd say what each layer's input depends on."""
    layers = model.anatomy([template]).layers
    inputs: dict[Layer, Tensor] = {}
    cuts: dict[Layer, Tensor] = {}

    def cut(
        layer: Layer, operation: Operation, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        inputs[layer] = x
        cuts[layer] = (torch.rand_like(operation(x, weight, bias)) + 0.5).requires_grad_()
        return cuts[layer].clone()  # an activation may work in place

    def sources(values: Tensor) -> list[Layer]:
        if not values.requires_grad:
            return []
        slopes = torch.autograd.grad(
            values.sum(), list(cuts.values()), retain_graph=True, allow_unused=True
        )
        return [layer for layer, slope in zip(cuts, slopes, strict=True) if slope is not None]

    with seeded(0), torch.enable_grad():
        hooks = {layer.weight: partial(cut, layer) for layer in layers}
        last = sources(
            model.forward(model.weights(template.head), template.inputs, template.head, hooks)
        )
        feeds = {reader: sources(inputs[reader]) for reader in layers}
        result: dict[Layer, Hidden | None] = {}
        for layer in layers:
            readers = tuple(reader for reader in layers if layer in feeds[reader])
            apart = all(
                feeds[r] == [layer] and _keeps_apart(layer, cuts[layer], r, inputs[r])
                for r in readers
            )
            size = len(_units_first(layer, cuts[layer]))
            result[layer] = (
                Hidden(layer, size, readers) if readers and apart and layer not in last else None
            )
    return result


def _keeps_apart(layer: Layer, outputs: Tensor, reader: Layer, inputs: Tensor) -> bool:
    """Whether the j-th run of the reader's columns depends on unit j alone.

    Any two units differ in some bit.
    """
    size = len(_units_first(layer, outputs))
    columns = _units_first(reader, inputs)
    if len(columns) % size:
        return False
    runs = columns.reshape(size, -1)
    index = torch.arange(size, device=outputs.device)
    for bit in range(size.bit_length()):
        for chosen in (index >> bit & 1 == 0, index >> bit & 1 == 1):
            (slope,) = torch.autograd.grad(
                runs, outputs, torch.rand_like(runs) * chosen[:, None], retain_graph=True
            )
            if _units_first(layer, slope)[~chosen].any():
                return False
    return True
