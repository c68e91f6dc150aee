"""A mixture of Student-t's that is fitted to particles, and proposes their next places."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.posteriors import Full

_MOST_PARTS = 6
_ROUNDS = 12
_FREEDOM = 12  # tails this heavy reach the stragglers, and cost a Gaussian little


class Mixture(NamedTuple):
    shares: Tensor  # (K,)
    locs: Tensor  # (K, size)
    roots: Tensor  # (K, size, size), lower triangular

    @classmethod
    def fitted(cls, points: Tensor) -> Mixture:
        """By EM, with as many parts as have four points for each of their numbers."""
        count, size = points.shape
        parts = min(max(count // (2 * size * (size + 3)), 1), _MOST_PARTS)
        whole = torch.atleast_2d(points.T.cov())
        whole = Full(whole + torch.diag(1e-24 * (1 + points[0] ** 2))).repaired()[0].matrix
        roots = torch.linalg.cholesky(whole).expand(parts, size, size)
        own = cls(
            points.new_full((parts,), 1 / parts), points[torch.randperm(count)[:parts]], roots
        )
        for _ in range(_ROUNDS if parts > 1 else 1):
            belonging = own._joint(points).softmax(0) + 1e-12
            sizes = belonging.sum(1)
            locs = belonging @ points / sizes[:, None]
            gaps = points - locs[:, None]
            scatter = (belonging[..., None] * gaps).mT @ gaps
            # One point's worth of the whole keeps a part from shrinking onto a few copies.
            scales = (scatter + whole) / (sizes + 1)[:, None, None] * (1 - 1 / _FREEDOM)
            own = cls(sizes / sizes.sum(), locs, torch.linalg.cholesky(scales))
        return own

    def sample(self, count: int) -> Tensor:
        size = self.locs.shape[1]
        parts = torch.multinomial(self.shares, count, replacement=True)
        normal = torch.randn(count, size + _FREEDOM).to(self.locs)
        z = normal[:, :size] / normal[:, size:].square().mean(1, keepdim=True).sqrt()
        return (self.locs[:, None] + z @ self.roots.mT)[parts, torch.arange(count)]

    def log_prob(self, points: Tensor) -> Tensor:
        """Up to a constant."""
        return self._joint(points).logsumexp(0)

    def _joint(self, points: Tensor) -> Tensor:
        z = torch.linalg.solve_triangular(self.roots, (points - self.locs[:, None]).mT, upper=False)
        heights = self.shares.log() - self.roots.diagonal(0, 1, 2).log().sum(1)
        power = (_FREEDOM + points.shape[1]) / 2
        return heights[:, None] - power * (z.square().sum(1) / _FREEDOM).log1p()
