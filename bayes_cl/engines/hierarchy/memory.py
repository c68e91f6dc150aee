"""The likelihood of rows that are gone, in coordinates in which Gaussian rows make it quadratic.

A non-centred effect z reaches the rows as T(φ)·z, and a noise scale multiplies their squares by
κ(φ). A quadratic in θ would lose both links. So the program is asked, on made-up rows, what T and κ
are, and `Remembered` is a quadratic in the scaled effects. For a Gaussian likelihood with a linear
mean, that is its cross-products. Each batch's real rows must bear the form out.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray
from scipy import sparse
from torch import Tensor

from bayes_cl.engines.hierarchy.effects import Reading
from bayes_cl.engines.hierarchy.marginal import Look
from bayes_cl.engines.hierarchy.pattern import columns
from bayes_cl.engines.hierarchy.pieces import Local, Run, Sum, units
from bayes_cl.posteriors import Diagonal, Gaussian, Sparse
from bayes_cl.posteriors.hierarchy import Remembered, Scales
from bayes_cl.posteriors.precision import symmetric

_PROBE_ROWS = 64
_IMAGINARY = 1e-30  # a complex step, which gives a derivative without cancellation


class Gauge:
    """γ = (κ, T) as a function of the scales, which is (1, I) at `centre`.

    Where the effects are zero, the slopes of the made-up rows along their columns are D·T·κ.
    """

    def __init__(self, reading: Reading, scales: Scales, centre: ndarray) -> None:
        self.reading = reading
        named = (*scales.noise, *scales.spreads)
        self.entries = np.array([reading.entries[site].flat[place] for site, place in named], int)
        self.has_noise = bool(scales.noise)
        lanes = [lane for site in scales.effects for lane in columns(reading.entries[site])]
        self.width = len(lanes)
        self._known: dict[bytes, ndarray] = {}
        if named:
            self.run = reading.run(
                reading.tasks[-1].replace(rows=scales.probe, weights=None), np.zeros(())
            )
            self.base = np.random.default_rng(0).normal(0, 0.01, reading.size)
            self.base[reading.marked(scales.effects)] = 0
            self.base[self.entries] = centre[self.entries]
            signs = np.random.default_rng(1).normal(size=reading.size)
            self.directions = np.zeros((self.width + 1, reading.size))
            for direction, lane in zip(self.directions, lanes, strict=False):
                direction[lane] = signs[: len(lane)]
            self.directions[-1] = signs * self.free
            self.reference = self._slopes(self.base)
        # ψ = B θ, where B holds 1, which is last, or an entry of T.
        far = self.at(centre[self.entries] + np.linspace(0.3, 0.7, len(named)))[1:]
        plain = np.flatnonzero(self.free & ~reading.marked(scales.effects))
        parts = [(plain, plain, np.full(len(plain), -1))]
        for place, (one, other) in enumerate(itertools.product(lanes, repeat=2)):
            if len(one) == len(other) and abs(far[place]) > reading.eps**0.6:
                parts.append((one, other, np.full(len(one), place)))
        *self._ends, self._sources = map(np.concatenate, zip(*parts, strict=True))

    @cached_property
    def free(self) -> ndarray:
        return ~np.isin(np.arange(self.reading.size), self.entries)

    def matrix(self, gamma: ndarray, unit: float = 1) -> sparse.csr_array:
        """B; or, for a change of γ and no `unit`, the change of B."""
        values = np.append(gamma[1:], unit)[self._sources]
        return sparse.csr_array((values, tuple(self._ends)), (self.reading.size,) * 2)

    def at(self, scales: ndarray) -> ndarray:
        if (key := scales.tobytes()) not in self._known:
            self._known[key] = np.append(self._kappa(scales), self._mixing(scales))
        return self._known[key]

    def slopes(self, scales: ndarray) -> ndarray:
        """(scales, γ), by differences."""
        moves = self._width * np.eye(len(scales))
        each = [(self.at(scales + move) - self.at(scales - move)) / 2 for move in moves]
        return np.reshape(each, (len(scales), 1 + self.width**2)) / self._width

    def bends(self, scales: ndarray) -> ndarray:
        """(scales, scales, γ)."""
        moves = self._width * np.eye(len(scales))
        bends = np.zeros((len(scales), len(scales), 1 + self.width**2))
        for one, other in np.ndindex(bends.shape[:2]):
            sign = -1 if one == other else 1
            a, b = moves[one], sign * moves[other]
            both = self.at(scales + (a + b)) + self.at(scales)
            bends[one, other] = sign * (both - self.at(scales + a) - self.at(scales + b))
        return bends / self._width**2

    @property
    def _width(self) -> float:
        return self.reading.eps**0.28

    def _kappa(self, scales: ndarray) -> float:
        if not self.has_noise:
            return 1.0
        slopes, reference = self._moved(scales, slice(1))[-1], self.reference[-1]
        return slopes @ reference / (reference @ reference)

    def _mixing(self, scales: ndarray) -> ndarray:
        if not self.width:
            return np.zeros(0)
        change = (self._moved(scales, slice(self.has_noise, None)) - self.reference)[:-1]
        return np.eye(self.width) + np.linalg.pinv(self.reference[:-1].T, 1e-12) @ change.T

    def _moved(self, scales: ndarray, chosen: slice) -> ndarray:
        at = self.base.copy()
        at[self.entries[chosen]] = scales[chosen]
        if (key := b"slopes" + at[self.entries].tobytes()) not in self._known:
            self._known[key] = self._slopes(at)
        return self._known[key]

    def _slopes(self, at: ndarray) -> ndarray:
        places = self.run.places
        slopes = self.run.termwise.slopes(at[places], self.directions[:, places])[:, len(places) :]
        return np.nan_to_num(slopes, posinf=0, neginf=0)


class Memory:
    """`Remembered` as a piece."""

    def __init__(self, reading: Reading, own: Remembered, effects: ndarray) -> None:
        self.own = own
        places, zeros = reading.corner(own.centre), np.zeros(reading.size)
        self.centre = reading.embedded(own.centre, zeros)
        self.slope = np.bincount(places, own.slope.numpy(force=True), reading.size)
        ends, values = (
            part.numpy(force=True) for part in (own.curvature.places, own.curvature.values)
        )
        self.curvature = symmetric(reading.size, places[ends], values)
        self.gauge = Gauge(reading, own.scales, self.centre)
        self.scales = self.gauge.entries
        only = sparse.diags_array(effects.astype(float))
        self._among = only @ self.curvature @ only
        reach = self.gauge.matrix(np.ones(1 + self.gauge.width**2))
        self.ends = sparse.triu(reach.T @ abs(self._among) @ reach, format="coo").coords

    def value(self, at: ndarray) -> float:
        gamma = self.gauge.at(at[self.scales])
        height = self.height(at, gamma)[0]
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.own.level + self.own.count / 2 * np.log(gamma[0]) + gamma[0] * height

    def height(self, at: ndarray, gamma: ndarray) -> tuple[float, ndarray]:
        """The quadratic, and its gradient in ψ."""
        gap = self.gauge.matrix(gamma) @ at - self.centre * self.gauge.free
        pull = self.curvature @ gap
        return self.own.height + gap @ (self.slope - pull / 2), self.slope - pull

    def expand(self, at: ndarray) -> Local:
        gamma, slopes = self.gauge.at(at[self.scales]), self.gauge.slopes(at[self.scales])
        mixing = self.gauge.matrix(gamma)
        half = mixing.T.tocsr() @ self._among
        entries = self._at_ends(half @ mixing)

        def pull(weights: ndarray) -> ndarray:
            total = np.zeros_like(at)
            for entry, slope in zip(self.scales, slopes, strict=True):
                total[entry] = slope[0] * weights @ entries
                if slope[1:].any():
                    change = half @ self.gauge.matrix(slope, 0)
                    total[entry] += gamma[0] * weights @ self._at_ends(change + change.T)
            return total

        return Local(self.value(at), self._gradient(at, gamma, slopes), gamma[0] * entries, pull)

    def products(self, at: ndarray, directions: ndarray) -> ndarray:
        scales = at[self.scales]
        gamma, slopes = self.gauge.at(scales), self.gauge.slopes(scales)
        bends = self.gauge.bends(scales) if directions[:, self.scales].any() else None
        each = []
        for move in 1j * _IMAGINARY * directions:
            own = move[self.scales]
            turned = slopes if bends is None else slopes + own @ bends
            each.append(self._gradient(at + move, gamma + own @ slopes, turned))
        return -np.imag(each) / _IMAGINARY

    def _gradient(self, at: ndarray, gamma: ndarray, slopes: ndarray) -> ndarray:
        height, pull = self.height(at, gamma)
        gradient = gamma[0] * (self.gauge.matrix(gamma).T @ pull)
        for entry, slope in zip(self.scales, slopes, strict=True):
            gradient[entry] = slope[0] * (height + self.own.count / (2 * gamma[0]))
            gradient[entry] += gamma[0] * pull @ (self.gauge.matrix(slope, 0) @ at)
        return gradient

    def _at_ends(self, matrix: sparse.csr_array) -> ndarray:
        return matrix[self.ends] if len(self.ends[0]) else np.zeros(0)


def as_remembered(belief: Gaussian) -> Remembered:
    """Another scheme's posterior, which holds the declared priors of its entries."""
    order = [name for block in belief.blocks for name in block.sites]
    blocks = [
        own.matrix
        if isinstance(own, Sparse)
        else sparse.diags_array(own.values.double().numpy(force=True))
        if isinstance(own, Diagonal)
        else sparse.csr_array(own.dense().numpy(force=True))
        for _, own in belief.blocks
    ]
    centre = {name: belief.loc[name].double() for name in order}
    slope = torch.zeros(belief.layout.size, dtype=torch.float64)
    curvature = Sparse.of(sparse.block_diag(blocks))
    return Remembered(centre, slope, curvature, belief.log_normaliser, priors=1.0)


