from dataclasses import replace

import numpyro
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
)
from pyro.infer.autoguide import AutoDelta, AutoMultivariateNormal
from torch import nn
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.posteriors import Block, Gaussian
from bayes_cl.schemes import vcl

pytestmark = pytest.mark.filterwarnings("error::bayes_cl.errors.InferenceWarning")
TASKS = linear_tasks()


def assert_near(posterior, mean, sd, mean_error, sd_error):
    found_mean, covariance = moments(posterior)
    assert ((found_mean - mean) / sd).abs().max() < mean_error
    assert (covariance.diagonal().sqrt() / sd - 1).abs().max() < sd_error


@pytest.fixture
def wrong_mode(monkeypatch):
    """On these tasks the Laplace start is the answer, so move it 2 sds and halve its variance."""
    sharpened = vcl.sharpened

    def spoilt(*args):
        exact, jitter = sharpened(*args)
        ((layout, loc, precision),) = exact.parts()
        loc = layout.unflatten(loc + precision.colour(torch.full_like(loc, 2.0)))
        return Gaussian(loc, (Block(tuple(layout), precision.scaled(2)),)), jitter

    for module in (vcl, vcl.starts):
        monkeypatch.setattr(module, "sharpened", spoilt)


# The last 50 steps, of 32 independent draws each, leave an sd about 1/√(2·1600) ≈ 2% off in each
# task. That is 4% of a precision, which weighs a mean against a next task several sds away.
@pytest.mark.parametrize("model", [linear_module, lambda: bcl.from_pyro(linear_program)])
@pytest.mark.parametrize("coreset", [None, bcl.coresets.Random(8)])
def test_full_covariance_finds_the_conjugate_posterior(model, coreset, wrong_mode):
    mean, covariance, evidence = conjugate(TASKS)
    learner = learn(model(), bcl.VCL(covariance="full"), TASKS, coreset=coreset)
    assert_near(learner.posterior, mean, covariance.diagonal().sqrt(), 0.25, 0.08)
    if coreset is None:
        assert sum(info.evidence for info in learner.history) == pytest.approx(evidence, abs=0.6)


def test_the_matrix_normal_guide_finds_it_too(wrong_mode):
    mean, covariance, _ = conjugate(TASKS)
    learner = learn(linear_module(), bcl.VCL(covariance="kronecker", epochs=500, samples=32), TASKS)
    assert_near(learner.posterior, mean, covariance.diagonal().sqrt(), 0.06, 0.03)


@pytest.mark.parametrize("start", [None, "previous", "maximum-likelihood", "fresh", "mode"])
@pytest.mark.parametrize("kl_weight", [1.0, 0.25])
def test_mean_field_has_the_exact_mean_and_the_conditional_variances(start, kl_weight):
    mean, covariance, _ = conjugate(TASKS[:1], [1 / kl_weight])
    learner = learn(
        linear_module(), bcl.VCL(start=start, kl_weight=kl_weight), TASKS[:1], check=False
    )
    assert_near(learner.posterior, mean, covariance.inverse().diagonal().rsqrt(), 0.2, 0.08)


@pytest.mark.parametrize("kind", ["module", "program"])
def test_new_sites_start_narrow_even_at_zero_and_carried_ones_as_they_were(kind):
    net = mlp(3, 4, 1).double()
    for parameter in net[2].parameters():
        nn.init.zeros_(parameter)
    module = bcl.from_module(net, bcl.likelihoods.Gaussian(0.5))
    model = module if kind == "module" else bcl.from_pyro(linear_program)
    standstill = bcl.VCL(start="previous", epochs=1, lr=1e-9, scale_lr=1e-9, initial_variance=1e-3)
    with pytest.warns(bcl.InferenceWarning, match="converge|guessing"):
        learner = learn(model, standstill, TASKS[:1])
        learner.scheme = replace(standstill, initial_variance=1e-5)
        learner.update(*TASKS[1])
    for variance in learner.posterior.variance.values():
        assert_close(variance, torch.full_like(variance, 1e-3))


def test_defaults_converge_on_unstandardised_data_with_wide_priors():
    def program(x, y=None):
        beta = pyro.sample("beta", dist.Normal(torch.zeros(2), 1000.0).to_event(1))
        sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
        pyro.sample("y", dist.Normal(beta[0] + beta[1] * x, sigma), obs=y)

    def log_density(points):
        log_sigma, intercept, slope = points.T
        sums = (
            [(x**k).sum() for k in range(3)],
            [(y * x**k).sum() for k in range(2)],
            y.square().sum(),
        )
        squares = sums[2] - 2 * (intercept * sums[1][0] + slope * sums[1][1])
        squares = (
            squares
            + intercept**2 * sums[0][0]
            + 2 * intercept * slope * sums[0][1]
            + slope**2 * sums[0][2]
        )
        prior = (
            dist.HalfCauchy(2.5).log_prob(log_sigma.exp())
            + log_sigma
            - (intercept**2 + slope**2) / 2e6
        )
        return prior - len(x) * log_sigma - squares / (2 * (2 * log_sigma).exp())

    x = 100 + 15 * torch.randn(400, dtype=torch.float64)
    y = 26 + 0.6 * x + 18 * torch.randn(400, dtype=torch.float64)
    _, mean, covariance = grid_moments(
        log_density, (2.6, 3.2, 31), (-20, 70, 141), (0.15, 1.05, 141)
    )
    tasks = zip(x.float().chunk(4), y.float().chunk(4), strict=True)
    posterior = learn(bcl.from_pyro(program), bcl.VCL(covariance="full"), tasks).posterior
    # The projection itself is not exact here.
    assert_near(posterior, mean, covariance.diagonal().sqrt(), 0.3, 0.1)


