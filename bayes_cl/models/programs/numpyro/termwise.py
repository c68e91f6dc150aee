"""`Termwise` by JAX's forward mode. All but `bends` share one compiled function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from numpy import ndarray

from bayes_cl.models.programs.call import Call
from bayes_cl.models.programs.numpyro.run import evaluate, unflatten
from bayes_cl.models.programs.run import Arrays
from bayes_cl.models.programs.termwise import Bends, every_term
from bayes_cl.task import Rows


@dataclass(frozen=True)
class JaxTermwise:
    run: Callable[..., Any]  # as `NumPyroRunner.run`
    call: Call
    rows: Rows
    count: int  # of the terms, without the padding
    padding: int

    def terms(self, at: ndarray) -> ndarray:
        return self._run(_along, at, np.zeros(self.count), at)[0][: self.count]

    def gradient(self, at: ndarray, weights: ndarray) -> ndarray:
        return self._run(_along, at, weights, at)[1]

    def slopes(self, at: ndarray, directions: ndarray) -> ndarray:
        weights = np.zeros(self.count)
        return np.array([self._run(_along, at, weights, v)[2][: self.count] for v in directions])

    def products(self, at: ndarray, weights: ndarray, directions: ndarray) -> ndarray:
        return np.array([self._run(_along, at, weights, v)[3] for v in directions])

    def bends(self, at: ndarray, weights: ndarray, directions: ndarray) -> Bends:
        terms, gradient, bends = self._run(_second_order, at, weights, directions)
        return Bends(
            terms[: self.count],
            gradient,
            bends[:, : self.count],
            lambda shares: self._run(_pull, at, shares, directions),
        )

    def _run(self, function: Any, at: ndarray, weights: ndarray, directions: ndarray) -> Any:
        weights = np.concatenate([weights, np.zeros((*weights.shape[:-1], self.padding))], -1)
        given = map(torch.from_numpy, (at, weights, directions))
        found = self.run(function, self.call, self.rows, *given, brief=self.count < 2**14)
        return jax.tree.map(lambda values: values.double().numpy(), found)


def _terms(call: Call, rows: Arrays) -> Callable[[Array], Array]:
    return lambda flat: evaluate(every_term, call, unflatten(call.shapes, flat), rows)


def _first_order(call: Call, rows: Arrays, at: Array, weights: Array) -> tuple[Array, Array]:
    terms, pull = jax.vjp(_terms(call, rows), at)
    return terms, pull(weights)[0]


def _along(call: Call, rows: Arrays, at: Array, weights: Array, direction: Array) -> Any:
    here, change = jax.jvp(lambda at: _first_order(call, rows, at, weights), (at,), (direction,))
    return *here, *change


def _bends(call: Call, rows: Arrays, at: Array, directions: Array) -> Array:
    def twice(one: Array, other: Array) -> Array:
        return jax.jvp(lambda at: jax.jvp(_terms(call, rows), (at,), (one,))[1], (at,), (other,))[1]

    return jax.vmap(twice)(*(directions[places] for places in np.triu_indices(len(directions))))


def _second_order(call: Call, rows: Arrays, at: Array, weights: Array, directions: Array) -> Any:
    return *_first_order(call, rows, at, weights), _bends(call, rows, at, directions)


def _pull(call: Call, rows: Arrays, at: Array, shares: Array, directions: Array) -> Array:
    return jax.grad(lambda at: jnp.vdot(shares, _bends(call, rows, at, directions)))(at)
