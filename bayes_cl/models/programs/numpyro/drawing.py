"""Draws of NumPyro's distributions, where their own samplers do not serve a compiled prediction."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from bayes_cl.models.programs.call import Shape


def draw(fn: Any, key: Array, count: Shape = ()) -> Array:
    """`fn.sample(key, count)`, for totals that are traced or are floats too."""
    shape = (*count, *fn.batch_shape)
    own = fn.base_dist if isinstance(fn, dist.ExpandedDistribution) else fn
    if isinstance(own, dist.IntervalCensoredDistribution):  # its sampler gives no interval
        exact = draw(own.base_dist.expand(shape), key)
        return jnp.stack([exact, exact], -1)
    if isinstance(own, dist.ZeroInflatedProbs | dist.ZeroInflatedLogits):
        first, second = jax.random.split(key)
        zero = jax.random.bernoulli(first, own.gate, shape)
        return jnp.where(zero, 0, draw(own.base_dist.expand(shape), second))
    first, second = jax.random.split(key)
    if isinstance(own, dist.BetaBinomial):
        probs = jax.random.beta(first, own.concentration1, own.concentration0, shape)
    elif isinstance(own, dist.DirichletMultinomial):
        probs = jax.random.dirichlet(first, own.concentration, shape)
    elif isinstance(own, _COUNTS):
        probs = jnp.broadcast_to(own.probs, (*shape, *own.event_shape))
    else:
        return fn.sample(key, count)
    totals = jnp.broadcast_to(own.total_count, shape).astype(probs.dtype)
    sampler = jax.random.multinomial if own.event_shape else jax.random.binomial
    return sampler(second, totals, probs).astype(int)


_COUNTS = (dist.BinomialProbs, dist.BinomialLogits, dist.MultinomialProbs, dist.MultinomialLogits)
