"""ADF with 50 hidden units on the 20 standard splits of four UCI regression sets.

Each split chooses its prior scale on the last tenth of its own training rows.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

import bayes_cl as bcl

# For PBP; second hand.
PUBLISHED = {
    "concrete": 5.667,
    "energy": 1.804,
    "yacht": 1.015,
    "power": 4.124,
}
PRIOR_SCALES = (0.1, 0.3, 1.0)
PASSES = 40


def rmse(rows, prior_scale, seed):
    """Train on the first nine tenths of the rows, and score the rest."""
    train, test = np.split(rows, [round(0.9 * len(rows))])
    centre = train.mean(0)
    scale = train.std(0)
    train = (train - centre) / scale
    inputs = ((test - centre) / scale)[:, :-1]
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(inputs.shape[1], 50), nn.ReLU(), nn.Linear(50, 1))
    learner = bcl.Learner(
        bcl.from_module(net, bcl.likelihoods.Gaussian(), prior_scale),
        bcl.ADF(passes=PASSES),
        seed=seed,
    )
    learner.update(train[:, :-1], train[:, -1])
    predicted = learner.predict(inputs).mean.numpy() * scale[-1] + centre[-1]
    return np.sqrt(np.mean((predicted - test[:, -1]) ** 2))


def best_scale(training, seed):
    return min(PRIOR_SCALES, key=lambda scale: rmse(training, scale, seed))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "folder", type=Path, help="holds concrete.csv, energy.csv, yacht.csv and power.csv, target last"
)
folder = parser.parse_args().folder
for name, published in PUBLISHED.items():
    data = pd.read_csv(folder / f"{name}.csv").to_numpy()
    generator = np.random.RandomState(1)
    splits = [data[generator.choice(len(data), len(data), replace=False)] for _ in range(20)]
    scales = [best_scale(rows[: round(0.9 * len(rows))], seed) for seed, rows in enumerate(splits)]
    errors = [rmse(rows, scales[seed], seed) for seed, rows in enumerate(splits)]
    mean = np.mean(errors)
    error = np.std(errors, ddof=1) / 20**0.5
    chosen = {scale: scales.count(scale) for scale in PRIOR_SCALES}
    print(f"{name:9} RMSE {mean:.3f} ± {error:.3f} (published: {published}); scales {chosen}")
