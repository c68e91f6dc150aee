"""Hamiltonian moves for a population of particles, tuned from the population itself.

Momenta are in the population's own sds: with RRᵀ its covariance, θ moves by R·momentum.

A step that suits most particles is unstable for a few in a narrow region, such as a funnel's neck.
They stay where they are while resampling multiplies them, and no average shows it. So an update's
last moves go on with ever shorter steps, until no particle is stuck.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_cl.engines.svi.guides.geometry import times
from bayes_cl.models import Density
from bayes_cl.models.density.engine import Array, LogDensity, where_each
from bayes_cl.posteriors import Diagonal, Full, Particles

_ACCEPTANCE = 0.75
_TRAJECTORY = math.pi / 2  # after this time a well-scaled Gaussian has forgotten where it started
_MOST_LEAPS = 12
_FORGOTTEN = 0.25  # the correlation with the starting points at which moving stops
_UNSTABLE = 3.0  # an error in energy that is more than bad luck
_AT_ONCE = 8  # transitions for which noise is drawn, and which enter the model's engine together


class Moved(NamedTuple):
    particles: Tensor
    step_size: float
    acceptance: float
    correlation: float  # with the particles before the moves: near 0 if they mixed
    gradients: int


class _Particles(NamedTuple):
    position: Array  # (S, size)
    value: Array
    gradient: Array  # Rᵀ∇log p
    travel: Array  # from the start, in the population's sds


class _Progress(NamedTuple):
    step_size: Array
    transitions: Array  # with the whole step
    accepted: Array  # the sum of the transitions' rates
    gradients: Array
    correlation: Array
    halvings: Array  # of the step, since the particles mixed; 0 before that
    stuck: Array  # how many have never moved, and were unstable at the last try


class _Population(NamedTuple):
    start: Array
    root: Array  # R; a vector stands for a diagonal matrix
    spread: Array  # the mean squared distance from the mean, in sds
    variances: Array
    tolerated: Array  # how many may be left stuck


def move(density: Density, particles: Tensor, step_size: float, most: int, last: bool) -> Moved:
    """Up to `most` transitions that leave the density invariant, adapting the step size between."""
    count, size = particles.shape
    mass = _mass(density, particles)
    gaps = particles - particles.mean(0)
    population = _Population(
        particles,
        (mass.root if isinstance(mass, Full) else mass.values.rsqrt()).to(particles),
        (gaps * mass.matvec(gaps)).sum(1).mean(),
        particles.var(0),
        torch.tensor(0 if last else count),
    )
    zeros = torch.zeros_like(particles)
    state = _Particles(particles, zeros[:, 0], zeros, zeros)
    progress = _Progress(*particles.new_tensor([step_size, 0, 0, 0, 1, 0, 0]))
    for first in range(0, most, _AT_ONCE):
        chunk = min(_AT_ONCE, most - first)
        momenta = torch.randn(chunk, count, size).to(particles)
        chances = torch.rand(chunk, 2, count).to(particles)
        state, progress = density.run(
            _transitions, population, state, progress, momenta, chances, long=True
        )
        if _is_done(population, progress):
            break
    return Moved(
        state.position.to(particles),
        float(progress.step_size),
        float(progress.accepted / progress.transitions),
        float(progress.correlation),
        int(progress.gradients),
    )


def _mass(density: Density, particles: Tensor) -> Diagonal | Full:
    """The particles' precision or, if they are few, a linear module's curvature."""
    count, size = particles.shape
    if density.model.network and density.model.is_small(density.tasks) and count < 20 * size:
        return Full(density.curvature(particles.mean(0)).dense()).repaired()[0]
    population = Particles({"all": particles}, particles.new_zeros(count))
    precision = population.gaussian(full=population.suffice).blocks[0].precision
    assert isinstance(precision, Diagonal | Full)
    return precision


def _transitions(
    density: LogDensity,
    population: _Population,
    state: _Particles,
    progress: _Progress,
    momenta: Array,
    chances: Array,
) -> tuple[_Particles, _Progress]:
    """A transition for each of the momenta, until the particles have mixed.

    Before them comes one of no length, which finds the gradients with the same compiled code.
    """
    engine = density.engine
    xp = engine.xp

    def transition(carry: tuple[Any, _Particles, _Progress]) -> tuple[Any, _Particles, _Progress]:
        index, state, progress = carry
        real = index >= 0
        jitter, chance = chances[index]
        # Each particle has its own step, over a factor of four.
        steps = real * progress.step_size * 2 ** (2 * jitter - 1.3 - progress.halvings)
        leaps = xp.clip(real * xp.ceil(_TRAJECTORY / progress.step_size), 1, _MOST_LEAPS)
        proposal, gain = _leapfrog(density, population.root, state, momenta[index], steps, leaps)
        accepted = (xp.log(chance) < gain) | (index < 0)
        state = _Particles(*where_each(xp, accepted, proposal, state))
        rate = engine.cast(accepted, gain).mean()
        correlation = 1 - xp.nan_to_num((state.travel**2).sum(1).mean() / (2 * population.spread))
        eased = progress.halvings > 0
        mixed = xp.maximum(correlation, _slowest(xp, population, state.position)) < _FORGOTTEN
        tuned = xp.clip(progress.step_size * xp.exp(1.5 * (rate - _ACCEPTANCE)), 0, _TRAJECTORY)
        stuck = (state.travel == 0).all(1) & ~(gain > -_UNSTABLE)
        adapted = _Progress(
            xp.where(eased, progress.step_size, tuned),
            progress.transitions + ~eased,
            progress.accepted + rate * ~eased,
            progress.gradients + leaps,
            correlation,
            progress.halvings + (mixed | eased),
            engine.cast(stuck.sum(), rate),
        )
        ready = progress._replace(gradients=progress.gradients + 1)
        return index + 1, state, engine.choose(real, adapted, ready)

    def goes_on(carry: tuple[Any, _Particles, _Progress]) -> Array:
        return (carry[0] < len(momenta)) & ~_is_done(population, carry[2])

    return engine.while_loop(
        goes_on, transition, (-1, state._replace(gradient=0 * state.travel), progress)
    )[1:]


def _is_done(population: _Population, progress: _Progress) -> Array:
    return (progress.halvings > 0) & (progress.stuck <= population.tolerated)


def _slowest(xp: Any, population: _Population, moved: Array) -> Array:
    """The correlation of the slowest value, such as a hierarchy's scale, which an average hides.

    It is left out where there are too few values to hide one, or too few particles to tell.
    """
    count, size = moved.shape
    correlations = 1 - ((moved - population.start) ** 2).mean(0) / (2 * population.variances)
    return xp.nan_to_num(correlations).max() * (size > 10 and count >= 5 * size)


def _leapfrog(
    density: LogDensity, root: Array, state: _Particles, momentum: Array, steps: Array, leaps: Array
) -> tuple[_Particles, Array]:
    """Where the particles end, and the fall in their energy, which is NaN if they are lost."""
    xp = density.engine.xp
    steps = steps[:, None]

    def force(gradient: Array) -> Array:
        return gradient * root if root.ndim == 1 else gradient @ root

    def leap(carry: tuple[Any, _Particles, Array]) -> tuple[Any, _Particles, Array]:
        count, now, momentum = carry
        halfway = momentum + steps / 2 * now.gradient
        position = now.position + times(root, steps * halfway)
        value, gradient = density.value_and_grad(position)
        now = _Particles(position, value, force(gradient), now.travel + steps * halfway)
        return count + 1, now, halfway + steps / 2 * now.gradient

    _, end, last = density.engine.while_loop(lambda c: c[0] < leaps, leap, (0, state, momentum))
    gain = end.value - state.value + ((momentum**2).sum(1) - (last**2).sum(1)) / 2
    return end, xp.where(gain < math.inf, gain, math.nan)
