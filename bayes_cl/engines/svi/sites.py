"""A Gaussian over unconstrained values, as the distributions of a Pyro program's named sites."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import pyro.distributions as dist
import torch
from pyro.distributions import Distribution, constraints
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.distributions import ReshapeTransform, biject_to, kl_divergence, register_kl

from bayes_cl.errors import InputError
from bayes_cl.posteriors import Diagonal, Full, Gaussian, Kronecker, Sites

INITIAL_VARIANCE = 2.5e-3  # a new site starts narrow, so that the first gradients are not all noise


class Prior:
    """The prior of each site: `gaussian` where that covers it, and otherwise the declared one.

    `sites` holds the declared distributions, which also tell each site's support and event shape.
    """

    def __init__(self, gaussian: Gaussian, sites: dict[str, Distribution]) -> None:
        self.gaussian = gaussian
        self.sites = sites

    def conditional(self, name: str, given: Sites) -> Distribution:
        """q(θ_name | given). Over all the sites, in any order, these multiply to the joint."""
        if name not in self.gaussian.loc:
            return self.sites[name]
        block = self.gaussian.split([name])[0]
        declared = self.sites[name]
        shape = tuple(biject_to(declared.support).inverse_shape(declared.shape()))
        carried = block.layout[name]
        if shape[len(shape) - len(carried) :] != carried:  # particles may add leading dimensions
            raise InputError(
                f"site {name!r} has shape {shape}, but earlier it had {carried}; "
                "a site grows under Learner.update, but not in a Pyro model and guide"
            )
        if not self.is_correlated(name):
            return self.constrain(name, dist.Normal(block.loc[name], block.variance[name].sqrt()))
        known = self.unconstrain({site: given[site] for site in block.loc if site in given})
        if not known and isinstance(block.blocks[0].precision, Kronecker):
            return _LayerWeight(block)
        return _onto(declared.support, _conditional(block, name, known))

    def constrain(self, name: str, normal: dist.Normal) -> Distribution:
        """Independent unconstrained values, as a distribution shaped like the site's own."""
        declared = self.sites[name]
        mapped = _onto(declared.support, normal)
        if self.is_correlated(name):  # the entries along its plates are no longer independent
            return mapped.to_event()
        return mapped.to_event(declared.event_dim - mapped.event_dim)

    def unconstrain(self, theta: Sites) -> Sites:
        return {name: biject_to(self.sites[name].support).inv(theta[name]) for name in theta}

    def is_correlated(self, name: str) -> bool:
        blocks = self.gaussian.blocks
        return any(name in sites and not isinstance(part, Diagonal) for sites, part in blocks)


@dataclass
class Start:
    """Where a guide begins: at `gaussian`, and at new sites narrowly around `point`."""

    gaussian: Gaussian
    task: str  # names the parameters, so that one task's are not taken for the next one's
    point: Sites = field(default_factory=dict)

    def loc(self, name: str) -> Tensor:
        return (self.point | self.gaussian.loc)[name].clone()  # optimisers work in place

    def scale(self, name: str) -> Tensor:
        if name not in self.gaussian.loc:
            return torch.full_like(self.point[name], INITIAL_VARIANCE**0.5)
        return self.gaussian.split([name])[0].precision_diagonal()[name].rsqrt()


def centre(declared: Distribution) -> Tensor:
    """An unconstrained value: the mean of a Gaussian prior, and else zero."""
    bijection = biject_to(declared.support)
    shape = bijection.inverse_shape(declared.shape())
    base = declared
    while isinstance(base, torch.distributions.Independent | ExpandedDistribution):
        base = base.base_dist
    if isinstance(base, torch.distributions.Normal | torch.distributions.LogNormal):
        return base.loc.detach().expand(shape)
    like = (value for value in vars(base).values() if isinstance(value, Tensor))
    return next(filter(torch.is_floating_point, like), torch.zeros(())).new_zeros(shape)


class _Constrained(dist.TransformedDistribution):
    """Unconstrained values, mapped onto a support. The map leaves a KL as it is."""

    def __init__(self, base: Distribution, support: constraints.Constraint) -> None:
        super().__init__(base, biject_to(support), validate_args=False)
        self._support = support

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(self._support, self.event_dim - self._support.event_dim)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> _Constrained:
        return _Constrained(self.base_dist.expand(batch_shape), self._support)


@register_kl(_Constrained, _Constrained)
@register_kl(_Constrained, torch.distributions.LogNormal)
def _unconstrained_kl(first: _Constrained, second: dist.TransformedDistribution) -> Tensor:
    return kl_divergence(first.base_dist, second.base_dist)


def _onto(support: constraints.Constraint, base: Distribution) -> Distribution:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return base if support is constraints.real else _Constrained(base, support)


def _conditional(block: Gaussian, name: str, known: Sites) -> Distribution:
    """A site given the `known` sites of its block, with the others integrated out.

    The unknown values u have precision Λᵤᵤ and mean mᵤ − Λᵤᵤ⁻¹ Λᵤₖ (θₖ − mₖ).
    """
    ((layout, loc, precision),) = block.parts()
    unknown = layout.only(site for site in layout if site not in known)
    positions = layout.positions(unknown).to(loc.device)
    columns = precision.matvec(torch.nn.functional.one_hot(positions, layout.size).double())
    root = Full(columns[:, positions]).root
    own = root[unknown.positions([name])]
    gap = (layout.flatten(block.loc | known) - loc).double()
    mean = block.loc[name].flatten() - (own @ (root.T @ (columns @ gap))).to(loc)
    flat = dist.MultivariateNormal(mean, scale_tril=torch.linalg.cholesky(own @ own.T).to(loc))
    return dist.TransformedDistribution(flat, ReshapeTransform(mean.shape, block.loc[name].shape))


class _LayerWeight(dist.TorchDistribution):
    """The weight of a Kronecker block, too large for a dense matrix: q(W) = q(W, b) / q(b | W)."""

    arg_constraints: ClassVar[dict] = {}
    has_rsample = True

    def __init__(self, block: Gaussian) -> None:
        self.block = block
        self.weight, *self.biases = block.blocks[0].sites
        super().__init__(event_shape=block.loc[self.weight].shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = torch.Size(sample_shape)
        return self.block.sample(shape.numel())[self.weight].reshape(self.shape(shape))

    def log_prob(self, value: Tensor) -> Tensor:
        known = {self.weight: value}
        joint = self.block.log_prob(self.block.loc | known)
        return joint - sum(
            _conditional(self.block, bias, known).log_prob(self.block.loc[bias])
            for bias in self.biases
        )
