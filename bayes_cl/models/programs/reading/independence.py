"""The numerical check that rows are independent: no trace shows which row an entry came from."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.models.programs.evaluation import Report
from bayes_cl.models.programs.reading.failures import Unstructured
from bayes_cl.models.programs.reading.structure import Structure
from bayes_cl.models.programs.reading.survey import NOT_ROWS
from bayes_cl.models.programs.reading.trials import agree, among_made_up, repeated
from bayes_cl.posteriors import Sites
from bayes_cl.task import Task

_MOST_CHEAP = 20_000  # global values
_DECODER_ROWS = 64


class Dependence(NamedTuple):
    """A site that ties rows together: by its prior if it is latent, and else by its terms."""

    site: str
    in_prior: bool = False

    def refusal(self) -> Unstructured:
        if self.in_prior:
            return Unstructured(
                f"the prior of site {self.site!r} depends on the data",
                f"Use fixed numbers in place of such things as y.mean(). {NOT_ROWS}",
            )
        return Unstructured(
            f"at site {self.site!r} the likelihood of a row depends on the other rows or on its "
            "place",
            "Pass the time or the lags as data, and compute such things as x.mean() or x.max() "
            f"outside the program. {NOT_ROWS}",
        )


def dependence(structure: Structure, task: Task) -> Dependence | None:
    """The first that shows on these real rows, at two values of the latents."""
    rows = structure.stretched(task)[0]
    if structure.schema.local and structure.layout.size > _MOST_CHEAP:  # a decoder is slow
        rows = rows[:_DECODER_ROWS]
    found = (_at(structure, rows, structure.trial_point(scale)) for scale in (0.1, 1.0))
    return next(filter(None, found), None)


def _at(structure: Structure, task: Task, point: Sites) -> Dependence | None:
    """Permuted, split or among other rows, the prior and each row's terms must stay the same."""
    size = len(task)
    whole = structure.report(point, task.rows)
    order = torch.randperm(size, generator=torch.Generator().manual_seed(0))
    parts = [order, *torch.arange(size).chunk(2), order[:1].expand(size // 2)]
    reports = [structure.report(point, task[part].rows) for part in parts]
    parts.append(order[-1:])
    reports.append(structure.report(point, among_made_up(task, int(order[-1]), size // 2)))
    made_up = structure.report(point, repeated(task.template(), size // 2))
    for report in (*reports, made_up):
        for name, density in whole.priors.items():
            if name not in report.priors or not agree(density, report.priors[name]):
                return Dependence(name, in_prior=True)

    schema = structure.schema
    by_row = [
        name for name in whole.terms if name in schema.row_axes | schema.local | schema.discrete
    ]
    for name in by_row:
        if not agree(made_up.terms[name][:, :-1], reports[-1].terms[name][:, 1:]):
            return Dependence(name)
        if not all(_same_rows(name, whole, *pair) for pair in zip(parts, reports, strict=True)):
            return Dependence(name)

    apart = {*by_row, *schema.penalties}

    def pooled(report: Report) -> Tensor:
        sums = [terms.sum() for name, terms in report.terms.items() if name not in apart]
        return sum(sums, structure.zero)

    for total in pooled(reports[0]), pooled(reports[1]) + pooled(reports[2]):
        if not agree(pooled(whole), total):
            return Dependence(next(name for name in whole.terms if name not in apart))
    return None


def _same_rows(site: str, whole: Report, part: Tensor, report: Report) -> bool:
    """In float32 a large outcome swamps the terms, but the parameters still show a change."""
    found = report.parameters.get(site, {})
    return agree(whole.terms[site][:, part], report.terms[site][:, : len(part)]) and all(
        agree(values[part], found[name][: len(part)])
        for name, values in whole.parameters.get(site, {}).items()
        if name in found
    )
