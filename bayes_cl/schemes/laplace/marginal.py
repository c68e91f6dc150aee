"""The Laplace marginal of hyperparameters φ, with group effects u integrated out.

    ℓ(φ) = log target(φ, û) + V(φ),    V(φ) = −½ log det H_uu(φ, û)

û(φ) is the conditional mode of u, and H is minus the Hessian. V is the log volume that u has around
û. The joint mode ignores it, and so is drawn into the neck of a funnel (Tierney and Kadane, 1986).

The loops are written for `Density.run`. In them `effects` (size,) marks the entries of u.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_cl.engines.newton import NEAR, Look, Peak, climb, conditional_mode, free_root
from bayes_cl.models import Density
from bayes_cl.models.density.engine import Array, LogDensity

_MOST_LOOKS = 80
_FIRST_RADIUS = 2.0  # of a step in the entries that move V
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
    point, (_, curvature), converged, found = _search(density, sites, density.initial(), True)
    return (point, curvature.nan_to_num(0, 0, 0), bool(converged)) if found else None


def volume(density: Density, sites: Collection[str], at: Tensor) -> Volume:
    """From a search that stays where it is, and so needs no compilation of its own."""
    return _search(density, sites, at, False)[1]


def _search(density: Density, sites: Collection[str], start: Tensor, moves: bool) -> Any:
    effects = torch.zeros_like(start, dtype=torch.bool)
    effects[density.layout.positions(sites)] = True
    noticed = torch.finfo(start.dtype).eps ** 0.5  # a change in V that is more than rounding error
    point, *others = density.run(_mode, start, effects, noticed, torch.tensor(moves))
    return point.to(start), *others


def _mode(density: LogDensity, start: Array, effects: Array, noticed: Array, moves: Array) -> Any:
    engine = density.engine
    xp = engine.xp

    def look(point: Array, best: Look) -> Look:
        def is_higher(inner: Look) -> Array:
            return (inner.converged | ~moves) & (_log_marginal(inner) > best.value)

        inner, volume = _survey(density, point, effects, noticed, moves, is_higher)
        (_, gradient, precision), root, _ = inner.kept
        coupling = precision @ root
        gradient = gradient - coupling @ (gradient @ root) + volume.slope
        marginal = precision - coupling @ coupling.T + volume.curvature
        outer, jitter, _ = free_root(engine, marginal, ~effects)
        step = outer @ (gradient @ outer)
        lost = ~xp.isfinite(step @ gradient)
        gain = xp.where(lost, 1.0, step @ gradient)
        # ℓ is nearly linear in the log of a small scale, where a Newton step goes too far.
        radius = best.kept[1]
        reach = xp.abs(step * (volume.curvature.diagonal() != 0)).max()
        move = (step - root @ (step @ coupling)) * xp.clip(radius / reach, 0, 1)
        kept = (volume, xp.where(reach > radius, 2 * radius, radius))
        value = xp.where(is_higher(inner), _log_marginal(inner), math.nan)
        last = lost | (gain < NEAR) | ~moves
        return Look(inner.end(engine), value, move, gain, jitter, gain < 0, last, kept)

    zeros = xp.zeros_like(start, dtype=xp.float64)
    first = Look.before(engine, start, (Volume(zeros, xp.diag(zeros)), zeros[0] + _FIRST_RADIUS))
    found = climb(engine, look, first, _MOST_LOOKS)
    return found.end(engine), found.kept[0], found.converged, found.value > -math.inf


def _log_marginal(inner: Look) -> Array:
    """ℓ, from a look so near û that the last step's rise is known."""
    return inner.value + inner.gain / 2 + inner.kept.log_volume


class _Survey(NamedTuple):
    visits: Any
    centre: Look
    slope: Array
    changes: Array  # how far a step in each entry moves V; zero once it has been visited
    rows: Array  # of minus V's Hessian


def _survey(
    density: LogDensity,
    start: Array,
    effects: Array,
    noticed: Array,
    moves: Array,
    wanted: Callable[[Look], Array],
) -> tuple[Look, Volume]:
    """The conditional mode and, if it is `wanted`, V's derivatives there.

    The gradient is exact. The Hessian is by its central differences, in the entries of φ that move
    V the most. One loop visits the mode and both sides of each entry, so that it compiles once.
    """
    engine = density.engine
    xp = engine.xp
    zeros = xp.zeros_like(start, dtype=xp.float64)
    identity = engine.identity(zeros)

    def visit(survey: _Survey) -> _Survey:
        first = survey.visits == 0
        (_, _, precision), root, _ = survey.centre.kept
        entry = identity[survey.changes.argmax()] * (survey.visits > 0)
        steps = _steps(xp, precision)
        move = (1 - 2 * (survey.visits % 2)) * steps * entry
        near = survey.centre.point + engine.cast(move - root @ (move @ precision @ root), start)
        tolerance, most = engine.choose(moves & first, (NEAR, _MOST_LOOKS), (math.inf, 1))
        seen = conditional_mode(density, near, effects, (tolerance, 0.0), most)
        centre = engine.choose(first, seen, survey.centre)
        slope = engine.cond(wanted(centre), lambda: _volume_slope(density, seen), lambda: zeros)
        slope = slope * ~effects
        changes = xp.abs(slope) * _steps(xp, seen.kept.expansion.precision)
        left = survey.changes * (1 - entry * (survey.visits % 2 == 0))
        rows = survey.rows - (move / (2 * steps**2))[:, None] * slope
        slope, changes = engine.choose(first, (slope, changes), (survey.slope, left))
        return _Survey(survey.visits + 1, centre, slope, changes, rows)

    def goes_on(survey: _Survey) -> Array:
        more = (survey.changes.max() > noticed) & (survey.visits <= 2 * _MOST_DIFFERENCED)
        return more | (survey.visits == 0)

    blank = _Survey(0, Peak.unseen(engine, start), zeros, zeros, 0 * identity)
    _, centre, slope, _, rows = engine.while_loop(goes_on, visit, blank)
    visited = (rows != 0).any(1)
    return centre, Volume(slope, (rows + rows.T) / (1 + (visited[:, None] & visited)))


def _steps(xp: Any, precision: Array) -> Array:
    """A third of each entry's conditional sd, if that is small."""
    return 0.3 * xp.clip(xp.abs(precision.diagonal()) ** -0.5, 0, 0.25)


def _volume_slope(density: LogDensity, seen: Look) -> Array:
    """∇V = ½ ∇ Σₖ vₖᵀ (∇²log target) vₖ, where Σₖ vₖvₖᵀ = H_uu⁻¹, followed along û(φ)."""
    (_, _, precision), root, _ = seen.kept
    partial = density.curvature_slope(seen.point, root.T) / 2
    slope = partial - precision @ (root @ (partial @ root))
    return density.engine.xp.where(seen.value > -math.inf, slope, math.nan)
