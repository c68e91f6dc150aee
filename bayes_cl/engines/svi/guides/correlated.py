"""The guides that learn correlations: a full covariance, and a matrix normal for a layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from bayes_cl.engines.svi.guides.factor import Factor
from bayes_cl.models.networks.layers import Hook, Layer
from bayes_cl.models.networks.noise import matrix_noise
from bayes_cl.posteriors import Full, Gaussian, Kronecker, Sites

_WIDEST_LEARNT_ROTATION = 256


def _triangle(log_diagonal: Tensor, below: Tensor) -> Tensor:
    """A lower triangular matrix. Off-diagonal steps shrink with the size, as each row has that many."""
    return (
        torch.eye(len(below)).to(below) + below.tril(-1) / math.sqrt(len(below))
    ) * log_diagonal.exp()


class FullRank(Factor):
    """N(loc, RRᵀ) with R = R₀L, where R₀ belongs to the start and L is a learnt triangle."""

    def __init__(self, prior: Gaussian, start: Gaussian, metric: Gaussian, draws: int) -> None:
        super().__init__(prior, start, metric, draws)
        first = Full(start.dense_precision())
        self.first_root, self.steps = first.root, self.metric.precision()
        self.prior_precision = self.prior.precision()
        self.whitened_prior = (
            self.first_root.T @ self.prior_precision.dense().to(first.root) @ self.first_root
        )
        self.constant += float(first.logdet()) / 2
        self.declare("loc", self.layout.size)
        self.declare("log_scale", self.layout.size)
        self.declare("below", self.layout.size, self.layout.size)

    def refresh(self) -> FullRank:
        self.loc = self.origin + self.steps.colour(self.param("loc"))
        self.log_scale = self.param("log_scale")
        self.triangle = _triangle(self.log_scale, self.param("below")).double()
        return self

    def colour(self, noise: Tensor) -> Tensor:
        return (noise.double() @ self.triangle.T @ self.first_root.T).to(noise)

    def divergence(self) -> Tensor:
        gap = self.loc - self.prior.loc
        trace = (self.whitened_prior @ self.triangle * self.triangle).sum().to(gap)
        return (
            (trace + gap @ self.prior_precision.matvec(gap)) / 2
            - self.log_scale.sum()
            + self.constant
        )

    def precision(self) -> Full:
        inverse = torch.linalg.inv(self.first_root @ self.triangle)
        return Full(inverse.T @ inverse)


class _Side:
    """One factor of a matrix normal: covariance RRᵀ with R = basis·L.

    The basis makes the start's precision the identity and the prior's diagonal. L is triangular, or
    diagonal on a side so wide that a triangle would cost more than the rest of the step.
    """

    def __init__(self, factor: Factor, name: str, prior: Tensor, start: Tensor) -> None:
        self.factor, self.name, self.size = factor, name, len(start)
        first = Full(start).repaired()[0]
        values, rotation = torch.linalg.eigh(first.root.T @ prior @ first.root)
        self.exact_basis, self.start_logdet = first.root @ rotation, float(first.logdet())
        self.basis, self.prior_values = self.exact_basis.to(factor.origin), values.to(factor.origin)
        factor.declare(f"{name}_log_scale", self.size)
        if self.size <= _WIDEST_LEARNT_ROTATION:
            factor.declare(f"{name}_below", self.size, self.size)

    def refresh(self) -> None:
        self.log_scale = self.factor.param(f"{self.name}_log_scale")
        self.triangle = None
        if self.size <= _WIDEST_LEARNT_ROTATION:
            self.triangle = _triangle(self.log_scale, self.factor.param(f"{self.name}_below"))

    def root(self) -> tuple[Tensor, Tensor]:
        """(B, s) with R = B·diag(s). On a wide side B is constant, which spares its gradient."""
        if self.triangle is None:
            return self.basis, self.log_scale.exp()
        return self.basis @ self.triangle, torch.ones_like(self.log_scale)

    def trace(self) -> Tensor:
        """tr(prior · RRᵀ)."""
        squares = (
            (2 * self.log_scale).exp() if self.triangle is None else self.triangle.square().sum(1)
        )
        return self.prior_values @ squares

    def precision(self) -> Tensor:
        triangle = torch.diag(self.log_scale.exp()) if self.triangle is None else self.triangle
        inverse = torch.linalg.inv(self.exact_basis @ triangle.double())
        return inverse.T @ inverse


class MatrixNormal(Factor):
    """A layer's [W | b] with covariance U ⊗ V. The mean moves in the start's own standard deviations."""

    def __init__(self, prior: Gaussian, start: Gaussian, metric: Gaussian, draws: int) -> None:
        super().__init__(prior, start, metric, draws)
        self.first = start.layer_precision(list(self.layout)).undamped()
        carried = prior.layer_precision(list(self.layout)).undamped()
        self.rows = _Side(self, "rows", carried.outputs, self.first.outputs)
        self.columns = _Side(self, "columns", carried.inputs, self.first.inputs)
        self.constant += (
            self.columns.size * self.rows.start_logdet + self.rows.size * self.columns.start_logdet
        ) / 2
        gap = self.first.to_matrix(self.origin - self.prior.loc).double()
        gap = torch.linalg.solve(
            self.columns.exact_basis, torch.linalg.solve(self.rows.exact_basis, gap).T
        ).T
        self.first_gap = gap.to(self.origin)
        self.declare("loc", self.rows.size, self.columns.size)

    def refresh(self) -> MatrixNormal:
        self.rows.refresh()
        self.columns.refresh()
        self.shift = self.param("loc")
        self.loc = self.origin + self.first.to_vector(
            self.rows.basis @ self.shift @ self.columns.basis.T
        )
        return self

    def colour(self, noise: Tensor) -> Tensor:
        left, right = (basis * scale for basis, scale in (self.rows.root(), self.columns.root()))
        return self.first.to_vector(left @ self.first.to_matrix(noise) @ right.T)

    def divergence(self) -> Tensor:
        rows, columns = self.rows, self.columns
        distance = rows.prior_values @ (self.first_gap + self.shift).square() @ columns.prior_values
        log_volume = columns.size * rows.log_scale.sum() + rows.size * columns.log_scale.sum()
        return (rows.trace() * columns.trace() + distance) / 2 - log_volume + self.constant

    def precision(self) -> Kronecker:
        return Kronecker(self.rows.precision(), self.columns.precision(), bias=self.first.bias)

    def localise(self, layers: Sequence[Layer]) -> tuple[Sites, dict[str, Hook]]:
        layer = next(layer for layer in layers if layer.weight == self.name)
        hook = partial(matrix_noise, layer, torch.mul(*self.rows.root()), *self.columns.root())
        return self.layout.unflatten(self.loc), {layer.weight: hook}
