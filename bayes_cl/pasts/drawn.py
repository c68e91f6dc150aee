"""The draws of another sampler, as the past that a learner starts from."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from bayes_cl.arrays import as_tensor
from bayes_cl.errors import InputError
from bayes_cl.labels import Axis, Grouping, as_labels, by_axis, extended, without_spares
from bayes_cl.models import Model
from bayes_cl.models.base import SMALL, one_draw
from bayes_cl.pasts.base import Past
from bayes_cl.pasts.carried import Carried
from bayes_cl.posteriors import Gaussian, Particles, Sites
from bayes_cl.posteriors.layout import exported_name
from bayes_cl.posteriors.particles import DRAWS_A_VALUE
from bayes_cl.task import Task, groupings_of

Coords = dict[Axis, list[Any]]  # by the sites' exported names

_LEAST_DRAWS = 10


@dataclass(frozen=True, eq=False)
class Drawn(Carried):
    """An earlier fit in the model's own space, until the first rows show what that space is."""

    draws: Sites = field(default_factory=dict)
    coords: Coords = field(default_factory=dict)

    def settled(self, model: Model, tasks: Sequence[Task]) -> Past:
        if tasks[0].head is not None:
            raise InputError("for a model with heads, give from_draws a batch of each as like=")
        return carrying(as_particles(model, self.draws, tasks, whole=False))


def read_draws(draws: Any) -> Sites:
    """{site: (S, …) or (chains, S, …)} from a dict, or from the posterior of ArviZ data."""
    draws = getattr(draws, "posterior", draws)
    if hasattr(draws, "data_vars"):
        if not {"chain", "draw"} <= set(draws.dims):
            raise InputError("ArviZ data need a posterior group with the dimensions chain and draw")
        draws = {
            name: values.transpose("chain", "draw", ...).values
            for name, values in draws.data_vars.items()
        }
    if not isinstance(draws, Mapping) or not draws:
        raise InputError("draws must be ArviZ data, or a dict with an array for each site")
    return {str(name): as_tensor(values, str(name)).clone() for name, values in draws.items()}


def read_coords(draws: Any) -> Coords:
    """What ArviZ data call the entries of each site, where that is not just 0, 1, 2, …"""
    coords = {}
    for name, values in getattr(getattr(draws, "posterior", draws), "data_vars", {}).items():
        for axis, dim in enumerate(dim for dim in values.dims if dim not in ("chain", "draw")):
            names = values[dim].values.tolist()
            if values[dim].dtype.kind in "OSUTiu" and names != [*range(len(names))]:
                coords[exported_name(name), axis] = names
    return coords


def in_order_of(coords: Coords, read: Callable[[Task | None], list[Task]]) -> list[Task]:
    """The tasks that `read` gives after a latest one, with their labels at the draws' entries."""
    tasks = read(None)
    groupings = groupings_of(tasks)
    if not by_axis(groupings):
        return tasks
    ordered = []
    sizes: dict[str, int] = {}
    for grouping in groupings:
        if grouping.labels:
            names = _names_of(grouping, coords)
            labels = as_labels(without_spares(names), "the draws' coords").tolist()
            if isinstance(grouping.labels[0], int):  # spare entries make text of codes
                labels = [int(one) if str(one).lstrip("-").isdecimal() else one for one in labels]
            extended(extended((), labels, "the draws"), grouping.labels, grouping.columns[0])
            grouping = replace(grouping, labels=tuple(labels))
            sizes |= {name: max(len(names), sizes.get(name, 0)) for name in grouping.sizes}
        ordered.append(grouping)
    roles = replace(tasks[-1].roles, groupings=tuple(ordered))
    return read(tasks[-1].template().replace(roles=roles, constants=sizes))


def _names_of(grouping: Grouping, coords: Coords) -> list[Any]:
    axes = [(exported_name(site), axis) for site, axis in grouping.axes]
    found = {tuple(coords[axis]) for axis in axes if axis in coords}
    labels = grouping.labels or ()
    if not found and (not axes or labels == tuple(range(len(labels)))):
        return list(labels)
    if len(found) != 1 or len({*(names := found.pop())}) < len(names):
        raise InputError(
            f"the draws do not say which label of {grouping.columns[0]} each entry of "
            f"{axes[0][0]!r} has; give ArviZ data whose coords hold the labels, in one order"
        )
    return list(names)


@torch.no_grad()
def as_particles(
    model: Model, draws: Sites, tasks: Sequence[Task], whole: bool = True
) -> Particles:
    """In unconstrained space. Unless `whole`, the tasks may have groups that the draws lack."""
    layout = model.layout(tasks)
    own_names = {exported_name(name): name for name in layout if name not in draws}
    draws = {own_names.get(name, name): values for name, values in draws.items()}
    if missing := [name for name in layout if name not in draws]:
        raise InputError(f"the draws lack the site {missing[0]!r}; they have {', '.join(draws)}")
    examples = model.constrain(one_draw(model.initial(Gaussian(), tasks)), tasks)
    given = {name: _pooled(name, draws[name], examples[name][0], whole) for name in layout}
    counts = {len(values) for values in given.values()}
    if len(counts) > 1 or min(counts) < _LEAST_DRAWS:
        raise InputError(
            f"each site needs the same number of draws, {_LEAST_DRAWS} or more, "
            f"not {' and '.join(map(str, sorted(counts)))}"
        )
    filled = {name: _filled(given[name], examples[name]) for name in layout}
    theta = model.unconstrain(filled, tasks)
    restored = model.constrain(theta, tasks)
    for name in layout:
        same = torch.allclose(restored[name], filled[name], rtol=1e-3, atol=1e-4)
        if not (same and theta[name].isfinite().all()):
            raise InputError(
                f"some draws of {name!r} are not finite, or lie outside its support; "
                "give them in the model's own, constrained space"
            )
        if (theta[name] == theta[name][0]).all():
            raise InputError(f"the draws of {name!r} are all the same, so its spread is unknown")
        # Groups lie along the first axes, which a transform leaves as they are.
        for axis, (had, has) in enumerate(zip(given[name].shape, filled[name].shape, strict=True)):
            if had != has:
                theta[name] = theta[name].narrow(axis, 0, had)
    return Particles(theta, next(iter(theta.values())).new_zeros(min(counts)))


def carrying(particles: Particles) -> Carried:
    """The past that is the Gaussian with these draws' moments."""
    size = particles.layout.size
    if size <= SMALL and not particles.suffice:
        raise InputError(
            f"{len(particles)} draws are too few for the covariance of {size} values; "
            f"give {DRAWS_A_VALUE * size} or more"
        )
    return Carried(particles.gaussian(full=size <= SMALL))


def _pooled(name: str, values: Tensor, example: Tensor, whole: bool) -> Tensor:
    """(S, *shape), with any chains one after another."""
    leading = values.dim() - example.dim()
    shape = values.shape[max(leading, 0) :]
    fits = leading in (1, 2) and all(map(operator.le, shape, example.shape))
    if not fits or (whole and shape != example.shape):
        raise InputError(
            f"the draws of {name!r} have shape {tuple(values.shape)}, but the site has "
            f"{tuple(example.shape)}, after one axis of draws or two of chains and draws"
        )
    return values.reshape(-1, *shape).to(example)


def _filled(values: Tensor, example: Tensor) -> Tensor:
    """With the example's entries for the groups that the draws lack."""
    filled = example.expand(len(values), *example.shape[1:]).clone()
    filled[tuple(map(slice, values.shape))] = values
    return filled
