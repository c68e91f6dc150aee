"""A NumPyro program's evaluations, compiled. Rows and draws are padded to a few shapes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import torch
from jax import Array
from jax.experimental import checkify
from torch import Tensor

from bayes_cl.models.programs.call import Call
from bayes_cl.models.programs.evaluation import Evaluation, Report, Sketch
from bayes_cl.models.programs.numpyro import tracing
from bayes_cl.models.programs.numpyro.bridge import Compiler, padded, random_seeds, room_for
from bayes_cl.models.programs.numpyro.run import evaluate, unflatten
from bayes_cl.models.programs.run import Arrays
from bayes_cl.models.programs.runner import Read
from bayes_cl.posteriors import Layout, Sites
from bayes_cl.task import Rows


@dataclass(frozen=True)
class NumPyroRunner:
    dtype: torch.dtype
    compiler: Compiler

    def room_for(self, rows: int) -> int:
        return room_for(max(rows, 64))

    def sketch(self, call: Call, rows: Rows) -> Sketch:
        found: list[Sketch] = []
        arrays = {name: values.numpy() for name, values in rows.items()}
        wanted = jax.config.jax_enable_x64  # the user may have asked JAX for double precision
        with jax.enable_x64(self.dtype == torch.float64):
            jax.eval_shape(
                lambda rows: found.append(evaluate(Evaluation.sketch, call, {}, rows)), arrays
            )
        return found[0]._replace(wide=wanted or found[0].wide)

    def report(self, call: Call, point: Sites, rows: Rows, strict: bool = False) -> Report:
        error, report = self.compiler.call(_report, (call,), self.dtype, point, rows, brief=True)
        if strict and (message := jax.tree.map(Tensor.numpy, error).get()):
            raise IndexError(message)  # JAX would clamp it in silence
        return report

    def provenance(self, read: Read, call: Call, point: Sites, rows: Rows) -> Any:
        with jax.enable_x64(self.dtype == torch.float64):
            arrays = jax.tree.map(Tensor.numpy, (point, rows))
            return tracing.provenance(partial(evaluate, read, call), *arrays)

    def whole_dtypes(self, read: Read, call: Call, rows: Rows) -> dict[str, torch.dtype]:
        with jax.enable_x64(self.dtype == torch.float64):
            arrays = jax.tree.map(Tensor.numpy, rows)
            return tracing.whole_dtypes(partial(evaluate, read, call, {}), arrays)

    def largest(self, read: Read, call: Call, point: Sites, rows: Rows) -> int:
        with jax.enable_x64(self.dtype == torch.float64):
            arrays = jax.tree.map(Tensor.numpy, (point, rows))
            return tracing.largest(jax.make_jaxpr(partial(evaluate, read, call))(*arrays))

    def each(self, read: Read, call: Call, theta: Sites, rows: Rows, count: int) -> Any:
        arguments = jax.tree.map(padded, (theta, random_seeds(count), rows))
        brief = _is_brief(arguments[1], arguments[2])
        stacked = self.compiler.call(_each, (read, call), self.dtype, *arguments, brief=brief)
        return jax.tree.map(lambda part: part[:count], stacked)

    def densities(self, read: Read, call: Call, theta: Sites, rows: Rows) -> Tensor:
        flat = Layout(dict(call.shapes)).flatten(theta)
        arguments = jax.tree.map(padded, (flat, rows))
        return self.compiler.call(_terms, (read, call), self.dtype, *arguments)[: len(flat)]

    def squared_scores(self, call: Call, flat: Tensor, rows: Rows, weights: Tensor) -> Tensor:
        return self.compiler.call(_squared_scores, (call,), self.dtype, flat, rows, weights)


def _is_brief(seeds: Tensor, rows: Rows) -> bool:
    return len(seeds) * len(next(iter(rows.values()))) <= 2**14  # as draws from a prior are


def _report(call: Call, point: Arrays, rows: Arrays) -> Any:
    def read(evaluation: Evaluation) -> tuple[Any, Report]:
        # NumPyro's own transforms and densities index out of range on purpose, as for LKJ.
        program = tracing.without_wrapping(
            lambda rows, values: replace(evaluation, rows=rows).rerun(values),
            call.constants.values(),
        )
        check = checkify.checkify(program, checkify.index_checks)
        return check(rows, evaluation.values())[0], evaluation.report()

    return evaluate(read, call, point, rows)


def _each(read: Read, call: Call, theta: Arrays, seeds: Array, rows: Arrays) -> Any:
    return jax.vmap(lambda point, seed: evaluate(read, call, point, rows, seed))(theta, seeds)


def _terms(read: Read, call: Call, flat: Array, rows: Arrays) -> Array:
    return jax.vmap(lambda one: evaluate(read, call, unflatten(call.shapes, one), rows))(flat)


def _squared_scores(call: Call, flat: Array, rows: Arrays, weights: Array) -> Array:
    def log_likelihood(flat: Array, row: Arrays) -> Array:
        return evaluate(Evaluation.total_log_likelihood, call, unflatten(call.shapes, flat), row)

    alone = {name: values[:, None] for name, values in rows.items()}
    return weights @ jax.vmap(jax.grad(log_likelihood), (None, 0))(flat, alone) ** 2
