"""What a program is like, and the programs that cannot be carried from task to task."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from bayes_cl.errors import InputError
from bayes_cl.models.programs.call import Call, Shape
from bayes_cl.models.programs.evaluation import Report, Sketch
from bayes_cl.models.programs.reading.row_sites import RowSite, observed_sites, row_sites
from bayes_cl.models.programs.reading.trials import TRIAL, Trials, is_by_row
from bayes_cl.models.programs.runner import Runner
from bayes_cl.posteriors import Gaussian, Layout, Sites
from bayes_cl.task import Rows, Task

NOT_ROWS = "If an array is as long as the rows by chance, name it in constants=[…]"
MOST_COMBINATIONS = 256  # of one row's discrete latents


@dataclass(frozen=True, eq=False)
class Structure:
    """What a program is like for one head, one set of constants and one shape of rows.

    Attributes:
        gaussian: the sites whose prior is an independent Gaussian in unconstrained space.
        parents: for each site with a hierarchical prior, the sites on which that depends.
        improper: the sites whose prior cannot be sampled.
        shared: the deterministic sites that do not depend on the rows.
        row_sites: by the names that the user gave them, in the program's order.
        outcomes: the rows of data that are observed, as they are or transformed.
    """

    template: Task
    runner: Runner
    call: Call
    sketch: Sketch
    layout: Layout
    gaussian: Gaussian
    parents: dict[str, list[str]]
    improper: list[str]
    shared: list[str]
    row_sites: dict[str, RowSite]
    outcomes: tuple[str, ...]

    def report(self, point: Sites, rows: Rows) -> Report:
        return self.runner.report(self.call, {name: point[name] for name in self.layout}, rows)


def survey(runner: Runner, call: Call, task: Task) -> Structure:
    """Refuses a program that cannot be carried from task to task."""
    trials = Trials(runner, call, task)
    if local := _local(trials.sketch, trials.doubled_sketch, call, task):
        call = replace(call, local=local)
        trials = Trials(runner, call, task)
    sketch = trials.sketch
    _require_row_terms(sketch, trials.doubled_sketch)
    layout = Layout(sketch.latent)
    discrete = _discrete(sketch, trials.doubled_sketch)
    if not layout:
        cause = f", and {local[0][0]!r} has a value for each row. {NOT_ROWS}" if local else ""
        raise InputError(f"the program needs a continuous latent site that the rows share{cause}")
    trials.call = replace(call, shapes=tuple(layout.items()), discrete=discrete)

    pooled = [name for name in sketch.observed if not trials.has_row_terms(name)]
    penalties = {name: trials.moves_terms(name) for name in pooled if trials.reads_no_row(name)}
    for name in penalties.keys() - sketch.outcomes.keys():  # a factor may be flat near the point
        penalties[name] = penalties[name] or list(layout)
    if call.head is not None and (tied := [name for name in penalties if penalties[name]]):
        raise InputError(
            f"site {tied[0]!r} reads no row, and in a program with heads it is unclear how often "
            "it counts; make it part of a sampled site's prior"
        )
    if len(penalties) == len(sketch.observed):
        raise _nothing_observed(call, task)
    explained = tuple(name for name in sketch.observed if name not in penalties)
    if local and (summed := [name for name in explained if name in pooled]):
        raise InputError(
            f"site {summed[0]!r} must give a term for each row, since {local[0][0]!r} is a latent "
            "for each row; put it in the rows' plate, unsummed"
        )
    owners = {name: sites[-1] if sites else None for name, sites in penalties.items()}
    improper = [name for name in layout if name in sketch.improper or name in owners.values()]
    parents = _parents(trials, penalties)
    observed = observed_sites(trials)
    sources = {source for site in observed.values() for source in site.sources}
    return Structure(
        template=task.template(),
        runner=runner,
        call=replace(
            trials.call,
            penalties=tuple(owners.items()),
            pooled=len(pooled) > len(owners),
            given=explained if local else (),
        ),
        sketch=sketch,
        layout=layout,
        gaussian=_gaussian(trials, {*parents, *improper}),
        parents=parents,
        improper=improper,
        shared=[name for name in sketch.derived if trials.is_shared(name)],
        row_sites=row_sites(trials, observed),
        outcomes=tuple(name for name in task.rows if name in sources),
    )


def _parents(trials: Trials, penalties: dict[str, list[str]]) -> dict[str, list[str]]:
    """A penalty belongs to the last site that it reads, and the others become its parents."""
    parents = {}
    for name in trials.point:
        shared = [site for sites in penalties.values() if sites[-1:] == [name] for site in sites]
        found = [site for site in dict.fromkeys(trials.moves_prior(name) + shared) if site != name]
        if found:
            parents[name] = found
    return parents


def _gaussian(trials: Trials, excluded: set[str]) -> Gaussian:
    loc = {}
    precision = {}
    for name, value in trials.point.items():
        if name in trials.base.normals and name not in excluded:
            mean, sd = trials.base.normals[name]
            loc[name] = mean.to(value).expand_as(value)
            precision[name] = sd.to(value) ** -2
    return Gaussian.from_diagonal(loc, precision)


def _local(
    sketch: Sketch, doubled: Sketch, call: Call, task: Task
) -> tuple[tuple[str, Shape], ...]:
    """The continuous sites that grow with the rows, each with the shape of one row's entries."""
    if not sketch.observed:
        raise _nothing_observed(call, task)
    names = [name for name, shape in doubled.latent.items() if sketch.latent.get(name) != shape]
    for name in names:
        if not is_by_row(sketch.latent.get(name, ()), doubled.latent[name]):
            raise InputError(
                f"latent site {name!r} grows with the rows, so it must have a value for each row "
                f"along its first axis, as in a vectorised plate{_not_given(call, task)}. "
                + NOT_ROWS
            )
        if name in sketch.improper:
            raise InputError(
                f"latent site {name!r} has a value for each row, so it needs a proper prior that "
                "is neither scaled nor masked"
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
            raise InputError(
                f"latent site {name!r} is discrete, and can be summed out only if it has finitely "
                "many values and lies in the rows' plate"
            )
        sites.append((name, shape[1:], values))
    combinations = math.prod(values ** math.prod(shape) for _, shape, values in sites)
    if combinations > MOST_COMBINATIONS:
        raise InputError(
            f"a row's discrete latents {list(sketch.discrete)} have {combinations:,} combinations, "
            f"and at most {MOST_COMBINATIONS} are summed; sum them out with MixtureSameFamily"
        )
    return tuple(sites)
