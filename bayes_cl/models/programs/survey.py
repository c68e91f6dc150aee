"""Finding out what a program is like, by running it on a batch's rows, repeated and altered."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_cl.errors import InputError
from bayes_cl.models.programs.call import Call
from bayes_cl.models.programs.evaluation import Report, Sketch
from bayes_cl.models.programs.runner import Runner
from bayes_cl.posteriors import Gaussian, Layout, Sites
from bayes_cl.task import Rows, Task

TRIAL = 32  # rows in a trial run. What changes with twice as many belongs to the rows.
NOT_ROWS = "If an array is as long as the rows by chance, name it in constants=[…]"
MOST_COMBINATIONS = 256  # of one row's discrete latents


class RowSite(NamedTuple):
    """A site with a value for each row, which can therefore be predicted.

    Attributes:
        name: as the engine has it.
        support: None for a deterministic site.
        sources: the rows of data that an observed value is made from.
        column: the one of them that it equals, or None if it is a transform.
    """

    name: str
    support: Any = None
    sources: tuple[str, ...] = ()
    column: str | None = None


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


def trial_point(layout: Layout, like: Tensor, scale: float = 0.1) -> Sites:
    """The same arbitrary values on every call."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(layout.size, generator=generator, dtype=torch.float64)
    return layout.unflatten(scale * values.to(like))


def repeated(task: Task, count: int) -> Rows:
    """`count` rows: the task's first ones, again and again."""
    return task[torch.arange(count) % min(len(task), TRIAL)].rows


def among_made_up(task: Task, row: int, count: int) -> Rows:
    """One real row, and then made-up ones."""
    made_up = repeated(task.template(), count - 1)
    return {name: torch.cat([task.rows[name][row][None], made_up[name]]) for name in made_up}


def agree(first: Tensor, second: Tensor) -> bool:
    """Whether they differ by rounding alone, which is relative to the largest terms of a sum."""
    if first.shape != second.shape or not first.is_floating_point():
        return first.shape == second.shape and first.equal(second)
    tolerance = 1e-9 if first.dtype == torch.float64 else 1e-4
    typical = float(first.abs().nan_to_num(0, 0, 0).mean().nan_to_num(0, 0))
    return torch.allclose(first, second, tolerance, tolerance * typical + tolerance**2, True)


def survey(runner: Runner, call: Call, task: Task) -> Structure:
    """Refuses a program that cannot be carried from task to task."""
    few, many = (repeated(task, count) for count in (TRIAL, 2 * TRIAL))
    sketch, doubled = (runner.sketch(call, rows) for rows in (few, many))
    _require_shared_latents(sketch, doubled, call, task)
    layout = Layout(sketch.latent)
    call = replace(call, shapes=tuple(layout.items()), discrete=_discrete(sketch, doubled))
    if not layout:
        raise InputError("the program needs a continuous latent site")
    like = torch.zeros((), dtype=runner.dtype, device=next(iter(few.values())).device)
    point = trial_point(layout, like)
    base = runner.report(call, point, few)
    others = [runner.report(call, point, rows) for rows in (many, among_made_up(task, 0, TRIAL))]
    moved = {name: [runner.report(call, at, few) for at in _moves(point, name)] for name in layout}

    def moved_by(read: Any, but: str = "") -> list[str]:
        return [
            name
            for name, reports in moved.items()
            if name != but and not all(_same(read(base), read(report)) for report in reports)
        ]

    by_row = [name for name in sketch.observed if _is_by_row(name, sketch, doubled, "observed")]
    penalties = {
        name: moved_by(lambda report, name=name: [report.terms[name]])
        for name in sketch.observed
        if name not in by_row and _reads_no_row(name, base, others[0])
    }
    if len(penalties) == len(sketch.observed):
        raise _nothing_observed(call, task)
    owners = {name: sites[-1] if sites else None for name, sites in penalties.items()}
    pooled = len(by_row) + len(penalties) < len(sketch.observed)

    parents = {}
    for name in layout:
        found = moved_by(
            lambda one, name=name: [one.priors[name], *one.normals.get(name, ())], name
        )
        for penalty in (penalty for penalty in owners if owners[penalty] == name):
            found += [site for site in penalties[penalty] if site not in (name, *found)]
        if found:
            parents[name] = found
    improper = [name for name in layout if name in sketch.improper or name in owners.values()]
    plain = [name for name in base.normals if name not in parents and name not in improper]
    gaussian = Gaussian.from_diagonal(
        {
            name: base.normals[name][0].to(like).expand(layout[name])
            for name in layout
            if name in plain
        },
        {name: base.normals[name][1].to(like) ** -2 for name in plain},
    )

    observed = _observed_sites(runner, call, point, few, sketch)
    row_sites = {}
    for name in sketch.order:
        if name in observed and name in by_row:
            outcome = name.removesuffix("_observed")
            row_sites[outcome if outcome in sketch.imputed else name] = observed[name]
        elif name in sketch.derived and _follows_its_row(name, sketch, doubled, base, others[1]):
            row_sites[name] = RowSite(name)
    shared = [
        name
        for name in sketch.derived
        if all(
            name in one.derived and agree(base.derived[name], one.derived[name]) for one in others
        )
    ]
    sources = {source for site in observed.values() for source in site.sources}
    return Structure(
        task.template(),
        runner,
        replace(call, penalties=tuple(owners.items()), pooled=pooled),
        sketch,
        layout,
        gaussian,
        parents,
        improper,
        shared,
        row_sites,
        tuple(name for name in task.rows if name in sources),
    )


