"""Adapting the step size and the mass matrix in windows, from all the chains together.

With C the covariance of the draws and G that of their gradients, the inverse mass S solves
S·G·S = C. For a Gaussian that is its covariance, from as few as size + 1 draws, even if they are
still on their way to it. So a warm-up can stop as soon as S no longer changes.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from bayes_cl.engines.nuts.kernel import Kernel, Launch, Pace, Path

_WINDOWS = (20, 20, 40, 80, 160)  # transitions from which a mass matrix is estimated
_LAST_WINDOW = 50  # for the step size alone
_SETTLED = 0.5  # no direction's scale changed by more than this, in logarithms
_DEPTH = 7  # long trees would be wasted under a mass matrix that is about to change
_RIDGE = 0.01


def warm_up(
    kernel: Kernel, launch: Launch, acceptance: float, rescue: Callable[[Launch], Launch]
) -> tuple[Launch, int]:
    """The chains, ready to sample, and how many transitions each has made.

    A chain at an impossible point can only diverge, so `rescue` is asked only if one always has.
    """
    usual_step = len(launch.centre) ** -0.25
    spent = _LAST_WINDOW
    for count in _WINDOWS:
        pace = _adapting(count, launch.step_size or usual_step, acceptance)
        path = kernel(launch, pace)
        if path.diverged.all(1).any():
            launch = rescue(launch)
            path = kernel(launch, pace)
        spent += count
        scales, correction = _correction(path)
        settled = bool(scales.log().abs().max() < _SETTLED)
        root = launch.root.double() @ correction.to(launch.root.device)
        points = launch.place(path.positions[:, -1])
        launch = Launch.at(points, root, _step_size(path) if settled else None)
        if settled:
            break
    path = kernel(launch, _adapting(_LAST_WINDOW, launch.step_size or usual_step, acceptance))
    starts = path.positions[:, -1].to(launch.starts)
    return launch._replace(starts=starts, step_size=_step_size(path)), spent


def _adapting(count: int, step_size: float, acceptance: float) -> Pace:
    """The gains fall as Robbins and Monro require."""
    return Pace(step_size, 2 * torch.arange(1.0, count + 1) ** -0.6, acceptance, _DEPTH)


def _step_size(path: Path) -> float:
    return float(path.log_steps.chunk(2, 1)[1].mean().exp())


def _correction(path: Path) -> tuple[Tensor, Tensor]:
    """The singular values of a root of S, and that root (size, size)."""
    positions = _deviations(path.positions)
    gradients = _deviations(path.gradients)
    count, size = positions.shape
    moved = (positions.norm(dim=0) > 0) & (gradients.norm(dim=0) > 0)
    if not (moved.all() and positions.isfinite().all() and gradients.isfinite().all()):
        return torch.zeros(size), torch.eye(size, dtype=torch.float64)  # nothing is settled
    # The diagonal first, so that the ridge pulls unexplored directions to a sensible scale.
    diagonal = (positions.norm(dim=0) / gradients.norm(dim=0)).sqrt()
    spread = _ridged(positions / diagonal, _RIDGE * size / count)
    stiffness = _ridged(gradients * diagonal, _RIDGE * size / count)
    half = _power(stiffness, 0.5)
    inverse_half = _power(stiffness, -0.5)
    inverse_mass = inverse_half @ _power(half @ spread @ half, 0.5) @ inverse_half
    root = diagonal[:, None] * _power(inverse_mass, 0.5)
    return torch.linalg.svdvals(root), root


def _deviations(values: Tensor) -> Tensor:
    """From each chain's own mean, since chains may lie in different modes."""
    values = values[:, values.shape[1] // 4 :].double()
    return (values - values.mean(1, keepdim=True)).flatten(0, 1)


def _ridged(deviations: Tensor, ridge: float) -> Tensor:
    matrix = deviations.T @ deviations
    return matrix + ridge * torch.diag(matrix.diagonal())


def _power(matrix: Tensor, power: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp_min(1e-15 * values[-1]) ** power @ vectors.T
