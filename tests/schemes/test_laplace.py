import pyro
import pyro.distributions as dist
import pytest
import torch
from known import learn, linear_program, mlp, moments
from torch import nn
from torch.testing import assert_close

import bayes_cl as bcl


def test_a_program_gets_its_mode_and_exact_hessian():
    def program(x, y=None):
        pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.Gamma(3.0, 2.0)) * x), obs=y)

    x, y = torch.ones(4, dtype=torch.float64), torch.tensor([1.0, 4, 0, 2])
    posterior = learn(bcl.from_pyro(program), bcl.Laplace(), [(x, y)]).posterior
    # In log space the Gamma(10, 6) posterior has its mode at log(10/6), with curvature 10.
    assert (float(posterior.loc["rate"].exp()), float(posterior.variance["rate"])) == pytest.approx(
        (10 / 6, 0.1)
    )


@pytest.mark.parametrize("covariance", ["diagonal", "kronecker", "full"])
def test_collinear_inputs_give_positive_variances_and_distinct_draws(covariance):
    x = torch.randn(50, 1).expand(50, 4) * 1e3
    model = bcl.from_module(nn.Linear(4, 1), bcl.likelihoods.Gaussian(1e-3), prior_scale=1e4)
    learner = learn(model, bcl.Laplace(covariance=covariance), [(x, x[:, 0])])
    assert all(
        ((variance > 0) & variance.isfinite()).all()
        for variance in learner.posterior.variance.values()
    )
    assert learner.sample(5)["bias"].unique().numel() == 5
    assert (learner.history[0].details["jitter"] > 0) == (covariance == "full")


def test_a_network_predicts_through_its_linearisation_because_sampling_fails():
    x = torch.linspace(-2, 2, 40)[:, None]
    model = bcl.from_module(mlp(1, 30, 30, 1), bcl.likelihoods.Gaussian(0.1))
    learner = learn(model, bcl.Laplace(epochs=400), [(x, x[:, 0].sin())])
    default, sampled = learner.predict(x), learner.predict(x, method="sampled")
    assert (default.method, sampled.method, learner.history[0].prediction) == (
        "linearised",
        "sampled",
        "linearised",
    )
    assert default.log_prob(x.sin()).mean() > sampled.log_prob(x.sin()).mean() + 1


def test_the_plug_in_probability_is_the_exact_one_where_the_linearised_is_underconfident():
    """With a flat prior on the logit, the posterior is Beta(19, 1), whose mean is 19/20."""
    model = bcl.from_module(nn.Linear(1, 1, bias=False), bcl.likelihoods.Bernoulli(), 1e3)
    x, y = torch.ones(20, 1), torch.arange(20) > 0
    learner = learn(model, bcl.Laplace(prediction="plug-in"), [(x, y)])
    plug_in, linearised = learner.predict(x[:1]), learner.predict(x[:1], method="linearised")
    assert float(plug_in.mean) == pytest.approx(19 / 20, abs=1e-4)
    assert float(plug_in.log_prob(y[:1]).exp()) == pytest.approx(1 / 20, abs=1e-4)
    assert float(linearised.mean) < 0.94
    assert float(plug_in.std**2) == pytest.approx(19 / 400, abs=1e-4)
    shares = [float(one.model_variance / one.std**2) for one in (plug_in, linearised)]
    assert shares[0] == pytest.approx(shares[1], 1e-4)


def test_a_head_is_not_moderated_once_the_body_has_moved_without_it():
    x = torch.randn(60, 3)
    net = bcl.MultiHead(mlp(3, 8, 1)[:2], lambda: nn.Linear(8, 2))
    tasks = [(x, (x[:, head] > 0).long(), head) for head in (0, 1)]
    learner = learn(bcl.from_module(net, bcl.likelihoods.Categorical()), bcl.Laplace(), tasks)
    for head, is_plug_in in enumerate([True, False]):
        own, mode = (learner.predict(3 * x, head, method=one).probs for one in (None, "plug-in"))
        assert own.allclose(mode) == is_plug_in


