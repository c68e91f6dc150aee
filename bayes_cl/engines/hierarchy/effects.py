"""Which sites of a program are effects, and the program as pieces that are sparse in them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from numpy import ndarray

from bayes_cl.engines.hierarchy.pattern import FEW, Lane, Pattern, Slopes, find_lanes
from bayes_cl.engines.hierarchy.pieces import Run
from bayes_cl.errors import require_choice
from bayes_cl.models.base import one_draw
from bayes_cl.models.programs.priors import share_out
from bayes_cl.models.programs.program import Program
from bayes_cl.posteriors import Sites
from bayes_cl.posteriors.layout import settled
from bayes_cl.task import Task

MOST_OTHERS = 300  # values that are not integrated out. Each costs a pass over the rows.
MOST_DIRECTIONS = 48  # each pair of them does too
_POINTS = 8


class NotSparse(Exception):
    """Why the program has no sparse Hessian."""


class Reading:
    """A program on some tasks, over one flat vector.

    Attributes:
        entries: each site's places in that vector, in the site's shape.
        origin: the declared prior's mean where that is a Gaussian, and else zero.
    """

    def __init__(self, model: Program, tasks: Sequence[Task]) -> None:
        self.model = model
        self.tasks = [task[:] for task in tasks]
        self.layout = model.layout(tasks)
        self.schema = model.schema(tasks)
        self.size = self.layout.size
        self.like = model.structure(tasks[0]).zero
        self.eps = torch.finfo(self.like.dtype).eps
        places = self.layout.unflatten(torch.arange(self.size))
        self.entries = {name: own.numpy() for name, own in places.items()}
        self.origin = self.embedded(model.gaussian_prior(tasks).loc, np.zeros(self.size))

    def corner(self, shapes: Sites) -> ndarray:
        """The places of sites that had these shapes before they grew."""
        parts = [self.entries[name][tuple(map(slice, own.shape))] for name, own in shapes.items()]
        return np.concatenate([np.zeros(0, int), *map(np.ravel, parts)])

    def embedded(self, values: Sites, others: ndarray) -> ndarray:
        flat = others.copy()
        for name, own in values.items():
            flat[self.corner({name: own})] = own.numpy(force=True).ravel()
        return flat

    def named(self, entry: int) -> tuple[str, int]:
        """An entry's site, and its flat index there."""
        name = next(
            name for name, own in self.entries.items() if own.size and entry <= own.flat[-1]
        )
        return name, int(entry - self.entries[name].flat[0])

    def by_site(self, flat: ndarray) -> Sites:
        return settled(self.layout.unflatten(torch.tensor(flat)))

    def marked(self, sites: Sequence[str]) -> ndarray:
        marks = np.zeros(self.size, bool)
        for name in sites:
            marks[self.entries[name]] = True
        return marks

    def run(self, task: Task, shares: ndarray) -> Run:
        """With no pattern yet. `shares` is the power of each of its entries' declared priors."""
        structure = self.model.structure(task)
        if task.weights is not None and task.weights.any():  # one of no weight may be impossible
            task = task[task.weights != 0]
        places = np.concatenate([self.entries[name].ravel() for name in structure.layout])
        weights = np.ones(len(task)) if task.weights is None else task.weights.numpy(force=True)
        termwise = structure.runner.termwise(structure.call, task.rows)
        weights = np.concatenate([shares + np.zeros(len(places)), weights])
        return Run(termwise, places, weights, Pattern.of([], len(places), 0))

    def runs(self, shares: ndarray) -> list[Run]:
        layouts = [self.model.structure(task).layout for task in self.tasks]
        each = share_out(layouts, self.layout.unflatten(torch.from_numpy(shares)))
        return [self.run(task, own.numpy()) for task, own in zip(self.tasks, each, strict=True)]

    @cached_property
    def spreads(self) -> dict[str, ndarray]:
        """The non-centred sites, each with the entries that reach the rows only by scaling it."""
        if self.schema.local:
            return {}
        runs = [self.run(task, np.zeros(())) for task in self.tasks]
        vectors = [name for name in self._unbounded if self.entries[name].size > 1]
        jitter = np.random.default_rng(0).normal(0, 1e-3, self.size)

        def moved(sites: list[str]) -> ndarray:
            at = (self.origin + jitter) * ~self.marked([one for one in vectors if one not in sites])
            return np.any([run.gradient(at) for run in runs], 0)

        small = self.marked([name for name, own in self.entries.items() if own.size <= FEW])
        active = moved([])
        idle = small & ~active
        # A network's first layer also wakes the second, but is itself idle without it.
        vectors_alone = [name for name in vectors if active[self.entries[name]].any()]
        found = {name: idle & moved([name]) & ~self.marked([name]) for name in vectors_alone}
        return {name: np.flatnonzero(marks) for name, marks in found.items() if marks.any()}

    @cached_property
    def hierarchical(self) -> list[str]:
        """The sites that have no sound joint mode. A few scales with a common prior have one."""
        parents = {name for own in self.schema.parents.values() for name in own}
        scales = np.concatenate([np.zeros(0, int), *self.spreads.values()])

        def is_effect(name: str) -> bool:
            own = self.entries[name]
            is_scale = name not in self._unbounded and name in parents and own.size <= FEW
            return own.size > 1 and not is_scale and not np.isin(own, scales).any()

        return [*filter(is_effect, self.linked)]

    @property
    def linked(self) -> list[str]:
        """The sites whose priors read others, in either form."""
        return [name for name in self.layout if name in self.schema.parents or name in self.spreads]

    def sparse(
        self,
        shares: ndarray,
        near: ndarray,
        sites: Sequence[str] | None = None,
        earlier: Sequence[str] = (),
    ) -> tuple[list[Run], list[str]]:
        """The pieces, and the effects: `sites`; or the hierarchical, `earlier` and large ones."""
        if self.schema.local:
            raise NotSparse(f"each row has a latent of its own, {next(iter(self.schema.local))!r}")
        for name in sites or ():
            require_choice("site", name, *self.layout)
        runs = self.runs(shares)
        needed = [*self.hierarchical, *earlier] if sites is None else sites
        large = [name for name, own in self.entries.items() if own.size > FEW and sites is None]
        lanes = {}
        for name in (name for name in self.layout if name in needed or name in large):
            each = [self._lanes(run, name, near) for run in runs]
            if (found := [own for own in each if own is not None]) == each:
                lanes[name] = found
            elif name in needed or self.entries[name].size > MOST_OTHERS:
                raise NotSparse(f"a row or a prior reads too many entries of {name!r} at once")
        if (others := int((~self.marked([*lanes])).sum())) > MOST_OTHERS:
            raise NotSparse(f"{others:,} values are no group's, and the limit is {MOST_OTHERS}")
        for place, run in enumerate(runs):
            own = [lane for each in lanes.values() for lane in each[place]]
            if sum(lane.width for lane in own) > MOST_DIRECTIONS:
                raise NotSparse(f"a row reads more than about {MOST_DIRECTIONS} effects")
            pattern = Pattern.of(own, len(run.places), len(run.weights))
            runs[place] = Run(run.termwise, run.places, run.weights, pattern)
        if not lanes:
            raise NotSparse("it has no group effects")
        return runs, [*lanes]

    @cached_property
    def _unbounded(self) -> list[str]:
        at = self.layout.unflatten(torch.full((self.size,), -0.5).to(self.like))
        values = self.model.constrain(one_draw(at), self.tasks)
        return [name for name in at if values[name][0].equal(at[name].to(values[name]))]

    def _lanes(self, run: Run, site: str, near: ndarray) -> list[Lane] | None:
        own = np.full(self.size, -1)
        own[run.places] = np.arange(len(run.places))
        if (own[self.entries[site]] < 0).any():  # it is another head's
            return []

        def trials() -> Iterator[Slopes]:
            """The others stay near, since a large covariate would make a likelihood saturate."""
            random = np.random.default_rng(0)
            for point in range(_POINTS):
                sds = np.where(self.marked([site]), 0.3 / 3 ** (point // 2), 1e-3)
                yield partial(run.termwise.slopes, random.normal(near, sds)[run.places])

        return find_lanes(trials(), len(run.places), own[self.entries[site]])
