"""LDLᵀ of a sparse symmetric matrix, and the entries of its inverse that lie on its pattern.

Entries with few neighbours go first, in levels whose members do not touch each other, so that a
level is a few operations on arrays. What is left, the core, goes to LAPACK. One grouping or several
nested ones leave next to no core; crossed ones leave about the well-connected part of the smaller.
The inverse is by the recursion of Takahashi, Fagan and Chen (1973), which the sparse Cholesky
libraries that have wheels do not offer.
"""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from scipy import sparse
from scipy.linalg import lapack, solve_triangular

from bayes_cl.errors import InputError
from bayes_cl.memory import require_memory

MOST_CORE = 8000
_SMALL_CORE = 200  # no level is worth its overhead below this
_MOST_PAIRS = 6e7  # of neighbours, over all the pivots: each pair is an update, and has a place
_ADVICE = (
    "leave out the groups that have the fewest rows, join them into larger ones, or give the "
    'learner VCL(covariance="diagonal"), which understates the uncertainty'
)


class _Run(NamedTuple):
    """m pivots of one level that have d neighbours each, as places among the numbers."""

    pivots: slice
    links: slice  # (m, d) when reshaped
    degree: int
    pairs: ndarray  # (m, d(d + 1)/2): where two neighbours meet


class Plan:
    """An order of elimination for one pattern, and a place for each number that it will touch.

    The numbers are one vector: the pivots, the links of each to later entries, and the core.
    """

    def __init__(self, size: int, rows: ndarray, columns: ndarray) -> None:
        ends = np.concatenate([rows, columns, np.arange(size)])
        others = np.concatenate([columns, rows, np.arange(size)])
        graph = sparse.csr_array((np.ones(len(ends), bool), (ends, others)), (size, size))
        levels, core = _levels(graph)
        if len(core) > MOST_CORE:
            raise InputError(
                f"{len(core):,} of the {size:,} values are crossed so closely that they need a "
                f"dense matrix, and the limit is {MOST_CORE:,}; {_ADVICE}"
            )
        require_memory(f"a matrix over {len(core):,} crossed groups", 8 * len(core) ** 2, _ADVICE)
        self.size, self.core, self.pivots = size, len(core), size - len(core)
        self.order = np.concatenate([*(pivots for pivots, _ in levels), core])
        self.rank = np.argsort(self.order)
        links = sparse.vstack([sparse.csr_array((0, size)), *(own for _, own in levels)], "csr")
        self.links = sparse.csr_array(
            (links.data, self.rank[links.indices], links.indptr), links.shape
        ).sorted_indices()
        self.bounds = np.cumsum([0, *(len(pivots) for pivots, _ in levels)])
        self.corner = self.pivots + self.links.nnz
        self.count = self.corner + self.core**2
        degrees = np.diff(self.links.indptr)
        self._keys = np.repeat(np.arange(self.pivots), degrees) * size + self.links.indices
        cuts = np.union1d(self.bounds, np.flatnonzero(np.diff(degrees)) + 1)
        self.runs = list(map(self._run, cuts[:-1], cuts[1:]))

    def places(self, rows: ndarray, columns: ndarray) -> ndarray:
        """Of entries on the pattern. An entry and its mirror image share one."""
        one, other = self.rank[rows], self.rank[columns]
        return self._places(np.minimum(one, other), np.maximum(one, other))

    def factor(self, numbers: ndarray) -> Factor | None:
        """In place. None unless the matrix is positive definite."""
        for run in self.runs:
            pivots = numbers[run.pivots, None]
            if not (pivots > 0).all():
                return None
            links = numbers[run.links].reshape(len(pivots), run.degree)
            first, second, _ = _pairs(run.degree)
            updates = links.take(first, 1)
            links /= pivots
            updates *= links.take(second, 1)
            np.subtract.at(numbers, run.pairs.ravel(), updates.ravel())
        lower = self.core_of(numbers)
        if self.core and lapack.dpotrf(lower, lower=True, overwrite_a=True, clean=False)[1]:
            return None
        found = Factor(self, numbers)
        return found if np.isfinite(found.logdet) else None

    def core_of(self, numbers: ndarray) -> ndarray:
        """A view in LAPACK's order, of which the lower triangle counts."""
        return numbers[self.corner :].reshape(self.core, self.core).T

    def _places(self, early: ndarray, late: ndarray) -> ndarray:
        places = early * self.core + late + (self.corner - self.pivots * (self.core + 1))
        outside = early < self.pivots
        early, late = early[outside], late[outside]
        linked = self.pivots + np.searchsorted(self._keys, early * self.size + late)
        places[outside] = np.where(early == late, early, linked)
        return places

    def _run(self, start: int, end: int) -> _Run:
        begin, stop = self.links.indptr[[start, end]]
        neighbours = self.links.indices[begin:stop].astype(np.int64).reshape(end - start, -1)
        first, second, _ = _pairs(neighbours.shape[1])
        pairs = self._places(neighbours.take(first, 1), neighbours.take(second, 1))
        links = slice(self.pivots + begin, self.pivots + stop)
        return _Run(slice(start, end), links, neighbours.shape[1], pairs)


