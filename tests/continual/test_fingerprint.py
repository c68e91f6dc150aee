"""Stored work is refused by a model whose likelihood differs on the rows that were learnt."""

import itertools
import json

import numpy as np
import numpyro
import pyro
import pyro.distributions as dist
import pytest
import safetensors
import torch
from torch import nn

import bayes_cl as bcl
from bayes_cl.continual import spans
from bayes_cl.continual.checkpoints import fingerprint
from bayes_cl.randomness import seeded
from bayes_cl.task import Task

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")

AGES = np.linspace(20, 80, 60)
GROUPS = np.arange(3000)


def regression(feature, outcome=lambda y: y):
    def program(v, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 100.0))
        with pyro.plate("rows", len(v)):
            observed = None if y is None else outcome(y)
            pyro.sample("obs", dist.Normal(slope * feature(v), 1.0), obs=observed)

    return bcl.from_pyro(program)


def lookup(size, changed=None, cast=lambda v: v):
    table = torch.linspace(1, 2, size)
    if changed is not None:
        table[changed] += 0.2
    return lambda v: table[cast(v)]


# The inputs, the feature that is learnt, and the edited one.
EDITS = {
    "a moved knot": (AGES, lambda v: (v - 50).relu(), lambda v: (v - 50.5).relu()),
    "a new clamp": (AGES, lambda v: v, lambda v: v.clamp(max=79)),
    "negative inputs": (-AGES, lambda v: v, lambda v: v.abs()),
    "a step among years": (np.arange(1990.0, 2021), lambda v: v > 2010, lambda v: v > 2011),
    "a step among skewed amounts": (np.logspace(0, 6, 60), lambda v: v > 5, lambda v: v > 20),
    "the last of a table": (GROUPS[:7], lookup(7), lookup(7, 6)),
    "one of a long table": (GROUPS, lookup(3000), lookup(3000, 1234)),
    "floats as indices": (
        GROUPS[:11] * 1.0,
        lookup(11, cast=torch.Tensor.long),
        lookup(11, 9, cast=torch.Tensor.long),
    ),
}


def assert_belongs(learner, same, other, path):
    learner.save(path)
    bcl.Learner.load(path, same).save(path)  # what it has learnt of the range outlasts loading
    bcl.Learner.load(path, same)
    with pytest.raises(bcl.InputError, match="another model: the likelihood"):
        bcl.Learner.load(path, other)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_program_is_refused(edit, tmp_path):
    v, feature, edited = EDITS[edit]
    learner = bcl.Learner(regression(feature), bcl.Laplace())
    learner.update(v=v, y=0.5 * feature(torch.tensor(v)))
    assert_belongs(learner, regression(feature), regression(edited), tmp_path / "saved")


def test_the_range_is_that_of_all_the_updates_and_of_the_outcomes(tmp_path):
    learner = bcl.Learner(regression(abs), bcl.Laplace())
    for v in (AGES, AGES / 100):
        learner.update(v=v, y=3 * v)
    clipped = regression(abs, lambda y: y.clamp(max=230))
    assert_belongs(learner, regression(abs), clipped, tmp_path / "saved")


