"""A user's unmodified NumPyro program as a model. Tensors go in and come out; in between all is compiled."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import torch
from jax import Array
from torch import Tensor

from bayes_cl.models.base import Moments, count_draws, require_dense
from bayes_cl.models.programs.numpyro.bridge import (
    Compiler,
    Differentiable,
    padded,
    padded_rows,
    random_seeds,
)
from bayes_cl.models.programs.numpyro.density import JaxDensity
from bayes_cl.models.programs.numpyro.survey import check, survey
from bayes_cl.models.programs.numpyro.trace import Arrays, Bound, Run, flatten
from bayes_cl.models.programs.program import Program
from bayes_cl.models.programs.structure import Structure
from bayes_cl.posteriors import Block, Diagonal, Full, Layout, Sites
from bayes_cl.task import Task

Read = Callable[[Run], Any]


def from_numpyro(fn: Callable[..., Any]) -> NumPyroProgram:
    """A model from `fn(x, y=None)`, in which the site given `obs=y` is the likelihood.

    `fn` runs under `jax.jit`. If it has an argument `head`, that receives the task's head, for which it may
    declare new sites. The work is in float64 if the data are or if JAX is set to it, and else in float32.
    """
    return NumPyroProgram(fn)


class NumPyroProgram(Program):
    duties = (
        "take any number of rows, and run under jax.jit: use jax.numpy, and do not branch on values"
    )

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__(fn)
        self.compiler = Compiler()

    @property
    def jax(self) -> JaxDensity:
        return JaxDensity(self.compiler, self.bound)

    def bound(self, task: Task) -> Bound:
        return Bound(self.run, task.head, tuple(self.structure(task).layout.items()))

    def log_prior(self, theta: Sites, tasks: Sequence[Task], sites: Collection[str]) -> Tensor:
        total, templates = torch.zeros(()), self.templates(tasks)
        for template, chosen in zip(templates, self.jax.declared(templates, sites), strict=True):
            total = total + self._densities(Run.log_priors, theta, template, len(chosen))[
                :, chosen
            ].sum(1)
        return total

    def log_likelihood(self, theta: Sites, task: Task) -> Tensor:
        return self._densities(Run.log_likelihood, theta, task, len(task))

    def moments(self, theta: Sites, task: Task) -> Moments:
        check(self.compiler, self.bound(task), self.structure(task), task, targets=False)
        return Moments(*(part[:, : len(task)] for part in self._map(Run.moments, theta, task)))

    def simulate(self, theta: Sites, task: Task) -> Tensor:
        draws = self._map(Run.simulate, theta, task)[:, : len(task)]
        return draws if draws.is_floating_point() else draws.long()

    def constrain(self, theta: Sites, tasks: Sequence[Task]) -> Sites:
        values: Sites = {}
        for template in self.templates(tasks):
            values |= self._map(Run.values, theta, template)
        return {name: values[name] for name in self.layout(tasks)}

    def curvature(self, point: Sites, tasks: Sequence[Task], structure: str) -> list[Block]:
        if structure == "kronecker" or (structure == "diagonal" and not self.is_small(tasks)):
            return super().curvature(point, tasks, structure)
        batches = (batch for task in tasks for batch in task.batches(self.chunk_size(64)))
        matrix = -sum(
            self._hessian(Run.log_likelihood, point, b, *padded_rows(b.x, b.y)) for b in batches
        )
        assert isinstance(matrix, Tensor)
        return [
            Block(
                tuple(point), Full(matrix) if structure == "full" else Diagonal(matrix.diagonal())
            )
        ]

    def prior_curvature(
        self, point: Sites, tasks: Sequence[Task], sites: Collection[str]
    ) -> Tensor:
        templates = self.templates(tasks)
        terms = [
            self._hessian(Run.log_priors, point, template, template.x, template.y, chosen)
            for template, chosen in zip(templates, self.jax.declared(templates, sites), strict=True)
        ]
        return -sum(terms[1:], terms[0])

    def describe(self) -> dict[str, Any]:
        return {"kind": "numpyro"}

    def _survey(self, template: Task) -> Structure:
        return survey(self.compiler, self.run, template)

    def _check(self, task: Task) -> None:
        check(self.compiler, self.bound(task), self.structure(task), task)

    def _complete(self, given: Sites, template: Task, count: int) -> Sites:
        layout = self.layout([template])
        known = {name: padded(value) for name, value in given.items() if name in layout}
        flat = self._call(
            _from_prior, (), template, known, padded(random_seeds(count)), template.x, template.y
        )
        return layout.unflatten(flat[:count])

    def _squared_scores(self, point: Sites, batch: Task) -> Sites:
        layout = self.layout([batch])
        return layout.unflatten(
            self._call(_scores, (), batch, layout.flatten(point), *padded_rows(batch.x, batch.y))
        )

    def _call(
        self, function: Callable[..., Any], static: tuple, task: Task, *arguments: Any
    ) -> Any:
        return self.compiler.call(
            function, (self.bound(task), *static), self.structure(task).dtype, *arguments
        )

    def _flat(self, theta: Sites, task: Task) -> Tensor:
        """(S, this head's size). Sites missing from `theta` are drawn from their priors."""
        layout = self.structure(task).layout
        complete = all(name in theta for name in layout)
        return layout.flatten(
            theta if complete else self.sample_prior(theta, [task], count_draws(theta))
        )

    def _map(self, read: Read, theta: Sites, task: Task) -> Any:
        """`read` of one run for each draw, stacked, on padded rows."""
        flat = self._flat(theta, task)
        arguments = map(padded, (flat, random_seeds(len(flat)), task.x, task.y))
        return jax.tree.map(
            lambda part: part[: len(flat)], self._call(_each, (read,), task, *arguments)
        )

    def _densities(self, read: Read, theta: Sites, task: Task, terms: int) -> Tensor:
        """(S, terms): `read`, differentiably."""
        x, y, flat = padded(task.x), padded(task.y), self._flat(theta, task)

        def value(flat: Tensor) -> Tensor:
            return self._call(_terms, (read,), task, padded(flat), x, y)

        def pull(flat: Tensor, cotangent: Tensor) -> Tensor:
            return self._call(_pull, (read,), task, padded(flat), x, y, cotangent)[: len(flat)].to(
                flat
            )

        return Differentiable.apply(value, pull, flat)[: len(flat), :terms]

    def _hessian(
        self, read: Read, point: Sites, task: Task, x: Tensor, y: Tensor, weights: Tensor
    ) -> Tensor:
        """Of `weights @ read`, in float64, over all the sites of `point`."""
        whole, own = (
            Layout({name: value.shape for name, value in point.items()}),
            self.structure(task).layout,
        )
        require_dense(whole.size)
        matrix, positions = (
            torch.zeros(whole.size, whole.size, dtype=torch.float64),
            whole.positions(own),
        )
        part = self._call(_hessian, (read,), task, own.flatten(point), x, y, weights)
        matrix[positions[:, None], positions] = part.double()
        return matrix


def _each(bound: Bound, read: Read, flat: Array, seeds: Array, x: Array, y: Array) -> Any:
    return jax.vmap(lambda point, seed: read(bound.at(point, x, y, seed)))(flat, seeds)


def _terms(bound: Bound, read: Read, flat: Array, x: Array, y: Array) -> Array:
    return jax.vmap(lambda point: read(bound.at(point, x, y)))(flat)


def _pull(bound: Bound, read: Read, flat: Array, x: Array, y: Array, cotangent: Array) -> Array:
    return jax.vjp(lambda flat: _terms(bound, read, flat, x, y), flat)[1](cotangent)[0]


def _hessian(bound: Bound, read: Read, flat: Array, x: Array, y: Array, weights: Array) -> Array:
    return jax.hessian(lambda point: (weights * read(bound.at(point, x, y))).sum())(flat)


def _scores(bound: Bound, flat: Array, x: Array, y: Array, weights: Array) -> Array:
    score = jax.grad(lambda point, x, y: bound.at(point, x[None], y[None]).log_likelihood().sum())
    return weights @ jax.vmap(score, (None, 0, 0))(flat, x, y) ** 2


def _from_prior(bound: Bound, given: Arrays, seeds: Array, x: Array, y: Array) -> Array:
    return jax.vmap(
        lambda point, seed: flatten(bound.shapes, Run(point, seed).of(bound, x, y).point)
    )(given, seeds)
