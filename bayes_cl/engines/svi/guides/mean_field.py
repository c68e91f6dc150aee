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
from bayes_cl.models.networks.layers import Hook, Layer
from bayes_cl.models.networks.noise import independent_noise
from bayes_cl.posteriors import Diagonal, Full, Gaussian, Sites


class MeanField(Factor):
    """N(loc, diag(variance)), with loc = origin + M·shift and variance = first_variance · exp(log_ratio)."""

    def __init__(self, prior: Gaussian, start: Gaussian, metric: Gaussian, draws: int) -> None:
        super().__init__(prior, start, metric, draws)
        self.first_variance = self.layout.flatten(start.variance)
        self.first_log2 = self.first_variance.log2()
        precision, steps = self.prior.precision(), self.metric.precision()
        self.half_prior = precision.diagonal().to(self.origin) / 2
        gap = self.origin - self.prior.loc
        pull = precision.matvec(gap)
        # In the shift a, the KL has the gradient first_pull + stiffness·a. These are vectors, if all is diagonal.
        if isinstance(precision, Diagonal) and isinstance(steps, Diagonal):
            self.steps = steps.variance().sqrt()
            self.first_pull, self.stiffness = self.steps * pull, precision.values / steps.values
        else:
            root = Full(steps.dense()).root
            stiffness = root.T @ precision.dense().double() @ root
            self.steps, self.first_pull, self.stiffness = (
                m.to(gap) for m in (root, pull.double() @ root, stiffness)
            )
        self.constant += float(gap @ pull - self.first_variance.double().log().sum()) / 2
        self.declare("loc", self.layout.size)
        self.declare("log_variance", self.layout.size)

    def refresh(self) -> MeanField:
        self.loc, self.variance_, self._divergence = _MeanFieldStep.apply(
            self, self.param("loc"), self.param("log_variance")
        )
        return self

    def write_moments(
        self, shift: Tensor, log_ratio: Tensor, loc: Tensor, variance: Tensor, pull: Tensor
    ) -> None:
        """Fill in `loc`, `variance` and `pull`, which is the KL's gradient in the shift."""
        _affine(self.first_pull, self.stiffness, shift, out=pull)
        _affine(self.origin, self.steps, shift, out=loc)
        torch.add(
            self.first_log2, log_ratio, alpha=math.log2(math.e), out=variance
        ).exp2_()  # faster than exp

    def divergence_at(
        self, shift: Tensor, log_ratio: Tensor, variance: Tensor, pull: Tensor
    ) -> Tensor:
        twice_the_rest = pull @ shift + self.first_pull @ shift - log_ratio.sum()
        return self.half_prior @ variance + twice_the_rest / 2 + self.constant

    def to_offsets(
        self, by_loc: Tensor, by_variance: Tensor, variance: Tensor, pull: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of loss + weight·KL in the two offsets. It overwrites those of the loss in the moments."""
        by_shift = by_loc.mul_(self.steps) if self.steps.dim() == 1 else by_loc @ self.steps
        by_shift.addcmul_(pull, weight)
        return by_shift, by_variance.addcmul_(self.half_prior, weight).mul_(variance).sub_(
            weight, alpha=0.5
        )

    def colour(self, noise: Tensor) -> Tensor:
        return noise * self.variance_.sqrt()

    def divergence(self) -> Tensor:
        return self._divergence

    def precision(self) -> Diagonal:
        return Diagonal(1 / self.variance_)

    def localise(self, layers: Sequence[Layer]) -> tuple[Sites, dict[str, Hook]]:
        point, variances = self.layout.unflatten(self.loc), self.layout.unflatten(self.variance_)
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
    """Offsets → (loc, variance, KL), with the closed-form gradient: a third of the passes that autograd makes."""

    @staticmethod
    def forward(
        ctx: Any, factor: MeanField, shift: Tensor, log_ratio: Tensor
    ) -> tuple[Tensor, ...]:
        loc, variance, pull = (torch.empty_like(shift) for _ in range(3))
        factor.write_moments(shift, log_ratio, loc, variance, pull)
        ctx.factor = weakref.proxy(
            factor
        )  # it holds the outputs, and Python cannot free a cycle through autograd
        ctx.save_for_backward(variance, pull)
        return loc, variance, factor.divergence_at(shift, log_ratio, variance, pull)

    @staticmethod
    def backward(
        ctx: Any, by_loc: Tensor, by_variance: Tensor, weight: Tensor
    ) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, *ctx.factor.to_offsets(
            by_loc.clone(), by_variance.clone(), *ctx.saved_tensors, weight
        )
