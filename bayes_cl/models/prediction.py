"""Posterior predictions, computed a chunk of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bayes_cl.errors import InputError
from bayes_cl.models.base import Model, Moments, count_draws, one_draw
from bayes_cl.models.networks.curvature import linearise, rows_at_once
from bayes_cl.models.networks.likelihoods import shaped_like
from bayes_cl.posteriors import Gaussian, Particles, Posterior, Sites
from bayes_cl.task import Task, as_task


@dataclass(frozen=True, eq=False)
class Prediction:
    """The predictive distribution of each row.

    Attributes:
        mean: (N, …), shaped like y. For a categorical likelihood, the class probabilities.
        model_variance: the part of the variance that comes from not knowing the parameters.
        noise_variance: the part that would remain if they were known.
        probs: (N, classes) for classifiers, else None.
        method: "sampled", "linearised" or "mean".
    """

    mean: Tensor
    model_variance: Tensor
    noise_variance: Tensor
    probs: Tensor | None
    method: str
    _log_prob: Callable[[Any], Tensor] = field(repr=False)

    @property
    def std(self) -> Tensor:
        """The sd of a new observation: model and noise together."""
        return (self.model_variance + self.noise_variance).sqrt()

    def log_prob(self, y: Any) -> Tensor:
        """(N,): the log predictive density of these targets."""
        return self._log_prob(y)


class _Sampled:
    """A mixture over draws of the sites. The particles themselves are the draws."""

    def __init__(
        self, model: Model, posterior: Posterior, task: Task, method: str, draws: int
    ) -> None:
        self.model = model
        if method == "mean":
            self.theta = one_draw(posterior.mean)
        elif isinstance(posterior, Gaussian):
            posterior = posterior.split(model.layout([task]))[0]
            half = posterior.sample(math.ceil(draws / 2))  # mirrored, so that their mean is exact
            self.theta = {
                name: torch.cat([value, 2 * posterior.loc[name] - value])
                for name, value in half.items()
            }
        else:
            if posterior.fixed and model.network:  # the fixed layers then run once, not S times
                self.model = model.network.restricted(
                    lambda name: name in posterior.values, posterior.fixed
                )
            self.theta = posterior.take(torch.arange(len(posterior))) | posterior.values
        log_weights = torch.zeros(count_draws(self.theta))
        if isinstance(posterior, Particles) and method != "mean":
            log_weights = posterior.log_weights
        self.log_weights = log_weights.double().log_softmax(0)
        self.rows = self.model.chunk_size(len(self.log_weights))

    def moments(self, batch: Task) -> Moments:
        return self.model.moments(self.theta, batch)

    def log_likelihood(self, batch: Task) -> Tensor:
        return self.model.log_likelihood(self.theta, batch)


class _Linearised:
    """Outputs are N(f(μ), JΣJᵀ). Under Gaussian noise they are integrated out, and else drawn."""

    def __init__(
        self, model: Model, posterior: Posterior, task: Task, method: str, draws: int
    ) -> None:
        if model.network is None or not isinstance(posterior, Gaussian):
            raise InputError(
                'linearised predictions need a module and a Gaussian posterior; use "sampled"'
            )
        self.model = network = model.network
        self.posterior = posterior
        self.likelihood = network.likelihood
        self.noise = self.likelihood.gaussian_noise
        count = 1 if self.noise and not self.likelihood.sites else 2 * math.ceil(draws / 2)
        quantiles = torch.special.ndtri((torch.arange(count) + 0.5) / count)
        self.theta: Sites = {}
        for name in self.likelihood.sites:  # a Latin hypercube over their marginals
            loc = posterior.loc[name]
            normals = quantiles[torch.randperm(count)] if self.theta else quantiles
            self.theta[name] = loc + posterior.variance[name].sqrt() * normals.to(loc)
        outputs = network.forward(posterior.loc, task.template().x, task.head)
        half = torch.randn(count // 2, outputs.shape[1]).to(outputs)
        self.normals = torch.cat([half, -half])  # shared by all rows, so chunking changes nothing
        self.log_weights = torch.zeros(count, dtype=torch.float64).log_softmax(0)
        self.rows = min(rows_at_once(network, task, posterior.structure), max(16, 2**18 // count))

    def moments(self, batch: Task) -> Moments:
        mean, covariance = linearise(self.model, self.posterior, batch)
        if self.noise is None:
            return self.likelihood.moments(self._draw(mean, covariance), self.theta, batch.y)
        spread = shaped_like(covariance.diagonal(dim1=-2, dim2=-1), batch.y)
        return self.likelihood.moments(mean[None], self.theta, batch.y)._replace(spread=spread)

    def log_likelihood(self, batch: Task) -> Tensor:
        mean, covariance = linearise(self.model, self.posterior, batch)
        if self.noise is None:
            return self.likelihood.log_prob(self._draw(mean, covariance), self.theta, batch.y)
        values, vectors = torch.linalg.eigh(covariance)
        residuals = torch.einsum("nk,nkj->nj", self.likelihood.observed(batch.y) - mean, vectors)
        variance = values.clamp_min(0)[None] + self.noise.sd(mean, self.theta).square()
        return -(residuals.square() / variance + (2 * math.pi * variance).log()).sum(-1) / 2

    def _draw(self, mean: Tensor, covariance: Tensor) -> Tensor:
        trace = covariance.diagonal(dim1=-2, dim2=-1).sum(-1).double()[:, None, None]
        root = torch.linalg.cholesky(
            covariance + (1e-6 * trace + 1e-30) * torch.eye(mean.shape[1]).to(trace)
        )
        return mean + torch.einsum("nkj,sj->snk", root.to(mean), self.normals)


@torch.no_grad()
def predict(
    model: Model, posterior: Posterior, task: Task, method: str, draws: int | None = None
) -> Prediction:
    """Predict `task.x`, drawing from torch's global generator. `task.y` gives only the shape."""
    if draws is None:
        draws = _quick_draws(model.layout([task]).size, method)
    kind = _Linearised if method == "linearised" else _Sampled
    mixture = kind(model, posterior, task, method, draws)
    chunks = [
        _mix(mixture.moments(batch), mixture.log_weights.exp())
        for batch in task.batches(mixture.rows)
    ]
    mean, model_variance, noise, *probs = (torch.cat(parts) for parts in zip(*chunks, strict=True))

    @torch.no_grad()
    def log_prob(y: Any) -> Tensor:
        labelled = as_task(task.x, y, task.head)
        labelled = model.prepare(Task(task.x, labelled.y.to(task.y.device), task.head))
        if probs and probs[0].dim() == 2:  # no second pass, unless a probability has underflowed
            chosen = probs[0].gather(1, labelled.y.long().reshape(-1, 1))[:, 0]
            if chosen.min() > 1e-30:
                return chosen.log()
        terms = (mixture.log_likelihood(batch) for batch in labelled.batches(mixture.rows))
        return torch.cat(
            [(term + mixture.log_weights.to(term)[:, None]).logsumexp(0) for term in terms]
        )

    return Prediction(mean, model_variance, noise, probs[0] if probs else None, method, log_prob)


def _quick_draws(size: int, method: str) -> int:
    """As many draws as stay quick for a model of this size."""
    if size <= 1000:
        return 1000
    return 200 if size <= 20_000 or method == "linearised" else 40


def _mix(moments: Moments, weights: Tensor) -> list[Tensor]:
    """Mean, model variance, noise variance and any probabilities: the law of total variance."""

    def average(values: Tensor) -> Tensor:
        return torch.tensordot(weights.to(values), values, 1)

    mean = average(moments.mean)
    parts = [mean, average((moments.mean - mean).square()) + moments.spread, average(moments.noise)]
    return parts if moments.probs is None else [*parts, average(moments.probs)]
