"""The models, data and calls behind the stored files. To change one is to disown its file."""

import dataclasses
from collections.abc import Callable

import numpy as np
import numpyro
import pyro
import torch
from release.format_1.cases import filled, inputs, line, linear_regression, plain, pyro_program
from torch import nn

import bayes_cl as bcl


def pairs(task):
    return line(task), {}


def doses(amounts, response=None):
    dist = numpyro.distributions
    slopes = numpyro.sample("slopes", dist.Normal(0, 1).expand([2]).to_event(1))
    numpyro.sample("response", dist.Normal(amounts @ slopes, 0.5), obs=response)


def shops(shop, n_shops, sales=None):
    dist = pyro.distributions
    with pyro.plate("shops", n_shops):
        level = pyro.sample("level", dist.Normal(torch.zeros(()).double(), 1.0))
    pyro.sample("sales", dist.Normal(level[shop], 0.5), obs=sales)


def more_shops(task):
    return (), {"shop": np.arange(12) % (2 + task), "n_shops": 2 + task, "sales": line(task)[1]}


def growing():
    return bcl.from_module(bcl.GrowingLinear(2), bcl.likelihoods.Categorical())


def more_classes(task):
    return (
        inputs(task).float(),
        [["ash", "elm", "oak", "yew"][task + row % 2] for row in range(12)],
    ), {}


def default_prior():
    module = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    return bcl.from_module(filled(module.double()), bcl.likelihoods.Gaussian(0.5))


def chosen_prior():
    module = filled(nn.Linear(2, 1).double())
    return bcl.from_module(module, bcl.likelihoods.Gaussian(0.5), prior_scale="evidence")


def offsets(x, y=None):
    dist = pyro.distributions
    slopes = pyro.sample("slopes", dist.Normal(x.new_zeros(2), 1.0).to_event(1))
    pyro.sample("y", dist.Normal(x @ slopes + pyro.param("offset", x.new_zeros(())), 0.5), obs=y)


def scaled_mixture(x, y=None):
    dist = pyro.distributions
    level = pyro.sample("level", dist.Normal(x.new_zeros(()), 1.0))
    with pyro.plate("rows", len(x)), pyro.poutine.scale(scale=2.0):
        pyro.sample("y", dist.Normal(level + pyro.sample("z", dist.Bernoulli(0.3)), 1.0), obs=y)


def draws():
    values = inputs(50, 30).numpy()
    return {"weight": values[:, None] / 4, "bias": inputs(51, 30).numpy()[:, :1] / 4}


@dataclasses.dataclass(frozen=True)
class Case:
    """A learner that was saved after `updates` tasks. `task(index)` gives `update`'s arguments."""

    model: Callable
    task: Callable
    scheme: object
    coreset: object = None
    from_draws: bool = False
    updates: int = 2

    def learner(self):
        if self.from_draws:
            return bcl.Learner.from_draws(self.model(), draws(), self.scheme, coreset=self.coreset)
        return bcl.Learner(self.model(), self.scheme, self.coreset, seed=7)

    def learn(self, learner, index):
        positional, named = self.task(index)
        return learner.update(*positional, **named)


SMC = bcl.SMC(particles=200)
WEIGHTED = bcl.coresets.Weighted()
CHECKPOINTS = {
    "weighted-nuts": Case(
        lambda: bcl.from_numpyro(doses), pairs, bcl.NUTS(chains=2, draws=100), WEIGHTED
    ),
    "weighted-laplace": Case(linear_regression, pairs, bcl.Laplace(forgetting=0.5), WEIGHTED),
    "smc-faded-rows": Case(linear_regression, pairs, dataclasses.replace(SMC, forgetting=0.5)),
    "smc-coreset": Case(linear_regression, pairs, SMC, bcl.coresets.Random(3)),
    "smc-after-draws": Case(linear_regression, pairs, SMC, from_draws=True),
    "draws-alone": Case(linear_regression, pairs, bcl.Laplace(), from_draws=True, updates=0),
    "groups-laplace": Case(lambda: bcl.from_pyro(shops), more_shops, bcl.Laplace()),
    "groups-smc": Case(lambda: bcl.from_pyro(shops), more_shops, SMC),
    "classes-laplace": Case(growing, more_classes, bcl.Laplace()),
    "classes-smc": Case(growing, more_classes, SMC),
    "default-prior": Case(default_prior, pairs, bcl.Laplace(epochs=20)),
    "chosen-prior": Case(chosen_prior, pairs, bcl.Laplace()),
    "scaled-mixture": Case(lambda: bcl.from_pyro(scaled_mixture), pairs, bcl.Laplace()),
    "joint": Case(lambda: bcl.from_pyro(pyro_program), pairs, bcl.Joint()),
    "points": Case(
        lambda: bcl.from_pyro(offsets, points="offset"), pairs, bcl.Laplace(epochs=20, lr=0.05)
    ),
}


def held(learner):
    """All that the learner shows of what it holds."""
    history = [dataclasses.asdict(info) for info in learner.history]
    for info in history:
        info["check"] = info["check"] and info["check"]["shift"]
    found = {
        "history": history,
        "memory": [[rows.x, rows.y, rows.weights] for rows in learner.memory],
        "stored": learner.stored,
        "mean": learner.carried.mean,
        "variance": learner.carried.variance,
        "points": list(learner.model.points.values()),
    }
    if learner.heads and not isinstance(learner.coreset, bcl.coresets.Random):
        found["posterior"] = [learner.posterior.mean, learner.posterior.variance]
    return plain(found)
