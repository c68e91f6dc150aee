"""Refusing a batch on which a program would be silently wrong."""

from __future__ import annotations

import math
from contextlib import suppress

import torch
from torch import Tensor

from bayes_cl.arrays import require_finite
from bayes_cl.errors import InputError
from bayes_cl.models.programs.call import SITE_VALUE
from bayes_cl.models.programs.evaluation import Evaluation, Report
from bayes_cl.models.programs.reading.failures import Unstructured
from bayes_cl.models.programs.reading.structure import Structure
from bayes_cl.models.programs.reading.trials import TRIAL, agree, repeated, trial_point
from bayes_cl.models.schema import Schema
from bayes_cl.posteriors import Sites
from bayes_cl.posteriors.growth import Growth
from bayes_cl.task import Rows, Task

_FEW_ROWS = 8
FAR = (30.0, -30.0, 1e6, -1e6)  # unconstrained values at which a latent bound is out of the way


def check_rows(structure: Structure, task: Task) -> None:
    """Refuse rows that the program cannot explain. Good ones cost one evaluation."""
    for name, values in task.inputs.items():  # it is for an outcome's site to judge its gaps
        require_finite(values, name, columns=task.roles.columns.get(name, ()))
    stretched, origins = structure.stretched(task)
    point = structure.trial_point()
    try:
        whole = structure.report(point, _with_usable_blanks(stretched), strict=True)
    except IndexError as error:
        _name_negative_index(task, error)
        raise
    for site in structure.schema.row_sites.values():
        if site.name in whole.terms and whole.terms[site.name].shape[1:2] != (len(origins),):
            raise Unstructured(
                f"site {site.name!r} observes only some of the rows", "Mask the others"
            )
    _check_support(structure, stretched, origins, point, whole)


def are_plainly_good(structure: Structure, task: Task) -> bool:
    """Whether a few rows would pass `check_rows`, at a third of its cost. False proves nothing."""
    schema = structure.schema
    if (
        len(task) >= _FEW_ROWS
        or schema.local
        or schema.discrete
        or schema.imputed
        or schema.penalties
    ):
        return False
    given = (values for name, values in task.rows.items() if name not in task.roles.blank)
    if not all(math.isfinite(values.sum()) for values in given):
        return False
    is_judged = not task.roles.blank or any(_is_given(schema, one, task) for one in schema.observed)
    read = Evaluation.is_finite if is_judged else Evaluation.has_rows
    with suppress(Exception):
        rows = _with_usable_blanks(task)
        return structure.runner.admits(read, structure.call, structure.usual_point, rows)
    return False


def check_continuation(
    before: Structure, widened: Structure, after: Structure, ranges: dict[str, tuple[int, int]]
) -> None:
    """New constants may add entries to sites, but must leave the meaning of the old ones alone.

    `widened` is `before` with the plates of `after`, and `ranges` are those of the earlier indices.
    """
    growth = Growth(before.layout, after.layout)
    point = trial_point(before.layout | widened.layout | after.layout, after.zero)
    rows = _spanning(before, ranges, growth.split(point))
    old = before.report(growth.split(point), rows)
    new = after.report(point, repeated(after.template, TRIAL))
    priors = growth.split(new.priors)
    for name in (name for name in old.priors if name in priors):
        values = new.latents[name][tuple(map(slice, old.latents[name].shape))]  # bounds may move
        if not (agree(old.priors[name], priors[name]) and agree(old.latents[name], values)):
            raise Unstructured(
                f"the prior of site {name!r} changes with the constants, so it would differ "
                "between tasks",
                "A site can grow only along a plate, where its old entries keep their prior",
            )
    if widened is before:
        return
    again = widened.report(point, rows)
    for name in old.terms.keys() - before.schema.penalties.keys():
        if not agree(old.terms[name], again.terms[name]):
            raise Unstructured(
                f"at site {name!r} earlier rows would depend on the new entries of "
                f"{', '.join(growth.added)}, as under a sum-to-zero constraint",
                "Give the plate its full size from the first task on",
            )


def _spanning(structure: Structure, ranges: dict[str, tuple[int, int]], point: Sites) -> Rows:
    """Made-up rows whose indices run over their ranges, ends included, in many combinations."""
    rows = repeated(structure.template, TRIAL)
    lowest = {name: rows[name] + low for name, (low, _) in ranges.items()}
    generator = torch.Generator().manual_seed(0)
    spread = {}
    for name, (low, high) in ranges.items():
        values = torch.randint(low, high + 1, rows[name].shape, generator=generator)
        values[0] = low
        values[1] = high
        spread[name] = values.to(rows[name].device)
    try:
        structure.report(point, rows | spread, strict=True)
    except IndexError:  # not every combination need exist
        return rows | lowest
    return rows | spread


def _with_usable_blanks(task: Task) -> Rows:
    """An index that was left out holds 0, which `a[g - 1]` would make negative."""
    ranges = task.roles.ranges
    return task.rows | {
        name: task.rows[name] + ranges[name][0] for name in task.roles.blank if name in ranges
    }


def _name_negative_index(task: Task, error: IndexError) -> None:
    """Both engines count −1, which is pandas' code for a missing category, from the end."""
    for name, values in task.rows.items():
        if values.dtype == torch.long and (values < 0).any() and "index -" in str(error):
            place = tuple((values < 0).nonzero()[0].tolist())
            message = f"{name} has {values[place]} in row {place[0]}, but indices begin at 0"
            raise InputError(message) from error


def _is_given(schema: Schema, name: str, task: Task) -> bool:
    """Whether the task has what this site observes, and not just placeholders."""
    sources = next(
        (one.sources for one in schema.row_sites.values() if one.name == name), task.rows
    )
    return set(task.roles.blank).isdisjoint(sources) or SITE_VALUE + name in task.rows


def _check_support(
    structure: Structure, task: Task, origins: Tensor, point: Sites, whole: Report
) -> None:
    """A support's bound may be latent, so a value is refused only if no latent value admits it."""
    sites = {site.name: site for site in structure.schema.row_sites.values()}
    gaps = structure.schema.imputed or not all(one.isfinite().all() for one in task.rows.values())

    def valid(report: Report, name: str) -> Tensor:
        terms = report.terms[name]
        if name in structure.schema.windowed:
            return terms.isfinite().any(0) | report.values[name].isfinite()
        defined = terms.isfinite().any(0) & ~terms.isnan().any(0) if gaps else torch.tensor(True)
        return report.valid[name] & defined

    for name in whole.valid:
        if not _is_given(structure.schema, name, task):
            continue
        site = sites.get(name)
        admitted = valid(whole, name)
        for level in FAR:
            if not admitted.all():
                far = {site: torch.full_like(value, level) for site, value in point.items()}
                admitted = admitted | valid(structure.report(far, task.rows), name)
        if admitted.all():
            continue
        if site is None:
            raise InputError(f"a value is out of range for site {name!r}, or is NaN or infinite")
        place = int((~admitted).nonzero()[0, 0])
        value = whole.values[name][place]
        row = int(origins[place])
        source = ", ".join(site.sources) or "the value"
        if value.isnan().any():
            raise InputError(f"{source} has NaN in row {row}; mask it, as with obs_mask=")
        if value.isinf().any():
            raise InputError(f"{source} has an infinite value in row {row}")
        if whole.valid[name][place].all():
            raise Unstructured(
                f"site {name!r} reads a value that is missing in row {row}",
                "To impute that, sample a latent for each row and use it in the gaps",
            )
        raise InputError(
            f"{source} in row {row} ({value.tolist()}) is out of range for site {name!r}: "
            f"{site.support}"
        )
