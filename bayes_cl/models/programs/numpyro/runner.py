"""A NumPyro program's evaluations, compiled. Rows and draws are padded to a few shapes."""

from __future__ import annotations

import math
from contextlib import suppress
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
from bayes_cl.models.programs.numpyro.termwise import JaxTermwise
from bayes_cl.models.programs.reading.failures import Unstructured
from bayes_cl.models.programs.reading.trials import agree
from bayes_cl.models.programs.room import Room
from bayes_cl.models.programs.run import Arrays
from bayes_cl.models.programs.runner import Read
from bayes_cl.posteriors import Layout, Sites
from bayes_cl.task import Rows


@dataclass(frozen=True)
class NumPyroRunner:
    dtype: torch.dtype
    compiler: Compiler
    compiles = True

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
        if call.room:
            return self._padded_report(call.room, call, point, rows, strict)
        if self._may_pass_floats(call) and _kind(call) not in self.compiler.takes_floats:
            self.compiler.takes_floats[_kind(call)] = self._takes_floats(call, point, rows)
        error, report = self.run(_checked, call, point, rows, read=Evaluation.report, brief=True)
        if strict and (message := jax.tree.map(Tensor.numpy, error).get()):
            raise IndexError(message)  # JAX would clamp it in silence
        return report

    def admits(self, read: Read, call: Call, point: Sites, rows: Rows) -> bool:
        kind = read, call, *((name, one.shape, one.dtype) for name, one in rows.items())
        if kind in self.compiler.admitted:
            return True
        if room := call.room:
            call, point = call.padded(), room.padded(point, math.nan)
        rows = _all_padded(rows)
        error, is_true = self.run(_checked, call, point, rows, read=read, brief=True)
        if jax.tree.leaves(error):  # some index might be out of range
            return bool(is_true) and not jax.tree.map(Tensor.numpy, error).get()
        if read is Evaluation.has_rows and is_true and not call.constants:
            self.compiler.admitted.add(kind)
        return bool(is_true)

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
        if room := call.room:
            return room.cropped(self.each(read, call.padded(), room.padded(theta), rows, count))
        theta, seeds, rows = _all_padded(theta), padded(random_seeds(count)), _all_padded(rows)
        brief = _is_brief(seeds, rows)
        return self.run(_each, call, theta, seeds, rows, read=read, brief=brief, count=count)

    def densities(self, read: Read, call: Call, theta: Sites, rows: Rows) -> Tensor:
        if room := call.room:
            terms = self.densities(read, call.padded(), room.padded(theta), rows)
            return terms[:, room.places] if read is Evaluation.log_priors else terms
        flat = Layout(dict(call.shapes)).flatten(theta)
        return self.run(
            _terms, call, padded(flat), _all_padded(rows), read=read, count=flat.shape[0]
        )

    def termwise(self, call: Call, rows: Rows) -> JaxTermwise:
        return JaxTermwise(self.run, call, rows, self.room_for(call.count(rows)))

    def squared_scores(self, call: Call, flat: Tensor, rows: Rows, weights: Tensor) -> Tensor:
        return self.run(_squared_scores, call, flat, rows, weights)

    def parted(self, call: Call) -> tuple[Call, dict[str, float]]:
        """What to compile, and the constants that it takes as arguments, which may change."""
        if self._may_pass_floats(call) and self.compiler.takes_floats.get(_kind(call)):
            return call.outline(), call.floats
        return call, {}

    def run(
        self, function: Any, call: Call, *given: Any, read: Read | None = None, **options: Any
    ) -> Any:
        """`function(call, *given)`, compiled; with `read` before them, if there is one."""

        def attempt(call: Call, floats: dict[str, float]) -> Any:
            static = (function, read, call)
            return self.compiler.call(_given, static, self.dtype, floats, *given, **options)

        outline, floats = self.parted(call)
        if floats:
            with suppress(jax.errors.JAXTypeError):  # a sampler may need what a density does not
                return attempt(outline, floats)
        return attempt(call, {})

    def _padded_report(
        self, room: Room, call: Call, point: Sites, rows: Rows, strict: bool
    ) -> Report:
        """The padding is NaN, so a row that reads it shows. The real program then says why."""
        found = room.cropped(self.report(call.padded(), room.padded(point, math.nan), rows, strict))
        if not strict or all(terms.isfinite().all() for terms in found.terms.values()):
            return found
        exact = self.report(replace(call, room=None), point, rows, strict)
        for name, terms in exact.terms.items():
            if not terms.isfinite().equal(found.terms[name].isfinite()):
                raise Unstructured(
                    f"at site {name!r} some rows read the whole of a plate that grows, or its end",
                    "Give the plate its full size from the first task on",
                )
        return exact

    def _may_pass_floats(self, call: Call) -> bool:
        """Float32 would round them, and the scales of discrete latents are compared in Python."""
        narrow = self.dtype != torch.float64
        return not (narrow or call.discrete or call.whole.rows) and bool(
            call.constants and call.floats
        )

    def _takes_floats(self, call: Call, point: Sites, rows: Rows) -> bool:
        """Whether the program gives the same with arrays for them. It may branch on one."""
        read = Evaluation.report
        fixed, tree = jax.tree.flatten(
            self.run(_checked, call, point, rows, read=read, brief=True)[1]
        )
        static, arguments = (_checked, read, call.outline()), (call.floats, point, rows)
        with suppress(Exception):
            report = self.compiler.call(_given, static, self.dtype, *arguments, brief=True)[1]
            return all(map(agree, fixed, tree.flatten_up_to(report)))
        return False


def _kind(call: Call) -> tuple:
    return call.head, call.counts, call.outline().constants_key


def _given(function: Any, read: Read | None, call: Call, floats: Arrays, *arguments: Any) -> Any:
    function = function if read is None else partial(function, read)
    return function(call.with_floats(floats), *arguments)


def _all_padded(arrays: Rows) -> Rows:
    return {name: padded(values) for name, values in arrays.items()}


def _is_brief(seeds: Tensor, rows: Rows) -> bool:
    return seeds.shape[0] * next(iter(rows.values())).shape[0] <= 2**18  # as those of an export are


def _checked(read: Read, call: Call, point: Arrays, rows: Arrays) -> Any:
    """Any index that is out of range, and `read`."""

    def both(evaluation: Evaluation) -> tuple[Any, Any]:
        # NumPyro's own transforms and densities index out of range on purpose, as for LKJ.
        program = tracing.without_wrapping(
            lambda rows, values: replace(evaluation, rows=rows).rerun(values),
            call.constants.values(),
        )
        check = checkify.checkify(program, checkify.index_checks)
        return check(rows, evaluation.values())[0], read(evaluation)

    return evaluate(both, call, point, rows)


def _each(read: Read, call: Call, theta: Arrays, seeds: Array, rows: Arrays) -> Any:
    return jax.vmap(lambda point, seed: evaluate(read, call, point, rows, seed))(theta, seeds)


def _terms(read: Read, call: Call, flat: Array, rows: Arrays) -> Array:
    return jax.vmap(lambda one: evaluate(read, call, unflatten(call.shapes, one), rows))(flat)


def _squared_scores(call: Call, flat: Array, rows: Arrays, weights: Array) -> Array:
    def log_likelihood(flat: Array, row: Arrays) -> Array:
        return evaluate(Evaluation.total_log_likelihood, call, unflatten(call.shapes, flat), row)

    alone = {name: values[:, None] for name, values in rows.items()}
    return weights @ jax.vmap(jax.grad(log_likelihood), (None, 0))(flat, alone) ** 2
