"""The commonest network, dense layers one after another, with its gradient derived by hand.

It is `noise.independent_noise` in every layer, without the cost of running the module and
recording its operations.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.models.networks.layers import Layer
from bayes_cl.posteriors import Layout


class Activation(NamedTuple):
    """A function, and its derivative in terms of its output. Both may overwrite their argument."""

    apply: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]


RELU = Activation(Tensor.relu_, Tensor.sign_)
TANH = Activation(Tensor.tanh_, lambda h: 1 - h * h)


class Link(NamedTuple):
    """A dense layer, and the activation that follows it."""

    layer: Layer
    activation: Activation | None
    frozen_bias: Tensor | None

    @property
    def bias(self) -> str | None:
        return self.layer.bias


class _Dense(NamedTuple):
    weight: Tensor  # (K, D)
    bias: Tensor  # (K, 1)


class NoisyChain:
    """A chain under local reparameterisation:  z = m + √v·ε,  m = Wh + b,  v = var(W)·h² + var(b).

    It reads the weights' means and variances from the two rows of `moments`, and writes their
    gradients to those of `gradients`. Rows of data are held as columns, for faster products.
    """

    def __init__(
        self, chain: Sequence[Link], layout: Layout, moments: Tensor, gradients: Tensor, draws: int
    ) -> None:
        sites = [layout.unflatten(flat) for flat in (*moments, *gradients)]
        self.layers = []
        for link in chain:
            weight, bias = link.layer.sites
            parts = [_Dense(part[weight], part[bias][:, None]) for part in sites]
            self.layers.append((link.activation, parts))
        self.widths = [layout[link.layer.weight][0] for link in chain]
        self.draws = draws
        self.kept: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []

    def forward(self, x: Tensor) -> Tensor:
        """(draws, N, K) outputs, with noise for each draw and row."""
        h = x.reshape(x.shape[0], -1).T
        noise = half_noise(sum(self.widths), self.draws * x.shape[0], x).split_with_sizes(
            self.widths
        )
        for (activation, (means, variances, _, _)), slope in zip(self.layers, noise, strict=True):
            mean = torch.addmm(means.bias, means.weight, h)
            squares = h * h
            spread = torch.addmm(variances.bias, variances.weight, squares)
            if self.draws > 1 and not self.kept:  # all the draws share the first layer's products
                mean, spread = mean.repeat(1, self.draws), spread.repeat(1, self.draws)
            slope.mul_(spread.rsqrt())  # ∂z/∂v = ε / 2√v
            z = mean.addcmul_(spread, slope, value=2)
            self.kept.append((h, squares, slope, z))
            h = activation.apply(z) if activation else z
        return h.view(h.shape[0], self.draws, -1).permute(1, 2, 0)

    def backward(self, by_outputs: Tensor, add: bool) -> None:
        """Carry back a loss's gradient in the last `forward`'s outputs; write it or `add` it."""
        by_z = by_outputs.permute(2, 0, 1).flatten(1)
        ones = by_z.new_ones(by_z.shape[1], 1)
        for activation, (means, variances, by_means, by_variances) in reversed(self.layers):
            h, squares, slope, z = self.kept.pop()
            by_mean = activation.slope(z).mul_(by_z) if activation else by_z
            by_spread = slope.mul_(by_mean)
            if self.kept:
                by_z = (means.weight.T @ by_mean).addcmul_(
                    h, variances.weight.T @ by_spread, value=2
                )
            elif self.draws > 1:
                by_mean, by_spread = (
                    part.unflatten(1, (self.draws, -1)).sum(1) for part in (by_mean, by_spread)
                )
                ones = ones[: h.shape[1]]
            for (by_weight, by_bias), by_sum, inputs in (
                (by_variances, by_spread, squares),
                (by_means, by_mean, h),
            ):
                by_weight.addmm_(by_sum, inputs.T, beta=int(add))
                by_bias.addmm_(by_sum, ones, beta=int(add))


def half_noise(units: int, columns: int, like: Tensor) -> Tensor:
    """ε / 2. Columns come in antithetic pairs, which halves the cost and biases no sum."""
    noise = like.new_empty(units, (columns + 1) // 2).normal_(0, 0.5)
    return torch.cat([noise, -noise[:, : columns // 2]], 1)
