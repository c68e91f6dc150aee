"""The few operations in which torch and JAX differ, so that a loop is written once for both."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

Array = Any  # a torch tensor or a JAX array
State = TypeVar("State")


class Engine(NamedTuple):
    """Code that uses these in place of `while` and `if` runs at once in torch, and compiles in JAX.

    Attributes:
        xp: `torch`, `numpy` or `jax.numpy`.
        while_loop: (goes_on, advance, state) → the first state that does not go on.
        cond: (truth, then, otherwise) → what one of the two functions returns.
        choose: (truth, one, other) → one of two values of the same structure.
        array: (a NumPy array, like) → the engine's own, in the dtype of the other.
        cast: (array, like) → the array in the dtype of the other.
        cholesky: the lower factors of matrices, which are NaN where there is none.
        solve_upper: (U, B) → U⁻¹B, for upper triangular U.
    """

    xp: Any
    while_loop: Callable[..., Any]
    cond: Callable[..., Any]
    choose: Callable[..., Any]
    array: Callable[[Any, Array], Array]
    cast: Callable[[Array, Array], Array]
    cholesky: Callable[[Array], Array]
    solve_upper: Callable[[Array, Array], Array]
    logsumexp: Callable[[Array, int], Array]

    def identity(self, vector: Array) -> Array:
        """As wide as the vector is long, and in its dtype."""
        if self.xp is np:
            return np.eye(len(vector), dtype=vector.dtype)
        return self.xp.diag(self.xp.ones_like(vector))


class Expansion(NamedTuple):
    """A log density to second order, at a point. All is in float64."""

    value: Array
    gradient: Array  # (size,)
    precision: Array  # (size, size): minus the Hessian, or a stand-in


class LogDensity(Protocol):
    """What a loop is given by `Density.run`. Arrays are those of `engine`."""

    @property
    def engine(self) -> Engine: ...

    def log_prob(self, flat: Array) -> Array:
        """(S, size) → (S,)."""

    def value_and_grad(self, flat: Array) -> tuple[Array, Array]:
        """(S, size) → (S,) and (S, size)."""

    def expand(self, at: Array) -> Expansion:
        """At a point (size,)."""

    def curvature_slope(self, at: Array, directions: Array) -> Array:
        """(size,): the gradient of Σₖ vₖᵀ ∇²log p vₖ at a point, for directions v (K, size)."""


def where_each(xp: Any, chosen: Array, new: Sequence[Array], old: Sequence[Array]) -> list[Array]:
    """`where` for each pair of arrays, whose first axes are those of `chosen`."""
    return [
        xp.where(chosen[(..., *[None] * (one.ndim - chosen.ndim))], one, other)
        for one, other in zip(new, old, strict=True)
    ]


def _while_loop(
    goes_on: Callable[[State], Any], advance: Callable[[State], State], state: State
) -> State:
    while goes_on(state):
        state = advance(state)
    return state


def _cholesky(matrices: Tensor) -> Tensor:
    factors, failed = torch.linalg.cholesky_ex(matrices)
    return factors.where(failed[..., None, None] == 0, torch.nan)


TORCH = Engine(
    xp=torch,
    while_loop=_while_loop,
    cond=lambda truth, then, otherwise: then() if truth else otherwise(),
    choose=lambda truth, one, other: one if truth else other,
    array=lambda values, like: like.new_tensor(values),
    cast=lambda array, like: array.to(like),
    cholesky=_cholesky,
    solve_upper=lambda upper, right: torch.linalg.solve_triangular(upper, right, upper=True),
    logsumexp=torch.logsumexp,
)
