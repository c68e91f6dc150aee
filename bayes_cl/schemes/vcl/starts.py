"""Where a guide starts, and the units in which its mean moves."""

import math

import torch

from bayes_cl.engines.target import Target
from bayes_cl.posteriors import Full, Gaussian, Sites
from bayes_cl.schemes.shared.descent import Descent, rows_a_step
from bayes_cl.schemes.shared.gaussians import sharpened
from bayes_cl.task import count_rows

STARTS = ("previous", "previous-means", "maximum-likelihood", "fresh", "mode")
_ROUGH_MODE_STEPS = 500


def starting_guide(
    target: Target, kind: str, covariance: str, initial_variance: float, batch_size: int | None
) -> Gaussian:
    """The prior, moved to a starting point and narrowed to `initial_variance` where it restarts."""
    layout = target.layout
    if kind == "mode":
        batch_size = rows_a_step(batch_size, target.tasks)
        epochs = math.ceil(_ROUGH_MODE_STEPS / math.ceil(count_rows(target.tasks) / batch_size))
        mode, _ = Descent(batch_size=batch_size, epochs=epochs).find_mode(target)
        return sharpened(target, mode, covariance)[0]
    point, units = layout.unflatten(target.initial()), target.units()
    if kind == "fresh":
        network = target.model.network
        centre = network.gaussian_prior(target.tasks).loc if network else {}
        point = {
            name: centre.get(name, 0) + 0.1 * units[name] * torch.randn_like(value)
            for name, value in point.items()
        }
    elif kind == "maximum-likelihood" and target.new:
        fitted = Descent(batch_size=batch_size).descend(target, with_prior=False)
        point |= {name: fitted[name] for name in target.new}
    narrowed = layout if kind in ("fresh", "previous-means") else target.new
    carried = _prior_diagonal(target)
    added_precision = {
        name: (unit**-2 / initial_variance - carried[name]).clamp_min(0) * (name in narrowed)
        for name, unit in units.items()
    }
    if covariance == "diagonal":
        precision = {name: carried[name] + added_precision[name] for name in layout}
        return Gaussian.from_diagonal(point, precision)
    added = torch.diag(layout.flatten(added_precision))
    matrix = target.prior.dense_precision(layout).to(added.device) + added
    return Gaussian.from_flat(layout, layout.flatten(point), Full(matrix))


def prior_metric(target: Target, start: Gaussian, scaled: bool = True) -> Gaussian:
    """Steps in the prior's sds, though never wider than 1; or else in the parameters' own units."""
    diagonal = _prior_diagonal(target)
    least = {name: unit**-2 for name, unit in target.units().items()}
    precision = {name: (value * scaled).clamp_min(least[name]) for name, value in diagonal.items()}
    return Gaussian.from_diagonal(start.loc, precision)


def _prior_diagonal(target: Target) -> Sites:
    """The carried precision's diagonal, and zeros for the sites under declared priors."""
    zeros = target.layout.unflatten(torch.zeros_like(target.initial()))
    return zeros | target.prior.precision_diagonal()
