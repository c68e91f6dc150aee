"""Quadrature on a moving grid, for a state of one number with Gaussian steps and any outcome.

The belief is Σᵢ wᵢ N(centre + i·spacing, variance). An affine step keeps that form. An outcome
multiplies it by the likelihood, at the nodes of a new grid that lies where the product does.

If a step's noise is too narrow to smooth the grid, it is widened, and the nodes are drawn together
so that the mean and the variance stay. With few nodes this is assumed density filtering, and with
many it is exact. The Gaussian alone misses a volatility's parameters by up to 2 sd.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayes_cl.models.programs.series.filters.base import Belief, growth
from bayes_cl.models.programs.series.filters.kalman import GaussianSteps
from bayes_cl.models.programs.series.steps import Step

_REACH = 1.25  # N nodes span ±1.25·√N sds, so more of them are both finer and wider
_SMOOTH = 0.6  # a variance of this many squared spacings leaves a ripple of 1e-5
_MOST_ZOOMS = 30
_SCOUTS = 1.3 * np.arange(-3.5, 4)  # the few nodes that find where the grid should lie
_BLOCK = 20  # nodes come in these; a longer polynomial would overflow


class _Mixture(NamedTuple):
    """Each is (entries, 1), but the weights are (entries, nodes)."""

    centre: Array
    spacing: Array
    variance: Array
    weights: Array

    @property
    def places(self) -> Any:
        count = self.weights.shape[1]
        return np.arange(count) - (count - 1) / 2

    def moments(self) -> tuple[Array, Array]:
        """The mean, and a variance that is never zero."""
        middle, spread = _moments(self.weights, self.places)
        mean = self.centre + self.spacing * middle
        return mean, self.spacing**2 * spread + self.variance + 1e-60

    def stepped(self, level: Array, slope: Array, noise: Array) -> _Mixture:
        variance = slope**2 * self.variance + noise
        return _Mixture(level + slope * self.centre, slope * self.spacing, variance, self.weights)

    def smoothed(self) -> tuple[Array, Array]:
        """In sds from the mean: the components' centres, and a variance that is wide enough."""
        middle, spread = _moments(self.weights, self.places)
        spacing = self.spacing * jax.lax.rsqrt(self.moments()[1])
        spacing *= jax.lax.rsqrt(jnp.maximum(1, spacing**2 * (spread + _SMOOTH)))
        return spacing * (self.places - middle), 1 - spacing**2 * spread

    def density(self, at: Array) -> tuple[Array, Array]:
        """Σ factor·exp(exponent) over axis 1, over √(2π), at (entries, nodes) sds from the mean.

        With dᵢ = d − i·δ, exp(−dᵢ²/2) = exp(−d²/2 − i²δ²/2) · exp(d·δ)ⁱ. So the sum over a block of
        components is a polynomial, and costs no exponential for each pair.
        """
        centres, variance = self.smoothed()
        scale = jax.lax.rsqrt(variance[..., None])
        blocks = centres.reshape(len(at), -1, _BLOCK)
        delta = (blocks[..., 1:2] - blocks[..., :1]) * scale
        gaps = (at[:, None] - (blocks[..., :1] + blocks[..., -1:]) / 2) * scale
        half = (_BLOCK - 1) / 2
        bends = jnp.exp(-((delta * (np.arange(_BLOCK) - half)) ** 2) / 2)
        coefficients = self.weights.reshape(blocks.shape) * bends
        tilt = jnp.clip(gaps * delta, -30, 30)
        sums = jnp.zeros_like(tilt)
        for place in reversed(range(_BLOCK)):
            sums = sums * jnp.exp(tilt) + coefficients[..., place, None]
        # Where the state would have come from beyond the grid, an outlier meets a Gaussian tail.
        origin = (1 - variance) * at
        beyond = ((origin - centres[:, :1]) * (origin - centres[:, -1:]) > 0)[:, None]
        factors = jnp.where(beyond, 1 / blocks.shape[1], sums * scale)
        return factors, jnp.where(beyond, -(at[:, None] ** 2) / 2, -half * tilt - gaps**2 / 2)