def remember(
    reading: Reading, look: Look, runs: Sequence[Run], memories: Sequence[Memory]
) -> tuple[tuple[Remembered, ...], bool]:
    """The memories with these rows added; and whether the non-centred effects keep their scales.

    The slope includes that of the rows' part of V, which a quadratic would lose.
    """
    at, others = look.point, look.marginal.others
    rows = [run.likelihood for run in runs]
    fresh = Sum(rows)
    local = fresh.expand(at)
    border = fresh.products(at, units(others, len(at)))
    for scales in _candidates(reading, rows, memories, look, local.gradient, border):
        gauge = Gauge(reading, scales, at)
        if found := _borne_out(gauge, rows, at, local.value):
            break
    assert found is not None
    height, count = found
    slope = local.gradient + local.pull(look.shares[: len(local.entries)])
    matrix = symmetric(len(at), fresh.ends, local.entries)
    value = local.value
    same = [one for one in memories if one.own.scales is scales]
    for one in same:
        old, gamma = one.expand(at), one.gauge.at(at[one.scales])
        value, slope = value + old.value, slope + old.gradient
        height, count = height + gamma[0] * one.height(at, gamma)[0], count + one.own.count
        matrix += symmetric(len(at), one.ends, old.entries)
        border += one.products(at, units(others, len(at))) if len(others) else 0
    border[:, others] /= 2
    edge = sparse.csr_array(units(others, len(at))).T @ sparse.csr_array(border)
    free = gauge.free
    only = sparse.diags_array(free.astype(float))
    curvature = Sparse.of(only @ (matrix + edge + edge.T) @ only)
    centre = reading.by_site(at)
    new = Remembered(
        centre, torch.from_numpy(slope * free), curvature, height, value - height, count, scales
    )
    kept = (one.own for one in memories if one not in same)
    return (*kept, new), bool(scales.spreads) or not reading.spreads


