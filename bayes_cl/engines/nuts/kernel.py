"""What a kernel is given and what it returns, whichever engine it runs in.

It makes NUTS transitions in z with a unit mass. After transition t, with mean acceptance aₜ,

    log ε ← log ε + gainₜ · (aₜ − acceptance)
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

DEEPEST = 10  # a tree has at most 2¹⁰ leapfrog steps
DIVERGENCE = 1000.0  # the error in energy at which a transition has diverged
JITTER = 0.2  # steps vary by this share, or a Gaussian's period could hide a U-turn every time


class Launch(NamedTuple):
    """Where the chains are, and in which coordinates."""

    centre: Tensor  # (size,)
    root: Tensor  # (size, size)
    starts: Tensor  # (chains, size), in z
    step_size: float | None = None  # known if the chains have run in these coordinates before

    @classmethod
    def at(cls, points: Tensor, root: Tensor, step_size: float | None = None) -> Launch:
        """From points (chains, size) in θ."""
        centre = points.mean(0)
        starts = torch.linalg.solve(root.double(), (points - centre).double().T).T
        return cls(centre, root.to(centre), starts.to(centre), step_size)

    def place(self, z: Tensor) -> Tensor:
        """(…, size) in z → θ."""
        return self.centre + z.to(self.root) @ self.root.T


class Pace(NamedTuple):
    step_size: float  # of the first transition
    gains: Tensor  # one for each transition
    acceptance: float
    depth: int

    @classmethod
    def steady(cls, count: int, step_size: float) -> Pace:
        return cls(step_size, torch.zeros(count), 0.0, DEEPEST)


class Path(NamedTuple):
    """Each field is (chains, transitions, …), and holds the state after a transition."""

    positions: Tensor
    gradients: Tensor  # of the log density, in z
    log_steps: Tensor
    diverged: Tensor


Kernel = Callable[[Launch, Pace], Path]
