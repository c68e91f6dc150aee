"""Normalising constants and their ratios, from draws."""

from __future__ import annotations

import math
from typing import NamedTuple

import scipy  # which loads its submodules on first use
import torch
from torch import Tensor

from bayes_cl.models import Density
from bayes_cl.posteriors import Full, Gaussian, Particles, Posterior

_DRAWS = 512  # on each side of a bridge
_PAIRS = 32  # of mirrored draws, from a Gaussian that is itself the posterior


class Estimate(NamedTuple):
    """A logarithm, and its Monte Carlo standard error."""

    value: float
    error: float

    def __sub__(self, other: Estimate) -> Estimate:
        return Estimate(self.value - other.value, math.hypot(self.error, other.error))


def average(log_weights: Tensor) -> Estimate:
    """log mean w, from independent weights (S,)."""
    log_weights = _numbers(log_weights)
    count = len(log_weights)
    shares = log_weights.softmax(0).nan_to_num()
    error = float((shares.square().sum() - 1 / count).clamp_min(0).sqrt())
    return Estimate(float(log_weights.logsumexp(0)) - math.log(count), error)


def bridge(below: Tensor, above: Tensor) -> Estimate:
    """log Z₁/Z₀, from r = log f₁/f₀ at S draws of f₀ and at S of f₁ (Bennett, 1976).

    It is the c for which Σ₀ σ(r − c) = Σ₁ σ(c − r). Its error is large if the two hardly overlap.
    """
    below, above = _numbers(below), _numbers(above)
    both = torch.cat([below, above])
    if not (below.isfinite().any() and above.isfinite().any()):
        return Estimate(-math.inf, math.inf)

    def balance(c: float) -> float:
        up, down = (torch.nn.functional.logsigmoid(r).logsumexp(0) for r in (below - c, c - above))
        return float(up - down)

    low, high = map(float, both[both.isfinite()].aminmax())
    value = scipy.optimize.brentq(balance, low - 50, high + 50, xtol=1e-6, maxiter=2000)
    overlap = ((both - value).sigmoid() * (value - both).sigmoid()).sum()
    return Estimate(value, float((1 / overlap - 2 / len(below)).clamp_min(0).sqrt()))


@torch.no_grad()
def normaliser(density: Density, belief: Posterior, widening: float = 1.0) -> Estimate:
    """log ∫ density, with the help of a belief over whole sites that is near it.

    Args:
        widening: of the belief's variance. At 1, particles are taken to be the density's own draws.
    """
    layout, growth = density.layout, density.model.growth
    if isinstance(belief, Gaussian):
        return _by_mirrored_draws(density, belief)
    flat = layout.flatten(growth.split(belief.take(torch.arange(len(belief)))))
    # A Gaussian lies too near to the draws that it was fitted to, so the bridge takes the others.
    fitted, spare = (
        Particles(layout.unflatten(own), log_weights)
        for own, log_weights in zip(flat.chunk(2), belief.log_weights.chunk(2), strict=True)
    )
    near = fitted.gaussian(full=fitted.suffice).forget(1 / widening, Gaussian())
    sides = [near, spare if widening == 1 else near]
    flat = torch.cat([layout.flatten(side.sample(_DRAWS)) for side in sides])
    ratios = density.log_prob(flat).double() - near.log_prob(layout.unflatten(flat))
    return bridge(*ratios.chunk(2)) if widening == 1 else average(ratios)


def _by_mirrored_draws(density: Density, belief: Gaussian) -> Estimate:
    layout, growth = density.layout, density.model.growth
    near = belief.split(growth.join(layout.unflatten(torch.empty(layout.size))))[0]
    loc = layout.flatten(growth.split(near.loc))
    if near.structure == "full":
        moves = layout.flatten(growth.split(near.sample(_PAIRS))) - loc
        own = near.log_prob(growth.join(layout.unflatten(loc + moves)))
    else:  # without its correlations, the weights might have no variance
        near = Gaussian.from_flat(layout, loc, Full(density.curvature(loc).dense()).repaired()[0])
        moves = layout.flatten(near.sample(_PAIRS)) - loc
        own = near.log_prob(layout.unflatten(loc + moves))
    ratios = density.log_prob(torch.cat([loc + moves, loc - moves])).double().view(2, -1) - own
    return average(_numbers(ratios).logsumexp(0) - math.log(2))


def _numbers(logs: Tensor) -> Tensor:
    return logs.double().cpu().nan_to_num(-math.inf, -math.inf, -math.inf)
