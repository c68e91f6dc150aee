"""The marginal ℓ(φ) = log target(φ, û) + V(φ) of `schemes.laplace.marginal`, where H_uu is sparse.

    ∇V = −½ ∇ tr(H_uu⁻¹ H_uu), with the inverse held still, followed along û(φ)

needs the inverse only on the pattern of H_uu. The curvature of ℓ is the Schur complement of H_uu,
which is exact, plus V's. That is by differences of ∇V, and by rank-one updates on the way.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from scipy import sparse

from bayes_cl.engines.hierarchy.pieces import Local, Piece, units
from bayes_cl.posteriors.elimination import Factor, Plan
from bayes_cl.posteriors.precision import symmetric

_NEAR = 1e-2  # a squared step in sds, after which no look is needed
_INNER_NEAR = 1e-4
_MOST_LOOKS = 80
_MOST_FAILURES = 8
_MOST_DIFFERENCED = 48
_STALE = 0.05  # the share of a precision by which V's curvature may be out of date


class Marginal:
    """A density, with the entries that `effects` marks integrated out."""

    def __init__(self, density: Piece, effects: ndarray, eps: float) -> None:
        self.density, self.eps = density, eps
        self.effects, self.others = np.flatnonzero(effects), np.flatnonzero(~effects)
        rows, columns = (np.cumsum(effects)[ends] - 1 for ends in density.ends)
        self.plan = Plan(len(self.effects), rows, columns)
        self.places = self.plan.places(rows, columns)
        self.counts = 2.0 - (rows == columns)
        self.diagonal = self.plan.places(*[np.arange(len(self.effects))] * 2)
        self._last: tuple[ndarray, Factor | None] = np.zeros(0), None

    def rounding(self, value: float) -> float:
        """The error of a sum of many terms whose own errors may all agree."""
        return self.eps * abs(value)

    def look(self, point: ndarray, tolerance: float = _INNER_NEAR) -> Look | None:
        """At the conditional mode, by Newton's steps from the point. None if there is none."""
        before = math.inf
        for _ in range(_MOST_LOOKS):
            local = self.density.expand(point)
            if not np.isfinite(local.value + local.entries.sum() + local.gradient.sum()):
                return None
            factor, sound = self._factor(local.entries)
            if factor is None:
                return None
            step = np.zeros_like(point)
            step[self.effects] = factor.solve(local.gradient[self.effects])
            gain = step @ local.gradient
            rounding = self.rounding(local.value)
            if gain < tolerance or before / 2 < gain < 10 * rounding:
                return Look(self, point, local, factor, step) if sound else None
            before = gain
            while gain > 0.1 and not self.density.value(point + step) > local.value - rounding:
                step, gain = step / 2, gain / 2
            point = point + step
            del local  # before the next, which is as large
        return None

    def _factor(self, entries: ndarray) -> tuple[Factor | None, bool]:
        """Of H_uu, or else of it with a raised diagonal; and which. Gaussian rows repeat it."""
        if np.array_equal(entries, self._last[0]):
            return self._last[1], True
        for jitter in (0, *10.0 ** np.arange(-2, 7)):
            numbers = np.bincount(self.places, entries, self.plan.count)
            sizes = abs(numbers[self.diagonal])
            numbers[self.diagonal] += jitter * (sizes + sizes.mean())
            if factor := self.plan.factor(numbers):
                self._last = self._last if jitter else (entries, factor)
                return factor, not jitter
        return None, False


@dataclass(frozen=True, eq=False)
class Look:
    """What is seen so near û(φ) that the rest of the way, `step`, is known."""

    marginal: Marginal
    point: ndarray
    local: Local
    factor: Factor
    step: ndarray

    @property
    def value(self) -> float:
        return self.local.value + (self.step @ self.local.gradient - self.factor.logdet) / 2

    @cached_property
    def columns(self) -> ndarray:
        """(P, size): H's rows along φ."""
        directions = units(self.marginal.others, len(self.point))
        return self.marginal.density.products(self.point, directions)

    @cached_property
    def follow(self) -> ndarray:
        """(P, size): how (φ, û) moves with each entry of φ."""
        moves = units(self.marginal.others, len(self.point))
        effects = self.marginal.effects
        moves[:, effects] = -self.factor.solve(self.columns[:, effects].T).T
        return moves

    @property
    def schur(self) -> ndarray:
        matrix = self.follow @ self.columns.T
        return (matrix + matrix.T) / 2

    @cached_property
    def shares(self) -> ndarray:
        """The derivative of V in each of the density's entries."""
        return -self.marginal.counts * self.factor.inverse[self.marginal.places] / 2

    @cached_property
    def partial(self) -> ndarray:
        """(size,): ∇V, with u held still."""
        return self.local.pull(self.shares)

    @cached_property
    def skew(self) -> ndarray:
        """(size,): how far the mean of u given φ is from û, to the first order."""
        move = np.zeros_like(self.point)
        move[self.marginal.effects] = self.factor.solve(self.partial[self.marginal.effects])
        return move

    @cached_property
    def slope(self) -> ndarray:
        """(P,): ∇V along û(φ)."""
        total = self.partial
        if self.skew.any():
            total = total - self.marginal.density.products(self.point, self.skew[None])[0]
        return total[self.marginal.others]

    @property
    def gradient(self) -> ndarray:
        return self.follow @ self.local.gradient + self.slope

    @property
    def steepness(self) -> ndarray:
        return abs(self.columns[:, self.marginal.others].diagonal())

    @property
    def steps(self) -> ndarray:
        """A third of the conditional sd of each entry of φ that moves V; and zero for the rest."""
        steps = 0.3 / np.sqrt(self.steepness + 16)
        changes = abs(self.slope) * steps
        ranks = np.argsort(np.argsort(-changes))
        return steps * ((changes > self.marginal.eps**0.5) & (ranks < _MOST_DIFFERENCED))

    @property
    def is_gaussian(self) -> bool:
        """Whether H_uu does not depend on u, so that the integral is exact."""
        return not self.skew.any()

    @property
    def is_whole(self) -> bool:
        """Whether the H_uu that was put together has the program's own product with a vector."""
        effects = self.marginal.effects
        direction = np.zeros_like(self.point)
        direction[effects] = self.factor.colour(np.random.default_rng(0).normal(size=len(effects)))
        product = self.marginal.density.products(self.point, direction[None])[0, effects]
        error = self.factor.solve(product) - direction[effects]
        return bool(np.linalg.norm(error) <= 0.01 * np.linalg.norm(direction))

    def moved(self, change: ndarray) -> ndarray:
        return self.point + self.step + change @ self.follow

    def precision(self, curvature: ndarray) -> sparse.csr_array:
        """H, with its block of φ such that the marginal of φ has this curvature."""
        size, others = len(self.point), self.marginal.others
        border = self.columns.copy()
        border[:, others] = (border[:, others] + curvature - self.schur) / 2
        rows = sparse.csr_array(units(others, size)).T @ sparse.csr_array(border)
        return symmetric(size, self.marginal.density.ends, self.local.entries) + rows + rows.T


