"""The Gaussian N(μ, RRᵀ) with the highest ELBO, by Newton's steps on averages over a few points.

At θ = μ + Rz, let b be the mean gradient in z, and P minus its regression on z. Then

    μ ← μ + R P⁻¹ b,    R ← R P^(−½).

The points are mirrored and whitened, which makes averages of cubics exact. Unlike a mode, this
Gaussian exists for a hierarchy too, and lies where the mass is. It needs no Hessian.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.engines.newton import Look, climb
from bayes_cl.models import Density
from bayes_cl.models.density.engine import TORCH

_LEAST_PAIRS = 16
_FAR = 1e6  # stands for any greater gradient, and for one that is no number
_MOST_LOOKS = 60
_ENOUGH = 0.05  # a gain at which importance weights would hardly see another step
_MOST_WIDENING = 4.0  # of an sd, in one step


class Fit(NamedTuple):
    loc: Tensor  # (size,)
    root: Tensor  # (size, size)
    elbo: float  # less a constant; −∞ if some point at the start is impossible


def fit_gaussian(density: Density, loc: Tensor, root: Tensor) -> Fit:
    """A climb from this Gaussian. The result is in float64."""
    pairs = max(len(loc), _LEAST_PAIRS)
    half = math.sqrt(pairs) * torch.linalg.qr(torch.randn(pairs, len(loc)).to(loc).double()).Q
    z = torch.cat([half, -half])

    def look(both: Tensor, best: Look) -> Look:
        """`both` is μ, on top of Rᵀ."""
        centre, axes = both[0], both[1:]
        values, gradients = density.value_and_grad((centre + z @ axes).to(loc))
        gradients = gradients.double() @ axes.T
        precision = -(z.T @ gradients + gradients.T @ z) / (2 * len(z))
        if not precision.isfinite().all():
            return Look.before(TORCH, both[0], None)
        curvatures, vectors = torch.linalg.eigh(precision)
        slopes = gradients.mean(0) @ vectors
        steps = slopes / curvatures.abs().clamp_min(_MOST_WIDENING**-4)
        scales = curvatures.clamp_min(_MOST_WIDENING**-2).rsqrt()
        step = torch.cat([steps[None], vectors * (scales - 1)]) @ (vectors.T @ axes)
        gain = slopes @ steps + 2 * scales.log().square().sum()
        value = values.double().mean() + axes.slogdet()[1]
        return Look(both, value, step, gain, 0, False, gain < _ENOUGH, None)

    start = torch.cat([loc[None], root.T]).double()
    first = Look.before(TORCH, start[0], None)._replace(point=start)
    found = climb(TORCH, look, first, _MOST_LOOKS)
    both = found.point + found.step * found.last
    return Fit(both[0], both[1:].T, float(found.value))


def misfit(density: Density, fit: Fit, like: Tensor, draws: int) -> Tensor:
    """N (size, size), the covariance of the part of the gradient in z that the Gaussian lacks.

    By Louis's identity the density's own covariance in z is about (I − N)⁻¹. So N shows a funnel or
    a bend from near the centre, where importance weights would need draws far out in it.
    """
    size = len(fit.loc)
    count = 2 * max(size, _LEAST_PAIRS)  # at once, as in the climb, whose compilation serves
    z = torch.randn(count * math.ceil(draws / count), size).to(fit.loc)
    parts = (fit.loc + z @ fit.root.T).to(like).split(count)
    rest = torch.cat([density.value_and_grad(part)[1] for part in parts]).double() @ fit.root + z
    rest = rest.nan_to_num(_FAR).clamp(-_FAR, _FAR)
    return rest.T @ rest / len(z)
