"""The Laplace marginal of hyperparameters φ, with group effects u integrated out.

    ℓ(φ) = log target(φ, û) + V(φ),    V(φ) = −½ log det H_uu(φ, û)

û(φ) is the conditional mode of u, and H is minus the Hessian. V is the log volume that u has around
û. The joint mode ignores it, and so is drawn into the neck of a funnel (Tierney and Kadane, 1986).

The loops are written for `Density.run`. In them `effects` (size,) marks the entries of u.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_cl.engines.newton import NEAR, Look, Peak, climb, conditional_mode, free_root
from bayes_cl.models import Density
from bayes_cl.models.density.engine import Array, LogDensity

_MOST_STEPS = 60
_MOST_DIFFERENCED = 12  # hyperparameters in which V's curvature is found, at two Hessians each


class Volume(NamedTuple):
    """V's gradient (size,) and minus its Hessian (size, size), both zero along u."""

    slope: Array
    curvature: Array


def marginal_mode(density: Density, sites: Collection[str]) -> tuple[Tensor, Tensor, bool] | None:
    """(φ̂, û), minus V's Hessian there, and whether the search converged. None if there is no û.

    Adding that matrix (size, size) to H gives the precision of the Gaussian in which φ has the
    curvature of ℓ, and u given φ has the mean û(φ), linearised, and the precision H_uu.
    """
    start = density.initial()
    point, curvature, converged, found = density.run(_mode, start, *_marks(density, sites, start))
    return (point.to(start), curvature.nan_to_num(0, 0, 0), bool(converged)) if found else None


def volume(density: Density, sites: Collection[str], at: Tensor) -> Volume:
    return density.run(_volume, at, *_marks(density, sites, at))


def _marks(density: Density, sites: Collection[str], like: Tensor) -> tuple[Tensor, float]:
    """The entries of u, and the least change in V that is more than rounding error."""
    effects = torch.zeros_like(like, dtype=torch.bool)
    effects[density.layout.positions(sites)] = True
    return effects, torch.finfo(like.dtype).eps ** 0.5


def _mode(density: LogDensity, start: Array, effects: Array, noticed: Array) -> tuple[Array, ...]:
    engine = density.engine
    xp = engine.xp

    def look(point: Array, best: Look) -> Look:
        inner = conditional_mode(density, point, effects, (NEAR, 0.0), _MOST_STEPS)
        value = inner.value + inner.gain / 2 + inner.kept.log_volume
        higher = inner.converged & (value > best.value)
        lower = best._replace(value=value * math.nan)
        return engine.cond(higher, lambda: newton_step(inner, value, best.kept[1]), lambda: lower)

    def newton_step(inner: Look, value: Array, radius: Array) -> Look:
        (_, gradient, precision), root, _ = inner.kept
        slope, curvature = _volume(density, inner.point, effects, noticed, inner.kept)
        coupling = precision @ root
        gradient = gradient - coupling @ (gradient @ root) + slope
        marginal = precision - coupling @ coupling.T + curvature
        outer, jitter, _ = free_root(engine, marginal, ~effects)
        step = outer @ (gradient @ outer)
        gain = step @ gradient
        # ℓ is nearly linear in the log of a small scale, where a Newton step goes too far.
        reach = xp.abs(step * (curvature.diagonal() != 0)).max()
        move = (step - root @ (step @ coupling)) * xp.clip(radius / reach, 0, 1)
        kept = (curvature, xp.where(reach > radius, 2 * radius, radius))
        lost = ~xp.isfinite(gain)
        gain = xp.where(lost, 1.0, gain)
        last = lost | (gain < NEAR)
        return Look(inner.end(engine), value, move, gain, jitter, gain < 0, last, kept)

    zeros = xp.zeros_like(start, dtype=xp.float64)
    found = climb(engine, look, Look.before(engine, start, (xp.diag(zeros), zeros[0] + 2)), 100)
    return found.end(engine), found.kept[0], found.converged, found.value > -math.inf


def _volume(
    density: LogDensity, at: Array, effects: Array, noticed: Array, peak: Peak | None = None
) -> Volume:
    """The Hessian is by central differences of the gradient, in the entries of φ that move V most.

    One loop visits the point and then both sides of each entry, so that one copy is compiled.
    """
    engine = density.engine
    xp = engine.xp
    zeros = xp.zeros_like(at, dtype=xp.float64)
    identity = engine.identity(zeros)

    def curvature_at(point: Array) -> tuple[Array, Array]:
        precision = density.expand(point).precision
        return precision, free_root(engine, precision, effects)[0]

    precision, root = curvature_at(at) if peak is None else (peak.expansion.precision, peak.root)
    steps = 0.3 * xp.clip(xp.abs(precision.diagonal()) ** -0.5, 0, 0.25)

    def visit(state: tuple[Any, Array, Array, Array]) -> tuple[Any, Array, Array, Array]:
        count, slope, changes, rows = state
        first = count == 0
        entry = identity[changes.argmax()] * (count > 0)
        move = (1 - 2 * (count % 2)) * steps * entry
        near = at + engine.cast(move - root @ (move @ precision @ root), at)
        there = engine.cond(first, lambda: (precision, root), lambda: curvature_at(near))
        found = _volume_slope(density, near, *there) * ~effects
        rows = rows - (move / (2 * steps**2))[:, None] * found
        left = changes * (1 - entry * (count % 2 == 0))
        return count + 1, *engine.choose(first, (found, xp.abs(found) * steps), (slope, left)), rows

    def goes_on(state: tuple[Any, Array, Array, Array]) -> Array:
        count, _, changes, _ = state
        return (count == 0) | ((changes.max() > noticed) & (count <= 2 * _MOST_DIFFERENCED))

    _, slope, _, rows = engine.while_loop(goes_on, visit, (0, zeros, zeros, 0 * identity))
    visited = (rows != 0).any(1)
    return Volume(slope, (rows + rows.T) / (1 + (visited[:, None] & visited)))


def _volume_slope(density: LogDensity, at: Array, precision: Array, root: Array) -> Array:
    """∇V = ½ ∇ Σₖ vₖᵀ (∇²log target) vₖ, where Σₖ vₖvₖᵀ = H_uu⁻¹, followed along û(φ)."""
    partial = density.curvature_slope(at, root.T) / 2
    return partial - precision @ (root @ (partial @ root))
