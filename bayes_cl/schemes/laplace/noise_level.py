"""The Laplace approximation of a module's inferred noise, with the weights integrated out (MacKay, 1992).

At the joint mode, weights that can interpolate the data send the noise to zero. The marginal of s = log σ instead has

    RSS · e^(−2s) = (N − γ) + λ(s − m),    γ = Σₙ tr(JₙΣJₙᵀ) / σ²

where N(m, 1/λ) is the prior of s, and γ counts the parameters that this task's data determine.
"""

import math
from collections.abc import Callable

import torch
from scipy.optimize import brentq

from bayes_cl.models import Target
from bayes_cl.models.networks.curvature import linearise, rows_at_once
from bayes_cl.models.networks.likelihoods import NOISE
from bayes_cl.models.networks.module import ModuleModel
from bayes_cl.posteriors import Full, Gaussian, Sites

_MOST_ROUNDS = 30


def with_marginal_noise(
    target: Target, point: Sites, approximate: Callable[[Sites], Gaussian]
) -> Gaussian:
    """From `point`, alternate between the noise and, if the module is small and linear, the weights."""
    model = target.model
    assert isinstance(model, ModuleModel)
    centre, pull = float(target.prior.loc[NOISE]), float(1 / target.prior.variance[NOISE])
    small = model.is_small(target.tasks)
    for _ in range(_MOST_ROUNDS if small else 1):
        point = _best_weights(target, point) if small else point
        before = float(point[NOISE])
        squares, freedom = _residuals(model, target, approximate(point))

        def slope(s: float, squares: float = squares, freedom: float = freedom) -> float:
            return squares * math.exp(-2 * s) - freedom - pull * (s - centre)

        level = brentq(slope, -300, 300) if slope(-300) > 0 else -300
        point = point | {NOISE: torch.full_like(point[NOISE], level)}
        if abs(level - before) < 1e-3:
            break
    return _with_noise_precision(approximate(point), pull + 2 * freedom)


def _best_weights(target: Target, point: Sites) -> Sites:
    """For a fixed noise the target is Gaussian in the weights, so one Newton step finds its mode."""
    flat = target.layout.flatten(point)
    step = Full(target.precision(flat)).repaired()[0].solve(target.value_and_grad(flat[None])[1][0])
    return target.layout.unflatten(flat + step) | {NOISE: point[NOISE]}


def _residuals(model: ModuleModel, target: Target, posterior: Gaussian) -> tuple[float, float]:
    """RSS, and N − γ."""
    squares, freedom, variance = 0.0, 0.0, math.exp(2 * float(posterior.loc[NOISE]))
    for task in target.tasks:
        for batch in task.batches(rows_at_once(model, task, posterior.structure)):
            mean, covariance = linearise(model, posterior, batch)
            squares += float((mean - model.likelihood.observed(batch.y)).square().sum())
            freedom += float(
                (1 - covariance.diagonal(dim1=1, dim2=2) / variance).clamp_min(0).sum()
            )
    return squares, freedom


def _with_noise_precision(posterior: Gaussian, precision: float) -> Gaussian:
    """Gauss–Newton leaves the noise independent of the weights, so only one entry changes."""
    own, rest = posterior.split([NOISE])
    ((layout, loc, old),) = own.parts()
    if not isinstance(old, Full):
        return rest | Gaussian.from_diagonal(own.loc, {NOISE: loc.new_tensor(precision)})
    matrix, position = old.matrix.clone(), layout.positions([NOISE])
    matrix[position, position] = precision
    return rest | Gaussian.from_flat(layout, loc, Full(matrix))
