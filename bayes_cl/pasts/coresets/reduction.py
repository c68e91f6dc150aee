"""Fewer rows with the same weighted sum of log-likelihoods, as linear algebra.

A has a line for each probe and a column for each row. New weights w ≥ 0 must give A·w = A·w₀ along
A's leading singular directions, and keep the total weight. By Carathéodory's theorem k equations
have such a solution with at most k rows, and non-negative least squares finds one.

The error A·(w − w₀) cannot be evaluated once the rows are gone. So each reduction leaves stand-ins
for it: signed weights on the rows that are kept, of the same size at the probes, along the last
directions that those rows resolve. They grow as it does when the posterior leaves the probes.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from scipy.optimize import nnls
from torch import Tensor

from bayes_cl.errors import DivergenceError
from bayes_cl.pasts.coresets.probes import Probes

STAND_INS = 8
_LAST_DIRECTIONS = 0.1  # the share of them from which stand-ins are made


class Reduced(NamedTuple):
    weights: Tensor  # (N,), zero for the rows that go
    errors: Tensor  # (N, STAND_INS), likewise


def reduce_rows(
    terms: Tensor, probes: Probes, weights: Tensor, errors: Tensor, budget: int
) -> Reduced:
    """`terms` (P, N) are the rows' log-likelihoods. `errors` are earlier reductions' stand-ins."""
    pinned = _bounding_rows(terms, probes, budget // 2)
    free = ~pinned & (weights > 0)
    reduced = Reduced(weights * pinned, errors * pinned[:, None])
    if free.any():
        matrix, rounding = _standardised(terms[:, free], probes)
        own = _fewer(matrix, rounding, weights[free], budget - int(pinned.sum()))
        reduced.weights[free] = own
        reduced.errors[free] = _stand_ins(matrix, weights[free], own, errors[free])
    return reduced


def _bounding_rows(terms: Tensor, probes: Probes, most: int) -> Tensor:
    """(N,): the rows that rule out some near probes, as the largest does under Uniform(0, θ)."""
    ruled_out = (terms[probes.importance == 1] == -torch.inf).sum(0)
    pinned = torch.zeros(terms.shape[1], dtype=torch.bool)
    pinned[ruled_out.argsort(descending=True, stable=True)[:most]] = True
    return pinned & (ruled_out > 0)


def _standardised(terms: Tensor, probes: Probes) -> tuple[Tensor, float]:
    """A, in float64, and how much of its norm may be rounding error.

    Each row's constant is taken off, and each probe is scaled to its importance.
    """
    resolution = torch.finfo(terms.dtype).eps
    usable = (terms.abs() < 1e100).all(1) & terms.isfinite().all(1)  # distant probes may overflow
    if not (usable & probes.near).any():
        raise DivergenceError(
            "the rows cannot be reduced: their log-likelihood is not finite under the posterior"
        )
    terms = terms[usable].double()
    centred = terms - terms[probes.near[usable]].mean(0)
    norms = centred.norm(dim=1).clamp_min(math.sqrt(resolution) * terms.norm(dim=1) + 1e-100)
    scales = (probes.importance[usable] / norms)[:, None]
    return scales * centred, 4 * resolution * float((scales * terms).norm())


def _fewer(matrix: Tensor, rounding: float, weights: Tensor, budget: int) -> Tensor:
    """(N,) new weights. A row of weight w counts as w rows in choosing the directions."""
    roots = (weights / weights.mean()).sqrt()
    _, values, directions = torch.linalg.svd(matrix * roots, full_matrices=False)
    count = min(budget - 1, int((values > rounding).sum()))
    if count + 1 >= len(weights):
        return weights
    equations = torch.cat([directions[:count], roots[None] / roots.norm()])
    solution = nnls(equations.numpy(), (equations @ roots).numpy(), maxiter=30 * len(weights))[0]
    return weights.mean() * roots * torch.from_numpy(solution)


def _stand_ins(matrix: Tensor, before: Tensor, after: Tensor, earlier: Tensor) -> Tensor:
    """(N, STAND_INS): the earlier ones in terms of the kept rows, plus this reduction's."""
    if after.equal(before):
        return earlier
    kept = after > 0
    roots = after[kept].sqrt()[:, None]
    left, values, right = torch.linalg.svd(matrix[:, kept] * roots.T, full_matrices=False)
    values = values.clamp_min(1e-14 * values[0] + 1e-100)
    last = math.ceil(_LAST_DIRECTIONS * len(values))
    size = (matrix @ (after - before)).norm() / math.sqrt(last)
    coordinates = left.T @ (matrix @ earlier)
    coordinates[-last:] += size * torch.randn(last, STAND_INS, dtype=torch.float64)
    errors = torch.zeros_like(earlier)
    errors[kept] = roots * (right.T @ (coordinates / values[:, None]))
    return errors
