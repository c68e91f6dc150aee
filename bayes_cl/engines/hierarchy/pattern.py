"""Which effects each term reads, and a few directions that tell its Hessian.

Nothing is assumed of how the program indexes. Along a direction that is r at each entry, a term
that reads one entry i has the slope g·rᵢ, and along r·i it has i times that, which names the entry.
A term that reads several is probed on random subsets, and what is found is subtracted.

A lane is a set of entries of which no term reads two, such as all the students. One direction then
moves them all, and each term's second derivative along it belongs to that term's own entry.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from scipy import sparse

from bayes_cl.posteriors.elimination import apart

FEW = 32  # so many entries, or columns of a site, can be taken one by one
_BASE = 128  # an index is read by digits, which float32 can tell apart
_ROUNDING = 4e-5  # of a slope. Some densities round to float32 whatever they are given.
_MOST_ROUNDS = 150
_PATIENCE = 12  # random subsets in a row that may settle next to no term

Slopes = Callable[[ndarray], ndarray]  # `Termwise.slopes` at one point


class Lane(NamedTuple):
    """Entries of which a term reads at most `len(reads)`.

    Attributes:
        reads: (slots, terms), the entries that each term reads, and then −1.
    """

    entries: ndarray
    reads: ndarray

    @property
    def width(self) -> int:
        """The directions that it needs. Two to spare keep random ones well conditioned."""
        slots = len(self.reads)
        return slots if slots <= 1 else slots + 2

    def singly(self, most: int) -> list[Lane]:
        """Lanes of width one among its entries. If `most` are too few, the most read are left."""
        if self.width == 1:
            return [self]
        terms, read = np.nonzero(self.reads.T >= 0)[0], self.reads.T[self.reads.T >= 0]
        reading = sparse.csr_array((np.ones(len(read), bool), (terms, read)))
        graph, counts = (reading.T @ reading).tocsr(), np.bincount(read)
        left, lanes = np.unique(read), list[Lane]()
        while len(left) and len(lanes) < most:
            lanes.append(_lane(apart(graph, left, counts), self.reads.shape[1], terms, read))
            left = np.setdiff1d(left, lanes[-1].entries)
        return lanes


def columns(entries: ndarray) -> ndarray:
    """(K, groups): a site's entries along its longest axis; or as one, if that would be many."""
    if entries.ndim < 2 or entries.size > FEW * max(entries.shape):
        return entries.reshape(1, -1)
    return np.moveaxis(entries, np.argmax(entries.shape), -1).reshape(-1, max(entries.shape))


def find_lanes(trials: Iterable[Slopes], size: int, entries: ndarray) -> list[Lane] | None:
    """The cheapest lanes for one site's `entries`, or None if terms read too many of them."""
    if (reads := _reads(trials, size, entries)) is None:
        return None
    ways = [entries.reshape(1, -1), columns(entries), entries.reshape(-1, 1)]
    best: list[Lane] = []
    for way in ways if entries.size <= FEW else ways[:2]:
        lanes = [_lane(own, *reads) for own in way]
        if not best or sum(lane.width for lane in lanes) < sum(lane.width for lane in best):
            best = lanes
        if sum(lane.width for lane in best) <= 1:
            break
    return [lane for lane in best if lane.width]


class Pattern(NamedTuple):
    """Σ w·∇²f among the effects is the sum of entries `spread @ (w · bends).ravel()`.

    An entry off the diagonal stands for its mirror image too.
    """

    lanes: list[Lane]
    directions: ndarray
    rows: ndarray
    columns: ndarray
    spread: sparse.coo_array

    @classmethod
    def of(cls, lanes: list[Lane], size: int, terms: int) -> Pattern:
        random = np.random.default_rng(0)
        directions = np.zeros((max(1, sum(lane.width for lane in lanes)), size))
        slots = []  # each slot's entries, and what each direction says of it
        for lane, end in zip(lanes, np.cumsum([lane.width for lane in lanes]), strict=True):
            own = np.arange(end - lane.width, end)
            if lane.width == 1:
                directions[own, lane.entries] = 1
                slots.append((lane.reads[0], {own[0]: np.ones(terms)}))
                continue
            directions[own[:, None], lane.entries] = random.normal(
                size=(len(own), len(lane.entries))
            )
            seen = directions[own][:, lane.reads].T * (lane.reads.T >= 0)[..., None]
            gram = seen @ seen.mT + np.eye(len(lane.reads)) * (lane.reads.T < 0)[..., None]
            shares = np.linalg.solve(gram, seen).transpose(1, 2, 0)
            slots += [
                (reads, dict(zip(own, each, strict=True)))
                for reads, each in zip(lane.reads, shares, strict=True)
            ]
        pairs = np.zeros((len(directions),) * 2, int)
        pairs[np.triu_indices(len(pairs))] = np.arange(math.comb(len(pairs) + 1, 2))
        pairs = np.maximum(pairs, pairs.T)
        none = np.zeros(0, int)
        ends, parts, count = [(none, none)], [(none * 1.0, none, none)], 0
        for place, (one, first) in enumerate(slots):
            for other, second in slots[place:]:
                both = np.flatnonzero((one >= 0) & (other >= 0))
                ends.append((one[both], other[both]))
                made = np.arange(count, count := count + len(both))
                parts += [
                    (first[a][both] * second[b][both], made, pairs[a, b] * terms + both)
                    for a in first
                    for b in second
                ]
        values, *where = map(np.concatenate, zip(*parts, strict=True))
        spread = sparse.coo_array((values, tuple(where)), (count, (pairs.max() + 1) * terms))
        rows, columns = map(np.concatenate, zip(*ends, strict=True))
        return cls(lanes, directions, rows, columns, spread)


