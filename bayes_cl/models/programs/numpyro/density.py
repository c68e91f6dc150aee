"""A NumPyro program's density as a JAX function, for the engines that compile around it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from bayes_cl.models.programs.numpyro.bridge import Compiler, padded_rows
from bayes_cl.models.programs.numpyro.trace import Bound, Run, Shapes, unflatten
from bayes_cl.posteriors import Layout
from bayes_cl.task import Task


class LogDensity(NamedTuple):
    """The likelihood of several tasks and some declared priors. Hashable, to key compilations."""

    bounds: tuple[Bound, ...]
    shapes: Shapes

    def __call__(
        self,
        flat: Array,
        rows: Sequence[Any],
        declared: Sequence[Array],
        prior_weight: Array | float = 1.0,
    ) -> Array:
        """At a point (size,), given each task's `JaxDensity.rows` and `JaxDensity.declared`."""
        point = unflatten(self.shapes, flat)
        total = 0.0
        for bound, (x, y, weights), chosen in zip(self.bounds, rows, declared, strict=True):
            run = Run(point).of(bound, x, y)
            total += weights @ run.log_likelihood()
            total += prior_weight * jnp.where(chosen, run.log_priors(), 0).sum()
        return total


class JaxDensity(NamedTuple):
    """What `Model.jax` offers. Data are arguments of the function, so that tasks share a compilation."""

    compiler: Compiler
    bound: Callable[[Task], Bound]

    def function(self, tasks: Sequence[Task], layout: Layout) -> LogDensity:
        return LogDensity(tuple(map(self.bound, tasks)), tuple(layout.items()))

    def rows(self, task: Task, weight: float = 1.0, size: int | None = None) -> Any:
        """A tree of tensors with `size` rows each: the task's, and then padding of weight zero."""
        return padded_rows(task.x, task.y, weight, size)

    def declared(self, tasks: Sequence[Task], sites: Collection[str]) -> list[Tensor]:
        """For each task, a mask of its sites: those among `sites` that belong to no earlier task."""
        left = set(sites)
        masks = []
        for task in tasks:
            names = [name for name, _ in self.bound(task).shapes]
            masks.append(torch.tensor([name in left for name in names]))
            left -= set(names)
        return masks
