import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from known import conjugate, grid_moments, learn, linear_module, linear_tasks, mlp, moments
from torch import nn

import bayes_cl as bcl

COUNT = 2000
ERROR = 4 / math.sqrt(
    COUNT / 4
)  # four standard errors, in sds, with a quarter of the particles effective


def evidence_error(learner):
    """Four sds: a stage at half the ESS adds a variance near 1/COUNT, doubled for poor mixing."""
    return 4 * math.sqrt(2 * sum(len(info.details["power"]) for info in learner.history) / COUNT)


@pytest.mark.parametrize("keep_data", [True, False])
@pytest.mark.parametrize("forgetting", [1.0, 0.5])
def test_after_moves_the_particles_match_the_posterior_of_all_the_data(keep_data, forgetting):
    tasks = linear_tasks()
    mean, covariance, evidence = conjugate(tasks, [forgetting**2, forgetting, 1.0])
    learner = learn(
        linear_module(), bcl.SMC(particles=COUNT, keep_data=keep_data, forgetting=forgetting), tasks
    )
    found_mean, found_covariance = moments(learner.posterior)
    assert ((found_mean - mean) / covariance.diagonal().sqrt()).abs().max() < ERROR
    assert (found_covariance.diagonal() / covariance.diagonal() - 1).abs().max() < math.sqrt(
        2
    ) * ERROR
    assert learner.stored == 60 * keep_data
    assert ("all the data" in learner.history[-1].approximation) == keep_data
    if forgetting == 1:
        assert sum(info.evidence for info in learner.history) == pytest.approx(
            evidence, abs=evidence_error(learner)
        )


def test_on_a_skewed_target_the_ess_is_as_asked_and_the_evidence_is_right():
    def program(x, y=None):
        pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.LogNormal(3.0, 2.0)) * x), obs=y)

    x, y = torch.ones(6, dtype=torch.float64), torch.tensor([0.0, 1, 0, 0, 0, 0])
    learner = learn(bcl.from_pyro(program), bcl.SMC(particles=COUNT, ess=0.7), [(x, y)])
    evidence, mean, variance = grid_moments(
        lambda z: (
            dist.Normal(3.0, 2.0).log_prob(z[:, 0]) + dist.Poisson(z.exp()).log_prob(y).sum(1)
        ),
        (-12, 6, 2000),
    )
    *stages, last = learner.history[0].details["ess"]
    assert (
        len(stages) >= 3
        and stages == pytest.approx([0.7 * COUNT] * len(stages), rel=1e-3)
        and last >= 0.699 * COUNT
    )
    assert learner.history[0].evidence == pytest.approx(evidence, abs=evidence_error(learner))
    assert abs(learner.posterior.mean["rate"] - mean) < ERROR * variance.sqrt()


def test_both_modes_survive_with_their_weights():
    def program(x, y=None):
        pyro.sample(
            "y", dist.Normal(pyro.sample("root", dist.Normal(0.8, 2.0)).square() * x, 0.5), obs=y
        )

    x, y = torch.ones(12, dtype=torch.float64), 4 + 0.5 * torch.randn(12, dtype=torch.float64)
    learner = learn(
        bcl.from_pyro(program), bcl.SMC(particles=COUNT), zip(x.chunk(3), y.chunk(3), strict=True)
    )
    grid = torch.linspace(-4, 4, 8001, dtype=torch.float64)
    weights = (
        dist.Normal(0.8, 2.0).log_prob(grid)
        + dist.Normal(grid[:, None] ** 2, 0.5).log_prob(y).sum(1)
    ).softmax(0)
    share = float((learner.sample(COUNT)["root"] < 0).float().mean())
    assert share == pytest.approx(float(weights[grid < 0].sum()), abs=ERROR / 2)


def test_a_large_network_samples_its_last_layer_and_says_so():
    model, x = bcl.from_module(mlp(40, 30, 2), bcl.likelihoods.Categorical()), torch.randn(60, 40)
    learner = learn(model, bcl.SMC(particles=50, epochs=50), [(x, x[:, 0] > 0)] * 2)
    assert list(learner.posterior.values) == ["2.weight", "2.bias"]
    assert all("last layer only" in info.note for info in learner.history)
    assert (learner.predict(x).probs.argmax(1) == (x[:, 0] > 0)).all()


def test_collapse_is_reported():
    def program(x, y=None):  # a thin shell, along which no straight move goes far
        radius = pyro.sample("w", dist.Normal(0.0, 1.0).expand([30]).to_event(1)).norm()
        pyro.sample("y", dist.Normal(radius * x, 1e-4), obs=y)

    with pytest.warns(bcl.InferenceWarning, match="collapsed"):
        learn(
            bcl.from_pyro(program),
            bcl.SMC(particles=40, moves=1),
            [(torch.ones(2).double(), torch.full((2,), 5.0))],
        )


def test_a_sampled_layer_that_heads_share_moves_under_every_heads_data():
    net = bcl.MultiHead(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), lambda: nn.Linear(1, 1))
    model, x = bcl.from_module(net, bcl.likelihoods.Gaussian(0.1)), torch.randn(20, 2)
    tasks = [(x, x[:, 0], 0), (x, 0 * x[:, 0], 1)]
    learner = learn(model, bcl.SMC(particles=100, select=("body.1", "heads"), epochs=200), tasks)
    assert (learner.predict(x, 0).mean - x[:, 0]).square().mean().sqrt() < 0.1