def _candidates(
    reading: Reading,
    rows: Sequence[Run],
    memories: Sequence[Memory],
    look: Look,
    gradient: ndarray,
    border: ndarray,
) -> Iterator[Scales]:
    """Those that might hold, with the most links first. The last has none, and always does."""
    effects = look.marginal.effects
    spreads = np.unique(np.concatenate([np.zeros(0, int), *reading.spreads.values()]))
    # A noise scale changes the slope along every effect by one factor.
    along, across = gradient[effects], border[:, effects]
    lengths = np.linalg.norm(across, axis=1) * np.linalg.norm(along)
    noises = np.setdiff1d(look.marginal.others[abs(across @ along) > 0.999 * lengths], spreads)
    earlier = [one.own.scales for one in memories if not one.own.priors]
    yield from (one for one in earlier if one.noise and (one.spreads or not len(spreads)))
    probe = _made_up(reading)
    linked = (
        [Scales(tuple(map(reading.named, spreads)), tuple(reading.spreads))] if len(spreads) else []
    )
    for scales in (*linked, Scales()):
        yield from (replace(scales, noise=(reading.named(entry),), probe=probe) for entry in noises)
        yield from (one for one in earlier if bool(one.spreads) == bool(scales.spreads))
        yield replace(scales, probe=probe if scales.spreads else {})