class Factor:
    """Of a matrix A. Vectors are (size,) or (size, K)."""

    def __init__(self, plan: Plan, numbers: ndarray) -> None:
        self.plan, self.numbers = plan, numbers
        self.pivots = numbers[: plan.pivots]
        self.lower = plan.core_of(numbers)
        self.logdet = float(np.log(self.pivots).sum() + 2 * np.log(self.lower.diagonal()).sum())

    def solve(self, vectors: ndarray) -> ndarray:
        moved = vectors[self.plan.order]
        for own, links in self._levels:
            moved -= links.T @ moved[own]
        count = self.plan.pivots
        moved[:count] = (moved[:count].T / self.pivots).T
        moved[count:] = solve_triangular(self.lower, moved[count:], lower=True, check_finite=False)
        return self._back(moved)

    def colour(self, noise: ndarray) -> ndarray:
        """R·noise, where RRᵀ = A⁻¹."""
        moved = np.array(noise, order="C")
        count = self.plan.pivots
        moved[:count] = (moved[:count].T / np.sqrt(self.pivots)).T
        return self._back(moved)

    @cached_property
    def inverse(self) -> ndarray:
        """A⁻¹, at the plan's `places`."""
        numbers = self.numbers.copy()
        if self.plan.core:
            lapack.dpotri(self.plan.core_of(numbers), lower=True, overwrite_c=True)
        for run in reversed(self.plan.runs):
            links = self.numbers[run.links].reshape(len(run.pairs), run.degree)
            around = numbers.take(run.pairs).take(_pairs(run.degree)[2], 1)
            pulled = np.einsum("mij,mj->mi", around, links)
            numbers[run.links] = -pulled.ravel()
            numbers[run.pivots] = 1 / self.pivots[run.pivots] + (pulled * links).sum(1)
        return numbers

    def _back(self, moved: ndarray) -> ndarray:
        core = slice(self.plan.pivots, None)
        moved[core] = solve_triangular(self.lower, moved[core], 1, lower=True, check_finite=False)
        for own, links in reversed(self._levels):
            moved[own] -= links @ moved
        return moved[self.plan.rank]

    @cached_property
    def _levels(self) -> list[tuple[slice, sparse.csr_array]]:
        plan = self.plan
        parts = self.numbers[plan.pivots : plan.corner], plan.links.indices, plan.links.indptr
        links = sparse.csr_array(parts, plan.links.shape)
        return [(own, links[own]) for own in map(slice, plan.bounds[:-1], plan.bounds[1:])]


@lru_cache(256)
def _pairs(count: int) -> tuple[ndarray, ndarray, ndarray]:
    """The two members of each pair, and each one's number as a symmetric matrix."""
    first, second = np.triu_indices(count)
    numbers = np.zeros((count, count), int)
    numbers[first, second] = numbers[second, first] = np.arange(len(first))
    return first, second, numbers


def _levels(graph: sparse.csr_array) -> tuple[list[tuple[ndarray, sparse.csr_array]], ndarray]:
    """Each level's pivots, by degree, with their links to all that is left; and the core."""
    size = graph.shape[0]
    left = np.arange(size)
    levels = []
    room = _MOST_PAIRS
    while len(left) > _SMALL_CORE:
        degrees = np.diff(graph.indptr).astype(np.int64) - 1
        pivots = _pivots(graph, degrees)
        pairs = (degrees[pivots] ** 2).sum() / 2
        # LAPACK does about 500 operations in the time of one that needs an index.
        saved = len(left) ** 3 - (len(left) - len(pivots)) ** 3
        if saved < 500 * (pairs + graph.nnz / 2) or (room := room - pairs) < 0:
            break
        rest = np.setdiff1d(np.arange(len(left)), pivots, assume_unique=True)
        links = graph[pivots][:, rest]
        whole = sparse.csr_array(
            (links.data, left[rest][links.indices], links.indptr), (len(pivots), size)
        )
        levels.append((left[pivots], whole))
        graph, left = graph[rest][:, rest] + (links.T.tocsr() @ links), left[rest]
    return levels, left


def _pivots(graph: sparse.csr_array, degrees: ndarray) -> ndarray:
    """By degree. One whose neighbours have high degrees is preferred: they would stay anyway."""
    few = np.flatnonzero(degrees <= min(len(degrees) / 6, 4 * np.median(degrees), 400))
    chosen = apart(graph, few, degrees * (degrees + 1) / (graph @ degrees + 1))
    return chosen[np.argsort(degrees[chosen], kind="stable")]


def apart(graph: sparse.csr_array, among: ndarray, costs: ndarray) -> ndarray:
    """Nodes of which no two touch, the cheapest first (Luby, 1986). Each must touch itself."""
    shuffled = np.random.default_rng(0).random(len(among))
    priority = np.lexsort([shuffled, costs[among]]).argsort().astype(float)
    graph = graph[among][:, among]
    chosen = np.zeros(len(among), bool)
    while (waiting := priority < np.inf).any():
        lowest = np.minimum.reduceat(priority[graph.indices], graph.indptr[:-1])
        chosen |= waiting & (priority == lowest)
        priority[graph @ chosen] = np.inf
    return among[chosen]
