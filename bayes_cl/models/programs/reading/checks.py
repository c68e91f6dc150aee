"""Refusing data on which a program would be silently wrong. Each check runs on the real batch."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from bayes_cl.arguments import given_as_pair
from bayes_cl.arrays import require_finite
from bayes_cl.errors import InputError
from bayes_cl.models.programs.call import SITE_VALUE
from bayes_cl.models.programs.evaluation import Report
from bayes_cl.models.programs.reading.survey import NOT_ROWS, Structure
from bayes_cl.models.programs.reading.trials import (
    TRIAL,
    agree,
    among_made_up,
    repeated,
    trial_point,
    with_trial_latents,
)
from bayes_cl.posteriors import Sites
from bayes_cl.posteriors.growth import Growth
from bayes_cl.task import Rows, Task

_MOST_CHEAP = 20_000  # global values
_DECODER_ROWS = 64
_FAR = (30.0, -30.0, 1e6, -1e6)  # unconstrained values at which a latent bound is out of the way


def check_rows(structure: Structure, task: Task, tried: bool = False) -> None:
    """Refuse rows that the program cannot explain, or whose terms depend on each other.

    A decoder is slow, so its rows' independence is tried on a few, unless it has been `tried`.
    """
    size = 2 * math.ceil(structure.runner.room_for(max(len(task), 8)) / 2)
    origins = torch.arange(size) * len(task) // size  # every row once or more, in order
    stretched = with_trial_latents(task[origins], structure.call, structure.runner.dtype)
    for name, values in task.rows.items():
        require_finite(values, name, missing=name in task.roles.outcomes)
        if values.dtype == torch.long and values.dim() == 1 and not given_as_pair(task):
            _require_indices(values, name)
    point = _point(structure, task)
    whole = structure.report(point, stretched.rows)
    for site in structure.row_sites.values():
        if site.name in whole.terms and whole.terms[site.name].shape[1:2] != (size,):
            raise InputError(f"site {site.name!r} observes only some of the rows; mask the others")
    _check_support(structure, stretched, origins, point, whole)
    has_decoder = bool(structure.call.local) and structure.layout.size > _MOST_CHEAP
    if not (task.roles.blank or (has_decoder and tried)):
        if has_decoder:
            stretched = stretched[:_DECODER_ROWS]
            whole = structure.report(point, stretched.rows)
        _check_independence(structure, stretched, point, whole)
        far = _point(structure, task, scale=1.0)
        _check_independence(structure, stretched, far, structure.report(far, stretched.rows))


def check_continuation(
    before: Structure, widened: Structure, after: Structure, ranges: dict[str, tuple[int, int]]
) -> None:
    """New constants may add entries to sites, but must leave the meaning of the old ones alone.

    `widened` is `before` with the plates of `after`, and `ranges` are those of the earlier indices.
    """
    growth = Growth(before.layout, after.layout)
    point = trial_point(before.layout | widened.layout | after.layout, _like(after, after.template))
    rows = _spanning(before, ranges, growth.split(point))
    old = before.report(growth.split(point), rows)
    new = after.report(point, repeated(after.template, TRIAL))
    priors = growth.split(new.priors)
    for name in (name for name in old.priors if name in priors):
        values = new.latents[name][tuple(map(slice, old.latents[name].shape))]  # bounds may move
        if not (agree(old.priors[name], priors[name]) and agree(old.latents[name], values)):
            raise InputError(
                f"the prior of site {name!r} changes with the constants, so it would differ "
                "between tasks; a site can grow only along a plate, where its old entries keep "
                "their prior"
            )
    if widened is before:
        return
    again = widened.report(point, rows)
    for name in old.terms.keys() - dict(before.call.penalties):
        if not agree(old.terms[name], again.terms[name]):
            raise InputError(
                f"at site {name!r} earlier rows would depend on the new entries of "
                f"{', '.join(growth.added)}, as under a sum-to-zero constraint; "
                "give the plate its full size from the first task on"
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
        structure.report(point, rows | spread)
    except IndexError:  # not every combination need exist
        return rows | lowest
    return rows | spread


def _require_indices(values: Tensor, name: str) -> None:
    """Both engines count −1, which is pandas' code for a missing category, from the end."""
    if (values < 0).any():
        row = int((values < 0).nonzero()[0])
        raise InputError(f"{name} has {values[row]} in row {row}, but indices begin at 0")


def _like(structure: Structure, task: Task) -> Tensor:
    return next(iter(task.rows.values())).new_zeros((), dtype=structure.runner.dtype)


