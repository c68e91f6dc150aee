"""Calling compiled JAX from torch, with shapes padded so that there are few to compile."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from bayes_cl.models.density.engine import Engine
from bayes_cl.models.programs.call import Call
from bayes_cl.models.programs.numpyro.code_cache import compiled
from bayes_cl.task import Rows, Task, count_rows

JAX = Engine(
    xp=jnp,
    while_loop=jax.lax.while_loop,
    cond=jax.lax.cond,
    choose=lambda truth, one, other: jax.tree.map(partial(jnp.where, truth), one, other),
    array=lambda values, like: jnp.asarray(values, like.dtype),
    cast=lambda array, like: array.astype(like.dtype),
    cholesky=partial(jnp.linalg.cholesky, symmetrize_input=False),
    solve_upper=partial(jax.lax.linalg.triangular_solve, left_side=True),
    logsumexp=jax.nn.logsumexp,
)
_SIZES_KEPT = 3  # the present one, the one before it, and that of a prediction for new groups
_UNOPTIMISED: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",
}


class Inner(NamedTuple):
    """A jitted function of a call, whose trace the compiled functions share."""

    jitted: Callable[..., Any]
    call: Call

    def __call__(self, *arguments: Any) -> Any:
        return self.jitted(*arguments)


class Compiler:
    """One model's compiled functions. They go when it goes, and a copy of it starts without any.

    Those for sizes of its sites that it has outgrown go sooner, since each size takes megabytes.

    Attributes:
        takes_floats: by head and constants, whether the program's floats can be arguments.
        admitted: the kinds of rows that no values can make wrong.
        surveys: of the program as a series, each with a compiler of its own.
    """

    def __init__(self) -> None:
        self._code: dict[tuple, OrderedDict[tuple, dict[tuple, Any]]] = {}  # by sites, by shapes
        self.takes_floats: dict[tuple, bool] = {}
        self.admitted: set[tuple] = set()
        self.surveys: dict[tuple, Any] = {}

    def __reduce__(self) -> tuple[type, tuple]:
        return Compiler, ()

    def call(
        self,
        function: Callable[..., Any],
        static: tuple,
        dtype: torch.dtype,
        *arguments: Any,
        brief: bool = False,
        count: int | None = None,
    ) -> Any:
        """`function(*static, *arguments)`, on tensors. JAX works in `dtype` for this call alone.

        Code that is `brief` is not optimised. It runs half as fast, and compiles in a third of
        the time. Of each result only the first `count` entries come back, if that is given.
        """
        last = static[-1]
        if not isinstance(last, Call):
            last = [one for one in jax.tree.leaves(static) if isinstance(one, Call)][-1]
        code = self._code_for(last)
        leaves, tree = jax.tree_util.tree_flatten(arguments)
        leaves = [_to_array(dtype, leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        kinds = [(one.shape, one.dtype) if hasattr(one, "shape") else type(one) for one in leaves]
        key = (function, static, brief, dtype, tree, *kinds)
        with jax.enable_x64(dtype == torch.float64):
            if (ready := code.get(key)) is None:
                jitted = jax.jit(partial(function, *static), compiler_options=_options(brief))
                lowered = jitted.lower(*tree.unflatten(leaves))
                # Code for all the rows at once holds them, and serves no other length: no cache.
                ready = code[key] = lowered.compile() if last.whole.rows else compiled(lowered)
            results, tree = jax.tree_util.tree_flatten(ready(*tree.unflatten(leaves)))
        arrays = [np.array(one) if count is None else np.array(one)[:count] for one in results]
        return tree.unflatten(map(torch.from_numpy, arrays))

    def inner(self, function: Callable[..., Any], call: Call) -> Inner:
        code = self._code_for(call)
        if (function, call) not in code:
            code[function, call] = Inner(jax.jit(partial(function, call)), call)
        return code[function, call]

    def _code_for(self, call: Call) -> dict[tuple, Any]:
        sizes = self._code.setdefault(tuple(dict(call.shapes)), OrderedDict())
        code = sizes.setdefault(call.shapes, {})
        sizes.move_to_end(call.shapes)
        if len(sizes) > _SIZES_KEPT:
            sizes.popitem(last=False)
        return code


@cache
def _options(brief: bool = False) -> dict[str, Any]:
    """A small model's time goes on compiling, which XLA's older code generator halves."""
    wanted = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}
    if brief:
        wanted |= _UNOPTIMISED
    try:
        jax.jit(lambda: 0, compiler_options=wanted).lower().compile()
    except jax.errors.JaxRuntimeError:  # this release of XLA lacks one of the options
        return {"xla_backend_optimization_level": 0} if brief else {}
    return wanted


def _to_array(dtype: torch.dtype, value: Tensor) -> np.ndarray:
    if value.dtype != dtype and value.dtype.is_floating_point:
        value = value.to(dtype)
    return value.numpy() if value.is_cpu and not value.requires_grad else value.numpy(force=True)


@lru_cache(256)
def room_for(count: int) -> int:
    """The least of 1, 16, 64, 256, 512, 1024, 2048, … that holds `count`."""
    return next((size for size in (1, 16, 64, 256) if count <= size), 1 << (count - 1).bit_length())


def padded(rows: Tensor, size: int | None = None) -> Tensor:
    """The rows, and then copies of the first: whatever is finite on real rows stays so."""
    count = rows.shape[0]
    if (size := size or room_for(count)) == count:
        return rows
    given = rows.numpy(force=True)
    whole = np.empty((size, *given.shape[1:]), given.dtype)
    whole[:count], whole[count:] = given, given[:1]
    return torch.from_numpy(whole)


def padded_rows(tasks: Sequence[Task], size: int | None = None) -> tuple[Rows, Tensor]:
    """The rows of tasks that are alike, and each one's weight, which is zero for the padding."""
    tasks = [task if type(task) is Task else task[:] for task in tasks]
    size = size or room_for(count_rows(tasks))
    rows = tasks[0].rows
    if len(tasks) > 1:
        rows = {name: torch.cat([task.rows[name] for task in tasks]) for name in rows}
    weights, stop = np.zeros(size), 0
    for task in tasks:
        start, stop = stop, stop + len(task)
        weights[start:stop] = 1 if task.weights is None else task.weights.numpy(force=True)
    return {name: padded(values, size) for name, values in rows.items()}, torch.from_numpy(weights)


def random_seeds(count: int) -> Tensor:
    """Seeds for JAX's keys, from torch's global generator, so that `seeded` governs both."""
    return torch.randint(2**31, (count,), dtype=torch.int32)
