"""The joint density of each row and its own latents, with gradients from JAX."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from torch import Tensor

from bayes_cl.models.programs.call import Call
from bayes_cl.models.programs.evaluation import Evaluation
from bayes_cl.models.programs.latents.factors import Factors, fit_factors
from bayes_cl.models.programs.latents.rows import RowJoint
from bayes_cl.models.programs.numpyro.bridge import JAX, padded
from bayes_cl.models.programs.numpyro.run import evaluate, unflatten
from bayes_cl.models.programs.run import Arrays
from bayes_cl.posteriors import Layout


@dataclass(frozen=True)
class TracedJoint:
    """A `RowJoint` under `jit`, at one point: its arrays lack the axis of the draws."""

    call: Call
    point: Arrays
    rows: Arrays

    engine = JAX

    @property
    def layout(self) -> Layout:
        return Layout(dict(self.call.local))

    def __call__(self, z: Array) -> Array:
        def terms(z: Array) -> Array:
            point = self.point | unflatten(self.call.local, z)
            return evaluate(Evaluation.log_likelihood, self.call, point, self.rows)

        return jax.vmap(terms)(z)

    def factors(self) -> Factors:
        still = replace(self, point=jax.lax.stop_gradient(self.point))

        def value_and_grad(z: Array) -> tuple[Array, Array]:
            values, pull = jax.vjp(still, z)
            return values, pull(jnp.ones_like(values))[0]

        zeros = jnp.zeros((len(next(iter(self.rows.values()))), self.layout.size))
        return fit_factors(JAX, value_and_grad, zeros)


@dataclass(frozen=True)
class CompiledJoint(RowJoint):
    """Its factors are fitted in one compiled loop."""

    runner: Any

    def factors(self) -> Factors:
        arguments = jax.tree.map(padded, (self.theta, self.task.rows))
        found = self.runner.run(_factors, self.call, *arguments)
        draws, rows, _ = self.zeros().shape
        return Factors(*(part[:draws, :rows] for part in found))


def _factors(call: Call, theta: dict[str, Tensor], rows: Arrays) -> Factors:
    return jax.vmap(lambda point: TracedJoint(call, point, rows).factors())(theta)