def _require_shared_latents(sketch: Sketch, doubled: Sketch, call: Call, task: Task) -> None:
    if not sketch.observed:
        raise _nothing_observed(call, task)
    for name, shape in doubled.latent.items():
        if sketch.latent.get(name) != shape:
            raise InputError(
                f"latent site {name!r} has a value for each row (per-datum), which cannot be "
                f"carried on{_not_given(call, task)}. {NOT_ROWS}"
            )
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
    given = call.signature.pair if call.pair else [*task.rows, *task.constants, *call.counts]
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


def _moves(point: Sites, name: str) -> Iterator[Sites]:
    """Both ways, and unevenly, so that neither a clamp nor a sum can hide the move."""
    step = 0.5 + 3 * point[name].abs()
    return (point | {name: point[name] + sign * step} for sign in (1, -1))


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return all(torch.allclose(*pair, 0, 0, True) for pair in zip(first, second, strict=True))


def _is_by_row(name: str, sketch: Sketch, doubled: Sketch, kind: str) -> bool:
    shape = getattr(sketch, kind)[name]
    return shape[:1] == (TRIAL,) and getattr(doubled, kind).get(name) == (2 * TRIAL, *shape[1:])


def _reads_no_row(name: str, base: Report, doubled: Report) -> bool:
    """A sum over rows doubles with them, and sequential plates gain sites."""
    same_sites = base.terms.keys() == doubled.terms.keys()
    return (
        same_sites and bool(base.terms[name].any()) and agree(base.terms[name], doubled.terms[name])
    )


def _follows_its_row(
    name: str, sketch: Sketch, doubled: Sketch, base: Report, alone: Report
) -> bool:
    by_row = _is_by_row(name, sketch, doubled, "derived")
    return by_row and agree(base.derived[name][0], alone.derived[name][0])


def _observed_sites(
    runner: Runner, call: Call, point: Sites, rows: Rows, sketch: Sketch
) -> dict[str, RowSite]:
    """Alter each array in turn, and see which observed values follow it, and whether exactly."""
    rows = {name: values.nan_to_num() for name, values in rows.items()}
    before = runner.report(call, point, rows).values
    follows: dict[str, dict[str, bool]] = {name: {} for name in sketch.outcomes}
    for source, values in rows.items():
        labels = (values == 0).to(values)
        for altered in [labels, values + 2] if values.is_floating_point() else [labels]:
            try:
                after = runner.report(call, point, rows | {source: altered}).values
            except (IndexError, RuntimeError, ValueError):
                continue  # these are indices, or parameters with a range
            for name in (name for name in follows if name in after):
                if after[name].shape == before[name].shape and _same([after[name]], [before[name]]):
                    continue
                beyond_labels = altered is not labels and sketch.outcomes[name].is_discrete
                exact = beyond_labels or _is_copy(after[name], before[name], altered)
                follows[name][source] = follows[name].get(source, True) and exact
    return {
        name: RowSite(
            name, sketch.outcomes[name], tuple(found), next(filter(found.get, found), None)
        )
        for name, found in follows.items()
    }


def _is_copy(after: Tensor, before: Tensor, source: Tensor) -> bool:
    """Entries that did not move are let off, as a masked one may have been filled in."""
    if not after.numel() == before.numel() == source.numel():
        return False
    moved = (after != before).flatten()
    return agree(after.flatten()[moved].float(), source.flatten()[moved].float())
