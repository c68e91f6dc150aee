"""A program as a model of its parameters alone, with the state of its series integrated out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_cl.errors import InputError
from bayes_cl.memory import require_memory
from bayes_cl.models.base import Model, count_draws, in_parts, one_draw
from bayes_cl.models.prediction import Prediction
from bayes_cl.models.programs.program import Program
from bayes_cl.models.programs.series import passes
from bayes_cl.models.programs.series.data import Held, is_series, junk_like
from bayes_cl.models.programs.series.filters.grid import Grid
from bayes_cl.models.programs.series.forecast import forecast
from bayes_cl.models.programs.series.reader import SeriesReader, SeriesStructure
from bayes_cl.models.programs.whole.data import placeholders
from bayes_cl.models.programs.whole.program import Whole
from bayes_cl.models.schema import Shape
from bayes_cl.posteriors import Posterior, Sites
from bayes_cl.task import Task

_LOOK_AHEAD = 512  # steps, none of which may read a row that is dropped
_STORED = 2**25  # numbers in the beliefs of all the paths that are drawn together


class Advanced(NamedTuple):
    log_prior: Tensor  # (S,)
    log_likelihood: Tensor  # (S,), of the rows that were filtered
    beliefs: Tensor  # (S, size), after them


class Series(Whole):
    """Its tasks are those of `series.data`. Its likelihood is Π p(rowₜ | θ, the rows before)."""

    whole_reader: SeriesReader
    # The parameters need no pass over the rows, so all their draws go at once.
    _each = Program._each
    _complete = Program._complete

    def __init__(self, program: Program, reason: str, surveys: dict) -> None:
        super().__init__(program, reason)
        self.whole_reader = SeriesReader(program.reader, program.device, reason, surveys)

    @property
    def series(self) -> Series:
        return self

    def structure(self, task: Task) -> SeriesStructure:
        return self.whole_reader.structure(task)

    def follows(self, task: Task) -> bool:
        return is_series(task)

    def is_small(self, tasks: Sequence[Task]) -> bool:
        return Model.is_small(self, tasks)

    def probe(self, theta: Sites, task: Task) -> Tensor:
        """With a few more rows, as the real ones may be gone."""
        made_up = _extended(Held.of(task), 8).task()
        return super().probe(theta, made_up.replace(rows=task.rows))

    def length(self, task: Task) -> int:
        return Held.of(task).length

    def nodes(self, task: Task) -> int:
        return Held.of(task).notes.nodes

    def is_whole(self, task: Task) -> bool:
        """Whether it has all its rows."""
        return not Held.of(task).notes.first

    def plain(self, task: Task) -> dict[str, Any] | None:
        """The program's arguments, if they are all the rows, and none has faded."""
        data, notes = Held.of(task)
        return None if notes.first or notes.weights is not None else data.arrays | data.constants

    def without(self, task: Task, gone: Tensor) -> Task:
        """Time has passed all the same, so those rows' outcomes become missing."""
        held = Held.of(task)
        arrays = {name: held.data.arrays[name].double().clone() for name in task.roles.outcomes}
        for values in arrays.values():
            values[gone] = torch.nan
        left = held._replace(data=held.data.with_arrays(arrays)).task()
        self.whole_reader.check(left, 0)
        return left

    def filter_of(self, task: Task) -> str:
        """In words. Beliefs and likelihoods are comparable only under equal ones."""
        call = self.structure(task).whole_call
        nodes = f" on {call.nodes} nodes" * (call.form.kind is Grid)
        entries = f", for each of {call.form.entries} series" * (call.form.entries > 1)
        return call.form.kind.name + nodes + entries

    def advance(
        self,
        theta: Sites,
        task: Task,
        rows: tuple[int, int] | None = None,
        beliefs: Tensor | None = None,
    ) -> Advanced:
        """Each draw's filter over these rows, by default all that the task has yet to learn."""
        structure = self.structure(task)
        call = replace(structure.whole_call, span=0)
        if rows:
            call = call.having(first=torch.tensor(rows[0]), stop=torch.tensor(rows[1]))
        count, size = count_draws(theta), structure.surveyed.belief_size(call)
        require_memory(f"the filters of {count:,} draws", 8 * count * size, "use fewer", copies=6)
        own = {name: theta[name] for name in structure.layout}
        if "slope" not in call.constants:
            own[passes.BELIEF] = torch.zeros(count, size) if beliefs is None else beliefs
        prior, terms, after = structure.surveyed.runner.passes(passes.advanced, call, own)
        return Advanced(prior, terms.nan_to_num(-torch.inf, -torch.inf, -torch.inf), after)

    def forecast(
        self, posterior: Posterior, kept: Task, joined: Task, draws: int | None, seed: int
    ) -> Prediction:
        return forecast(self, posterior, kept, joined, draws, seed)

    def timeline(self, task: Task) -> tuple[dict[str, tuple[int, Shape]], range]:
        """For each of a draw's `paths` the axis of time and the shape; and the rows along it."""
        form = self.structure(task).surveyed.form
        rows = range(form.lag, self.length(task))
        sites = {
            name: (len(own), (*own, len(rows))) if name == form.walk else (0, (len(rows), *own))
            for name, own in form.shapes.items()
            if name not in form.observed
        }
        return sites if rows and self.is_whole(task) else {}, rows

    def paths(self, theta: Sites, task: Task) -> Sites:
        """{site: (S, steps, …)}: a smoothed path for each draw, if the rows are all there."""
        sites, rows = self.timeline(task)
        if not sites:
            return {}
        structure, count = self.structure(task), count_draws(theta)
        size = sum(math.prod(shape) for _, shape in sites.values())
        require_memory(f"{count:,} paths of the state", 8 * count * size, "take fewer", copies=2)
        own, call = structure.surveyed, replace(structure.whole_call, span=len(rows))
        together = None if 512 * len(rows) * own.belief_size(call) <= _STORED else 16
        draws = {name: theta[name] for name in structure.layout}
        return in_parts(partial(own.runner.passes, passes.smoothed, call), draws, together)

    def faded(self, task: Task, rows: int, factor: float) -> Task:
        """With the terms of the first rows to this power. The state still follows all of them."""
        held = Held.of(task)
        return task if factor == 1 else held.noting(weights=factor * held.weights(rows)).task()

    def finer(self, task: Task) -> Task | None:
        """With twice the nodes, if the filter has any."""
        held = Held.of(task)
        if self.structure(task).surveyed.form.kind is not Grid or held.notes.first:
            return None
        return held.noting(nodes=2 * held.notes.nodes).task()

    def without_rows(self, task: Task, point: Sites) -> Task:
        """A belief that is linear about this point, in place of all the rows that can go."""
        held, structure = Held.of(task), self.structure(task)
        if held.notes.first == held.length:
            return task
        call, point = replace(structure.whole_call, span=0), {n: point[n] for n in structure.layout}
        slope, belief = structure.surveyed.runner.once(passes.linearised, call, point)
        if not (belief.isfinite().all() and slope.isfinite().all()):
            raise InputError("the state is not finite at the parameters' mean; check the priors")
        anchor = structure.layout.flatten(point)
        held = held.noting(
            first=held.length, weights=None, anchor=anchor, belief=belief, slope=slope
        )
        own = self.whole_reader.surveyed(held, _LOOK_AHEAD)
        later = _extended(held, _LOOK_AHEAD)
        rows = later.padded(own.capacity)

        def outlook(kept: Held) -> Tensor:
            """Of the steps to come, with junk for the rows that are dropped."""
            start, stop = kept.notes.head, kept.notes.head + kept.notes.dropped
            stop += not kept.notes.head  # the made-up row
            mixed = {name: one.clone() for name, one in rows.items()}
            for name in mixed if kept is not held else ():
                mixed[name][start:stop] = junk_like(rows[name], stop - start, 0)
            found = own.runner.passes(
                passes.advanced, own.call(later, mixed), one_draw(point), True
            )
            return torch.cat([part.flatten() for part in found])

        expected = outlook(held)
        count = held.notes.head
        while (kept := held.keeping(count)) is not held:
            if torch.allclose(outlook(kept), expected, 1e-12, 0) and expected.isfinite().all():
                break
            count = 2 * count or 1
        return kept.task()


def _extended(held: Held, count: int) -> Any:
    rows = {name: placeholders(values, count) for name, values in held.data.arrays.items()}
    return held._replace(data=held.data.followed_by(rows))
