"""What a likelihood must give, and what else it may offer. Outputs have shape (…, N, K)."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from bayes_cl.arguments import same_axes
from bayes_cl.errors import InputError
from bayes_cl.models.moments import Moments
from bayes_cl.posteriors import Sites
from bayes_cl.randomness import seeded

NOISE = "noise_scale"  # the site of an inferred noise sd; its unconstrained value is the logarithm

Shape = tuple[int, ...]  # of one row

_FISHER_DRAWS = 256
# What holds for one density only, so that a subclass with another density does not inherit it.
_SHORTCUTS = ("score", "loss_gradient", "gaussian_noise", "class_codes", "log_mass")


class GaussianNoise(NamedTuple):
    """Says that y = outputs + Normal(0, σ), where σ is `scale` or else the value of `site`."""

    scale: float | None
    site: str = NOISE

    def sd(self, outputs: Tensor, theta: Sites) -> Tensor:
        """σ, shaped to broadcast against `outputs`."""
        return noise_scale(self.scale, outputs, theta, self.site)


def noise_scale(scale: float | None, outputs: Tensor, theta: Sites, site: str = NOISE) -> Tensor:
    """A known scale, or else the site's value, shaped to broadcast against `outputs`."""
    return theta[site].exp()[..., None, None] if scale is None else outputs.new_full((), scale)


