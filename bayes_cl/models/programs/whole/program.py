"""A program as a model of all its rows at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bayes_cl.arguments import Arguments
from bayes_cl.errors import InputError
from bayes_cl.models.base import Belief, Model, count_draws, in_parts
from bayes_cl.models.programs.call import Call
from bayes_cl.models.programs.evaluation import Evaluation
from bayes_cl.models.programs.program import Program
from bayes_cl.models.programs.runner import Read, Runner
from bayes_cl.models.programs.whole.data import Data
from bayes_cl.models.programs.whole.reader import WholeReader
from bayes_cl.models.programs.whole.survey import WholeStructure
from bayes_cl.models.programs.whole.terms import likelihood_terms
from bayes_cl.models.schema import Schema
from bayes_cl.posteriors import Particles, Sites
from bayes_cl.task import Task

_NUMBERS_AT_ONCE = 2**23  # in the largest array, over all the draws or directions of one call


class Whole(Program):
    """Its tasks are those of `whole.data`. Its density is the engine's own on those arguments.

    Attributes:
        program: the same function, read row by row.
    """

    grows_at_random = True

    def __init__(self, program: Program, reason: str) -> None:
        vars(self).update(vars(program))
        self.program = program
        self.terms, self.is_compiled = program.terms, program.is_compiled
        self.whole_reader = WholeReader(program.reader, program.device, reason)

    @property
    def by_rows(self) -> Model:
        return self.program

    def runner(self, dtype: torch.dtype) -> Runner:
        return self.program.runner(dtype)

    def describe(self) -> dict[str, Any]:
        return self.program.describe()

    def read(self, given: Arguments, like: Task | None) -> Task:
        return self.whole_reader.read(given, like)

    def prepare(self, task: Task) -> Task:
        if not task.roles.dependence:
            raise InputError(f"{self.whole_reader.reason}, so give the rows by name, as arrays")
        return task

    def structure(self, task: Task) -> WholeStructure:
        return self.whole_reader.structure(task)

    def recall(self, schema: Schema) -> None:
        return

    def widen(self, earlier: Task, task: Task) -> Task:
        return earlier

    def without(self, task: Task, gone: Tensor) -> Task:
        """All the rows so far, less those that are `gone` (N,)."""
        data = Data.of(task)
        if len(data.sets) > 1:
            raise InputError("cannot retract a batch where the model has several sets of rows")
        left = {name: values[~gone.to(values.device)] for name, values in data.arrays.items()}
        counts = dict.fromkeys(data.roles.counts, int((~gone).sum()))
        data = data.with_arrays(left).with_constants(counts)
        self.whole_reader.check_indices(data)
        return data.task()

    def is_small(self, tasks: Sequence[Task]) -> bool:
        largest = max(self.structure(task).largest for task in tasks)
        return super().is_small(tasks) and self.layout(tasks).size * largest <= 4 * _NUMBERS_AT_ONCE

    def draws_at_once(self, tasks: Sequence[Task]) -> int:
        most = _NUMBERS_AT_ONCE // max(self.structure(task).largest for task in tasks)
        return 1 if most < 16 else 4 ** ((most.bit_length() - 1) // 2)  # which needs no padding

    def chunk_size(self, draws: int) -> int:
        return 2**20  # every run is on all the rows

    def probe(self, theta: Sites, task: Task) -> Tensor:
        """The made-up rows share out all the terms, so that a change in any one of them shows."""
        terms = self._densities(_all_terms, theta, task[:1])
        places = torch.arange(terms.shape[1], device=terms.device) % len(task)
        return terms.new_zeros(len(terms), len(task)).index_add(1, places, terms)

    def grow(self, prior: Belief, tasks: Sequence[Task]) -> Belief:
        """The last draws as a start for these rows' sites. No answer depends on how good it is."""
        layout = self.layout(tasks)
        if not isinstance(prior, Particles) or [*prior.layout.items()] == [*layout.items()]:
            return prior
        zero = self.structure(tasks[-1]).zero
        theta = {
            name: _stretched(values, layout[name]).to(zero)
            for name, values in prior.values.items()
            if name in layout and values.dim() == 1 + len(layout[name]) and values.numel()
        }
        for name in self.schema(tasks).improper:
            theta.setdefault(name, torch.randn(len(prior), *layout[name]).to(zero))
        with torch.no_grad():
            theta = self.sample_prior(theta, tasks, len(prior))
        values = {name: theta[name].nan_to_num(0, 0, 0) for name in layout}
        return Particles(values, prior.log_weights)  # type: ignore[return-value]

    def _complete(self, given: Sites, structure: Any, count: int) -> Sites:
        def draw(part: Sites) -> Sites:
            own = {name: part[name] for name in given}
            return Program._complete(self, own, structure, count_draws(part))

        return in_parts(
            draw, given | {"": torch.empty(count)}, self.draws_at_once([structure.template])
        )

    def _each(self, read: Read, theta: Sites, task: Task, call: Call) -> Any:
        each = super()._each
        return in_parts(
            lambda part: each(read, part, task, call), theta, self.draws_at_once([task])
        )

    def _squared_scores(self, point: Sites, batch: Task) -> Sites:
        raise NotImplementedError


def whole_view(model: Model, schemas: Sequence[Schema]) -> Model:
    """The model on all its rows at once if they depend on each other, and else row by row."""
    program = model.by_rows
    reason = schemas[-1].dependence if schemas else ""
    if not reason or not isinstance(program, Program):
        return program
    if isinstance(model, Whole):
        return model
    series = program.as_series(reason)
    return series if series and series.follows(schemas[0].template) else Whole(program, reason)


def _all_terms(evaluation: Evaluation) -> Any:
    return evaluation.kind.xp.concatenate(
        [evaluation.log_priors(), likelihood_terms(evaluation.runs)]
    )


def _stretched(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Draws (S, …) of a site in another shape. New entries scatter about the last one."""
    for axis, size in enumerate(shape, 1):
        had = values.shape[axis]
        last = values.narrow(axis, had - 1, 1)
        noise = torch.randn_like(last.repeat_interleave(max(size - had, 0), axis))
        values = torch.cat(
            [values.narrow(axis, 0, min(size, had)), last + last.std(0) * noise], axis
        )
    return values
