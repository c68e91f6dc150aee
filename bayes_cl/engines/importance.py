"""Adaptive importance sampling from Student-ts, for a posterior that is near one Gaussian.

The proposal starts at a fitted Gaussian, and moves towards the weighted draws' moments.
Every draw is weighed against the mixture of all the proposals (Cornuet et al., 2012), so none is
wasted, and a tail that one batch has found is not lost. The result stands only if the Gaussian's
misfit, Pareto k̂ and the effective sample sizes all say so.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from bayes_cl.engines.cubature import fit_gaussian, misfit
from bayes_cl.engines.nuts.launch import NEGLIGIBLE
from bayes_cl.models import Density

_LEAST_FREEDOM = 6  # tails this heavy cover a skewed scale
_BATCH = 1024  # draws. With one shape, a JAX model compiles once.
_NARROW = 0.25  # a climb that began wide would pass over the modes near its start
_APART = 2.0  # sds, beyond which two climbs have found different modes
_ADAPTATIONS = 5  # batches, after which the rate of effective draws must be enough
_JUDGED = 256  # draws that measure the misfit
_MOST_MISFIT = 0.5  # beyond it, a funnel or a bend has mass where no draw goes
_FOLLOWED = 20  # misfit × values, up to which adapting still finds that mass
_MOST_BATCHES = 16  # beyond them chains are cheaper, and a pass may be luck
_MOST_K = 0.5  # below this the weights have a variance


class Weighed(NamedTuple):
    draws: Tensor  # (S, size)
    log_weights: Tensor  # (S,)

    @property
    def ess(self) -> float:
        return float((1 / self.log_weights.softmax(0).square().sum()).nan_to_num())

    @property
    def least_ess(self) -> float:
        """Also for each entry's mean, and twice that for its sd: tails may hold heavy weights."""
        weights = self.log_weights.softmax(0)
        squares = (self.draws - weights @ self.draws).square()
        squares = squares / (weights @ squares)
        errors = weights.square() @ torch.cat([squares, (squares - 1).square() / 4], 1)
        return min(self.ess, float((1 / errors.max()).nan_to_num()))


class _StudentT(NamedTuple):
    loc: Tensor  # (size,)
    root: Tensor  # (size, size), of the scale matrix

    @property
    def freedom(self) -> int:
        """With fewer, most draws would miss the thin shell in which a Gaussian's mass lies."""
        return max(_LEAST_FREEDOM, len(self.loc) // 2)

    def sample(self) -> Tensor:
        """One batch, whose second half mirrors the first."""
        size = len(self.loc)
        normal = torch.randn(_BATCH // 2, size + self.freedom).to(self.loc)
        half = normal[:, :size] / normal[:, size:].square().mean(1, keepdim=True).sqrt()
        return self.loc + torch.cat([half, -half]) @ self.root.T

    def whiten(self, draws: Tensor) -> Tensor:
        return torch.linalg.solve(self.root, (draws - self.loc).T).T

    def log_prob(self, draws: Tensor) -> Tensor:
        """Less a constant that all the proposals share."""
        tail = (self.whiten(draws).square().sum(1) / self.freedom).log1p()
        return -(self.freedom + len(self.loc)) / 2 * tail - self.root.slogdet()[1]

    def towards(self, weighed: Weighed) -> _StudentT:
        """Only as far as the draws are enough for a mean, and for a covariance."""
        size, ess = len(self.loc), weighed.ess
        weights = weighed.log_weights.softmax(0)
        z = self.whiten(weighed.draws)
        mean = weights @ z
        covariance = (z - mean).T @ (weights[:, None] * (z - mean))
        scale = torch.lerp(torch.eye(size).to(z), covariance, ess / (ess + size**2))
        shift = ess / (ess + size) * mean
        return _StudentT(self.loc + self.root @ shift, self.root @ torch.linalg.cholesky(scale))


@torch.no_grad()
def importance_sample(
    density: Density, starts: Tensor, root: Tensor, ess: float
) -> tuple[Weighed, float] | None:
    """Draws with this ESS, and their k̂; or None.

    Gaussians with this root climb from the starts (K, size), and must meet: the weights would not
    show a mode that the proposal misses.
    """
    fits = [fit_gaussian(density, start, _NARROW * root) for start in starts]
    best = max(fits, key=lambda fit: fit.elbo)
    rivals = [fit.loc for fit in fits if fit.elbo > best.elbo - NEGLIGIBLE]
    if not rivals or any(
        torch.linalg.solve(best.root, one - best.loc).norm() > _APART for one in rivals
    ):
        return None
    most = max(_MOST_MISFIT, _FOLLOWED / len(best.loc))
    values, vectors = torch.linalg.eigh(misfit(density, best, starts, _JUDGED))
    if most < values[-1] < 4 * most:  # one far draw can do that
        values, vectors = torch.linalg.eigh(misfit(density, best, starts, 8 * _JUDGED))
    if values[-1] > most:
        return None
    widening = (1 + values + values**2).clamp_max(3).sqrt()
    proposal = _StudentT(best.loc, best.root @ vectors * widening)
    proposals: list[_StudentT] = []
    draws, log_probs, log_mixture = best.root[:0], best.loc[:0], best.loc[:0]
    for count in range(1, _MOST_BATCHES + 1):
        batch = proposal.sample().to(starts)
        own = density.log_prob(batch).double().nan_to_num(-math.inf, -math.inf, -math.inf)
        proposals.append(proposal)
        mixed = torch.stack([one.log_prob(batch) for one in proposals]).logsumexp(0)
        log_mixture = torch.cat([log_mixture.logaddexp(proposal.log_prob(draws)), mixed])
        draws, log_probs = torch.cat([draws, batch]), torch.cat([log_probs, own])
        weighed = Weighed(draws, log_probs - log_mixture)
        if weighed.least_ess >= ess and (k := pareto_k(weighed.log_weights.cpu())) < _MOST_K:
            return weighed._replace(draws=draws.to(starts)), k
        if weighed.ess < (ess * count / _MOST_BATCHES if count > _ADAPTATIONS else 1):
            return None
        proposal = proposal.towards(weighed)
    return None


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
