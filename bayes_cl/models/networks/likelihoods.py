"""How a module's outputs explain the targets. Outputs have shape (…, N, K)."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor

from bayes_cl.errors import InputError, require_positive
from bayes_cl.models.moments import Moments
from bayes_cl.posteriors import Sites
from bayes_cl.randomness import seeded

__all__ = ["Bernoulli", "Categorical", "Gaussian"]

NOISE = "noise_scale"  # the site of an inferred noise sd; its unconstrained value is the logarithm

_FISHER_DRAWS = 256
# What holds for one density only, so that a subclass with another density does not inherit it.
_SHORTCUTS = ("score", "loss_gradient", "gaussian_noise", "class_codes", "log_mass")


class GaussianNoise(NamedTuple):
    """Says that y = outputs + Normal(0, σ), where σ is `scale` or else the value of `site`."""

    scale: float | None
    site: str = NOISE

    def sd(self, outputs: Tensor, theta: Sites) -> Tensor:
        """σ, shaped to broadcast against `outputs`."""
        if self.scale is None:
            return theta[self.site].exp()[..., None, None]
        return outputs.new_full((), self.scale)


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
        """Gradients of log p at simulated targets: (S, N, K) in the outputs, (S, N) in each site."""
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


@dataclass(frozen=True)
class Categorical(Likelihood):
    """y ~ Categorical(softmax(outputs)), for labels 0, …, K − 1."""

    softmax = True

    def targets(self, y: Tensor, outputs: Tensor) -> Tensor:
        if y[0].numel() != 1:
            raise InputError(
                f"y must hold one class label a row, but its shape is {tuple(y.shape)}"
            )
        if outputs.shape[-1] < 2:
            raise InputError(
                "a Categorical likelihood needs two or more outputs; for one, use Bernoulli"
            )
        return _labels(y.flatten(), outputs.shape[-1]).long()

    def distribution(self, outputs: Tensor, theta: Sites) -> dist.Distribution:
        return dist.Categorical(logits=outputs, validate_args=False)

    def hessian_root(self, outputs: Tensor, point: Sites) -> Tensor:
        probs = outputs.softmax(-1)
        return (torch.eye(probs.shape[-1]).to(probs) - probs[:, :, None]) * probs.sqrt()[:, None, :]

    def moments(self, outputs: Tensor, theta: Sites, y: Tensor) -> Moments:
        probs = outputs.softmax(-1)
        return Moments(probs, probs * (1 - probs), probs)

    def observed(self, y: Tensor) -> Tensor:
        return y

    def log_prob(self, outputs: Tensor, theta: Sites, y: Tensor) -> Tensor:
        # Classes first: torch's softmax is several times slower along a short last dimension.
        log_probs = outputs.transpose(-1, -2).log_softmax(-2)
        return log_probs.gather(-2, y.expand(*outputs.shape[:-2], 1, -1)).squeeze(-2)

    def score(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = outputs.mT.log_softmax(1)
        labels = y.expand(outputs.shape[0], 1, -1)
        chosen = log_probs.gather(1, labels)
        return chosen.sum(), log_probs.exp_().neg_().scatter_(1, labels, chosen.expm1().neg_()).mT

    def loss_gradient(self, outputs: Tensor, y: Tensor) -> Tensor:
        return outputs.softmax(1) - self.class_codes(outputs, y)

    def class_codes(self, outputs: Tensor, y: Tensor) -> Tensor:
        return F.one_hot(y, outputs.shape[1])

    def log_mass(self, xp: Any, mean: Any, variance: Any, theta: dict[str, Any], y: Any) -> Any:
        """Each class against the true one, by the probit approximation of the sigmoid."""
        margins = (mean - mean[y]) / xp.sqrt(1 + math.pi / 8 * (variance + variance[y]))
        return -_logsumexp(xp, margins)


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """yₖ ~ Bernoulli(sigmoid(outputsₖ)), for labels 0 and 1."""

    def targets(self, y: Tensor, outputs: Tensor) -> Tensor:
        _require_one_each(y, outputs)
        return _labels(y, 2).to(outputs.dtype)

    def distribution(self, outputs: Tensor, theta: Sites) -> dist.Distribution:
        return dist.Bernoulli(logits=outputs, validate_args=False).to_event(1)

    def hessian_root(self, outputs: Tensor, point: Sites) -> Tensor:
        return torch.diag_embed((outputs.sigmoid() * (-outputs).sigmoid()).sqrt())

    def moments(self, outputs: Tensor, theta: Sites, y: Tensor) -> Moments:
        outputs = shaped_like(outputs, y)
        yes, no = outputs.sigmoid(), (-outputs).sigmoid()
        return Moments(yes, yes * no, torch.stack([no, yes], -1))

    def loss_gradient(self, outputs: Tensor, y: Tensor) -> Tensor:
        return outputs.sigmoid() - self.observed(y)

    def class_codes(self, outputs: Tensor, y: Tensor) -> Tensor:
        return 2 * self.observed(y) - 1

    def log_mass(self, xp: Any, mean: Any, variance: Any, theta: dict[str, Any], y: Any) -> Any:
        """By the probit approximation of the sigmoid."""
        margins = (2 * y - 1) * mean / xp.sqrt(1 + math.pi / 8 * variance)
        return -xp.logaddexp(0, -margins).sum()


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """y ~ Normal(outputs, scale).

    With `scale=None` all outputs share the site `noise_scale ~ LogNormal(0, log_scale_sd)`.
    """

    scale: float | None = None
    log_scale_sd: float = 3.0

    def __post_init__(self) -> None:
        require_positive(scale=self.scale, log_scale_sd=self.log_scale_sd)

    def targets(self, y: Tensor, outputs: Tensor) -> Tensor:
        _require_one_each(y, outputs)
        return y.to(outputs.dtype)

    def noise(self, outputs: Tensor, theta: Sites) -> Tensor:
        """The noise sd, shaped to broadcast against `outputs`."""
        return GaussianNoise(self.scale).sd(outputs, theta)

    @property
    def sites(self) -> dict[str, float]:
        return {NOISE: self.log_scale_sd} if self.scale is None else {}

    def initial(self, y: Tensor) -> Sites:
        return {NOISE: y.std(correction=0).log().nan_to_num(neginf=0.0)}

    def distribution(self, outputs: Tensor, theta: Sites) -> dist.Distribution:
        return dist.Normal(outputs, self.noise(outputs, theta), validate_args=False).to_event(1)

    def hessian_root(self, outputs: Tensor, point: Sites) -> Tensor:
        return torch.diag_embed(torch.ones_like(outputs) / self.noise(outputs, point))

    def moments(self, outputs: Tensor, theta: Sites, y: Tensor) -> Moments:
        mean, noise = torch.broadcast_tensors(outputs, self.noise(outputs, theta).square())
        return Moments(shaped_like(mean, y), shaped_like(noise, y))

    def site_information(self, outputs: Tensor, point: Sites) -> Sites:
        return dict.fromkeys(self.sites, outputs.new_tensor(2 * outputs.numel()))

    def loss_gradient(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Of half the squared error, so that a learning rate does not depend on the noise."""
        return outputs - self.observed(y)

    @property
    def gaussian_noise(self) -> GaussianNoise:
        return GaussianNoise(self.scale)

    def log_mass(self, xp: Any, mean: Any, variance: Any, theta: dict[str, Any], y: Any) -> Any:
        scale = self.scale or xp.exp(xp.clip(theta[NOISE], -20, 20))
        return _normal_log_pdf(xp, y, mean, variance + scale**2).sum()