def _point(structure: Structure, task: Task, scale: float = 0.1) -> Sites:
    return trial_point(structure.layout, _like(structure, task), scale)


def _check_support(
    structure: Structure, task: Task, origins: Tensor, point: Sites, whole: Report
) -> None:
    """A support's bound may be latent, so a value is refused only if no latent value admits it."""
    sites = {site.name: site for site in structure.row_sites.values()}
    gaps = structure.sketch.imputed or any(values.isnan().any() for values in task.rows.values())

    def valid(report: Report, name: str) -> Tensor:
        defined = ~report.terms[name].isnan().any(0) if gaps else torch.tensor(True)
        return report.valid[name] & defined

    for name in whole.valid:
        site = sites.get(name)
        sources = site.sources if site else tuple(task.rows)
        if set(sources) & set(task.roles.blank) and SITE_VALUE + name not in task.rows:
            continue
        admitted = valid(whole, name)
        for level in _FAR:
            if not admitted.all():
                far = {site: torch.full_like(value, level) for site, value in point.items()}
                admitted = admitted | valid(structure.report(far, task.rows), name)
        if admitted.all():
            continue
        if site is None:
            raise InputError(f"a value is out of range for site {name!r}, or is NaN")
        place = int((~admitted).nonzero()[0, 0])
        value = whole.values[name][place]
        row = int(origins[place])
        source = ", ".join(sources) or "the value"
        if value.isnan().any():
            raise InputError(f"{source} has NaN in row {row}; mask it, as with obs_mask=")
        if whole.valid[name][place].all():
            raise InputError(
                f"site {name!r} reads a value that is missing in row {row}; "
                "to impute that, sample a latent for each row and use it in the gaps"
            )
        raise InputError(
            f"{source} in row {row} ({value.tolist()}) is out of range for site {name!r}: "
            f"{site.support}"
        )


def _check_independence(structure: Structure, task: Task, point: Sites, whole: Report) -> None:
    """Permuted, split or among other rows, the prior and each row's terms must stay the same."""
    size = len(task)
    order = torch.randperm(size, generator=torch.Generator().manual_seed(0))
    halves = torch.arange(size).chunk(2)
    parts = [order, *halves, order[:1].expand(size // 2)]
    reports = [structure.report(point, task[part].rows) for part in parts]
    parts.append(order[-1:])
    reports.append(structure.report(point, among_made_up(task, int(order[-1]), size // 2)))
    made_up = structure.report(point, repeated(task.template(), size // 2))
    for report in (*reports, made_up):
        for name, density in whole.priors.items():
            if name not in report.priors or not agree(density, report.priors[name]):
                raise InputError(
                    f"the prior of site {name!r} depends on the data, so it would differ between "
                    f"tasks; use fixed numbers in place of such things as y.mean(). {NOT_ROWS}"
                )
    sketch = structure.sketch
    shapes = sketch.observed | sketch.local
    shapes |= {name: shape for name, (shape, _) in sketch.discrete.items()}
    by_row = [
        name
        for name, terms in whole.terms.items()
        if shapes.get(name, ())[:1] == (TRIAL,) and terms.shape[1:2] == (size,)
    ]
    for name in by_row:
        for part, report in zip(parts, reports, strict=True):
            if not agree(whole.terms[name][:, part], report.terms[name][:, : len(part)]):
                raise _dependent(name)
        if not agree(made_up.terms[name][:, :-1], reports[-1].terms[name][:, 1:]):
            raise _dependent(name)
        # In float32 a large outcome swamps the terms, but the parameters still show it.
        for parameter in whole.parameters.get(name, {}).keys() & reports[1].parameters.get(
            name, {}
        ):
            for part, report in zip(parts, reports, strict=True):
                found = report.parameters[name].get(parameter)
                expected = whole.parameters[name][parameter][part]
                if found is not None and not agree(expected, found[: len(part)]):
                    raise _dependent(name)
    apart = {*by_row, *dict(structure.call.penalties)}

    def pooled(report: Report) -> Tensor:
        sums = [terms.sum() for name, terms in report.terms.items() if name not in apart]
        return sum(sums, _like(structure, task))

    for total in pooled(reports[0]), pooled(reports[1]) + pooled(reports[2]):
        if not agree(pooled(whole), total):
            raise _dependent(next(name for name in whole.terms if name not in apart))


def _dependent(site: str) -> InputError:
    return InputError(
        f"at site {site!r} the likelihood of a row depends on the other rows or on its place, so "
        "it would change with how the data are cut into tasks. Pass the time or the lags as data, "
        f"and compute such things as x.mean() or x.max() outside the program. {NOT_ROWS}"
    )
