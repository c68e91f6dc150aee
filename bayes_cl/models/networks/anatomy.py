"""What kind of function a module is, found by running it on a few rows. Simple kinds have fast paths."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from bayes_cl.models.networks.chain import RESHAPES, Calls, Link, find_chain
from bayes_cl.models.networks.layers import Hook, Layer, Operation, Survey
from bayes_cl.posteriors import Sites
from bayes_cl.randomness import seeded


class Forward(Protocol):
    def __call__(
        self, point: Sites, x: Tensor, *, hooks: Mapping[str, Hook] | None = None
    ) -> Tensor: ...


@dataclass(frozen=True)
class Anatomy:
    layers: list[Layer]
    linear: bool  # whether the outputs are affine in the Bayesian parameters
    chain: list[Link] | None  # the layers, if the module is no more than dense layers in a row
    readout: (
        Layer | None
    )  # the only Bayesian layer, if it is dense and its outputs are the module's


def examine(forward: Forward, weights: Sites, x: Tensor) -> Anatomy:
    with Survey(weights, len(x)) as survey:
        forward(weights, x)
    layers = survey.layers()
    chain = find_chain(lambda rows: forward(weights, rows), weights, x)
    reads_out = len(layers) == 1 and _gives_outputs(forward, layers[0], weights, x)
    return Anatomy(layers, _is_affine(forward, weights, x), chain, layers[0] if reads_out else None)


def read_out(forward: Forward, layer: Layer, weights: Sites, theta: Sites, x: Tensor) -> Tensor:
    """(S, N, K) outputs by one product for all the draws, which is many times faster than a batch of thin ones."""
    weight, features = theta[layer.weight], _features(forward, layer, weights, x)
    outputs = (weight.flatten(0, 1) @ features.T).unflatten(0, weight.shape[:2])
    return (outputs if layer.bias is None else outputs + theta[layer.bias][..., None]).mT


def _is_affine(forward: Forward, weights: Sites, x: Tensor) -> bool:
    """An affine f has f(θ) + f(−θ) = 2f(0) and f(2θ) + f(0) = 2f(θ)."""
    with seeded(0):
        far = {name: 3 * torch.randn_like(value) for name, value in weights.items()}
    minus, zero, one, two = (
        forward({name: factor * value for name, value in far.items()}, x)
        for factor in (-1, 0, 1, 2)
    )
    bend = (one + minus - 2 * zero).abs().max() + (two + zero - 2 * one).abs().max()
    return bool(bend <= 1e-4 * two.abs().max())


def _gives_outputs(forward: Forward, layer: Layer, weights: Sites, x: Tensor) -> bool:
    """Whether nothing but reshapes follows the layer, and nothing random comes before it."""
    if layer.convolution or set(layer.sites) != set(weights):
        return False
    with Calls() as watched:
        outputs = forward(weights, x)
    func, args, _ = [call for call in watched.calls if call[0] not in RESHAPES][-1]
    if func is not F.linear or [*map(id, args[1:])] != [
        id(weights[layer.weight]),
        id(weights.get(layer.bias or "")),
    ]:
        return False
    features = _features(forward, layer, weights, x)
    return (
        args[0].dim() == 2
        and features.equal(args[0])
        and F.linear(features, *args[1:]).equal(outputs)
    )


def _features(forward: Forward, layer: Layer, weights: Sites, x: Tensor) -> Tensor:
    """The layer's inputs."""
    seen = []

    def record(operation: Operation, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        seen.append(inputs)
        return operation(inputs, weight, bias)

    forward(weights, x, hooks={layer.weight: record})
    return seen[0]
