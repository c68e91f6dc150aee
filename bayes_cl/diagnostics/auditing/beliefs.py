"""Any posterior, a reference's too, as equally weighted draws, in which form they are compared."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayes_cl.labels import entry_name
from bayes_cl.models import Model, Moments
from bayes_cl.models.base import one_draw
from bayes_cl.models.prediction import predict
from bayes_cl.posteriors import Full, Gaussian, Particles, Posterior
from bayes_cl.task import Task, groupings_of

DRAWS = 4096
Array = np.ndarray[Any, Any]


class Forecasts(NamedTuple):
    """What each draw says of the probe rows. Every field is (S, ·), and averages over draws."""

    mean: Array
    square: Array  # of the mean
    noise: Array
    # Each row's class probabilities, over the number of rows; no columns unless it classifies.
    probs: Array
    density: Array  # of each row's own target


@dataclass(frozen=True, eq=False)
class Belief:
    """Draws and their forecasts.

    `theta` (S, size) is in unconstrained space, and `values` (S, values) in the model's own.
    """

    theta: Array
    values: Array
    forecasts: Forecasts
    quasi_random: bool  # as a Gaussian's draws are, whose noise is then negligible

    @functools.cached_property
    def summary(self) -> Summary:
        return Summary(
            self.theta, self.values, Forecasts(*(part.mean(0) for part in self.forecasts))
        )

    def resampled(self, picks: Sequence[Array]) -> Iterator[Summary]:
        """A summary of the draws at each array of indices."""
        weights = np.array(
            [np.bincount(own, minlength=len(self.theta)) / len(own) for own in picks]
        )
        for own, *averages in zip(picks, *(weights @ part for part in self.forecasts), strict=True):
            yield Summary(self.theta[own], self.values[own], Forecasts(*averages))


class Summary(NamedTuple):
    theta: Array
    values: Array
    forecast: Forecasts  # averaged


class Evaluator:
    """The sites of the tasks seen so far, and the rows on which predictions are compared."""

    def __init__(self, model: Model, seen: Sequence[Task], probes: Sequence[Task]) -> None:
        self.model = model
        self.seen = seen
        self.probes = probes
        self.layout = model.layout(seen)
        self.like = model.initial(Gaussian(), seen)[next(iter(self.layout))]
        self.shapes = {
            name: value.shape[1:]
            for name, value in self._constrained(self.like.new_zeros(1, self.layout.size)).items()
        }
        groupings = groupings_of(seen)
        self.names = [
            entry_name(groupings, name, index)
            for name, shape in self.shapes.items()
            for index in np.ndindex(shape)
        ]
        self.sampled = np.array(  # the others are deterministic
            [name in self.layout for name, shape in self.shapes.items() for _ in np.ndindex(shape)]
        )

    @torch.no_grad()
    def belief(self, posterior: Posterior, method: str = "sampled") -> Belief:
        """`method` says how the posterior predicts, as in `Learner.predict`."""
        flat = self._draws(posterior)
        theta = self.layout.unflatten(flat.to(self.like))
        values = torch.cat(
            [value.reshape(len(flat), -1) for value in self._constrained(flat).values()], 1
        )
        parts = []
        for probe in self.probes:
            if method in ("sampled", "mean"):
                used = theta if method == "sampled" else one_draw(posterior.mean)
                moments = self.model.moments(used, probe)
                log_density = self.model.log_likelihood(used, probe)
            else:
                one = predict(self.model, posterior, probe, method, DRAWS)
                probs = None if one.probs is None else one.probs[None]
                moments = Moments(
                    one.mean[None], one.noise_variance[None], probs, one.model_variance[None]
                )
                log_density = one.log_prob(probe.y)[None]
            parts.append((moments, log_density))
        forecasts = _forecasts(parts) if parts else Forecasts(*[np.zeros((len(flat), 0))] * 5)
        return Belief(_array(flat), _array(values), forecasts, isinstance(posterior, Gaussian))

    def particles(self, draws: Tensor) -> Particles:
        """Draws (…, size) as a posterior."""
        flat = draws.reshape(-1, self.layout.size)
        return Particles(self.layout.unflatten(flat), flat.new_zeros(len(flat)))

    def _constrained(self, flat: Tensor) -> dict[str, Tensor]:
        return self.model.constrain(self.layout.unflatten(flat.to(self.like)), self.seen)

    def _draws(self, posterior: Posterior) -> Tensor:
        if isinstance(posterior, Gaussian) and posterior.layout == self.layout:
            root = Full(posterior.dense_precision(self.layout)).root
            return (
                self.layout.flatten(posterior.loc)
                + _sobol_normals(self.layout.size).to(root) @ root.T
            )
        if (
            isinstance(posterior, Particles)
            and (posterior.log_weights == posterior.log_weights[0]).all()
        ):
            count = len(posterior)
            theta = posterior.take(torch.arange(len(posterior)))
        else:
            count = DRAWS
            theta = posterior.sample(DRAWS)
        return self.layout.flatten(self.model.sample_prior(theta, self.seen, count))


@functools.lru_cache(maxsize=2)
def _sobol_normals(size: int) -> Tensor:
    """Quasi-random normal draws with exactly zero mean and unit covariance.

    A Gaussian is then judged with next to no noise of its own, and two equal Gaussians give equal
    draws.
    """
    uniform = torch.quasirandom.SobolEngine(size, scramble=True, seed=0).draw(
        DRAWS // 2, dtype=torch.float64
    )
    half = torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9))
    half = half @ Full(half.T @ half / len(half)).root
    return torch.cat([half, -half])


def _array(values: Tensor) -> Array:
    return values.double().numpy(force=True)


def _forecasts(parts: Sequence[tuple[Moments, Tensor]]) -> Forecasts:
    def joined(columns: Sequence[Any]) -> Array:
        return np.concatenate([_array(column.flatten(1)) for column in columns], 1)

    every = [moments for moments, _ in parts]
    mean = joined([moments.mean for moments in every])
    spread = joined(
        [torch.as_tensor(moments.spread).expand(moments.mean.shape) for moments in every]
    )
    probs = [moments.probs for moments in every if moments.probs is not None]
    shares = (
        joined(probs) / sum(part[0, ..., 0].numel() for part in probs)
        if len(probs) == len(every)
        else mean[:, :0]
    )
    noise = joined([moments.noise for moments in every])
    log_density = joined([density for _, density in parts])
    return Forecasts(mean, mean**2 + spread, noise, shares, np.exp(log_density))
