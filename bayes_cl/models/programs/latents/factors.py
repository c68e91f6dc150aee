"""A Gaussian factor q(zₙ | θ) = N(m, RRᵀ) for each row's latents, under each draw of θ.

It maximises the row's ELBO, E_q f + log det R with f = log p(row, z | θ), by natural-gradient steps
(Khan and Lin, 2017). In the factor's own units, with g = E_q ∇f and H = −E_q ∇²f,

    precision ← (1 − ρ)·I + ρ·H,    m ← m + ρ·precision⁻¹·g

Both come from gradients at 2d points, so one step is exact if z is Gaussian given the row and θ.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.models.programs.latents.rows import RowJoint

_MOST_STEPS = 60
_SETTLED = 1e-2  # the squared size of a step that is not worth taking: weights correct the rest


class Factors(NamedTuple):
    loc: Tensor  # (S, N, d)
    root: Tensor  # (S, N, d, d), upper triangular

    def at(self, noise: Tensor) -> Tensor:
        """m + R·ε, for ε that broadcasts to (K, S, N, d)."""
        return self.loc + (self.root * noise[..., None, :]).sum(-1)

    def log_volume(self) -> Tensor:
        return self.root.diagonal(dim1=-2, dim2=-1).log().sum(-1)

    def log_weights(self, joint: RowJoint, noise: Tensor) -> Tensor:
        """(K, S, N): log p(row, z | θ) − log q(z | θ) at z = m + R·ε."""
        log_normal = -(noise.square() + math.log(2 * math.pi)).sum(-1) / 2
        return joint(self.at(noise)) + self.log_volume() - log_normal


class _Expectations(NamedTuple):
    elbo: Tensor  # (S, N)
    gradient: Tensor  # g
    hessian: Tensor  # H


@torch.no_grad()
def fit_factors(joint: RowJoint) -> Factors:
    """Each factor has its own ρ, which shrinks when a step would lower its ELBO."""
    joint = joint.detached()
    loc = joint.zeros()
    identity = torch.eye(loc.shape[-1]).to(loc)
    factors = Factors(loc, identity.expand(*loc.shape, -1))
    found = _expectations(joint, factors)
    rate = torch.ones_like(found.elbo)
    for _ in range(_MOST_STEPS):
        change = rate[..., None, None] * (found.hessian - identity)
        lower, failed = torch.linalg.cholesky_ex(identity + change)
        narrowing = torch.linalg.solve_triangular(lower.mT, identity, upper=True)
        pull = rate[..., None, None] * narrowing.mT @ found.gradient[..., None]
        size = pull.square().sum((-2, -1)) + change.square().sum((-2, -1))
        moving = found.elbo.isfinite() & ((size > _SETTLED) | (failed > 0))
        if not moving.any():
            break
        root = factors.root @ narrowing
        trial = Factors(factors.loc + (root @ pull)[..., 0], root)
        trial = Factors(*_where(moving & (failed == 0), trial, factors))
        there = _expectations(joint, trial)
        better = (there.elbo >= found.elbo) & (failed == 0)
        factors = Factors(*_where(better, trial, factors))
        found = _Expectations(*_where(better, there, found))
        rate = torch.where(better, 2 * rate, rate / 4).clamp_max(1)
    return factors


def _expectations(joint: RowJoint, factors: Factors) -> _Expectations:
    size = factors.loc.shape[-1]
    axes = math.sqrt(size) * torch.eye(size).to(factors.loc)
    z = factors.at(torch.cat([axes, -axes])[:, None, None]).requires_grad_()
    with torch.enable_grad():
        values = joint(z)
        gradients = torch.autograd.grad(values.sum(), z)[0]
    gradients = (gradients[..., None] * factors.root).sum(-2)
    hessian = (gradients[size:] - gradients[:size]).movedim(0, -1) / (2 * math.sqrt(size))
    elbo = values.detach().mean(0) + factors.log_volume()
    elbo = elbo.where(hessian.isfinite().all((-2, -1)), torch.nan)
    return _Expectations(elbo, gradients.mean(0), (hessian + hessian.mT) / 2)


def _where(chosen: Tensor, new: tuple[Tensor, ...], old: tuple[Tensor, ...]) -> list[Tensor]:
    return [
        torch.where(chosen[(..., *[None] * (one.dim() - 2))], one, other)
        for one, other in zip(new, old, strict=True)
    ]
