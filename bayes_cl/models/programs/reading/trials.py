"""Trial runs of a program, on a batch's rows repeated and altered, and what they show."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bayes_cl.models.programs.call import SITE_VALUE, Call, Shape
from bayes_cl.models.programs.evaluation import Evaluation, Report
from bayes_cl.models.programs.runner import Runner
from bayes_cl.posteriors import Layout, Sites
from bayes_cl.task import Rows, Task

TRIAL = 32  # rows in a trial run. What changes with twice as many belongs to the rows.


class Trials:
    """The sketches come first. All else needs a `call` that has the sites' shapes."""

    def __init__(self, runner: Runner, call: Call, task: Task) -> None:
        self.runner = runner
        self.call = call
        self.task = with_trial_latents(task, call, runner.dtype)
        self.rows = repeated(self.task, TRIAL)
        self.sketch = runner.sketch(call, self.rows)
        self.doubled_sketch = runner.sketch(call, repeated(self.task, 2 * TRIAL))
        doubled = self.doubled_sketch.observed | self.doubled_sketch.derived
        shapes = self.sketch.observed | self.sketch.derived
        axes = {name: row_axis(shape, doubled.get(name)) for name, shape in shapes.items()}
        self.row_axes = {name: axis for name, axis in axes.items() if axis is not None}
        self.passed_on: dict[str, str | None] = {}  # by site, the very array that it observes
        self._altered: dict[str, list[tuple[Tensor, Report]]] = {}

    @cached_property
    def point(self) -> Sites:
        like = next(iter(self.rows.values())).new_zeros((), dtype=self.runner.dtype)
        return trial_point(Layout(self.sketch.latent), like)

    @cached_property
    def _provenance(self) -> tuple[Report, dict[str, list[Collection[str]]]]:
        def read(evaluation: Evaluation) -> tuple[Report, dict[str, list[Any]]]:
            report = evaluation.report()
            run = evaluation.runs[0]
            supports = {name: run.support(run.observed[name].fn) for name in report.values}
            ends = {
                name: [support.lower_bound, support.upper_bound]
                for name, support in supports.items()
                if hasattr(support, "lower_bound") and hasattr(support, "upper_bound")
            }
            rows = {id(values): name for name, values in evaluation.rows.items()}
            self.passed_on = {site: rows.get(id(one)) for site, one in report.values.items()}
            return report, ends

        return self.runner.provenance(read, self.call, self.point, self.rows)

    @property
    def reads(self) -> Report:
        """In place of each of a report's arrays, the rows and the "=sites" that it is made from."""
        return self._provenance[0]

    @property
    def windowed(self) -> tuple[str, ...]:
        """The observed sites whose support is an interval that the latents move at both ends."""
        return tuple(
            name
            for name, ends in self._provenance[1].items()
            if all(self.sites_in({*end, *self.reads.values[name]}) for end in ends)
        )

    @cached_property
    def base(self) -> Report:
        return self.on(self.rows)

    @cached_property
    def doubled(self) -> Report:
        return self.on(repeated(self.task, 2 * TRIAL))

    @cached_property
    def alone(self) -> Report:
        """The first row among made-up ones."""
        return self.on(among_made_up(self.task, 0, TRIAL))

    def on(self, rows: Rows) -> Report:
        return self.runner.report(self.call, self.point, rows)

    def altered(self, name: str) -> list[tuple[Tensor, Report]]:
        """These rows as they are, as other labels, and as other numbers, each with its report."""
        if name not in self._altered:
            rows = {other: values.nan_to_num() for other, values in self.rows.items()}
            values = rows[name]
            found = self._altered[name] = [(values, self.on(rows))]
            for other in [(values == 0).to(values), *[values + 2] * values.is_floating_point()]:
                with suppress(IndexError, RuntimeError, ValueError):  # it may have a range
                    found.append((other, self.on(rows | {name: other})))
        return self._altered[name]

    def sites_in(self, sources: Collection[str]) -> list[str]:
        return [name for name in self.point if SITE_VALUE + name in sources]

    def reads_no_row(self, name: str) -> bool:
        """Whether a site's terms stay as they are on twice the rows, where they are not zero.

        Provenance cannot tell, since `len(y) · log σ` reads the rows by their number alone.
        """
        if self.sketch.observed.keys() != self.doubled_sketch.observed.keys():
            return False  # a sequential plate
        doubled = repeated(self.task, 2 * TRIAL)
        may_be_flat = self.rows.keys().isdisjoint(self.reads.terms[name])
        for shift in (0, 3, -3, 10, -10, 100, -100, 1e4, -1e4) if may_be_flat else (0,):
            point = {site: value + shift for site, value in self.point.items()}
            terms = self.runner.report(self.call, point, self.rows).terms[name]
            if terms.any() and terms.isfinite().all():
                return agree(terms, self.runner.report(self.call, point, doubled).terms[name])
        return False

    def is_shared(self, name: str) -> bool:
        """Whether a deterministic site is the same on any rows, and on any number of them."""
        return self.rows.keys().isdisjoint(self.reads.derived[name]) and all(
            name in one.derived and agree(self.base.derived[name], one.derived[name])
            for one in (self.doubled, self.alone)
        )

    def follows_its_row(self, name: str) -> bool:
        """Whether each row's value of a deterministic site reads that row alone."""
        values = self.base.derived[name]
        again = self.doubled.derived[name][TRIAL:]
        return agree(values[0], self.alone.derived[name][0]) and agree(values, again)


def trial_point(layout: Layout, like: Tensor, scale: float = 0.1) -> Sites:
    """The same arbitrary values on every call."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(layout.size, generator=generator, dtype=torch.float64)
    return layout.unflatten(scale * values.to(like))


def with_trial_latents(task: Task, call: Call, dtype: torch.dtype) -> Task:
    """Arbitrary values of the local sites as rows, so that each goes wherever its row goes."""
    if not call.local:
        return task
    layout = Layout({SITE_VALUE + name: (len(task), *shape) for name, shape in call.local})
    like = next(iter(task.rows.values())).new_zeros((), dtype=dtype)
    return task.replace(rows=task.rows | trial_point(layout, like, scale=0.5))


def repeated(task: Task, count: int) -> Rows:
    """`count` rows: the task's first ones, again and again."""
    return task[torch.arange(count) % TRIAL % len(task)].rows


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


def identical(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True)


def row_axis(shape: Shape, doubled: Shape | None) -> int | None:
    """The one axis that has an entry for each row, given the shape on twice as many."""
    for axis, size in enumerate(shape):
        if size == TRIAL and doubled == (*shape[:axis], 2 * TRIAL, *shape[axis + 1 :]):
            return axis
    return None
