"""Data for the gallery's models, as their arguments by name.

Nine of the models come from posteriordb (Magnusson, Bürkner, Vehtari and others). Given a folder
with their tables, these are read; all else is simulated, in the same shape and like units.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

SIZES = {"n_counties": "county", "J": "school"}  # each sizes the plate that a column indexes
CONSTANTS = ["annotator"]  # arrays that are no rows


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
    for index in range(count):
        parts = {name: np.array_split(values, count) for name, values in data.items()}
        batch = {name: data[name] if name in CONSTANTS else parts[name][index] for name in data}
        for size, column in SIZES.items():
            if column in data:
                batch[size] = int(np.concatenate(parts[column][: index + 1]).max()) + 1
        yield batch | ({"N": len(batch["x"])} if model == "kilpisjarvi" else {})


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


def _gaussian_process(random):
    x = random.uniform(0, 8, 40)
    return {"x": x, "y": random.normal(np.sin(x), 0.3)}


def _adstock(random):
    spend = random.exponential(size=100)
    stock = np.convolve(spend, 0.6 ** np.arange(6))[:100]
    return {"spend": spend, "sales": random.normal(2 + 1.5 * stock, 0.5)}


def _random_walk(random):
    return {"y": random.normal(random.normal(size=24).cumsum(), 0.3)}


def _smoothing(random):
    reset = np.arange(40) % 13 == 0
    runs = np.split(random.normal(size=40), reset.nonzero()[0])
    return {"reset": reset, "y": random.normal(np.concatenate([*map(np.cumsum, runs)]), 0.5)}


def _hidden_rate(random):
    return {"count": random.poisson(np.exp(3 + 0.5 * np.sin(np.arange(12) / 2)))}


def _centred(random):
    x = np.sort(random.normal(50, 10, 60))
    return {"x": x, "y": random.normal(100 + 0.8 * x, 6)}


def _unique_groups(random):
    group = np.sort(np.arange(80) % 6)
    return {"group": group, "y": random.normal(random.normal(1, 1, 6)[group], 0.7)}


def _group_shape(random):
    group = np.sort(np.arange(24) % 4)
    return {"group": group, "y": random.normal(random.normal(0, 2, 4)[group], 1)}


def _imputed(random):
    x = random.normal(1, 1, 60)
    return {"x": np.where(np.arange(60) % 9 == 4, np.nan, x), "y": random.normal(0.8 * x, 1)}


def _overdispersed(random):
    return {"count": random.poisson(np.exp(random.normal(3, 0.6, 16)))}


def _annotations(random):
    truth = random.random((60, 1)) < 0.4
    label = truth ^ (random.random((60, 4)) < [0.1, 0.1, 0.2, 0.3])
    return {"label": label.astype(int), "annotator": np.array([0, 0, 1, 2])}


def _two_sets(random):
    dose = random.uniform(0, 2, 60)
    return {
        "dose": dose,
        "response": random.normal(0.5 + 1.2 * dose, 0.6),
        "blank": random.normal(0.5, 0.6, 22),
    }
