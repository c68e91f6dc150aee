"""A mean field over many groups starts at their sparse Laplace posterior, and is checked by it.

From anywhere else the scale and the effects move each other a little at a time, as in EM, and SVI
stops far short of the optimum.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from bayes_cl.engines.hierarchy import has_many, read, remembered_in, search
from bayes_cl.engines.hierarchy.effects import NotSparse
from bayes_cl.engines.target import Target
from bayes_cl.errors import InputError
from bayes_cl.posteriors import Gaussian, Sites, Sparse
from bayes_cl.schemes.base import Check, worst_site


class Marginals(NamedTuple):
    """A mean field with the posterior's mean and precision's diagonal; and the true variances."""

    start: Gaussian
    variance: Sites

    def check(self, guide: Gaussian) -> Check:
        layout = self.start.layout
        sds = layout.flatten(self.variance).sqrt()
        shifts = (layout.flatten(guide.loc) - layout.flatten(self.start.loc)).abs() / sds
        ratios = layout.flatten(guide.variance).sqrt() / sds
        distortion = ratios.log().abs()
        shifted, distorted = worst_site(layout, shifts), worst_site(layout, distortion)
        sites = {"shift": shifted, "sd_ratio": distorted, "inherited": shifted}
        return Check(float(shifts.max()), float(ratios[distortion.argmax()]), 0.0, sites)


def marginals(target: Target) -> Marginals | None:
    """None unless the target is a large hierarchy that can be integrated."""
    model, tasks = target.model, target.tasks
    if model.is_small(tasks) or not has_many(model, tasks):
        return None
    reading = read(model, tasks)
    if not reading.hierarchical:
        return None
    try:
        near = target.prior.split(target.prior.new)[1]
        found = search(reading, remembered_in(target.prior), near)
    except (NotSparse, InputError):
        return None
    if not (mode := found.mode).converged or found.unsuited(reading):
        return None
    precision = Sparse.of(mode.look.precision(mode.curvature))
    mean = torch.from_numpy(mode.look.moved(mode.change) + mode.look.skew)

    def by_site(flat: torch.Tensor) -> Sites:
        parts = model.growth.split(reading.layout.unflatten(flat.to(reading.like)))
        return {name: parts[name] for name in target.layout}

    start = Gaussian.from_diagonal(by_site(mean), by_site(precision.diagonal()))
    return Marginals(start, by_site(precision.variance()))
