"""Moment matching in ReLU networks: probabilistic backpropagation (Hernández-Lobato, Adams, 2015).

Means and variances are pushed through the layers, taking each pre-activation to be Gaussian. That
gives Z = p(y | x), whose derivatives give each weight's tilted moments:

    m ← m + v · ∂log Z/∂m,    v ← v − v² · ((∂log Z/∂m)² − 2 ∂log Z/∂v)

Rows come strictly one after another, so the loop is compiled with JAX, tens of times faster than
torch. Arguments and results are NumPy or JAX arrays.
"""

from __future__ import annotations

from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp, ndtr
from jax.scipy.stats import norm

from bayes_cl.models.networks.likelihoods import Likelihood

CHUNK = 256  # the most rows in a call; a fixed size compiles once
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(32)


class Values(NamedTuple):
    """A mean, or a variance, for everything that is inferred."""

    layers: list[Any]  # each layer's [W | b]
    sites: dict[str, Any]  # the logarithms of the likelihood's sites


def sweep(
    likelihood: Likelihood, biases: list[Any], means: Values, variances: Values, x: Any, y: Any
) -> tuple[Values, Values, list[float], int]:
    """Absorb up to `CHUNK` rows of the first layer's inputs. `biases` are the frozen ones.

    Returns the new means and variances, each row's log Z, and how many updates of single weights
    were skipped for a variance that was not positive.
    """
    padded = [np.resize(part, (CHUNK, *part.shape[1:])) for part in (x, y)]
    with jax.enable_x64(x.dtype == np.float64):
        means, variances, log_masses, skipped = _sweep(
            likelihood, biases, means, variances, *padded, len(x)
        )
    return means, variances, np.asarray(log_masses)[: len(x)].tolist(), int(skipped)


def relu_moments(mean: Any, variance: Any) -> tuple[Any, Any]:
    """The mean and variance of max(0, a), for a ~ N(mean, variance)."""
    sd = jnp.sqrt(variance)
    ratio = mean / sd
    above, below = ndtr(ratio), ndtr(-ratio)
    density = norm.pdf(ratio)
    # E a² − (E a)², arranged so that nothing cancels when the unit is surely on.
    spread = above + ratio**2 * above * below + ratio * density * (below - above) - density**2
    return mean * above + sd * density, variance * jnp.maximum(spread, 0)


def output_moments(biases: list[Any], means: list[Any], variances: list[Any], x: Any) -> Any:
    """The mean and variance of each output, for one row."""
    mean = means[0] @ x + biases[0]
    variance = variances[0] @ x**2 + 1e-20
    for m, v, bias in zip(means[1:], variances[1:], biases[1:], strict=True):
        mean, variance = relu_moments(mean, variance)
        if m.shape[1] > len(mean):  # a Bayesian bias
            mean, variance = jnp.append(mean, 1), jnp.append(variance, 0)
        mean, variance = m @ mean + bias, m**2 @ variance + v @ (mean**2 + variance) + 1e-20
    return mean, variance


def _log_mass(
    likelihood: Likelihood, biases: list[Any], means: Values, variances: Values, x: Any, y: Any
) -> Any:
    """log Z, with the likelihood's sites integrated out by Gauss–Hermite quadrature."""
    mean, variance = output_moments(biases, means.layers, variances.layers, x)
    if not means.sites:
        return likelihood.log_mass(jnp, mean, variance, {}, y)
    grid = np.array(list(product(range(len(_NODES)), repeat=len(means.sites))))
    theta = {
        name: means.sites[name] + jnp.sqrt(variances.sites[name]) * nodes.astype(x.dtype)
        for name, nodes in zip(means.sites, _NODES[grid].T, strict=True)
    }
    terms = jax.vmap(lambda point: likelihood.log_mass(jnp, mean, variance, point, y))(theta)
    return logsumexp(terms + np.log(_WEIGHTS / _WEIGHTS.sum())[grid].sum(1).astype(x.dtype))


@partial(jax.jit, static_argnums=0)
def _sweep(
    likelihood: Likelihood, biases: Any, means: Values, variances: Values, x: Any, y: Any, rows: Any
) -> Any:
    differentiate = jax.value_and_grad(partial(_log_mass, likelihood, biases), (0, 1))
    tree = jax.tree.structure(means)

    def step(row: Any, state: Any) -> Any:
        means, variances, log_masses, skipped = state
        log_mass, gradients = differentiate(means, variances, x[row], y[row])
        new_means, new_variances = [], []
        for m, v, dm, dv in zip(*map(jax.tree.leaves, (means, variances, *gradients)), strict=True):
            matched = v - v**2 * (dm**2 - 2 * dv)
            valid = (matched > 0) & (matched < jnp.inf)  # else this weight skips this row
            new_means.append(jnp.where(valid, m + v * dm, m))
            new_variances.append(jnp.where(valid, matched, v))
            skipped += (~valid).sum(dtype=skipped.dtype)
        log_masses = log_masses.at[row].set(log_mass)
        return tree.unflatten(new_means), tree.unflatten(new_variances), log_masses, skipped

    start = (means, variances, jnp.zeros(CHUNK, x.dtype), jnp.zeros((), jnp.int32))
    return jax.lax.fori_loop(0, rows, step, start)
