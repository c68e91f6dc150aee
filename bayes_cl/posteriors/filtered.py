"""Particles of a series' parameters, each with its own filter."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from bayes_cl.posteriors.particles import Particles


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Filtered(Particles):
    """What spares the next update a pass over the earlier rows.

    Attributes:
        filter: its name.
        rows: how many it has had.
        beliefs: (S, size), about the state after them.
        log_likelihoods: (S,), of them all.
        evidence: log p(them all).
    """

    filter: str
    rows: int
    beliefs: Tensor
    log_likelihoods: Tensor
    evidence: float
