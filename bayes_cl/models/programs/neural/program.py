"""A Pyro program with an amortised guide, Bayesian modules or point estimates, as a model.

With a guide, a row's log-likelihood is replaced by its ELBO in a fit, and by an importance weight
in a prediction. The point estimates are no part of the posterior: the learner keeps each head's.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_cl.errors import InputError
from bayes_cl.models.base import count_draws, one_draw
from bayes_cl.models.density.terms import expansion
from bayes_cl.models.networks.anatomy import Anatomy, find_layers
from bayes_cl.models.networks.anatomy.probe import Recorder
from bayes_cl.models.networks.layers import Hook
from bayes_cl.models.programs.call import Signature
from bayes_cl.models.programs.evaluation import Evaluation
from bayes_cl.models.programs.neural.guides import Guide, at_draw
from bayes_cl.models.programs.neural.layers import fisher
from bayes_cl.models.programs.neural.parameters import Parameters
from bayes_cl.models.programs.neural.run import NeuralRunner, made_up
from bayes_cl.models.programs.pyro.program import PyroProgram
from bayes_cl.models.programs.pyro.run import stacked
from bayes_cl.models.programs.reading.structure import Structure
from bayes_cl.models.programs.reading.trials import TRIAL, repeated
from bayes_cl.posteriors import Block, Diagonal, Full, Gaussian, Sites
from bayes_cl.randomness import seeded
from bayes_cl.task import Head, Task, count_rows

_LEAST_DRAWS = 4096  # of latents, over which a Hessian is averaged


class _Parts(NamedTuple):
    """One head's Bayesian parameters and point estimates as the user gave them, and its layers."""

    weights: Sites
    points: Sites
    anatomy: Anatomy


