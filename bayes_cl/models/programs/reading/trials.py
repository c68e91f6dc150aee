"""Trial runs of a program, on a batch's rows repeated and altered, and what they show."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from bayes_cl.models.programs.call import SITE_VALUE, Call, Shape
from bayes_cl.models.programs.evaluation import Report
from bayes_cl.models.programs.runner import Runner
from bayes_cl.posteriors import Layout, Sites
from bayes_cl.task import Rows, Task

TRIAL = 32  # rows in a trial run. What changes with twice as many belongs to the rows.


class Trials:
    """The sketches come first. The reports need a `call` that has the sites' shapes."""

    def __init__(self, runner: Runner, call: Call, task: Task) -> None:
        self.runner = runner
        self.call = call
        self.task = with_trial_latents(task, call, runner.dtype)
        self.rows = repeated(self.task, TRIAL)
        self.sketch = runner.sketch(call, self.rows)
        self.doubled_sketch = runner.sketch(call, repeated(self.task, 2 * TRIAL))

    @cached_property
    def point(self) -> Sites:
        like = next(iter(self.rows.values())).new_zeros((), dtype=self.runner.dtype)
        return trial_point(Layout(self.sketch.latent), like)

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

    @cached_property
    def moved(self) -> dict[str, list[Report]]:
        """With each site moved both ways, near and far, so that a clamp or a sum hides nothing."""
        reports = {}
        for name, value in self.point.items():
            step = 0.5 + 3 * value.abs()
            points = (self.point | {name: value + sign * step} for sign in (1, -1, 10, -10))
            reports[name] = [self.runner.report(self.call, point, self.rows) for point in points]
        return reports

    def on(self, rows: Rows) -> Report:
        return self.runner.report(self.call, self.point, rows)

    def moves_prior(self, name: str) -> list[str]:
        """The latent sites on which this one's log prior depends."""
        return self._moved_by(lambda one: [one.priors[name], *one.normals.get(name, ())])

    def moves_terms(self, name: str) -> list[str]:
        """The latent sites on which this observed one's terms depend."""
        return self._moved_by(lambda one: [one.terms[name]])

    def has_row_terms(self, name: str) -> bool:
        return is_by_row(self.sketch.observed[name], self.doubled_sketch.observed.get(name))

    def reads_no_row(self, name: str) -> bool:
        """A sum over rows doubles with them, unless it is zero; sequential plates gain sites."""
        if self.base.terms.keys() != self.doubled.terms.keys():
            return False
        doubled = repeated(self.task, 2 * TRIAL)
        for shift in (0, 3, -3, 10, -10, 100, -100, 1e4, -1e4):  # it may be flat near the point
            point = {site: value + shift for site, value in self.point.items()}
            terms = self.runner.report(self.call, point, self.rows).terms[name]
            if terms.any() and terms.isfinite().all():
                return agree(terms, self.runner.report(self.call, point, doubled).terms[name])
        return False

    def is_shared(self, name: str) -> bool:
        """Whether a deterministic site is the same on any rows."""
        others = [self.doubled, self.alone, *self._with_other_indices]
        return all(
            name in one.derived and agree(self.base.derived[name], one.derived[name])
            for one in others
        )

    def follows_its_row(self, name: str) -> bool:
        """Whether a deterministic site has a value for each row, which reads that row alone."""
        if not is_by_row(self.sketch.derived[name], self.doubled_sketch.derived.get(name)):
            return False
        values = self.base.derived[name]
        again = self.doubled.derived[name][TRIAL:]
        return agree(values[0], self.alone.derived[name][0]) and agree(values, again)

    @cached_property
    def _with_other_indices(self) -> list[Report]:
        """The real rows, like the made-up ones, may all be in group 0."""
        reports = []
        for name, values in self.rows.items():
            if values.dtype == torch.long:
                with suppress(IndexError, RuntimeError):
                    reports.append(self.on(self.rows | {name: (values == 0).long()}))
        return reports

    def _moved_by(self, read: Callable[[Report], list[Tensor]]) -> list[str]:
        return [
            name
            for name, reports in self.moved.items()
            if not all(all(map(identical, read(self.base), read(one))) for one in reports)
        ]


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


def is_by_row(shape: Shape, doubled: Shape | None) -> bool:
    return shape[:1] == (TRIAL,) and doubled == (2 * TRIAL, *shape[1:])