def shaped_like(outputs: Tensor, y: Tensor) -> Tensor:
    return outputs.reshape(outputs.shape[:-1] + y.shape[1:])


def _normal_log_pdf(xp: Any, y: Any, mean: Any, variance: Any) -> Any:
    return -(((y - mean) / xp.sqrt(variance)) ** 2 + xp.log(2 * math.pi * variance)) / 2


def _logsumexp(xp: Any, terms: Any) -> Any:
    """Over the first axis."""
    peak = terms.max(0)
    return peak + xp.log(xp.exp(terms - peak).sum(0))


def _require_one_each(y: Tensor, outputs: Tensor) -> None:
    if y[0].numel() != outputs.shape[-1]:
        raise InputError(
            f"y has shape {tuple(y.shape)}, "
            f"but the module gives {outputs.shape[-1]} outputs for each row"
        )


def _labels(y: Tensor, classes: int) -> Tensor:
    y = y if y.is_floating_point() else y.long()
    wrong = (y < 0) | (y >= classes) | (y != y.long())
    if wrong.any():
        place = wrong.nonzero()[0].tolist()
        raise InputError(
            f"label {y[tuple(place)].item():g} in row {place[0]} is out of range: "
            f"labels must be whole numbers from 0 to {classes - 1}"
        )
    return y
