"""Data for the gallery's models, as their arguments by name.

Nine of the models come from posteriordb (Magnusson, Bürkner, Vehtari and others). Given a folder
with their tables, these are read; all else is simulated, in the same shape and like units.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

SIZES = {"n_counties": "county", "J": "school"}  # each sizes the plate that a column indexes


def load(model, folder=None):
    """{argument: array}, and the reference's means and sds if the folder has them."""
    name = model.removesuffix("_centred")
    path = Path(folder or "", f"{name.replace('_', '-')}.csv")
    if folder is None or not path.exists():
        return globals()[f"_{name}"](np.random.default_rng(0)), None
    table = pd.read_csv(path)
    data = {column: table[column].to_numpy() for column in table}
    for matrix in ("x", "lag"):
        if columns := [column for column in table if column.removeprefix(matrix).isdigit()]:
            data = {matrix: table[columns].to_numpy(), "y": data["y"]}
    if "dist" in data:
        data["dist_100"] = data.pop("dist") / 100
    data = {key: one if key in SIZES.values() else one.astype(float) for key, one in data.items()}
    reference = path.with_name(f"{path.stem}-reference.csv")
    return data, pd.read_csv(reference, index_col=0) if reference.exists() else None


def batches(model, data, count):
    """`count` batches in file order. Each has the number of groups that have arrived by then."""
    total = len(next(iter(data.values())))
    for rows in np.array_split(np.arange(total), count):
        batch = {name: values[rows] for name, values in data.items()}
        for size, column in SIZES.items():
            if column in data:
                batch[size] = int(data[column][: rows[-1] + 1].max()) + 1
        yield batch | ({"N": len(rows)} if model == "kilpisjarvi" else {})


def _kidiq(random):
    iq = random.normal(100, 15, 120)
    return {"mom_iq": iq, "kid_score": random.normal(26 + 0.6 * iq, 18)}


def _earnings(random):
    height = random.normal(67, 4, 120).round()
    return {"height": height, "earn": random.normal(-61_000 + 1_260 * height, 19_000)}


def _kilpisjarvi(random):
    x = np.arange(3952.0, 4014)
    return {"x": x, "y": random.normal(-60 + 0.0175 * x, 1.1)}


def _diamonds(random):
    x = random.normal(size=(200, 1)) + 0.1 * random.normal(size=(200, 6))
    return {"x": x, "y": random.normal(7.8 + x @ random.normal(size=6), 0.12)}


def _ar5(random):
    series = list(random.normal(0, 0.15, 5))
    for _ in range(160):
        series.append(random.normal(np.dot(series[-5:], [-0.3, 0, 0.1, 0.4, 0.7]), 0.15))
    windows = np.lib.stride_tricks.sliding_window_view(series, 6)
    return {"lag": windows[:, -2::-1].copy(), "y": windows[:, -1].copy()}


def _mixture(random):
    return {"y": random.normal(np.where(random.random(200) < 0.6, -2.7, 2.9), 1)}


def _eight_schools(random):
    sigma = random.uniform(9, 18, 8)
    return {"school": np.arange(8), "sigma": sigma, "y": random.normal(5, np.hypot(sigma, 5))}


def _radon(random):
    county = np.sort(random.integers(12, size=200))
    floor = (random.random(200) < 0.2).astype(float)
    level = random.normal(1.5, 0.6, 12)[county] - 0.7 * floor
    return {"county": county, "floor": floor, "log_radon": random.normal(level, 0.7)}


def _wells(random):
    data = {name: random.gamma(2, 0.5, 240) for name in ("dist_100", "arsenic")}
    data["educ"] = random.integers(12, size=240).astype(float)
    data["assoc"] = random.integers(2, size=240).astype(float)
    chance = expit(0.5 * data["arsenic"] - 0.9 * data["dist_100"])
    return data | {"switched": (random.random(240) < chance).astype(float)}


def _claims(random):
    age = random.normal(size=200)
    exposure = random.uniform(0.2, 3, 200)
    return {"age": age, "exposure": exposure, "count": random.poisson(exposure * np.exp(age / 2))}


def _survival(random):
    treated = random.integers(2, size=200).astype(float)
    time = random.exponential(np.exp(0.7 * treated))
    return {"treated": treated, "censored": time > 2, "time": np.minimum(time, 2)}


def _two_outcomes(random):
    dose = random.normal(size=200)
    weighed = random.random(200) < 0.7
    weight = np.where(weighed, random.normal(1 + 0.8 * dose, 0.5), np.nan)
    recovered = (random.random(200) < expit(0.8 * dose)).astype(int)
    return {"dose": dose, "weighed": weighed, "weight": weight, "recovered": recovered}


def _correlations(random):
    covariance = [[1, 0.9, -0.3], [0.9, 2, 0], [-0.3, 0, 0.5]]
    return {"data": random.multivariate_normal(np.zeros(3), covariance, 120)}


def _ratings(random):
    quality = random.normal(size=200)
    return {"quality": quality, "stars": np.digitize(random.logistic(quality), [-1, 0.3, 1.5])}


def _die(random):
    return {"rolls": random.choice(6, 120, p=[0.1, 0.1, 0.15, 0.15, 0.2, 0.3])}
