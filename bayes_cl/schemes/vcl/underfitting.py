"""Whether a network's mean field has ignored its rows.

To fit a row it must narrow every weight that the row uses, one by one. With few rows that costs
more KL than they repay, and the ELBO's optimum stays near the prior.
"""

import math

import torch
from torch import Tensor

from bayes_cl.engines.target import Target
from bayes_cl.models.base import one_draw
from bayes_cl.posteriors import Gaussian, Sites
from bayes_cl.schemes.shared.descent import Descent, is_regression
from bayes_cl.task import count_rows, held_out

TEMPERED = 0.1  # the kl_weight of a second fit
MOST_ROWS = 1000  # of a task that may be tempered
_FEW_ROWS = 100  # on more, a mode that fits far better than the guide may have fitted noise
_NO_GAIN = 3.0  # nats
_LEAST_GAIN = 0.8  # of the mode's
_DRAWS = 32


def ignores_rows(target: Target, guide: Gaussian) -> bool:
    """Whether it gains much less on a guess than the mode does, under the same prior."""
    rows, regression = count_rows(target.tasks), is_regression(target)
    if rows > MOST_ROWS:
        return False
    own, guess = _scores(target, guide.sample(_DRAWS))
    # A classifier's score is never above zero. A regression's mode can gain any amount on noise.
    if own - guess > (_NO_GAIN if regression else _LEAST_GAIN * -guess):
        return False
    if rows > _FEW_ROWS and not regression:
        return own - guess < -guess / 2 and _loses_on_unseen_rows(target, guide)
    mode = Descent().descend(target)
    best = _scores(target, one_draw(mode))[0]
    return own - guess < _LEAST_GAIN * (best - guess)


def _loses_on_unseen_rows(target: Target, guide: Gaussian) -> bool:
    """Whether a mode labels rows that it has not seen clearly better than the guide, which has."""
    *others, task = target.tasks
    hidden, rest = held_out(task)
    if not len(hidden):
        return False
    mode = Descent().descend(Target(target.model, target.prior, [*others, rest]))

    @torch.no_grad()
    def accuracy(theta: Sites) -> float:
        probs = target.model.moments(theta, hidden).probs
        assert probs is not None
        labels, y = probs.mean(0).argmax(-1).flatten(), hidden.y.flatten()
        return float((labels == y).float().mean()) if len(labels) == len(y) else 0.0

    lead = accuracy(one_draw(mode)) - accuracy(guide.sample(_DRAWS))
    return lead > 2 * math.sqrt(0.5 / len(hidden))  # at least two standard errors


@torch.no_grad()
def _scores(target: Target, theta: Sites) -> tuple[float, float]:
    """The rows' log predictive density; and that of a guess, which does not see a row's inputs."""
    network = target.model.network
    assert network is not None
    own = guess = 0.0
    for task in target.tasks:
        rows = task.peek(_FEW_ROWS)
        outputs, likelihood = network.outputs(theta, rows), network.likelihood.over(rows.y)
        turned = [
            likelihood.log_prob(outputs.roll(by, 1), theta, rows.y) for by in range(len(rows))
        ]
        own += _mixed(turned[0])
        guess += _mixed(torch.cat(turned))
    return own, guess


def _mixed(log_probs: Tensor) -> float:
    return float((log_probs.logsumexp(0) - math.log(len(log_probs))).sum())