class Grid(GaussianSteps):
    name = "quadrature"

    def start(self) -> Belief:
        known, random = self.parted(self.steps.init)
        centre = self.flat(random)
        weights = jnp.full((self.entries, self.nodes), 1 / self.nodes)
        return Belief(known, _Mixture(centre, 0 * centre, 0 * centre, weights))

    def update(self, belief: Belief, number: Array) -> tuple[Belief, Array]:
        known, level, slope, loadings = self.linear(belief, number)
        noise = (loadings**2).sum(1, keepdims=True)
        if self.form.observes_first:
            mixture, term = self._observed_before(belief, number)
            return Belief(known, mixture.stepped(level, slope, noise)), term
        mean, variance = belief.state.moments()
        # The outcome reads only the new state, so any way of reaching that will do.
        way = jnp.concatenate([slope * variance, loadings], 1) / jnp.sqrt(
            slope**2 * variance + noise
        )
        ahead = belief.state.stepped(level, slope, noise)
        mixture, term = _observed(ahead, self._likelihood(belief, number, mean, way))
        return Belief(known, mixture), term

    def linear(self, belief: Belief, number: Array) -> tuple[list[Array], Array, Array, Array]:
        """The known leaves afterwards, and the new state as level + slope·x + loadings·ε."""

        def results(z: Array) -> tuple[Array, list[Array]]:
            known, random = self.parted(self.step(belief, number, z).carry)
            return self.flat(random), known

        zeros = jnp.zeros((self.entries, 1 + self.noises))
        level, linear, known = jax.linearize(results, zeros, has_aux=True)
        slopes = jnp.concatenate([linear(zeros + unit) for unit in np.eye(1 + self.noises)], 1)
        return known, level, slopes[:, :1], slopes[:, 1:]

    def draw(self, belief: Belief, key: Array) -> Array:
        return _given(belief.state, 0.0, 0.0, 1.0, key)

    def back(self, belief: Belief, number: Array, after: Array, key: Array) -> tuple[Array, Step]:
        keys = jax.random.split(key)
        _, level, slope, loadings = self.linear(belief, number)
        noise = (loadings**2).sum(1, keepdims=True) + 1e-60
        first = self.form.observes_first
        mixture = self._observed_before(belief, number)[0] if first else belief.state
        before = _given(mixture, after - level, slope, noise, keys[0])
        free = jax.random.normal(keys[1], loadings.shape)
        missed = after - level - slope * before - (loadings * free).sum(1, keepdims=True)
        z = jnp.concatenate([before, free + loadings * missed / noise], 1)
        return before, self.step(belief, number, z)

    def moved(self, belief: Belief, change: Belief) -> Belief:
        known, own = super().moved(belief, change)
        old, new = belief.state, change.state
        weights = old.weights * growth(old.weights, new.weights)
        spacing = old.spacing * growth(old.spacing**2, old.spacing * new.spacing)
        variance = old.variance * growth(old.variance, new.variance)
        return Belief(known, _Mixture(own.centre, spacing, variance, weights / _sum(weights)))

    def _observed_before(self, belief: Belief, number: Array) -> tuple[_Mixture, Array]:
        mean, variance = belief.state.moments()
        way = jnp.pad(jnp.sqrt(variance), ((0, 0), (0, self.noises)))
        return _observed(belief.state, self._likelihood(belief, number, mean, way))

    def _likelihood(
        self, belief: Belief, number: Array, mean: Array, way: Array
    ) -> Callable[[Array], Array]:
        """At (entries, nodes) sds from the mean, where one sd moves z by `way`."""
        origin = jnp.pad(mean, ((0, 0), (0, self.noises)))

        def at(sds: Array) -> Array:
            step = self.step(belief, number, origin + sds[:, None] * way)
            return self.steps.terms(step.observed, self.entries)

        return jax.vmap(at, 1, 1)


def _observed(prior: _Mixture, likelihood: Callable[[Array], Array]) -> tuple[_Mixture, Array]:
    """The posterior and the log evidence. The work is in the prior's sds from its mean."""
    places = prior.places
    unit = _REACH * math.sqrt(len(places)) / places[-1]
    middle, width = jax.lax.stop_gradient(_zoomed(likelihood, _SCOUTS, prior.centre))
    nodes = middle + width * unit * places
    factors, exponents = prior.density(nodes)
    terms = likelihood(nodes)
    level = jax.lax.stop_gradient((terms - nodes**2 / 2).max(1, keepdims=True))
    weights = (factors * jnp.exp(exponents + (terms - level)[:, None])).sum(1)
    total = _sum(weights)
    term = level + jnp.log(total * width * unit / math.sqrt(2 * math.pi))
    mean, spread = prior.moments()
    sd = jnp.sqrt(spread)
    return _Mixture(
        mean + sd * middle, sd * width * unit, 0 * sd, weights * (1 / total)
    ), term.sum()


def _zoomed(likelihood: Callable[[Array], Array], grid: Array, like: Array) -> tuple[Array, Array]:
    """The mean and sd of N(0, 1) × the likelihood, by moving a grid until it resolves them."""

    def zoom(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, middle, width, _ = carry
        nodes = middle + width * grid
        shift, spread = _moments(jax.nn.softmax(likelihood(nodes) - nodes**2 / 2), grid)
        outside = abs(shift) > 0.7 * grid[-1]
        factor = jnp.where(
            outside, 1.5, jnp.sqrt(jnp.maximum(spread, (grid[1] - grid[0]) ** 2 / 4))
        )
        goes_on = (outside | (factor < 0.6) | (factor > 1.7)).any() & (count < _MOST_ZOOMS)
        return count + 1, middle + width * shift, width * factor, goes_on

    first = zoom((0, jnp.zeros_like(like), jnp.ones_like(like), True))
    return jax.lax.while_loop(lambda carry: carry[3], zoom, first)[1:3]


def _given(mixture: _Mixture, seen: Any, slope: Any, noise: Any, key: Array) -> Array:
    """A draw of x, given that slope·x was seen with noise of this variance."""
    keys = jax.random.split(key)
    mean, spread = mixture.moments()
    centres, variance = mixture.smoothed()
    centres, variance = mean + jnp.sqrt(spread) * centres, spread * variance
    total = slope**2 * variance + noise
    logs = jnp.log(mixture.weights) - (seen - slope * centres) ** 2 / total / 2
    centre = jnp.take_along_axis(centres, jax.random.categorical(keys[0], logs)[:, None], 1)
    normal = jax.random.normal(keys[1], mean.shape) * jnp.sqrt(variance * noise / total)
    return centre + slope * variance / total * (seen - slope * centre) + normal


def _moments(weights: Array, values: Any) -> tuple[Array, Array]:
    mean = _sum(weights * values)
    return mean, _sum(weights * (values - mean) ** 2)


def _sum(values: Array) -> Array:
    return values.sum(1, keepdims=True)
