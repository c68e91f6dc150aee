"""Particles that came from Markov chains."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from bayes_cl.posteriors.layout import Sites
from bayes_cl.posteriors.particles import Particles


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Chains(Particles):
    """Equally weighted draws, one chain after another, and what their sampler needs to go on.

    Attributes:
        diverging: (chains, draws), whether a transition on the way to each draw diverged.
        root: {name: (size, *shape)}, the columns of R, where R·Rᵀ is the inverse mass matrix.
        step_size: of the leapfrog, under that mass matrix.
    """

    diverging: Tensor
    root: Sites
    step_size: float
