"""NumPyro's NUTS with the prior and the data as arguments, so that targets share a compilation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.infer.hmc import hmc
from torch import Tensor

from bayes_cl.engines.nuts.launch import Effort, Launch
from bayes_cl.models.programs.numpyro.bridge import random_seeds, room_for
from bayes_cl.models.programs.numpyro.density import JaxDensity, LogDensity
from bayes_cl.models.target import Target

_DENSE_MASS = 50  # the most values whose covariance a warm-up can learn


def numpyro_chain(
    target: Target, launch: Launch, effort: Effort
) -> Callable[[Tensor], tuple[Tensor, int]]:
    """A function from a start to one chain's draws of z and its divergences."""
    source: JaxDensity = target.model.jax
    layout = target.layout
    root = launch.root.double()
    # The carried prior as −gradient·z − ½ zᵀ·hessian·z, worked out in float64.
    precision = target.prior.dense_precision(layout)
    gap = launch.centre.double() - layout.flatten(
        layout.unflatten(launch.centre) | target.prior.loc
    )
    space = (launch.centre, root, gap @ precision @ root, root.T @ precision @ root)
    rows = [
        source.rows(task, power, room_for(max(len(task), 64)))
        for task, power in zip(target.tasks, target.powers, strict=True)
    ]
    static = (source.function(target.tasks, layout), effort.draws)
    arguments = (
        space,
        rows,
        source.declared(target.tasks, target.declared),
        effort.thinning,
        effort.acceptance,
    )

    def chain(start: Tensor) -> tuple[Tensor, int]:
        draws, divergences = source.compiler.call(
            _chain, static, start.dtype, start, random_seeds(1), *arguments
        )
        return draws, int(divergences)

    return chain


def _chain(
    density: LogDensity,
    draws: int,
    start: Array,
    seed: Array,
    space: tuple[Array, ...],
    rows: list[Any],
    declared: list[Array],
    thinning: Array,
    acceptance: Array,
) -> tuple[Array, Array]:
    centre, root, gradient, hessian = space
    warm_up = max(150, draws // 2)

    def potential(z: Array) -> Array:
        return z @ (gradient + hessian @ z / 2) - density(centre + root @ z, rows, declared)

    def step(index: Array, carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        state, kept, divergences = carry
        state = transition(state)
        slot = (
            jnp.maximum(index - warm_up, 0) // thinning
        )  # a slot keeps the last state it is given
        divergences += state.diverging & (index >= warm_up)
        return state, kept.at[slot].set(state.z), divergences

    begin, transition = hmc(potential, algo="NUTS")
    state = begin(
        start,
        warm_up,
        dense_mass=len(start) <= _DENSE_MASS,
        target_accept_prob=acceptance,
        trajectory_length=None,
        rng_key=jax.random.key(seed[0]),
    )
    return jax.lax.fori_loop(
        0, warm_up + draws * thinning, step, (state, jnp.zeros((draws, len(start))), 0)
    )[1:]
