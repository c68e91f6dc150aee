"""Whether a network's mean field has ignored its rows.

To fit a row it must narrow every weight that the row uses, one by one. With few rows that costs
more KL than they repay, and the ELBO's optimum stays near the prior.
"""

import math

import torch
from torch import Tensor

from bayes_cl.engines.target import Target
from bayes_cl.posteriors import Gaussian, Sites
from bayes_cl.schemes.shared.descent import Descent, is_regression
from bayes_cl.task import count_rows

TEMPERED = 0.1  # the kl_weight of a second fit
FEW_ROWS = 100  # on more, a mode that fits far better than the guide has mostly fitted noise
FEW_TARGETS = 1000  # the same for a regression, which is tempered only if it gains nothing
_NO_GAIN = 3.0  # nats
_LEAST_GAIN = 0.8  # of the mode's
_DRAWS = 32


def ignores_rows(target: Target, guide: Gaussian) -> bool:
    """Whether it gains much less on a guess than the mode does, under the same prior."""
    regression = is_regression(target)
    if count_rows(target.tasks) > (FEW_TARGETS if regression else FEW_ROWS):
        return False
    own, guess = _scores(target, guide.sample(_DRAWS))
    # A classifier's score is never above zero. A regression's mode can gain any amount on noise.
    if own - guess > (_NO_GAIN if regression else _LEAST_GAIN * -guess):
        return False
    mode = Descent().descend(target)
    best = _scores(target, {name: one[None] for name, one in mode.items()})[0]
    return own - guess < _LEAST_GAIN * (best - guess)


@torch.no_grad()
def _scores(target: Target, theta: Sites) -> tuple[float, float]:
    """The rows' log predictive density; and that of a guess, which does not see a row's inputs."""
    network = target.model.network
    assert network is not None
    own = guess = 0.0
    for task in target.tasks:
        rows = task.peek(FEW_ROWS)
        outputs, likelihood = network.outputs(theta, rows), network.likelihood.over(rows.y)
        turned = [
            likelihood.log_prob(outputs.roll(by, 1), theta, rows.y) for by in range(len(rows))
        ]
        own += _mixed(turned[0])
        guess += _mixed(torch.cat(turned))
    return own, guess


def _mixed(log_probs: Tensor) -> float:
    return float((log_probs.logsumexp(0) - math.log(len(log_probs))).sum())
