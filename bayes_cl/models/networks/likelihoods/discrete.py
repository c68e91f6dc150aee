"""Likelihoods of labels and counts."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from typing import Any

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor

from bayes_cl.arguments import long_axes
from bayes_cl.errors import InputError
from bayes_cl.models.moments import Moments
from bayes_cl.models.networks.likelihoods.base import (
    Likelihood,
    Shape,
    logsumexp,
    require_one_each,
    shaped_like,
)
from bayes_cl.posteriors import Sites

_MOST_DIRECTIONS = 128  # each costs a backward pass


@dataclass(frozen=True)
class Categorical(Likelihood):
    """y ~ Categorical(softmax(outputs)), for labels 0, …, K − 1: one for each row, token or pixel.

    Attributes:
        ignore_index: the label of a token or pixel that does not count.
        class_axis: where the classes lie in outputs (N, …), if the shapes leave it open.
    """

    softmax = True
    ignore_index: int = field(default=-100, kw_only=True, repr=False)
    class_axis: int | None = field(default=None, kw_only=True, repr=False)

    def __repr__(self) -> str:
        """Stored results know a likelihood by this, so defaults are left out."""
        given = [one.name for one in fields(self) if getattr(self, one.name) != one.default]
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in given)
        return f"{type(self).__qualname__}({settings})"

    def fits_axes(self, y: Shape, outputs: Shape) -> bool:
        return len(long_axes(outputs)) <= 1

    def find_class_axis(self, y: Shape, outputs: Shape) -> int | None:
        if not long_axes(y):
            return None
        axes = [
            axis + 1
            for axis, size in enumerate(outputs)
            if size > 1 and long_axes(outputs[:axis] + outputs[axis + 1 :]) == long_axes(y)
        ]
        if self.class_axis is not None:
            axes = [axis for axis in axes if self.class_axis in (axis, axis - len(outputs) - 1)]
        if len(axes) > 1:
            raise InputError(
                f"a row's outputs have shape {outputs} and its labels {y}, so the classes could "
                f"lie along any of the axes {axes}; say which with Categorical(class_axis=…)"
            )
        return axes[0] if axes else None

    def over(self, y: Tensor) -> Likelihood:
        return self if y.dim() == 1 else Labelling(y.flatten(1) != self.ignore_index)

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


@dataclass(frozen=True, eq=False)
class Labelling(Likelihood):
    """A label at each of P positions. Outputs are (…, N, P·K), with the classes last."""

    counted: Tensor  # (N, P): False where the label is to be ignored

    def targets(self, y: Tensor, outputs: Tensor) -> Tensor:
        _labels(y.where(self.counted.view_as(y), 0), self._logits(outputs).shape[-1])
        return y.long()

    def distribution(self, outputs: Tensor, theta: Sites) -> dist.Distribution:
        each = dist.Categorical(logits=self._logits(outputs), validate_args=False)
        return each.mask(self.counted).to_event(1)

    def observed(self, y: Tensor) -> Tensor:
        return y.flatten(1).where(self.counted, 0)

    def moments(self, outputs: Tensor, theta: Sites, y: Tensor) -> Moments:
        probs = outputs.unflatten(-1, (*y.shape[1:], -1)).softmax(-1)
        return Moments(probs, probs * (1 - probs), probs)

    def hessian_root(self, outputs: Tensor, point: Sites) -> Tensor:
        """Block diagonal. A wide one is multiplied by random signs, which leaves RRᵀ unbiased."""
        logits = self._logits(outputs)
        rows, positions, classes = logits.shape
        blocks = Categorical().hessian_root(logits.flatten(0, 1), point)
        blocks = blocks.unflatten(0, (rows, positions)) * self.counted[..., None, None]
        if outputs.shape[1] <= _MOST_DIRECTIONS:
            mixing = torch.eye(outputs.shape[1]).view(positions, classes, -1)
        else:
            signs = 2.0 * torch.randint(2, (rows, positions, classes, _MOST_DIRECTIONS)) - 1
            mixing = signs / math.sqrt(_MOST_DIRECTIONS)
        return (blocks @ mixing.to(blocks)).flatten(1, 2)

    def _logits(self, outputs: Tensor) -> Tensor:
        return outputs.unflatten(-1, (self.counted.shape[1], -1))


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
        margins = (2 * xp.nan_to_num(y) - 1) * mean / xp.sqrt(1 + math.pi / 8 * variance)
        return -xp.where(y == y, xp.logaddexp(0, -margins), 0).sum()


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
