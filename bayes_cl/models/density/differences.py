"""Higher derivatives from differences of gradients, where automatic ones do not exist.

The quadrature over a row's own latents holds its nodes still as θ varies, which gives the right
gradient but no more. And JAX cannot differentiate `odeint` a third time.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from bayes_cl.models.density.engine import Array, Engine

Gradient = Callable[[Array], Array]  # (S, size) → (S, size)


def minus_hessian(gradient: Gradient, at: Tensor, rows: int) -> Tensor:
    """A first pass finds the scale on which one row's likelihood varies, and so the step."""

    def differenced(steps: Tensor) -> Tensor:
        below = at - torch.diag(steps)
        above = at + torch.diag(steps)
        slopes = gradient(torch.cat([below, above])).double()
        return (slopes[: len(at)] - slopes[len(at) :]) / (above - below).diagonal()[:, None]

    share = torch.finfo(at.dtype).eps ** (1 / 4)
    size = 1 + at.abs()
    rough = differenced(share / 10 * size).diagonal().abs().nan_to_num(math.inf).to(at)
    scale = (rows / rough).sqrt()
    matrix = differenced((share * scale).clamp(share**3 * size, 2 * share * size))
    return (matrix + matrix.T) / 2


def curvature_slope(engine: Engine, gradient: Gradient, at: Array, directions: Array) -> Array:
    """Σₖ ∂²/∂vₖ² of the gradient, for directions (K, size) that are about one sd long."""
    width = float(engine.xp.finfo(at.dtype).eps) ** (1 / 12)  # 0.26 in float32, 0.05 in float64
    moves = width * engine.cast(directions, at)
    gradients = gradient(engine.xp.concatenate([at[None], at + moves, at - moves]))
    return (gradients[1:] - gradients[0]).sum(0) / width**2
