"""Moment matching for ReLU networks, by probabilistic backpropagation (Hernández-Lobato and Adams, 2015).

Means and variances are pushed through the layers, taking each pre-activation to be Gaussian. That gives
Z = p(y | x), whose derivatives give each weight's tilted moments:

    m ← m + v · ∂log Z/∂m,    v ← v − v² · ((∂log Z/∂m)² − 2 ∂log Z/∂v)

Rows come strictly one after another, so the loop is compiled with JAX: it is tens of times faster than torch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.scipy.special import logsumexp, ndtr
from jax.scipy.stats import norm

from bayes_cl.models.networks import likelihoods
from bayes_cl.models.networks.curvature import Sensitivity
from bayes_cl.models.networks.layers import join_matrix, split_matrix
from bayes_cl.models.networks.module import ModuleModel
from bayes_cl.posteriors import Gaussian
from bayes_cl.task import Task

_CHUNK = 256  # rows in a call; a fixed size compiles once
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(32)


def relu_moments(mean: Any, variance: Any) -> tuple[Any, Any]:
    """The mean and variance of max(0, a), for a ~ N(mean, variance)."""
    sd = jnp.sqrt(variance)
    ratio = mean / sd
    above, below, density = ndtr(ratio), ndtr(-ratio), norm.pdf(ratio)
    # E a² − (E a)², arranged so that nothing cancels when the unit is surely on.
    spread = above + ratio**2 * above * below + ratio * density * (below - above) - density**2
    return mean * above + sd * density, variance * jnp.maximum(spread, 0)


def _log_mass(
    kind: str, offsets: list[Any], means: list[Any], variances: list[Any], x: Any, y: Any
) -> Any:
    """log Z. `offsets` are frozen biases. The last of `means` and `variances` is the log noise sd, if that matters."""
    mean, variance = means[0] @ x + offsets[0], variances[0] @ x**2 + 1e-20
    for m, v, offset in zip(means[1:-1], variances[1:-1], offsets[1:], strict=True):
        mean, variance = relu_moments(mean, variance)
        if m.shape[1] > len(mean):  # a Bayesian bias
            mean, variance = jnp.append(mean, 1), jnp.append(variance, 0)
        mean, variance = m @ mean + offset, m**2 @ variance + v @ (mean**2 + variance) + 1e-20
    if (
        kind == "Categorical"
    ):  # each class against the true one, by the probit approximation of the sigmoid
        return -logsumexp((mean - mean[y]) / jnp.sqrt(1 + math.pi / 8 * (variance + variance[y])))
    if kind == "Bernoulli":
        return jax.nn.log_sigmoid((2 * y - 1) * mean / jnp.sqrt(1 + math.pi / 8 * variance)).sum()
    log_noise = means[-1] + jnp.sqrt(variances[-1]) * _NODES.astype(x.dtype)
    densities = norm.logpdf(
        y, mean, jnp.sqrt(variance + jnp.exp(2 * jnp.clip(log_noise, -20, 20))[:, None])
    )
    return logsumexp(densities.sum(1) + np.log(_WEIGHTS / _WEIGHTS.sum()).astype(x.dtype))


@partial(jax.jit, static_argnums=0)
def _sweep(kind: str, offsets: Any, means: Any, variances: Any, x: Any, y: Any, rows: Any) -> Any:
    def step(row: Any, state: Any) -> Any:
        means, variances, log_masses, guarded = state
        log_mass, (by_mean, by_variance) = jax.value_and_grad(
            partial(_log_mass, kind, offsets), (0, 1)
        )(means, variances, x[row], y[row])
        new_means, new_variances = [], []
        for m, v, dm, dv in zip(means, variances, by_mean, by_variance, strict=True):
            matched = v - v**2 * (dm**2 - 2 * dv)
            valid = (matched > 0) & (matched < jnp.inf)  # else this weight skips this row
            new_means.append(jnp.where(valid, m + v * dm, m))
            new_variances.append(jnp.where(valid, matched, v))
            guarded += (~valid).sum(dtype=guarded.dtype)
        return new_means, new_variances, log_masses.at[row].set(log_mass), guarded

    return jax.lax.fori_loop(
        0, rows, step, (means, variances, jnp.zeros(_CHUNK, x.dtype), jnp.zeros((), jnp.int32))
    )


class NetworkFilter:
    """A diagonal Gaussian over a chain of dense layers with ReLUs between them."""

    def __init__(self, model: ModuleModel, prior: Gaussian) -> None:
        self.model, self.loc, self.variance = model, dict(prior.loc), prior.variance
        self.guarded = (
            0  # updates of single weights that were skipped, for a variance that was not positive
        )

    def absorb(self, task: Task) -> Iterator[float | None]:
        model, layers = self.model, self.model.layers([task])
        like = self.loc[layers[0].weight]
        fixed = math.log(getattr(model.likelihood, "scale", None) or 1.0)
        means, variances = (
            [join_matrix(layer, sites) for layer in layers]
            + [sites.get(likelihoods.NOISE, like.new_tensor(otherwise))]
            for sites, otherwise in ((self.loc, fixed), (self.variance, 1e-20))
        )
        state = [[part.cpu().numpy() for part in parts] for parts in (means, variances)]
        kind = next(
            name
            for name in likelihoods.__all__
            if isinstance(model.likelihood, getattr(likelihoods, name))
        )
        at_zero = Sensitivity(
            model, {name: 0 * value for name, value in self.loc.items()}, task.peek(1)
        )
        offsets = [
            at_zero.layer_outputs[layer].detach().flatten().cpu().numpy() for layer in layers
        ]
        for batch in task.batches(8 * _CHUNK):
            inputs = Sensitivity(model, self.loc, batch).inputs[layers[0]][:, 0]
            for x, y in zip(
                inputs.split(_CHUNK), model.likelihood.observed(batch.y).split(_CHUNK), strict=True
            ):
                padded = [
                    np.resize(part.cpu().numpy(), (_CHUNK, *part.shape[1:])) for part in (x, y)
                ]
                with jax.enable_x64(like.dtype == torch.float64):
                    *state, log_masses, guarded = _sweep(kind, offsets, *state, *padded, len(x))
                self.guarded += int(guarded)
                yield from (
                    value if math.isfinite(value) else None
                    for value in np.asarray(log_masses)[: len(x)].tolist()
                )
        for sites, parts in zip((self.loc, self.variance), state, strict=True):
            *matrices, noise = (torch.from_numpy(np.array(part)).to(like) for part in parts)
            for layer, matrix in zip(layers, matrices, strict=True):
                sites |= {
                    name: value.contiguous()
                    for name, value in split_matrix(layer, matrix, sites).items()
                }
            if model.infers_noise:
                sites[likelihoods.NOISE] = noise

    def details(self) -> dict[str, int]:
        return {"skipped_weights": self.guarded}

    def posterior(self) -> Gaussian:
        return Gaussian.from_diagonal(
            self.loc, {name: 1 / value for name, value in self.variance.items()}
        )
