"""Finding a program's schema, and refusing programs that cannot be carried from task to task."""

from __future__ import annotations

import math
from dataclasses import replace

from bayes_cl.errors import InputError
from bayes_cl.models.programs.call import Call, Shape
from bayes_cl.models.programs.evaluation import Sketch
from bayes_cl.models.programs.reading.failures import Unstructured
from bayes_cl.models.programs.reading.row_sites import row_sites, sources
from bayes_cl.models.programs.reading.structure import Structure
from bayes_cl.models.programs.reading.trials import TRIAL, Trials, identical, row_axis
from bayes_cl.models.programs.runner import Runner
from bayes_cl.models.schema import Schema
from bayes_cl.task import Task

NOT_ROWS = "If an array is as long as the rows by chance, name it in constants=[…]"
MOST_COMBINATIONS = 256  # of one row's discrete latents


def survey(runner: Runner, call: Call, task: Task) -> Structure:
    """Unless the task says which rows are its outcomes, they are those that some site observes."""
    trials = Trials(runner, call, task)
    if local := _local(trials.sketch, trials.doubled_sketch, call, task):
        call = replace(call, local=local)
        trials = Trials(runner, call, task)
    sketch = trials.sketch
    _require_row_terms(sketch, trials.doubled_sketch)
    discrete = _discrete(sketch, trials.doubled_sketch)
    if not sketch.latent:
        lack = "the program needs a continuous latent site that the rows share"
        if local:
            raise Unstructured(f"{lack}, and {local[0][0]!r} has a value for each row", NOT_ROWS)
        raise InputError(lack)
    trials.call = replace(
        call,
        shapes=tuple(sketch.latent.items()),
        discrete=discrete,
        row_axes=tuple((name, axis) for name, axis in trials.row_axes.items() if axis),
    )
    penalties = _penalties(trials, task)
    owners = {name: sites[-1] if sites else None for name, sites in penalties.items()}
    observed = {source for name in sketch.outcomes for source in sources(trials, name)}
    outcomes = task.roles.outcomes or tuple(name for name in task.rows if name in observed)
    sites = row_sites(trials)
    plates = {
        name: _rows_first(own, trials.row_axes.get(name)) for name, own in sketch.plates.items()
    }
    schema = Schema(
        template=task.replace(roles=replace(task.roles, outcomes=outcomes)).template(),
        row_sites=sites,
        latent=sketch.latent,
        local=dict(local),
        discrete={name: (shape, values) for name, shape, values in discrete},
        observed=sketch.observed,
        derived=sketch.derived,
        row_axes=trials.row_axes,
        plates=plates | {name: plates[site.name] for name, site in sites.items()},
        parents=_parents(trials, penalties),
        penalties=owners,
        improper=tuple(
            name for name in sketch.latent if name in (*sketch.improper, *owners.values())
        ),
        shared=tuple(name for name in sketch.derived if trials.is_shared(name)),
        windowed=trials.windowed,
        imputed=tuple(sketch.imputed),
    )
    return Structure(schema, call.signature, runner, trials.base.normals)


def endless(site: str) -> InputError:
    return InputError(
        f"latent site {site!r} is discrete, and can be summed out only if it has finitely "
        "many values"
    )


def _penalties(trials: Trials, task: Task) -> dict[str, list[str]]:
    """The observed sites and factors that read no row, each with the latent sites that it reads."""
    call = trials.call
    pooled = [name for name in trials.sketch.observed if name not in trials.row_axes]
    penalties = {
        name: trials.sites_in(trials.reads.terms[name])
        for name in pooled
        if trials.reads_no_row(name)
    }
    if call.head is not None and (tied := [name for name in penalties if penalties[name]]):
        raise InputError(
            f"site {tied[0]!r} reads no row, and in a program with heads it is unclear how often "
            "it counts; make it part of a sampled site's prior"
        )
    if len(penalties) == len(trials.sketch.observed):
        raise _nothing_observed(call, task)
    if call.local and (summed := [name for name in pooled if name not in penalties]):
        raise Unstructured(
            f"{call.local[0][0]!r} is a latent for each row, but site {summed[0]!r} sums the rows",
            "It must give a term for each row: put it in the rows' plate, unsummed",
        )
    return penalties


