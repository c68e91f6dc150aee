"""A Pyro program's density and its derivatives, replayed where they recur."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from bayes_cl.models.density.engine import Expansion
from bayes_cl.models.density.terms import Terms
from bayes_cl.models.programs.call import Call
from bayes_cl.task import Task


@dataclass(frozen=True, eq=False)
class PyroTerms(Terms):
    model: Any

    def value(self, flat: Tensor) -> Tensor:
        return self._replayed(Terms.value, flat)

    def value_and_grad(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        return self._replayed(Terms.value_and_grad, flat)

    def curvature_slope(self, at: Tensor, directions: Tensor) -> Tensor:
        return self._replayed(Terms.curvature_slope, at, directions)

    def expand(self, at: Tensor) -> Expansion:
        return self._replayed(Terms.expand, at)

    def precision(self, at: Tensor) -> Tensor:
        return self._replayed(Terms.precision, at)

    def _replayed(self, method: Callable[..., Any], *arguments: Tensor) -> Any:
        if self._parted is None:
            return method(self, *arguments)
        name, calls, data = self._parted

        def plainly(*inputs: Tensor) -> Any:
            left = iter(inputs[len(arguments) :])
            tasks = [
                task.replace(
                    rows={name: next(left) for name in task.rows},
                    weights=None if task.weights is None else next(left),
                )
                for task in self.tasks
            ]
            terms = Terms(self.model, self.layout, tasks, self.shares, self.with_rows)
            return method(terms, *inputs[: len(arguments)])

        return self.model.replays.run((method, name), calls, plainly, [*arguments, *data])

    @cached_property
    def _parted(self) -> tuple[tuple, list[Call], list[Tensor]] | None:
        """What tells these terms apart, their calls, and their data; None if they do not recur."""
        model, tasks = self.model, self.tasks
        is_streamed = any(type(task) is not Task for task in tasks)
        if model.is_neural or model.growth or model.in_focus or is_streamed:
            return None
        structures = [*map(model.structure, tasks)]
        names = [(*task.rows, task.weights is None) for task in tasks]
        name = *structures, *names, *self.layout.items(), *self.shares.items(), self.with_rows
        data = [one for task in tasks for one in (*task.rows.values(), task.weights)]
        return name, [one.call for one in structures], [one for one in data if one is not None]
