"""How two posteriors differ, and how much of that Monte Carlo noise alone would show."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bayes_cl.diagnostics.auditing.beliefs import Array, Forecasts, Summary

Gaps = dict[str, Array]
RATIOS = ("sd_ratio", "prediction_sd_ratio")  # held as logarithms until they are reported
_LEVELS = (np.arange(128) + 0.5) / 128


class Row(NamedTuple):
    metric: str
    subject: str
    value: float
    noise_floor: float


@np.errstate(all="ignore")
def gaps(found: Summary, expected: Summary, parameters: bool) -> Gaps:
    """Each metric of `found` against `expected`; zero if they agree.

    Those of the weights only if `parameters`.
    """
    has_rows = expected.forecast.mean.size
    result = _prediction_gaps(found.forecast, expected.forecast) if has_rows else {}
    if parameters:
        sd = spread(expected.values)
        result |= {
            "mean_error": (found.values.mean(0) - expected.values.mean(0)) / sd,
            "sd_ratio": np.log(found.values.std(0) / sd),
            "correlation_error": correlation(found.values) - correlation(expected.values),
            "distance": distance(found.theta, expected.theta, expected.theta),
        }
    return result


def spread(draws: Array) -> Array:
    """Each column's sd.

    A constant, such as the corner of a correlation matrix, gets NaN and is then left out.
    """
    sd = draws.std(0)
    return np.where(sd > 1e-12 * np.abs(draws[0]), sd, np.nan)


def correlation(draws: Array) -> Array:
    centred = draws - draws.mean(0)
    sd = spread(draws)
    matrix = np.nan_to_num(centred.T @ centred / len(draws) / np.outer(sd, sd))
    np.fill_diagonal(matrix, 1)
    return matrix


def distance(one: Array, other: Array, units: Array) -> Array:
    """The largest 1-D Wasserstein distance along a parameter or a principal axis of `units`.

    It is measured in the sds of `units`.

    It sees shifts, widths, correlations and shapes, and one bad direction is not diluted by many
    good ones.
    """
    variances, vectors = np.linalg.eigh(correlation(units))
    axes = np.concatenate(
        [np.eye(len(vectors)), vectors.T / np.sqrt(variances.clip(1e-14))[:, None]]
    ) / units.std(0)

    def quantiles(draws: Array) -> Array:
        projected = axes @ draws.T
        projected.sort()
        return projected[:, (_LEVELS * len(draws)).astype(int)]

    return np.abs(quantiles(one) - quantiles(other)).mean(1).max()


def hellinger(one: Forecasts, other: Forecasts) -> Array:
    """The root mean square over rows of the Hellinger distance.

    It is between class probabilities, or else between Gaussians with the predictive moments.
    """
    if one.probs.size:
        return np.sqrt(np.square(np.sqrt(one.probs) - np.sqrt(other.probs)).sum() / 2)
    first, second = (_model_variance(forecast) + forecast.noise for forecast in (one, other))
    total = first + second
    log_overlap = np.log1p(-(((first - second) / total) ** 2)) / 4 - (
        one.mean - other.mean
    ) ** 2 / (4 * total)
    return np.sqrt(-np.expm1(log_overlap).mean())


def _model_variance(forecast: Forecasts) -> Array:
    return (forecast.square - forecast.mean**2).clip(0)


def _prediction_gaps(found: Forecasts, expected: Forecasts) -> Gaps:
    variance = _model_variance(expected)
    # Rows that no parameter affects have no sd to measure in.
    unsure = variance > 1e-13 * expected.square
    total = variance[unsure].sum()
    return {
        "prediction_distance": hellinger(found, expected),
        "prediction_error": np.sqrt(np.square(found.mean - expected.mean)[unsure].sum() / total),
        "prediction_sd_ratio": np.log(_model_variance(found)[unsure].sum() / total) / 2,
    }


def floor(replicates: Iterable[Gaps]) -> Gaps:
    """The mean size of each metric under noise alone, plus 3 sds: about its 99th percentile."""
    replicates = list(replicates)
    sizes = {name: np.abs([replicate[name] for replicate in replicates]) for name in replicates[0]}
    # Only the worst pair is reported, so its floor is that of the worst.
    if "correlation_error" in sizes:
        sizes["correlation_error"] = sizes["correlation_error"].max((1, 2))
    return {name: size.mean(0) + 3 * size.std(0) for name, size in sizes.items()}


def rows(found: Gaps, floors: Sequence[Gaps], least: float, names: Sequence[str]) -> list[Row]:
    """`found` as it is reported.

    Independent floors add in squares, with `least` for rounding error.
    """
    result = []
    for metric, values in found.items():
        noise = np.sqrt(sum((part[metric] ** 2 for part in floors), least**2))
        subjects = names if np.ndim(values) else [""]
        if metric == "correlation_error":
            if len(names) == 1:
                continue
            first, second = np.triu_indices(len(names), 1)
            worst = np.abs(values[first, second]).argmax()
            values = values[first[worst], second[worst]]
            subjects = [f"{names[first[worst]]} and {names[second[worst]]}"]
        values = np.exp(values) if metric in RATIOS else values
        result += [
            Row(metric, subject, float(value), float(bound))
            for subject, value, bound in zip(
                subjects, *np.broadcast_arrays(np.atleast_1d(values), noise), strict=True
            )
            if not np.isnan(value)
        ]
    return result
