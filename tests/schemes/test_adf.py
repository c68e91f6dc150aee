import pyro
import pyro.distributions as dist
import pytest
import torch
from known import (
    conjugate,
    grid_moments,
    learn,
    linear_module,
    linear_program,
    linear_tasks,
    mlp,
    moments,
    prepared,
)
from torch import nn
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.engines.propagation import output_moments, relu_moments
from bayes_cl.posteriors import Gaussian
from bayes_cl.schemes.adf.tilted import tilted_moments

X = torch.tensor([[1.5, -0.7]], dtype=torch.float64)
OBSERVATIONS = {
    "logistic": (lambda w, x: dist.Bernoulli(logits=w @ x.T), 1.0, 1),
    "poisson": (lambda w, x: dist.Poisson((w @ x.T).exp()), 7.0, 1),
    "unknown noise": (
        lambda w, x: dist.Normal(w[..., :1] * x[:, 0], (w[..., 1:] / 4).exp()),
        2.0,
        2,
    ),
}


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_one_step_has_the_tilted_moments(kind, covariance):
    observe, y, dimensions = OBSERVATIONS[kind]
    prior, y = (
        dist.Normal(torch.tensor([0.5, -1]).double(), torch.tensor([2.0, 1]).double()),
        torch.tensor([y]).double(),
    )

    def program(x, y=None):
        pyro.sample("y", observe(pyro.sample("w", prior.to_event(1)), x), obs=y)

    learner = learn(bcl.from_pyro(program), bcl.ADF(covariance=covariance), [(X, y)])
    evidence, mean, spread = grid_moments(
        lambda w: prior.log_prob(w).sum(1) + observe(w, X).log_prob(y)[:, 0],
        (-15, 15, 601),
        (-9, 7, 321),
    )
    spread = spread if covariance == "full" else spread.diagonal().diag()
    assert_close(moments(learner.posterior), (mean, spread), rtol=1e-5, atol=1e-6)
    assert learner.history[0].evidence == pytest.approx(evidence, abs=1e-5)
    assert learner.history[0].details["dimensions"] == dimensions


@pytest.mark.parametrize("covariance", ["full", "kronecker"])
def test_one_step_of_a_logistic_module(covariance):
    model = bcl.from_module(
        nn.Linear(2, 1, bias=False).double(), bcl.likelihoods.Bernoulli(), prior_scale=3.0
    )
    posterior = learn(model, bcl.ADF(covariance=covariance), [(X, torch.zeros(1))]).posterior
    expected = grid_moments(
        lambda w: -w.square().sum(1) / 18 + (-w @ X[0]).sigmoid().log(), *[(-24, 24, 401)] * 2
    )
    assert_close(moments(posterior), expected[1:], rtol=1e-6, atol=1e-6)


def test_one_step_of_a_softmax_module():
    model = bcl.from_module(nn.Linear(1, 4, bias=False).double(), bcl.likelihoods.Categorical())
    posterior = learn(model, bcl.ADF(), [(X[:, :1], torch.tensor([2]))]).posterior
    expected = grid_moments(
        lambda w: -w.square().sum(1) / 2 + (1.5 * w).log_softmax(1)[:, 2], *[(-6, 6, 25)] * 4
    )
    assert_close(
        moments(posterior), expected[1:], rtol=0, atol=0.015
    )  # 1/√4096, which Sobol points beat


@pytest.mark.parametrize("rank", [1, 2, 5])
@pytest.mark.parametrize("centre, sd", [(0.5, 1e-5), (8.0, 0.5)])
def test_a_narrow_or_distant_likelihood_is_found(rank, centre, sd):
    tilted = tilted_moments(
        lambda z: dist.Normal(z[:, 0], sd).log_prob(torch.tensor(centre).double()), rank
    )
    variance, tolerance = (
        sd**2 / (1 + sd**2),
        1e-5 if rank <= 2 else 4 * (2 / 1200) ** 0.5,
    )  # an ESS of 30%
    assert float(tilted.mean[0]) == pytest.approx(centre / (1 + sd**2), abs=tolerance * sd)
    assert float(tilted.covariance[0, 0]) == pytest.approx(variance, rel=tolerance)


def test_a_vague_prior_with_unknown_noise_skips_nothing():
    def program(x, y=None):
        beta = pyro.sample("beta", dist.Normal(torch.zeros(2), 1000.0).to_event(1))
        pyro.sample(
            "y",
            dist.Normal(beta[0] + beta[1] * x, pyro.sample("sigma", dist.HalfCauchy(2.5))),
            obs=y,
        )

    x = 100 + 15 * torch.randn(60, dtype=torch.float64)
    learner = learn(bcl.from_pyro(program), bcl.ADF(), [(x, 26 + 0.6 * x + 18 * torch.randn(60))])
    assert learner.history[0].details["skipped"] == 0
    assert abs(learner.predict(torch.tensor([100.0])).mean - 86) < 4 * 18 / 60**0.5


def test_extra_passes_count_the_data_again_and_say_so():
    tasks = linear_tasks(1)
    learner = learn(linear_module(), bcl.ADF(passes=3), tasks)
    assert_close(moments(learner.posterior), conjugate(tasks, [3.0])[:2])
    assert learner.history[0].note == "data counted 3 times" and learner.history[0].evidence is None


@pytest.mark.parametrize("mean", [-3.0, 0.2, 40.0])
def test_relu_moments(mean):
    grid = torch.linspace(-10, 10, 20001, dtype=torch.float64)
    weights, values = (-grid.square() / 2).softmax(0), (mean + 1.5 * grid).relu()
    expected = [float(weights @ values), float(weights @ (values - weights @ values).square())]
    assert [float(part) for part in relu_moments(mean, 2.25)] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("model", [linear_module, lambda: bcl.from_pyro(linear_program)])
