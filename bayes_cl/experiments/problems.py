"""Small problems for the audit.

Each is made from a fixed seed, and shows one way for a posterior to go wrong.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import torch

from bayes_cl.data.stream import Stream, StreamTask, View
from bayes_cl.errors import require_choice
from bayes_cl.models import Model
from bayes_cl.models.programs.numpyro.model import from_numpyro

__all__ = ["Problem", "bimodal", "hierarchical", "linear", "load", "logistic", "network"]

_TEST_ROWS = 64
_MOST_NAMED_WEIGHTS = 30


@dataclass(frozen=True)
class Problem:
    """What `audit` needs, and a sentence on what it is."""

    model: Model
    tasks: Stream
    description: str
    predictions_only: bool | None = None


def linear() -> Problem:
    """Mean field is several times too narrow, and schemes with a full covariance are exact."""

    def model(x: Any, y: Any = None) -> None:
        alpha, beta = (numpyro.sample(name, dist.Normal(0, 5)) for name in ("alpha", "beta"))
        _observe(dist.Normal(alpha + beta * x[:, 0], 0.5), y)

    def rows(random: np.random.Generator, task: int, count: int) -> tuple[Any, Any]:
        x = random.normal(2.7 + 0.2 * task, 0.35, (count, 1))
        return x, random.normal(1 + 0.5 * x[:, 0], 0.5)

    about = (
        "Linear regression on an input that is not centred, so that intercept and "
        "slope are strongly correlated."
    )
    return Problem(from_numpyro(model), _stream("linear", rows, 4, 16), about)


def logistic() -> Problem:
    """The first posteriors are skewed, and what a Gaussian loses of them is inherited."""

    def model(x: Any, y: Any = None) -> None:
        alpha = numpyro.sample("alpha", dist.Normal(0, 3))
        beta = numpyro.sample("beta", _normals(3, 2))
        _observe(dist.Bernoulli(logits=alpha + x @ beta), y)

    def rows(random: np.random.Generator, task: int, count: int) -> tuple[Any, Any]:
        x = random.normal([task - 1.5, 1.0 * task - 0.5], 0.8, (count, 2))
        return x, random.logistic(size=count) < 1.5 + x @ [2.5, -2.0]

    about = (
        "Logistic regression under covariate shift: the inputs drift from task to "
        "task, and the boundary stays."
    )
    return Problem(from_numpyro(model), _stream("logistic", rows, 4, 16), about)


def hierarchical() -> Problem:
    """A Gaussian cannot hold how the spread of the groups is tied to their effects."""
    effects = np.array([1.6, -0.4, 0.9, 2.2, -1.3, 0.3, 1.1, -0.6])

    def model(x: Any, y: Any = None) -> None:
        mu = numpyro.sample("mu", dist.Normal(0, 2))
        tau = numpyro.sample("tau", dist.HalfNormal(1.5))
        _observe(dist.Normal(mu + tau * numpyro.sample("z", _normals(1, len(effects)))[x], 1.5), y)

    def rows(random: np.random.Generator, task: int, count: int) -> tuple[Any, Any]:
        groups = 2 * task + np.arange(count) % 2
        return groups, random.normal(effects[groups], 1.5)

    about = "A non-centred hierarchical model of eight group means. Each task brings two groups."
    return Problem(from_numpyro(model), _stream("hierarchical", rows, 4, 8), about)


def bimodal() -> Problem:
    """A Gaussian must pick one mode or cover both before the data say which is right."""

    def model(x: Any, y: Any = None) -> None:
        w, b = (numpyro.sample(name, dist.Normal(0, 1.5)) for name in ("w", "b"))
        _observe(dist.Normal(w**2 * x[:, 0] + w * x[:, 1] + b, 1.0), y)

    def rows(random: np.random.Generator, task: int, count: int) -> tuple[Any, Any]:
        x = random.normal(0, [0.45, 0.35 * (task > 1)], (count, 2))
        return x, random.normal(x[:, 0] - x[:, 1] + 0.5, 1.0)

    about = (
        "y ~ Normal(w²x₀ + wx₁ + b, 1). In the first two tasks x₁ is zero, "
        "so w and −w fit equally well."
    )
    return Problem(from_numpyro(model), _stream("bimodal", rows, 4, 16), about)


def network() -> Problem:
    """Gaussians over the weights misjudge how unsure to be where there are no data yet."""
    units = 6

    def model(x: Any, y: Any = None) -> None:
        slope, shift = (numpyro.sample(name, _normals(1.5, units)) for name in ("slope", "shift"))
        _observe(
            dist.Normal(
                jnp.tanh(x * slope + shift) @ numpyro.sample("out", _normals(0.6, units)), 0.3
            ),
            y,
        )

    def rows(random: np.random.Generator, task: int, count: int) -> tuple[Any, Any]:
        x = random.uniform(1.5 * task - 1.9, 1.5 * task - 1.1, (count, 1))
        return x, random.normal(np.sin(2 * x[:, 0]), 0.3)

    about = (
        f"A network of {units} tanh units on a sine curve, whose inputs arrive region "
        "by region, left to right."
    )
    return Problem(
        from_numpyro(model), _stream("network", rows, 3, 12), about, predictions_only=True
    )


PROBLEMS = {make.__name__: make for make in (linear, logistic, hierarchical, bimodal, network)}


def load(name: str) -> Problem:
    """A problem by the name of its function."""
    require_choice("problem", name, *PROBLEMS)
    return PROBLEMS[name]()


def regression(stream: Stream) -> Problem:
    """The usual model for data that come without one. Its priors suit standardised columns."""
    inputs = math.prod(stream.input_shape)
    outputs = max(task.outputs for task in stream)
    columns: Sequence[str] = getattr(stream, "columns", ()) if inputs <= _MOST_NAMED_WEIGHTS else ()
    classifies = stream.kind == "classification"
    shape = (outputs - 1,) if classifies and outputs > 2 else ()

    def model(x: Any, y: Any = None) -> None:
        if columns:
            weights = jnp.stack(
                [numpyro.sample(f"weight[{name}]", _normals(2.5, *shape)) for name in columns]
            )
        else:
            weights = numpyro.sample("weight", _normals(2.5, inputs, *shape))
        outcome = (
            numpyro.sample("intercept", _normals(2.5, *shape)) + x.reshape(len(x), -1) @ weights
        )
        if not classifies:
            _observe(dist.Normal(outcome, numpyro.sample("sigma", dist.LogNormal(0, 1))), y)
        elif shape:  # the first class is the baseline
            _observe(dist.Categorical(logits=jnp.pad(outcome, ((0, 0), (1, 0)))), y)
        else:
            _observe(dist.Bernoulli(logits=outcome), y)

    kind = "Logistic" if classifies else "Linear"
    noise = "" if classifies else " and sigma ~ LogNormal(0, 1)"
    return Problem(
        from_numpyro(model), stream, f"{kind} regression, with Normal(0, 2.5) coefficients{noise}."
    )


def _normals(scale: float, *shape: int) -> Any:
    return dist.Normal(0, scale).expand(shape).to_event(len(shape))


def _observe(distribution: Any, y: Any) -> None:
    with numpyro.plate("rows", distribution.batch_shape[0]):
        numpyro.sample("y", distribution, obs=y)


def _stream(name: str, rows: Callable[..., tuple[Any, Any]], tasks: int, count: int) -> Stream:
    def view(task: int, count: int, part: int) -> View:
        x, y = map(torch.from_numpy, rows(np.random.default_rng([task, part]), task, count))
        return View(x, y.double(), torch.arange(count))

    classifies = rows(np.random.default_rng(0), 0, 1)[1].dtype == bool
    made = (
        StreamTask(str(t), view(t, count, 0), view(t, _TEST_ROWS, 1), 1 + classifies)
        for t in range(tasks)
    )
    return Stream(name, tuple(made), "domain", "classification" if classifies else "regression")
