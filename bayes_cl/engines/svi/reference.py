"""Variational continual learning as a Pyro model and guide. Each fast path is tested against it.

The last task's posterior is this task's prior. SVI with `TraceMeanField_ELBO` maximises
Σₙ E_q log p(yₙ | xₙ, θ) − KL(q ‖ q_{t-1}), and the fitted guide is the next task's prior.
"""

from collections.abc import Callable

import pyro
from pyro.distributions import Distribution, Normal, constraints
from torch import Tensor

from bayes_cl.engines.svi.sites import Prior, Start
from bayes_cl.posteriors import Sites

Likelihood = Callable[[Sites, Tensor], Distribution]


def model(
    previous: Prior, likelihood: Likelihood, x: Tensor, y: Tensor | None, size: int
) -> Tensor:
    """q_{t-1}(θ) · Πₙ p(yₙ | xₙ, θ), on a batch that stands for a task of `size` rows."""
    theta: Sites = {}
    for name in previous.sites:
        theta[name] = pyro.sample(name, previous.conditional(name, given=theta))
    with pyro.plate("rows", size, subsample=x):
        return pyro.sample("y", likelihood(theta, x), obs=y)


def guide(previous: Prior, start: Start) -> Sites:
    """q_t(θ) = Πᵢ N(θᵢ | locᵢ, scaleᵢ²), mapped onto each site's support."""
    return {
        name: pyro.sample(name, previous.constrain(name, mean_field(name, start)))
        for name in previous.sites
    }


def mean_field(name: str, start: Start) -> Normal:
    """One site's factor. It is a plain Normal, so Pyro has its KL in closed form."""
    loc = pyro.param(f"{start.task}.{name}.loc", start.loc(name))
    scale = pyro.param(f"{start.task}.{name}.scale", start.scale(name), constraints.positive)
    return Normal(loc, scale)