class NeuralProgram(PyroProgram):
    is_neural = True

    def __init__(
        self,
        fn: Callable[..., Any],
        device: str | torch.device,
        rows: Collection[str],
        constants: Collection[str],
        labels: Collection[str],
        guide: Callable[..., Any] | None,
        parameters: Parameters,
        layer_dtype: torch.dtype | None,
    ) -> None:
        if guide is not None and not callable(guide):
            raise InputError(f"guide must be the guide's function, not {type(guide).__name__}")
        if layer_dtype is not None and not getattr(layer_dtype, "is_floating_point", False):
            raise InputError(f"layer_dtype must be such as torch.bfloat16, not {layer_dtype!r}")
        any_head = guide is not None or bool(parameters.points)
        super().__init__(fn, device, rows, constants, labels, any_head)
        self.guide = None if guide is None else Signature(guide, any_head)
        self.has_guide = guide is not None
        self.parameters = parameters
        self.layer_dtype = layer_dtype
        self._parts: dict[Structure, _Parts] = {}

    def runner(self, dtype: torch.dtype) -> NeuralRunner:
        return NeuralRunner(dtype, self.parameters)

    def prepare(self, task: Task) -> Task:
        task = super().prepare(task)
        self._parts_of(task)
        return task

    def run(self, task: Task) -> Any:
        raise InputError("this program's weights are the learner's; use VCL's built-in guides")

    def describe(self) -> dict[str, Any]:
        narrow = {"layer_dtype": str(self.layer_dtype)} if self.layer_dtype else {}
        return super().describe() | vars(self.parameters) | narrow

    def is_small(self, tasks: Sequence[Task]) -> bool:
        return False

    def chunk_size(self, draws: int) -> int:
        return super().chunk_size(draws) if self.guide is None else min(512, 2**18 // draws + 1)

    def anatomy(self, tasks: Sequence[Task]) -> Anatomy:
        return Anatomy.join([self._parts_of(task).anatomy for task in tasks])

    def initial(self, prior: Gaussian, tasks: Sequence[Task]) -> Sites:
        own = {name: one for task in tasks for name, one in self._parts_of(task).weights.items()}
        new = {name: own[name] for name in own if name in prior.new or name not in prior.loc}
        return super().initial(prior, tasks) | new

    def initial_points(self, task: Task) -> Sites:
        return self._parts_of(task).points

    def with_points(self, points: Mapping[Head, Sites]) -> NeuralProgram:
        model = copy.copy(self)
        model.points = points
        model.free_points = ()
        return model

    def for_training(self, task: Task) -> NeuralProgram:
        earlier = self.points.get(task.head, {})
        own = {
            name: earlier.get(name, value).detach().clone().requires_grad_()
            for name, value in self.initial_points(task).items()
        }
        model = self.with_points({**self.points, task.head: own} if own else self.points)
        model.free_points = list(own.values())
        return model

    def total_log_likelihood(self, theta: Sites, task: Task) -> Tensor:
        if self.guide is None:
            return super().total_log_likelihood(theta, task)
        terms = self._densities(self._guide(task).elbo, theta, task)
        return terms.sum(1) if task.weights is None else terms @ task.weights.to(terms)

    def noisy_log_likelihood(self, point: Sites, hooks: Mapping[str, Hook], task: Task) -> Tensor:
        read = self._guide(task).elbo if self.guide else Evaluation.total_log_likelihood
        runner = replace(self._runner(task), hooks=hooks)
        call = self.structure(task).call
        return runner.once(read, call, self.growth.join(point), task.rows).sum()[None]

    def log_likelihood(self, theta: Sites, task: Task) -> Tensor:
        if not self._is_guided(task):
            return super().log_likelihood(theta, task)
        return self.log_weights(theta, task)

    def log_weights(self, theta: Sites, task: Task) -> Tensor:
        if not self._is_guided(task):
            return super().log_weights(theta, task)
        runner = self._runner(task)
        call = self.structure(task).call
        own = self._own(theta, task)
        first = {name: values[0] for name, values in own.items()}
        propose = partial(runner.once, self._guide(task).propose, call, first, task.rows)
        # Under `vmap` the encoder runs once, and only what follows a draw is repeated.
        local, log_q = stacked(lambda _: propose(), {}, count_draws(own))
        guided = replace(call, guided=True)
        return runner.densities(Evaluation.log_likelihood, guided, own | local, task.rows) - log_q

    def probe(self, theta: Sites, task: Task) -> Tensor:
        structure = self.structure(task)
        dtype = structure.runner.dtype
        points = {name: made_up(one, dtype) for name, one in self.initial_points(task).items()}
        local = {
            name: made_up(torch.empty(len(task), *shape), dtype).to(self.device)
            for name, shape in structure.call.local
        }
        runner = replace(self.runner(dtype), points=points | local)
        return runner.densities(Evaluation.log_likelihood, structure.call, theta, task.rows)

    def curvature(self, point: Sites, tasks: Sequence[Task], structure: str) -> list[Block] | None:
        """That of the ELBO with the guide held still, which the guide's own point estimates are."""
        if self.guide is None and self.schema(tasks).local:
            return None
        layers = () if structure == "full" else self.anatomy(tasks).layers
        batches = (batch for task in tasks for batch in task.batches(self.chunk_size(1) // 2))
        simulated = partial(self._simulated, point)
        blocks = fisher(simulated, layers, point, batches, structure) if layers else []
        covered = {site for block in blocks for site in block.sites}
        if others := {name: value for name, value in point.items() if name not in covered}:
            matrix = self._minus_hessian(point, others, tasks)
            precision = Full(matrix) if structure == "full" else Diagonal(matrix.diagonal())
            blocks.append(Block(tuple(others), precision))
        return blocks

    def _minus_hessian(self, point: Sites, varied: Sites, tasks: Sequence[Task]) -> Tensor:
        def total(batch: Task, theta: Sites) -> Tensor:
            return self.total_log_likelihood(one_draw(point) | theta, batch)

        repeats = min(64, _LEAST_DRAWS // count_rows(tasks) + 1) if self.guide else 1
        batches = (batch for task in [*tasks] * repeats for batch in task.batches(512))
        terms = (expansion(partial(total, batch), varied).precision for batch in batches)
        return sum((term.detach() for term in terms), torch.zeros(())) / repeats

    def _simulated(self, point: Sites, hooks: Mapping[str, Hook], batch: Task) -> Tensor:
        """(N,): the log density of outcomes that are drawn given the guide's latents."""
        structure = self.structure(batch)

        def read(model: Evaluation) -> Tensor:
            model = at_draw(model, self._guide(batch).run(model)) if self.guide else model
            call = replace(
                model.call,
                drawn=frozenset(
                    site.name for site in structure.schema.row_sites.values() if site.observed
                ),
            )
            return replace(model, call=call).log_likelihood()

        runner = replace(self._runner(batch), hooks=hooks)
        terms = runner.once(read, structure.call, point, batch.rows)
        return terms if batch.weights is None else terms * batch.weights.sqrt()

    def _is_guided(self, task: Task) -> bool:
        """The guide is for whole rows, so it is of no use for one of several observed sites."""
        given = self.structure(task).call.given
        whole = self._focus is None or given == (self._site(task).name,)
        return self.guide is not None and whole

    def _guide(self, task: Task) -> Guide:
        assert self.guide is not None
        return Guide(self.guide, self.runner(self.structure(task).runner.dtype).kinds[1])

    def _runner(self, task: Task) -> NeuralRunner:
        points = self.points.get(task.head) or self.initial_points(task)
        dtype = self.structure(task).runner.dtype
        return NeuralRunner(dtype, self.parameters, points, layer_dtype=self.layer_dtype)

    def _parts_of(self, task: Task) -> _Parts:
        structure = self.structure(task)
        if structure not in self._parts:
            with seeded(0), torch.no_grad(), self.reader.explaining(task.peek(TRIAL)):
                self._parts[structure] = self._survey(task.peek(TRIAL))
        return self._parts[structure]

    def _survey(self, task: Task) -> _Parts:
        structure = self.structure(task)
        runner = self.runner(structure.runner.dtype)
        point = self.structure(task).trial_point()
        rows = repeated(task, TRIAL)

        def declared(model: Evaluation) -> Sites:
            runs: list[Any] = [model.first, *([self._guide(task).run(model)] if self.guide else [])]
            return {name: value for run in runs for name, value in run.declared.items()}

        values = runner.once(declared, structure.call, point, rows)
        values = {name: one.detach().to(runner.dtype, copy=True) for name, one in values.items()}
        weights = {name: value for name, value in values.items() if name in structure.layout}
        points = {name: value for name, value in values.items() if name not in weights}
        self.parameters.require_matches(weights, points, self.has_heads)
        runner = replace(runner, points=points)
        if self.guide:  # on other rows, which shows a parameter that has a value for each
            more = repeated(task, 2 * TRIAL)
            runner.once(self._guide(task).require_suitable, structure.call, point, more)
        with Recorder() as recorder:
            runner.once(lambda model: model.runs, structure.call, point, rows)
        # Quadrature needs the same weights at all of a row's nodes.
        found = find_layers(recorder.calls, {name: point[name] for name in weights}, TRIAL)
        layers = tuple(found.values()) if self.guide or not structure.call.local else ()
        return _Parts(weights, points, Anatomy(layers, hidden_layers=len(layers) > 1))
