"""NumPyro's NUTS with the prior and the data as arguments, so that targets share a compilation."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from numpyro.infer.hmc_util import IntegratorState, build_tree, euclidean_kinetic_energy

from bayes_cl.engines.nuts.kernel import DEEPEST, DIVERGENCE, JITTER, Kernel, Launch, Pace, Path
from bayes_cl.models import Density
from bayes_cl.models.density.engine import LogDensity
from bayes_cl.models.density.quadratic import Quadratic
from bayes_cl.models.programs.numpyro.bridge import padded, random_seeds

_AT_ONCE = 500  # transitions in a call. It is fixed, so that any number shares one compilation.
_LEAST_ROWS = 256  # fewer would save less time than another compilation takes


def compiled_kernel(density: Density) -> Kernel:
    terms = replace(density.terms, least_rows=_LEAST_ROWS)  # type: ignore[call-arg]
    known = density.quadratic()

    def kernel(launch: Launch, pace: Pace) -> Path:
        centre, root = launch.centre.double(), launch.root.double()
        _, level, slope, curvature = known.about(centre)
        in_z = Quadratic(0 * centre, level, slope @ root, root.T @ curvature @ root)
        positions = launch.starts
        log_steps = torch.full((len(positions),), math.log(pace.step_size))
        parts = []
        for gains in pace.gains.split(_AT_ONCE):
            chains = (positions, log_steps, random_seeds(len(positions)))
            paces = (padded(gains, _AT_ONCE), len(gains), pace.acceptance, pace.depth)
            whole = terms.run(_chains, None, chains, centre, root, in_z, *paces, width=None)
            parts.append(Path(*(values[:, : len(gains)] for values in whole)))
            positions = parts[-1].positions[:, -1]
            log_steps = parts[-1].log_steps[:, -1]
        return Path(*(torch.cat(values, 1) for values in zip(*parts, strict=True)))

    return kernel


def _chains(
    terms: LogDensity,
    chains: tuple[Array, Array, Array],
    centre: Array,
    root: Array,
    known: Quadratic,
    gains: Array,
    count: Array,
    acceptance: Array,
    depth: Array,
) -> tuple[Array, ...]:
    """A `Path`, of which each chain's first `count` entries are filled. They run one by one."""
    mass = jnp.ones_like(centre)

    def state_at(z: Array, momentum: Array) -> IntegratorState:
        value, gradient = terms.value_and_grad(centre + root @ z)
        level, slope = known.value_and_grad(z)
        return IntegratorState(z, momentum, -value - level, -gradient @ root - slope)

    def leapfrog(step: Array, _: Array, last: tuple[Array, ...]) -> IntegratorState:
        z, momentum, _, gradient = last
        halfway = momentum - step / 2 * gradient
        state = state_at(z + step * halfway, halfway)
        return state._replace(r=halfway - step / 2 * state.z_grad)

    def chain(start: Array, log_step: Array, seed: Array) -> tuple[Array, ...]:
        keys = jax.random.split(jax.random.key(seed), _AT_ONCE + 2)
        momenta = jax.random.normal(keys[-1], (_AT_ONCE, len(start)))
        jitters = jax.random.uniform(keys[-2], (_AT_ONCE,), minval=1 - JITTER, maxval=1 + JITTER)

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
            z, gradient = tree.z_proposal, tree.z_proposal_grad
            log_step += gains[index] * (tree.sum_accept_probs / tree.num_proposals - acceptance)
            entries = (z, -gradient, log_step, tree.diverging)
            path = jax.tree.map(lambda array, one: array.at[index].set(one), path, entries)
            return IntegratorState(z, state.r, tree.z_proposal_pe, gradient), log_step, path

        vectors = jnp.zeros_like(momenta)
        blank = (vectors, vectors, jnp.zeros(_AT_ONCE), jnp.zeros(_AT_ONCE, bool))
        return jax.lax.fori_loop(0, count, transition, (state_at(start, mass), log_step, blank))[2]

    return jax.lax.map(lambda own: chain(*own), chains)
