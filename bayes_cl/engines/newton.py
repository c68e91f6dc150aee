"""Newton's method: one loop, for a joint mode, a conditional mode and a marginal's mode.

All but `find_mode` is written for `Density.run`, and so runs in torch or compiled in JAX. Matrices
and steps are in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayes_cl.errors import DivergenceError
from bayes_cl.models.density import Density
from bayes_cl.models.density.engine import Array, Engine, Expansion, LogDensity

NEAR = 1e-4  # a gain that is too small for a line search to see
_EXACT = 1e-14  # a gain whose step leaves an error as small as float64's rounding
_SHORT = 1.0  # a gain below which a step is tried whole, with no line search
_SHORTER = 0.3  # the share of a failed step that is tried next
_MOST_FAILURES = 10
_SHARES = np.array([0, *0.5 ** np.arange(30)])
_FEW_VALUES = 30  # beyond these, gradients alone get near a mode sooner than Hessians do
_FEW_COMPILED_VALUES = 200


class Look(NamedTuple):
    """What is seen from a point.

    Attributes:
        value: the height there; NaN if the point is of no use.
        step: where to try next, from the point.
        gain: the squared length of Newton's step in sds, which is twice the rise that it expects.
        jitter: what made the curvature positive definite, as a share of its diagonal.
        sure: whether the step needs no proof that it leads higher.
        last: whether no look is needed after it.
        kept: whatever else the caller wants of the point.
    """

    point: Array
    value: Array
    step: Array
    gain: Array
    jitter: Array
    sure: Array
    last: Array
    kept: Any

    @classmethod
    def before(cls, engine: Engine, start: Array, kept: Any) -> Look:
        """What `climb` begins with, and returns if the start is of no use."""
        zero = engine.xp.zeros_like(start[0], dtype=engine.xp.float64)
        step = engine.xp.zeros_like(start, dtype=zero.dtype)
        return cls(start, zero - math.inf, step, zero + math.inf, zero, zero > 0, zero > 0, kept)

    @property
    def converged(self) -> Array:
        return (self.gain < 1e-2) & (self.jitter < 1e-2)

    def end(self, engine: Engine) -> Array:
        """The point, after a last step that no look has tried."""
        stepped = self.point + engine.cast(self.step, self.point)
        return engine.choose(self.last & self.converged, stepped, self.point)


def climb(engine: Engine, look: Callable[[Array, Look], Look], first: Look, most: Array) -> Look:
    """The highest of at most `most` looks. A step that leads no higher is shortened.

    `look(point, best)` is also given the best look so far. It is called in one place alone, since
    each place would be compiled anew.
    """

    def goes_on(state: tuple[Look, Any, Any]) -> Array:
        best, failures, count = state
        can_move = (count == 0) | (best.value > -math.inf)
        return ~best.last & can_move & (failures < _MOST_FAILURES) & (count < most)

    def advance(state: tuple[Look, Any, Any]) -> tuple[Look, Any, Any]:
        best, failures, count = state
        trial = look(best.point + engine.cast(_SHORTER**failures * best.step, best.point), best)
        usable = engine.xp.isfinite(trial.value + trial.gain)
        taken = usable & ((trial.value > best.value) | best.sure)
        return *engine.choose(taken, (trial, 0), (best, failures + 1)), count + 1

    return engine.while_loop(goes_on, advance, (first, 0, 0))[0]


def repaired_root(engine: Engine, precision: Array) -> tuple[Array, Array]:
    """R with RRᵀ = Λ⁻¹, and the jitter, for the Λ of `Full.repaired`. R is NaN if there is none."""
    xp = engine.xp
    matrix = (precision + precision.T) / 2
    scale = xp.where(matrix.diagonal() != 0, xp.abs(matrix.diagonal()), 1.0)

    def failed(state: tuple[Array, Array, Array]) -> Array:
        lower, jitter, _ = state
        sound = (lower.diagonal() ** 2 > 1e-14 * scale).all()
        return ~sound & (jitter < 5e11) & xp.isfinite(matrix).all()

    def retry(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        jitter = state[2]
        return (
            engine.cholesky(matrix + xp.diag(jitter * scale)),
            jitter,
            10 * jitter + 1e-12 * engine.cast(jitter == 0, jitter),
        )

    zero = xp.zeros_like(scale[0])
    lower, jitter, _ = engine.while_loop(failed, retry, (matrix * math.nan, zero, zero))
    return engine.solve_upper(lower.T, engine.identity(scale)), jitter


def free_root(engine: Engine, precision: Array, free: Array) -> tuple[Array, Array, Array]:
    """`repaired_root` of the block that `free` marks, with zeros elsewhere; and log det R."""
    xp = engine.xp
    block = xp.where(free[:, None] & free, precision, engine.identity(precision[0]))
    root, jitter = repaired_root(engine, block)
    return root * free, jitter, xp.log(root.diagonal()).sum()


class Peak(NamedTuple):
    """What `conditional_mode` keeps: the expansion, and R and log det R as in `free_root`."""

    expansion: Expansion
    root: Array
    log_volume: Array

    @classmethod
    def unseen(cls, engine: Engine, start: Array) -> Look:
        zeros = engine.xp.zeros_like(start, dtype=engine.xp.float64)
        square = engine.xp.diag(zeros)
        return Look.before(engine, start, cls(Expansion(zeros[0], zeros, square), square, zeros[0]))


def conditional_mode(
    density: LogDensity, start: Array, free: Array, tolerance: tuple[Any, Any], most: Array
) -> Look:
    """A climb in the entries that `free` marks, to a gain within (absolute, relative) bounds."""
    engine = density.engine
    xp = engine.xp

    def look(point: Array, best: Look) -> Look:
        here = density.expand(point)
        root, jitter, log_volume = free_root(engine, here.precision, free)
        step = root @ (here.gradient @ root)
        gain = xp.where(xp.isfinite(here.precision).all(), step @ here.gradient, math.nan)
        near = (gain < NEAR) & (jitter < 1e-6)
        last = (gain < tolerance[0]) | ((gain < NEAR) & (gain < tolerance[1] * xp.abs(here.value)))
        last = last | (near & (gain >= best.gain))  # a program may round its own terms to float32
        short = (gain < _SHORT) & (jitter < 1e-6)
        share = engine.cond(
            short | last | ~xp.isfinite(here.value + gain),
            lambda: xp.ones_like(gain),
            lambda: _best_share(density, point, step),
        )
        last = last | (share == 0)
        peak = Peak(here, root, log_volume)
        sure = (share > 0) & (near | ~short)
        return Look(point, here.value, share * step, gain, jitter, sure, last, peak)

    return climb(engine, look, Peak.unseen(engine, start), most)


class Mode(NamedTuple):
    """A local maximum (size,). `expansion` is the last look's, if that is as good as one there."""

    point: Tensor
    converged: bool
    expansion: Expansion | None = None


