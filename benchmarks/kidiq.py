"""Each scheme, untuned, on posteriordb's kidiq regression in 4 batches, against its reference."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import bayes_cl as bcl


def program(x, y=None):
    beta = pyro.sample("beta", dist.Normal(torch.zeros(2), 1000.0).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    with pyro.plate("children", len(x)):
        pyro.sample("score", dist.Normal(beta[0] + beta[1] * x, sigma), obs=y)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="holds kidiq.csv and kidiq-reference.csv")
folder = parser.parse_args().folder
table, reference = (pd.read_csv(folder / name) for name in ("kidiq.csv", "kidiq-reference.csv"))
schemes = {
    "VCL, full": bcl.VCL(covariance="full"),
    "VCL, mean field": bcl.VCL(),
    "Laplace": bcl.Laplace(),
    "ADF": bcl.ADF(),
    "SMC": bcl.SMC(),
    "SMC, Gaussian past": bcl.SMC(keep_data=False),
}
print("the worst error of a mean, in reference sds, and of an sd, over β1, β2, σ and 3 seeds")
for name, scheme in schemes.items():
    for order in ("shuffled", "file order"):
        errors = []
        for seed in range(3):
            rows = table.sample(frac=1, random_state=seed) if order == "shuffled" else table
            learner = bcl.Learner(bcl.from_pyro(program), scheme, seed=seed)
            for batch in np.array_split(np.arange(len(rows)), 4):
                learner.update(rows["mom_iq"].iloc[batch], rows["kid_score"].iloc[batch])
            draws = torch.column_stack(list(learner.sample(100_000).values())).numpy()
            errors.append(
                [
                    (draws.mean(0) - reference["mean"]) / reference["sd"],
                    draws.std(0) / reference["sd"] - 1,
                ]
            )
        mean, sd = np.abs(errors).max((0, 2))
        print(f"{name:19} {order:11} {mean:.2f} sd  {sd:.0%}")
