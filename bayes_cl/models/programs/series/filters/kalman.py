"""Kalman's filter, for a step that is affine in its state x and in its standard normal noise ε.

With z = (x, ε), the new state and the outcomes' means are jointly Gaussian. Outcomes are then taken
one by one, in Joseph's form, which keeps the covariance positive under a diffuse prior:

    k = C·h / (hᵀC·h + r),    C ← (I − k·hᵀ)·C·(I − k·hᵀ)ᵀ + r·k·kᵀ

The step's own code is applied to the columns of C, so a shift of d seasons costs d², and not d³.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from bayes_cl.models.programs.call import Shape
from bayes_cl.models.programs.run import Site
from bayes_cl.models.programs.series.filters.base import Belief, Filter, growth
from bayes_cl.models.programs.series.steps import Step

_SETTLED = 1e-11  # the share of its variance below which a value is known already


class GaussianSteps(Filter):
    """A point is x, of shape (entries, size of one's state)."""

    def flat(self, arrays: Sequence[Array]) -> Array:
        parts = (one.reshape(self.entries, -1) for one in arrays)
        return jnp.concatenate([jnp.zeros((self.entries, 0)), *parts], 1)

    def carry(self, belief: Belief, point: Array) -> list[Array]:
        shapes = [one.shape for one in self.parted(self.steps.init)[1]]
        return self.joined(belief.known, self._apart(point, shapes))

    @property
    def noises(self) -> int:
        return sum(map(math.prod, self.form.latents.values())) // self.entries

    def step(self, belief: Belief, number: Array, z: Array) -> Step:
        size = z.shape[1] - self.noises
        shapes = self.form.latents
        noise = dict(zip(shapes, self._apart(z[:, size:], [*shapes.values()]), strict=True))

        def choose(name: str, site: Site) -> Array:
            return coloured(site, noise[name]) if site.value is None else site.value

        return self.steps(self.carry(belief, z[:, :size]), number, choose)

    def _apart(self, flat: Array, shapes: Sequence[Shape]) -> list[Array]:
        ends = np.cumsum([0, *(math.prod(shape) // self.entries for shape in shapes)])
        return [flat[:, a:b].reshape(s) for a, b, s in zip(ends, ends[1:], shapes, strict=False)]


class _Outcomes(NamedTuple):
    """Each is (entries, M). Correlated noise is part of the joint Gaussian, and has no variance."""

    values: Array
    variances: Array
    seen: Array


class Kalman(GaussianSteps):
    name = "Kalman's filter"

    def start(self) -> Belief:
        known, random = self.parted(self.steps.init)
        mean = self.flat(random)
        return Belief(known, (mean, jnp.zeros((*mean.shape, mean.shape[1]))))

    def update(self, belief: Belief, number: Array) -> tuple[Belief, Array]:
        size = belief.state[0].shape[1]
        mean, covariance, _, known, outcomes = self._joint(belief, number, with_z=False)
        mean, covariance, term = _conditioned(mean, covariance, outcomes)
        own = covariance[:, :size, :size]
        return Belief(known, (mean[:, :size], (own + own.mT) / 2)), term

    def draw(self, belief: Belief, key: Array) -> Array:
        mean, covariance = belief.state
        sds = jnp.sqrt(jnp.maximum(_diagonal(covariance), 1e-200))
        correlation = covariance / sds[:, None] / sds[..., None]
        root = jnp.linalg.cholesky(
            correlation + 1e-8 * jnp.eye(mean.shape[1])
        )  # it may be singular
        return mean + sds * (root * jax.random.normal(key, mean.shape)[:, None]).sum(2)

    def back(self, belief: Belief, number: Array, after: Array, key: Array) -> tuple[Array, Step]:
        """A joint draw, corrected by the gains as a mean would be, is a conditional draw."""
        keys = jax.random.split(key, 3)
        mean, covariance, linear, _, outcomes = self._joint(belief, number, with_z=True)
        extra = mean.shape[1] - outcomes.values.shape[1] - after.shape[1]  # the size of all of z
        noise = jax.random.normal(keys[0], (self.entries, extra - after.shape[1]))
        gap = jnp.concatenate([self.draw(belief, keys[1]) - belief.state[0], noise], 1)
        errors = jnp.sqrt(outcomes.variances) * jax.random.normal(keys[2], outcomes.values.shape)
        exact = _Outcomes(after, 0 * after, jnp.ones(after.shape, bool))
        noisy = outcomes._replace(values=outcomes.values + errors)
        both = _Outcomes(*(jnp.concatenate(pair, 1) for pair in zip(exact, noisy, strict=True)))
        z = _conditioned(mean + linear(gap), covariance, both)[0][:, : after.shape[1] + self.noises]
        return z[:, : after.shape[1]], self.step(belief, number, z)

    def moved(self, belief: Belief, change: Belief) -> Belief:
        """The sds change, and the correlations stay."""
        known, (mean, _) = super().moved(belief, change)
        covariance = belief.state[1]
        factors = growth(_diagonal(covariance), _diagonal(change.state[1]) / 2)
        return Belief(known, (mean, covariance * factors[:, None] * factors[..., None]))

    def _joint(self, belief: Belief, number: Array, with_z: bool) -> Any:
        """The Gaussian over (z,) the new state and the outcomes' means, and its map from z."""
        mean, covariance = belief.state
        size, own = mean.shape[1], mean.shape[1] + self.noises
        observed = self.form.observed
        correlated = [name for name in observed if observed[name].is_correlated]
        shapes = [observed[name].shape for name in correlated]
        noises = self.noises + sum(map(math.prod, shapes)) // self.entries

        def results(z: Array) -> tuple[Array, Any]:
            step = self.step(belief, number, z[:, :own])
            errors = dict(zip(correlated, self._apart(z[:, own:], shapes), strict=True))
            known, random = self.parted(step.carry)
            parts = [_outcomes(site, errors.get(name)) for name, site in step.observed.items()]
            means, values, variances, seen = map(self.flat, zip(*parts, strict=True))
            joint = jnp.concatenate([*[z] * with_z, self.flat(random), means], 1)
            return joint, (known, _Outcomes(values, variances, seen > 0))

        at = jnp.pad(mean, ((0, 0), (0, noises)))
        joint, linear, (known, outcomes) = jax.linearize(results, at, has_aux=True)
        prior = jnp.pad(covariance, ((0, 0), (0, noises), (0, noises)))
        prior += jnp.diag(jnp.arange(size + noises) >= size)
        half = jax.vmap(linear, 2, 2)(prior)
        return joint, jax.vmap(linear, 1, 1)(half), linear, known, outcomes


def coloured(site: Site, noise: Array) -> Array:
    """The value of a normal site, from standard normal noise."""
    if isinstance(site.fn, dist.Normal):
        return site.fn.loc + site.fn.scale * noise
    return site.fn.loc + (site.fn.scale_tril * noise[..., None, :]).sum(-1)


def _outcomes(site: Site, noise: Array | None) -> list[Array]:
    seen = jnp.asarray(True if site.mask is None else site.mask)
    if noise is None:
        parts = site.fn.loc, site.value, site.fn.scale**2, seen
    else:
        parts = coloured(site, noise), site.value, 0.0, seen[..., None]
    return [jnp.broadcast_to(part, site.value_shape) for part in parts]


def _conditioned(mean: Array, covariance: Array, outcomes: _Outcomes) -> tuple[Array, Array, Array]:
    """Given outcomes at the last places, with their log density."""
    count = outcomes.values.shape[1]
    floors = _SETTLED * _diagonal(covariance)

    def take(index: Any, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        mean, covariance, total = carry
        place = mean.shape[1] - count + index
        value, noise, seen = (part[:, index] for part in outcomes)
        row = covariance[:, place]
        variance = row[:, place] + noise
        seen &= ~((noise == 0) & (variance <= floors[:, place]))
        variance = jnp.where(seen, variance, 1)
        error = jnp.where(seen, value - mean[:, place], 0)
        gain = jnp.where(seen[:, None], row / variance[:, None], 0)
        once = covariance - gain[..., None] * row[:, None]
        again = noise[:, None] * gain - (covariance[..., place] - gain * row[:, place, None])
        terms = jnp.where(seen, error**2 / variance + jnp.log(2 * math.pi * variance), 0)
        twice = once + again[..., None] * gain[:, None]
        return mean + gain * error[:, None], twice, total - terms.sum() / 2

    carry = mean, covariance, jnp.zeros(())
    return take(0, carry) if count == 1 else jax.lax.fori_loop(0, count, take, carry)


def _diagonal(matrices: Array) -> Array:
    return (matrices * jnp.eye(matrices.shape[-1])).sum(-1)
