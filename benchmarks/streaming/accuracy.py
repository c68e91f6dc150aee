"""Each stream under each scheme, against NUTS on all its rows."""

import time

import jax
import pandas as pd
import streams
from numpyro.infer import MCMC, NUTS
from streams import errors, summary

import bayes_cl as bcl

ARMS = {
    "auto": {},
    "auto mixed": {"retractable": 0},  # no batch is kept apart, so the thinning has more to do
    "Gaussian recipe": {"scheme": bcl.NUTS(keep_data=False)},
    "VCL": {"scheme": bcl.VCL(covariance="full")},
    "Laplace": {"scheme": bcl.Laplace()},
}
# The batches after which the picture has a point.
MARKS = {"electricity": (1, 2, 4, 8, 16, 24), "concrete": tuple(range(1, 9))}


def reference(name, folder):
    """Stan's means and sds, or else those of NumPyro's own NUTS."""
    data, stan = streams.load(name, folder)
    if stan is not None:
        return stan[["mean", "sd"]].to_dict()
    [arguments] = streams.batches(name, data, count=1)
    sampler = NUTS(streams.program(name), dense_mass=name != "radon")
    draws = 5000 if name == "electricity" else 20_000
    mcmc = MCMC(sampler, num_warmup=500, num_samples=draws, progress_bar=False)
    with jax.enable_x64():
        mcmc.run(jax.random.key(0), **arguments)
        return summary(mcmc.get_samples()).to_dict()


def refits(name, folder):
    """The means and sds after each of the marks but the last, by NUTS on all the rows so far."""
    data, _ = streams.load(name, folder)
    ends = pd.Series([len(batch["y"]) for batch in streams.batches(name, data)]).cumsum()
    learner = bcl.Learner(streams.model(name), bcl.NUTS(), seed=100, check=False)
    found = {}
    for mark in MARKS[name][:-1]:
        rows = slice(learner.stored, ends[mark - 1])
        learner.update({column: values[rows] for column, values in data.items()})
        found[mark] = summary(learner.sample(20_000)).to_dict()
    return found


def stream(name, order, arm, seed, folder, truth):
    """The worst errors at the end, and each update's warnings, means and sds."""
    learner = bcl.Learner(streams.model(name), seed=seed, check="auto" in arm, **ARMS[arm])
    began = time.process_time()
    along = {}
    try:
        for batch in streams.batches(name, streams.load(name, folder)[0], order):
            learner.update(batch)
            if order == "file" and len(learner.history) in MARKS.get(name, ()):
                along[len(learner.history)] = summary(learner.sample(8000)).to_dict()
    except bcl.InputError as error:
        return {"mean": None, "sd": None, "refused": str(error)}
    mean, sd = errors(learner.sample(8000), pd.DataFrame(truth))
    return {
        "mean": mean,
        "sd": sd,
        "stored": max(info.stored for info in learner.history),
        "warnings": [info.warnings for info in learner.history],
        "details": [info.details for info in learner.history] if arm == "auto" else [],
        "along": along,
        "seconds": time.process_time() - began,
    }
