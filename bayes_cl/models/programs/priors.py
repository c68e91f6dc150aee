"""Choosing entries of a program's prior, and starting points for those that have met no data."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from bayes_cl.models.base import Model
from bayes_cl.posteriors import Gaussian, Layout, Sites
from bayes_cl.task import Task


def entries(layout: Layout, sites: Collection[str]) -> Sites:
    """True at every entry of these sites, and False elsewhere."""
    return {name: torch.full(shape, int(name in sites)) > 0 for name, shape in layout.items()}


def share_out(layouts: Sequence[Layout], chosen: Sites) -> list[Tensor]:
    """For each layout, the flat values of `chosen`, but zeros where an earlier one has the site."""
    left = dict(chosen)
    masks = []
    for layout in layouts:
        masks.append(layout.flatten(left))
        left |= entries(layout, ())
    return masks


def jittered_start(model: Model, prior: Gaussian, tasks: Sequence[Task], like: Tensor) -> Sites:
    """The prior's mean. A new site starts a little way off its own, which breaks symmetries."""
    declared = model.gaussian_prior(tasks)
    point = {name: like.new_zeros(shape) for name, shape in model.layout(tasks).items()}
    for name, value in (point | declared.loc).items():
        if name in prior.loc and name not in prior.new:
            point[name] = prior.loc[name]
        else:
            sd = declared.variance[name].sqrt().clamp_max(1) if name in declared.loc else 1.0
            point[name] = value + 0.1 * sd * torch.randn_like(value)
    return prior.loc | point