def test_a_classifier_with_hidden_layers_is_moderated_far_from_its_rows_and_a_regression_cannot():
    x = torch.randn(60, 3)
    classifier = bcl.from_module(mlp(3, 8, 2), bcl.likelihoods.Categorical())
    learner = learn(classifier, bcl.Laplace(), [(x, (x[:, 0] > 0).long())])
    prediction = learner.predict(x)
    mode, far = learner.predict(x, method="mean"), learner.predict(1e4 * x)
    assert prediction.method == "moderated"
    assert prediction.probs.isclose(mode.probs).all(1).sum() >= 30  # those below the median
    assert prediction.probs.argmax(1).equal(mode.probs.argmax(1))
    assert far.probs.max() < 0.6 < learner.predict(1e4 * x, method="plug-in").probs.amax(1).min()
    labels = torch.zeros(60, dtype=torch.long)
    assert far.importance(labels).log_prob.allclose(far.probs[:, 0].log())
    assert (far.sample(100).float().mean() - far.probs[:, 1].mean()).abs() < 4 * 0.5 / 6000**0.5
    assert (prediction.model_variance > 0).all()
    regression = bcl.from_module(nn.Linear(3, 1), bcl.likelihoods.Gaussian(1.0))
    with pytest.raises(bcl.InputError, match="for classifiers"):
        learn(regression, bcl.Laplace(prediction="plug-in"), [(x, x[:, 0])])
    with pytest.raises(bcl.InputError, match="for classifiers"):
        learn(regression, bcl.Laplace(), [(x, x[:, 0])]).predict(x, method="plug-in")


def test_the_state_does_not_grow_with_the_tasks(tmp_path):
    learner = bcl.Learner(
        bcl.from_module(mlp(3, 8, 2), bcl.likelihoods.Categorical()), bcl.Laplace(epochs=1)
    )
    shapes = set()
    for _ in range(4):
        learner.update(torch.randn(10, 3), torch.randint(2, (10,)))
        shapes.add(
            tuple(
                (block.precision.outputs.shape, block.precision.inputs.shape)
                for block in learner.posterior.blocks
            )
        )
    assert shapes == {(((8, 8), (4, 4)), ((2, 2), (9, 9)))}


def test_the_curvature_weight_scales_the_datas_precision_and_is_recorded():
    task = torch.randn(9, 2, dtype=torch.float64), torch.randn(9, dtype=torch.float64)
    plain, heavy = (
        learn(bcl.from_pyro(linear_program), bcl.Laplace(curvature_weight=w), [task])
        for w in (1, 3)
    )
    data, weighted = (
        moments(learner.posterior)[1].inverse() - torch.eye(3) / 4 for learner in (plain, heavy)
    )
    assert_close(weighted, 3 * data)
    assert heavy.history[0].details["curvature_weight"] == 3


def test_a_large_program_gets_the_fishers_diagonal():
    x = torch.randn(300, 1100)
    learner = learn(bcl.from_pyro(linear_program), bcl.Laplace(epochs=1), [(x, x[:, 0])])
    ratio = (1 / learner.posterior.variance["weight"] - 1 / 4) / (x.square().sum(0) / 0.25)
    assert float(ratio.mean()) == pytest.approx(
        1, abs=4 * (2 / 300) ** 0.5
    )  # one simulated residual a row


def test_a_first_task_that_can_be_interpolated_does_not_collapse_the_noise():
    x = torch.randn(405, 10)
    y = x.sum(1) + 0.5 * torch.randn(405)
    learner = learn(
        bcl.from_module(nn.Linear(10, 1), bcl.likelihoods.Gaussian()),
        bcl.Laplace(),
        [(x[:5], y[:5]), (x[5:], y[5:])],
    )
    assert float(learner.posterior.loc["noise_scale"].exp()) == pytest.approx(0.5, rel=4 / 800**0.5)
    assert (learner.posterior.loc["weight"] - 1).abs().max() < 4 * 0.5 / 400**0.5


def test_the_noise_is_at_the_mode_of_its_marginal():
    x, y = torch.randn(12, 5, dtype=torch.float64), torch.randn(12, dtype=torch.float64)
    model = bcl.from_module(nn.Linear(5, 1, bias=False).double(), bcl.likelihoods.Gaussian())
    levels = torch.linspace(-3, 3, 3001, dtype=torch.float64)
    marginal = dist.MultivariateNormal(
        0 * y, x @ x.T + (2 * levels).exp()[:, None, None] * torch.eye(12)
    )
    best = levels[(marginal.log_prob(y) - levels.square() / 18).argmax()]
    assert_close(
        learn(model, bcl.Laplace(), [(x, y)]).posterior.loc["noise_scale"], best, atol=0.004, rtol=0
    )


def test_forgetting_does_not_widen_a_head_that_only_shares_a_block():
    model = bcl.from_module(
        bcl.MultiHead(nn.Identity(), lambda: nn.Linear(2, 1)), bcl.likelihoods.Gaussian()
    )
    x = torch.randn(20, 2)
    learner = learn(model, bcl.Laplace(forgetting=0.5), [(x, torch.randn(20), 0)])
    before = learner.posterior.variance["heads.0.weight"]
    for _ in range(6):
        learner.update(x, torch.randn(20), 1)
    assert_close(learner.posterior.variance["heads.0.weight"], before, rtol=0.2, atol=0)
