"""Calling compiled JAX from torch, with shapes padded so that there are few to compile."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache, partial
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
        surveys: of the program as a series, each with a compiler of its own.
    """

    def __init__(self) -> None:
        self._code: dict[tuple, OrderedDict[tuple, dict[tuple, Any]]] = {}  # by sites, by shapes
        self.takes_floats: dict[tuple, bool] = {}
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
    ) -> Any:
        """`function(*static, *arguments)`, on tensors. JAX works in `dtype` for this call alone.

        Code that is `brief` is not optimised. It runs half as fast, and compiles in a third of
        the time.
        """
        last = [one for one in jax.tree.leaves(static) if isinstance(one, Call)][-1]
        code = self._code_for(last)
        leaves, tree = jax.tree.flatten(arguments)
        leaves = [_to_array(dtype, leaf) for leaf in leaves]
        key = (function, static, brief, dtype, tree, *map(_kind, leaves))
        with jax.enable_x64(dtype == torch.float64):
            if (ready := code.get(key)) is None:
                jitted = jax.jit(partial(function, *static), compiler_options=_options(brief))
                lowered = jitted.lower(*tree.unflatten(leaves))
                # Code for all the rows at once holds them, and serves no other length: no cache.
                ready = code[key] = lowered.compile() if last.whole.rows else compiled(lowered)
            result = ready(*tree.unflatten(leaves))
        return jax.tree.map(lambda array: torch.from_numpy(np.array(array)), result)

    def inner(self, function: Callable[..., Any], call: Call) -> Inner:
        code = self._code_for(call)
        if (function, call) not in code:
            code[function, call] = Inner(jax.jit(partial(function, call)), call)
        return code[function, call]

    def _code_for(self, call: Call) -> dict[tuple, Any]:
        sizes = self._code.setdefault(tuple(name for name, _ in call.shapes), OrderedDict())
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


def _kind(leaf: Any) -> Any:
    """All that compiled code depends on."""
    return (leaf.shape, leaf.dtype) if hasattr(leaf, "shape") else type(leaf)


def _to_array(dtype: torch.dtype, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return (value.to(dtype) if value.is_floating_point() else value).numpy(force=True)


def room_for(count: int) -> int:
    """The least of 1, 16, 64, 256, 512, 1024, 2048, … that holds `count`."""
    return next((size for size in (1, 16, 64, 256) if count <= size), 1 << (count - 1).bit_length())


def padded(rows: Tensor, size: int | None = None) -> Tensor:
    """The rows, and then copies of the first: whatever is finite on real rows stays so."""
    extra = (size or room_for(len(rows))) - len(rows)
    return torch.cat([rows, rows[:1].expand(extra, *rows.shape[1:])]) if extra else rows


def padded_rows(tasks: Sequence[Task], size: int | None = None) -> tuple[Rows, Tensor]:
    """The rows of tasks that are alike, and each one's weight, which is zero for the padding."""
    tasks = [task[:] for task in tasks]
    size = size or room_for(count_rows(tasks))
    rows = {name: torch.cat([task.rows[name] for task in tasks]) for name in tasks[0].rows}
    weights = torch.zeros(size, dtype=torch.float64)
    for task, own in zip(
        tasks, weights[: count_rows(tasks)].split([*map(len, tasks)]), strict=True
    ):
        own += 1 if task.weights is None else task.weights
    return {name: padded(values, size) for name, values in rows.items()}, weights


def random_seeds(count: int) -> Tensor:
    """Seeds for JAX's keys, from torch's global generator, so that `seeded` governs both."""
    return torch.randint(2**31, (count,), dtype=torch.int32)
