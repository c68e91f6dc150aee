"""The moments of a tilted Gaussian, N(z; 0, I) · f(z), by adaptive numerical integration."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.schemes.shared.tempering import ess_fraction, largest_power

LogFactor = Callable[[Tensor], Tensor]  # (Q, rank) → (Q,)

_NEGLIGIBLE = 20.0  # nats below the peak
_MOST_ZOOMS = 12
_GOOD_ESS = 0.3
_MOST_ADAPTATIONS = 24


class Tilted(NamedTuple):
    log_mass: float
    mean: Tensor  # (rank,)
    covariance: Tensor  # (rank, rank)


def tilted_moments(log_factor: LogFactor, rank: int) -> Tilted | None:
    """None if the integral cannot be resolved. Of two dimensions, the first should be steeper."""

    def guarded(points: Tensor) -> Tensor:
        return log_factor(points).nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    return _on_a_grid(guarded, rank) if rank <= 2 else _by_importance(guarded, rank)


def _summary(points: Tensor, log_terms: Tensor) -> Tilted | None:
    weights = log_terms.softmax(0)
    mean = weights @ points
    covariance = (points - mean).T @ (weights[:, None] * (points - mean))
    if not covariance.isfinite().all() or torch.linalg.cholesky_ex(covariance).info:
        return None
    return Tilted(float(log_terms.logsumexp(0)), mean, covariance)


def _on_a_grid(log_factor: LogFactor, rank: int) -> Tilted | None:
    """The trapezoid rule, which unlike Gauss–Hermite also resolves a steep sigmoid.

    In two dimensions each line has a grid of its own, so a thin ridge or a funnel is followed.
    """
    if rank == 1:
        nodes, log_terms = _zoom(lambda z: log_factor(z.T)[None], 1, 401)
        return _summary(nodes.T, log_terms[0])
    lines: list[Tensor] = []

    def marginal(outer: Tensor) -> Tensor:
        def pairs(inner: Tensor) -> Tensor:
            return torch.stack([inner, outer.T.expand_as(inner)], -1).view(-1, 2)

        inner, log_terms = _zoom(lambda z: log_factor(pairs(z)).view_as(z), outer.shape[1], 49)
        lines[:] = pairs(inner), log_terms.log_softmax(1).nan_to_num(-torch.inf, neginf=-torch.inf)
        return log_terms.logsumexp(1)[None]

    log_masses = _zoom(marginal, 1, 41)[1]
    return _summary(lines[0], (lines[1] + log_masses.T).flatten())


def _zoom(log_factor: LogFactor, lines: int, count: int) -> tuple[Tensor, Tensor]:
    """Nodes and log terms (lines, count) of ∫ N(z) f(z) dz, on grids fitted to each line's mass."""
    fractions = torch.linspace(0, 1, count, dtype=torch.float64)
    indices = torch.arange(count)
    low = torch.full((lines, 1), -9.0, dtype=torch.float64)
    width = -2 * low
    for _ in range(_MOST_ZOOMS):
        nodes = low + width * fractions
        spacing = width / (count - 1)
        log_terms = (
            log_factor(nodes) - nodes.square() / 2 + (spacing / math.sqrt(2 * math.pi)).log()
        )
        peak = log_terms.amax(1, keepdim=True)
        matters = log_terms >= peak - _NEGLIGIBLE
        first = torch.where(matters, indices, count).amin(1, keepdim=True)
        last = torch.where(matters, indices, -1).amax(1, keepdim=True)
        misfit = ((first == 0) | (last == count - 1) | (last - first < count / 2)) & peak.isfinite()
        if not misfit.any():
            break
        start = torch.where(first == 0, -2 * count, first - 1)  # reach beyond mass at an edge
        stop = torch.where(last == count - 1, 3 * count, last + 1)
        low = torch.where(misfit, low + start * spacing, low)
        width = torch.where(misfit, (stop - start) * spacing, width)
    return nodes, log_terms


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
        log_ratios = log_factor(points) + correction
        if log_ratios.max() == -torch.inf:
            return None
        if ess_fraction(log_ratios, uniform) >= (_GOOD_ESS if adaptations < 6 else _GOOD_ESS / 30):
            return _summary(points, uniform + log_ratios)
        step = _summary(points, log_ratios * largest_power(log_ratios, uniform, _GOOD_ESS))
        if step is None:
            return None
        root = torch.linalg.cholesky(step.covariance)
        points = step.mean + nodes @ root.T
        correction = (
            nodes.square().sum(1) - points.square().sum(1)
        ) / 2 + root.diagonal().log().sum()
    return None
