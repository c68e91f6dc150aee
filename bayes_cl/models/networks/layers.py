"""Stepping into a module's linear and convolutional layers, without changing the module."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bayes_cl.posteriors import Sites

OPERATIONS = (F.linear, F.conv1d, F.conv2d, F.conv3d)

# (x, weight, bias) → outputs, with the stride and other options bound.
Operation = Callable[[Tensor, Tensor, Tensor | None], Tensor]
# (operation, x, weight, bias) → what stands for the layer's outputs.
Hook = Callable[[Operation, Tensor, Tensor, Tensor | None], Tensor]


@dataclass(frozen=True)
class Layer:
    """A Bayesian weight that one `F.linear` or ungrouped convolution uses, and nothing else."""

    weight: str
    bias: str | None  # None if there is none, or it is frozen
    convolution: bool
    shared: bool  # whether each row meets the weight at several positions

    @property
    def sites(self) -> tuple[str, ...]:
        return (self.weight,) if self.bias is None else (self.weight, self.bias)

    def by_position(self, outputs: Tensor) -> Tensor:
        """The layer's outputs, or their gradients, as (N, positions, K)."""
        outputs = outputs.movedim(1, -1) if self.convolution else outputs
        return outputs.reshape(len(outputs), -1, outputs.shape[-1])

    def patches(self, operation: Operation, x: Tensor, weight: Tensor) -> Tensor:
        """(N, positions, D): the vectors that [W | b] multiplies, with a last 1 for a bias."""
        if self.convolution:
            # Convolving with the identity unfolds, for any stride, padding and dilation.
            size = weight[0].numel()
            x = operation(x, torch.eye(size).to(x).view(size, *weight.shape[1:]), None)
        x = self.by_position(x)
        return x if self.bias is None else F.pad(x, (0, 1), value=1.0)


def join_matrix(layer: Layer, point: Sites) -> Tensor:
    """The layer's [W | b], of shape (K, D)."""
    return torch.cat([point[site].reshape(len(point[site]), -1) for site in layer.sites], 1)


def split_matrix(layer: Layer, matrix: Tensor, point: Sites) -> Sites:
    """(…, K, D) → the layer's {site: (…, *shape)}."""
    shape = matrix.shape[:-2] + point[layer.weight].shape
    if layer.bias is None:
        return {layer.weight: matrix.reshape(shape)}
    return {layer.weight: matrix[..., :-1].reshape(shape), layer.bias: matrix[..., -1]}


class Taps:
    """Hooks that keep what passes through these layers in one forward pass.

    Attributes:
        inputs: each layer's a, (N, positions, D).
    """

    def __init__(self, layers: Iterable[Layer]) -> None:
        self.layers = tuple(layers)
        self.inputs: dict[Layer, Tensor] = {}
        self._outputs: dict[Layer, Tensor] = {}

    def hooks(self) -> dict[str, Hook]:
        return {layer.weight: partial(self._record, layer) for layer in self.layers}

    def gradients(self, result: Tensor, directions: Tensor) -> dict[Layer, Tensor]:
        """Each layer's g, (N, C, positions, K), for `result` (N, …) along directions (N, …, C).

        Rows are independent, so one backward pass gives each its own g.
        """
        outputs = [self._outputs[layer] for layer in self.layers]
        columns = [
            torch.autograd.grad(result, outputs, one, retain_graph=True, materialize_grads=True)
            for one in directions.unbind(-1)
        ]
        return {
            layer: torch.stack([layer.by_position(gradient) for gradient in gradients], 1)
            for layer, gradients in zip(self.layers, zip(*columns, strict=True), strict=True)
        }

    def _record(
        self, layer: Layer, operation: Operation, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        self.inputs[layer] = layer.patches(operation, x.detach(), weight)
        outputs = self._outputs[layer] = operation(x, weight, bias).requires_grad_()
        return outputs.clone()  # an in-place activation must not overwrite what is differentiated


class Intercept(TorchFunctionMode):
    """Hands each call that uses one of the named weights to that weight's hook."""

    def __init__(self, point: Sites, hooks: Mapping[str, Hook]) -> None:
        super().__init__()
        self.hooks = {id(point[name]): hook for name, hook in hooks.items() if name in point}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in OPERATIONS and len(args) > 1 and id(args[1]) in self.hooks:
            options = {name: value for name, value in kwargs.items() if name != "bias"}
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            hook = self.hooks[id(args[1])]
            return hook(lambda x, w, b: func(x, w, b, *args[3:], **options), args[0], args[1], bias)
        return func(*args, **kwargs)
