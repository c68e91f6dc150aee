"""Each likelihood under each scheme, against quadrature of SciPy's densities."""

import functools

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from known import grid_moments, learn, mlp, moments
from scipy import stats
from torch import nn
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.models.networks.likelihoods import (
    Gaussian,
    HeteroscedasticGaussian,
    Likelihood,
    Poisson,
    StudentT,
)

ROWS = 100
X = np.random.default_rng(0).uniform(0.2, 1.5, ROWS)


class OwnPoisson(Likelihood):
    def distribution(self, outputs, theta):
        return dist.Poisson(outputs.exp(), validate_args=False).to_event(1)


class Overdispersed(Likelihood):
    """A Gaussian with a noise site of its own, that offers nothing."""

    @property
    def sites(self):
        return {"spread": 1.0}

    def distribution(self, outputs, theta):
        sd = theta["spread"].exp()[..., None, None]
        return dist.Normal(outputs, sd, validate_args=False).to_event(1)


# Each has two values (a, b) under N(0, 1): the likelihood, the layer's shape, and y's law.
CASES = {
    "poisson": (Poisson(), (1, True), lambda a, b, x=X: stats.poisson(np.exp(a * x + b))),
    "own poisson": (OwnPoisson(), (1, True), lambda a, b, x=X: stats.poisson(np.exp(a * x + b))),
    "student": (StudentT(4, 0.5), (1, True), lambda a, b, x=X: stats.t(4, a * x + b, 0.5)),
    "student's scale": (
        StudentT(4, None, 1.0),
        (1, False),
        lambda a, b, x=X: stats.t(4, a * x, np.exp(b)),
    ),
    "own site": (Overdispersed(), (1, False), lambda a, b, x=X: stats.norm(a * x, np.exp(b))),
    "heteroscedastic": (
        HeteroscedasticGaussian(),
        (2, False),
        lambda a, b, x=X: stats.norm(a * x, np.exp(b * x)),
    ),
}


def build(name):
    likelihood, (outputs, bias), _ = CASES[name]
    return bcl.from_module(nn.Linear(1, outputs, bias).double(), likelihood)


def log_density(law, y):
    return law.logpmf(y) if hasattr(law.dist, "pmf") else law.logpdf(y)


@functools.cache
def truth(name, prior_precision=1.0):
    """The rows, and the posterior's mean and sd."""
    law = CASES[name][2]
    y = law(0.9, 0.4).rvs(random_state=1).astype(float)

    def log_posterior(points):
        terms = log_density(law(*points.numpy().T[..., None]), y).sum(1)
        return torch.tensor(terms) - prior_precision * points.square().sum(1) / 2

    _, mean, covariance = grid_moments(log_posterior, (-0.3, 2.1, 81), (-0.8, 1.6, 81))
    return torch.tensor(X)[:, None], torch.tensor(y), mean, covariance.diagonal().sqrt()


def flat(sites):
    return torch.cat([value.flatten() for value in sites.values()])


BAYESIAN = {
    "vcl": bcl.VCL(covariance="full", epochs=250, lr=0.05),
    "laplace": bcl.Laplace(),
    "smc": bcl.SMC(particles=400, moves=3),
}


@pytest.mark.parametrize("scheme", BAYESIAN)
@pytest.mark.parametrize("name", CASES)
def test_the_posterior_of_two_tasks(name, scheme):
    x, y, mean, sd = truth(name)
    learner = learn(build(name), BAYESIAN[scheme], zip(x.chunk(2), y.chunk(2), strict=True))
    posterior = learner.posterior
    # These bounds are for the Gaussian approximation of 50 rows, which is the larger error.
    assert ((flat(posterior.mean) - mean).abs() < 0.5 * sd).all()
    assert_close(flat(posterior.variance).sqrt(), sd, rtol=0.25, atol=0)
    law = CASES[name][2](*mean.numpy())
    prediction = learner.predict(x)
    assert ((prediction.mean.numpy() - law.mean()) / law.std()).std() < 0.1
    assert prediction.std.numpy() == pytest.approx(law.std(), rel=0.15)
    expected = log_density(law, y.numpy()).mean()
    assert float(prediction.log_prob(y).mean()) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("name", CASES)
