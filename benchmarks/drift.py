"""Forgetting under drift: logistic regression that predicts each week of prices, then learns it."""

import argparse

import pandas as pd
import torch
from torch import nn

import bayes_cl as bcl

WEEK = 7 * 48

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table", help="electricity.csv, in time order, with the target `class` last")
parser.add_argument("--schemes", nargs="+", default=["Laplace", "ADF", "OWM", "VCL", "SMC"])
arguments = parser.parse_args()
first, *weeks = torch.tensor(pd.read_csv(arguments.table).to_numpy()).split(WEEK)
model = bcl.from_module(
    nn.Linear(first.shape[1] - 1, 1).double(), bcl.likelihoods.Bernoulli(), prior_scale=30.0
)
options = {
    "SMC": {"keep_data": False, "particles": 300},
    "VCL": {"covariance": "full", "epochs": 50},
}
for name in arguments.schemes:
    for forgetting in (1.0, 0.5):
        learner = bcl.Learner(
            model, getattr(bcl, name)(forgetting=forgetting, **options.get(name, {}))
        )
        learner.update(first[:, :-1], first[:, -1])
        scores = []
        for week in weeks:
            x = week[:, :-1]
            y = week[:, -1]
            prediction = learner.predict(x)
            scores.append(torch.stack([prediction.probs.argmax(1) == y, -prediction.log_prob(y)]))
            learner.update(x, y)
        accuracy, nll = torch.cat(scores, 1).mean(1)
        print(f"{name:8} forgetting {forgetting}: accuracy {accuracy:.1%}, NLL {nll:.3f}")
