"""The mean-field guide, whose KL and chain rule are written out."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bayes_cl.engines.svi.guides.factor import Factor
from bayes_cl.engines.svi.guides.geometry import Geometry, geometry
from bayes_cl.models.networks.layers import Hook, Layer
from bayes_cl.models.networks.noise import independent_noise
from bayes_cl.posteriors import Diagonal, Gaussian, Sites


class MeanField(Factor):
    """A `Geometry` with a diagonal factor, L² = exp(log_ratio), computed in place."""

    def __init__(self, prior: Gaussian, start: Gaussian, metric: Gaussian, draws: int) -> None:
        super().__init__(prior, start, draws)
        exact, self.constant = geometry(prior, start, metric)
        self.geometry = Geometry(*(part.to(self.origin) for part in exact))
        self.first_log2 = (2 * exact.root.log2()).to(self.origin)
        self.half_prior = (exact.whitened_prior / exact.root**2 / 2).to(self.origin)  # diag(Λ) / 2
        self.declare("loc", self.layout.size)
        self.declare("log_variance", self.layout.size)

    def refresh(self) -> MeanField:
        self.loc, self.variance_, self._divergence = _MeanFieldStep.apply(
            self, self.param("loc"), self.param("log_variance")
        )
        return self

    def write_moments(
        self, shift: Tensor, log_ratio: Tensor, loc: Tensor, variance: Tensor, kl_slope: Tensor
    ) -> None:
        """Fill in `loc`, `variance` and `kl_slope`, which is the KL's gradient in the shift."""
        _affine(self.geometry.gradient, self.geometry.hessian, shift, out=kl_slope)
        _affine(self.origin, self.geometry.steps, shift, out=loc)
        torch.add(self.first_log2, log_ratio, alpha=math.log2(math.e), out=variance)
        variance.exp2_()  # faster than exp

    def divergence_at(
        self, shift: Tensor, log_ratio: Tensor, variance: Tensor, kl_slope: Tensor
    ) -> Tensor:
        twice_the_rest = kl_slope @ shift + self.geometry.gradient @ shift - log_ratio.sum()
        return self.half_prior @ variance + twice_the_rest / 2 + self.constant

    def to_offsets(
        self,
        by_loc: Tensor,
        by_variance: Tensor,
        variance: Tensor,
        kl_slope: Tensor,
        weight: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The gradients of loss + weight·KL in the offsets, written over those in the moments."""
        steps = self.geometry.steps
        by_shift = by_loc.mul_(steps) if steps.dim() == 1 else by_loc @ steps
        by_shift.addcmul_(kl_slope, weight)
        by_log_ratio = by_variance.addcmul_(self.half_prior, weight).mul_(variance)
        return by_shift, by_log_ratio.sub_(weight, alpha=0.5)

    def colour(self, noise: Tensor) -> Tensor:
        return noise * self.variance_.sqrt()

    def divergence(self) -> Tensor:
        return self._divergence

    def precision(self) -> Diagonal:
        return Diagonal(1 / self.variance_)

    def localise(self, layers: Sequence[Layer]) -> tuple[Sites, dict[str, Hook]]:
        point = self.layout.unflatten(self.loc)
        variances = self.layout.unflatten(self.variance_)
        layers = [layer for layer in layers if layer.weight in point]
        hooks: dict[str, Hook] = {
            layer.weight: partial(
                independent_noise, variances[layer.weight], variances.get(layer.bias or "")
            )
            for layer in layers
        }
        for site in [site for site in point if not any(site in layer.sites for layer in layers)]:
            point[site] = point[site] + variances[site].sqrt() * torch.randn_like(point[site])
        return point, hooks


def _affine(offset: Tensor, matrix: Tensor, vector: Tensor, out: Tensor) -> Tensor:
    """offset + matrix·vector in one pass. A matrix with one dimension is a diagonal."""
    return (torch.addcmul if matrix.dim() == 1 else torch.addmv)(offset, matrix, vector, out=out)


class _MeanFieldStep(torch.autograd.Function):
    """Offsets → (loc, variance, KL). Its own gradient takes a third of autograd's passes."""

    @staticmethod
    def forward(
        ctx: Any, factor: MeanField, shift: Tensor, log_ratio: Tensor
    ) -> tuple[Tensor, ...]:
        loc, variance, kl_slope = (torch.empty_like(shift) for _ in range(3))
        factor.write_moments(shift, log_ratio, loc, variance, kl_slope)
        # The factor holds the outputs, and Python cannot free a cycle through autograd.
        ctx.factor = weakref.proxy(factor)
        ctx.save_for_backward(variance, kl_slope)
        return loc, variance, factor.divergence_at(shift, log_ratio, variance, kl_slope)

    @staticmethod
    def backward(
        ctx: Any, by_loc: Tensor, by_variance: Tensor, weight: Tensor
    ) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, *ctx.factor.to_offsets(
            by_loc.clone(), by_variance.clone(), *ctx.saved_tensors, weight
        )
