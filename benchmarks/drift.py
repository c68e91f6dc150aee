"""Forgetting under drift: logistic regression that predicts each week of prices, then learns it.

The first third of the weeks choose the rate of forgetting, and the rest are scored.
"""

import argparse

import pandas as pd
import torch
from torch import nn

import bayes_cl as bcl

WEEK = 7 * 48
RATES = (1.0, 0.9, 0.7, 0.5, 0.3)
OPTIONS = {
    "SMC": {"keep_data": False, "particles": 300},
    "VCL": {"covariance": "full", "epochs": 50},
}


def one_week_ahead(scheme, weeks):
    """Accuracy and NLL (weeks − 1, 2) of each week but the first, before it is learnt."""
    linear = nn.Linear(weeks[0].shape[1] - 1, 1).double()
    learner = bcl.Learner(bcl.from_module(linear, bcl.likelihoods.Bernoulli(), 30.0), scheme)
    scores = []
    for week in weeks:
        x, y = week[:, :-1], week[:, -1]
        if learner.history:
            prediction = learner.predict(x)
            right = prediction.probs.argmax(1) == y
            scores.append(torch.stack([right, -prediction.log_prob(y)]).mean(1))
        learner.update(x, y)
    return torch.stack(scores)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table", help="electricity.csv, in time order, with the target `class` last")
parser.add_argument("--schemes", nargs="+", default=["Laplace", "ADF", "OWM", "VCL", "SMC"])
arguments = parser.parse_args()
torch.manual_seed(0)
weeks = torch.tensor(pd.read_csv(arguments.table).to_numpy()).split(WEEK)
early = len(weeks) // 3
for name in arguments.schemes:
    schemes = {rate: getattr(bcl, name)(forgetting=rate, **OPTIONS.get(name, {})) for rate in RATES}
    best = min(RATES, key=lambda rate: one_week_ahead(schemes[rate], weeks[:early])[:, 1].mean())
    for rate in dict.fromkeys([1.0, best]):
        accuracy, nll = one_week_ahead(schemes[rate], weeks)[early - 1 :].mean(0)
        print(f"{name:8} forgetting {rate}: accuracy {accuracy:.1%}, NLL {nll:.3f}")
