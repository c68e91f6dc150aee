"""The units in which a guide is learnt, and its KL in those units, for torch and for JAX alike."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_cl.posteriors import Diagonal, Full, Gaussian, Layout

Array = Any  # a torch tensor or a JAX array


class Geometry(NamedTuple):
    """The guide N(origin + M·a, RRᵀ) with R = R₀L, for a learnt shift a and a learnt factor L.

    Against the prior N(m, Λ⁻¹),

        KL = gradient·a + ½ aᵀ·hessian·a + ½ tr(Lᵀ·whitened_prior·L) − log det L + constant.

    A vector stands for a diagonal matrix.
    """

    origin: Array
    steps: Array  # M, the root of the metric's covariance
    root: Array  # R₀, the root of the start's covariance
    gradient: Array  # MᵀΛ(origin − m)
    hessian: Array  # MᵀΛM
    whitened_prior: Array  # R₀ᵀΛR₀

    def loc(self, shift: Array) -> Array:
        return self.origin + times(self.steps, shift)

    def colour(self, factor: Array, noise: Array) -> Array:
        """R·noise."""
        return times(self.root, times(factor, noise))

    def divergence(self, shift: Array, factor: Array, log_scale: Array) -> Array:
        """The KL less its constant. `log_scale` is the logarithm of the factor's diagonal."""
        weighted = (
            self.whitened_prior * factor if factor.ndim == 1 else self.whitened_prior @ factor
        )
        quadratic = shift @ (self.gradient + times(self.hessian, shift) / 2)
        return quadratic + (weighted * factor).sum() / 2 - log_scale.sum()

    def precision(self, factor: Tensor) -> Diagonal | Full:
        """(RRᵀ)⁻¹."""
        if factor.ndim == 1:
            return Diagonal((self.root * factor) ** -2)
        inverse = torch.linalg.inv(self.root @ factor)
        return Full(inverse.T @ inverse)


def geometry(
    prior: Gaussian, start: Gaussian, metric: Gaussian, dense: bool = False
) -> tuple[Geometry, float]:
    """The geometry over the sites of `start`, and the KL's constant.

    It is worked out in float64, so that an ill-conditioned prior loses nothing in float32.
    Where `prior` lacks a site it is flat. With `dense`, M and the Hessian are always matrices.
    """
    layout = start.layout
    prior, metric = (gaussian.split(layout)[0] for gaussian in (prior, metric))
    dense = dense or any(gaussian.structure != "diagonal" for gaussian in (prior, start, metric))
    origin = layout.flatten(start.loc).double()
    precision = _precision(prior, layout, dense).to(origin)
    steps = _root(_precision(metric, layout, dense))
    root = _root(_precision(start, layout, start.structure != "diagonal"))
    gap = origin - layout.flatten(start.loc | prior.loc)
    slope = times(precision, gap)
    gradient = slope @ steps if dense else slope * steps
    hessian = _congruent(precision, steps)
    constant = (float(gap @ slope) - layout.size) / 2 + start.log_normaliser - prior.log_normaliser
    return Geometry(origin, steps, root, gradient, hessian, _congruent(precision, root)), constant


def times(matrix: Array, vector: Array) -> Array:
    """The product, over the vector's last dimension."""
    return vector * matrix if matrix.ndim == 1 else vector @ matrix.T


def triangle(log_diagonal: Array, below: Array, library: ModuleType = torch) -> Array:
    """A lower triangular L. Steps below the diagonal shrink with the size, as a row has so many."""
    identity = library.diag(library.ones_like(log_diagonal))
    return (identity + library.tril(below, -1) / math.sqrt(len(below))) * library.exp(log_diagonal)


def _precision(gaussian: Gaussian, layout: Layout, dense: bool) -> Tensor:
    if dense:
        return gaussian.dense_precision(layout)
    like = next(iter(gaussian.loc.values()), torch.zeros(()))
    zeros = layout.unflatten(like.new_zeros(layout.size))
    return layout.flatten(zeros | gaussian.precision_diagonal()).double()


def _root(precision: Tensor) -> Tensor:
    return precision.rsqrt() if precision.ndim == 1 else Full(precision).root


def _congruent(precision: Tensor, root: Tensor) -> Tensor:
    """RᵀΛR, or only its diagonal if R is diagonal."""
    if root.ndim == 2:
        return root.T @ precision @ root
    return (precision.diagonal() if precision.ndim == 2 else precision) * root**2
