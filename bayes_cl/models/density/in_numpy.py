"""A loop over a few values in NumPy, whose operations start several times sooner than torch's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.linalg.lapack import dpotrf, dtrtrs
from torch import Tensor

from bayes_cl.models.density.engine import TORCH, Array, Expansion, LogDensity


def _cholesky(matrix: Array) -> Array:
    lower, failed = dpotrf(matrix, lower=True)
    return lower * np.nan if failed else lower


NUMPY = TORCH._replace(
    xp=np,
    array=lambda values, like: np.asarray(values, like.dtype),
    cast=lambda array, like: array.astype(like.dtype, copy=False),
    cholesky=_cholesky,
    solve_upper=lambda upper, right: dtrtrs(upper, right)[0],
    logsumexp=np.logaddexp.reduce,
)


class InNumPy:
    """A `LogDensity` of tensors as one of NumPy's arrays."""

    engine = NUMPY

    def __init__(self, density: LogDensity) -> None:
        self.density = density

    def run(self, loop: Callable[..., Any], *arguments: Any) -> Any:
        """As `Density.run`."""
        with np.errstate(all="ignore"):
            return _as_tensors(loop(self, *map(_as_array, arguments)))

    def log_prob(self, flat: Array) -> Array:
        return _as_array(self.density.log_prob(torch.from_numpy(flat)))

    def value_and_grad(self, flat: Array) -> tuple[Array, Array]:
        value, gradient = self.density.value_and_grad(torch.from_numpy(flat))
        return _as_array(value), _as_array(gradient)

    def expand(self, at: Array) -> Expansion:
        return Expansion(*map(_as_array, self.density.expand(torch.from_numpy(at))))

    def curvature_slope(self, at: Array, directions: Array) -> Array:
        return _as_array(self.density.curvature_slope(*map(torch.from_numpy, (at, directions))))


def _as_array(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, Tensor) else value


def _as_tensors(tree: Any) -> Any:
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)(map(_as_tensors, tree))
    return torch.from_numpy(np.asarray(tree))
