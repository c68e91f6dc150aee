"""The values of θ at which weighted rows must agree with all the rows."""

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


class Family(NamedTuple):
    inflation: float  # of a draw's deviation from the posterior's mean
    importance: float
    towards_prior: bool = False  # then moved a random share of the way to the prior's mean


# Later rows move a posterior by a few sds, or by dozens if they drift. Distant probes count for
# less, and so take only the rows that the near ones can spare.
FAMILIES = (
    Family(1, 1),
    Family(1, 1),
    Family(2, 1),
    Family(4, 1),
    Family(8, 0.3),
    Family(24, 0.1),
    Family(64, 0.03),
    Family(1, 0.1, towards_prior=True),
)
_BLUR = 0.3  # in sds, so that a few particles give many distinct probes
_AT_ONCE = 256  # probes and rows. With one shape, a JAX model compiles once.


class Probes(NamedTuple):
    theta: Sites  # {site: (P, *shape)}
    importance: Tensor  # (P,)
    near: Tensor  # (P,), whether each is an uninflated draw


def draw_probes(model: Model, posterior: Posterior, tasks: Sequence[Task], count: int) -> Probes:
    """About `count`, shared equally by the families."""
    each = math.ceil(count / len(FAMILIES))
    layout = posterior.layout
    mean = layout.flatten(posterior.mean)
    origin = layout.flatten(posterior.mean | model.initial(Gaussian(), tasks))
    deviations = _deviations(posterior, each * len(FAMILIES)).split(each)
    parts = []
    for family, own in zip(FAMILIES, deviations, strict=True):
        share = torch.rand(each, 1).to(mean) if family.towards_prior else 0.0
        parts.append(torch.lerp(mean + family.inflation * own, origin, share))
    importance = torch.tensor([family.importance for family in FAMILIES], dtype=torch.float64)
    near = torch.tensor([family == FAMILIES[0] for family in FAMILIES])
    theta = layout.unflatten(torch.cat(parts))
    return Probes(theta, importance.repeat_interleave(each), near.repeat_interleave(each))


@torch.no_grad()
def log_likelihoods(model: Model, theta: Sites, tasks: Sequence[Task]) -> Tensor:
    """(P, N) on the CPU: each row's own, unweighted term at each probe, task after task."""
    count = count_draws(theta)
    groups = [{name: theta[name][own] for name in theta} for own in _filled(count)]
    columns = []
    for task in tasks:
        blocks = [
            torch.cat([model.log_likelihood(group, task[own]) for group in groups])
            for own in _filled(len(task))
        ]
        columns.append(torch.cat(blocks, 1)[:count, : len(task)])
    return torch.cat(columns, 1).cpu()


def _deviations(posterior: Posterior, count: int) -> Tensor:
    """(count, size)."""
    layout = posterior.layout
    mean = layout.flatten(posterior.mean)
    deviations = layout.flatten(posterior.sample(count)) - mean
    if not isinstance(posterior, Particles):
        return deviations
    smooth = posterior.gaussian(full=posterior.suffice)
    return deviations + _BLUR * (layout.flatten(posterior.fixed | smooth.sample(count)) - mean)


def _filled(count: int) -> tuple[Tensor, ...]:
    """The indices below `count` in equal groups. The last is filled up with repeats."""
    return (torch.arange(math.ceil(count / _AT_ONCE) * _AT_ONCE) % count).split(_AT_ONCE)
