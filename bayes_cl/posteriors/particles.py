"""Weighted particles. One particle is a point estimate."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from bayes_cl.posteriors.gaussian import Gaussian
from bayes_cl.posteriors.layout import Layout, Sites, settled
from bayes_cl.posteriors.precision import Diagonal, Full
from bayes_cl.posteriors.storable import Storable

DRAWS_A_VALUE = 4  # the fewest from which a full covariance is estimated


@dataclass(frozen=True, eq=False)
class Particles(Storable):
    """Σₛ wₛ δ(θ − θₛ).

    Attributes:
        values: {name: (S, *shape)}.
        log_weights: (S,), up to a constant.
        fixed: {name: shape}, sites that are held at one value for all particles.
    """

    values: Sites
    log_weights: Tensor
    fixed: Sites = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", settled(self.values))

    def __len__(self) -> int:
        return len(self.log_weights)

    def __repr__(self) -> str:
        kind = type(self).__name__
        return f"{kind}({len(self)} of {self.layout.size} values in {list(self.layout)})"

    @classmethod
    def point(cls, theta: Sites) -> Particles:
        first = next(iter(theta.values()))
        return cls({name: value[None] for name, value in theta.items()}, first.new_zeros(1))

    @cached_property
    def layout(self) -> Layout:
        fixed = {name: value.shape for name, value in self.fixed.items()}
        return Layout(fixed | {name: value.shape[1:] for name, value in self.values.items()})

    @property
    def weights(self) -> Tensor:
        return self.log_weights.softmax(0)

    @property
    def ess(self) -> float:
        """The effective sample size, 1 / Σ wₛ²."""
        return float(1 / self.weights.square().sum())

    @property
    def distinct(self) -> int:
        return len(self.layout.only(self.values).flatten(self.values).unique(dim=0))

    @property
    def mean(self) -> Sites:
        return self.fixed | {name: self._average(value) for name, value in self.values.items()}

    @property
    def variance(self) -> Sites:
        mean = self.mean
        spread = {
            name: self._average((value - mean[name]).square())
            for name, value in self.values.items()
        }
        return {name: torch.zeros_like(value) for name, value in self.fixed.items()} | spread

    def take(self, indices: Tensor) -> Sites:
        fixed = {
            name: value.expand(len(indices), *value.shape) for name, value in self.fixed.items()
        }
        return fixed | {name: value[indices] for name, value in self.values.items()}

    def sample(self, count: int) -> Sites:
        """{name: (count, *shape)}: equally weighted draws, from torch's global generator."""
        return self.take(systematic_resample(self.weights, count)[torch.randperm(count)])

    @property
    def suffice(self) -> bool:
        """Whether they are enough for a full covariance. With fewer, some axes are too narrow."""
        return len(self) >= DRAWS_A_VALUE * self.layout.only(self.values).size

    def gaussian(self, full: bool = True) -> Gaussian:
        """The Gaussian with the moments of `values`."""
        layout = self.layout.only(self.values)
        flat = layout.flatten(self.values)
        loc = self._average(flat)
        gaps = (flat - loc).double() * self.weights.double().sqrt()[:, None]
        floor = torch.finfo(flat.dtype).eps ** 2 * (
            1 + loc.double().square()
        )  # particles may all coincide
        if not full:
            return Gaussian.from_flat(layout, loc, Diagonal(1 / (gaps.square().sum(0) + floor)))
        covariance = Full(gaps.T @ gaps + torch.diag(floor)).repaired()[0].matrix
        return Gaussian.from_flat(layout, loc, Full.from_covariance(covariance))

    def _average(self, values: Tensor) -> Tensor:
        return torch.tensordot(self.weights.to(values), values, 1)


def systematic_resample(weights: Tensor, count: int) -> Tensor:
    """`count` indices, in which particle s appears ⌊count·wₛ⌋ or ⌈count·wₛ⌉ times."""
    edges = weights.double().cumsum(0)
    points = (torch.arange(count) + torch.rand((), dtype=torch.float64).view(1)).to(edges) / count
    return torch.searchsorted(edges / edges[-1], points, right=True).clamp_max(len(weights) - 1)
