"""How a module's outputs explain the targets. Outputs have shape (…, N, K)."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch import Tensor

from bayes_cl.errors import InputError, require_positive
from bayes_cl.models.base import Moments
from bayes_cl.posteriors import Sites

__all__ = ["Bernoulli", "Categorical", "Gaussian"]

NOISE = "noise_scale"  # the site of an inferred noise sd; its unconstrained value is the logarithm


class Likelihood(ABC):
    @abstractmethod
    def targets(self, y: Tensor, outputs: Tensor) -> Tensor:
        """`y` checked against a few rows of outputs, and in the dtype that `log_prob` needs."""

    @abstractmethod
    def distribution(self, outputs: Tensor, theta: Sites) -> dist.Distribution:
        """With batch shape (…, N)."""

    @abstractmethod
    def hessian_root(self, outputs: Tensor, point: Sites) -> Tensor:
        """(N, K, K): R with RRᵀ = −∂² log p / ∂outputs², which does not depend on y."""

    @abstractmethod
    def moments(self, outputs: Tensor, theta: Sites, y: Tensor) -> Moments: ...

    def observed(self, y: Tensor) -> Tensor:
        return y.reshape(len(y), -1)

    def log_prob(self, outputs: Tensor, theta: Sites, y: Tensor) -> Tensor:
        return self.distribution(outputs, theta).log_prob(self.observed(y))

    def score(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Σ log p(y | outputs) and its gradient in the outputs (S, N, K), for a likelihood without sites."""
        with torch.inference_mode(False), torch.enable_grad():
            outputs = outputs.clone().requires_grad_()
            total = self.log_prob(outputs, {}, y).sum()
            return total.detach(), torch.autograd.grad(total, outputs)[0]


@dataclass(frozen=True)
class Categorical(Likelihood):
    """y ~ Categorical(softmax(outputs)), for labels 0, …, K − 1."""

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
        if type(self) is not Categorical:  # a subclass may have another log_prob
            return super().score(outputs, y)
        log_probs, labels = outputs.mT.log_softmax(1), y.expand(outputs.shape[0], 1, -1)
        chosen = log_probs.gather(1, labels)
        return chosen.sum(), log_probs.exp_().neg_().scatter_(1, labels, chosen.expm1().neg_()).mT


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


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """y ~ Normal(outputs, scale).

    With `scale=None` the noise is a site, `noise_scale ~ LogNormal(0, log_scale_sd)`, shared by all outputs.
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
        return (
            theta[NOISE].exp()[..., None, None]
            if self.scale is None
            else outputs.new_full((), self.scale)
        )

    def distribution(self, outputs: Tensor, theta: Sites) -> dist.Distribution:
        return dist.Normal(outputs, self.noise(outputs, theta), validate_args=False).to_event(1)

    def hessian_root(self, outputs: Tensor, point: Sites) -> Tensor:
        return torch.diag_embed(torch.ones_like(outputs) / self.noise(outputs, point))

    def moments(self, outputs: Tensor, theta: Sites, y: Tensor) -> Moments:
        mean, noise = torch.broadcast_tensors(outputs, self.noise(outputs, theta).square())
        return Moments(shaped_like(mean, y), shaped_like(noise, y))


def shaped_like(outputs: Tensor, y: Tensor) -> Tensor:
    return outputs.reshape(outputs.shape[:-1] + y.shape[1:])


def _require_one_each(y: Tensor, outputs: Tensor) -> None:
    if y[0].numel() != outputs.shape[-1]:
        raise InputError(
            f"y has shape {tuple(y.shape)}, but the module gives {outputs.shape[-1]} outputs for each row"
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