def _borne_out(
    gauge: Gauge, rows: Sequence[Run], at: ndarray, value: float
) -> tuple[float, float] | None:
    """The height and the count of these rows, if they depend on the scales as `Remembered` does."""
    if not len(gauge.entries):
        return value, 0.0
    tolerance = gauge.reading.eps**0.45
    random = np.random.default_rng(0)
    seen: list[float] = []
    expected = []
    for size in (1, -1, 0.5):
        far = at.copy()
        far[gauge.entries] += size * random.uniform(0.3, 0.7, len(gauge.entries))
        gamma = gauge.at(far[gauge.entries])
        if not gamma[0] > 0:
            return None
        mixing = gauge.matrix(gamma)
        same = np.where(gauge.free, mixing @ far, at)
        if not seen:
            slope = sum(run.gradient(far) for run in rows) * gauge.free
            error = slope - gamma[0] * (mixing.T @ sum(run.gradient(same) for run in rows))
            if not np.linalg.norm(error) <= tolerance * np.linalg.norm(slope):
                return None
        here, there = (sum(run.value(point) for run in rows) for point in (same, far))
        seen.append(there - gamma[0] * here)
        expected.append([1 - gamma[0], np.log(gamma[0]) / 2])
    level, count = np.linalg.lstsq(np.array(expected), np.array(seen))[0]
    if not abs(np.array(expected) @ [level, count] - seen).max() <= tolerance * abs(value) / 10:
        return None
    return float(value - level), float(count)


def _made_up(reading: Reading) -> dict[str, Tensor]:
    """Rows like the template's, but with inputs that vary. No one's data are in them."""
    task = reading.tasks[-1]
    random = torch.Generator().manual_seed(0)
    rows = {}
    for name, own in task.template().rows.items():
        shape = (_PROBE_ROWS, *own.shape[1:])
        draws = torch.rand(shape, generator=random, dtype=torch.float64).to(own.device)
        if name in task.roles.outcomes:
            rows[name] = own[:1].expand(shape).clone()
        elif not own.is_floating_point():
            least, most = int(task.rows[name].min()), int(task.rows[name].max())
            rows[name] = (least + draws * (most - least + 1)).floor().to(own)
        elif task.rows[name].frac().any():
            rows[name] = (0.1 + 0.8 * draws).to(own)
        else:  # they may be counts of trials
            rows[name] = (2 + 3 * draws).floor().to(own)
    return rows
