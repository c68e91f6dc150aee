"""All that differs between ArviZ 0.23 and 1.x. No other file asks which one is installed."""

from __future__ import annotations

import functools
import math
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


def pareto_k(log_ratios: ArrayLike) -> float:
    """k̂ of S importance ratios log p(θₛ) − log q(θₛ), with θₛ ~ q (Vehtari et al., 2024).

    Above 0.7, q misses mass that p has. Ratios without a tail, as when q is p, give −∞.
    """
    ratios = np.nan_to_num(
        np.asarray(log_ratios, float).ravel(), nan=-np.inf, posinf=np.inf, neginf=-np.inf
    )
    if not np.isfinite(ratios.max()):
        return math.inf
    ratios = np.maximum(ratios - ratios.max(), -700)  # exp must not underflow
    tail = math.ceil(min(len(ratios) / 5, 3 * math.sqrt(len(ratios))))
    # What is left is rounding error, to which any k̂ might be fitted.
    if np.sort(ratios)[-tail - 1] > -1e-2:
        return -math.inf
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if _is_old():
            k = float(arviz().psislw(ratios)[1])
        else:
            from arviz_stats.base import array_stats

            # This one takes log-likelihoods, and negates them.
            k = float(array_stats.psislw(-ratios)[1])
    return math.inf if math.isnan(k) else k


def density(draws: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """ArviZ's kernel density estimate of a vector of draws: a grid, and the density on it."""
    if _is_old():
        return arviz().kde(np.asarray(draws, float))
    from arviz_stats.base import array_stats

    return array_stats.kde(np.asarray(draws, float))[:2]
