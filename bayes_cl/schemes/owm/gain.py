"""The gain that turns a classifier's least-squares outputs into calibrated logits.

Ridge regression gives each row's outputs as if it had been left out, at little cost:

    f₋ₙ = tₙ − (tₙ − Waₙ) / (1 − aₙᵀΦ⁻¹aₙ)

The gain is the one under which these explain the rows' labels best. Its logarithm is filtered from
task to task, so that a task of a few rows moves it little.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.models.networks.likelihoods import Likelihood

_PROBIT_TO_LOGIT = 1.702  # sigmoid(1.702 z) is the closest to the normal distribution function
_DRIFT = 0.25  # the variance that the offset gains if all of the rows are new
_STEP = 0.01


class Offset(NamedTuple):
    """N(mean, variance) over log(gain / first guess), after so many rows."""

    mean: float = 0.0
    variance: float = 0.0
    rows: float = 0.0


def first_guess(residual_variance: float, one_hot: bool) -> float:
    """Under Gaussian residuals, a logit is the margin between two classes over its sd."""
    return _PROBIT_TO_LOGIT / math.sqrt(2 * residual_variance if one_hot else residual_variance)


def left_out(weights: Tensor, phi: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
    """(N, K): f₋ₙ, for rows that W and Φ have absorbed."""
    whitened = torch.linalg.solve_triangular(torch.linalg.cholesky(phi), inputs.T, upper=False)
    leverage = whitened.square().sum(0)
    return targets - (targets - inputs @ weights.T) / (1 - leverage).clamp_min(1e-9)[:, None]


def filtered(past: Offset, rows: int, likelihood: Likelihood, logits: Tensor, y: Tensor) -> Offset:
    """One Laplace step. `logits` are under the first guess, for a sample of the new `rows`."""
    from scipy.optimize import minimize_scalar

    variance = past.variance + _DRIFT * rows / (past.rows + rows)
    y = y.to(logits) if y.is_floating_point() else y

    def loss(offset: float) -> float:
        return -float(likelihood.log_prob(logits * math.exp(offset), {}, y).sum())

    def penalised(offset: float) -> float:
        return loss(offset) + (offset - past.mean) ** 2 / (2 * variance)

    mode = float(minimize_scalar(penalised, bounds=(-6, 6), options={"xatol": 1e-7}).x)
    curvature = (loss(mode + _STEP) + loss(mode - _STEP) - 2 * loss(mode)) / _STEP**2
    return Offset(mode, 1 / (1 / variance + max(0.0, curvature)), past.rows + rows)
