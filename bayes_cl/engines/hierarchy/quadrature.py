"""What Laplace's integral leaves out, by quadrature along each effect with the others held still.

    Δ(φ) = Σᵢ log E exp Rᵢ(uᵢ),    uᵢ ~ N(ûᵢ, 1/Hᵢᵢ)

Rᵢ is the log density along entry i, less its quadratic. ℓ + Δ is exact for one grouping with one
effect a group. Otherwise it lacks the terms in which two effects meet. A lane's entries all move in
one run of the program.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from scipy.special import logsumexp, roots_hermitenorm

from bayes_cl.engines.hierarchy.marginal import Look, Mode, find_mode
from bayes_cl.engines.hierarchy.pieces import Piece, Run, diagonal

_NODES, _WEIGHTS = roots_hermitenorm(8)
_MOST_ROUNDS = 6
_UNSEEN = 0.5  # where effects meet, the terms that Δ lacks, over Δ: as on the benchmark, by NUTS
_MOST_LANES = 10  # for a site of which a row reads several entries


class Conditionals(NamedTuple):
    """Δ, and each entry's mean and sd in the sds of its quadratic."""

    log_ratio: float
    means: ndarray
    sds: ndarray


class Quadrature:
    def __init__(self, runs: Sequence[Run], others: Sequence[Piece]) -> None:
        self.pieces = [*runs, *others]
        self.lanes = {
            run: [one for lane in run.pattern.lanes for one in lane.singly(_MOST_LANES)]
            for run in runs
        }
        self.unseen = _UNSEEN * any(len(lanes) > 1 for lanes in self.lanes.values())

    def at(self, point: ndarray) -> Conditionals:
        size = len(point)
        locals_ = {piece: piece.expand(point) for piece in self.pieces}
        curvatures = {piece: diagonal(piece, own) for piece, own in locals_.items()}
        with np.errstate(divide="ignore"):
            sds = abs(np.sum([*curvatures.values()], 0)) ** -0.5
        remainders = np.zeros((len(_NODES), size))
        for run, lanes in self.lanes.items():
            local, curvature, terms = locals_[run], curvatures[run], run.terms(point)
            for lane in lanes:
                entries, reading = run.places[lane.entries], lane.reads[0] >= 0
                read = run.places[lane.reads[0, reading]]
                for node, remainder in zip(_NODES, remainders, strict=True):
                    move = np.zeros(size)
                    move[entries] = node * sds[entries]
                    remainder += np.bincount(read, (run.terms(point + move) - terms)[reading], size)
                    remainder -= move * (local.gradient - curvature * move / 2)
        logs = np.nan_to_num(remainders, nan=-np.inf) + np.log(_WEIGHTS / _WEIGHTS.sum())[:, None]
        totals = logsumexp(logs, 0)
        mass = np.exp(logs - totals)
        means = _NODES @ mass
        return Conditionals(totals.sum(), means, np.sqrt((_NODES**2 @ mass - means**2).clip(1e-6)))

    def slope(self, look: Look, here: Conditionals) -> ndarray:
        """∇Δ, by differences in the entries of φ that move V."""
        steps, slope = look.steps, np.zeros(len(look.steps))
        for entry in np.flatnonzero(steps):
            there = self.at(look.moved(np.diag(steps)[entry]))
            slope[entry] = (there.log_ratio - here.log_ratio) / steps[entry]
        return slope

    def corrected(self, mode: Mode) -> tuple[Mode, Conditionals, ndarray]:
        """The mode of ℓ + Δ, and the part of the true gradient that it may still lack.

        Each round holds ∇Δ still. Its change from round to round gives Δ's curvature on that line.
        """
        tilt = np.zeros(len(mode.change))
        bend, before = np.zeros((len(tilt),) * 2), None
        for _ in range(_MOST_ROUNDS):
            look = mode.look
            here = self.at(look.moved(0 * tilt))
            slope, place = self.slope(look, here), look.point[look.marginal.others]
            left = (1 + self.unseen) * slope - tilt
            if before is not None and (moved := place - before[0]) @ mode.curvature @ moved > 0.25:
                missed, pull = before[1] - slope - bend @ moved, mode.curvature @ moved
                length = pull @ moved
                bend += (np.outer(missed, pull) + np.outer(pull, missed)) / length
                bend -= (missed @ moved) * np.outer(pull, pull) / length**2
            before = place, slope
            curvature = mode.curvature + bend
            if not (np.linalg.eigvalsh(curvature - mode.curvature / 10) > 0).all():
                curvature = mode.curvature
            change = np.linalg.solve(curvature, look.gradient + slope)
            if not mode.converged or change @ curvature @ change < 0.25:
                left = self.unseen * slope if mode.converged else left
                return (
                    mode._replace(change=change * mode.converged, curvature=curvature),
                    here,
                    left,
                )
            tilt = mode.curvature @ change - look.gradient
            mode = find_mode(look, mode.volume, tilt)
        return mode, here, left
