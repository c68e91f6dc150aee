"""Whether a function's results are affine in some of its arguments, read off its jaxpr.

No trial at a few points could show that: a `clip` or a `where` is linear almost everywhere.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

CONSTANT, AFFINE, OTHER = range(3)

# Linear in all their floating operands together. Indices and masks are not floats, so never affine.
_LINEAR = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "select_n", "convert_element_type"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "copy", "copy_p", "tile"),
    *("concatenate", "stack", "unstack", "split", "slice", "pad", "gather"),
    *("dynamic_slice", "dynamic_update_slice", "scatter", "scatter-add", "scatter-sub"),
}
_BILINEAR = {"mul", "dot_general", "conv_general_dilated"}


def degrees(function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """From whether each array of the arguments varies, to the degree of each array of the result.

    A degree is `CONSTANT`, `AFFINE` or `OTHER`, and errs high.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)

    def of(*varying: Any) -> Any:
        leaves = jax.tree.leaves(jax.tree.broadcast(varying, arguments))
        pairs = zip(leaves, traced.jaxpr.invars, strict=True)
        found = _follow(traced.jaxpr, [_held(int(varies), one) for varies, one in pairs])
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    return of


def highest(found: Any) -> int:
    return max(jax.tree.leaves(found), default=CONSTANT)


def _follow(jaxpr: Jaxpr, inputs: Sequence[int]) -> list[int]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(variables: Sequence[Any]) -> list[int]:
        return [known.get(one, CONSTANT) if isinstance(one, Var) else CONSTANT for one in variables]

    for step in jaxpr.eqns:
        results = _results(step, read(step.invars))
        known |= {one: _held(own, one) for one, own in zip(step.outvars, results, strict=True)}
    return read(jaxpr.outvars)


def _results(step: JaxprEqn, operands: list[int]) -> list[int]:
    name = step.primitive.name
    if name in ("jit", "pjit"):
        return _follow(step.params["jaxpr"].jaxpr, operands)
    if name in _LINEAR or not any(operands):
        degree = max(operands, default=CONSTANT)
    elif name in _BILINEAR:
        degree = min(sum(operands), OTHER)
    else:
        degree = operands[0] if name == "div" and not operands[1] else OTHER
    return [degree] * len(step.outvars)


def _held(degree: int, variable: Any) -> int:
    is_float = getattr(getattr(variable.aval, "dtype", None), "kind", None) == "f"
    return degree if is_float or not degree else OTHER
