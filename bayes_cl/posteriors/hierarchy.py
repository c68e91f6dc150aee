"""What the precision of a large hierarchy holds beside its numbers.

It lies in the precision, so that it goes as soon as another scheme makes a new one.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from bayes_cl.posteriors.layout import Sites
from bayes_cl.posteriors.precision import Sparse
from bayes_cl.posteriors.storable import Storable

LEVELS = np.linspace(-4, 4, 33)  # in sds of a normal: where a skewed entry's quantiles are held


@dataclass(frozen=True, eq=False)
class Scales(Storable):
    """The hyperparameters that only rescale a likelihood. Each is a site and a flat index in it.

    Attributes:
        spreads: those that multiply the non-centred sites `effects`.
        noise: the scale of the outcomes, if there is one.
        probe: made-up rows, on which the program shows what these do.
    """

    spreads: tuple[tuple[str, int], ...] = ()
    effects: tuple[str, ...] = ()
    noise: tuple[tuple[str, int], ...] = ()
    probe: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Remembered(Storable):
    """The log-likelihood of rows that are gone:

        level + ½ count · log κ + κ · (height + slope·d − ½ dᵀ·curvature·d),    d = ψ − centre

    ψ is θ with its non-centred effects multiplied by T, and T and κ are what the `scales` have
    done to the effects and to the noise's precision since `centre`.

    Attributes:
        priors: the power of its entries' declared priors that it holds too.
    """

    centre: Sites
    slope: Tensor
    curvature: Sparse
    height: float
    level: float = 0.0
    count: float = 0.0
    scales: Scales = field(default_factory=Scales)
    priors: float = 0.0

    def faded(self, factor: float) -> Remembered:
        parts = ("slope", "height", "level", "count", "priors")
        scaled = {name: factor * getattr(self, name) for name in parts}
        return replace(self, curvature=self.curvature.scaled(factor), **scaled)


@dataclass(frozen=True, eq=False)
class Hierarchical(Sparse):
    """A posterior's precision. Its draws are skewed in a few entries, and keep their two moments.

    Attributes:
        remembered: the likelihood of all the rows so far, unless the learner keeps them.
        evidence: their log marginal likelihood.
        volume: the search's last `Volume`, which spares the next one most of its differences.
        debts: for the check, what the marginal's gradient was estimated to lack for those rows.
        skews: for each skewed entry, its standardised quantiles at `LEVELS`.
    """

    remembered: tuple[Remembered, ...] = ()
    evidence: float = 0.0
    volume: tuple[np.ndarray, ...] = ()
    debts: Sites = field(default_factory=dict)
    skews: dict[int, Tensor] = field(default_factory=dict)

    def colour(self, noise: Tensor) -> Tensor:
        draws = super().colour(noise)
        moves = []
        for entry, quantiles in self.skews.items():
            covariances = self.solve((torch.arange(self.size) == entry).to(draws))
            sd = covariances[entry].sqrt()
            normal = (draws[..., entry] / sd).numpy(force=True)
            change = np.interp(normal, LEVELS, quantiles.numpy(force=True) - LEVELS)
            moves.append((torch.as_tensor(change).to(draws), covariances / sd))
        for change, direction in moves:
            draws += change[..., None] * direction
        return draws
