"""The settings of one run of SVI, and its result."""

import math
from dataclasses import dataclass

from torch import Tensor

from bayes_cl.errors import Doubt
from bayes_cl.posteriors import Gaussian


@dataclass(frozen=True)
class Plan:
    """One run of SVI, by Adam.

    With `anneal`, rates hold for the first half of the steps and then fall linearly to zero.
    The guide's mean is start + M·a with MMᵀ the covariance of `metric`, and Adam moves a,
    so `lr` is in `metric`'s sds.
    """

    steps: int
    batch_size: int
    lr: float
    scale_lr: float
    samples: int
    metric: Gaussian
    kl_weight: float = 1.0
    local: bool = False  # local reparameterisation
    anneal: bool = True
    beta2: float = 0.99

    @property
    def horizon(self) -> float:
        """The step at which the rates reach zero."""
        return self.steps if self.anneal else math.inf


@dataclass(frozen=True)
class Fit:
    posterior: Gaussian
    losses: Tensor  # each step's negative ELBO
    plan: Plan
    path: str  # which implementation ran
    warnings: tuple[Doubt, ...] = ()
