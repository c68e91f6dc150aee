"""The true marginal of each hyperparameter that is far from normal, as the scale of few groups is.

ℓ is followed along the entry, and the locations among the other hyperparameters are integrated
out at each point, since their spread depends on a scale. The Gaussian takes the moments, and its
draws take the quantiles.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy  # which loads its submodules on first use
from numpy import ndarray
from scipy.special import ndtr

from bayes_cl.engines.hierarchy.marginal import Look, Mode
from bayes_cl.posteriors.hierarchy import LEVELS

_LEAST_SD = 0.1  # the log of a scale that is known better than this is nearly normal
_NORMAL = 0.25  # nats by which the fall at 2 sds may differ from a normal's
_DEEP = 9.0  # nats, below which a tail is left out
_STEPS = np.array([0.7, 1.4, 2, 2.8, 3.7, 5, 7, 10, 14, 20])  # in sds


class _Point(NamedTuple):
    look: Look
    height: float
    covariance: ndarray  # of the locations, given the entry


def with_skews(mode: Mode) -> tuple[Mode, dict[int, ndarray]]:
    """The mean and the precision of φ in place of its mode and curvature; and the quantiles."""
    look = mode.look
    covariance = np.linalg.inv(mode.curvature)
    sds = np.sqrt(covariance.diagonal())
    is_location = abs(mode.curvature - look.schur).diagonal() < 0.05 * mode.curvature.diagonal()
    change, stretch, widening = mode.change, np.ones(len(sds)), 0 * covariance
    skews = {}
    for entry in np.flatnonzero((look.steps > 0) & (sds > _LEAST_SD)):
        direction = covariance[entry] / sds[entry]
        locations = np.flatnonzero(is_location & (np.arange(len(sds)) != entry))
        if not (points := _profile(mode, direction, locations)):
            continue
        places = np.array(sorted(points))
        grid = np.linspace(places[0], places[-1], 2000)
        # A normal's fall is taken out near the mode, where a cubic would flatten it.
        heights = np.array([points[place].height for place in places])
        normal = grid**2 / 2
        lifted = heights + np.minimum(places**2, 4) / 2
        rest = scipy.interpolate.PchipInterpolator(places, lifted)(grid)
        mass = np.exp(rest - np.minimum(normal, 2) - heights.max())
        mass /= mass.sum()
        mean = mass @ grid
        stretch[entry] = np.sqrt(mass @ (grid - mean) ** 2)
        quantiles = np.interp(ndtr(LEVELS), mass.cumsum() - mass / 2, grid)
        skews[int(look.marginal.others[entry])] = (quantiles - mean) / stretch[entry]
        change = change + mean * direction
        shares = [mass @ np.interp(grid, places, one) for one in np.eye(len(places))]
        each = np.array([points[place].covariance for place in places])
        widening[np.ix_(locations, locations)] += np.tensordot(
            shares, each - points[0].covariance, 1
        )
    if not skews:
        return mode, skews
    values, vectors = np.linalg.eigh(widening)
    covariance = covariance * np.outer(stretch, stretch) + vectors * values.clip(0) @ vectors.T
    return mode._replace(change=change, curvature=np.linalg.inv(covariance)), skews


def _profile(mode: Mode, direction: ndarray, locations: ndarray) -> dict[float, _Point]:
    """By the distance from the mode, in sds; or nothing, if the entry is nearly normal."""
    origin, others = mode.look, mode.look.marginal.others
    added = (mode.curvature - origin.schur)[np.ix_(locations, locations)]

    def seen(look: Look | None) -> _Point | None:
        if look is None:
            return None
        precision = look.schur[np.ix_(locations, locations)] + added
        if not (np.linalg.eigvalsh(precision) > 0).all():
            return None
        covariance = np.linalg.inv(precision)
        slope = (look.follow @ look.local.gradient + origin.slope)[locations]
        rise = slope @ covariance @ slope + np.linalg.slogdet(covariance)[1]
        return _Point(look, look.value + rise / 2, covariance)

    def visit(place: float, near: Look) -> _Point | None:
        wanted = origin.point[others] + mode.change + place * direction
        return seen(origin.marginal.look(near.moved(wanted - near.point[others])))

    if (centre := seen(origin)) is None:
        return {}
    points = {0.0: centre}
    if (trial := visit(2, origin)) and abs(centre.height - trial.height - 2) < _NORMAL:
        return {}
    for side in (-_STEPS, _STEPS):
        last: _Point | None = centre
        for place in side:
            if last is None or last.height < centre.height - _DEEP:
                break
            if last := visit(place, last.look):
                points[place] = last
    return points if min(points) < 0 < max(points) else {}
