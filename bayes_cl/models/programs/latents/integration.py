"""Integrating each row's latents out, around its Gaussian factor q.

    p(row | θ) = E_q [p(row, z | θ) / q(z | θ)]

The expectation is by Gauss–Hermite quadrature to fit θ, and by importance sampling to predict.
The nodes are held still as θ varies, which by Fisher's identity gives the right gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayes_cl.errors import Doubt
from bayes_cl.models.base import Model, Moments, require_dense
from bayes_cl.models.programs.latents.factors import fit_factors
from bayes_cl.models.programs.latents.rows import RowJoint
from bayes_cl.models.programs.runner import Read
from bayes_cl.models.target import Target
from bayes_cl.posteriors import Block, Diagonal, Full, Gaussian, Layout, Sites
from bayes_cl.task import Task, count_rows

_NODES_AN_AXIS = {1: 15, 2: 5, 3: 4, 4: 3}  # by the number of a row's latents
_CANDIDATES = 16  # draws of a factor, from which one is resampled
_REPEATS = 4  # draws of the latents for each θ, which tell their spread from that of θ
_CHECKING_DRAWS = 1024


def by_quadrature(joint: RowJoint) -> Tensor:
    """(S, N): log p(row | θ). It is exact if the latents are Gaussian given the row and θ."""
    factors = fit_factors(joint)
    nodes, log_weights = (part.to(factors.loc) for part in _rule(joint.layout.size))
    terms = factors.log_weights(joint, nodes[:, None, None])
    return (terms + log_weights[:, None, None]).logsumexp(0)


def by_one_draw(joint: RowJoint) -> Tensor:
    """(S, N): the logarithm of an unbiased estimate of p(row | θ)."""
    factors = fit_factors(joint)
    return factors.log_weights(joint, torch.randn_like(factors.loc)[None])[0]


def with_drawn_latents(read: Read, joint: RowJoint) -> Any:
    """`read` with each row's latents drawn, given the sites that the call gives."""
    if not joint.call.given:
        return joint.read(read, None)
    factors = fit_factors(joint)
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


def curvature(model: Model, point: Sites, tasks: Sequence[Task], structure: str) -> list[Block]:
    """Minus the Hessian of the integrated log-likelihood, by central differences of its gradient.

    A first pass finds the scale on which one row's likelihood varies, and so the step.
    """
    layout = Layout({name: value.shape for name, value in point.items()})
    require_dense(layout.size)
    at = layout.flatten(point)
    unit = {name: torch.ones_like(value) for name, value in point.items()}
    likelihood = Target(model, Gaussian.from_diagonal(point, unit), tasks)

    def differenced(steps: Tensor) -> Tensor:
        below = at - torch.diag(steps)
        above = at + torch.diag(steps)
        slopes = likelihood.value_and_grad(torch.cat([below, above]), with_prior=False)[1].double()
        return (slopes[: len(at)] - slopes[len(at) :]) / (above - below).diagonal()[:, None]

    share = torch.finfo(at.dtype).eps ** (1 / 4)
    size = 1 + at.abs()
    rough = differenced(share / 10 * size).diagonal().abs().nan_to_num(math.inf).to(at)
    scale = (count_rows(tasks) / rough).sqrt()
    matrix = differenced((share * scale).clamp(share**3 * size, 2 * share * size))
    matrix = (matrix + matrix.T) / 2
    precision = Full(matrix) if structure == "full" else Diagonal(matrix.diagonal().to(at))
    return [Block(tuple(point), precision)]


@torch.no_grad()
def doubts(joint: RowJoint) -> tuple[str, ...]:
    """A warning if importance sampling, half of it from far wider factors, disagrees."""
    factors = fit_factors(joint)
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
        f"{float(wrong.float().mean()):.0%} of the rows that were tried. Try bcl.NUTS()"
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
