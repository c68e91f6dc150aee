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
from bayes_cl.models.networks import likelihoods
from bayes_cl.models.networks.curvature import linearise, rows_at_once
from bayes_cl.models.networks.module import ModuleModel
from bayes_cl.posteriors import Gaussian, Particles, Posterior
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
            half = posterior.sample(
                math.ceil(draws / 2)
            )  # mirrored, so that the draws' mean is exact
            self.theta = {
                name: torch.cat([value, 2 * posterior.loc[name] - value])
                for name, value in half.items()
            }
        else:
            if posterior.fixed and isinstance(
                model, ModuleModel
            ):  # the fixed layers then run once, not S times
                self.model = model.restricted(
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
    """Outputs are N(f(μ), JΣJᵀ). A Gaussian likelihood integrates them exactly; the others draw them."""

    def __init__(
        self, model: Model, posterior: Posterior, task: Task, method: str, draws: int
    ) -> None:
        if not isinstance(model, ModuleModel) or not isinstance(posterior, Gaussian):
            raise InputError(
                'linearised predictions need a module and a Gaussian posterior; use "sampled"'
            )
        self.model, self.posterior = model, posterior
        self.exact = isinstance(model.likelihood, likelihoods.Gaussian)
        count = 1 if self.exact and not model.infers_noise else 2 * math.ceil(draws / 2)
        self.theta = {}
        if model.infers_noise:
            loc, variance = posterior.loc[likelihoods.NOISE], posterior.variance[likelihoods.NOISE]
            quantiles = torch.special.ndtri((torch.arange(count) + 0.5) / count).to(loc)
            self.theta = {likelihoods.NOISE: loc + variance.sqrt() * quantiles}
        outputs = model.forward(posterior.loc, task.template().x, task.head)
        half = torch.randn(count // 2, outputs.shape[1]).to(outputs)
        self.noise = torch.cat([half, -half])  # shared by all rows, so chunking changes nothing
        self.log_weights = torch.zeros(count, dtype=torch.float64).log_softmax(0)
        self.rows = min(rows_at_once(model, task, posterior.structure), max(16, 2**18 // count))

    def moments(self, batch: Task) -> Moments:
        mean, covariance = linearise(self.model, self.posterior, batch)
        if not self.exact:
            return self.model.likelihood.moments(self._draw(mean, covariance), self.theta, batch.y)
        spread = likelihoods.shaped_like(covariance.diagonal(dim1=-2, dim2=-1), batch.y)
        return self.model.likelihood.moments(mean[None], self.theta, batch.y)._replace(
            spread=spread
        )

    def log_likelihood(self, batch: Task) -> Tensor:
        likelihood = self.model.likelihood
        mean, covariance = linearise(self.model, self.posterior, batch)
        if not isinstance(likelihood, likelihoods.Gaussian):
            return likelihood.log_prob(self._draw(mean, covariance), self.theta, batch.y)
        values, vectors = torch.linalg.eigh(covariance)
        residuals = torch.einsum("nk,nkj->nj", likelihood.observed(batch.y) - mean, vectors)
        variance = values.clamp_min(0)[None] + likelihood.noise(mean, self.theta).square()
        return -(residuals.square() / variance + (2 * math.pi * variance).log()).sum(-1) / 2

    def _draw(self, mean: Tensor, covariance: Tensor) -> Tensor:
        trace = covariance.diagonal(dim1=-2, dim2=-1).sum(-1).double()[:, None, None]
        root = torch.linalg.cholesky(
            covariance + (1e-6 * trace + 1e-30) * torch.eye(mean.shape[1]).to(trace)
        )
        return mean + torch.einsum("nkj,sj->snk", root.to(mean), self.noise)


@torch.no_grad()
def predict(
    model: Model, posterior: Posterior, task: Task, method: str, draws: int | None = None
) -> Prediction:
    """Predict `task.x`; of `task.y` only the shape is used. Draws come from torch's global generator."""
    if draws is None:  # as many as stay quick
        size = model.layout([task]).size
        draws = 1000 if size <= 1000 else 200 if size <= 20_000 or method == "linearised" else 40
    mixture = (_Linearised if method == "linearised" else _Sampled)(
        model, posterior, task, method, draws
    )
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


def _mix(moments: Moments, weights: Tensor) -> list[Tensor]:
    """Mean, model variance, noise variance and, for classifiers, probabilities: the law of total variance."""

    def average(values: Tensor) -> Tensor:
        return torch.tensordot(weights.to(values), values, 1)

    mean = average(moments.mean)
    parts = [mean, average((moments.mean - mean).square()) + moments.spread, average(moments.noise)]
    return parts if moments.probs is None else [*parts, average(moments.probs)]
