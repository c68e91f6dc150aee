"""Standardising with the first task's mean and sd, whatever later tasks bring."""

import numpy as np
import pandas as pd

from bayes_cl.errors import warn

FAR = 30  # sds from the mean


class Scaling:
    """Each column's mean and sd: NaN until a task's training rows give it, and fixed from then."""

    def __init__(self, training: np.ndarray, indicators: list[bool] | bool = False) -> None:
        self.mean = np.where(indicators, 0, np.nan)
        self.sd = np.where(indicators, 1, np.nan)
        # An sd counts as none if it is rounding, or nothing beside the range of all tasks.
        rows = pd.DataFrame(training)
        self.least_sd = np.maximum(1e-14 * rows.abs().max(), 1e-6 * (rows.max() - rows.min()))

    def learn(self, x: np.ndarray) -> None:
        rows = pd.DataFrame(x)  # its means skip gaps
        mean = rows.mean().clip(rows.min(), rows.max())  # exact for a constant column
        self.mean = np.where(np.isnan(self.mean), mean, self.mean)
        sd = np.sqrt(((rows - self.mean) ** 2).mean())
        self.sd = np.where(np.isnan(self.sd) & (sd > self.least_sd), sd, self.sd)

    def apply(self, x: np.ndarray, scale: bool) -> np.ndarray:
        values = (x - self.mean) / self.sd if scale else np.where(np.isnan(x), self.mean, x)
        return np.where(np.isnan(values), 0, values)


def target_scaling(first: np.ndarray, training: np.ndarray) -> tuple[float, float]:
    """The mean and sd of the `first` task's targets, or a scale that suits all `training` ones."""
    mean = float(first.mean())
    if first.std() > Scaling(training).least_sd[0]:
        return mean, float(first.std())
    warn("the target is constant in the first task")
    reach = float(np.abs(training - mean).max())
    return mean, reach if reach > FAR * (size := abs(mean) or 1.0) else size


def warn_if_far(names: tuple[str, ...], scaled: np.ndarray) -> None:
    for name, sds in pd.Series(np.abs(scaled).max(0), names).nlargest(3).items():
        if sds > FAR:
            message = f"{name} lies up to {sds:.3g} sds from its mean in the first task"
            warn(f"{message}; check it, or take its logarithm")
