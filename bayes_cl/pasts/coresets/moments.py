"""Gaussians of each class's inputs in place of its rows, as in mixtures of probabilistic PCA.

For the n rows of class k that one Gaussian stands for,

    Σᵢ log p(k | xᵢ, θ) ≈ n · E[log p(k | x, θ)],    x ~ N(μ, (FᵀF + diag(r)) / n)

The count, the mean and each input's variance are exact. F is the best factor of its rank for what
was kept and the rows that are added, as in incremental PCA (Ross et al., 2008).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from scipy.cluster import hierarchy
from torch import Tensor

from bayes_cl.errors import InputError, require_count
from bayes_cl.models import Model
from bayes_cl.pasts.coresets.selection import Coreset
from bayes_cl.task import Task

MOST_INPUTS = 4096  # of a row, for the draws to fit in a laptop's memory
_LEAST_ROWS = 5  # of a new cluster, on average


@dataclass(frozen=True, kw_only=True)
class Moments(Coreset):
    """No rows, but each class's mean and main directions. An update fits draws from them.

    Attributes:
        rank: the directions that a class keeps. With D inputs, rank // D clusters share them.
        draws: the most rows that an update draws for a head.
    """

    rank: int = 64
    draws: int = 40_000

    def __post_init__(self) -> None:
        if (self.size, self.budget, self.refine, self.scheme) != (None, None, "all", None):
            raise InputError("Moments has two settings, as in Moments(rank=64, draws=40000)")
        require_count(rank=self.rank, draws=self.draws)

    @staticmethod
    def suit(model: Model, task: Task) -> bool:
        """Whether the rows are floats with one label each."""
        like = task.template()
        is_classifier = model.network is not None and model.network.likelihood.softmax
        has_labels = like.y.dtype == torch.long and like.y.numel() == len(like)
        return is_classifier and has_labels and len(like.inputs) == 1 and like.x.is_floating_point()

    def withhold(self, memory: Sequence[Task], task: Task) -> tuple[tuple[Task, ...], list[Task]]:
        return (), [*memory, task]

    def added(self, parts: Sequence[Scatter], x: Tensor, weights: Tensor) -> tuple[Scatter, ...]:
        """A class's clusters with the rows (N, D) too. The nearest merge, by Ward's rule."""
        most = max(self.rank // x.shape[1], 1)
        places = _clusters(x, min(most, len(x) // _LEAST_ROWS))
        parts = [
            *parts,
            *(Scatter.of(x[places == k], weights[places == k]) for k in places.unique()),
        ]
        while len(parts) > most:
            means = torch.stack([one.mean for one in parts])
            inverses = means.new_tensor([1 / one.count for one in parts])
            costs = torch.cdist(means, means).square() / (inverses + inverses[:, None])
            pair = divmod(int(costs.fill_diagonal_(torch.inf).argmin()), len(parts))
            parts.append(parts.pop(max(pair)) + parts.pop(min(pair)))
        return tuple(one.cut_to(self.rank) for one in parts)


def _clusters(x: Tensor, count: int) -> Tensor:
    """(N,), each row's."""
    if count < 2:
        return x.new_zeros(len(x), dtype=torch.long)
    tree = hierarchy.ward(x.numpy(force=True))
    return torch.as_tensor(hierarchy.fcluster(tree, count, "maxclust"), device=x.device)


@dataclass(frozen=True, eq=False)
class Scatter:
    """Of one cluster's flattened inputs.

    Attributes:
        mean: (D,).
        factor: F, (rank, D). FᵀF is most of the sum of the centred rows' outer products.
        rest: r, (D,): the diagonal that F leaves out.
    """

    count: float
    mean: Tensor
    factor: Tensor
    rest: Tensor

    @classmethod
    def of(cls, x: Tensor, weights: Tensor) -> Scatter:
        """Exactly, with a direction for each of the rows (N, D)."""
        mean = weights @ x / weights.sum()
        factor = weights.sqrt()[:, None] * (x - mean)
        return cls(float(weights.sum()), mean, factor, torch.zeros_like(mean))

    def __add__(self, other: Scatter) -> Scatter:
        count, shift = self.count + other.count, other.mean - self.mean
        between = (self.count * other.count / count) ** 0.5 * shift
        factor = torch.cat([self.factor, other.factor, between[None]])
        mean = self.mean + other.count / count * shift
        return Scatter(count, mean, factor, self.rest + other.rest)

    def cut_to(self, rank: int) -> Scatter:
        """Rotated to its principal axes even if they are few, so that F holds no row as it came."""
        whole = self.factor.double()
        axes = torch.linalg.eigh(whole @ whole.T).eigenvectors[:, -min(rank, whole.shape[1]) :]
        factor = axes.T @ whole
        lost = (whole.square().sum(0) - factor.square().sum(0)).clamp_min(0)
        return replace(self, factor=factor.to(self.mean), rest=self.rest + lost.to(self.mean))

    def faded(self, by: float) -> Scatter:
        return Scatter(by * self.count, self.mean, by**0.5 * self.factor, by * self.rest)

    def sample(self, count: int, with_rest: bool = True) -> Tensor:
        """(count, D)."""
        spread = torch.randn(count, len(self.factor)).to(self.mean) @ self.factor
        if with_rest:
            spread += torch.randn(count, len(self.mean)).to(self.mean) * self.rest.sqrt()
        return self.mean + spread / self.count**0.5
