"""Simulation-based calibration (Talts et al., 2018) of a logistic model on drifting streams."""

import numpy as np
import streams
from scipy import special, stats

import bayes_cl as bcl

SLOPES = 2
ROWS = 60  # in a batch
BUDGET = 60  # so that every update but the first must reduce its rows
DRAWS = 99
BINS = 10
SCHEME = bcl.NUTS(chains=2, draws=250)


def ranks(seed):
    """The rank of each true value among a stream's last draws, and the coreset's last error."""
    random = np.random.default_rng(seed)
    truth = random.normal(0, [5, *[2.5] * SLOPES])
    coreset = bcl.coresets.Weighted(budget=BUDGET)
    learner = bcl.Learner(streams.model("electricity"), SCHEME, coreset, seed, check=False)
    for drift in np.linspace(-1, 1, streams.BATCHES):
        x = random.normal(drift, 1, (ROWS, SLOPES))
        y = random.random(ROWS) < special.expit(truth[0] + x @ truth[1:])
        learner.update(x=x, y=y.astype(float))
    draws = learner.sample(DRAWS)
    values = np.column_stack([draws["alpha"], draws["beta"]])
    details = learner.history[-1].details
    return {
        "ranks": (values < truth).sum(0).tolist(),
        "error": float(np.hypot(details["coreset_error"], details["coreset_inherited_error"])),
    }


def uniformity(every):
    """For each parameter, the p-value of χ² over equal bins of the ranks."""
    bins = np.array([one["ranks"] for one in every]) * BINS // (DRAWS + 1)
    return [stats.chisquare(np.bincount(own, minlength=BINS)).pvalue for own in bins.T]
