"""The models, data and calls behind the stored files. To change one is to disown its file."""

import dataclasses
import json
from collections.abc import Callable

import numpy as np
import numpyro
import pyro
import torch
from torch import nn

import bayes_cl as bcl


def inputs(task, rows=12):
    """Eighths from a generator whose stream is frozen, so that every machine has the same bytes."""
    return torch.tensor(np.random.RandomState(task).randint(-12, 13, (rows, 2)) / 8)


def line(task):
    x = inputs(task)
    noise = inputs(100 + task)[:, 0] / 4
    return x, x[:, 0] - x[:, 1] / 2 + noise


def labels(task):
    x, y = line(task)
    return x.float(), (y > 0).long()


def labels_with_head(task):
    return *labels(task), ["first", 1, "new"][task]


def filled(module):
    """The module with first weights that owe nothing to torch's generator."""
    random = np.random.RandomState(0)
    for parameter in module.parameters():
        parameter.data.copy_(torch.tensor(random.uniform(-0.7, 0.7, parameter.shape)))
    return module


def multi_head():
    body = filled(nn.Sequential(nn.Linear(2, 3), nn.Tanh()))
    module = bcl.MultiHead(body, lambda: filled(nn.Linear(3, 2)))
    return bcl.from_module(module, bcl.likelihoods.Categorical())


def noisy_network():
    module = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))
    return bcl.from_module(filled(module.double()), bcl.likelihoods.Gaussian())


def linear_classifier():
    return bcl.from_module(filled(nn.Linear(2, 2)), bcl.likelihoods.Categorical())


def deep_classifier():
    module = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 2))
    return bcl.from_module(filled(module), bcl.likelihoods.Categorical())


def linear_regression():
    return bcl.from_module(filled(nn.Linear(2, 1).double()), bcl.likelihoods.Gaussian(0.5))


def pyro_program(doses, response=None):
    dist = pyro.distributions
    slopes = pyro.sample("slopes", dist.Normal(doses.new_zeros(2), 1.0).to_event(1))
    spread = pyro.sample("spread", dist.LogNormal(doses.new_zeros(()), 1.0))
    with pyro.plate("patients", len(doses)):
        pyro.sample("response", dist.Normal(doses @ slopes, spread), obs=response)


def numpyro_program(x, y=None):
    dist = numpyro.distributions
    slopes = numpyro.sample("slopes", dist.Normal(0, 1).expand([2]).to_event(1))
    spread = numpyro.sample("spread", dist.LogNormal(0, 1))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(x @ slopes, spread), obs=y)


@dataclasses.dataclass(frozen=True)
class Case:
    """A learner that was saved after tasks 0 and 1. `task(index)` gives `update`'s arguments."""

    model: Callable
    task: Callable
    scheme: object
    coreset: object = None


CHECKPOINTS = {
    "vcl-heads-coreset": Case(
        multi_head,
        labels_with_head,
        bcl.VCL(epochs=20, kl_weight=1.0),
        bcl.coresets.Random(3, refine="head"),
    ),
    "laplace-kronecker-noise": Case(noisy_network, line, bcl.Laplace(covariance="kronecker")),
    "owm-exact": Case(linear_classifier, labels, bcl.OWM(alpha=0.5)),
    "owm-deep": Case(deep_classifier, labels, bcl.OWM(alpha=(0.5, 0.25), epochs=5)),
    "pyro-smc": Case(lambda: bcl.from_pyro(pyro_program), line, bcl.SMC(particles=32, moves=2)),
    "numpyro-laplace-coreset": Case(
        lambda: bcl.from_numpyro(numpyro_program),
        line,
        bcl.Laplace(covariance="full"),
        bcl.coresets.KCenter(budget=6),
    ),
}


def compare(out):
    def rows(seed):
        y = torch.arange(36) % 6
        return inputs(seed, 36).float() + y[:, None] % 2, y

    stream = bcl.data.split(rows(0), rows(1), name="pairs")
    schemes = {
        "ewc": "ewc:epochs=3",
        "vcl": bcl.Arm(bcl.VCL(epochs=3, kl_weight=1.0), "random:2", draws=10),
    }
    return bcl.compare(stream, schemes, model=bcl.Network([2]), seeds=1, out=out, progress=False)


def audit(out):
    schemes = ["laplace:covariance=diagonal"]
    return bcl.audit(linear_regression(), schemes, [line(0), line(1)], orders=1, out=out)


def plain(value):
    """In JSON's terms, with seven digits."""
    text = json.dumps(value, default=lambda array: array.tolist())
    return json.loads(text, parse_float=lambda number: float(f"{float(number):.7g}"))


def beliefs(learner, x):
    """What the learner carries, and what it predicts with each head."""
    predictions = []
    for head in learner.heads:
        prediction = learner.predict(x[:2], head)
        predictions.append(
            {"mean": prediction.mean, "std": prediction.std, "method": prediction.method}
        )
    found = {
        "heads": learner.heads,
        "stored": learner.stored,
        "mean": learner.carried.mean,
        "variance": learner.carried.variance,
        "predictions": predictions,
    }
    return plain(found)


def records(learner):
    """What the learner holds beside its posterior."""
    found = {
        "seed": learner.seed,
        "history": [dataclasses.asdict(info) for info in learner.history],
        "memory": [[rows.x, rows.y, rows.head] for rows in learner.memory],
    }
    return plain(found)


def figures(results):
    """A comparison's figures, without the times, which a resumed run does not repeat."""
    summary = results.summary().drop(columns=["seconds", "seconds_se"])
    found = {
        "finished": [run.finished for run in results.runs],
        "frame": results.frame.to_dict("list"),
        "summary": summary.to_dict("index"),
        "reliability": results.reliability().to_dict("list"),
        "contraction": results.contraction().to_dict("list"),
    }
    return plain(found)
