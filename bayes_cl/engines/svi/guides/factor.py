"""What all guides share: a block of sites as one Pyro distribution, and its prior."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import pyro
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions.kl import register_kl

from bayes_cl.models.networks.layers import Hook, Layer
from bayes_cl.posteriors import Gaussian, Layout, Precision, Sites

LOG_2PI = math.log(2 * math.pi)


class _Flat(TorchDistribution):
    arg_constraints: ClassVar[dict] = {}
    support = constraints.real_vector

    def __init__(self, layout: Layout, draws: int) -> None:
        super().__init__(torch.Size([draws]), torch.Size([layout.size]), validate_args=False)
        self.layout = layout


class Carried(_Flat):
    """The prior of a block: Gaussian on the sites that `prior` covers, and flat on the others."""

    def __init__(self, prior: Gaussian, like: Sites, draws: int) -> None:
        super().__init__(Layout({name: value.shape for name, value in like.items()}), draws)
        self.gaussian = prior.split(like)[0]

    def log_prob(self, value: Tensor) -> Tensor:
        return self.gaussian.log_prob(self.layout.unflatten(value)).expand(value.shape[:-1])


class Factor(_Flat):
    """One block of the guide. `refresh` reads its `pyro.param`s, and comes first in each step."""

    has_rsample = True
    loc: Tensor

    def __init__(self, prior: Gaussian, start: Gaussian, draws: int) -> None:
        super().__init__(start.layout, draws)
        self.name = next(iter(start.loc))
        self.prior = Carried(prior, start.loc, draws)
        self.origin = start.layout.flatten(start.loc)
        self.offsets: Sites = {}

    def declare(self, name: str, *shape: int) -> None:
        self.offsets[name] = self.origin.new_zeros(shape).requires_grad_()

    def param(self, name: str) -> Tensor:
        return pyro.param(f"{self.name}/{name}", self.offsets[name])

    def refresh(self) -> Factor:
        raise NotImplementedError

    def colour(self, noise: Tensor) -> Tensor:
        """R·noise with RRᵀ the covariance."""
        raise NotImplementedError

    def divergence(self) -> Tensor:
        """KL(this ‖ prior) = ½ [tr(ΛΣ) + δᵀΛδ − log det Σ] + constant, for means δ apart."""
        raise NotImplementedError

    def precision(self) -> Precision:
        raise NotImplementedError

    def localise(self, layers: Sequence[Layer]) -> tuple[Sites, dict[str, Hook]]:
        """A draw with the layers left at their means, and hooks that add noise to their outputs."""
        return self.layout.unflatten(self.rsample()[0]), {}

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = self.loc.new_empty(self.shape(torch.Size(sample_shape))).normal_()
        if noise.dim() == 2 and len(noise) % 2 == 0:
            noise = torch.cat([noise[::2], -noise[::2]])  # antithetic pairs cancel the odd terms
        return self.loc + self.colour(noise)

    def log_prob(self, value: Tensor) -> Tensor:
        precision = self.precision()
        gap = value - self.loc
        distance = (gap * precision.matvec(gap)).sum(-1)
        return (precision.logdet().to(gap) - distance - self.layout.size * LOG_2PI) / 2

    def gaussian(self) -> Gaussian:
        with torch.no_grad():
            return Gaussian.from_flat(self.layout, self.loc.detach(), self.precision())


@register_kl(Factor, Carried)
def _divergence(factor: Factor, prior: Carried) -> Tensor:
    return factor.divergence().expand(factor.batch_shape)
