"""A NumPyro program's density as a JAX function, for the engines that compile around it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from bayes_cl.models.programs.call import PLACES, Call
from bayes_cl.models.programs.evaluation import Evaluation
from bayes_cl.models.programs.numpyro.bridge import Compiler, padded_rows
from bayes_cl.models.programs.numpyro.run import evaluate, unflatten
from bayes_cl.models.programs.priors import entries, share_out
from bayes_cl.models.programs.reading.survey import Structure
from bayes_cl.posteriors import Layout, Sites
from bayes_cl.task import Task


class LogDensity(NamedTuple):
    """The likelihood of several tasks and some declared priors. Hashable, to key compilations.

    `places` has, for each call, where its own flat vector lies in the whole one.
    """

    calls: tuple[Call, ...]
    places: tuple[range | tuple[int, ...], ...]

    def __call__(
        self,
        flat: Array,
        rows: Sequence[Any],
        declared: Sequence[Array],
        prior_weight: Array | float = 1.0,
    ) -> Array:
        """At a point (size,), given each task's `JaxDensity.rows` and `JaxDensity.declared`."""
        total = 0.0
        for call, places, (own, weights), chosen in zip(*self, rows, declared, strict=True):
            ordered = isinstance(places, range)
            point = unflatten(
                call.shapes, flat[: len(places)] if ordered else flat[np.array(places)]
            )
            if call.local:  # a sampler holds them in the flat vector too
                point |= unflatten(call.local, flat[own[PLACES]])
            terms, priors = evaluate(_terms_and_priors, call, point, own)
            total += weights @ terms + prior_weight * jnp.where(chosen, priors, 0).sum()
        return total


def _terms_and_priors(evaluation: Evaluation) -> tuple[Array, Array]:
    return evaluation.log_likelihood(), evaluation.log_priors()


class JaxDensity(NamedTuple):
    """What `Model.jax` offers. Data are arguments of the function, so tasks share a compilation.

    `split` and `join` go from the program's sites to the engine's and back, if some have grown.
    """

    compiler: Compiler
    structure: Callable[[Task], Structure]
    split: Callable[[Layout], Layout] = Layout
    join: Callable[[Sites], Sites] = dict

    def function(self, tasks: Sequence[Task], layout: Layout) -> LogDensity:
        structures = list(map(self.structure, tasks))
        positions = self.join(layout.unflatten(torch.arange(layout.size)))
        places: list[range | tuple[int, ...]] = []
        for structure in structures:
            own = tuple(structure.layout.flatten(positions).tolist())
            places.append(range(len(own)) if own == tuple(range(len(own))) else own)
        return LogDensity(tuple(structure.call for structure in structures), tuple(places))

    def rows(self, task: Task, weight: float = 1.0, size: int | None = None) -> Any:
        """A tree of tensors with `size` rows each: the task's, and then padding of weight zero."""
        return padded_rows(task, weight, size)

    def declared(self, tasks: Sequence[Task], sites: Collection[str]) -> list[Tensor]:
        """For each task, a mask of its entries: those of `sites` that no earlier task has."""
        layouts = [self.structure(task).layout for task in tasks]
        whole = Layout({name: shape for layout in layouts for name, shape in layout.items()})
        return share_out(layouts, self.join(entries(self.split(whole), sites)))
