"""All that differs between ArviZ 0.23 and 1.x. No other file asks which one is installed."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


@functools.cache
def arviz() -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*ArviZ is undergoing", FutureWarning)
        import arviz

    return arviz


def _is_old() -> bool:
    return arviz().__version__.startswith("0.")


def assemble(groups: Mapping[str, Any]) -> Any:
    """Named xarray datasets as an `InferenceData` (0.23) or a `DataTree` (1.x)."""
    import xarray

    return arviz().InferenceData(**groups) if _is_old() else xarray.DataTree.from_dict(dict(groups))


def density(draws: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """ArviZ's kernel density estimate of a vector of draws: a grid, and the density on it."""
    if _is_old():
        return arviz().kde(np.asarray(draws, float))
    from arviz_stats.base import array_stats

    return array_stats.kde(np.asarray(draws, float))[:2]