def test_a_funnel_with_no_mode_still_converges():
    def schools(x, y=None):
        tau = pyro.sample("tau", dist.HalfCauchy(5.0))
        with pyro.plate("schools", 8):
            effects = pyro.sample("effects", dist.Normal(0.0, tau))
        pyro.sample("y", dist.Normal(effects[x], 3.0), obs=y)

    x = torch.arange(8).repeat(3)
    y = 4 * torch.randn(8)[x] + 3 * torch.randn(24)
    tau = learn(bcl.from_pyro(schools), bcl.VCL(covariance="full"), [(x, y)]).sample(1000)["tau"]
    means = y.view(3, 8).mean(0).double()
    _, centre, spread = grid_moments(
        lambda t: (
            dist.Normal(0, ((2 * t).exp() + 3).sqrt()).log_prob(means).sum(1)
            + dist.HalfCauchy(5.0).log_prob(t[:, 0].exp())
            + t[:, 0]
        ),
        (-8, 5, 500),
    )
    assert abs(tau.log().mean() - centre) < spread.sqrt() / 2


@pytest.mark.parametrize(
    "model", [linear_module, lambda: bcl.from_module(mlp(3, 9, 1), bcl.likelihoods.Gaussian(0.5))]
)
def test_too_short_a_fit_warns(model):
    with pytest.warns(bcl.InferenceWarning, match="converge"):
        learn(model(), bcl.VCL(start="fresh", epochs=5), TASKS[:1])


def test_an_autoguide_is_fitted_against_the_carried_prior():
    mean, covariance, _ = conjugate(TASKS[:2])
    scheme = bcl.VCL(
        guide=AutoMultivariateNormal, covariance="full", epochs=600, lr=0.05, samples=2
    )
    posterior = learn(bcl.from_pyro(linear_program), scheme, TASKS[:2]).posterior
    assert_near(posterior, mean, covariance.diagonal().sqrt(), 0.5, 0.25)


def test_a_handwritten_guide_on_a_constrained_site():
    def program(x, y=None):
        pyro.sample(
            "y",
            dist.Normal(pyro.sample("scale", dist.LogNormal(0.0, 1.0)).log() + 0 * x, 1.0),
            obs=y,
        )

    def guide(x, y=None):
        sd = pyro.param("sd", torch.tensor(0.5), constraint=dist.constraints.positive)
        pyro.sample("scale", dist.LogNormal(pyro.param("loc", torch.tensor(0.0)), sd))

    y = torch.tensor([2.0, 3.0, 1.0])
    posterior = learn(
        bcl.from_pyro(program),
        bcl.VCL(guide=guide, epochs=300, samples=4, lr=0.05),
        [(y, y), (y, y)],
    ).posterior
    # A dropped Jacobian would shift the mean by 1/7.
    assert_close(posterior.loc["scale"], torch.tensor(12 / 7), atol=0.07, rtol=0)
    assert_close(posterior.variance["scale"], torch.tensor(1 / 7), atol=0, rtol=0.25)


@pytest.mark.filterwarnings("ignore::bayes_cl.errors.InferenceWarning")
def test_a_point_guide_is_refused():
    with pytest.raises(ValueError, match="all its mass on one value"):
        learn(bcl.from_pyro(linear_program), bcl.VCL(guide=AutoDelta, epochs=2), TASKS[:1])


@pytest.mark.parametrize("engine", ["pyro", "numpyro"])
@pytest.mark.parametrize("anneal, travel", [(True, 15.5), (False, 20)])
def test_adam_moves_by_the_sum_of_its_rates_down_a_steady_slope(engine, anneal, travel):
    """20 steps: 11 at the full rate and then 0.9, …, 0.1 of it, or all at the full rate."""
    model = bcl.from_pyro(far_mean) if engine == "pyro" else bcl.from_numpyro(far_mean_in_numpyro)
    scheme = bcl.VCL(start="previous", epochs=20, lr=1e-3, anneal=anneal, beta2=0.999)
    means = []
    for settings in (replace(scheme, lr=1e-9), scheme):
        learner = bcl.Learner(model, settings)
        with pytest.warns(bcl.InferenceWarning, match="not converged"):
            learner.update(torch.zeros(4, 1), torch.full((4,), 1e4))
        means.append(float(learner.posterior.mean["mean"]))
    assert means[1] - means[0] == pytest.approx(1e-3 * travel, rel=1e-3)


def far_mean(x, y=None):
    pyro.sample("y", dist.Normal(pyro.sample("mean", dist.Normal(0.0, 1.0)) + x[:, 0], 1.0), obs=y)


def far_mean_in_numpyro(x, y=None):
    normal = numpyro.distributions.Normal
    numpyro.sample("y", normal(numpyro.sample("mean", normal(0.0, 1.0)) + x[:, 0], 1.0), obs=y)
