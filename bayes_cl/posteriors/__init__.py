"""What is believed: immutable values over named sites, in unconstrained space."""

from bayes_cl.posteriors.chains import Chains
from bayes_cl.posteriors.filtered import Filtered
from bayes_cl.posteriors.gaussian import Block, Gaussian
from bayes_cl.posteriors.layout import Layout, Sites
from bayes_cl.posteriors.particles import Particles
from bayes_cl.posteriors.precision import Diagonal, Full, Kronecker, Precision, Sparse
from bayes_cl.posteriors.storable import Storable

Posterior = Gaussian | Particles

__all__ = [
    "Block",
    "Chains",
    "Diagonal",
    "Filtered",
    "Full",
    "Gaussian",
    "Kronecker",
    "Layout",
    "Particles",
    "Posterior",
    "Precision",
    "Sites",
    "Sparse",
    "Storable",
]
