"""With no scheme, a learner has a refit's posterior: within 0.1 sd and 10%."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pyro
import pytest
import torch
from known import conjugate, grid_moments, learn, linear_module, linear_tasks, mlp, moments
from scipy import stats
from torch import nn

import bayes_cl as bcl
from bayes_cl.posteriors import Gaussian
from bayes_cl.schemes import auto
from bayes_cl.schemes.nuts import sampling
from bayes_cl.schemes.nuts.starts import warm_start


def assert_refit(learner, mean, covariance):
    found, spread = moments(learner.posterior)
    sd = covariance.diagonal().sqrt()
    assert ((found - mean).abs() / sd).max() < 0.1
    assert (spread.diagonal().sqrt() / sd - 1).abs().max() < 0.1


@pytest.mark.parametrize("forgetting", [1.0, 0.5])
def test_a_linear_model_is_weighed_and_says_so(forgetting, tmp_path):
    tasks = linear_tasks(3, rows=200)
    scheme = None if forgetting == 1 else bcl.Auto(forgetting=forgetting)
    learn(linear_module(), scheme, tasks[:2]).save(tmp_path / "learner")
    learner = bcl.Learner.load(tmp_path / "learner", linear_module())
    info = learner.update(*tasks[2])
    assert_refit(learner, *conjugate(tasks, [forgetting**2, forgetting, 1.0])[:2])
    assert info.details["sampler"] == "importance" and not info.warnings
    assert "on weighted rows, as rows are independent" in repr(learner)
    assert f"{info.stored} rows stored" in repr(learner) and info.stored < 600


def spread(y):
    scale = numpyro.sample("scale", dist.HalfNormal(2.0))
    numpyro.sample("y", dist.Normal(numpyro.sample("level", dist.Normal(0, 10)), scale), obs=y)


def test_a_skewed_posterior_that_drifts_matches_quadrature():
    y = np.array([0.3, -0.4, 0.1, 0.9, 4.0, 5.5, 4.4])
    learner = learn(bcl.from_numpyro(spread), None, [(y[:4],), (y[4:],)])

    def log_density(points):
        scale, level = np.exp(points[:, :1].numpy()), points[:, 1:].numpy()
        prior = stats.norm.logpdf(scale, 0, 2) + np.log(scale) + stats.norm.logpdf(level, 0, 10)
        return torch.tensor(stats.norm.logpdf(y, level, scale).sum(1) + prior[:, 0])

    assert_refit(learner, *grid_moments(log_density, (-1, 3, 200), (-6, 10, 200))[1:])


def banana(y):
    a, b = (numpyro.sample(name, dist.Normal(0, 1)) for name in "ab")
    numpyro.sample("y", dist.Normal(b + a**2, 0.3), obs=y)


def test_what_weights_cannot_reach_is_left_to_chains_that_try_harder():
    learner = bcl.Learner(bcl.from_numpyro(banana))
    info = learner.update(y=np.array([0.4, 0.6]))

    def log_density(points):
        b, a = points.T
        return -(a**2 + b**2) / 2 - (b + a**2 - 0.5) ** 2 / 0.09

    assert info.details["sampler"] == "NUTS" and info.details["ess"] >= 2000 and not info.warnings
    assert_refit(learner, *grid_moments(log_density, (-5, 3, 400), (-3, 3, 400))[1:])


def test_two_far_modes_are_not_passed_off_as_one():
    def mirrored(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal(0, 1)) ** 2, 0.1), obs=y)

    with pytest.warns(bcl.InferenceWarning, match="not mixed"):
        bcl.Learner(bcl.from_numpyro(mirrored)).update(y=np.full(5, 4.0))


@pytest.mark.parametrize("seed", range(3))
def test_a_mode_that_splits_in_a_later_batch_is_not_passed_off_as_one(seed):
    def mirrored(x, y):
        a = pyro.sample("a", pyro.distributions.Normal(0.0, 1.0))
        pyro.sample("y", pyro.distributions.Normal(x * a**2, 0.1), obs=y)

    learner = bcl.Learner(bcl.from_pyro(mirrored), seed=seed)
    assert learner.update(np.zeros(5), np.zeros(5)).details["sampler"] == "importance"
    target = bcl.Target(learner.model, Gaussian(), [learner.read([1.0] * 5, [4.0] * 5, None, {})])
    assert sampling._weighed(target, warm_start(target, learner.posterior, 8), ()) is None


def test_a_hierarchy_with_no_joint_mode_is_weighed():
    """With one row a group, the joint density rises all the way into the funnel."""

    def levels(group, y):
        scale = pyro.sample("scale", pyro.distributions.LogNormal(0.0, 1.0))
        with pyro.plate("groups", 80):
            level = pyro.sample("level", pyro.distributions.Normal(0.0, scale))
        pyro.sample("y", pyro.distributions.Normal(level[group], 1.0), obs=y)

    y = torch.randn(80).double()
    y *= 1.95 / y.square().mean().sqrt()  # a mode needs 2
    learner = bcl.Learner(bcl.from_pyro(levels))
    assert learner.update(group=np.arange(80), y=y).details["sampler"] == "importance"

    logs = torch.linspace(-3, 2, 2000).double()
    variance = 1 + (2 * logs).exp()
    weights = (-(logs**2 + 80 * variance.log() + y.square().sum() / variance) / 2).softmax(0)
    shrunk = 1 - 1 / variance
    means = torch.column_stack([logs, shrunk[:, None] * y])
    within = torch.cat([torch.zeros(1), (weights @ shrunk).expand(80)])
    assert_refit(
        learner, weights @ means, means.T.cov(correction=0, aweights=weights) + within.diag()
    )


def test_the_choice_follows_the_model():
    x = torch.randn(30, 2)
    y = (x[:, 0] > 0).long()

    def choice(module):
        model = bcl.from_module(module, bcl.likelihoods.Categorical())
        return bcl.Learner(model).update(x, y).details["chosen"]

    assert choice(mlp(2, 4, 2)) == "Laplace"
    assert choice(nn.Sequential(nn.Linear(2, 4), nn.ReLU(), bcl.GrowingLinear(4))).endswith(
        "moments"
    )
    assert choice(bcl.GrowingLinear(2)) == "Sampling on all the rows"


def test_a_model_that_outgrows_sampling_keeps_what_it_has_learnt(monkeypatch):
    monkeypatch.setattr(auto, "SMALL", 7)
    x = torch.randn(3, 40, 2) + 4 * torch.tensor([[1.0, 0], [0, 1], [-1, -1]])[:, None]
    learner = bcl.Learner(bcl.from_module(bcl.GrowingLinear(2), bcl.likelihoods.Categorical()))
    learner.update(x[:2].flatten(0, 1), ["a"] * 40 + ["b"] * 40)
    assert learner.update(x[2], ["c"] * 40).details["chosen"] == "OWM on all the rows"
    assert (learner.predict(x.flatten(0, 1)).probs.argmax(1) == torch.arange(120) // 40).sum() > 115


@pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")
def test_a_curve_that_is_learnt_region_by_region_is_kept():
    x = torch.linspace(-3, 3, 150)[:, None]
    net = nn.Sequential(nn.Linear(1, 50), nn.ReLU(), nn.Linear(50, 1))
    learner = bcl.Learner(bcl.from_module(net, bcl.likelihoods.Gaussian()))
    for part in x.chunk(3):
        learner.update(part, part.sin() + 0.1 * torch.randn_like(part))
    assert (learner.predict(x).mean - x.sin()).std() < 0.2  # a guess has 0.7
