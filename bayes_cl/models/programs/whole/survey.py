"""Finding a program's sites on all its rows, and refusing rows that it cannot explain."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from bayes_cl.arrays import require_finite
from bayes_cl.errors import InputError
from bayes_cl.models.programs.call import Call
from bayes_cl.models.programs.evaluation import Evaluation, Report, Sketch
from bayes_cl.models.programs.reading.checks import FAR
from bayes_cl.models.programs.reading.structure import Structure
from bayes_cl.models.programs.reading.survey import MOST_COMBINATIONS, endless
from bayes_cl.models.programs.reading.trials import agree, trial_point
from bayes_cl.models.programs.run import Arrays
from bayes_cl.models.programs.runner import Read, Runner
from bayes_cl.models.programs.whole.data import Data
from bayes_cl.models.schema import Schema
from bayes_cl.posteriors import Layout, Sites
from bayes_cl.task import Task

_MIXED_RUNS = 2  # in which the items take different values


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
        call, varying = _with_discrete(runner, call, sketch, point, template)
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


def at_point(runner: Runner, read: Read, call: Call, point: Sites, task: Task) -> Any:
    theta = {name: value[None] for name, value in point.items()}
    with torch.no_grad():
        found = runner.each(read, call, theta, task[:1].rows, 1)
    return tree_map(lambda values: values[0], found)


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


def _with_discrete(
    runner: Runner, call: Call, sketch: Sketch, point: Sites, task: Task
) -> tuple[Call, list[str]]:
    """The call that sums them out, by items if it can; and the sites that they move."""
    sites = sketch.discrete
    for name in (name for name, (_, values) in sites.items() if not values):
        raise endless(name)
    leading = {shape[:1] for shape, _ in sites.values()}
    for items in (*(leading.pop() if len(leading) == 1 else ()), 0):
        discrete = tuple(
            (name, shape[bool(items) :], values) for name, (shape, values) in sites.items()
        )
        combinations = math.prod(values ** math.prod(shape) for _, shape, values in discrete)
        if combinations > MOST_COMBINATIONS:
            continue
        summing = replace(call, discrete=discrete, whole=call.whole._replace(items=items))
        terms, values = at_point(runner, _in_each_run, summing, point, task)
        moved = [name for name in values if not (values[name] == values[name][0]).all()]
        mixed = tuple(name for name in sketch.latent if not _stays(terms[name]))
        separate = not items or all(_follows_its_item(one, items) for one in terms.values())
        if separate and all(_stays(values[name]) for name in sketch.latent):
            return replace(summing, whole=summing.whole._replace(mixed=mixed)), moved
    names = ", ".join(map(repr, [*sites][:3])) + ", …" * (len(sites) > 3)
    raise InputError(
        f"the discrete latents {names} cannot be summed out: they have over {MOST_COMBINATIONS} "
        "combinations for one row, or tie rows together, as a hidden Markov model's do. Sum them "
        "out in the program, with a factor"
    )


def _picks(runs: int, items: int) -> np.ndarray:
    return np.random.default_rng(0).integers(runs, size=(_MIXED_RUNS, items))


def _in_each_run(evaluation: Evaluation) -> tuple[Arrays, Arrays]:
    """The sites' terms and values, stacked. In the last runs each item has a value of its own."""
    call = evaluation.call
    runs = list(evaluation.runs)
    choices = [run.choice or {} for run in runs]
    for picks in _picks(len(runs), call.whole.items) if call.whole.items else ():
        choice = {name: np.array([choices[pick][name] for pick in picks]) for name in choices[0]}
        runs.append(evaluation.kind(call, evaluation.point, evaluation.rows, choice=choice))
    sites = [run.latent | run.discrete | run.observed for run in runs]
    values = [{name: one.value for name, one in run.latent.items()} | run.derived for run in runs]
    stack = evaluation.kind.xp.stack
    return (
        {name: stack([runs[0].log_prob(own[name]) for own in sites]) for name in sites[0]},
        {name: stack([own[name] for own in values]) for name in values[0]},
    )


def _stays(stacked: Tensor) -> bool:
    return agree(stacked[:1].expand_as(stacked), stacked)


def _follows_its_item(terms: Tensor, items: int) -> bool:
    """Whether each item's terms are those of the run in which all took the value that it has."""
    if items not in terms.shape[1:]:
        return _stays(terms)
    terms = terms.movedim(1 + terms.shape[1:].index(items), 1)
    picks = torch.from_numpy(_picks(len(terms) - _MIXED_RUNS, items))
    return agree(terms[picks, torch.arange(items)], terms[-_MIXED_RUNS:])
