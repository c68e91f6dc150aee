"""Likelihoods of labels and counts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor

from bayes_cl.errors import InputError
from bayes_cl.models.moments import Moments
from bayes_cl.models.networks.likelihoods.base import (
    Likelihood,
    logsumexp,
    require_one_each,
    shaped_like,
)
from bayes_cl.posteriors import Sites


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
        return -logsumexp(xp, margins)


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """yₖ ~ Bernoulli(sigmoid(outputsₖ)), for labels 0 and 1."""

    def targets(self, y: Tensor, outputs: Tensor) -> Tensor:
        require_one_each(y, outputs)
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
class Poisson(Likelihood):
    """yₖ ~ Poisson(exp(outputsₖ)), for counts."""

    def distribution(self, outputs: Tensor, theta: Sites) -> dist.Distribution:
        return dist.Poisson(outputs.exp(), validate_args=False).to_event(1)

    def log_prob(self, outputs: Tensor, theta: Sites, y: Tensor) -> Tensor:
        """From the log rate, which stays finite where the rate underflows."""
        counts = self.observed(y)
        return (counts * outputs - outputs.exp() - (counts + 1).lgamma()).sum(-1)

    def hessian_root(self, outputs: Tensor, point: Sites) -> Tensor:
        return torch.diag_embed((outputs / 2).exp())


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
