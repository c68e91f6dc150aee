"""What each array of a NumPyro program is made from, read off its jaxpr. Nothing is compiled."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun
from numpyro.ops.provenance import eval_provenance

from bayes_cl.models.programs.call import SITE_VALUE
from bayes_cl.models.programs.run import Arrays

_INDEXING = ("gather", "scatter", "dynamic_slice", "dynamic_update_slice")
_LOGICAL = ("not", "and", "or", "xor")


def provenance(evaluate: Callable[[Arrays, Arrays], Any], point: Arrays, rows: Arrays) -> Any:
    """The result, with each array replaced by the rows and the "=sites" that it is made from."""

    def by_name(**arrays: Any) -> Any:
        own = {name: arrays[SITE_VALUE + name] for name in point}
        return evaluate(own, {name: arrays[name] for name in rows})

    inputs = rows | {SITE_VALUE + name: value for name, value in point.items()}
    # Under other keys, since a row may be called `fn`.
    keys = {f"input {place}": name for place, name in enumerate(inputs)}
    found = eval_provenance(
        lambda **arrays: by_name(**{keys[key]: array for key, array in arrays.items()}),
        **{key: inputs[name] for key, name in keys.items()},
    )
    return jax.tree.map(lambda sources: frozenset(keys[key] for key in sources), found)


def without_wrapping(
    program: Callable[[Arrays, Arrays], Any], constants: Iterable[Any]
) -> Callable[[Arrays, Arrays], Any]:
    """`program(rows, latents)`, in which a negative index that is made from the data stays so.

    JAX counts one from the end, and −1 is pandas' code for a missing category. Left negative, it is
    out of bounds.
    """
    arrays = [one.numpy() for one in constants if isinstance(one, torch.Tensor)]

    def strict(rows: Arrays, latents: Arrays) -> Any:
        traced = jax.make_jaxpr(program)(rows, latents)
        data = set(traced.jaxpr.invars[: len(rows)])
        for variable, value in zip(traced.jaxpr.constvars, traced.consts, strict=True):
            if not isinstance(value, jax.core.Tracer):
                data.update(variable for array in arrays if np.array_equal(array, value))
        return jaxpr_as_fun(_unwrapped(traced, data))(*jax.tree.leaves((rows, latents)))

    return strict


def whole_dtypes(program: Callable[[Arrays], Any], rows: Arrays) -> dict[str, torch.dtype]:
    """The rows that cannot be floats, if the program runs: long as indices, bool as masks."""
    dtypes: dict[str, torch.dtype] = {}

    def follow(jaxpr: Jaxpr, inputs: list[set[str]]) -> list[set[str]]:
        """Whole numbers are followed while they keep their kind."""
        sources = dict(zip(jaxpr.invars[::-1], inputs[::-1], strict=False))

        def read(variables: Iterable[Any]) -> list[set[str]]:
            return [sources.get(one, set()) if isinstance(one, Var) else set() for one in variables]

        for step in jaxpr.eqns:
            own = read(step.invars)
            name = step.primitive.name
            if name.startswith(_INDEXING):
                dtypes.update(dict.fromkeys(set().union(*own[1:]), torch.long))
            elif name in _LOGICAL or name == "select_n":
                masks = own if name in _LOGICAL else own[:1]
                dtypes.update(dict.fromkeys(set().union(*masks) - dtypes.keys(), torch.bool))
            inner = [follow(one.jaxpr, own) for one in _inner(step)]
            for place, result in enumerate(step.outvars):
                alike = (
                    a for a, b in zip(own, step.invars, strict=True) if _kind(b) == _kind(result)
                )
                sources[result] = inner[0][place] if name == "jit" else set().union(*alike)
        return read(jaxpr.outvars)

    with suppress(Exception):
        whole = [{name} if rows[name].dtype.kind != "f" else set() for name in sorted(rows)]
        follow(jax.make_jaxpr(program)(rows).jaxpr, whole)
    return dtypes


def largest(traced: ClosedJaxpr) -> int:
    """The most numbers in any one of its arrays."""
    steps = traced.jaxpr.eqns
    sizes = [getattr(result.aval, "size", 1) for step in steps for result in step.outvars]
    return max([1, *sizes, *(largest(inner) for step in steps for inner in _inner(step))])


def _unwrapped(traced: ClosedJaxpr, data: set[Any]) -> ClosedJaxpr:
    """Each `where(i < 0, i + size, i)` whose i is made from `data` becomes `where(i < 0, i, i)`."""
    negative: dict[Any, Any] = {}  # by the result of `i < 0`, its i
    shifted: dict[Any, Any] = {}  # and by that of `i + size`
    steps = []
    for step in map(_with_one_condition, traced.jaxpr.eqns):
        operands = list(step.invars)
        read = [one for one in operands if isinstance(one, Var)]
        if not data.isdisjoint(read):
            data.update(step.outvars)
            name, first, last = step.primitive.name, operands[0], operands[-1]
            if name == "lt" and isinstance(last, Literal) and not np.any(last.val):
                negative[step.outvars[0]] = first
            if name == "add" and _kind(first) == "i":
                shifted[step.outvars[0]] = first
            if first is read[0] and first in negative:
                index = negative[first]
                operands = [
                    index if isinstance(one, Var) and shifted.get(one) is index else one
                    for one in operands
                ]

        def within(value: Any, operands: list[Any] = operands) -> Any:
            if type(value) is tuple:  # the branches of a `cond`
                return tuple(map(within, value))
            if not isinstance(value, ClosedJaxpr):
                return value
            pairs = zip(value.jaxpr.invars[::-1], operands[::-1], strict=False)
            return _unwrapped(value, {a for a, b in pairs if isinstance(b, Var) and b in data})

        params = {name: within(value) for name, value in step.params.items()}
        steps.append(step.replace(invars=operands, params=params))
    return traced.replace(jaxpr=traced.jaxpr.replace(eqns=steps))


def _with_one_condition(step: JaxprEqn) -> JaxprEqn:
    """`checkify` refuses a loop under `vmap`, as `odeint` has. This one runs until all are done."""
    if step.primitive.name != "while" or not step.params["cond_jaxpr"].out_avals[0].shape:
        return step
    condition, body = (jaxpr_as_fun(step.params[name]) for name in ("cond_jaxpr", "body_jaxpr"))
    first = step.params["cond_nconsts"]
    second = first + step.params["body_nconsts"]

    def loop(*operands: Any) -> list[Any]:
        def going(state: list[Any]) -> Any:
            return condition(*operands[:first], *state)[0]

        def advance(state: list[Any]) -> list[Any]:
            mask = going(state)
            return [
                jnp.where(jnp.expand_dims(mask, range(mask.ndim, old.ndim)), new, old)
                for new, old in zip(body(*operands[first:second], *state), state, strict=True)
            ]

        return jax.lax.while_loop(lambda state: going(state).any(), advance, [*operands[second:]])

    [call] = jax.make_jaxpr(jax.jit(loop))(*(one.aval for one in step.invars)).jaxpr.eqns
    return call.replace(invars=step.invars, outvars=step.outvars)


def _inner(step: JaxprEqn) -> list[ClosedJaxpr]:
    """The functions that the step calls. Their arguments are its last operands."""
    values = [*step.params.values(), *step.params.get("branches", ())]
    return [value for value in values if isinstance(value, ClosedJaxpr)]


def _kind(variable: Any) -> str | None:
    """As NumPy's: "i" for any width of signed integer, and so on."""
    return getattr(getattr(variable.aval, "dtype", None), "kind", None)
