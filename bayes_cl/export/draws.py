"""Draws, and what they say about rows of data, a bounded number of draws and rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from bayes_cl.models import Model
from bayes_cl.models.base import count_draws
from bayes_cl.models.networks.curvature import linearised_outputs
from bayes_cl.posteriors import Chains, Gaussian, Particles, Posterior, Sites
from bayes_cl.posteriors.particles import systematic_resample
from bayes_cl.randomness import derive_seed, seeded
from bayes_cl.task import Task

_VALUES_AT_ONCE = 2**23


def chain_shape(posteriors: Iterable[Posterior], most: int) -> tuple[int, int] | None:
    """The chains and the draws of each to export, if all are Markov chains of one shape."""
    shapes = {one.diverging.shape if isinstance(one, Chains) else None for one in posteriors}
    shape = shapes.pop()
    return None if shapes or shape is None else (shape[0], min(shape[1], most))


def chunks(
    model: Model, posterior: Posterior, templates: Sequence[Task], count: int, seed: int
) -> Iterator[tuple[slice, Sites]]:
    """`count` equally weighted draws, in parts.

    Sites that the posterior has not met yet come from their prior.
    """
    step = max(1, _VALUES_AT_ONCE // model.layout(templates).size)
    if isinstance(posterior, Chains) and count <= len(posterior):
        places = torch.arange(len(posterior)).view_as(posterior.diverging)
        indices = places[:, : math.ceil(count / len(places))].flatten()  # the start of each chain
    elif isinstance(posterior, Particles):
        # One systematic pass, so that each particle's share is its weight to within 1/count.
        with seeded(seed):
            indices = systematic_resample(posterior.weights, count)[torch.randperm(count)]
    for start in range(0, count, step):
        part = slice(start, min(start + step, count))
        with seeded(derive_seed(seed, start)):
            size = part.stop - start
            given = (
                posterior.take(indices[part])
                if isinstance(posterior, Particles)
                else posterior.sample(size)
            )
            theta = model.sample_prior(given, templates, size)
        yield part, theta


def simulate(
    model: Model, theta: Sites, tasks: Sequence[Task], method: str, centre: Sites
) -> Sites:
    """{site: (S, N, …)}: new observations for each draw, by the method of `Learner.predict`."""
    if method in ("mean", "plug-in", "moderated"):
        count = count_draws(theta)
        theta = theta | {name: value.expand(count, *value.shape) for name, value in centre.items()}
    network = model.network
    if method != "linearised" or network is None:
        return replicate(model, theta, tasks, draw=True)

    def linearised(theta: Sites, batch: Task) -> Tensor:
        if not all(name in centre for name in network.weights(batch.head)):
            return model.simulate(theta, batch)  # a head that has no mode yet
        outputs = linearised_outputs(network, centre, theta, batch)
        draws = network.likelihood.over(batch.y).distribution(outputs, theta).sample()
        return draws.reshape(-1, *batch.y.shape)

    return {"y": _over_rows(model, linearised, theta, tasks)}


def replicate(model: Model, theta: Sites, tasks: Sequence[Task], draw: bool) -> Sites:
    """{site: (S, N, …)}: the observed and deterministic sites, with outcomes drawn or as given."""
    rows = model.chunk_size(count_draws(theta))
    parts = [model.replicate(theta, batch, draw) for task in tasks for batch in task.batches(rows)]
    return {site: torch.cat([part[site] for part in parts], 1) for site in parts[0]}


def log_likelihood(model: Model, theta: Sites, tasks: Sequence[Task]) -> Tensor:
    """(S, N)."""
    return _over_rows(model, model.log_likelihood, theta, tasks)


def log_ratio(model: Model, posterior: Gaussian, theta: Sites, tasks: Sequence[Task]) -> Tensor:
    """(S,): log p(θ, D) − log q(θ).

    Sites that q lacks were drawn from their prior, which cancels.
    """
    rows = model.chunk_size(count_draws(theta))
    fit = sum(
        (model.log_likelihood(theta, batch).double() * _weights(batch)).sum(1)
        for task in tasks
        for batch in task.batches(rows)
    )
    prior = model.log_prior(theta, [task.template() for task in tasks], list(posterior.layout))
    return fit + prior - posterior.log_prob(theta)


def _weights(task: Task) -> Tensor | float:
    return 1.0 if task.weights is None else task.weights


def _over_rows(
    model: Model, read: Callable[[Sites, Task], Tensor], theta: Sites, tasks: Sequence[Task]
) -> Tensor:
    rows = model.chunk_size(count_draws(theta))
    return torch.cat([read(theta, batch) for task in tasks for batch in task.batches(rows)], 1)
