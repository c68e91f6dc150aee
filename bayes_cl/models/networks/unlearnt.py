"""The prior's predictions, for a module that has seen no targets and so knows no shape of them."""

import copy
from dataclasses import replace

import torch

from bayes_cl.arguments import Arguments
from bayes_cl.models.base import NetworkModel
from bayes_cl.models.networks.default_prior import is_trained
from bayes_cl.models.networks.priors import AROUND_WEIGHTS
from bayes_cl.models.prediction import Prediction, predict_sites
from bayes_cl.randomness import seeded


def predict_prior(
    network: NetworkModel, given: Arguments, method: str | None, draws: int | None, seed: int
) -> Prediction:
    """Each row gets a label, a number, or else a vector of targets."""
    network = copy.deepcopy(network)  # what it finds out from made-up targets must not stay
    task = network.read(given, None)
    with seeded(seed), torch.no_grad():
        y = network.made_up_targets(task)
        roles = replace(task.roles, blank=("y",))
        task = network.prepare(task.replace(rows=task.rows | {"y": y}, roles=roles))
    if network.prior.is_open and is_trained(network, task):
        network = network.with_prior_scale(AROUND_WEIGHTS)
    prior = network.gaussian_prior([task])
    return predict_sites(network, prior, task, method or "sampled", draws, seed)
