"""The Laplace approximation of a Gaussian noise, with the weights integrated out (MacKay, 1992).

At the joint mode, weights that can interpolate the data send the noise to zero. The marginal of
s = log σ instead has

    RSS · e^(−2s) = (N − γ) + λ(s − m),    γ = Σₙ tr(JₙΣJₙᵀ) / σ²

where N(m, 1/λ) is the prior of s, and γ counts the parameters that this task's data determine.
"""

import math
from collections.abc import Callable

import scipy  # which loads its submodules on first use
import torch

from bayes_cl.engines.target import Target
from bayes_cl.models.networks.curvature import linearise, rows_at_once
from bayes_cl.posteriors import Full, Gaussian, Sites

_MOST_ROUNDS = 30


def with_marginal_noise(
    target: Target, site: str, point: Sites, approximate: Callable[[Sites], Gaussian]
) -> Gaussian:
    """From `point`, alternate between the noise `site` and a small linear module's weights."""
    centre = float(target.prior.loc[site])
    precision = float(1 / target.prior.variance[site])
    small = target.model.is_small(target.tasks)
    for _ in range(_MOST_ROUNDS if small else 1):
        point = _best_weights(target, site, point) if small else point
        before = float(point[site])
        squares, freedom = _residuals(target, site, approximate(point))

        def slope(s: float, squares: float = squares, freedom: float = freedom) -> float:
            return squares * math.exp(-2 * s) - freedom - precision * (s - centre)

        level = scipy.optimize.brentq(slope, -300, 300) if slope(-300) > 0 else -300
        point = point | {site: torch.full_like(point[site], level)}
        if abs(level - before) < 1e-3:
            break
    return _with_noise_precision(approximate(point), site, precision + 2 * freedom)


def _best_weights(target: Target, site: str, point: Sites) -> Sites:
    """For a fixed noise the target is Gaussian in the weights, so one Newton step is exact."""
    flat = target.layout.flatten(point)
    _, gradient, precision = target.expand(flat)
    step = Full(precision).repaired()[0].solve(gradient).to(flat)
    return target.layout.unflatten(flat + step) | {site: point[site]}


def _residuals(target: Target, site: str, posterior: Gaussian) -> tuple[float, float]:
    """RSS, and N − γ."""
    model = target.model.require_network("an inferred noise")
    squares = freedom = 0.0
    variance = math.exp(2 * float(posterior.loc[site]))
    for task in target.tasks:
        for batch in task.batches(rows_at_once(model, task, posterior.structure)):
            mean, covariance = linearise(model, posterior, batch)
            y = model.likelihood.observed(batch.y)
            weights = (y == y) * (1.0 if batch.weights is None else batch.weights.to(mean)[:, None])
            squares += float((weights * (mean - y.nan_to_num()) ** 2).sum())
            leverage = covariance.diagonal(dim1=1, dim2=2) / variance
            freedom += float((weights * (1 - leverage).clamp_min(0)).sum())
    return squares, freedom


def _with_noise_precision(posterior: Gaussian, site: str, precision: float) -> Gaussian:
    """Gauss–Newton leaves the noise independent of the weights, so only one entry changes."""
    own, rest = posterior.split([site])
    ((layout, loc, old),) = own.parts()
    if not isinstance(old, Full):
        return rest | Gaussian.from_diagonal(own.loc, {site: loc.new_tensor(precision)})
    matrix = old.matrix.clone()
    position = layout.positions([site])
    matrix[position, position] = precision
    return rest | Gaussian.from_flat(layout, loc, Full(matrix))
