"""Where the posterior has been: quantiles of each entry, after a bounded number of updates."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from bayes_cl.models.base import SMALL
from bayes_cl.posteriors import Particles, Posterior, Sites

LEVELS = (0.05, 0.5, 0.95)
MOST_SITES = 64
_MOST = 64  # snapshots
_LEVELS = torch.tensor(LEVELS, dtype=torch.float64)
_SDS = torch.special.ndtri(_LEVELS)[:, None]  # of a Gaussian's quantiles, from its mean


@dataclass(frozen=True, eq=False)
class Track:
    """Snapshots at evenly spaced updates. When they are too many, every other one goes.

    Attributes:
        updates: their places in the history.
        quantiles: {site: (snapshots, levels, *shape)}, in unconstrained space, and NaN for an entry
            that had not yet arrived.
    """

    updates: tuple[int, ...] = ()
    quantiles: Sites = field(default_factory=dict)

    def then(self, update: int, posterior: Posterior) -> Track:
        """Once `history[update]` has led to this posterior. Most updates cost nothing."""
        stride = 2 ** (update // _MOST).bit_length()
        return self if update % stride else self.with_snapshot(update, posterior, stride)

    def with_snapshot(self, update: int, posterior: Posterior, stride: int = 1) -> Track:
        if not is_tracked(posterior):
            return self
        kept = [
            place for place, one in enumerate(self.updates) if one < update and not one % stride
        ]
        quantiles = {}
        for name, latest in _quantiles(posterior).items():
            old = self.quantiles.get(name)
            if old is not None and old.shape == (len(kept), *latest.shape):  # nearly always
                quantiles[name] = torch.cat([old.to(latest), latest[None]])
                continue
            quantiles[name] = whole = latest.new_full((len(kept) + 1, *latest.shape), torch.nan)
            whole[-1] = latest
            if old is not None and old.dim() == whole.dim():
                corner = tuple(map(slice, map(min, old.shape[1:], latest.shape)))
                whole[:-1, *corner] = old[kept][:, *corner]
        return Track((*(self.updates[place] for place in kept), update), quantiles)


def is_tracked(posterior: Posterior) -> bool:
    """With more sites, as with many heads, a snapshot would cost more than an update of a few."""
    return 0 < len(posterior.layout) <= MOST_SITES and posterior.layout.size <= SMALL


def _quantiles(posterior: Posterior) -> Sites:
    """{site: (levels, *shape)}."""
    layout = posterior.layout
    if isinstance(posterior, Particles):
        draws = layout.flatten(posterior.take(torch.arange(len(posterior))))
        return layout.unflatten(_weighted(draws, posterior.weights, _LEVELS))
    mean, variance = map(layout.flatten, (posterior.mean, posterior.variance))
    return layout.unflatten(mean + _SDS.to(mean) * variance.sqrt())


def _weighted(draws: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
    """(levels, D), of draws (S, D)."""
    ordered, order = draws.T.contiguous().sort()
    shares = weights.to(draws.device, torch.float64)[order].cumsum(1)
    return ordered.gather(1, torch.searchsorted(shares, levels.to(shares).repeat(len(order), 1))).T
