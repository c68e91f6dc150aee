"""NumPyro's NUTS with the prior and the data as arguments, so that targets share a compilation."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from numpyro.infer.hmc_util import (
    IntegratorState,
    build_tree,
    euclidean_kinetic_energy,
    velocity_verlet,
)
from torch import Tensor

from bayes_cl.engines.nuts.kernel import DEEPEST, DIVERGENCE, JITTER, Kernel, Launch, Pace, Path
from bayes_cl.models.programs.numpyro.bridge import padded, random_seeds, room_for
from bayes_cl.models.programs.numpyro.density import JaxDensity, LogDensity
from bayes_cl.models.target import Target

_AT_ONCE = 250  # transitions in a call. It is fixed, so that any number shares one compilation.
_LEAST_ROWS = 256  # fewer would save less time than another compilation takes


def compiled_kernel(target: Target) -> Kernel:
    source: JaxDensity = target.model.jax
    static = (source.function(target.tasks, target.layout),)
    rows = [
        source.rows(task, power, room_for(max(len(task), _LEAST_ROWS)))
        for task, power in zip(target.tasks, target.powers, strict=True)
    ]
    declared = source.declared(target.tasks, target.declared)

    def chain(launch: Launch, pace: Pace, position: Tensor) -> Path:
        shared = (_space(target, launch), rows, declared, pace.acceptance, pace.depth)
        log_step = torch.tensor(math.log(pace.step_size))
        parts = []
        for gains in pace.gains.split(_AT_ONCE):
            own = (position, log_step, padded(gains, _AT_ONCE), len(gains), random_seeds(1))
            whole = source.compiler.call(_transitions, static, position.dtype, *own, *shared)
            parts.append(Path(*(values[: len(gains)] for values in whole)))
            position = parts[-1].positions[-1]
            log_step = parts[-1].log_steps[-1]
        return Path(*map(torch.cat, zip(*parts, strict=True)))

    def kernel(launch: Launch, pace: Pace) -> Path:
        chains = [chain(launch, pace, start) for start in launch.starts]
        return Path(*map(torch.stack, zip(*chains, strict=True)))

    return kernel


def _space(target: Target, launch: Launch) -> tuple[Tensor, ...]:
    """The coordinates, and the carried prior as −gradient·z − ½ zᵀ·hessian·z, found in float64."""
    layout = target.layout
    root = launch.root.double()
    precision = target.prior.dense_precision(layout)
    loc = layout.flatten(layout.unflatten(launch.centre) | target.prior.loc)
    gap = launch.centre.double() - loc
    return launch.centre, root, gap @ precision @ root, root.T @ precision @ root


def _transitions(
    density: LogDensity,
    start: Array,
    log_step: Array,
    gains: Array,
    count: Array,
    seed: Array,
    space: tuple[Array, ...],
    rows: list[Any],
    declared: list[Array],
    acceptance: Array,
    depth: Array,
) -> tuple[Array, ...]:
    """One chain's `Path`, of which the first `count` entries are filled."""
    centre, root, gradient, hessian = space
    mass = jnp.ones_like(start)
    keys = jax.random.split(jax.random.key(seed[0]), _AT_ONCE + 2)
    momenta = jax.random.normal(keys[-1], (_AT_ONCE, len(start)))
    jitters = jax.random.uniform(keys[-2], (_AT_ONCE,), minval=1 - JITTER, maxval=1 + JITTER)

    def potential(z: Array) -> Array:
        return z @ (gradient + hessian @ z / 2) - density(centre + root @ z, rows, declared)

    begin, leapfrog = velocity_verlet(potential, euclidean_kinetic_energy)

    def transition(index: Array, carry: tuple[Any, Array, tuple]) -> tuple[Any, Array, tuple]:
        state, log_step, path = carry
        tree = build_tree(
            leapfrog,
            euclidean_kinetic_energy,
            state._replace(r=momenta[index]),
            mass,
            jnp.exp(log_step) * jitters[index],
            keys[index],
            DIVERGENCE,
            (depth, DEEPEST),
        )
        state = IntegratorState(tree.z_proposal, state.r, tree.z_proposal_pe, tree.z_proposal_grad)
        log_step += gains[index] * (tree.sum_accept_probs / tree.num_proposals - acceptance)
        entries = (state.z, -state.z_grad, log_step, tree.diverging)
        return state, log_step, jax.tree.map(lambda a, one: a.at[index].set(one), path, entries)

    vectors = jnp.zeros_like(momenta)
    blank = (vectors, vectors, jnp.zeros(_AT_ONCE), jnp.zeros(_AT_ONCE, bool))
    return jax.lax.fori_loop(0, count, transition, (begin(start, mass), log_step, blank))[2]
