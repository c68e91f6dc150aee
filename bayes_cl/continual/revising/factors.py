"""An update's factor is the belief after it, over its prior. Revising a Gaussian is

    q · Π factorⱼ^powerⱼ

which is exact if every factor is: for a linear-Gaussian model.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.continual.checkpoints.fingerprint import MISFITS, cover
from bayes_cl.continual.spans import Spans
from bayes_cl.errors import Doubt, InputError
from bayes_cl.labels import Axis
from bayes_cl.models import Density, Model
from bayes_cl.models.base import one_draw
from bayes_cl.models.density.quadratic import Quadratic
from bayes_cl.pasts.carried import Step, as_gaussian, density_after
from bayes_cl.posteriors import Diagonal, Full, Gaussian, Layout, Posterior
from bayes_cl.schemes import Scheme, traits_of
from bayes_cl.task import Task

_ROWS = 256  # that are made up, to estimate an error
_TOLERANCE = 0.25  # sds


class Share(NamedTuple):
    """A step's factor to a power.

    Attributes:
        orders: where its entries now lie, along each axis whose labels have another order.
    """

    step: Step
    power: float = 1.0
    orders: Mapping[Axis, Tensor] = {}


def revised(
    model: Model,
    scheme: Scheme,
    belief: Posterior,
    shares: Sequence[Share],
    templates: Sequence[Task],
) -> Gaussian:
    """Over the templates' sites. Those that the belief lacks begin under their declared priors."""
    traits = traits_of(scheme)
    belief = as_gaussian(belief)
    if traits.revise:
        return traits.revise(model, belief, [share[:2] for share in shares], templates)
    layout = model.layout(templates)
    centre = _centre(layout, [*shares, Share(Step(0, (), belief, belief))])
    own, prior = _prior(model, belief, templates, layout.unflatten(centre), 1.0)
    _, _, slope, curvature = _in_layout(prior, own, layout, {}, centre)
    for step, power, orders in shares:
        own, factor = _factor(model, step, traits.forgetting)
        factor = _in_layout(factor, own, layout, orders, centre)
        slope += power * factor.slope
        curvature += power * factor.curvature
    is_diagonal = belief.structure == "diagonal" and all(
        _after(share.step).structure == "diagonal" for share in shares
    )
    if torch.linalg.cholesky_ex(curvature).info:
        raise InputError(
            "the result would be improper, as the updates' Gaussian factors disagree; learn the "
            "batches again, or with bcl.Learner(model), which keeps rows"
        )
    precision = Diagonal(curvature.diagonal().to(centre)) if is_diagonal else Full(curvature)
    return Gaussian.from_flat(layout, centre + Full(curvature).solve(slope).to(centre), precision)


def error_of(
    model: Model,
    belief: Gaussian,
    fitted: Sequence[tuple[Share, int]],
    templates: Sequence[Task],
    spans: Spans,
) -> tuple[float, tuple[Doubt, ...]]:
    """The worst error of a mean, in sds, that comes of factors of so many rows, fitted elsewhere.

    Their rows are gone. Made-up ones show what a quadratic leaves out of a gradient so far away.
    """
    layout = belief.layout
    at = layout.flatten(belief.loc)
    left_out = torch.zeros_like(at, dtype=torch.float64)
    try:
        for template in templates:
            rows = cover(template, spans.get(template.head, {}), _ROWS)
            terms = Density(model, belief, [model.imagined(one_draw(belief.loc), rows)]).terms
            here = terms.likelihood.expand(at).gradient
            for share, count in fitted:
                if template.head in [one.head for one in share.step.templates]:
                    there = _centre(layout, [share], at)
                    _, gradient, precision = terms.likelihood.expand(there)
                    foreseen = gradient - precision @ (at - there).double()
                    left_out += share.power * count / _ROWS * (here - foreseen)
    except (*MISFITS, NotImplementedError):
        left_out += torch.nan
    whole = Full(belief.dense_precision())
    shifts = whole.solve(left_out).abs() / whole.variance().sqrt()
    error = round(float(shifts.nan_to_num(torch.inf, torch.inf).max()), 3)
    if error <= _TOLERANCE:
        return error, ()
    text = (
        f"some updates were fitted far from this result, whose means may be {error:.2g} sd off; "
        "learn the batches again, or with bcl.Learner(model), which keeps rows"
    )
    return error, (Doubt(text, "revised", size=error / _TOLERANCE),)


def _after(step: Step) -> Gaussian:
    assert step.after is not None
    return as_gaussian(step.after)


def _factor(model: Model, step: Step, forgetting: float) -> tuple[Layout, Quadratic]:
    before, after = as_gaussian(step.before), _after(step)
    own, prior = _prior(model, before, step.templates, after.loc, forgetting)
    after = after.split(own)[0]
    layout = after.layout
    posterior = Quadratic.of(after, layout, model.device)
    others = before.split(layout.keys() - own.keys())[0]  # heads that draws have joined to these
    prior = _in_layout(prior, own, layout, {}, posterior.centre)
    return layout, posterior.plus(prior.plus(Quadratic.of(others, layout, model.device)).scaled(-1))


def _prior(
    model: Model, belief: Gaussian, tasks: Sequence[Task], at: dict[str, Tensor], forgetting: float
) -> tuple[Layout, Quadratic]:
    """That of an update on these tasks, over whole sites. Declared priors are expanded `at`."""
    density = density_after(model, belief, tasks, forgetting).without_rows()
    growth = density.model.growth
    parents = model.schema(tasks).parents
    new = [name for name in parents if set(growth.parts(name)) & set(density.declared)]
    if new and not density.is_gaussian():
        raise InputError(
            f"the prior of the new entries of {new[0]!r} depends on other sites, and cannot be "
            "told from their rows' factor; use bcl.Learner(model), which keeps rows"
        )
    layout, order = growth.order(density.layout)
    point = density.layout.flatten(growth.split({name: at[name] for name in layout}))
    level, slope, curvature = density.expand(point)
    return layout, Quadratic(point[order].double(), level, slope[order], curvature[order][:, order])


def _in_layout(
    factor: Quadratic, own: Layout, layout: Layout, orders: Mapping[Axis, Tensor], centre: Tensor
) -> Quadratic:
    places = _places(own, layout, orders)
    factor = factor.about(centre.double()[places])
    slope = factor.slope.new_zeros(layout.size)
    curvature = slope.new_zeros(layout.size, layout.size)
    slope[places] = factor.slope
    curvature[places[:, None], places] = factor.curvature
    return Quadratic(centre.double(), factor.level, slope, curvature)


def _centre(layout: Layout, shares: Sequence[Share], start: Tensor | None = None) -> Tensor:
    """(size,): each entry's mean in the last of the shares that has it."""
    centre = None if start is None else start.clone()
    for step, _, orders in shares:
        after = _after(step)
        if after.loc:
            loc = after.layout.flatten(after.loc)
            centre = loc.new_zeros(layout.size) if centre is None else centre
            centre[_places(after.layout, layout, orders)] = loc.to(centre)
    assert centre is not None
    return centre


def _places(own: Layout, layout: Layout, orders: Mapping[Axis, Tensor]) -> Tensor:
    """Where the entries of `own` lie in a flat vector of `layout`."""
    places = layout.unflatten(torch.arange(layout.size))
    for name, shape in own.items():
        for axis, size in enumerate(shape):
            order = orders.get((name, axis), torch.arange(size))
            places[name] = places[name].index_select(axis, order[:size])
    return own.flatten(places)