def _reads(
    trials: Iterable[Slopes], size: int, entries: ndarray
) -> tuple[int, ndarray, ndarray] | None:
    """The number of terms, and the term and the entry of each reading.

    A term whose slope is lost in rounding at one point is tried again at the next.
    """
    random = np.random.default_rng(0)
    read, unknown = None, None
    for slopes in trials:
        known, left = _peeled(slopes, size, entries, random)
        read = abs(known) if read is None else read + abs(known)
        unknown = left if unknown is None else np.intersect1d(unknown, left)
        if not len(unknown):
            terms, own = read.tocoo().coords
            return read.shape[0], terms, entries.ravel()[own]
        if len(unknown) > max(FEW, known.nnz):
            break
    return None


def _peeled(
    slopes: Slopes, size: int, entries: ndarray, random: np.random.Generator
) -> tuple[sparse.csr_array, ndarray]:
    """The slopes (terms, entries) that were found at one point, and the terms that have more."""
    count = entries.size
    powers = _BASE ** np.arange(max(1, math.ceil(math.log(count, _BASE))))
    digits = np.arange(count) // powers[:, None] % _BASE
    codes = np.vstack([np.ones(count), random.uniform(-1, 1, count), digits])
    codes *= random.uniform(1, 2, count)  # or else the slope of a difference would vanish

    def probe(chosen: ndarray) -> tuple[ndarray, ndarray]:
        directions = np.zeros((len(codes), size))
        directions[:, entries.ravel()] = codes * chosen
        return slopes(directions), codes * chosen

    def peel(known: sparse.csr_array, seen: ndarray, moves: ndarray) -> tuple[Any, ndarray]:
        """With the terms that have one unknown reading among these; and those that have more."""
        left = seen - (known @ moves.T).T
        noise = _ROUNDING * (abs(known) @ moves[0] + abs(left[0]))
        terms = np.flatnonzero((abs(left[:2]) > noise).any(0))
        left, noise = left[:, terms], noise[terms]
        with np.errstate(all="ignore"):
            entry = np.nan_to_num(powers @ np.rint(left[2:] / left[0])).clip(0, count - 1)
        entry = entry.astype(int)
        slope = left[0] / codes[0, entry]
        misses = abs(left - slope * moves[:, entry])
        lone = (misses[:2] <= noise).all(0) & (misses[2:] <= _BASE * noise).all(0)
        lone &= abs(left[0]) > 4 * _BASE * noise
        found = sparse.csr_array((slope[lone], (terms[lone], entry[lone])), known.shape)
        return known + found, terms[~lone]

    every = np.arange(count)
    whole = probe(every >= 0)
    known = sparse.csr_array((whole[0].shape[1], count))
    orderly = every[:, None] if count <= FEW else columns(every.reshape(entries.shape))
    # Columns may differ in their units by more than rounding allows, so each is probed alone.
    for own in orderly if len(orderly) > 1 and (count > FEW or entries.ndim > 1) else ():
        known = peel(known, *probe(np.isin(every, own)))[0]
    known, unknown = peel(known, *whole)
    for own in orderly if len(unknown) and count <= FEW and entries.ndim == 1 else ():
        known = peel(known, *probe(np.isin(every, own)))[0]
    patience = _PATIENCE if len(unknown) > known.nnz / 100 else 2
    fruitless = 0
    for share in itertools.islice(itertools.cycle((1 / 2, 1 / 2, 1 / 4)), _MOST_ROUNDS):
        before = len(unknown)
        known, unknown = peel(known, *whole) if before else (known, unknown)
        fruitless = 0 if len(unknown) < 0.99 * before else fruitless + 1
        if not len(unknown) or fruitless > patience:
            break
        known = peel(known, *probe(random.random(count) < share))[0]
    return known, unknown


def _lane(entries: ndarray, count: int, terms: ndarray, read: ndarray) -> Lane:
    own = np.isin(read, entries)
    terms, read = terms[own], read[own]
    slots = np.arange(len(terms)) - np.searchsorted(terms, terms)
    reads = np.full((slots.max(initial=-1) + 1, count), -1)
    reads[slots, terms] = read
    return Lane(entries, reads)