def find_mode(density: Density, start: Tensor) -> Mode:
    size = len(start)
    tolerance = max(torch.finfo(start.dtype).eps ** 1.25, _EXACT)
    free = torch.ones_like(start, dtype=torch.bool)

    def from_(point: Tensor, most: int) -> Mode:
        mode, gain, converged, there = density.run(_joint_mode, point, free, tolerance, most)
        if not (gain < math.inf or size > _FEW_VALUES):
            _require_possible(density, start)
        return Mode(mode.to(start), bool(converged), there if gain < 10 * tolerance else None)

    if size <= (_FEW_COMPILED_VALUES if density.compiles() else _FEW_VALUES):
        found = from_(start, 100)
        if found.converged or size <= _FEW_VALUES:
            return found
    _require_possible(density, start)
    return from_(_quasi_newton(density, start), 15)


def _require_possible(density: Density, start: Tensor) -> None:
    if not density.log_prob(start[None]).isfinite():
        raise DivergenceError(
            "the log density is not finite at the starting point; check the scale of the data"
        )


def _joint_mode(
    density: LogDensity, start: Array, free: Array, tolerance: Array, most: Array
) -> tuple[Array, Array, Array, Expansion]:
    found = conditional_mode(density, start, free, (tolerance, tolerance), most)
    return found.end(density.engine), found.gain, found.converged, found.kept.expansion


def _best_share(density: LogDensity, point: Array, step: Array) -> Array:
    """Of 0, 1, ½, ¼ and so on, the share of the step that leads the highest."""
    engine = density.engine
    shares = engine.array(_SHARES, step)
    values = density.log_prob(point + engine.cast(shares[:, None] * step, point))
    return shares[engine.xp.where(engine.xp.isfinite(values), values, -math.inf).argmax()]


def _quasi_newton(density: Density, start: Tensor) -> Tensor:
    from scipy.optimize import minimize

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = density.value_and_grad(torch.tensor(point).to(start)[None])
        slope = gradient[0].double().nan_to_num().cpu().numpy()
        return -float(value.nan_to_num(-torch.inf)), -slope

    found = minimize(
        objective,
        start.double().cpu().numpy(),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": 300},
    )
    return torch.tensor(found.x).to(start)
