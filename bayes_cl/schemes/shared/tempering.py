"""How far a likelihood can be switched on before its importance weights degenerate."""

import math

import scipy  # which loads its submodules on first use
import torch
from torch import Tensor


def ess_fraction(log_ratios: Tensor, log_weights: Tensor) -> float:
    """(Σ wρ)² / Σ wρ², for ratios ρ at points with normalised weights w: 1 if all ρ are equal."""
    log_ratios = log_ratios - log_ratios.max()
    return math.exp(
        2 * (log_weights + log_ratios).logsumexp(0) - (log_weights + 2 * log_ratios).logsumexp(0)
    )


def largest_power(
    log_ratios: Tensor, log_weights: Tensor, fraction: float, most: float = 1.0
) -> float:
    """The power β ≤ `most` at which ρ^β has this ESS fraction, among the points where ρ > 0."""
    alive = log_ratios > -torch.inf
    log_ratios = log_ratios[alive].double()
    log_weights = log_weights[alive].double().log_softmax(0)
    if ess_fraction(most * log_ratios, log_weights) >= fraction:
        return most

    def surplus(log_power: float) -> float:  # under a wide prior the first power is tiny
        return ess_fraction(math.exp(log_power) * log_ratios, log_weights) - fraction

    return math.exp(scipy.optimize.brentq(surplus, -740.0, math.log(most), xtol=1e-4))
