"""Supports and draws of Pyro's distributions, with the gaps that some of them leave filled."""

from __future__ import annotations

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to, constraints

from bayes_cl.models.programs.call import Shape


def support(fn: Any) -> Any:
    try:
        declared = fn.support
    except NotImplementedError:
        declared = None
    return declared or constraints.independent(constraints.real, len(fn.event_shape))


def bijection(support: Any) -> Any:
    """torch has none for a mixture, though its components may all have one support."""
    if isinstance(support, constraints.MixtureSameFamilyConstraint):
        support = entry = support.base_constraint
        entry = getattr(entry, "base_constraint", entry)
        if any(isinstance(bound, Tensor) for bound in vars(entry).values()):
            raise NotImplementedError
    return biject_to(support)


def feasible(support: Any, value: Tensor) -> Tensor:
    """An event that is safe to evaluate in place of `value`'s, if one is known."""
    zeros = value.new_zeros(value.shape[value.dim() - support.event_dim :])
    if support.is_discrete:
        return zeros
    try:
        transform = bijection(support)
    except NotImplementedError:
        return value.detach().nan_to_num(1.0)
    return transform(zeros.new_zeros(transform.inverse_shape(zeros.shape))).detach()


def has_sampler(fn: Any) -> bool:
    own = type(fn).sample is not Distribution.sample or type(fn).rsample is not Distribution.rsample
    return own and not isinstance(fn, dist.ImproperUniform)


def draw(fn: Any, shape: Shape, count: Shape = ()) -> Tensor:
    if isinstance(fn, dist.DirichletMultinomial):  # its own sampler needs equal totals
        probs = dist.Dirichlet(fn.concentration).expand((*count, *shape)).sample()
        return _multinomial(fn.total_count.to(probs).expand(probs.shape[:-1]), probs)
    if fn.batch_shape != shape:
        try:
            fn = fn.expand(shape)
        except NotImplementedError:
            fn = dist.ExpandedDistribution(fn, shape)
    if count and fn.batch_shape and isinstance(fn, _ONE_AT_A_TIME):
        return torch.stack([draw(fn, shape, count[1:]) for _ in range(count[0])])
    return fn.sample(count)


# With a batch, their samplers fail on a `sample_shape`, or put it last.
_ONE_AT_A_TIME = (
    dist.MixtureOfDiagNormals,
    dist.MixtureOfDiagNormalsSharedCovariance,
    dist.TruncatedPolyaGamma,
)


def _multinomial(totals: Tensor, probs: Tensor) -> Tensor:
    """Each class takes a binomial share of the trials that the earlier ones have left."""
    shares = (probs / probs.flip(-1).cumsum(-1).flip(-1)).nan_to_num(1.0)
    counts = []
    for share in shares.unbind(-1):
        counts.append(torch.binomial(totals, share))
        totals = totals - counts[-1]
    return torch.stack(counts, -1)