def test_an_edited_numpyro_program_is_refused(tmp_path):
    def counts(most):
        def program(trials, hits=None):
            rate = numpyro.sample("rate", numpyro.distributions.Beta(2, 2))
            with numpyro.plate("rows", len(trials)):
                mean = rate * trials.clip(max=most)
                numpyro.sample("hits", numpyro.distributions.Poisson(mean), obs=hits)

        return bcl.from_numpyro(program)

    learner = bcl.Learner(counts(1000), bcl.Laplace(), check=False)
    learner.update(trials=np.arange(10, 90), hits=np.arange(10, 90) // 3)
    assert_belongs(learner, counts(1000), counts(80), tmp_path / "saved")


def test_an_edit_is_refused_where_made_up_outcomes_are_impossible(tmp_path):
    def shares(knot):
        def program(age, y=None):
            slopes = pyro.sample("slopes", dist.Normal(0.0, 0.1).expand([3]).to_event(1))
            with pyro.plate("rows", len(age)):
                sizes = 1 + (slopes * (age[:, None] - knot).relu() / 10).exp()
                pyro.sample("y", dist.Dirichlet(sizes), obs=y)

        return bcl.from_pyro(program)

    learner = bcl.Learner(shares(50), bcl.Laplace(), check=False)
    learner.update(age=AGES, y=np.random.default_rng(0).dirichlet([1, 2, 3], len(AGES)))
    assert_belongs(learner, shares(50), shares(52), tmp_path / "saved")


def network(activation=nn.ReLU, widths=(2, 8), outputs=1):
    with seeded(0):
        pairs = itertools.pairwise(widths)
        layers = [part for pair in pairs for part in (nn.Linear(*pair), activation())]
        module = nn.Sequential(*layers, nn.Linear(widths[-1], outputs))
    likelihood = bcl.likelihoods.Gaussian(1.0) if outputs == 1 else bcl.likelihoods.Categorical()
    return bcl.from_module(module, likelihood, 1.0)


def test_relu6_is_not_relu(tmp_path):
    x = torch.tensor(np.stack([AGES, AGES[::-1] / 10], 1)).float()
    learner = bcl.Learner(network(), bcl.FineTune(epochs=2))
    learner.update(x, x[:, 0] / 10)
    assert_belongs(learner, network(), network(nn.ReLU6), tmp_path / "saved")


def test_other_rounding_does_not_make_another_model():
    class Reordered(nn.Linear):
        """The same sums in another order, as on another processor."""

        def forward(self, x):
            return nn.functional.linear(x.flip(-1), self.weight.flip(-1), self.bias)

    widths = (64, 300, 300, 300)
    model, other = (network(widths=widths, outputs=10) for _ in range(2))
    for layer in other.module[::2]:
        layer.__class__ = Reordered
    with seeded(0):
        task = Task(255 * torch.rand(50, 64), torch.arange(50) % 10)
    templates = [model.prepare(task).template()]
    saved = fingerprint.take(model, templates, spans.spanning({}, [task]), {})
    assert fingerprint.difference(saved, other, templates, {}) is None
    changed = network(nn.LeakyReLU, widths, 10)
    assert "likelihood" in fingerprint.difference(saved, changed, templates, {})


def test_made_up_rows_do_not_pass_for_real_ones(tmp_path):
    learner = bcl.Learner(network(), bcl.FineTune(epochs=1))
    learner.update(torch.arange(20.0).view(10, 2), torch.arange(10.0))
    learner.save(tmp_path / "saved")
    loaded = bcl.Learner.load(tmp_path / "saved", network())
    assert not loaded.model._view(None).survey.real


def test_rows_that_differ_in_all_but_their_size_leave_the_same_spans(tmp_path):
    def kept(x, y):
        learner = bcl.Learner(network(), bcl.FineTune(epochs=1))
        learner.update(torch.tensor([x]), torch.tensor([y]))
        learner.save(tmp_path / "saved")
        with safetensors.safe_open(tmp_path / "saved", "pt") as file:
            header = json.loads(file.metadata()["bayes_cl"])
        [survey] = header["model"]["dict"]["surveys"]
        return survey["dict"]["spans"]

    assert kept([37.0, 0.0], 5.25) == kept([21.0, 61.0], 7.5)


@pytest.mark.parametrize("rows", [1, 2, 9, 500])
def test_a_coarse_span_holds_its_rows_and_is_not_widened_again(rows):
    with seeded(rows):
        values = (torch.randn(rows, 50) + 30 * torch.randn(50)) * torch.logspace(-6, 9, 50)
    coarse = spans.Span.of(values).coarse()
    assert ((coarse.low <= values.numpy()) & (values.numpy() <= coarse.high)).all()
    assert not np.isin([coarse.low, coarse.high], values).any()
    assert coarse.coarse().plain() == coarse.plain()
