"""A log density as a sum of pieces, each with a sparse Hessian among the effects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy import ndarray

from bayes_cl.engines.hierarchy.pattern import Lane, Pattern
from bayes_cl.models.programs.termwise import Termwise


class Local(NamedTuple):
    """A piece around a point. H is minus its Hessian.

    Attributes:
        entries: of H among the effects, at the piece's `ends`. Those at one place add up.
        pull: from a weight for each of them, the gradient of their weighted sum.
    """

    value: float
    gradient: ndarray
    entries: ndarray
    pull: Callable[[ndarray], ndarray]


class Piece(Protocol):
    @property
    def ends(self) -> tuple[ndarray, ndarray]:
        """The rows and the columns of its entries. One off the diagonal stands for two."""

    def value(self, at: ndarray) -> float: ...

    def expand(self, at: ndarray) -> Local: ...

    def products(self, at: ndarray, directions: ndarray) -> ndarray:
        """H·v for each direction (D, size)."""


@dataclass(frozen=True, eq=False)
class Run:
    """The program on one task: Σ w·f over its declared priors and its rows.

    Attributes:
        places: where its own flat vector lies in the whole one.
    """

    termwise: Termwise
    places: ndarray
    weights: ndarray
    pattern: Pattern

    @property
    def ends(self) -> tuple[ndarray, ndarray]:
        return self.places[self.pattern.rows], self.places[self.pattern.columns]

    @property
    def likelihood(self) -> Run:
        is_row = np.arange(len(self.weights)) >= len(self.places)
        return replace(self, weights=self.weights * is_row)

    def terms(self, at: ndarray) -> ndarray:
        return self._weighted(self.termwise.terms(at[self.places]))

    def value(self, at: ndarray) -> float:
        return float(self.terms(at).sum())

    def gradient(self, at: ndarray) -> ndarray:
        return self._whole(self.termwise.gradient(at[self.places], self.weights), at)

    def expand(self, at: ndarray) -> Local:
        own = self.termwise.bends(at[self.places], self.weights, self.pattern.directions)
        spread = self.pattern.spread

        def pull(weights: ndarray) -> ndarray:
            shares = (spread.T @ weights).reshape(own.bends.shape)
            return self._whole(own.pull(-self.weights * shares), at)

        entries = np.atleast_1d(spread @ -self._weighted(own.bends).ravel())
        value = float(self._weighted(own.terms).sum())
        return Local(value, self._whole(own.gradient, at), entries, pull)

    def products(self, at: ndarray, directions: ndarray) -> ndarray:
        own = self.termwise.products(at[self.places], self.weights, directions[:, self.places])
        return self._whole(-own, directions)

    def saddles(self, at: ndarray) -> list[Lane]:
        """Two lanes in which the terms are saddles, as when one effect scales the other; or none.

        A term that is concave, or that reads the effects through one linear predictor, is none.
        """
        lanes = [lane for lane in self.pattern.lanes for _ in range(lane.width)]
        if len(lanes) < 2:
            return []
        bends = self.termwise.bends(at[self.places], self.weights, self.pattern.directions).bends
        pairs = zip(*np.triu_indices(len(lanes)), strict=True)
        each = dict(zip(pairs, self._weighted(bends), strict=True))
        for (one, other), across in each.items():
            along = each[one, one] * each[other, other]
            is_saddle = (0.99 * across**2 > along) & (across**2 > -0.01 * along) & (across != 0)
            if is_saddle.sum() > 0.05 * np.count_nonzero(across):
                return [lanes[one], lanes[other]]
        return []

    def _weighted(self, terms: ndarray) -> ndarray:
        return np.where(self.weights != 0, terms, 0) * self.weights

    def _whole(self, own: ndarray, like: ndarray) -> ndarray:
        whole = np.zeros_like(like)
        whole[..., self.places] = own
        return whole


class Sum:
    """Several pieces as one."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces
        ends = [piece.ends for piece in pieces]
        rows, columns = map(np.concatenate, zip(*ends, strict=True))
        self.ends = rows, columns
        self._cuts = np.cumsum([len(own) for own, _ in ends])[:-1]

    def value(self, at: ndarray) -> float:
        return sum(piece.value(at) for piece in self.pieces)

    def expand(self, at: ndarray) -> Local:
        values, gradients, entries, pulls = zip(
            *(piece.expand(at) for piece in self.pieces), strict=True
        )

        def pull(weights: ndarray) -> ndarray:
            parts = zip(pulls, np.split(weights, self._cuts), strict=True)
            return np.sum([own(part) for own, part in parts], 0)

        return Local(sum(values), np.sum(gradients, 0), np.concatenate(entries), pull)

    def products(self, at: ndarray, directions: ndarray) -> ndarray:
        if not len(directions):
            return directions
        return np.sum([piece.products(at, directions) for piece in self.pieces], 0)


def diagonal(piece: Piece, local: Local) -> ndarray:
    """(size,): that of H along the effects."""
    rows, columns = piece.ends
    return np.bincount(rows, local.entries * (rows == columns), len(local.gradient))


def units(entries: ndarray, size: int) -> ndarray:
    """(len(entries), size): the directions along these entries."""
    return (entries[:, None] == np.arange(size)).astype(float)