class Volume(NamedTuple):
    """Minus V's Hessian (P, P); and ∇V and H's diagonal where each of its rows was found."""

    curvature: ndarray
    slope: ndarray
    steepness: ndarray

    def stale(self, look: Look, variances: ndarray) -> ndarray:
        """The rows whose error may show in these variances.

        In the log of a scale, a group's share of the curvature moves at most twice as far as its
        share of the slope.
        """
        rates = np.maximum(2, abs(self.curvature.diagonal()) / (abs(self.slope) + 1e-300))
        errors = rates * abs(look.slope - self.slope) * variances
        is_far = abs(look.steepness - self.steepness) > 5 * _STALE * self.steepness
        return (errors > _STALE) | is_far

    def renewed(self, look: Look, chosen: ndarray) -> Volume:
        steps, rows = look.steps, np.zeros_like(self.curvature)
        for entry in np.flatnonzero(steps * chosen):
            if near := look.marginal.look(look.moved(np.diag(steps)[entry]), math.inf):
                rows[entry] = (look.slope - near.slope) / steps[entry]
        visited = rows.any(1)
        kept = self.curvature * np.outer(~chosen, ~chosen)
        return Volume(
            kept + (rows + rows.T) / (1 + np.outer(visited, visited)),
            np.where(chosen, look.slope, self.slope),
            np.where(chosen, look.steepness, self.steepness),
        )


class Mode(NamedTuple):
    """The last look, and from there the step in φ to the mode and the curvature of ℓ."""

    look: Look
    change: ndarray
    curvature: ndarray
    volume: Volume
    converged: bool


def find_mode(best: Look, volume: Volume | None = None, tilt: ndarray | float = 0.0) -> Mode:
    """Of ℓ(φ) + tilt·φ, by Newton's steps within a radius. `volume` is from an earlier search."""
    marginal, zeros = best.marginal, np.zeros(len(best.marginal.others))
    if volume is None or len(volume.slope) != len(zeros):
        volume = Volume(np.diag(zeros), zeros, zeros).renewed(best, zeros == 0)
    working, radius, failures = volume.curvature, 1.0, 0
    for _ in range(_MOST_LOOKS):
        curvature, sound = _positive(best.schur + working, best.steepness)
        change = np.linalg.solve(curvature, best.gradient + tilt)
        gain = change @ (best.gradient + tilt)
        if gain < _NEAR or failures >= _MOST_FAILURES / 2:
            stale = volume.stale(best, np.linalg.inv(curvature).diagonal())
            if stale.any() or working is not volume.curvature:
                volume = volume.renewed(best, stale)
                working, failures = volume.curvature, 0
                continue
            if gain < _NEAR or failures >= _MOST_FAILURES:
                break
        # ℓ is nearly linear in the log of a scale that is far off, where a step goes too far.
        moving = best.steps > 0
        reach = abs(change * moving).max(initial=1e-9)
        change *= min(1, radius / reach) * 0.3**failures
        trial = marginal.look(best.moved(change))
        fall = best.value - trial.value - (tilt * change).sum() if trial else math.inf
        if trial is None or not fall < 4 * marginal.rounding(best.value) + _NEAR / 10:
            failures += 1
            continue
        missed = (best.slope - trial.slope - working @ change) * moving
        along = missed @ change
        if gain > 1 and abs(along) > 0.01 * np.linalg.norm(missed) * np.linalg.norm(
            change * moving
        ):
            working = working + np.outer(missed, missed) / along
        radius = 1.0 if failures else radius * (1.5 if reach > radius else 1)
        best, failures = trial, 0
    converged = bool(sound and gain < 10 * _NEAR)
    return Mode(best, change * converged, curvature, volume, converged)


def _positive(matrix: ndarray, scale: ndarray) -> tuple[ndarray, bool]:
    """With its eigenvalues' sizes, in the units of `scale`; and whether they were positive."""
    root = np.sqrt(np.maximum(scale, abs(matrix.diagonal())) + 1e-300)
    values, vectors = np.linalg.eigh(matrix / np.outer(root, root))
    vectors = vectors * root[:, None]
    return vectors * np.maximum(abs(values), 1e-12) @ vectors.T, bool((values > 0).all())
