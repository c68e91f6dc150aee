"""What OWM carries for each layer, and how it is kept in a Gaussian.

The Gaussian's `state` holds numbers under the keys "<site>/alpha", "<site>/gain", "<site>/squares",
"<site>/values" and "<site>/offset …". Checkpoints store these keys, so they never change.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.models.networks.layers import Layer, join_matrix, split_matrix
from bayes_cl.posteriors import Block, Gaussian, Kronecker
from bayes_cl.schemes.owm.gain import Offset


class LayerState(NamedTuple):
    """One layer, as N([W | b] = gain · weights, gain² · σ² · I ⊗ Φ⁻¹)."""

    weights: Tensor  # (K, D), in float64
    phi: Tensor  # (D, D): αI + Σ aaᵀ, in float64
    alpha: float | None  # None until the layer has met data
    gain: float | None = None  # turns a classifier's least-squares outputs into logits
    offset: Offset | None = None  # how far the rows have moved the gain from its first guess

    @classmethod
    def read(cls, posterior: Gaussian, layer: Layer) -> LayerState:
        gain = posterior.state.get(f"{layer.weight}/gain")
        offset = [posterior.state.get(f"{layer.weight}/offset {name}") for name in Offset._fields]
        phi = posterior.layer_precision(layer.sites).inputs
        return cls(
            weights=join_matrix(layer, posterior.loc).double() / (gain or 1.0),
            phi=0 * phi if layer.weight in posterior.new else phi,
            alpha=posterior.state.get(f"{layer.weight}/alpha"),
            gain=gain,
            offset=None if None in offset else Offset._make(offset),
        )

    @property
    def moment(self) -> Tensor:
        """Σ aaᵀ over the layer's past inputs."""
        return self.phi - (self.alpha or 0.0) * torch.eye(len(self.phi)).to(self.phi)

    def write(self, posterior: Gaussian, layer: Layer, variance: float) -> Gaussian:
        """`posterior` with this state for the layer, and σ² = `variance`."""
        gain = self.gain or 1.0
        matrix = (gain * self.weights).to(posterior.loc[layer.weight])
        parts = split_matrix(layer, matrix, posterior.loc)
        loc = {name: part.contiguous() for name, part in parts.items()}
        outputs = torch.eye(len(matrix)).to(self.phi) / (gain**2 * variance)
        block = Block(layer.sites, Kronecker(outputs, self.phi, bias=layer.bias is not None))
        numbers = {"alpha": self.alpha, "gain": self.gain}
        if self.offset:
            numbers |= {f"offset {name}": value for name, value in self.offset._asdict().items()}
        state = {f"{layer.weight}/{name}": one for name, one in numbers.items() if one is not None}
        return posterior.split(loc)[1] | Gaussian(loc, (block,), state)


def forget_residuals(posterior: Gaussian, owners: Iterable[str], factor: float) -> Gaussian:
    """`posterior` with the past residuals of these sites weighted by `factor`."""
    keys = (f"{owner}/{name}" for owner in owners for name in ("squares", "values"))
    forgotten = {key: factor * posterior.state[key] for key in keys if key in posterior.state}
    return replace(posterior, state={**posterior.state, **forgotten})


def pool_residuals(
    posterior: Gaussian, owner: str, squares: float, values: float
) -> tuple[Gaussian, float]:
    """`posterior` with more residuals counted under the site `owner`, and the variance of all."""
    squares += posterior.state.get(f"{owner}/squares", 0.0)
    values += posterior.state.get(f"{owner}/values", 0.0)
    state = {**posterior.state, f"{owner}/squares": squares, f"{owner}/values": values}
    return replace(posterior, state=state), max(squares / (values or 1), 1e-12)


def estimate_noise(
    posterior: Gaussian, site: str, squares: float, values: float
) -> tuple[Gaussian, float]:
    """The same for an inferred noise sd, whose site then follows the residuals."""
    posterior, variance = pool_residuals(posterior, site, squares, values)
    number = posterior.loc[site].new_tensor
    loc = number(math.log(variance) / 2)
    precision = number(2 * posterior.state[f"{site}/values"])
    noise = Gaussian.from_diagonal({site: loc}, {site: precision})
    return posterior.split([site])[1] | noise, variance
