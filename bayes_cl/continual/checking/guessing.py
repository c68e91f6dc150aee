"""Whether a network's fit explains its own rows any better than a guess that cannot see them."""

import math
from collections.abc import Sequence

import torch

from bayes_cl.errors import Doubt
from bayes_cl.models import NetworkModel
from bayes_cl.models.base import one_draw
from bayes_cl.posteriors import Posterior
from bayes_cl.task import Task

_LEAST_ROWS = 8
_JUDGED_ROWS = 32  # of fewer, a poor fit may be chance, but not one that is the same for all
_SAME = 0.01  # nats
_MOST_ROWS = 256
_GUESSES = 16
_LEAST_GAIN = 0.02  # nats a row; under Gaussian noise it is an R² of 0.04
_EASY = -0.2  # nats a label: a guess this good leaves nothing to learn, as when all are one class


@torch.no_grad()
def guessing(
    network: NetworkModel, posterior: Posterior, tasks: Sequence[Task]
) -> tuple[Doubt, ...]:
    """At the posterior's mean. The guess is a mixture of the predictions for other rows."""
    rows = next(tasks[-1].batches(min(_MOST_ROWS, network.chunk_size(1)), shuffle=True))
    if len(rows) < _LEAST_ROWS:
        return ()
    theta, likelihood = one_draw(posterior.mean), network.likelihood.over(rows.y)
    outputs = network.outputs(theta, rows)
    turns = range(0, len(rows), math.ceil(len(rows) / _GUESSES))
    terms = torch.cat([likelihood.log_prob(outputs.roll(by, 1), theta, rows.y) for by in turns])
    guess = float((terms.logsumexp(0) - math.log(len(terms))).mean())
    is_easy = network.likelihood.offers("class_codes") and guess > _EASY
    gains = float(terms[0].mean()) - guess > _LEAST_GAIN
    if len(rows) < _JUDGED_ROWS:
        gains = bool((terms - terms[0]).abs().max() > _SAME)
    if is_easy or gains or (rows.y == rows.y[:1]).all():
        return ()
    text = (
        "the fit is no better than guessing, even on its own rows. Check that the inputs tell "
        "about the targets, and have sds near 1 if you gave the prior; then try more epochs, "
        "or a wider prior_scale"
    )
    return (Doubt(text, "guessing"),)
