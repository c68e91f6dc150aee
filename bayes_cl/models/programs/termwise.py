"""The derivatives of each term of a program's density, from which a sparse Hessian is put together.

The terms f are each latent entry's share of the log prior, and then each row's log-likelihood.
Points are flat vectors, directions are (D, size), and all arrays are NumPy's, in float64.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from numpy import ndarray

from bayes_cl.models.programs.evaluation import Evaluation
from bayes_cl.models.programs.run import Array


class Bends(NamedTuple):
    """The terms to second order.

    Attributes:
        gradient: of their weighted sum.
        bends: (pairs, terms), uᵀ∇²f v for the pairs of directions in the order of `triu_indices`.
        pull: from weights of that shape, the gradient of the weighted sum of `bends`; once.
    """

    terms: ndarray
    gradient: ndarray
    bends: ndarray
    pull: Callable[[ndarray], ndarray]


class Termwise(Protocol):
    """One program on some rows, in its own engine."""

    def terms(self, at: ndarray) -> ndarray: ...

    def gradient(self, at: ndarray, weights: ndarray) -> ndarray:
        """Of Σ w·f."""

    def slopes(self, at: ndarray, directions: ndarray) -> ndarray:
        """(D, terms): ∇f·v."""

    def products(self, at: ndarray, weights: ndarray, directions: ndarray) -> ndarray:
        """(D, size): ∇²(Σ w·f) v."""

    def bends(self, at: ndarray, weights: ndarray, directions: ndarray) -> Bends: ...


def every_term(evaluation: Evaluation) -> Array:
    evaluation.first = evaluation.runs[0]  # one run serves both
    return evaluation.kind.xp.concatenate([evaluation.log_priors(), evaluation.log_likelihood()])
