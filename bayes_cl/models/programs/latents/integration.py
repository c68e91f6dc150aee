"""Integrating each row's latents out, around its Gaussian factor q.

    p(row | θ) = E_q [p(row, z | θ) / q(z | θ)]

The expectation is by Gauss–Hermite quadrature to fit θ, and by importance sampling to predict.
The nodes are held still as θ varies, which by Fisher's identity gives the right gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayes_cl.errors import Doubt
from bayes_cl.models.base import Moments
from bayes_cl.models.density.engine import Array
from bayes_cl.models.programs.latents.rows import RowJoint
from bayes_cl.models.programs.runner import Read

_NODES_AN_AXIS = {1: 15, 2: 5, 3: 4, 4: 3}  # by the number of a row's latents
_CANDIDATES = 16  # draws of a factor, from which one is resampled
_REPEATS = 4  # draws of the latents for each θ, which tell their spread from that of θ
_CHECKING_DRAWS = 1024


def by_quadrature(joint: Any) -> Array:
    """(S, N): log p(row | θ). It is exact if the latents are Gaussian given the row and θ."""
    factors = joint.factors()
    engine = joint.engine
    nodes, log_weights = (
        engine.array(one.numpy(), factors.loc) for one in _rule(joint.layout.size)
    )
    terms = factors.log_weights(joint, factors.for_all(nodes))
    return engine.logsumexp(terms + factors.for_all(log_weights[:, None])[..., 0], 0)


def by_one_draw(joint: RowJoint) -> Tensor:
    """(S, N): the logarithm of an unbiased estimate of p(row | θ)."""
    factors = joint.factors()
    return factors.log_weights(joint, torch.randn_like(factors.loc)[None])[0]


def with_drawn_latents(read: Read, joint: RowJoint) -> Any:
    """`read` with each row's latents drawn, given the sites that the call gives."""
    if not joint.call.given:
        return joint.read(read, None)
    factors = joint.factors()
    noise = torch.randn(_CANDIDATES, *factors.loc.shape).to(factors.loc)
    log_weights = factors.log_weights(joint, noise)
    picks = (log_weights - torch.empty_like(log_weights).exponential_().log()).argmax(0)
    return joint.read(read, factors.at(noise.take_along_dim(picks[None, ..., None], 0))[0])


def moments(given_a_draw: Callable[[], Moments]) -> Moments:
    """Moments given θ alone. The latents' spread is noise: it would remain if θ were known."""
    each = [given_a_draw() for _ in range(_REPEATS)]
    between, mean = torch.var_mean(torch.stack([one.mean for one in each]), 0)
    noise = torch.stack([one.noise for one in each]).mean(0) + between
    probs = [one.probs for one in each if one.probs is not None]
    average = torch.stack(probs).mean(0) if probs else None
    return Moments(mean, noise, average, spread=-between.mean(0) / _REPEATS)


@torch.no_grad()
def doubts(joint: RowJoint) -> tuple[str, ...]:
    """A warning if importance sampling, half of it from far wider factors, disagrees."""
    factors = joint.factors()
    wider = 5.0
    noise = torch.randn(_CHECKING_DRAWS, *factors.loc.shape).to(factors.loc)
    noise[::2] *= wider
    squares = noise.square().sum(-1)
    log_ratio = squares * (1 - wider**-2) / 2 - joint.layout.size * math.log(wider)
    log_mixture = torch.nn.functional.softplus(log_ratio) - math.log(2)  # over the factor's density
    terms = (factors.log_weights(joint, noise) - log_mixture).nan_to_num(-math.inf)
    sampled = terms.logsumexp(0) - math.log(_CHECKING_DRAWS)
    error = terms.softmax(0).square().sum(0).sqrt()
    gaps = (sampled - by_quadrature(joint)).abs()
    wrong = gaps > 0.05 + 3 * error
    if wrong.float().mean() <= 0.05:
        return ()
    gap = float(gaps[wrong].mean())
    text = (
        f"the latents {', '.join(joint.layout)} are far from Gaussian given their rows: the "
        f"integral over them is off by {gap:.2g} nats in "
        f"{float(wrong.float().mean()):.0%} of the rows that were tried. Try bcl.Learner(model)"
    )
    return (Doubt(text, "rough integral", next(iter(joint.layout)), gap / 0.05),)


@cache
def _rule(size: int) -> tuple[Tensor, Tensor]:
    """Nodes (K, d) and log weights (K,) for an expectation under N(0, I)."""
    if size in _NODES_AN_AXIS:
        nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES_AN_AXIS[size])
        grid = torch.tensor(list(product(nodes, repeat=size)))
        log_weights = torch.tensor(list(product(np.log(weights), repeat=size))).sum(1)
        return grid, log_weights.log_softmax(0)
    # A grid would be too large. These points have the right moments up to the third.
    pairs = max(32, 2 * size)
    normal = torch.randn(pairs, size, generator=torch.Generator().manual_seed(0))
    half = math.sqrt(pairs) * torch.linalg.qr(normal.double()).Q
    return torch.cat([half, -half]), torch.zeros(2 * pairs).double().log_softmax(0)
