"""The guides that learn correlations: a full covariance, and a matrix normal for a layer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from bayes_cl.engines.svi.guides.factor import LOG_2PI, Factor
from bayes_cl.engines.svi.guides.geometry import geometry, triangle
from bayes_cl.models.networks.layers import Hook, Layer
from bayes_cl.models.networks.noise import matrix_noise
from bayes_cl.posteriors import Full, Gaussian, Kronecker, Precision, Sites

_WIDEST_LEARNT_ROTATION = 256


class FullRank(Factor):
    """N(loc, RRᵀ) with R = R₀L, where R₀ belongs to the start and L is a learnt triangle."""

    def __init__(self, prior: Gaussian, start: Gaussian, metric: Gaussian, draws: int) -> None:
        super().__init__(prior, start, draws)
        self.geometry, self.constant = geometry(prior, start, metric)
        self.declare("loc", self.layout.size)
        self.declare("log_scale", self.layout.size)
        self.declare("below", self.layout.size, self.layout.size)

    def refresh(self) -> FullRank:
        self.shift = self.param("loc").double()
        self.log_scale = self.param("log_scale")
        self.triangle = triangle(self.log_scale, self.param("below")).double()
        self.loc = self.geometry.loc(self.shift).to(self.origin)
        return self

    def colour(self, noise: Tensor) -> Tensor:
        return self.geometry.colour(self.triangle, noise.double()).to(noise)

    def divergence(self) -> Tensor:
        varying = self.geometry.divergence(self.shift, self.triangle, self.log_scale)
        return (varying + self.constant).to(self.origin)

    def precision(self) -> Precision:
        return self.geometry.precision(self.triangle)


class _Side:
    """One factor of a matrix normal: covariance RRᵀ with R = basis·L.

    The basis makes the start's precision the identity and the prior's diagonal. L is triangular,
    or diagonal on a side so wide that a triangle would cost more than the rest of the step.
    """

    def __init__(self, factor: Factor, name: str, prior: Tensor, start: Tensor) -> None:
        self.factor = factor
        self.name = name
        self.size = len(start)
        first = Full(start).repaired()[0]
        values, rotation = torch.linalg.eigh(first.root.T @ prior @ first.root)
        self.exact_basis = first.root @ rotation
        self.start_logdet = float(first.logdet())
        self.basis = self.exact_basis.to(factor.origin)
        self.prior_values = values.to(factor.origin)
        factor.declare(f"{name}_log_scale", self.size)
        if self.size <= _WIDEST_LEARNT_ROTATION:
            factor.declare(f"{name}_below", self.size, self.size)

    def refresh(self) -> None:
        self.log_scale = self.factor.param(f"{self.name}_log_scale")
        self.triangle = None
        if self.size <= _WIDEST_LEARNT_ROTATION:
            self.triangle = triangle(self.log_scale, self.factor.param(f"{self.name}_below"))

    def root(self) -> tuple[Tensor, Tensor]:
        """(B, s) with R = B·diag(s). On a wide side B is constant, which spares its gradient."""
        if self.triangle is None:
            return self.basis, self.log_scale.exp()
        return self.basis @ self.triangle, torch.ones_like(self.log_scale)

    def trace(self) -> Tensor:
        """tr(prior · RRᵀ)."""
        if self.triangle is None:
            return self.prior_values @ (2 * self.log_scale).exp()
        return self.prior_values @ self.triangle.square().sum(1)

    def precision(self) -> Tensor:
        factor = torch.diag(self.log_scale.exp()) if self.triangle is None else self.triangle
        inverse = torch.linalg.inv(self.exact_basis @ factor.double())
        return inverse.T @ inverse


class MatrixNormal(Factor):
    """A layer's [W | b] with covariance U ⊗ V. The mean moves in the start's own sds."""

    def __init__(self, prior: Gaussian, start: Gaussian, metric: Gaussian, draws: int) -> None:
        super().__init__(prior, start, draws)
        self.first = start.layer_precision(list(self.layout)).undamped()
        carried = prior.layer_precision(list(self.layout)).undamped()
        self.rows = _Side(self, "rows", carried.outputs, self.first.outputs)
        self.columns = _Side(self, "columns", carried.inputs, self.first.inputs)
        rows, columns = self.rows, self.columns
        logdet = columns.size * rows.start_logdet + rows.size * columns.start_logdet
        entropy = (self.layout.size * (1 + LOG_2PI) - logdet) / 2
        self.constant = -entropy - self.prior.gaussian.log_normaliser
        gap = self.first.to_matrix(self.origin - self.layout.flatten(prior.loc)).double()
        gap = torch.linalg.solve(columns.exact_basis, torch.linalg.solve(rows.exact_basis, gap).T).T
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
