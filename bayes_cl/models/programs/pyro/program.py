"""A user's unmodified Pyro program as a model."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.func import grad, vmap

from bayes_cl.errors import InputError
from bayes_cl.models.base import one_draw
from bayes_cl.models.programs.evaluation import Evaluation
from bayes_cl.models.programs.program import Program
from bayes_cl.models.programs.pyro.plates import WholePlates, all_indices
from bayes_cl.models.programs.pyro.replay import Replays
from bayes_cl.models.programs.pyro.run import PyroRunner
from bayes_cl.models.programs.pyro.terms import PyroTerms
from bayes_cl.models.programs.reading.structure import Structure
from bayes_cl.posteriors import Sites
from bayes_cl.task import Rows, Task


class PyroProgram(Program):
    terms = PyroTerms

    def __init__(
        self,
        fn: Callable[..., Any],
        device: str | torch.device,
        rows: Collection[str] = (),
        constants: Collection[str] = (),
        labels: Collection[str] = (),
        any_head: bool = False,
    ) -> None:
        super().__init__(fn, rows, constants, labels, any_head)
        self.device = torch.device(device)
        self.replays = Replays()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the function as the user wrote it."""
        if kwargs.get("head", 0) is None:
            del kwargs["head"]
        return self.fn(*args, **kwargs)

    def run(self, task: Task) -> Any:
        """Run the function on all of a task's rows, under whichever handlers are open."""
        structure = self.structure(task)
        apart = [
            *structure.schema.local,
            *structure.schema.discrete,
            *structure.schema.imputed,
            *dict(structure.call.penalties),
        ]
        if apart:
            raise InputError(
                f"Pyro's own ELBO would not treat site {apart[0]!r} as the learner does; "
                "use VCL's built-in guides"
            )
        with all_indices(len(task)), WholePlates(len(task)):
            return structure.call(task.rows, lambda constant: constant)

    def runner(self, dtype: torch.dtype) -> PyroRunner:
        return PyroRunner(dtype, replays=self.replays)

    def total_log_likelihood(self, theta: Sites, task: Task) -> Tensor:
        if task.weights is not None or self.structure(task).call.local:
            return super().total_log_likelihood(theta, task)
        return self._densities(Evaluation.total_log_likelihood, theta, task)

    def describe(self) -> dict[str, Any]:
        return {"kind": "pyro"}

    def _complete(self, given: Sites, structure: Structure, count: int) -> Sites:
        def draw_roots(evaluation: Evaluation) -> Sites:
            """All at once, since `vmap` cannot run samplers such as the Cauchy's."""
            run = evaluation.first
            roots = [name for name in run.latent if name not in given | structure.schema.parents]
            return {
                name: run.draw_unconstrained(name, run.latent[name], (count,)) for name in roots
            }

        first = {name: value[0] for name, value in given.items()}
        runner = self.runner(structure.runner.dtype)
        roots = runner.once(draw_roots, structure.call, first, structure.template.rows)
        return super()._complete(given | roots, structure, count)

    def _squared_scores(self, point: Sites, batch: Task) -> Sites:
        def score(point: Sites, row: Rows) -> Tensor:
            alone = batch.replace(rows=row, weights=None)
            return self.total_log_likelihood(one_draw(point), alone).sum()

        alone = {name: values[:, None] for name, values in batch.rows.items()}
        scores = vmap(grad(score), (None, 0))(point, alone)
        weights = torch.ones(len(batch)) if batch.weights is None else batch.weights
        return {
            name: torch.tensordot(weights.to(value), value.square(), 1)
            for name, value in scores.items()
        }
