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
_MOST_DIFFERENCED = 24
_STALE = 0.05  # the change in H_φφ's diagonal after which V's curvature is found again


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

    def volume_curvature(self) -> ndarray:
        """Minus V's Hessian."""
        steps = self.steps
        rows = np.zeros((len(steps),) * 2)
        for entry in np.flatnonzero(steps):
            change = np.diag(steps)[entry]
            if near := self.marginal.look(self.moved(change), math.inf):
                rows[entry] = (self.slope - near.slope) / steps[entry]
        visited = rows.any(1)
        return (rows + rows.T) / (1 + np.outer(visited, visited))

    def precision(self, curvature: ndarray) -> sparse.csr_array:
        """H, with its block of φ such that the marginal of φ has this curvature."""
        size, others = len(self.point), self.marginal.others
        border = self.columns.copy()
        border[:, others] = (border[:, others] + curvature - self.schur) / 2
        rows = sparse.csr_array(units(others, size)).T @ sparse.csr_array(border)
        return symmetric(size, self.marginal.density.ends, self.local.entries) + rows + rows.T


class Mode(NamedTuple):
    """The last look, and from there the step in φ to the mode and the curvature of ℓ."""

    look: Look
    change: ndarray
    curvature: ndarray
    converged: bool


def find_mode(best: Look, tilt: ndarray | float = 0.0) -> Mode:
    """Of ℓ(φ) + tilt·φ, by Newton's steps within a radius."""
    marginal = best.marginal
    volume, differenced = best.volume_curvature(), best.steepness
    radius, failures = 1.0, 0
    for _ in range(_MOST_LOOKS):
        curvature, sound = _positive(best.schur + volume, best.steepness)
        change = np.linalg.solve(curvature, best.gradient + tilt)
        gain = change @ (best.gradient + tilt)
        if gain < _NEAR or failures >= _MOST_FAILURES / 2:
            if (abs(best.steepness - differenced) > _STALE * differenced).any():
                volume, differenced, failures = best.volume_curvature(), best.steepness, 0
                continue
            if gain < _NEAR or failures >= _MOST_FAILURES:
                break
        # ℓ is nearly linear in the log of a scale that is far off, where a step goes too far.
        reach = abs(change * (best.steps > 0)).max(initial=1e-9)
        change *= min(1, radius / reach) * 0.3**failures
        trial = marginal.look(best.moved(change))
        fall = best.value - trial.value - (tilt * change).sum() if trial else math.inf
        if trial is None or not fall < 4 * marginal.rounding(best.value) + _NEAR / 10:
            failures += 1
            continue
        missed = best.slope - trial.slope - volume @ change
        moving = best.steps > 0
        missed, along = missed * moving, missed @ (change * moving)
        if (
            abs(along) > 0.01 * np.linalg.norm(missed) * np.linalg.norm(change * moving)
            and gain > 1
        ):
            volume = volume + np.outer(missed, missed) / along
            differenced = differenced * (gain < 100)
        radius = 1.0 if failures else radius * (1.5 if reach > radius else 1)
        best, failures = trial, 0
    converged = bool(sound and gain < 10 * _NEAR)
    return Mode(best, change * converged, curvature, converged)


def _positive(matrix: ndarray, scale: ndarray) -> tuple[ndarray, bool]:
    """With its eigenvalues' sizes, in the units of `scale`; and whether they were positive."""
    root = np.sqrt(np.maximum(scale, abs(matrix.diagonal())) + 1e-300)
    values, vectors = np.linalg.eigh(matrix / np.outer(root, root))
    vectors = vectors * root[:, None]
    return vectors * np.maximum(abs(values), 1e-12) @ vectors.T, bool((values > 0).all())
