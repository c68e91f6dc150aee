"""Fewer rows with the same weighted sum of log-likelihoods, as linear algebra.

A has a line for each probe and a column for each row. The weights walk along a direction that A
hardly sees, until one of them is zero and its row goes; then along the next, as in the proof of
Carathéodory's theorem. Each step is forwards or backwards at fair odds, as in the cube method
(Deville and Tillé, 2004), so that no θ is favoured. Other probes measure the error at each step.

The error A·(w − w₀) cannot be evaluated once the rows are gone. So each reduction leaves stand-ins
for it: signed weights on the rows that are kept, of the same size at the probes, along the last
directions that those rows resolve. They grow as it does when the posterior leaves the probes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy  # which loads its submodules on first use
import torch
from scipy.linalg import lapack, solve_triangular
from torch import Tensor

from bayes_cl.errors import DivergenceError
from bayes_cl.pasts.coresets.probes import NEAR, Probes

STAND_INS = 8
_PANEL = 32  # steps between two updates of all the later directions
_SHARP = 1e4
_LEAST_PIVOT = 1e-7


class Readings(NamedTuple):
    probes: Probes
    terms: Tensor  # (2P, N), the rows' log-likelihoods at their starts and ends


class Limits(NamedTuple):
    """How far a reduction goes.

    Attributes:
        least: it leaves this many rows, unless fewer are exact.
        most: it leaves no more than this many, whatever the error.
        tolerance: between the two, the error that it may add, in standard errors of the rows' sum.
        share: the part of all the weight that these rows have.
    """

    least: int
    most: int
    tolerance: float
    share: float


def reduce_rows(
    fitting: Readings, checking: Readings, weights: Tensor, errors: Tensor, limits: Limits
) -> tuple[Tensor, Tensor]:
    """New weights (N,) and stand-ins (N, ·), both zero for the rows that go."""
    pinned = _bounding_rows(fitting, limits.most // 2)
    free = ~pinned
    if free.sum() < 2:
        return weights, errors
    held = int(pinned.sum())
    limits = limits._replace(least=max(limits.least - held, 1), most=limits.most - held)
    before = weights[free]
    matrix, rounding = _lines(fitting, free, before, limits.share)
    check, _ = _lines(checking, free, before, limits.share)
    check /= math.sqrt(len(check))
    gram = matrix.T @ matrix
    gram += (
        before @ gram.diagonal()
    ) / before.sum() + 1e-12  # a line of ones keeps the total weight
    after = _fewer(gram, rounding, check, before, limits)
    if len(before) > limits.most and (check @ (after - before)).norm() > limits.tolerance:
        after = _nearest(gram, before, after > 0)
    weights, errors = weights.clone(), errors.clone()
    weights[free] = after
    if errors.numel() and not after.equal(before):
        errors[free] = _stand_ins(gram, (matrix, check), before, after, errors[free])
    return weights, errors


def _bounding_rows(readings: Readings, most: int) -> Tensor:
    """(N,): the rows that rule out some near probes, as the largest does under Uniform(0, θ)."""
    near = (readings.probes.distance <= NEAR).repeat(2)
    ruled_out = readings.terms[near].isneginf().sum(0)
    pinned = torch.zeros(len(ruled_out), dtype=torch.bool)
    pinned[ruled_out.argsort(descending=True, stable=True)[:most]] = True
    return pinned & (ruled_out > 0)


def _lines(readings: Readings, rows: Tensor, weights: Tensor, share: float) -> tuple[Tensor, float]:
    """A, in float64, and how much of a column's norm may be rounding error.

    Each line is in standard errors of its sum, times its importance. That error leaves out the
    few largest terms, lest outliers hide all the others, and is at least a nat for all the rows.
    """
    probes, terms = readings
    resolution = torch.finfo(terms.dtype).eps
    starts, ends = (terms if rows.all() else terms[:, rows]).double().chunk(2)
    changes = ends - starts
    sizes = (starts.square() @ weights).sqrt()
    squares = changes.square().mul_(weights)
    whole = squares.sum(1)
    usable = sizes + whole < 1e100  # distant probes may overflow
    if not (usable & (probes.distance <= NEAR)).any():
        raise DivergenceError(
            "the rows cannot be reduced: their log-likelihood is not finite under the posterior"
        )
    trimmed = whole - squares.topk(len(weights) // 100, sorted=False).values.sum(1)
    floor = 1e-5 * whole + resolution * sizes**2 + share * probes.stride**2
    scales = (probes.importance / (trimmed + floor).sqrt())[usable]
    rounding = 16 * resolution * (scales * (sizes + whole.sqrt())[usable]).norm()
    return changes[usable].mul_(scales[:, None]), float(rounding) / math.sqrt(len(weights))


def _fewer(gram: Tensor, rounding: float, check: Tensor, weights: Tensor, limits: Limits) -> Tensor:
    """(N,): the last weights of the walk that are within the limits."""
    roots = weights.sqrt()  # a row of weight w counts as w rows
    directions = _faint_directions((roots[:, None] * gram * roots).numpy(), rounding, limits.least)
    forced = len(weights) - limits.most
    last, taken = weights, 0
    for path in _walk(directions * roots.numpy(), weights.numpy()):
        wrong = ~(((path - weights) @ check.T).norm(dim=1) <= limits.tolerance)
        wrong[: max(forced - taken, 0)] = False
        if wrong.any():
            first = int(wrong.nonzero()[0])
            return path[first - 1] if first else last
        last, taken = path[-1], taken + len(path)
    return last


def _faint_directions(gram: np.ndarray, rounding: float, least: int) -> np.ndarray:
    """(·, N): each is a row less its best imitation by more telling rows, the faintest first.

    Pivoted Cholesky orders the rows. The first `least` get no direction, unless theirs is exact.
    """
    noise = rounding**2 + 1e-13 * gram.diagonal().max()
    factor, pivots, rank, _ = lapack.dpstrf(gram, tol=noise, lower=True)
    # Pivots that fade into the noise, and do not end sharply, leave more to see farther out.
    is_exact = rank > 0 and factor[rank - 1, rank - 1] ** 2 > _SHARP * noise
    identity = np.eye(len(gram))
    factor[:, rank:] = identity[:, rank:]
    wanted = identity[:, min(rank, least) if is_exact else least :][:, ::-1]
    return solve_triangular(factor, wanted, trans="T", lower=True).T[:, pivots.argsort()]


def _walk(directions: np.ndarray, weights: np.ndarray) -> Iterator[Tensor]:
    """The weights after each step, a panel (·, N) at a time. This is a blocked LU factorisation."""
    directions = np.array(directions, order="C")
    weights = weights.copy()
    while len(directions):
        panel, directions = directions[:_PANEL], directions[_PANEL:]
        path = np.empty_like(panel)
        gone = []
        for index, coin in enumerate(torch.rand(len(panel)).tolist()):
            direction = panel[index]
            direction /= np.abs(direction).max()
            speeds = direction / (weights + 1e-200) * (np.abs(direction) > _LEAST_PIVOT)
            high, low = speeds.argmax(), speeds.argmin()
            forwards, backwards = max(speeds[high], 0), max(-speeds[low], 0)
            row = high if coin * (forwards + backwards) < forwards else low
            direction /= direction[row]
            weights = np.maximum(weights - weights[row] * direction, 0)
            panel[index + 1 :] -= panel[index + 1 :, row, None] * direction
            path[index] = weights
            gone.append(row)
        yield torch.from_numpy(path)
        directions -= np.linalg.solve(panel[:, gone].T, directions[:, gone].T).T @ panel
        directions[:, gone] = 0


def _nearest(gram: Tensor, weights: Tensor, kept: Tensor) -> Tensor:
    """(N,): the kept rows' weights by least squares, which is biased but beats a long walk."""
    root = _root(gram, kept)
    wanted = torch.linalg.solve_triangular(root, gram[kept] @ weights[:, None], upper=False)
    solution = scipy.optimize.nnls(root.T.numpy(), wanted[:, 0].numpy(), maxiter=30 * len(root))[0]
    return torch.zeros_like(weights).masked_scatter(kept, torch.from_numpy(solution))


def _root(gram: Tensor, kept: Tensor) -> Tensor:
    own = gram[kept][:, kept]
    return torch.linalg.cholesky(own + torch.diag(1e-11 * own.diagonal()))


def _stand_ins(
    gram: Tensor, lines: Sequence[Tensor], before: Tensor, after: Tensor, earlier: Tensor
) -> Tensor:
    """(N, STAND_INS): the earlier ones in terms of the kept rows, plus this reduction's."""
    kept = after > 0
    root = _root(gram, kept)
    noise = gram.diagonal()[kept, None].sqrt() * torch.randn_like(earlier[kept])
    faint = torch.cholesky_solve(noise, root)  # mostly along the last directions
    sizes = [
        (own @ (after - before)).norm() / (own[:, kept] @ faint).norm(dim=0).clamp_min(1e-100)
        for own in lines
    ]
    errors = torch.zeros_like(earlier)
    errors[kept] = torch.cholesky_solve(gram[kept] @ earlier, root)
    errors[kept] += faint * torch.stack(sizes).amax(0)
    return errors
