"""The places in θ at which weighted rows must agree with the rows that they stand for.

A probe is a place where the posterior may come to be, and a step from there of about its width. It
reads each row's change of log-likelihood over that step, since slopes are what move a posterior.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.models import Model
from bayes_cl.models.base import count_draws
from bayes_cl.posteriors import Gaussian, Particles, Posterior, Sites
from bayes_cl.task import Task

NEAR = 4.0  # in sds
_BEYOND = 30.0  # times the reach
_BLUR = 0.3  # in sds, so that a few particles give many distinct probes
_AT_ONCE = 256  # values of θ, and rows. With one shape, a JAX model compiles once.
_OUTLYING = 10.0  # a row's leverage, over the mean, beyond which it counts as an outlier
_MOST_STRETCH = 100.0


class Probes(NamedTuple):
    theta: Sites  # {site: (2P, *shape)}: all the starts, and then all the ends
    distance: Tensor  # (P,), from the posterior's mean, as a multiple of a draw's
    stride: Tensor  # (P,), likewise for the length of the step
    importance: Tensor  # (P,), which falls with the distance


class Region(NamedTuple):
    """Where the posterior is, and the ways in which it may go.

    Attributes:
        origin: (size,), the prior's mean.
        stretch: (size, size), which turns a draw's deviation into one that ignores outliers.
    """

    posterior: Posterior
    origin: Tensor
    stretch: Tensor | None = None

    @classmethod
    def around(cls, model: Model, posterior: Posterior, tasks: Sequence[Task]) -> Region:
        start = posterior.mean | model.initial(Gaussian(), tasks) | model.gaussian_prior(tasks).loc
        return cls(posterior, posterior.layout.flatten(start))

    def probes(self, count: int, reach: float, fall: float, roaming: bool = False) -> Probes:
        """At distances from 1 to `reach`. Their importance is the distance to the power −`fall`.

        If `roaming`, one in eight is moved a random share of the way to the prior's mean. Another
        lies far beyond the reach, and counts only where rows would otherwise seem to be exact.
        """
        layout = self.posterior.layout
        mean = layout.flatten(self.posterior.mean)
        deviations = _deviations(self.posterior, 2 * count).unflatten(0, (count, 2))
        if self.stretch is not None:
            deviations[::3] = deviations[::3] @ self.stretch.to(mean)
        levels = torch.linspace(0, 1, count, dtype=torch.float64)
        distance = reach**levels
        homeward, beyond = (slice(7, None, 8), slice(3, None, 8)) if roaming else [slice(0)] * 2
        distance[beyond] = reach * _BEYOND ** levels[beyond]
        stride = (distance / (2 * NEAR)).clamp_min(1)
        centres = mean + distance[:, None].to(mean) * deviations[:, 0]
        shares = torch.rand(count, 1).to(mean)
        centres[homeward] = centres.lerp(self.origin, shares)[homeward]
        distance[homeward] = reach
        importance = distance**-fall
        importance[beyond] /= _BEYOND
        steps = stride[:, None].to(mean) * deviations[:, 1] / 2
        theta = layout.unflatten(torch.cat([centres - steps, centres + steps]))
        return Probes(theta, distance, stride, importance)

    def without_outliers(self, model: Model, tasks: Sequence[Task], weights: Tensor) -> Region:
        """A few extreme rows can make a posterior narrow along an axis until they saturate.

        So compare the scatter of the rows' scores with Huber's robust one, and widen by the ratio.
        """
        layout = self.posterior.layout
        mean = layout.flatten(self.posterior.mean)
        deviations = _deviations(self.posterior, 8 * len(mean) + 64).double()
        axes = torch.linalg.qr(deviations, mode="r").R / math.sqrt(len(deviations))
        theta = layout.unflatten(mean + torch.cat([axes, -axes]).to(mean) / 4)
        scores = torch.sub(*log_likelihoods(model, theta, tasks).double().chunk(2))
        scores = scores.nan_to_num(0, 0, 0).clamp(-1e100, 1e100)
        identity = torch.eye(len(mean), dtype=torch.float64)
        plain = (scores * weights) @ scores.T
        root = torch.linalg.cholesky(plain + (1e-9 * plain.trace() + 1e-9) * identity)
        scores = torch.linalg.solve_triangular(root, scores, upper=False)
        most = _OUTLYING * len(mean) / weights.sum()
        robust = identity
        for _ in range(10):
            leverage = (scores * torch.linalg.solve(robust, scores)).sum(0)
            excess = weights * (1 - most / leverage.clamp_min(most))
            robust = (1 + _MOST_STRETCH**-2) * identity - (scores * excess) @ scores.T
        # In the posterior's own units, only the span of the outliers' scores is widened.
        values, vectors = torch.linalg.eigh(robust)
        basis = torch.linalg.qr(root @ vectors).Q
        widen = ((basis * values.rsqrt()) @ basis.T).to(axes)
        stretch = torch.linalg.solve_triangular(axes, widen @ axes, upper=True)
        return self._replace(stretch=stretch) if stretch.isfinite().all() else self


@torch.no_grad()
def log_likelihoods(model: Model, theta: Sites, tasks: Sequence[Task]) -> Tensor:
    """(S, N) on the CPU: each row's own, unweighted term at each θ, task after task."""
    count = count_draws(theta)
    groups = [({name: theta[name][own] for name in theta}, real) for own, real in _filled(count)]
    columns = []
    for task in tasks:
        for own, rows in _filled(len(task)):
            part = task.replace(weights=None)[own]
            terms = [model.log_likelihood(group, part)[:real, :rows] for group, real in groups]
            columns.append(torch.cat(terms).cpu())
    return torch.cat(columns, 1)


def _deviations(posterior: Posterior, count: int) -> Tensor:
    """(count, size)."""
    layout = posterior.layout
    mean = layout.flatten(posterior.mean)
    deviations = layout.flatten(posterior.sample(count)) - mean
    if not isinstance(posterior, Particles):
        return deviations
    smooth = posterior.gaussian(full=posterior.suffice)
    return deviations + _BLUR * (layout.flatten(posterior.fixed | smooth.sample(count)) - mean)


def _filled(count: int) -> list[tuple[Tensor, int]]:
    """The indices below `count` in equal groups, and how many of each are real and not filling."""
    return [
        (torch.arange(start, start + _AT_ONCE) % count, min(count - start, _AT_ONCE))
        for start in range(0, count, _AT_ONCE)
    ]
