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
    if isinstance(fn, dist.BetaBinomial):
        probs = jax.random.beta(first, fn.concentration1, fn.concentration0, shape)
    elif isinstance(fn, dist.DirichletMultinomial):
        probs = jax.random.dirichlet(first, fn.concentration, shape)
    elif isinstance(fn, _COUNTS):
        probs = jnp.broadcast_to(fn.probs, (*shape, *fn.event_shape))
    else:
        return fn.expand(shape).sample(key)
    totals = jnp.broadcast_to(fn.total_count, shape).astype(probs.dtype)
    sampler = jax.random.multinomial if fn.event_shape else jax.random.binomial
    return sampler(second, totals, probs).astype(int)


_COUNTS = (dist.BinomialProbs, dist.BinomialLogits, dist.MultinomialProbs, dist.MultinomialLogits)
