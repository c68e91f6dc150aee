"""The moments of a tilted Gaussian, N(z; 0, I) · f(z), by adaptive numerical integration."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg.lapack import dpotrf
from torch import Tensor

from bayes_cl.schemes.shared.tempering import ess_fraction, largest_power

Array = np.ndarray  # in float64. On so few numbers NumPy is several times quicker than torch.
LogFactor = Callable[[Array], Array]  # (Q, rank) → (Q,)

_NEGLIGIBLE = 20.0  # nats below the peak
_MOST_ZOOMS = 12
_GOOD_ESS = 0.3
_MOST_ADAPTATIONS = 24


class Tilted(NamedTuple):
    log_mass: float
    mean: Array  # (rank,)
    covariance: Array  # (rank, rank)


def tilted_moments(log_factor: Callable[[Tensor], Tensor], rank: int) -> Tilted | None:
    """None if the integral cannot be resolved. Of two dimensions, the first should be steeper."""

    def guarded(points: Array) -> Array:
        values = log_factor(torch.from_numpy(points)).numpy(force=True)
        return np.where(np.isfinite(values), values, -np.inf)

    with np.errstate(all="ignore"):
        return _on_a_grid(guarded, rank) if rank <= 2 else _by_importance(guarded, rank)


def _summary(points: Array, log_terms: Array) -> Tilted | None:
    peak = log_terms.max()
    weights = np.exp(log_terms - peak)
    total = weights.sum()
    weights /= total
    mean = weights @ points
    gaps = points - mean
    covariance = (gaps.T * weights) @ gaps
    if not math.isfinite(covariance.sum()) or dpotrf(covariance, lower=True)[1]:
        return None
    return Tilted(float(peak) + math.log(total), mean, covariance)


def _on_a_grid(log_factor: LogFactor, rank: int) -> Tilted | None:
    """The trapezoid rule, which unlike Gauss–Hermite also resolves a steep sigmoid.

    In two dimensions each line has a grid of its own, so a thin ridge or a funnel is followed.
    """
    if rank == 1:
        nodes, log_terms = _zoom(lambda z: log_factor(z.T)[None], 1, 401)
        return _summary(nodes.T, log_terms[0])
    lines: list[Array] = []

    def marginal(outer: Array) -> Array:
        def pairs(inner: Array) -> Array:
            return np.stack([inner, np.broadcast_to(outer.T, inner.shape)], -1).reshape(-1, 2)

        inner, log_terms = _zoom(lambda z: log_factor(pairs(z)).reshape(z.shape), outer.size, 49)
        log_masses = torch.from_numpy(log_terms).logsumexp(1, keepdim=True).numpy()
        lines[:] = pairs(inner), np.where(log_masses > -np.inf, log_terms - log_masses, -np.inf)
        return log_masses.T

    log_masses = _zoom(marginal, 1, 41)[1]
    return _summary(lines[0], (lines[1] + log_masses.T).flatten())


def _zoom(log_factor: LogFactor, lines: int, count: int) -> tuple[Array, Array]:
    """Nodes and log terms (lines, count) of ∫ N(z) f(z) dz, on grids fitted to each line's mass."""
    low, spacing, nodes, log_weights = _first_grid(lines, count)
    for left in reversed(range(_MOST_ZOOMS)):
        log_terms = log_factor(nodes) + log_weights
        peak = log_terms.max(1, keepdims=True)
        matters = log_terms >= peak - _NEGLIGIBLE
        before = matters.argmax(1, keepdims=True)  # the nodes on either side of those that matter
        after = matters[:, ::-1].argmax(1, keepdims=True)
        misfit = ((before * after == 0) | (before + after > count / 2 - 1)) & np.isfinite(peak)
        if not (left and misfit.any()):
            break
        start = np.where(before == 0, -2 * count, before - 1)  # reach beyond mass at an edge
        stop = np.where(after == 0, 3 * count, count - after)
        low = np.where(misfit, low + start * spacing, low)
        spacing = np.where(misfit, (stop - start) * spacing / (count - 1), spacing)
        nodes, log_weights = _grid(low, spacing, count)
    return nodes, log_terms


def _grid(low: Array, spacing: Array, count: int) -> tuple[Array, Array]:
    """The nodes, and their log weights under N(0, 1)."""
    nodes = low + spacing * np.arange(count)
    return nodes, np.log(spacing / math.sqrt(2 * math.pi)) - nodes**2 / 2


@cache
def _first_grid(lines: int, count: int) -> tuple[Array, ...]:
    low = np.full((lines, 1), -9.0)
    spacing = -2 * low / (count - 1)
    return low, spacing, *_grid(low, spacing, count)


@cache
def _sobol(rank: int) -> Tensor:
    """4,096 mirrored Sobol points, adjusted to have exactly the mean and covariance of N(0, I)."""
    uniform = torch.quasirandom.SobolEngine(rank, scramble=True, seed=0).draw(
        2048, dtype=torch.float64
    )
    half = torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9))
    half = torch.linalg.solve_triangular(
        torch.linalg.cholesky(half.T @ half / len(half)), half.T, upper=False
    ).T
    return torch.cat([half, -half])


def _by_importance(log_factor: LogFactor, rank: int) -> Tilted | None:
    """Where f is narrow or far out, the points move in tempered steps until they cover its mass."""
    points = nodes = _sobol(rank)
    uniform = torch.full_like(nodes[:, 0], -math.log(len(nodes)))
    correction = torch.zeros(())
    for adaptations in range(_MOST_ADAPTATIONS):
        log_ratios = torch.from_numpy(log_factor(points.numpy())) + correction
        if log_ratios.max() == -torch.inf:
            return None
        if ess_fraction(log_ratios, uniform) >= (_GOOD_ESS if adaptations < 6 else _GOOD_ESS / 30):
            return _summary(points.numpy(), (uniform + log_ratios).numpy())
        power = largest_power(log_ratios, uniform, _GOOD_ESS)
        step = _summary(points.numpy(), power * log_ratios.numpy())
        if step is None:
            return None
        root = torch.from_numpy(np.linalg.cholesky(step.covariance))
        points = torch.from_numpy(step.mean) + nodes @ root.T
        correction = (
            nodes.square().sum(1) - points.square().sum(1)
        ) / 2 + root.diagonal().log().sum()
    return None
