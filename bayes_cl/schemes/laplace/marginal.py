"""The Laplace marginal of hyperparameters φ, with group effects u integrated out.

    ℓ(φ) = log target(φ, û) + V(φ),    V(φ) = −½ log det H_uu(φ, û)

û(φ) is the conditional mode of u, and H is minus the Hessian. V is the log volume that u has around
û. The joint mode ignores it, and so is drawn into the neck of a funnel (Tierney and Kadane, 1986).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.errors import DivergenceError
from bayes_cl.models import Target
from bayes_cl.posteriors import Full

_MOST_STEPS = 50
_MOST_DIFFERENCED = 12  # hyperparameters in which V's curvature is found, at two Hessians each
_SETTLED = 1e-4  # the squared length, in sds, of a Newton step that needs no other after it


class Conditional(NamedTuple):
    """A point (size,) with u at û, and there ℓ, the target's gradient and H."""

    point: Tensor
    log_marginal: float
    gradient: Tensor
    precision: Tensor


class Marginal:
    """ℓ, where u is the sites in `effects`, and φ is all the others."""

    def __init__(self, target: Target, effects: Sequence[str]) -> None:
        self.target = target
        self.effects = target.layout.positions(effects)
        self.others = target.layout.positions(name for name in target.layout if name not in effects)

    def mode(self) -> tuple[Tensor, Tensor, bool] | None:
        """(φ̂, û), minus V's Hessian there, and whether the search converged. None if there is no û.

        Adding that matrix (size, size) to H gives the precision of the Gaussian in which φ has the
        curvature of ℓ, and u given φ has the mean û(φ), linearised, and the precision H_uu.
        """
        current = self._conditional(self.target.initial())
        if current is None:
            return None
        radius = 2.0
        for _ in range(_MOST_STEPS):
            slope, curvature = self.volume(current.point, current.precision)
            tangents = self._tangents(current.precision)
            gradient = tangents.T @ (current.gradient + slope)
            precision = tangents.T @ (current.precision + curvature) @ tangents
            if not precision.isfinite().all():
                break
            repaired, jitter = Full(precision).repaired()
            step = repaired.solve(gradient)
            gain = float(step @ gradient)
            move = tangents @ step
            if gain < _SETTLED:
                return current.point + move.to(current.point), curvature, jitter < 1e-2
            # ℓ is nearly linear in the log of a small scale, where a Newton step goes too far.
            reach = float((move * (curvature.diagonal() != 0)).abs().max())
            if reach > radius:
                move = move * radius / reach
                radius *= 2
            higher = self._climb(current, move)
            if higher is None:
                return current.point, curvature, gain < 1e-2 and jitter < 1e-2
            current = higher
        return current.point, curvature.nan_to_num(0, 0, 0), False

    def volume(self, point: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
        """V's gradient (size,) and minus its Hessian (size, size), both zero along u.

        The Hessian is by central differences, in those entries of φ on which V depends the most.
        """
        slope = self._volume_slope(point, precision)
        tangents = self._tangents(precision)
        steps = 0.3 * precision.diagonal()[self.others].abs().rsqrt().clamp_max(0.25)
        changes = (slope[self.others] * steps).abs()
        noticed = int((changes > torch.finfo(point.dtype).eps ** 0.5).sum())
        chosen = changes.topk(min(noticed, _MOST_DIFFERENCED)).indices
        curvature = torch.zeros_like(precision)
        for index in chosen:
            move = (steps[index] * tangents[:, index]).to(point)
            below, above = (
                self._volume_slope(near, self.target.precision(near))
                for near in (point - move, point + move)
            )
            column = (below - above) / (2 * steps[index])
            curvature[:, self.others[index]] = column
            curvature[self.others[index], :] = column
        return slope, curvature

    def _volume_slope(self, point: Tensor, precision: Tensor) -> Tensor:
        """∇V = ½ Σₖ ∂²/∂vₖ² ∇log target, where Σₖ vₖvₖᵀ = H_uu⁻¹, followed along û(φ).

        Second differences of the gradient stand for third derivatives, which not every engine has.
        They are exact if u is Gaussian given φ.
        """
        unknown = torch.full_like(precision[0], torch.nan)
        if not precision.isfinite().all():
            return unknown
        try:
            block = self._block(precision)[0]
        except DivergenceError:
            return unknown
        width = torch.finfo(point.dtype).eps ** (1 / 12)  # in sds: 0.26 in float32, 0.05 in float64
        moves = point.new_zeros(len(self.effects), len(point))
        moves[:, self.effects] = width * block.root.T.to(point)
        points = torch.cat([point[None], point + moves, point - moves])
        gradients = self.target.value_and_grad(points)[1].double()
        partial = (gradients[1:] - gradients[0]).sum(0) / (2 * width**2)
        slope = torch.zeros_like(partial)
        slope[self.others] = partial @ self._tangents(precision)
        return slope

    def _tangents(self, precision: Tensor) -> Tensor:
        """(size, entries of φ): how (φ, û) moves with each entry of φ."""
        tangents = torch.eye(len(precision)).to(precision)[:, self.others]
        coupling = precision[self.others][:, self.effects]
        tangents[self.effects] = -self._block(precision)[0].solve(coupling).T
        return tangents

    def _block(self, precision: Tensor) -> tuple[Full, float]:
        """H_uu, and the jitter that made it positive definite."""
        return Full(precision[self.effects][:, self.effects]).repaired()

    def _climb(self, start: Conditional, move: Tensor) -> Conditional | None:
        """The first point at which ℓ is higher, on ever shorter shares of the move."""
        for share in (0.3**power for power in range(10)):
            trial = self._conditional(start.point + share * move.to(start.point))
            if trial is not None and trial.log_marginal > start.log_marginal:
                return trial
        return None

    def _conditional(self, point: Tensor) -> Conditional | None:
        """By Newton's method in u alone. None if it finds no mode."""
        for _ in range(_MOST_STEPS):
            value, gradient = (part[0] for part in self.target.value_and_grad(point[None]))
            precision = self.target.precision(point)
            if not all(part.isfinite().all() for part in (value, gradient, precision)):
                return None
            try:
                block, jitter = self._block(precision)
            except DivergenceError:  # a trial step has gone far out, and a shorter one may do
                return None
            step = torch.zeros_like(point)
            step[self.effects] = block.solve(gradient[self.effects])
            gain = float(step @ gradient)
            higher = None if gain < _SETTLED else self.target.line_search(point, step, value)
            if higher is None:
                if gain > 1e-2 or jitter > 1e-2:
                    return None
                log_marginal = float(value) + (gain - float(block.logdet())) / 2
                gradient = gradient.double() - precision @ step.double()
                return Conditional(point + step, log_marginal, gradient, precision)
            point = higher
        return None