def test_the_row_filter_itself_meets_the_closed_form(model, monkeypatch):
    monkeypatch.setattr(bcl.Target, "is_gaussian", lambda target: False)
    tasks = linear_tasks()
    learner = learn(model(), bcl.ADF(), tasks)
    mean, covariance, evidence = conjugate(tasks)
    assert all("numerical integration" in info.approximation for info in learner.history)
    assert_close(moments(learner.posterior), (mean, covariance), rtol=1e-6, atol=1e-8)
    assert sum(info.evidence for info in learner.history) == pytest.approx(evidence, rel=1e-7)


def test_propagated_moments_are_exact_for_one_hidden_layer():
    count = 400_000
    means = [torch.randn(6, 3), torch.randn(2, 7)]
    variances = [0.5 + torch.rand_like(mean) for mean in means]
    first, second = (
        mean + variance.sqrt() * torch.randn(count, *mean.shape)
        for mean, variance in zip(means, variances, strict=True)
    )
    x = torch.tensor([1.5, -0.7, 1.0])
    hidden = torch.cat([(first @ x).relu(), torch.ones(count, 1)], 1)
    outputs = (second @ hidden[..., None])[..., 0].double()
    arrays = ([part.numpy() for part in parts] for parts in (means, variances))
    mean, variance = (
        torch.tensor(part.tolist()) for part in output_moments([0.0, 0.0], *arrays, x.numpy())
    )
    for found, draws in (mean, outputs), (variance, (outputs - outputs.mean(0)).square()):
        assert ((found - draws.mean(0)).abs() < 4 * draws.std(0) / count**0.5).all()


@pytest.mark.parametrize(
    "likelihood, outputs",
    [
        (bcl.likelihoods.Gaussian(0.3), 1),
        (bcl.likelihoods.Gaussian(), 1),
        (bcl.likelihoods.StudentT(scale=0.3), 1),
        (bcl.likelihoods.HeteroscedasticGaussian(), 2),
    ],
)
def test_propagation_is_close_to_importance_sampling_when_the_belief_is_narrow(likelihood, outputs):
    model = bcl.from_module(mlp(2, 6, outputs).double(), likelihood)
    loc = {name: torch.randn_like(value) for name, value in model.weights(None).items()}
    centre = model.forward(loc, X, None)[0]
    loc["2.bias"][1:] -= centre[1:] + 1.2  # every noise is then about 0.3
    loc |= {name: torch.tensor(-1.2).double() for name in likelihood.sites}
    prior = Gaussian.from_diagonal(loc, {name: torch.tensor(400.0) for name in loc})
    task = prepared(model, X, centre[:1] + 0.3)
    posterior, info = bcl.ADF().update(model, prior, [task], 0)
    assert "propagation" in info.approximation

    flatten = prior.layout.flatten
    theta = prior.sample(400_000)
    weights = model.log_likelihood(theta, task)[:, 0].softmax(0)
    standard = 20 * (flatten(theta) - flatten(loc))  # in prior sds
    shift = weights @ standard
    # Less the draws' own variance, which removes most of the Monte Carlo error.
    change = weights @ (standard - shift).square() - standard.var(0)
    assert shift.abs().max() > 0.1 and change.abs().max() > 0.03
    # The relative tolerance is for the error of taking the outputs to be Gaussian.
    assert_close(20 * (flatten(posterior.loc) - flatten(loc)), shift, rtol=0.1, atol=0.01)
    assert_close(400 * flatten(posterior.variance) - 1, change, rtol=0.1, atol=0.01)


def test_an_outlier_never_makes_a_variance_negative_and_the_guard_counts():
    model, x = bcl.from_module(mlp(2, 6, 1), bcl.likelihoods.Gaussian(0.01)), torch.randn(40, 2)
    learner = learn(model, bcl.ADF(), [(x, 1e3 * torch.randn(40) ** 3)])
    assert learner.history[0].details["skipped_weights"] > 0
    assert all((variance > 0).all() for variance in learner.posterior.variance.values())


def test_a_large_network_that_is_no_relu_chain_is_refused():
    net = nn.Sequential(nn.Linear(2, 400), nn.Tanh(), nn.Linear(400, 1))
    with pytest.raises(ValueError, match="dense layers and ReLUs"):
        learn(bcl.from_module(net, bcl.likelihoods.Gaussian()), bcl.ADF(), [(X, torch.ones(1))])


def test_propagation_respects_a_frozen_bias():
    net, x = mlp(2, 10, 1), torch.randn(200, 2)
    net[2].bias.requires_grad_(False).fill_(5)
    learner = learn(
        bcl.from_module(net, bcl.likelihoods.Gaussian(0.1)), bcl.ADF(), [(x, x[:, 0] + 5)]
    )
    assert (learner.predict(x).mean - x[:, 0] - 5).square().mean().sqrt() < 0.2


def test_propagation_takes_frozen_layers_in_front_and_a_relu_by_another_name():
    class Clamp(nn.Module):
        def forward(self, x):
            return x.clamp(min=0)

    front = nn.Sequential(nn.Linear(2, 4), nn.GELU()).requires_grad_(False)
    net = nn.Sequential(front, nn.Linear(4, 5), Clamp(), nn.Linear(5, 1), nn.Flatten(0))
    x = torch.randn(10, 2)
    learner = learn(bcl.from_module(net, bcl.likelihoods.Gaussian(0.1)), bcl.ADF(), [(x, x[:, 0])])
    assert "propagation" in learner.history[0].approximation
