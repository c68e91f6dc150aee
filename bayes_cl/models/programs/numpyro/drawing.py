"""Draws of NumPyro's distributions, where their own samplers do not serve a compiled prediction.

JAX draws gammas and counts by rejection, in loops that take seconds to compile and that run over
every entry until the last is accepted. Compiled code calls NumPy for those instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpy.random import Generator

from bayes_cl.models.programs.call import Shape

_BINOMIALS = (dist.BinomialProbs, dist.BinomialLogits)
_MULTINOMIALS = (dist.MultinomialProbs, dist.MultinomialLogits)
_MOST_COUNTS = 9e18  # NumPy refuses what may not fit in 64 bits


def draw(fn: Any, key: Array, shape: Shape) -> Array:
    """(*shape, *event): independent draws, for totals that are traced or are floats too."""
    if isinstance(fn, dist.IntervalCensoredDistribution):  # its sampler gives no interval
        exact = draw(fn.base_dist, key, shape)
        return jnp.stack([exact, exact], -1)
    if isinstance(fn, dist.ZeroInflatedProbs):
        first, second = jax.random.split(key)
        zero = jax.random.bernoulli(first, fn.gate, shape)
        return jnp.where(zero, 0, draw(fn.base_dist, second, shape))

    def by(sampler: Callable[..., np.ndarray], kind: type, *parameters: Any) -> Array:
        return _by_numpy(sampler, key, (*shape, *fn.event_shape), kind, parameters)

    sampler = type(fn).sample  # a subclass may have its own
    limits = jnp.finfo(jnp.result_type(float))
    tiny, eps = limits.tiny, limits.eps
    if sampler is dist.Poisson.sample:
        return by(_poisson, int, fn.rate)
    if sampler is dist.GammaPoisson.sample:
        return by(_gamma_poisson, int, fn.concentration, fn.rate)
    if sampler is dist.Gamma.sample:
        return jnp.maximum(by(_gamma, float, fn.concentration, fn.rate), tiny)
    if sampler is dist.StudentT.sample:
        return fn.loc + fn.scale * by(_student_t, float, fn.df)
    if sampler is dist.Beta.sample:
        return jnp.clip(by(_beta, float, fn.concentration1, fn.concentration0), tiny, 1 - eps)
    if sampler is dist.Dirichlet.sample:
        return jnp.clip(by(_dirichlet, float, fn.concentration), tiny, 1 - eps)
    if isinstance(fn, _BINOMIALS):
        return by(_binomial, int, fn.total_count, fn.probs)
    if isinstance(fn, dist.BetaBinomial):
        return by(_beta_binomial, int, fn.total_count, fn.concentration1, fn.concentration0)
    if isinstance(fn, _MULTINOMIALS):
        return by(_multinomial, int, jnp.expand_dims(fn.total_count, -1), fn.probs)
    if isinstance(fn, dist.DirichletMultinomial):
        totals = jnp.expand_dims(fn.total_count, -1)
        return by(_dirichlet_multinomial, int, totals, fn.concentration)
    return fn.expand(shape).sample(key)


def _by_numpy(
    sampler: Callable[..., np.ndarray], key: Array, shape: Shape, kind: type, parameters: tuple
) -> Array:
    """`sampler(generator, *parameters)`, with each parameter broadcast to the draws' `shape`.

    Under `vmap` it is called once, with one generator that all the keys seed. Arrays cross as
    32-bit words, since JAX may call from a thread in which it would round them to that width.
    """
    real, result = jnp.result_type(float), jnp.result_type(kind)

    def on_host(keys: Any, *words: Any) -> np.ndarray:
        generator = np.random.default_rng(np.asarray(keys).ravel())
        arrays = (np.asarray(one).view(real)[..., 0].astype(float, copy=False) for one in words)
        with np.errstate(all="ignore"):
            draws = np.asarray(sampler(generator, *arrays))
            if kind is int:
                draws = draws.clip(max=np.iinfo(result).max)
            return np.ascontiguousarray(draws[..., None], result).view(np.uint32)

    def as_words(parameter: Any) -> Array:
        values = jax.lax.stop_gradient(jnp.broadcast_to(jnp.asarray(parameter, real), shape))
        return values[..., None].view(jnp.uint32)

    words = jax.ShapeDtypeStruct((*shape, result.itemsize // 4), jnp.uint32)
    given = jax.random.key_data(key), *map(as_words, parameters)
    drawn = jax.pure_callback(on_host, words, *given, vmap_method="broadcast_all")
    return drawn.view(result)[..., 0]


# NumPy raises for a parameter outside its range. These give NaN there, or a count of −1.


def _positive(values: np.ndarray) -> np.ndarray:
    return np.where(values >= 0, np.maximum(values, np.finfo(float).tiny), np.nan)


def _gamma(generator: Generator, concentration: np.ndarray, rate: np.ndarray) -> np.ndarray:
    return generator.standard_gamma(_positive(concentration)) / rate


def _student_t(generator: Generator, df: np.ndarray) -> np.ndarray:
    return generator.standard_t(_positive(df).clip(max=1e300))  # ∞ stands for a normal


def _beta(generator: Generator, one: np.ndarray, zero: np.ndarray) -> np.ndarray:
    return generator.beta(_positive(one), _positive(zero))


def _dirichlet(generator: Generator, concentration: np.ndarray) -> np.ndarray:
    """Gamma(α) is Gamma(α + 1) · Uniform^(1/α), whose logarithm does not underflow at small α."""
    alpha = _positive(concentration)
    logs = np.log(generator.standard_gamma(alpha + 1))
    logs -= generator.standard_exponential(alpha.shape) / alpha
    gammas = np.exp(logs - logs.max(-1, keepdims=True))
    return gammas / gammas.sum(-1, keepdims=True)


def _poisson(generator: Generator, rate: np.ndarray) -> np.ndarray:
    valid = rate >= 0
    return np.where(valid, generator.poisson(np.where(valid, rate, 0).clip(max=_MOST_COUNTS)), -1)


def _gamma_poisson(generator: Generator, concentration: np.ndarray, rate: np.ndarray) -> np.ndarray:
    return _poisson(generator, _gamma(generator, concentration, rate))


def _binomial(generator: Generator, total: np.ndarray, probs: np.ndarray) -> np.ndarray:
    valid = (total >= 0) & (probs >= 0) & (probs <= 1)
    trials = np.where(valid, total, 0).clip(max=_MOST_COUNTS).astype(np.int64)
    return np.where(valid, generator.binomial(trials, np.where(valid, probs, 0)), -1)


def _beta_binomial(generator: Generator, total: np.ndarray, *shapes: np.ndarray) -> np.ndarray:
    return _binomial(generator, total, _beta(generator, *shapes))


def _multinomial(generator: Generator, total: np.ndarray, probs: np.ndarray) -> np.ndarray:
    probs = probs / probs.sum(-1, keepdims=True)  # float32 may have left their sum above one
    valid = ((total >= 0) & (probs >= 0)).all(-1, keepdims=True)
    trials = np.where(valid, total, 0)[..., 0].clip(max=_MOST_COUNTS).astype(np.int64)
    return np.where(valid, generator.multinomial(trials, np.where(valid, probs, 0)), -1)


def _dirichlet_multinomial(
    generator: Generator, total: np.ndarray, concentration: np.ndarray
) -> np.ndarray:
    return _multinomial(generator, total, _dirichlet(generator, concentration))
