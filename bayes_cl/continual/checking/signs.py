"""A Gaussian's errors, from the target's gradient at a few draws.

Write θ = μ + Rε, and let r = Rᵀ∇log target(θ) + ε, which is zero if the Gaussian is the target.
Along each entry of θ, regress r on ε, so that r = b + (1 − P) ε + a remainder of variance N. Then

    the target's mean ≈ b / P,    its variance ≈ 1 / (P − N) ≈ (1 + N/P + N²/P²) / P

in the Gaussian's sds, as in Louis's identity. This is exact for a Gaussian target with the same
correlations. N measures what no Gaussian can fit, and where it is large the figures are only signs.
Unlike importance weights, they need no more draws as the dimension grows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.continual.checking.anchors import Anchors
from bayes_cl.engines.target import Target
from bayes_cl.posteriors import Full, Gaussian
from bayes_cl.task import count_rows

# Antithetic pairs of draws. With three more points they fill a batch of 64, or of 16 if the rows
# are many: each draw then costs more, and the target is nearer to a Gaussian.
_PAIRS = 30
_PAIRS_FOR_MANY_ROWS = 6
_MANY_ROWS = 1000
_MEDIAN_SQUARE = 0.455  # of a standard normal
_FLAT = 0.01  # the least precision that a target is taken to have, in the Gaussian's units
_HOPELESS = 1000.0  # stands for any larger error, and for one that is not finite


class Errors(NamedTuple):
    """(size,) each, in the target's sds.

    Attributes:
        shift: how far the mean is from the target's.
        sd_ratio: the sd over the target's.
        inherited: how far the target's mean is from where the earlier rows themselves would put it.
    """

    shift: Tensor
    sd_ratio: Tensor
    inherited: Tensor


def estimate(
    target: Target, posterior: Gaussian, anchors: Anchors, times: int = 1
) -> tuple[Errors, Anchors]:
    """The posterior's errors, and the anchors with the target's rows added so many times."""
    loc = target.layout.flatten(posterior.loc)
    own = posterior.full_precision(target.layout)
    root = own.root if posterior.structure == "full" else _correlated(target, loc, own).root
    sds = root.norm(dim=1)
    entries = (root / sds[:, None]).T  # each entry of θ, as a unit vector among the ε

    pairs = _PAIRS if count_rows(target.tasks) <= _MANY_ROWS else _PAIRS_FOR_MANY_ROWS
    noise = torch.randn(pairs, len(loc)).to(root)
    moves = torch.cat([noise @ root.T, anchors.lag(loc, own.matrix)[None]]).to(loc)
    points = torch.cat([loc + moves, loc - moves, loc[None]])
    gradients = target.terms.likelihood.value_and_grad(points)[1].double()
    by_rows = gradients @ root @ entries
    by_prior = target.without_rows().value_and_grad(points)[1].double() @ root @ entries

    plus, minus = (by_rows + by_prior)[:-1].chunk(2)
    shift, variance = _moments(plus[:-1], minus[:-1], noise @ entries)
    sd_ratio = own.variance().sqrt() / (sds * variance.sqrt())

    # The earlier rows were taken to be quadratic around the anchor. This task's rows show what
    # that leaves out of a gradient so far away, and stand in for them.
    forth, back = by_rows[:-1].chunk(2)
    left_out = (forth[-1] + back[-1]) / 2 - by_rows[-1]
    rows = sum(len(task) if task.weights is None else task.weights.sum() for task in target.tasks)
    inherited = left_out.abs() * anchors.rows.max() / rows

    errors = Errors(
        shift.nan_to_num(_HOPELESS).clamp_max(_HOPELESS),
        sd_ratio.nan_to_num(1.0).clamp(1 / _HOPELESS, _HOPELESS),
        inherited.nan_to_num(_HOPELESS).clamp_max(_HOPELESS),
    )
    involved = (gradients != 0).any(0)
    return errors, anchors.joined(times * rows * involved, loc)


def _moments(plus: Tensor, minus: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The target's |mean| in its sds, and its variance, from gradients (pairs, size) at ±ε."""
    finite = (plus + minus).isfinite().all(1)  # a draw may lie where the target has no mass
    kept = finite if finite.any() else slice(None)
    even = (plus + minus)[kept] / 2
    odd = (plus - minus)[kept] / 2
    noise = noise[kept]

    slope = _median(even)
    skew = (even - slope).square()
    shift = slope.abs() / (_median(-odd / noise).clamp_min(_FLAT) + _median(skew)).sqrt()

    precision = -(odd * noise).sum(0) / noise.square().sum(0)
    remainders = skew + (odd + precision * noise).square()
    precision = precision.clamp_min(_FLAT)
    # Draws that overshoot along the steepest entry inflate the remainder of every other one.
    share = (_median(remainders) / _MEDIAN_SQUARE / precision.max()).clamp_max(2)
    variance = (1 + share + share**2) / precision
    # The series falls short where P and N are both large and cancel, as in a well-fitted funnel.
    return shift, variance.maximum(1 / (precision - remainders.mean(0)).clamp_min(1))


def _median(values: Tensor) -> Tensor:
    """Over the draws. A mean would be swayed by steep tails, where the target has little mass."""
    return values.nanquantile(0.5, 0)


def _correlated(target: Target, loc: Tensor, own: Full) -> Full:
    """The target's curvature, which has the correlations that a posterior lacks; else `own`."""
    precision = target.precision(loc)
    usable = precision.isfinite().all() and not torch.linalg.cholesky_ex(precision).info
    return Full(precision) if usable else own
