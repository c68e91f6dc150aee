"""How a module's outputs (…, N, K) explain the targets. `Likelihood` is the base of your own."""

from bayes_cl.models.networks.likelihoods.base import NOISE as NOISE
from bayes_cl.models.networks.likelihoods.base import GaussianNoise, Likelihood, shaped_like
from bayes_cl.models.networks.likelihoods.continuous import (
    Gaussian,
    HeteroscedasticGaussian,
    StudentT,
)
from bayes_cl.models.networks.likelihoods.discrete import Bernoulli, Categorical, Poisson

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "GaussianNoise",
    "HeteroscedasticGaussian",
    "Likelihood",
    "Poisson",
    "StudentT",
    "shaped_like",
]
