"""Laplace's marginal for a hierarchy of many groups, in which no matrix over all of them is dense.

`effects` and `pattern` read the program, `pieces` and `memory` make up its density, and `marginal`
finds the mode. `skews` and `quadrature` are about what a Gaussian there gets wrong.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayes_cl.engines.hierarchy.effects import NotSparse, Reading
from bayes_cl.engines.hierarchy.marginal import Marginal, Mode, Volume, find_mode
from bayes_cl.engines.hierarchy.memory import Memory, as_remembered
from bayes_cl.engines.hierarchy.pattern import FEW
from bayes_cl.engines.hierarchy.pieces import Run, Sum
from bayes_cl.models import Model
from bayes_cl.models.programs.program import Program
from bayes_cl.posteriors import Gaussian, Layout, Posterior
from bayes_cl.posteriors.hierarchy import Hierarchical, Remembered
from bayes_cl.task import Task, merge_by_head

_FEW_SCALES = 4  # so many are each well known, and may be maximised with their prior's sites


class Found(NamedTuple):
    mode: Mode
    runs: list[Run]
    memories: list[Memory]
    sites: list[str]  # those that were integrated out

    def unsuited(self, reading: Reading) -> str:
        """Why Laplace's integral may be far off, by more than a check at its mode can show."""
        for name in reading.linked:
            if name not in self.sites and reading.entries[name].size > _FEW_SCALES:
                return f"{name!r} scales other effects, and has a fitted prior of its own"
        for run in () if self.mode.look.is_gaussian else self.runs:
            if lanes := run.saddles(self.mode.look.point):
                one, other = (reading.named(run.places[lane.entries[0]])[0] for lane in lanes)
                return f"the effects in {one!r} and in {other!r} multiply or scale each other"
        return ""


def has_many(model: Model, tasks: Sequence[Task]) -> bool:
    """Whether it is a plain program of independent rows that may have many groups."""
    if not isinstance(model, Program) or model.is_neural or model.schema(tasks).dependence:
        return False
    largest = max(map(math.prod, model.schema(tasks).latent.values()))
    return largest > FEW or not model.is_small(tasks)


def read(model: Model, tasks: Sequence[Task]) -> Reading:
    """Of whole sites: growth only adds rows and columns to a sparse matrix."""
    if not isinstance(model, Program):
        raise NotSparse("it is not a program")
    return Reading(model.growing(Layout({}), tasks), merge_by_head(tasks))


def is_exact(reading: Reading) -> bool:
    """Whether it is a sparse hierarchy whose effects are Gaussian, given the other sites."""
    try:
        runs, sites = reading.sparse(np.ones(reading.size), reading.origin)
    except NotSparse:
        return False
    moved = reading.origin + np.random.default_rng(0).normal(size=reading.size) * reading.marked(
        sites
    )
    here, there = (Sum(runs).expand(at).entries for at in (reading.origin, moved))
    return bool(reading.hierarchical) and np.array_equal(here, there)


def precision_of(belief: Posterior) -> Hierarchical | None:
    blocks = belief.blocks if isinstance(belief, Gaussian) else ()
    return next((own for _, own in blocks if isinstance(own, Hierarchical)), None)


def remembered_in(prior: Gaussian) -> Sequence[Remembered]:
    """What it holds beyond the declared priors."""
    prior = prior.split(prior.new)[1]
    own = precision_of(prior)
    if own and own.remembered and len(prior.blocks) == 1:
        return own.remembered
    return [as_remembered(prior)] if prior.loc else []


def search(
    reading: Reading,
    remembered: Sequence[Remembered],
    previous: Posterior,
    integrate: Sequence[str] | None = None,
) -> Found:
    """For the declared priors, times what is remembered, times the rows; from `previous`."""
    shares = np.ones(reading.size)
    for own in remembered:
        if foreign := own.centre.keys() - reading.layout.keys():
            raise NotSparse(f"site {min(foreign)!r} is another head's, whose rows are gone")
        shares[reading.corner(own.centre)] -= own.priors
    near, own_precision = previous.mean, precision_of(previous)
    volume = Volume(*own_precision.volume) if own_precision and own_precision.volume else None
    # One batch may not show that a site is non-centred.
    earlier = [site for own in remembered for site in own.scales.effects]
    start = reading.embedded({n: near[n] for n in reading.layout if n in near}, reading.origin)
    for _ in range(2):  # a term may be flat at the start, and not at the mode
        runs, sites = reading.sparse(shares, start, integrate, earlier)
        effects = reading.marked(sites)
        memories = [Memory(reading, own, effects) for own in remembered]
        first = Marginal(Sum([*runs, *memories]), effects, reading.eps).look(start)
        if first is None:
            raise NotSparse(f"no mode of {', '.join(sites)} was found, given the other sites")
        mode = find_mode(first, volume)
        if mode.look.is_whole:
            return Found(mode, runs, memories, sites)
        start = mode.look.point
    raise NotSparse("which effects a row reads depends on the values of the sites")
