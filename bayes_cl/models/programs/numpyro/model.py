"""A user's unmodified NumPyro program as a model."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

import torch

from bayes_cl.models.programs.numpyro.bridge import Compiler, padded_rows, room_for
from bayes_cl.models.programs.numpyro.density import JaxTerms
from bayes_cl.models.programs.numpyro.latents import CompiledJoint
from bayes_cl.models.programs.numpyro.runner import NumPyroRunner
from bayes_cl.models.programs.program import Program
from bayes_cl.models.programs.series.program import Series
from bayes_cl.posteriors import Sites
from bayes_cl.task import Task


def from_numpyro(
    fn: Callable[..., Any],
    *,
    rows: Collection[str] = (),
    constants: Collection[str] = (),
    labels: Collection[str] = (),
) -> NumPyroProgram:
    """A model from a NumPyro function with any signature, which must run under `jax.jit`.

    Its observed sites and factors are the likelihood. If it has an argument `head`, that receives
    the task's head, for which it may declare new sites. The work is in float64 if the data are,
    if they hold no floats, or whole numbers over 1,024, or if JAX is set to it; else in float32.

    Args:
        rows: the arguments that have one entry for each row, where their lengths do not tell.
        constants: or else, arrays that are not rows.
        labels: the arguments whose whole numbers are codes, such as 27001, and not indices.
    """
    return NumPyroProgram(fn, rows, constants, labels)


class NumPyroProgram(Program):
    requirement = (
        "take any number of rows, and run under jax.jit: use jax.numpy, do not branch on values, "
        "and take the number of groups as an argument"
    )
    terms = JaxTerms
    is_compiled = True
    joint = CompiledJoint

    def __init__(
        self,
        fn: Callable[..., Any],
        rows: Collection[str] = (),
        constants: Collection[str] = (),
        labels: Collection[str] = (),
    ) -> None:
        super().__init__(fn, rows, constants, labels)
        self.compiler = Compiler()

    def as_series(self, reason: str) -> Series:
        return Series(self, reason, self.compiler.surveys)

    def runner(self, dtype: torch.dtype) -> NumPyroRunner:
        return NumPyroRunner(dtype, self.compiler)

    def chunk_size(self, draws: int) -> int:
        """One that needs no padding, which could double the work."""
        return _unpadded(super().chunk_size(draws))

    def describe(self) -> dict[str, Any]:
        return {"kind": "numpyro"}

    def _squared_scores(self, point: Sites, batch: Task) -> Sites:
        structure = self.structure(batch)
        runner = self.runner(structure.runner.dtype)
        flat = structure.layout.flatten(point)
        squares = runner.squared_scores(structure.call, flat, *padded_rows([batch]))
        return structure.layout.unflatten(squares)


@lru_cache(64)
def _unpadded(most: int) -> int:
    powers = (1 << bit for bit in range(most.bit_length()))
    return max(rows for rows in powers if room_for(rows) == rows)
