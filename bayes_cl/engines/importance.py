"""Adaptive importance sampling from a Student-t, for a posterior that is near one Gaussian.

The proposal starts as the Laplace approximation, and moves towards the weighted draws' moments.
Its result stands only if Pareto k̂ and the effective sample size both say so.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from bayes_cl.models import Density

_FREEDOM = 6  # tails this heavy cover a skewed scale, and cost a Gaussian under two thirds
_BATCH = 1024  # draws. With one shape, a JAX model compiles once.
_MOST_ADAPTATIONS = 4
_GOOD_SHARE = 0.5  # of effective draws, at which the proposal is left as it is
_LEAST_SHARE = 0.08  # below this, chains are the cheaper way
_MOST_K = 0.5  # below this the weights have a variance


class Weighed(NamedTuple):
    draws: Tensor  # (S, size)
    log_weights: Tensor  # (S,)

    @property
    def ess(self) -> float:
        return float((1 / self.log_weights.softmax(0).square().sum()).nan_to_num())

    @property
    def share(self) -> float:
        return self.ess / len(self.draws)


class _StudentT(NamedTuple):
    loc: Tensor  # (size,)
    root: Tensor  # (size, size), of the scale matrix

    def weigh(self, density: Density, like: Tensor) -> Weighed:
        """One batch, in mirrored pairs. The weights lack a constant that batches share."""
        size = len(self.loc)
        normal = torch.randn(_BATCH // 2, size + _FREEDOM).to(self.loc)
        half = normal[:, :size] / normal[:, size:].square().mean(1, keepdim=True).sqrt()
        z = torch.cat([half, -half])
        draws = (self.loc + z @ self.root.T).to(like)
        log_proposal = -(_FREEDOM + size) / 2 * (z.square().sum(1) / _FREEDOM).log1p()
        log_ratios = density.log_prob(draws).double() - log_proposal
        return Weighed(draws, log_ratios.nan_to_num(-math.inf, -math.inf, -math.inf))

    def towards(self, weighed: Weighed) -> _StudentT:
        """Only as far as the draws are enough for a mean, and for a covariance."""
        size = len(self.loc)
        weights = weighed.log_weights.softmax(0)
        z = torch.linalg.solve(self.root, (weighed.draws - self.loc).T).T
        mean = weights @ z
        covariance = (z - mean).T @ (weights[:, None] * (z - mean))
        trust = weighed.ess / (weighed.ess + size**2)
        scale = torch.lerp(torch.eye(size).to(z), covariance, trust)
        shift = weighed.ess / (weighed.ess + size) * mean
        return _StudentT(self.loc + self.root @ shift, self.root @ torch.linalg.cholesky(scale))


@torch.no_grad()
def importance_sample(
    density: Density, mode: Tensor, root: Tensor, ess: float
) -> tuple[Weighed, float] | None:
    """Draws with this ESS, and their k̂; or None. root·rootᵀ is the covariance at the mode."""
    proposal = _StudentT(mode.double(), root.double())
    batch = proposal.weigh(density, mode)
    for _ in range(_MOST_ADAPTATIONS):
        if batch.share > _GOOD_SHARE or batch.ess < 2:
            break
        proposal = proposal.towards(batch)
        batch = proposal.weigh(density, mode)
    while batch.ess < ess:
        if batch.share < _LEAST_SHARE:
            return None
        batch = Weighed(*map(torch.cat, zip(batch, proposal.weigh(density, mode), strict=True)))
    k = pareto_k(batch.log_weights.cpu())
    return (batch, k) if k < _MOST_K else None


def pareto_k(log_ratios: ArrayLike) -> float:
    """k̂ of S importance ratios log p(θₛ) − log q(θₛ), with θₛ ~ q (Vehtari et al., 2024).

    Above 0.7, q misses mass that p has. Ratios without a tail, as when q is p, give −∞.
    """
    ratios = torch.tensor(np.asarray(log_ratios), dtype=torch.float64).flatten()
    ratios = ratios.nan_to_num(-math.inf, math.inf, -math.inf).sort().values
    if not ratios[-1].isfinite():
        return math.inf
    count = math.ceil(min(len(ratios) / 5, 3 * math.sqrt(len(ratios))))
    tail = (ratios[-count - 1 :] - ratios[-1]).clamp_min(-700).exp()  # which must not underflow
    if tail[0] > 0.99:  # what is left is rounding error, to which any k̂ might be fitted
        return -math.inf
    try:
        k = fit_generalized_pareto(tail[1:] - tail[0])[0]
    except ZeroDivisionError:  # a few ratios hold all the weight
        return math.inf
    return math.inf if math.isnan(k) else k
