"""A module's prior, chosen on the first task: to suit it, or by its evidence (MacKay, 1992).

The Laplace evidence is stationary in the sd s of a group of n weights with prior mean m where

    s² = ‖μ − m‖² / γ,    γ = n − tr Σ / s²

and γ counts the weights that the data determine. For a linear-Gaussian model this is exact.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bayes_cl.models import Model
from bayes_cl.models.base import NetworkModel
from bayes_cl.models.networks.priors import AROUND_WEIGHTS, Scale, group_of, looks_trained
from bayes_cl.posteriors import Gaussian
from bayes_cl.randomness import derive_seed, seeded
from bayes_cl.schemes import Laplace
from bayes_cl.task import Task

_BY_EVIDENCE = ("evidence", "evidence_by_layer")
_LEAST, _MOST = 1e-4, 1e6  # a layer of no use would have its sd fall for ever
_REACH = 5  # N(0, 1) is kept unless the data need weights this many times larger
_FEW_ROWS = 8  # fewer show no spread


def choose_scale(model: Model, tasks: Sequence[Task], seed: int) -> Scale:
    """One sd, or one for each layer; or None if the model's prior is settled."""
    network = model.network
    if network is not None and network.prior.is_open:
        return _suitable(network, tasks[0])
    if network is None or network.prior_scale not in _BY_EVIDENCE:
        return None
    network = network.with_statistics(tasks[0], None)
    declared = network.gaussian_prior(tasks)
    groups: dict[str, list[str]] = {}
    for site in (site for site in declared.loc if site not in network.likelihood.sites):
        groups.setdefault("*" if network.prior_scale == "evidence" else group_of(site), []).append(
            site
        )
    scales = {
        group: float(declared.variance[sites[0]].mean().sqrt()) for group, sites in groups.items()
    }
    # A fit by minibatches is too noisy, and too slow, to be repeated until nothing moves.
    rounds, tolerance = (200, 1e-3) if network.is_small(tasks) else (6, 0.05)
    for index in range(rounds):
        trial = network.with_prior_scale(scales)
        posterior = Laplace().update(trial, Gaussian(), tasks, derive_seed(seed, index))[0]
        mean, variance = posterior.mean, posterior.variance
        before = dict(scales)
        for group, sites in groups.items():
            squares = sum(float((mean[site] - declared.loc[site]).square().sum()) for site in sites)
            determined = sum(
                float((1 - variance[site] / before[group] ** 2).sum()) for site in sites
            )
            scales[group] = min(_MOST, max(_LEAST, math.sqrt(squares / max(determined, 1e-9))))
        if all(abs(math.log(scales[group] / before[group])) < tolerance for group in groups):
            break
    return scales["*"] if network.prior_scale == "evidence" else scales


def with_scale(model: Model, scale: Scale) -> Model:
    """The model under a scale that `choose_scale` gave."""
    network = model.network
    if scale is None or network is None:
        return model
    is_open = network.prior.is_open or network.prior_scale in _BY_EVIDENCE
    return network.with_prior_scale(scale) if is_open else model


@torch.no_grad()
def _suitable(network: NetworkModel, task: Task) -> Scale:
    """In place of N(0, 1), where that would erase trained weights or could not reach the targets.

    A linear model's outputs grow with the sd. They must reach the targets' size and their spread
    over the rows, or a spread of 1 as logits. The sd is a power of ten, so that shards agree.
    """
    network.layout([task])  # which shows the layer that is last
    if looks_trained(network.weights(task.head).values()):
        return AROUND_WEIGHTS
    if not network.is_small([task]):
        return 1.0
    with seeded(0):
        rows = task.peek(network.chunk_size(1))
        outputs = network.outputs(network.gaussian_prior([rows]).sample(64), rows)
    size, spread = _size_and_spread(outputs, 1)
    needs = _size_and_spread(rows.y, 0) if network.likelihood.gaussian_noise else (0.0, 1.0)
    sd = needs[0] / size if size else 0.0
    if len(rows) >= _FEW_ROWS and spread > 100 * torch.finfo(outputs.dtype).eps * size:
        sd = max(sd, needs[1] / spread)
    return 10.0 ** math.ceil(math.log10(sd)) if sd > _REACH else 1.0


def _size_and_spread(values: Tensor, axis: int) -> tuple[float, float]:
    """Their root mean square, and that about their means along the rows' axis."""
    values = values.double()
    parts = values, values - values.nanmean(axis, keepdim=True)
    size, spread = (float(part.square().nanmean().sqrt().nan_to_num()) for part in parts)
    return size, spread
