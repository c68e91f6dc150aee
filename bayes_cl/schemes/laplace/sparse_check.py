"""The check of an update: what `quadrature` finds, and what rows that are gone have left behind."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from bayes_cl.engines.hierarchy.effects import Reading
from bayes_cl.engines.hierarchy.marginal import Mode
from bayes_cl.labels import entry_name
from bayes_cl.schemes.base import Check
from bayes_cl.task import groupings_of


def as_check(
    reading: Reading, mode: Mode, missing: ndarray, debts: ndarray, means: ndarray, sds: ndarray
) -> Check:
    """From the part of ℓ's gradient that the new rows lack (P,), and that the old ones did (size,).

    The two are one error of one marginal, so the shift counts both. The last two arguments are each
    entry's own errors, as in `Conditionals`.
    """
    others = mode.look.marginal.others
    covariance = np.linalg.inv(mode.curvature)

    def in_sds(gradient: ndarray, rest: ndarray) -> ndarray:
        errors = abs(rest)
        errors[others] = abs(covariance @ gradient) / np.sqrt(covariance.diagonal())
        return errors

    def site(scores: ndarray) -> str:
        name, place = reading.named(int(scores.argmax()))
        index = np.unravel_index(place, reading.layout[name])
        return entry_name(groupings_of(reading.tasks), name, [*map(int, index)])

    shifts = in_sds(missing + debts[others], means / sds)
    earlier = in_sds(debts[others], 0 * means)
    distortion = abs(np.log(sds))
    return Check(
        shift=round(float(shifts.max()), 4),
        sd_ratio=round(float(1 / sds[distortion.argmax()]), 4),
        inherited=round(float(earlier.max()), 4),
        sites={"shift": site(shifts), "sd_ratio": site(distortion), "inherited": site(earlier)},
    )
