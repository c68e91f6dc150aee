"""A prediction's entropy and mutual information, and the independence of successive draws."""

import numpy as np
import pytest
import torch
from known import NOISE, learn, linear_module, linear_tasks, mlp
from scipy import integrate, special, stats
from torch import nn

import bayes_cl as bcl
from bayes_cl.randomness import seeded

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")


@pytest.mark.parametrize("method", ["sampled", "linearised"])
def test_a_labels_entropy_and_information_are_those_of_quadrature(method):
    model = bcl.from_module(nn.Linear(1, 1, bias=False), bcl.likelihoods.Bernoulli(), 2.0)
    learner = learn(model, bcl.Laplace(), [(torch.ones(3, 1), torch.tensor([1.0, 1.0, 0.0]))])
    belief = learner.posterior
    logit = stats.norm(
        3 * float(belief.mean["weight"]), 3 * float(belief.variance["weight"]) ** 0.5
    )

    def mean_of(function):
        return integrate.quad(lambda z: logit.pdf(z) * function(special.expit(z)), -30, 30)[0]

    entropy = stats.bernoulli(mean_of(float)).entropy()
    information = entropy - mean_of(lambda p: special.entr([p, 1 - p]).sum())
    prediction = learner.predict(torch.tensor([[3.0]]), method=method, draws=20_000)
    error = 4 * 0.35 / 10_000**0.5  # an entropy lies between 0 and log 2
    assert float(prediction.entropy) == pytest.approx(entropy, abs=error)
    assert float(prediction.mutual_information) == pytest.approx(information, abs=error)


def test_a_rows_information_is_the_entropy_that_learning_it_takes_from_the_posterior():
    learner = learn(linear_module(), bcl.Laplace(), linear_tasks(1, rows=4))
    x = torch.tensor([[2.0, -3.0, 1.0]], dtype=torch.float64)
    prediction, before = learner.predict(x), learner.posterior.covariance().logdet()
    learner.update(x, x[:, 0])
    gain = float(before - learner.posterior.covariance().logdet()) / 2
    assert float(prediction.mutual_information) == pytest.approx(gain)
    assert float(prediction.entropy) == pytest.approx(gain + stats.norm(0, NOISE).entropy())


def test_a_classifiers_variances_add_up_and_its_information_is_part_of_its_entropy():
    with seeded(0):
        x = torch.randn(40, 2)
        model = bcl.from_module(mlp(2, 8, 3), bcl.likelihoods.Categorical(), 1.0)
    learner = learn(model, bcl.Laplace(epochs=60, lr=0.05), [(x, (x > 0).sum(1))])
    prediction = learner.predict(torch.cat([x, 100 * x]))
    assert prediction.method == "moderated"
    torch.testing.assert_close(prediction.std**2, prediction.probs * (1 - prediction.probs))
    share = (prediction.mutual_information / prediction.entropy).numpy()
    assert np.nanmin(share) > 0 and np.nanmax(share) <= 1
    assert np.nanmin(share[40:]) > share[:40].max()  # far from the data it is all the model's
    assert not learner.predict(x, method="mean").mutual_information.any()


@pytest.mark.parametrize(
    "draw",
    [
        lambda learner, **seed: learner.sample(1, **seed)["bias"],
        lambda learner, **seed: learner.generate(1, x=torch.ones(1, 3), **seed)["y"],
        lambda learner, **seed: learner.predict(torch.ones(1, 3))["y"].sample(1, **seed),
    ],
)
def test_each_call_draws_anew_and_the_learners_seed_decides_how(draw):
    def draws():
        learner = learn(linear_module(), bcl.Laplace(), linear_tasks(1))
        found = [draw(learner), draw(learner)]
        for _ in range(2):
            learner.update(torch.zeros(1, 3), torch.zeros(1))
            found.append(draw(learner))
        assert draw(learner, seed=3).equal(draw(learner, seed=3))
        return [float(one) for one in found], float(learner.posterior.variance["bias"].sqrt())

    values, sd = draws()
    assert np.diff(sorted(values)).min() > 0 and np.std(values[1:]) > sd / 4
    assert draws()[0] == pytest.approx(values)


def test_one_prediction_draws_anew_on_each_call():
    prediction = learn(linear_module(), bcl.Laplace(), linear_tasks(1)).predict(torch.ones(1, 3))
    assert not prediction.sample(2).equal(prediction.sample(2))


@pytest.mark.parametrize("method", ["sampled", "linearised"])
def test_draws_of_the_function_have_the_posteriors_covariance_across_chunks(method, monkeypatch):
    learner = learn(linear_module(), bcl.Laplace(), linear_tasks(1, rows=4))
    monkeypatch.setattr(type(learner.model), "chunk_size", lambda self, draws: 2)
    x = torch.tensor([[2.0, -3, 1], [0, 1, 0], [1, -1, 1], [2, -3, 1]]).double()
    design = torch.column_stack([x, torch.ones(4)])
    exact = design @ learner.posterior.covariance() @ design.T
    prediction, count = learner.predict(x, method=method, draws=20_000), 1000
    functions = prediction.sample(count, noise=False).reshape(count, 4)
    torch.testing.assert_close(functions[:, 0], functions[:, 3])
    outcomes = prediction.sample(count).reshape(count, 4)
    for draws, covariance in (functions, exact), (outcomes, exact + NOISE**2 * torch.eye(4)):
        sds = covariance.diagonal().sqrt()
        errors = (draws.T.cov() - covariance) / sds.outer(sds)
        assert errors.abs().max() < 4 * (2 / count) ** 0.5


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.last = nn.LSTM(2, 4, batch_first=True), nn.Linear(4, 3)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        states = self.cell(x)[0]
        return self.last(self.attention(states, states, states, need_weights=False)[0].mean(1))


@pytest.mark.parametrize("scheme", [bcl.Laplace(epochs=3), bcl.VCL(epochs=3)])
def test_equal_rows_of_a_classifiers_function_are_equal_and_successive_draws_are_not(scheme):
    x, y = torch.randn(12, 5, 2), torch.arange(12) % 3
    learner = learn(bcl.from_module(Recurrent(), bcl.likelihoods.Categorical()), scheme, [(x, y)])
    prediction = learner.predict(x[[0, 1, 0]])
    first, second = (prediction.sample(2, noise=False) for _ in range(2))
    torch.testing.assert_close(first[:, 0], first[:, 2])
    torch.testing.assert_close(first.sum(-1), torch.ones(2, 3))
    assert not first.equal(second)