def test_adf_equals_a_filter_by_quadrature(name):
    """The exact posterior is no reference: ADF's early projections move it by up to 0.7 sd."""
    x, y = (part[:10] for part in truth(name)[:2])
    mean = torch.zeros(2).double()
    covariance = torch.eye(2).double()
    for row, target in zip(x.numpy(), y.numpy(), strict=True):
        belief = dist.MultivariateNormal(mean, covariance)

        def tilted(points, belief=belief, row=row, target=target):
            law = CASES[name][2](*points.numpy().T, row)
            return belief.log_prob(points) + torch.tensor(log_density(law, target))

        axes = zip(mean - 5 * belief.stddev, mean + 5 * belief.stddev, (201, 201), strict=True)
        _, mean, covariance = grid_moments(tilted, *axes)
    posterior = learn(build(name), bcl.ADF(shuffle=False), [(x, y)]).posterior
    assert_close(moments(posterior), (mean, covariance), rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    "scheme",
    [bcl.OWM(epochs=300), bcl.Joint(), bcl.FineTune(), bcl.EWC(), bcl.SI(epochs=300, lr=0.05)],
    ids=lambda scheme: type(scheme).__name__,
)
@pytest.mark.parametrize("name", CASES)
def test_a_point_fit_finds_the_peak(name, scheme):
    owm = isinstance(scheme, bcl.OWM)
    x, y, mean, sd = truth(name, 0.0 if owm else 1.0)  # its SGD has no prior
    learner = bcl.Learner(build(name), scheme)
    if owm and CASES[name][0].sites:
        with pytest.raises(bcl.InputError, match=type(CASES[name][0]).__name__):
            learner.update(x, y)
        return
    learner.update(x, y)
    assert ((flat(learner.posterior.mean) - mean).abs() < 0.3 * sd).all()


@pytest.mark.parametrize(
    "likelihood", [Poisson(), StudentT(5), Gaussian(), HeteroscedasticGaussian()], ids=repr
)
def test_each_fisher_information_is_the_variance_of_simulated_scores(likelihood):
    outputs = torch.tensor([0.5, -0.3]).expand(1000, 2)
    point = dict.fromkeys(likelihood.sites, torch.tensor(-0.4))
    simulated = Likelihood.hessian_root(likelihood, outputs, point)
    exact = likelihood.hessian_root(outputs, point)
    # 256,000 draws of scores whose squares have a relative sd below 4: four standard errors.
    assert_close((simulated @ simulated.mT).mean(0), exact[0] @ exact[0].T, rtol=0.032, atol=0.03)
    assert_close(
        Likelihood.site_information(likelihood, outputs, point),
        likelihood.site_information(outputs, point),
        rtol=0.032,
        atol=0,
    )


@pytest.mark.parametrize("y", [0.7, 6.0])
@pytest.mark.parametrize(
    "likelihood", [StudentT(3, 0.2), StudentT(50, 1.0), HeteroscedasticGaussian()], ids=repr
)
def test_log_mass_is_the_integral_over_gaussian_outputs(likelihood, y):
    width = 1 if isinstance(likelihood, StudentT) else 2
    outputs = dist.Normal(
        torch.tensor([0.2, -0.1]).double()[:width], torch.tensor([0.8, 0.4]).double()[:width]
    )
    y = torch.tensor([[y]]).double()
    expected = grid_moments(
        lambda f: outputs.log_prob(f).sum(1) + likelihood.log_prob(f[:, None], {}, y)[:, 0],
        *[(-7, 9, 801), (-3, 4, 141)][:width],
    )[0]
    found = likelihood.log_mass(
        np, outputs.mean.numpy(), outputs.variance.numpy(), {}, y[0].numpy()
    )
    assert found == pytest.approx(expected, abs=1e-3)


class Unbatched(Likelihood):
    def distribution(self, outputs, theta):
        return dist.Poisson(outputs.exp())


@pytest.mark.parametrize(
    "likelihood, scheme, y, message",
    [
        (OwnPoisson(), bcl.ADF(), [1, 2], "cannot propagate a OwnPoisson"),
        (Poisson(), bcl.Laplace(), [1, -2], "row 1, which Poisson cannot give"),
        (Poisson(), bcl.Laplace(), [1.5, 2], "row 0, which Poisson cannot give"),
        (Poisson(), bcl.Laplace(), [[1, 2], [1, 2]], "Poisson explains 1 targets"),
        (Unbatched(), bcl.Laplace(), [1, 2], r"Unbatched.distribution.*to_event\(1\)"),
        (HeteroscedasticGaussian(), bcl.Laplace(), [1, 2], "a mean and a log sd"),
    ],
)
def test_refusals(likelihood, scheme, y, message):
    with pytest.raises(bcl.InputError, match=message):
        learn(bcl.from_module(mlp(1, 3, 1), likelihood), scheme, [(torch.ones(2, 1), y)])


def test_a_subclass_with_another_density_inherits_no_closed_form():
    class Shifted(Gaussian):
        def distribution(self, outputs, theta):
            return super().distribution(outputs + 3, theta)

    model = bcl.from_module(nn.Linear(1, 1), Shifted(1.0))
    learner = learn(model, bcl.OWM(epochs=200), [(torch.zeros(20, 1), torch.full((20,), 5.0))])
    assert float(learner.posterior.mean["bias"]) == pytest.approx(2, abs=0.01)
