"""Experiments that show which axes of a program's sites a column indexes.

They read only the program's densities, so it does not matter how it indexes, or in which engine.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from bayes_cl.labels import Axis
from bayes_cl.models.programs.call import Call
from bayes_cl.models.programs.evaluation import Evaluation, Report, Sketch
from bayes_cl.models.programs.reading.trials import agree, trial_point
from bayes_cl.models.programs.runner import Runner
from bayes_cl.posteriors import Layout, Sites
from bayes_cl.task import Rows, Task

Changes = Mapping[str, Any]  # other values of some rows or constants

_MOST_RUNS = 8  # to give each entry of a plate a row


class Probe:
    """A program on one batch, whose columns of labels hold zeros and ones.

    Attributes:
        bind: the call and the rows that run a task like this one.
        shapes: of the latent sites, in the model's own space.
        level: a point at which all the entries of a site are equal.
        rough: one at which they all differ.
    """

    def __init__(
        self, runner: Runner, task: Task, bind: Callable[[Task], tuple[Call, Rows]]
    ) -> None:
        self.runner = runner
        self.bind = bind
        self.task = task
        self.values: dict[str, Any] = task.rows | task.constants
        self.sketch = self.sketched({})
        self.rough = self._rough(self.sketch)
        latents = self._report(self.rough, {}, strict=True).latents
        self.shapes = {name: tuple(value.shape) for name, value in latents.items()}
        # Zero is the centre of a simplex, but elsewhere it would hide whatever it multiplies.
        self.level = {
            name: torch.full_like(value, 0.3 * (value.shape == self.shapes[name]))
            for name, value in self.rough.items()
        }

    def sketched(self, changes: Changes) -> Sketch:
        return self.runner.sketch(*self._call(changes))

    def resized(self, changes: Changes) -> set[Axis]:
        """The axes whose lengths change; none if the program fails under them."""
        try:
            after = self.sketched(changes)
        except Exception:
            return set()
        shapes = after.latent | after.derived
        return {
            (name, axis)
            for name, shape in (self.sketch.latent | self.sketch.derived).items()
            for axis, (old, new) in enumerate(zip(shape, shapes.get(name, ()), strict=False))
            if new != old
        }

    def in_range(self, changes: Changes) -> bool:
        resized = changes.keys() & self.task.constants.keys()
        try:
            point = self._rough(self.sketched(changes)) if resized else self.rough
            self._report(point, changes, strict=True)
        except Exception:
            return False
        return True

    def tells_apart(self, column: str, point: Sites) -> bool:
        """Whether anything changes when the column's zeros and ones change places."""
        swapped = {column: (self.values[column] == 0).to(self.values[column])}
        return not _alike(self._report(point, {}), self._report(point, swapped))

    def axes(self, column: str) -> Iterator[Axis]:
        """Those along which a site's entries must be equal for the column not to matter."""
        for name, rough in self.rough.items():
            if rough.dim() and self.tells_apart(column, self.level | {name: rough}):
                yield from ((name, axis) for axis in self._axes_of(name, column))

    def is_exchangeable(
        self, columns: Sequence[str], axes: Sequence[Axis], size: int, point: Sites, given: Changes
    ) -> bool:
        """Whether the densities stay as they are when the entries are numbered otherwise."""
        cycle = torch.randperm(size, generator=torch.Generator().manual_seed(0))
        renumbered = cycle.roll(1)[cycle.argsort()].to(next(iter(point.values())).device)
        step = min(self.values[name].numel() for name in columns)
        with suppress(Exception):
            moved = self._moved(point, axes, renumbered.argsort(), given)
            for start in range(0, size, step)[:_MOST_RUNS]:
                old = {
                    name: cycling(self.values[name], size, start + place)
                    for place, name in enumerate(columns)
                }
                new = {name: renumbered[one.long()].to(one) for name, one in old.items()}
                before = self._report(point, {**given, **old})
                if not _alike(before, self._report(moved, {**given, **new}), moved=True):
                    return False
            return True
        return False

    def _rough(self, sketch: Sketch) -> Sites:
        like = next(iter(self.task.rows.values())).new_zeros((), dtype=self.runner.dtype)
        return trial_point(Layout(sketch.latent), like, scale=0.5)

    def _axes_of(self, name: str, column: str) -> Sequence[int]:
        rough = self.rough[name]
        pairs = enumerate(zip(rough.shape, self.shapes[name], strict=False))
        tied = [axis for axis, (free, whole) in pairs if free != whole]
        others = [axis for axis, size in enumerate(rough.shape) if size > 1 and axis not in tied]
        for count in range(1, len(others) + 1):
            for axes in combinations(others, count):
                even = rough.mean(axes, keepdim=True).expand_as(rough).contiguous()
                if not self.tells_apart(column, self.level | {name: even}):
                    return axes
        return tied

    def _moved(self, point: Sites, axes: Sequence[Axis], order: Tensor, given: Changes) -> Sites:
        """The point with its entries in this order."""
        tied = any(point[name].shape != self.shapes[name] for name, _ in axes)
        values = dict(self._report(point, given).latents if tied else point)
        for name, axis in axes:
            values[name] = values[name].index_select(axis, order)
        if not tied:
            return values
        call, rows = self._call(given)
        call = replace(call, shapes=tuple(self.sketch.latent.items()))
        draw = {name: value[None] for name, value in values.items()}
        found = self.runner.each(Evaluation.inverse, call, draw, rows, 1)
        return {name: value[0] for name, value in found.items()}

    def _report(self, point: Sites, changes: Changes, strict: bool = False) -> Report:
        call, rows = self._call(changes)
        return self.runner.report(call, point, rows, strict)

    def _call(self, changes: Changes) -> tuple[Call, Rows]:
        values = {**self.values, **changes}
        rows = {name: values[name] for name in self.task.rows}
        constants = {name: values[name] for name in self.task.constants}
        return self.bind(self.task.replace(rows=rows, constants=constants))


def cycling(like: Tensor, size: int, start: int) -> Tensor:
    """Indices that run round and round a plate of this size."""
    return ((torch.arange(like.numel()) + start) % size).to(like).view_as(like)


def _alike(first: Report, second: Report, moved: bool = False) -> bool:
    """The parameters show what the terms may not: a wild outcome's is too large, or is masked.

    If entries have been `moved`, so have the terms of their priors and penalties.
    """

    def parts(report: Report) -> Iterator[Tensor]:
        yield from (prior.sum() if moved else prior for prior in report.priors.values())
        parameters = (one for own in report.parameters.values() for one in own.values())
        for values in (*report.terms.values(), *parameters):
            yield values.flatten().sort().values if moved else values

    return all(map(agree, parts(first), parts(second)))