def _parents(trials: Trials, penalties: dict[str, list[str]]) -> dict[str, list[str]]:
    """A penalty belongs to the last site that it reads, and the others become its parents."""
    far = {name: 30 * value for name, value in trials.point.items()}
    moved = trials.runner.report(trials.call, far, trials.rows).normals
    parents = {}
    for place, name in enumerate(trials.point):
        earlier = list(trials.point)[:place]
        read = trials.sites_in(trials.reads.priors[name])
        # A prior that is taken for a fixed Gaussian is never run again, so a trace may not miss.
        fixed = all(map(identical, trials.base.normals.get(name, ()), moved.get(name, ())))
        if not fixed and not set(read) & set(earlier):
            read = earlier
        read = read + [
            site for sites in penalties.values() if sites[-1:] == [name] for site in sites
        ]
        if found := [site for site in earlier if site in read]:
            parents[name] = found
    return parents


def _rows_first(plates: dict[int, str], rows: int | None) -> dict[int, str]:
    """The plates' axes once the rows' has been moved to the front."""
    return {
        0 if axis == rows else axis + (0 <= axis < (rows or 0)): name
        for axis, name in plates.items()
    }


def _local(
    sketch: Sketch, doubled: Sketch, call: Call, task: Task
) -> tuple[tuple[str, Shape], ...]:
    """The continuous sites that grow with the rows, each with the shape of one row's entries."""
    if not sketch.observed:
        raise _nothing_observed(call, task)
    names = [name for name, shape in doubled.latent.items() if sketch.latent.get(name) != shape]
    for name in names:
        if row_axis(sketch.latent.get(name, ()), doubled.latent[name]) != 0:
            raise Unstructured(
                f"latent site {name!r} grows with the rows{_not_given(call, task)}",
                "Give it a value for each row along its first axis, as in a vectorised plate. "
                + NOT_ROWS,
            )
        if name in sketch.improper:
            raise Unstructured(
                f"latent site {name!r} has a value for each row, and no plain prior",
                "Give it a proper prior that is neither scaled nor masked",
            )
    return tuple((name, sketch.latent[name][1:]) for name in names)


def _require_row_terms(sketch: Sketch, doubled: Sketch) -> None:
    for name, shape in sketch.observed.items():
        if math.prod(doubled.observed.get(name, shape)) > 2 * math.prod(shape) > 0:
            raise InputError(
                f"site {name!r} must give one term for each row, but {TRIAL} rows give shape "
                f"{shape}; check that its value has the shape of its distribution"
            )


def _nothing_observed(call: Call, task: Task) -> InputError:
    return InputError(
        "no site observes the data: update needs targets, which a site takes as obs"
        + _not_given(call, task)
    )


def _not_given(call: Call, task: Task) -> str:
    given = [*task.rows, *task.constants, *call.counts]
    left_out = [name for name in call.signature.names if name not in given]
    return f" (not given: {', '.join(left_out)})" if left_out else ""


def _discrete(sketch: Sketch, doubled: Sketch) -> tuple[tuple[str, tuple[int, ...], int], ...]:
    sites = []
    for name in doubled.discrete:
        shape, values = sketch.discrete.get(name, ((), 0))
        if not values or (shape[:1], doubled.discrete[name][0][:1]) != ((TRIAL,), (2 * TRIAL,)):
            if not doubled.discrete[name][1]:
                raise endless(name)
            raise Unstructured(f"latent site {name!r} is discrete, and not in the rows' plate")
        sites.append((name, shape[1:], values))
    combinations = math.prod(values ** math.prod(shape) for _, shape, values in sites)
    if combinations > MOST_COMBINATIONS:
        raise InputError(
            f"a row's discrete latents {list(sketch.discrete)} have {combinations:,} combinations, "
            f"and at most {MOST_COMBINATIONS} are summed; sum them out with MixtureSameFamily"
        )
    return tuple(sites)
