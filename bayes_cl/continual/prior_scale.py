"""A module's prior, chosen on the first task: to suit it, or by its evidence (MacKay, 1992).

The Laplace evidence is stationary in the sd s of a group of n weights with prior mean m where

    s² = ‖μ − m‖² / γ,    γ = n − tr Σ / s²

and γ counts the weights that the data determine. For a linear-Gaussian model this is exact.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bayes_cl.models import Model
from bayes_cl.models.base import SMALL, NetworkModel
from bayes_cl.models.networks.default_prior import suitable
from bayes_cl.models.networks.priors import AROUND_WEIGHTS, CURVE_INPUTS, Prior, Scale, group_of
from bayes_cl.models.prediction import predict_sites
from bayes_cl.posteriors import Gaussian
from bayes_cl.randomness import derive_seed, seeded
from bayes_cl.schemes import Laplace
from bayes_cl.task import Task, held_out

_BY_EVIDENCE = ("evidence", "evidence_by_layer")
_LEAST, _MOST = 1e-4, 1e6  # a layer of no use would have its sd fall for ever
_TRIAL_ROWS = range(32, 1025)  # fewer cannot tell, and more are seldom overfitted
_TRIAL_STEPS = 300
_CLEAR_LEAD = 0.3  # nats a row


def choose_scale(model: Model, tasks: Sequence[Task], seed: int) -> Scale | Prior:
    """One sd, one for each layer, or a whole prior; or None if the model's prior is settled."""
    network = model.network
    if network is not None and network.prior.is_open:
        return _not_overfitting(network, tasks[0], suitable(network, tasks[0]))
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


def with_scale(model: Model, scale: Scale | Prior) -> Model:
    """The model under a scale that `choose_scale` gave."""
    network = model.network
    if scale is None or network is None:
        return model
    is_open = network.prior.is_open or network.prior_scale in _BY_EVIDENCE
    return network.with_prior_scale(scale) if is_open else model


def _not_overfitting(network: NetworkModel, task: Task, found: Scale | Prior) -> Scale | Prior:
    """For a regression with hidden layers, "fan_in" if that predicts held-out rows clearly better.

    Such a network can fit every row of a small table, and then takes the noise to be nil.
    """
    size = network.layout([task]).size
    infers_noise = bool(network.likelihood.sites) and network.anatomy([task]).hidden_layers
    if found == AROUND_WEIGHTS or not infers_noise or len(task) not in _TRIAL_ROWS:
        return found
    if task.input_size <= CURVE_INPUTS or not len(task) / 2 < size <= 20 * SMALL:
        return found
    with seeded(0):
        held, fitted = held_out(next(task.batches(len(task), shuffle=True)))

    def score(prior: Scale | Prior) -> float:
        with seeded(0):
            trial = network.with_prior_scale(prior).with_statistics(fitted, None)
        scheme = Laplace(epochs=_TRIAL_STEPS, batch_size=len(fitted))
        posterior = scheme.update(trial, Gaussian(), [fitted], 0)[0]
        prediction = predict_sites(trial, posterior, held, "linearised", None, 0)
        return float(prediction.log_prob(held.y).mean())

    narrow = replace(found, scale="fan_in") if isinstance(found, Prior) else "fan_in"
    return narrow if score(narrow) > score(found) + _CLEAR_LEAD else found


def described(scale: Scale | Prior) -> dict[str, Any]:
    """For an update's details."""
    if isinstance(scale, Prior):
        return {"prior_scale": scale.scale, "units": scale.units.describe()}
    return {"prior_scale": scale}
