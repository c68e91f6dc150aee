"""Draws of NumPyro's distributions, where their own samplers do not serve a compiled prediction."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from bayes_cl.models.programs.call import Shape


def draw(fn: Any, key: Array, shape: Shape) -> Array:
    """(*shape, *event): independent draws, for totals that are traced or are floats too."""
    if isinstance(fn, dist.IntervalCensoredDistribution):  # its sampler gives no interval
        exact = draw(fn.base_dist, key, shape)
        return jnp.stack([exact, exact], -1)
    first, second = jax.random.split(key)
    if isinstance(fn, dist.ZeroInflatedProbs):
        zero = jax.random.bernoulli(first, fn.gate, shape)
        return jnp.where(zero, 0, draw(fn.base_dist, second, shape))
    sampler = type(fn).sample  # a subclass may have its own
    if sampler is dist.GammaPoisson.sample:
        rates = jnp.exp(_log_gamma(first, fn.concentration, shape)) / fn.rate
        return jax.random.poisson(second, rates)
    if sampler is dist.Gamma.sample:
        values = jnp.exp(_log_gamma(first, fn.concentration, shape)) / fn.rate
        return jnp.maximum(values, jnp.finfo(values.dtype).tiny)
    if sampler is dist.StudentT.sample:
        spread = jnp.sqrt(fn.df / 2) * jnp.exp(-_log_gamma(first, fn.df / 2, shape) / 2)
        return fn.loc + fn.scale * spread * jax.random.normal(second, shape)
    if sampler is dist.Beta.sample:
        values = _beta(first, fn, shape)
        limits = jnp.finfo(values.dtype)
        return jnp.clip(values, limits.tiny, 1 - limits.eps)
    if isinstance(fn, dist.BetaBinomial):
        probs = _beta(first, fn, shape)
    elif isinstance(fn, dist.DirichletMultinomial):
        probs = jax.random.dirichlet(first, fn.concentration, shape)
    elif isinstance(fn, _COUNTS):
        probs = jnp.broadcast_to(fn.probs, (*shape, *fn.event_shape))
    else:
        return fn.expand(shape).sample(key)
    totals = jnp.broadcast_to(fn.total_count, shape).astype(probs.dtype)
    count = jax.random.multinomial if fn.event_shape else jax.random.binomial
    return count(second, totals, probs).astype(int)


def _log_gamma(key: Array, concentration: Any, shape: Shape) -> Array:
    """The logarithms of Gamma(concentration, 1) draws, by Marsaglia and Tsang's rejection method.

    Each round proposes for all the entries at once. JAX's own sampler takes them one by one.
    """
    alpha = jax.lax.stop_gradient(jnp.broadcast_to(jnp.asarray(concentration, float), shape))
    d = jnp.where(alpha < 1, alpha + 1, alpha) - 1 / 3
    usable = (alpha > 0) & jnp.isfinite(alpha)

    def propose(state: tuple[Array, Array]) -> tuple[Array, Array]:
        key, found = state
        key, first, second = jax.random.split(key, 3)
        x = jax.random.normal(first, shape)
        log_v = 3 * jnp.log1p(x / jnp.sqrt(9 * d))  # NaN, and so rejected, if v is negative
        bound = x**2 / 2 + d * (log_v - jnp.expm1(log_v))
        accepted = -jax.random.exponential(second, shape) < bound
        return key, jnp.where(jnp.isnan(found) & accepted, log_v, found)

    key, last = jax.random.split(key)
    start = jnp.where(usable, jnp.nan, jnp.zeros(shape))
    log_v = jax.lax.while_loop(lambda state: jnp.isnan(state[1]).any(), propose, (key, start))[1]
    # Below 1, Gamma(α) is Gamma(α + 1) · Uniform^(1/α).
    shrinkage = jnp.where(alpha < 1, jax.random.exponential(last, shape) / alpha, 0)
    return jnp.where(alpha < 0, jnp.nan, jnp.log(d) + log_v - shrinkage)


def _beta(key: Array, fn: Any, shape: Shape) -> Array:
    both = [jnp.broadcast_to(one, shape) for one in (fn.concentration1, fn.concentration0)]
    one, other = _log_gamma(key, jnp.stack(both), (2, *shape))
    return jax.nn.sigmoid(one - other)


_COUNTS = (dist.BinomialProbs, dist.BinomialLogits, dist.MultinomialProbs, dist.MultinomialLogits)
