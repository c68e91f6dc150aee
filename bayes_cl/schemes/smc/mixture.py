"""A mixture of Student-t's that is fitted to particles, and proposes their next places."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.posteriors import Full

_MOST_PARTS = 6
_ROUNDS = 12
_WIDER = 3.0
_FREEDOM = 12  # tails this heavy reach the stragglers, and cost a Gaussian little


class Mixture(NamedTuple):
    shares: Tensor  # (K,)
    locs: Tensor  # (K, size)
    roots: Tensor  # (K, size, size), lower triangular

    @classmethod
    def fitted(cls, points: Tensor, defensive: float) -> Mixture:
        """By EM, with as many parts as have four points for each of their numbers.

        One more, with the share `defensive`, is wide, and finds mass that the points have lost.
        """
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
        wide = 1 + _WIDER / size**0.5
        return cls(
            torch.cat([(1 - defensive) * own.shares, own.shares.new_tensor([defensive])]),
            torch.cat([own.locs, points.mean(0, keepdim=True)]),
            torch.cat([own.roots, wide * roots[:1]]),
        )

    def proposed(self, points: Tensor, reach: float) -> tuple[Tensor, Tensor]:
        """New places, and log q(the old) − log q(the new). A `reach` of 1 makes them independent.

        Otherwise each point draws the Gaussian that it came from, and takes a Crank–Nicolson step
        in that, which leaves q as it is (Cotter et al., 2013).
        """
        (count, size), joint = points.shape, self._joint(points)
        is_fresh = reach == 1
        odds = self.shares.expand(count, -1) if is_fresh else joint.softmax(0).T
        own = torch.multinomial(odds, 1)[:, 0], torch.arange(count)
        z = self._whitened(points)[own[0], :, own[1]]
        spread = _FREEDOM + (0 if is_fresh else z.square().sum(1, keepdim=True))
        chi = torch.randn(count, _FREEDOM + (0 if is_fresh else size)).to(z).square()
        noise = torch.randn_like(z) * (spread / chi.sum(1, keepdim=True)).sqrt()
        z = (1 - reach**2) ** 0.5 * z + reach * noise
        moved = (self.locs[:, None] + z @ self.roots.mT)[own]
        return moved, joint.logsumexp(0) - self._joint(moved).logsumexp(0)

    def _whitened(self, points: Tensor) -> Tensor:
        """(K, size, S)."""
        gaps = (points - self.locs[:, None]).mT
        return torch.linalg.solve_triangular(self.roots, gaps, upper=False)

    def _joint(self, points: Tensor) -> Tensor:
        """(K, S), up to a constant."""
        heights = self.shares.log() - self.roots.diagonal(0, 1, 2).log().sum(1)
        distances = self._whitened(points).square().sum(1)
        return heights[:, None] - (_FREEDOM + points.shape[1]) / 2 * (distances / _FREEDOM).log1p()
