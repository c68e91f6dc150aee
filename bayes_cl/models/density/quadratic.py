"""The part of a density that is known in closed form."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.models.density.engine import Array
from bayes_cl.posteriors import Gaussian, Layout


class Quadratic(NamedTuple):
    """level + slope·d − ½ dᵀ·curvature·d, where d = θ − centre. It is in float64, as θ must be."""

    centre: Array
    level: Array
    slope: Array
    curvature: Array

    @classmethod
    def of(cls, gaussian: Gaussian, layout: Layout, device: torch.device) -> Quadratic:
        """The Gaussian's log density, which is flat along the sites that it lacks."""
        zeros = torch.zeros(layout.size, dtype=torch.float64, device=device)
        level = torch.scalar_tensor(gaussian.log_normaliser, dtype=torch.float64, device=device)
        if [block.sites for block in gaussian.blocks] == [tuple(layout)]:  # nothing need be placed
            centre, matrix = layout.flatten(gaussian.loc), gaussian.blocks[0].precision.dense()
            return cls(centre.to(zeros), level, zeros, matrix.to(zeros))
        centre = layout.flatten(layout.unflatten(zeros) | gaussian.loc).to(zeros)
        return cls(centre, level, zeros, gaussian.dense_precision(layout).to(zeros))

    def value_and_grad(self, flat: Array) -> tuple[Array, Array]:
        """(…, size) → (…) and (…, size)."""
        gap = flat - self.centre
        pull = gap @ self.curvature
        return self.level + (gap * (self.slope - pull / 2)).sum(-1), self.slope - pull

    def scaled(self, factor: float) -> Quadratic:
        return Quadratic(self.centre, *(factor * part for part in self[1:]))

    def about(self, centre: Tensor) -> Quadratic:
        """The same function, written around another centre."""
        return Quadratic(centre, *self.value_and_grad(centre), self.curvature)

    def plus(self, other: Quadratic) -> Quadratic:
        parts = zip(self[1:], other.about(self.centre)[1:], strict=True)
        return Quadratic(self.centre, *(one + two for one, two in parts))
