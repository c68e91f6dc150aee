"""A user's unmodified NumPyro program as a model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from bayes_cl.models.base import require_dense
from bayes_cl.models.programs.evaluation import Evaluation
from bayes_cl.models.programs.numpyro.bridge import Compiler, padded_rows
from bayes_cl.models.programs.numpyro.density import JaxDensity
from bayes_cl.models.programs.numpyro.runner import NumPyroRunner
from bayes_cl.models.programs.priors import share_out
from bayes_cl.models.programs.program import Program
from bayes_cl.models.programs.reading.survey import Structure
from bayes_cl.models.programs.runner import Read
from bayes_cl.posteriors import Block, Diagonal, Full, Layout, Sites
from bayes_cl.task import Rows, Task


def from_numpyro(
    fn: Callable[..., Any], *, rows: Collection[str] = (), constants: Collection[str] = ()
) -> NumPyroProgram:
    """A model from a NumPyro function with any signature, which must run under `jax.jit`.

    Its observed sites and factors are the likelihood. If it has an argument `head`, that receives
    the task's head, for which it may declare new sites. The work is in float64 if the data are or
    if JAX is set to it, and else in float32.

    Args:
        rows: the arguments that have one entry for each row, where their lengths do not tell.
        constants: or else, arrays that are not rows.
    """
    return NumPyroProgram(fn, rows, constants)


class NumPyroProgram(Program):
    requirement = (
        "take any number of rows, and run under jax.jit: use jax.numpy, do not branch on values, "
        "and take the number of groups as an argument"
    )

    def __init__(
        self, fn: Callable[..., Any], rows: Collection[str] = (), constants: Collection[str] = ()
    ) -> None:
        super().__init__(fn, rows, constants)
        self.compiler = Compiler()

    @property
    def jax(self) -> JaxDensity:
        return JaxDensity(self.compiler, self.structure)

    def runner(self, dtype: torch.dtype) -> NumPyroRunner:
        return NumPyroRunner(dtype, self.compiler)

    def curvature(self, point: Sites, tasks: Sequence[Task], structure: str) -> list[Block]:
        large = structure == "diagonal" and not self.is_small(tasks)
        if structure == "kronecker" or large or self.local_sites(tasks):
            return super().curvature(point, tasks, structure)
        terms = (
            self._hessian(
                Evaluation.log_likelihood, point, self.structure(batch), *padded_rows(batch)
            )
            for task in tasks
            for batch in task.batches(self.chunk_size(64))
        )
        matrix = -sum(terms, torch.zeros(()))
        precision = Full(matrix) if structure == "full" else Diagonal(matrix.diagonal())
        return [Block(tuple(point), precision)]

    def prior_curvature_of(self, point: Sites, tasks: Sequence[Task], chosen: Sites) -> Tensor:
        structures = self.structures(tasks)
        masks = share_out([structure.layout for structure in structures], chosen)
        terms = (
            self._hessian(Evaluation.log_priors, point, structure, structure.template.rows, mask)
            for structure, mask in zip(structures, masks, strict=True)
        )
        return -sum(terms, torch.zeros(()))

    def describe(self) -> dict[str, Any]:
        return {"kind": "numpyro"}

    def _squared_scores(self, point: Sites, batch: Task) -> Sites:
        structure = self.structure(batch)
        runner = self.runner(structure.runner.dtype)
        flat = structure.layout.flatten(point)
        squares = runner.squared_scores(structure.call, flat, *padded_rows(batch))
        return structure.layout.unflatten(squares)

    def _hessian(
        self, read: Read, point: Sites, structure: Structure, rows: Rows, weights: Tensor
    ) -> Tensor:
        """Of `weights @ read`, in float64, over all the sites of `point`."""
        whole = Layout({name: value.shape for name, value in point.items()})
        require_dense(whole.size)
        runner = self.runner(structure.runner.dtype)
        own = runner.hessian(read, structure.call, structure.layout.flatten(point), rows, weights)
        matrix = torch.zeros(whole.size, whole.size, dtype=torch.float64)
        positions = whole.positions(structure.layout)
        matrix[positions[:, None], positions] = own.double()
        return matrix
