"""`Termwise` by JAX's forward mode. All but `bends` share one compiled function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from numpy import ndarray

from bayes_cl.models.programs.call import Call
from bayes_cl.models.programs.numpyro.bridge import padded
from bayes_cl.models.programs.numpyro.run import evaluate, unflatten
from bayes_cl.models.programs.run import Arrays
from bayes_cl.models.programs.termwise import Bends, every_term
from bayes_cl.posteriors import Layout
from bayes_cl.task import Rows


class JaxTermwise:
    """The rows are padded to `length`, and plates that grow to their room. Padding has no weight.

    Args:
        run: as `NumPyroRunner.run`.
    """

    def __init__(self, run: Callable[..., Any], call: Call, rows: Rows, length: int) -> None:
        room = call.room
        every = np.arange(Layout(dict(call.shapes)).size)
        self.sources = room.sources.numpy() if room else every
        self.places = room.places.numpy() if room else every
        self.real = np.append(self.places, len(self.sources) + np.arange(call.count(rows)))
        self.count = len(self.sources) + length
        self.none = np.zeros(len(self.real))
        rows = {name: padded(values, length) for name, values in rows.items()}
        self.run, self.given = run, (call.padded() if room else call, rows)

    def terms(self, at: ndarray) -> ndarray:
        return self._run(_along, at, self.none, at)[0][self.real]

    def gradient(self, at: ndarray, weights: ndarray) -> ndarray:
        return self._run(_along, at, weights, at)[1][self.places]

    def slopes(self, at: ndarray, directions: ndarray) -> ndarray:
        return np.array([self._run(_along, at, self.none, v)[2][self.real] for v in directions])

    def products(self, at: ndarray, weights: ndarray, directions: ndarray) -> ndarray:
        return np.array([self._run(_along, at, weights, v)[3][self.places] for v in directions])

    def bends(self, at: ndarray, weights: ndarray, directions: ndarray) -> Bends:
        terms, gradient, bends = self._run(_second_order, at, weights, directions)
        return Bends(
            terms[self.real],
            gradient[self.places],
            bends[:, self.real],
            lambda shares: self._run(_pull, at, shares, directions)[self.places],
        )

    def _run(self, function: Any, at: ndarray, weights: ndarray, directions: ndarray) -> Any:
        wide = np.zeros((*weights.shape[:-1], self.count))
        wide[..., self.real] = weights
        given = map(torch.from_numpy, (at[self.sources], wide, directions.take(self.sources, -1)))
        found = self.run(function, *self.given, *given, brief=self.count < 2**14)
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
