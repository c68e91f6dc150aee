"""Scores of predictions on held-out rows, and of a task × task matrix of such scores."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bayes_cl.arguments import read_labels

if TYPE_CHECKING:
    from bayes_cl.models.prediction import Prediction

Array = NDArray[np.float64]

BINS = 15


def score(prediction: Prediction, y: Any) -> tuple[dict[str, float], Array]:
    """The metrics that suit the prediction, and its calibration bins. `nll` is in nats a row."""
    nll = -float(prediction.log_prob(y).double().mean())
    if prediction.probs is None:
        mean = prediction.mean.cpu().numpy()
        std = prediction.std.cpu().numpy()
        return {"rmse": rmse(mean, y), "nll": nll}, interval_bins(mean, std, y)
    probs = prediction.probs.cpu().numpy()
    if prediction.classes and prediction.classes != list(range(probs.shape[-1])):
        places, labels = read_labels(y)  # classes that arrived have their columns in that order
        y = np.array([prediction.classes.index(label) for label in labels])[places.numpy()]
    return {"accuracy": accuracy(probs, y), "nll": nll, "ece": ece(probs, y)}, confidence_bins(
        probs, y
    )


def accuracy(probs: ArrayLike, y: ArrayLike) -> float:
    """The fraction of rows whose most probable class, along the last axis of `probs`, is `y`."""
    return float(np.mean(np.asarray(probs).argmax(-1).ravel() == _flat(y)))


def rmse(mean: ArrayLike, y: ArrayLike) -> float:
    return math.sqrt(np.mean((_flat(mean) - _flat(y)) ** 2))


def ece(probs: ArrayLike, y: ArrayLike, bins: int = BINS) -> float:
    """Expected calibration error of the top label (Guo et al., 2017).

    ECE = Σ_b (n_b / N) · |accuracy_b − confidence_b|
    """
    rows, expected, observed = confidence_bins(probs, y, bins).T
    return float(np.abs(observed - expected).sum() / rows.sum())


def auroc(inside: ArrayLike, outside: ArrayLike) -> float:
    """The chance that a row from outside has a higher score than one from inside; ties count ½."""
    from scipy.stats import mannwhitneyu

    inside, outside = _flat(inside), _flat(outside)
    return float(mannwhitneyu(outside, inside).statistic) / (len(inside) * len(outside))


def confidence_bins(probs: ArrayLike, y: ArrayLike, bins: int = BINS) -> Array:
    """(bins, 3): each bin's rows, and how many of them should be and are right.

    Bin b holds the confidences in (b/bins, (b+1)/bins].

    These are sums, so the bins of several tasks or seeds add.
    """
    probs = np.asarray(probs)
    confidence = _flat(probs.max(-1))
    right = probs.argmax(-1).ravel() == _flat(y)
    index = np.clip(np.ceil(confidence * bins).astype(int) - 1, 0, bins - 1)
    return np.stack([np.bincount(index, weights, bins) for weights in (None, confidence, right)], 1)


def interval_bins(mean: ArrayLike, std: ArrayLike, y: ArrayLike) -> Array:
    """(9, 3): the rows, and how many should be and are inside each interval.

    The intervals are a normal's central 10%, …, 90%.
    """
    from scipy.special import ndtri

    levels = np.arange(1, 10) / 10
    gaps = np.abs(_flat(y) - _flat(mean))
    inside = gaps[:, None] <= _flat(std)[:, None] * ndtri((1 + levels) / 2)
    return np.stack([np.full(9, len(gaps)), len(gaps) * levels, inside.sum(0)], 1)


def forgetting(matrix: ArrayLike) -> float:
    """mean over j < T of [max over j ≤ i < T of R_ij] − R_Tj (Chaudhry et al., 2018).

    R_ij is the score on task j after task i, higher being better, and T is the last task. NaN for
    one task.
    """
    scores = np.asarray(matrix, float)
    drops = [scores[task:-1, task].max() - scores[-1, task] for task in range(len(scores) - 1)]
    return float(np.mean(drops)) if drops else math.nan


def backward_transfer(matrix: ArrayLike) -> float:
    """mean over j < T of R_Tj − R_jj (Lopez-Paz and Ranzato, 2017). NaN for one task."""
    scores = np.asarray(matrix, float)
    return float(np.mean((scores[-1] - scores.diagonal())[:-1])) if len(scores) > 1 else math.nan


def _flat(values: ArrayLike) -> Array:
    return np.asarray(values).astype(float).ravel()