class Likelihood(ABC):
    """p(y | outputs). A subclass must give `distribution`; all else follows from it or is optional.

    `theta` holds the logarithms of the likelihood's own `sites`, with the leading shape (…).
    """

    softmax: ClassVar[bool] = False  # whether the outputs are the logits of exclusive classes

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if {"distribution", "log_prob", "noise"} & set(vars(cls)):
            for name in set(_SHORTCUTS) - set(vars(cls)):
                setattr(cls, name, vars(Likelihood)[name])

    @abstractmethod
    def distribution(self, outputs: Tensor, theta: Sites) -> dist.Distribution:
        """With batch shape (…, N), and a row's targets as one event."""

    @property
    def sites(self) -> dict[str, float]:
        """{name: s} for each positive number that is inferred, under the prior LogNormal(0, s)."""
        return {}

    def initial(self, y: Tensor) -> Sites:
        """Logarithms of `sites` to start a fit from. Those left out start from 0."""
        return {}

    def fits_axes(self, y: Shape, outputs: Shape) -> bool:
        """Whether a row's targets and outputs may be flattened. `targets` then counts them."""
        return same_axes(y, outputs) or math.prod(y) != math.prod(outputs)

    def find_class_axis(self, y: Shape, outputs: Shape) -> int | None:
        """Where the classes lie in the outputs (N, …), if there is a label for each position."""
        return None

    def over(self, y: Tensor) -> Likelihood:
        """The likelihood for these targets: itself, unless some of them do not count."""
        return with_gaps(self, y)

    def targets(self, y: Tensor, outputs: Tensor) -> Tensor:
        """`y` checked against a few rows of outputs, and in the dtype that `log_prob` needs."""
        name = type(self).__name__
        theta = dict.fromkeys(self.sites, outputs.new_zeros(()))
        found = self.distribution(torch.zeros_like(outputs), theta)
        if found.batch_shape != outputs.shape[:1] or len(found.event_shape) != 1:
            raise InputError(
                f"{name}.distribution must have one vector of targets for each row, as "
                f".to_event(1) gives, but for outputs {tuple(outputs.shape)} it has batch shape "
                f"{tuple(found.batch_shape)} and event shape {tuple(found.event_shape)}"
            )
        if y[0].numel() != found.event_shape[0]:
            raise InputError(
                f"y has shape {tuple(y.shape)}, but {name} explains {found.event_shape[0]} targets "
                f"by the module's {outputs.shape[-1]} outputs for each row"
            )
        y = y.to(outputs.dtype)
        if not (inside := found.support.check(self.observed(y))).all():
            row = int((~inside).nonzero()[0, 0])
            raise InputError(f"y is {y[row].tolist()} in row {row}, which {name} cannot give")
        try:
            self.moments(torch.zeros_like(outputs), theta, y)
        except NotImplementedError:
            raise InputError(
                f"{name} needs a method `moments`: its distribution has no mean or variance"
            ) from None
        return y

    def observed(self, y: Tensor) -> Tensor:
        """`y` in the shape of the distribution's values."""
        return y.reshape(len(y), -1)

    def log_prob(self, outputs: Tensor, theta: Sites, y: Tensor) -> Tensor:
        """(…, N)."""
        return self.distribution(outputs, theta).log_prob(self.observed(y))

    def moments(self, outputs: Tensor, theta: Sites, y: Tensor) -> Moments:
        """The mean and variance of y. Of `y` only the shape is used."""
        found = self.distribution(outputs, theta)
        return Moments(shaped_like(found.mean, y), shaped_like(found.variance, y))

    def hessian_root(self, outputs: Tensor, point: Sites) -> Tensor:
        """(N, K, K): R with RRᵀ = E[−∂² log p / ∂outputs²]. By default a Monte Carlo estimate."""
        scores = self._simulated_scores(outputs, point)[0].double()
        values, vectors = torch.linalg.eigh(torch.einsum("snk,snj->nkj", scores, scores))
        return (vectors * (values.clamp_min(0) / len(scores)).sqrt()[:, None]).to(outputs)

    def site_information(self, outputs: Tensor, point: Sites) -> Sites:
        """The same for the logarithm of each of `sites`, summed over the rows."""
        scores = self._simulated_scores(outputs, point)[1] if self.sites else {}
        return {name: score.square().mean(0).sum() for name, score in scores.items()}

    def score(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Σ log p(y | outputs) and its gradient in the outputs (S, N, K), if there are no sites."""
        with torch.inference_mode(False), torch.enable_grad():
            outputs = outputs.clone().requires_grad_()
            total = self.log_prob(outputs, {}, y).sum()
            return total.detach(), torch.autograd.grad(total, outputs)[0]

    def loss_gradient(self, outputs: Tensor, y: Tensor) -> Tensor:
        """(N, K): the gradient of the loss that deep OWM descends, by default −log p."""
        return -self.score(outputs[None], y)[1][0]

    @property
    def gaussian_noise(self) -> GaussianNoise | None:
        """Offered if y is the outputs plus Gaussian noise, for which closed forms exist."""
        return None

    def class_codes(self, outputs: Tensor, y: Tensor) -> Tensor:
        """(N, K): offered by a classifier, as the targets of a least-squares fit to its labels."""
        raise NotImplementedError

    def log_mass(self, xp: Any, mean: Any, variance: Any, theta: dict[str, Any], y: Any) -> Any:
        """Offered for ADF on networks: log ∫ p(y | f) N(f; mean, diag variance) df for one row.

        The arrays belong to `xp`, a module like NumPy, so that JAX can compile this.
        """
        raise NotImplementedError

    def offers(self, method: str) -> bool:
        """Whether this likelihood has its own `class_codes` or `log_mass`."""
        return getattr(type(self), method) is not getattr(Likelihood, method)

    def _simulated_scores(self, outputs: Tensor, point: Sites) -> tuple[Tensor, Sites]:
        """Gradients of log p at simulated y: (S, N, K) in the outputs, (S, N) in each site."""
        with torch.inference_mode(False), torch.enable_grad(), seeded(0):
            # Each draw of each row is a batch of its own, and so has its own copy of the sites.
            copies = outputs[:, None].repeat(_FISHER_DRAWS, 1, 1, 1).requires_grad_()
            theta = {
                name: point[name].detach().repeat(copies.shape[:2]).requires_grad_()
                for name in self.sites
            }
            found = self.distribution(copies, theta)
            total = found.log_prob(found.sample()).sum()
            by_outputs, *by_sites = torch.autograd.grad(total, [copies, *theta.values()])
        return by_outputs[:, :, 0], dict(zip(theta, by_sites, strict=True))


class WithGaps(Likelihood):
    """Another likelihood, in which the targets that are NaN count for nothing."""

    def __init__(self, whole: Likelihood, gaps: Tensor) -> None:
        self.whole = whole
        with torch.inference_mode(False):  # `score` differentiates through it
            self.counted = ~gaps.reshape(len(gaps), -1)

    @property
    def sites(self) -> dict[str, float]:
        return self.whole.sites

    def targets(self, y: Tensor, outputs: Tensor) -> Tensor:
        checked = self.whole.targets(_filled(y), outputs)
        found = self.whole.distribution(outputs, dict.fromkeys(self.sites, outputs.new_zeros(())))
        if not isinstance(found, torch.distributions.Independent):
            row = int((~self.counted).nonzero()[0, 0])
            name = type(self.whole).__name__
            raise InputError(f"y has NaN in row {row}, which {name} cannot leave out")
        return checked.where(self.counted.view_as(checked), torch.nan)

    def distribution(self, outputs: Tensor, theta: Sites) -> dist.Distribution:
        each = self.whole.distribution(outputs, theta).base_dist
        return dist.MaskedDistribution(each, self.counted).to_event(1)

    def observed(self, y: Tensor) -> Tensor:
        return self.whole.observed(_filled(y))

    def moments(self, outputs: Tensor, theta: Sites, y: Tensor) -> Moments:
        return self.whole.moments(outputs, theta, y)

    def hessian_root(self, outputs: Tensor, point: Sites) -> Tensor:
        if outputs.shape != self.counted.shape:  # which outputs explain a target is not known
            return super().hessian_root(outputs, point)
        return self.whole.hessian_root(outputs, point) * self.counted[..., None]

    def site_information(self, outputs: Tensor, point: Sites) -> Sites:
        share = self.counted.to(outputs).mean()
        return {
            site: share * one for site, one in self.whole.site_information(outputs, point).items()
        }

    def _simulated_scores(self, outputs: Tensor, point: Sites) -> tuple[Tensor, Sites]:
        apart = copy.copy(self)  # each row is simulated as a batch of its own
        apart.counted = self.counted[:, None]
        return Likelihood._simulated_scores(apart, outputs, point)


def with_gaps(likelihood: Likelihood, y: Tensor) -> Likelihood:
    return WithGaps(likelihood, gaps) if (gaps := y.isnan()).any() else likelihood


def _filled(y: Tensor) -> Tensor:
    return y.nan_to_num(1.0)  # which is in most supports


def shaped_like(outputs: Tensor, y: Tensor) -> Tensor:
    return outputs.reshape(outputs.shape[:-1] + y.shape[1:])


def logsumexp(xp: Any, terms: Any) -> Any:
    """Over the first axis."""
    peak = terms.max(0)
    return peak + xp.log(xp.exp(terms - peak).sum(0))


def require_one_each(y: Tensor, outputs: Tensor) -> None:
    if y[0].numel() != outputs.shape[-1]:
        raise InputError(
            f"y has shape {tuple(y.shape)}, "
            f"but the module gives {outputs.shape[-1]} outputs for each row"
        )
