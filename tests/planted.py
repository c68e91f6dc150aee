"""Networks whose posterior is written down rather than fitted, so that the live units are known."""

from dataclasses import dataclass

import torch
from torch import nn

import bayes_cl as bcl
from bayes_cl.posteriors import Gaussian
from bayes_cl.randomness import seeded


@dataclass(frozen=True)
class Planted:
    """A scheme that sets these means, each with `sd`, and leaves NaN weights at their prior."""

    means: dict
    sd: float = 0.01

    def update(self, model, prior, tasks, seed):
        loc, precision = dict(prior.loc), prior.precision_diagonal()
        for site, mean in self.means.items():
            loc[site] = torch.where(mean.isnan(), loc[site], mean)
            precision[site] = torch.where(mean.isnan(), precision[site], self.sd**-2)
        return Gaussian.from_diagonal(loc, precision), bcl.Info("planted")


def plant(module, means, x, likelihood=None):
    learner = bcl.Learner(
        bcl.from_module(module, likelihood or bcl.likelihoods.Categorical()), Planted(means)
    )
    learner.update(x, torch.zeros(len(x)))
    return learner


def two_tasks(name="body"):
    """Unit 1 reads x₀ for head 0. Then unit 4 reads x₁, and head 1 takes x₁ − x₀ from both."""
    with seeded(0):
        x = torch.rand(200, 4)
        body = nn.Sequential()
        body.add_module(name, nn.Linear(4, 6))
        body.add_module("relu", nn.ReLU())
    model = bcl.from_module(
        bcl.MultiHead(body, lambda: nn.Linear(6, 2)), bcl.likelihoods.Categorical()
    )
    tasks = [(x, (x[:, 0] > 0.5).long(), 0), (x, (x[:, 1] > x[:, 0]).long(), 1)]
    learner, history = bcl.Learner(model, Planted({})), []
    for head, (unit, reads, offset) in enumerate(
        [(1, {1: 10.0}, -50.0), (4, {1: -10.0, 4: 10.0}, 0.0)]
    ):
        weight, bias, out = (
            torch.full((6, 4), torch.nan),
            torch.full((6,), torch.nan),
            torch.zeros(2, 6),
        )
        weight[unit], bias[unit] = 10 * torch.eye(4)[head], 0.0
        out[1, list(reads)] = torch.tensor(list(reads.values()))
        learner.scheme = Planted(
            {
                f"body.{name}.weight": weight,
                f"body.{name}.bias": bias,
                f"heads.{head}.weight": out,
                f"heads.{head}.bias": torch.tensor([0.0, offset]),
            }
        )
        learner.update(*tasks[head])
        history.append(learner.snapshot())
    return history, tasks
