"""A module's prior scale, chosen by the evidence of the first task (MacKay, 1992).

The Laplace evidence is stationary in the sd s of a group of n weights with prior mean m where

    s² = ‖μ − m‖² / γ,    γ = n − tr Σ / s²

and γ counts the weights that the data determine. For a linear-Gaussian model this is exact.
"""

import math
from collections.abc import Sequence

from bayes_cl.models import Model
from bayes_cl.models.networks.priors import Scale, group_of
from bayes_cl.posteriors import Gaussian
from bayes_cl.randomness import derive_seed
from bayes_cl.schemes import Laplace
from bayes_cl.task import Task

_BY_EVIDENCE = ("evidence", "evidence_by_layer")
_LEAST, _MOST = 1e-4, 1e6  # a layer of no use would have its sd fall for ever


def choose_scale(model: Model, tasks: Sequence[Task], seed: int) -> Scale:
    """One sd, or one for each layer; or None if the model does not ask for the evidence's."""
    network = model.network
    if network is None or network.prior_scale not in _BY_EVIDENCE:
        return None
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
    if scale is None or network is None or network.prior_scale not in _BY_EVIDENCE:
        return model
    return network.with_prior_scale(scale)
