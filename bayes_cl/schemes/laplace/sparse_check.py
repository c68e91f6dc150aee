"""The check of an update: what `quadrature` finds, and what rows that are gone have left behind."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from bayes_cl.engines.hierarchy.effects import Reading
from bayes_cl.engines.hierarchy.marginal import Look, Mode
from bayes_cl.engines.hierarchy.pieces import Run, Sum, diagonal
from bayes_cl.labels import entry_name
from bayes_cl.posteriors import Sites
from bayes_cl.schemes.base import Check
from bayes_cl.task import groupings_of


class Debts(NamedTuple):
    """What the expansions of rows that are not Gaussian owe. Each is a gradient (size,).

    Attributes:
        missing: ∇Δ, as it was when they were learnt.
        skews: their part of ∇V along the effects, which was weighed by the variances at the time.
        stale: the pull of the skews on φ, times the share of those variances that has since gone.
    """

    missing: ndarray
    skews: ndarray
    stale: ndarray

    @classmethod
    def read(cls, reading: Reading, kept: Sites, forgetting: float) -> Debts:
        parts = ({name: own[part] for name, own in kept.items()} for part in range(3))
        return cls(*(forgetting * reading.embedded(own, np.zeros(reading.size)) for own in parts))

    def aged(self, look: Look, runs: Sequence[Run]) -> Debts:
        """Once these rows have narrowed the effects."""
        if not self.skews.any():
            return self
        marginal, rows = look.marginal, Sum([run.likelihood for run in runs])
        added = diagonal(rows, rows.expand(look.point))[marginal.effects]
        gone = added / diagonal(marginal.density, look.local)[marginal.effects]
        stale = self.stale.copy()
        stale[marginal.others] += look.follow[:, marginal.effects] @ (
            gone * self.skews[marginal.effects]
        )
        return self._replace(stale=stale)

    def kept(self, reading: Reading, look: Look, missing: ndarray) -> Sites:
        """With those of the latest rows, as {site: (3, *shape)}."""
        debts = np.array(self)
        debts[0, look.marginal.others] += missing
        debts[1, look.marginal.effects] += look.partial[look.marginal.effects]
        return reading.by_site(debts) if debts.any() else {}


def as_check(
    reading: Reading, mode: Mode, missing: ndarray, debts: Debts, means: ndarray, sds: ndarray
) -> Check:
    """From the part (P,) of ℓ's gradient that is missing, and each entry's own errors (size,)."""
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

    shifts = in_sds(missing + debts.missing[others], means / sds)
    earlier = in_sds(debts.stale[others], 0 * means)
    distortion = abs(np.log(sds))
    return Check(
        shift=round(float(shifts.max()), 4),
        sd_ratio=round(float(1 / sds[distortion.argmax()]), 4),
        inherited=round(float(earlier.max()), 4),
        sites={"shift": site(shifts), "sd_ratio": site(distortion), "inherited": site(earlier)},
    )
