"""The streams of the benchmark: the gallery's posteriordb models, electricity and concrete."""

import functools
import sys
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import bayes_cl as bcl

sys.path.append(str(Path(__file__).parents[2] / "examples" / "gallery"))

import datasets
import in_numpyro
import in_pyro
from run import errors, summary

__all__ = ["errors", "summary"]

TARGETS = {
    "kidiq": "kid_score",
    "electricity": "y",
    "concrete": "y",
    "wells": "switched",
    "mixture": "y",
    "earnings": "earn",
    "kilpisjarvi": "y",
    "ar5": "y",
    "eight_schools": "y",
    "radon": "log_radon",
    "diamonds": "y",
}
BATCHES = 8
ELECTRICITY_BATCH = 1000
ELECTRICITY_BATCHES = 24


def logistic(x, y=None):
    alpha = numpyro.sample("alpha", dist.Normal(0, 5))
    beta = numpyro.sample("beta", dist.Normal(0, 2.5).expand([x.shape[1]]).to_event(1))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("obs", dist.Bernoulli(logits=alpha + x @ beta), obs=y)


def robust(x, y=None):
    alpha = numpyro.sample("alpha", dist.Normal(0, 1))
    beta = numpyro.sample("beta", dist.Normal(0, 1).expand([x.shape[1]]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("obs", dist.StudentT(4, alpha + x @ beta, sigma), obs=y)


def program(name):
    return {"electricity": logistic, "concrete": robust}.get(name) or getattr(in_numpyro, name)


def pyro_model(name):
    return bcl.from_pyro(getattr(in_pyro, name))


@functools.cache
def model(name):
    """One object for all the seeds, orders and schemes, which then share its compilations."""
    return bcl.from_numpyro(program(name))


@functools.cache
def load(name, folder, batches=ELECTRICITY_BATCHES):
    """The data by argument, and Stan's reference if there is one. Tables are standardised."""
    if name == "electricity":
        table = pd.read_csv(Path(folder, "tables", "electricity.csv"))
        rows = slice(batches * ELECTRICITY_BATCH)
        x = _standardised(table.drop(columns="class"))
        return {"x": x[rows], "y": table["class"].to_numpy(float)[rows]}, None
    if name == "concrete":
        table = pd.read_csv(Path(folder, "uci", "concrete.csv"))
        return {"x": _standardised(table.drop(columns="y")), "y": _standardised(table["y"])}, None
    return datasets.load(name, Path(folder, "posteriordb"))


def batches(name, data, order="file", count=None):
    if order == "sorted":
        rows = np.argsort(data[TARGETS[name]], kind="stable")
        data = {column: values[rows] for column, values in data.items()}
    usual = len(data["y"]) // ELECTRICITY_BATCH if name == "electricity" else BATCHES
    return list(datasets.batches(name, data, count or usual))


def _standardised(table):
    return ((table - table.mean()) / table.std()).to_numpy()
