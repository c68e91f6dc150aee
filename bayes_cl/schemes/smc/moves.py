"""Hamiltonian moves for a population of particles, tuned from the population itself."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bayes_cl.models import Target
from bayes_cl.posteriors import Diagonal, Full, Particles

_ACCEPTANCE = 0.75
_TRAJECTORY = math.pi / 2  # after this time a well-scaled Gaussian has forgotten where it started
_MOST_LEAPS = 12
_FORGOTTEN = 0.25  # the correlation with the starting points at which moving stops


@dataclass(frozen=True)
class Moved:
    particles: Tensor
    step_size: float
    acceptance: float
    correlation: float  # with the particles before the moves: near 0 if they mixed
    gradients: int


def move(target: Target, particles: Tensor, step_size: float, most: int) -> Moved:
    """Up to `most` transitions that leave the target invariant, adapting the step size between."""
    mass = _mass(target, particles)
    start = particles
    spread = _squared_length(mass, start - start.mean(0)).mean()
    state: tuple[Tensor, ...] = (particles, *target.value_and_grad(particles))
    rates = []
    gradients = 1
    for _ in range(most):
        leaps = min(_MOST_LEAPS, math.ceil(_TRAJECTORY / step_size))
        state, rate = _transition(target, mass, state, step_size, leaps)
        step_size = min(_TRAJECTORY, step_size * math.exp(1.5 * (rate - _ACCEPTANCE)))
        rates.append(rate)
        gradients += leaps
        correlation = float(
            1 - (_squared_length(mass, state[0] - start).mean() / (2 * spread)).nan_to_num(0, 0)
        )
        if max(correlation, _slowest(start, state[0])) < _FORGOTTEN:
            break
    return Moved(state[0], step_size, sum(rates) / len(rates), correlation, gradients)


def _slowest(start: Tensor, moved: Tensor) -> float:
    """The correlation of the slowest value, such as a hierarchy's scale, which an average hides.

    It is left out where there are too few values to hide one, or too few particles to tell.
    """
    count, size = start.shape
    if size <= 10 or count < 5 * size:
        return 0.0
    correlations = 1 - (moved - start).square().mean(0) / (2 * start.var(0))
    return float(correlations.nan_to_num(0, 0, 0).max())


def _mass(target: Target, particles: Tensor) -> Diagonal | Full:
    """The particles' precision or, if they are few, a linear module's curvature."""
    count, size = particles.shape
    if target.model.network and target.model.is_small(target.tasks) and count < 20 * size:
        return Full(target.precision(particles.mean(0))).repaired()[0]
    population = Particles({"all": particles}, particles.new_zeros(count))
    precision = population.gaussian(full=population.suffice).blocks[0].precision
    assert isinstance(precision, Diagonal | Full)
    return precision


def _transition(
    target: Target, mass: Diagonal | Full, state: tuple[Tensor, ...], step_size: float, leaps: int
) -> tuple[tuple[Tensor, ...], float]:
    """Leapfrog and a Metropolis test for each particle's (position, log density, gradient)."""
    position, value, gradient = state
    # Each particle has its own step, over a factor of four, so that some suit a narrow region.
    steps = step_size * 2 ** (2 * torch.rand_like(value)[:, None] - 1.3)
    velocity = mass.colour(torch.randn_like(position))
    energy = _squared_length(mass, velocity) / 2 - value
    for _ in range(leaps):
        velocity = velocity + steps / 2 * mass.solve(gradient)
        position = position + steps * velocity
        value, gradient = target.value_and_grad(position)
        velocity = velocity + steps / 2 * mass.solve(gradient)
    gain = (energy - _squared_length(mass, velocity) / 2 + value).nan_to_num(
        nan=-torch.inf, posinf=-torch.inf
    )
    accepted = torch.rand_like(gain).log() < gain
    proposal = (position, value, gradient)
    kept = tuple(
        torch.where(accepted.view(-1, *[1] * (new.dim() - 1)), new, old)
        for new, old in zip(proposal, state, strict=True)
    )
    return kept, float(accepted.float().mean())


def _squared_length(mass: Diagonal | Full, vectors: Tensor) -> Tensor:
    return (vectors * mass.matvec(vectors)).sum(1)
