"""Finding a program's sites on all its rows, and refusing rows that it cannot explain."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bayes_cl.arrays import require_finite
from bayes_cl.errors import InputError
from bayes_cl.models.programs.call import Call
from bayes_cl.models.programs.evaluation import Evaluation, Report, Sketch
from bayes_cl.models.programs.reading.checks import FAR
from bayes_cl.models.programs.reading.structure import Structure
from bayes_cl.models.programs.reading.trials import trial_point
from bayes_cl.models.programs.runner import Read, Runner, at_point
from bayes_cl.models.programs.whole.data import Data
from bayes_cl.models.programs.whole.discrete import with_discrete
from bayes_cl.models.schema import Schema
from bayes_cl.posteriors import Layout, Sites
from bayes_cl.task import Task


@dataclass(frozen=True, eq=False)
class WholeStructure(Structure):
    """Its runner is its own, so what is compiled for these rows goes when it does."""

    whole_call: Call

    @property
    def call(self) -> Call:  # type: ignore[override]
        return self.whole_call

    @cached_property
    def trial(self) -> Report:
        return self.report(self.trial_point(), self.template.rows, strict=True)

    @cached_property
    def largest(self) -> int:
        """The most numbers in any one array of a run, such as a Gaussian process's matrix."""
        point = self.trial_point()
        return self.runner.largest(Evaluation.log_likelihood, self.call, point, self.template.rows)

    def at(self, point: Sites, read: Read) -> Any:
        return at_point(self.runner, read, self.call, point, self.template)


def survey(runner: Runner, call: Call, sketch: Sketch, task: Task) -> WholeStructure:
    template = task.template()
    like = next(iter(template.rows.values())).new_zeros((), dtype=runner.dtype)
    if not sketch.observed:
        raise InputError(
            "no site observes the data: update needs targets, which a site takes as obs"
        )
    if not Layout(sketch.latent).size:
        raise InputError("the program needs a continuous latent site")
    call = replace(call, shapes=tuple(sketch.latent.items()))
    point = trial_point(Layout(sketch.latent), like, scale=0.5)
    varying: list[str] = []
    if sketch.discrete:
        call, varying = with_discrete(runner, call, sketch, point, template)
    unsampled = sketch.imputed and not call.whole.samples_gaps
    if unsampled and at_point(runner, _reads_a_gap, call, point, template):
        call = replace(call, shapes=(), discrete=(), whole=call.whole._replace(samples_gaps=True))
        return survey(runner, call, runner.sketch(call, task.rows), task)
    schema = Schema(
        template=template,
        row_sites={},
        latent=sketch.latent,
        observed=sketch.observed,
        derived=sketch.derived,
        plates=sketch.plates,
        improper=(*sketch.improper, *call.whole.mixed),
        shared=tuple(name for name in sketch.derived if name not in varying),
        imputed=tuple(sketch.imputed),
    )
    return WholeStructure(schema, call.signature, runner, {}, call)


def check(structure: WholeStructure, earlier: dict[str, int]) -> None:
    """Refuse rows that no value of the latents explains. `earlier` has each array's old length."""
    data = Data.of(structure.template)
    first = structure.trial
    _require_own_terms(first, structure.schema, data)
    explained = _explained(first)
    for level in FAR:
        if all(entries.all() for entries in explained.values()):
            return
        far = {name: torch.full_like(one, level) for name, one in structure.trial_point().items()}
        found = _explained(structure.report(far, structure.template.rows))
        explained = {name: entries | found[name] for name, entries in explained.items()}
    for name, entries in explained.items():
        if entries.all():
            continue
        for array, values in data.arrays.items():
            require_finite(values[earlier.get(array, 0) :], array)
        place = f" at {(~entries).nonzero()[0].tolist()}" if entries.dim() else ""
        raise InputError(
            f"site {name!r} has no density on all the rows so far: a value{place} is out of its "
            "range, or a parameter is not valid"
        )


def _explained(report: Report) -> dict[str, Tensor]:
    """For each term, whether its value is in the support, and it is a number in some run."""
    priors = {name: ~terms.isnan() for name, terms in report.priors.items()}
    return priors | {
        name: valid & (~report.terms[name].isnan()).any(0) for name, valid in report.valid.items()
    }


def _require_own_terms(report: Report, schema: Schema, data: Data) -> None:
    """A column that meets a vector makes each row count once for every row."""
    for name, values in report.values.items():
        shape = schema.observed[name]
        for size in data.sets:
            if (
                size > 1
                and shape.count(size) > values.shape.count(size) == 1
                and values.numel() == size
            ):
                raise InputError(
                    f"site {name!r} must give one term for each row, but {size} rows give shape "
                    f"{shape}; check that its value has the shape of its distribution"
                )


def _reads_a_gap(evaluation: Evaluation) -> Any:
    return evaluation.kind.xp.isnan(evaluation.log_likelihood()[0] + evaluation.log_priors().sum())
