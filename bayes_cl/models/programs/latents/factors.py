"""A Gaussian factor q(zₙ | θ) = N(m, RRᵀ) for each row's latents, under each draw of θ.

It maximises the row's ELBO, E_q f + log det R with f = log p(row, z | θ), by natural-gradient steps
(Khan and Lin, 2017). In the factor's own units, with g = E_q ∇f and H = −E_q ∇²f,

    precision ← (1 − ρ)·I + ρ·H,    m ← m + ρ·precision⁻¹·g

Both come from gradients at 2d points, so one step is exact if z is Gaussian given the row and θ.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from bayes_cl.models.density.engine import Array, Engine, where_each

_MOST_STEPS = 60
_SETTLED = 1e-2  # the squared size of a step that is not worth taking: weights correct the rest

ValueAndGrad = Callable[[Array], tuple[Array, Array]]  # z (K, S, N, d) → (K, S, N) and its gradient


class Factors(NamedTuple):
    loc: Array  # (S, N, d)
    root: Array  # (S, N, d, d), upper triangular

    def at(self, noise: Array) -> Array:
        """m + R·ε, for ε that broadcasts to (K, S, N, d)."""
        return self.loc + (self.root * noise[..., None, :]).sum(-1)

    def log_volume(self, engine: Engine) -> Array:
        return engine.xp.log(self.root.diagonal(0, -2, -1)).sum(-1)

    def log_weights(self, joint: Any, noise: Array) -> Array:
        """(K, S, N): log p(row, z | θ) − log q(z | θ) at z = m + R·ε."""
        log_normal = -(noise**2 + math.log(2 * math.pi)).sum(-1) / 2
        return joint(self.at(noise)) + self.log_volume(joint.engine) - log_normal

    def for_all(self, noise: Array) -> Array:
        """(K, d) → (K, 1, 1, d), so that every factor has the same ε."""
        return noise.reshape(len(noise), *[1] * (self.loc.ndim - 1), -1)


class _Expectations(NamedTuple):
    elbo: Array  # (S, N)
    gradient: Array  # g
    hessian: Array  # H


class _Search(NamedTuple):
    """Each factor, and the one to try next. `rate` is ρ, which shrinks when the ELBO would fall."""

    factors: Factors
    found: _Expectations
    trial: Factors
    rate: Array
    moving: Array
    steps: Any


def fit_factors(engine: Engine, value_and_grad: ValueAndGrad, zeros: Array) -> Factors:
    """From N(0, I), for each of `zeros` (S, N, d)."""
    xp = engine.xp
    identity = zeros[..., None] + engine.identity(zeros.reshape(-1, zeros.shape[-1])[0])

    def advance(search: _Search) -> _Search:
        there = _expectations(engine, value_and_grad, search.trial)
        better = (there.elbo >= search.found.elbo) | (search.steps == 0)
        factors = Factors(*where_each(xp, better, search.trial, search.factors))
        found = _Expectations(*where_each(xp, better, there, search.found))
        rate = xp.clip(xp.where(better & search.moving, 2 * search.rate, search.rate / 4), 0, 1)
        change = rate[..., None, None] * (found.hessian - identity)
        narrowing = engine.solve_upper(engine.cholesky(identity + change).mT, identity)
        pull = rate[..., None, None] * narrowing.mT @ found.gradient[..., None]
        size = (pull**2).sum((-2, -1)) + (change**2).sum((-2, -1))
        root = factors.root @ narrowing
        trial = Factors(factors.loc + (root @ pull)[..., 0], root)
        moving = (size > _SETTLED) & xp.isfinite(size + found.elbo)
        trial = Factors(*where_each(xp, moving, trial, factors))
        unsettled = xp.isfinite(found.elbo) & ~(size <= _SETTLED)
        steps = xp.where(unsettled.any(), search.steps + 1, _MOST_STEPS)
        return _Search(factors, found, trial, rate, moving, steps)

    start = Factors(zeros, identity)
    blank = _Expectations(zeros[..., 0], zeros, identity)
    first = _Search(start, blank, start, zeros[..., 0] + 1, zeros[..., 0] == 0, 0)
    return engine.while_loop(lambda search: search.steps < _MOST_STEPS, advance, first).factors


def _expectations(engine: Engine, value_and_grad: ValueAndGrad, factors: Factors) -> _Expectations:
    xp = engine.xp
    size = factors.loc.shape[-1]
    axes = math.sqrt(size) * engine.identity(factors.loc.reshape(-1, size)[0])
    values, gradients = value_and_grad(factors.at(factors.for_all(xp.concatenate([axes, -axes]))))
    gradients = (gradients[..., None] * factors.root).sum(-2)
    hessian = xp.moveaxis(gradients[size:] - gradients[:size], 0, -1) / (2 * math.sqrt(size))
    elbo = values.mean(0) + factors.log_volume(engine)
    elbo = xp.where(xp.isfinite(hessian).all((-2, -1)), elbo, math.nan)
    return _Expectations(elbo, gradients.mean(0), (hessian + hessian.mT) / 2)
