"""The dense and convolutional layers among a program's sites, and their curvature."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bayes_cl.models.networks.curvature import gram
from bayes_cl.models.networks.layers import OPERATIONS, Hook, Layer, Operation, split_matrix
from bayes_cl.posteriors import Block, Diagonal, Kronecker, Sites
from bayes_cl.task import Task

# (hooks, batch) → the log-likelihood of outcomes that are drawn from the model.
Simulated = Callable[[Mapping[str, Hook], Task], Tensor]


class Uses(TorchFunctionMode):
    """Records each operation that makes a tensor from one of these weights."""

    def __init__(self, weights: Sites) -> None:
        super().__init__()
        self.names = {id(value): name for name, value in weights.items()}
        self.calls: dict[str, list[tuple[Any, tuple]]] = defaultdict(list)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(isinstance(part, Tensor) for part in tree_leaves(result)):
            for value in tree_leaves((args, kwargs)):
                if id(value) in self.names:
                    self.calls[self.names[id(value)]].append((func, args))
        return result

    def layers(self, rows: int) -> tuple[Layer, ...]:
        """The weights that one layer uses on the rows, and nothing else."""
        once = {name: calls[0] for name, calls in self.calls.items() if len(calls) == 1}
        found = []
        for name, (func, args) in once.items():
            if func not in OPERATIONS or len(args) < 3 or self.names.get(id(args[1])) != name:
                continue
            x, weight, bias = args[:3]
            convolution = func is not F.linear
            if x.dim() < 2 or len(x) != rows or (convolution and x.shape[1] != weight.shape[1]):
                continue
            own_bias = self.names.get(id(bias))
            found.append(
                Layer(name, own_bias if own_bias in once else None, convolution, x.dim() > 2)
            )
        return tuple(found)


def fisher(
    simulated: Simulated,
    layers: Sequence[Layer],
    point: Sites,
    batches: Iterable[Task],
    structure: str,
) -> list[Block]:
    """The layers' Fisher information: its diagonal, or (Σ ggᵀ) ⊗ (mean aaᵀ) for "kronecker".

    a is a layer's input, and g the gradient at its output. Rows are independent, so one backward
    pass gives each its own g.
    """
    terms = _kronecker_terms if structure == "kronecker" else _diagonal_terms
    sums: dict[Layer, list[Any]] = {}
    for batch in batches:
        for layer, (inputs, gradients) in _scores(simulated, layers, batch).items():
            new = terms(inputs, gradients)
            sums[layer] = list(map(torch.add, sums[layer], new)) if layer in sums else new
    if structure == "kronecker":
        return [
            Block(layer.sites, Kronecker(outputs, inputs / count, bias=layer.bias is not None))
            for layer, (outputs, inputs, count) in sums.items()
        ]
    return [
        Block((site,), Diagonal(values.flatten()))
        for layer, (squares,) in sums.items()
        for site, values in split_matrix(layer, squares, point).items()
    ]


def _kronecker_terms(inputs: Tensor, gradients: Tensor) -> list[Tensor]:
    return [gram(gradients), gram(inputs), torch.tensor(inputs.shape[:2].numel())]


def _diagonal_terms(inputs: Tensor, gradients: Tensor) -> list[Tensor]:
    if inputs.shape[1] == 1:
        return [gradients[:, 0].square().T @ inputs[:, 0].square()]
    return [(gradients.mT @ inputs).square().sum(0)]


def _scores(
    simulated: Simulated, layers: Sequence[Layer], batch: Task
) -> dict[Layer, tuple[Tensor, Tensor]]:
    """Each layer's a (N, positions, D) and g (N, positions, K)."""
    inputs: dict[Layer, Tensor] = {}
    outputs: dict[Layer, Tensor] = {}

    def record(
        layer: Layer, operation: Operation, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        inputs[layer] = layer.patches(operation, x.detach(), weight)
        outputs[layer] = operation(x, weight, bias).requires_grad_()
        return outputs[layer].clone()  # an in-place activation must not overwrite it

    with torch.enable_grad():
        total = simulated({layer.weight: partial(record, layer) for layer in layers}, batch).sum()
    gradients = torch.autograd.grad(total, list(outputs.values()), materialize_grads=True)
    return {
        layer: (inputs[layer], layer.by_position(gradient))
        for layer, gradient in zip(outputs, gradients, strict=True)
    }
