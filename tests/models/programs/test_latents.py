"""Latents of each row, against the same models with those latents integrated out by hand."""

import warnings

import numpy as np
import numpyro
import pyro
import pytest
import torch
from engines_alike import NUMPYRO, PYRO, fitted
from scipy import stats
from torch.testing import assert_close

import bayes_cl as bcl

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=60)
Y = 3 + 0.5 * X + RANDOM.normal(0, np.hypot(1.5, 0.8), 60)
EFFECTS = [{"x": X[:30], "y": Y[:30]}, {"x": X[30:], "y": Y[30:]}]
LOADINGS = np.array([[1.5, 0.0], [0.8, 1.2], [-0.6, 0.7], [0.3, -1.0]])
POINTS = RANDOM.normal(size=(80, 2)) @ LOADINGS.T + RANDOM.normal(1, 0.6, (80, 4))
FACTORS = [{"y": POINTS[:40]}, {"y": POINTS[40:]}]


def random_effects(ppl, by_hand=False):
    def program(x, y=None):
        mu = ppl.sample("mu", ppl.dist.Normal(0.0, 5.0))
        slope = ppl.sample("slope", ppl.dist.Normal(0.0, 1.0))
        tau = ppl.sample("tau", ppl.dist.LogNormal(0.0, 0.5))
        with ppl.plate("rows", len(x)):
            effect = mu if by_hand else ppl.sample("effect", ppl.dist.Normal(mu, tau))
            noise = (tau**2 + 0.8**2) ** 0.5 if by_hand else 0.8
            ppl.sample("obs", ppl.dist.Normal(effect + slope * x, noise), obs=y)

    return ppl.model(program)


def pca(ppl, by_hand=False):
    """The prior's mean fixes the rotation of the loadings."""
    centre = ppl.xp.asarray(LOADINGS)

    def program(y):
        loadings = ppl.sample("loadings", ppl.dist.Normal(centre, 0.25).to_event(2))
        mean = ppl.sample("mean", ppl.dist.Normal(0 * centre[:, 0], 3.0).to_event(1))
        noise = ppl.sample("noise", ppl.dist.LogNormal(-0.5, 0.3))
        with ppl.plate("rows", len(y)):
            if by_hand:
                covariance = loadings @ loadings.T + noise**2 * ppl.xp.eye(4)
                return ppl.sample("obs", ppl.dist.MultivariateNormal(mean, covariance), obs=y)
            z = ppl.sample("z", ppl.dist.Normal(0 * centre[0], 1.0).to_event(1))
            ppl.sample("obs", ppl.dist.Normal(mean + z @ loadings.T, noise).to_event(1), obs=y)

    return ppl.model(program)


def known_scales(y):
    mu = pyro.sample("mu", pyro.distributions.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", pyro.distributions.Normal(mu, 1.0))
        pyro.sample("obs", pyro.distributions.Normal(z, 1.0), obs=y)


def assert_same_posterior(found, expected, shift, ratio):
    assert set(found.posterior.layout) == set(expected.posterior.layout)
    for name, variance in expected.posterior.variance.items():
        gap = (found.posterior.mean[name] - expected.posterior.mean[name]) / variance.sqrt()
        assert gap.abs().max() < shift, name
        assert (found.posterior.variance[name] / variance).log().abs().max() / 2 < ratio, name


def assert_same_density(found, expected, batch):
    """Each estimate's variance is about 1/ESS − 1/draws."""
    inputs = {name: values for name, values in batch.items() if name != "y"} or batch
    ours, theirs = (one.predict(inputs).importance(batch["y"]) for one in (found, expected))
    assert ((ours.log_prob - theirs.log_prob).abs() < 0.02 + 4 * ours.ess**-0.5).all()
    assert abs((ours.log_prob - theirs.log_prob).mean()) < 0.02
    assert_close(ours.ess / theirs.ess, torch.ones_like(ours.ess), atol=0.35, rtol=0)


@pytest.mark.parametrize(
    "ppl, build, batches",
    [(NUMPYRO, random_effects, EFFECTS), (PYRO, pca, FACTORS)],
)
def test_laplace_equals_that_of_the_marginal_model(ppl, build, batches):
    scheme = bcl.Laplace(integrate=())
    found = fitted(build(ppl), *batches, scheme=scheme, check=False)
    expected = fitted(build(ppl, by_hand=True), *batches, scheme=scheme, check=False)
    assert_same_posterior(found, expected, shift=1e-3, ratio=1e-3)
    for ours, theirs in zip(found.history, expected.history, strict=True):
        assert ours.evidence == pytest.approx(theirs.evidence, abs=1e-3)
    assert_same_density(found, expected, batches[0])


@pytest.mark.parametrize("build, batches", [(random_effects, EFFECTS), (pca, FACTORS)])
def test_vcl_equals_that_of_the_marginal_model(build, batches):
    """Both fits meet the same draws of the global sites, which leaves no Monte Carlo error."""
    scheme = bcl.VCL(covariance="full", epochs=25, samples=4)
    with warnings.catch_warnings(action="ignore"):  # neither needs to converge
        found = fitted(build(PYRO), *batches, scheme=scheme, check=False)
        expected = fitted(build(PYRO, by_hand=True), *batches, scheme=scheme, check=False)
    assert_same_posterior(found, expected, shift=1e-2, ratio=1e-2)
    assert found.history[1].evidence == pytest.approx(expected.history[1].evidence, abs=1e-2)


def test_nuts_samples_them_and_keeps_only_the_global_sites():
    batches = {"y": Y[:10]}, {"y": Y[10:20]}
    with warnings.catch_warnings(action="ignore"):  # that the chains are short
        learner = fitted(
            bcl.from_pyro(known_scales), *batches, scheme=bcl.NUTS(chains=4, draws=150)
        )
    error = learner.history[-1].details["ess"] ** -0.5
    assert error < 0.07 and list(learner.posterior.layout) == ["mu"]
    mean, sd = Y[:20].sum() / 2 / 11, 11**-0.5
    assert abs(learner.posterior.mean["mu"] - mean) < 4 * error * sd
    assert abs(learner.posterior.variance["mu"].sqrt() / sd - 1) < 4 * error
    log_prob = learner.predict(y=[2.0, 3.0]).log_prob([2.0, 3.0])
    expected = stats.norm.logpdf([2.0, 3.0], mean, np.sqrt(2 + sd**2))
    assert_close(log_prob, torch.tensor(expected), atol=4 * error * sd, rtol=0)


def eight_schools(J, sigma, y=None):
    mu = numpyro.sample("mu", numpyro.distributions.Normal(0, 5))
    tau = numpyro.sample("tau", numpyro.distributions.HalfCauchy(5))
    with numpyro.plate("J", J):
        theta = numpyro.sample("theta", numpyro.distributions.Normal(mu, tau))
        numpyro.sample("obs", numpyro.distributions.Normal(theta, sigma), obs=y)


@pytest.mark.parametrize("centred", [True, False])
def test_eight_schools_is_right_or_warns_of_its_divergences(centred):
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    sigma = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    config = {"theta": numpyro.infer.reparam.LocScaleReparam(centered=0)}
    program = eight_schools if centred else numpyro.handlers.reparam(eight_schools, config)
    batches = [{"J": 4, "sigma": sigma[rows], "y": y[rows]} for rows in (slice(4), slice(4, 8))]
    with warnings.catch_warnings(action="ignore"):
        learner = fitted(bcl.from_numpyro(program), *batches, scheme=bcl.NUTS())
    draws = learner.sample(4000)
    reference = {"mu": (4.4105, 3.3093), "tau": (3.6021, 3.1985)}  # posteriordb's, from Stan
    right = all(
        abs(draws[name].mean() - mean) < 0.15 * sd for name, (mean, sd) in reference.items()
    )
    warned = any("diverged" in message for message in learner.history[-1].warnings)
    assert set(draws) == {"mu", "tau"}
    assert right or (centred and warned)


def overdispersed(y):
    level = pyro.sample("level", pyro.distributions.Normal(0.0, 2.0))
    with pyro.plate("rows", len(y)):
        rate = pyro.sample("rate", pyro.distributions.Gamma(2.0, 2.0 / level.exp()))
        pyro.sample("obs", pyro.distributions.Poisson(rate), obs=y)


def test_a_constrained_latent_that_is_not_gaussian_gives_the_negative_binomial():
    counts = np.array([0.0, 1, 3, 12, 500])
    model = bcl.from_pyro(overdispersed)
    task = bcl.Learner(model, bcl.Laplace()).read({"y": counts}, None, None, {})
    levels = np.array([-1.0, 0.5, 4.0])
    expected = stats.nbinom.logpmf(counts, 2, 2 / (2 + np.exp(levels[:, None])))
    found = model.log_likelihood({"level": torch.tensor(levels)}, task)
    assert_close(found, torch.tensor(expected), atol=2e-3, rtol=0)


def test_discrete_and_continuous_latents_of_one_row_are_both_integrated_out():
    def program(y):
        shift = pyro.sample("shift", pyro.distributions.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            kind = pyro.sample("kind", pyro.distributions.Bernoulli(0.3))
            z = pyro.sample("z", pyro.distributions.Normal(shift * kind, 1.0))
            pyro.sample("obs", pyro.distributions.Normal(z, 0.5), obs=y)

    model = bcl.from_pyro(program)
    task = bcl.Learner(model, bcl.Laplace()).read({"y": X[:6]}, None, None, {})
    parts = [stats.norm.pdf(X[:6], mean, np.hypot(1, 0.5)) for mean in (0, 1.5)]
    found = model.log_likelihood({"shift": torch.tensor([1.5]).double()}, task)[0]
    assert_close(found, torch.tensor(np.log(0.7 * parts[0] + 0.3 * parts[1])), atol=1e-4, rtol=0)


def test_a_noisy_input_tells_about_its_rows_latent_in_a_prediction():
    ppl = PYRO

    def program(measured, y=None):
        slope = ppl.sample("slope", ppl.dist.Normal(2.0, 1e-3))
        with ppl.plate("rows", len(measured)):
            true = ppl.sample("true", ppl.dist.Normal(0.0, 1.0))
            ppl.sample("measurement", ppl.dist.Normal(true, 1.0), obs=measured)
            ppl.sample("obs", ppl.dist.Normal(slope * true, 0.5), obs=y)

    learner = fitted(ppl.model(program), {"measured": X[:8], "y": 2 * X[:8]}, check=False)
    measured = torch.tensor([-2.0, 0.5, 3.0]).double()
    prediction = learner.predict(measured=measured, draws=200)["obs"]
    # Given a measurement m, the true value is N(m / 2, 1 / 2), and so y is N(m, 2 + 1 / 4).
    assert_close(prediction.mean, measured, atol=4 * 1.5 / 800**0.5, rtol=0)
    assert_close(prediction.noise_variance, 2.25 + 0 * measured, atol=0.45, rtol=0)
    assert prediction.model_variance.max() < 0.25
    expected = torch.distributions.Normal(measured, 1.5).log_prob(torch.ones(3))
    assert_close(prediction.log_prob(torch.ones(3)), expected, atol=1e-2, rtol=0)


def test_generated_rows_have_the_predictive_moments():
    learner = fitted(random_effects(PYRO), EFFECTS[0], check=False)
    expected = fitted(random_effects(PYRO, by_hand=True), EFFECTS[0], check=False).predict(x=[2.0])
    rows = learner.generate(500, x=np.full(500, 2.0))["obs"]
    assert abs(rows.mean() - expected.mean) < 4 * expected.std / 500**0.5
    assert abs(rows.std() / expected.std - 1) < 4 / 1000**0.5
    with pytest.raises(bcl.InputError, match="needs x"):
        learner.generate(5)


@pytest.mark.parametrize("method", ["linearised", "sampled"])
def test_a_module_generates_rows_too(method):
    model = bcl.from_module(torch.nn.Linear(1, 1), bcl.likelihoods.Gaussian(0.5))
    learner = fitted(model, {"x": X[:, None], "y": Y}, scheme=bcl.Laplace(prediction=method))
    expected = learner.predict([[2.0]])
    rows = learner.generate(400, x=np.full((400, 1), 2.0))["y"]
    assert abs(rows.mean() - expected.mean) < 4 * expected.std / 400**0.5


def test_groups_may_arrive_beside_the_latents_of_rows():
    def program(group, groups, by_hand, y=None):
        mu = pyro.sample("mu", pyro.distributions.Normal(0.0, 2.0))
        with pyro.plate("groups", groups):
            level = pyro.sample("level", pyro.distributions.Normal(mu, 1.0))[group]
        with pyro.plate("rows", len(group)):
            own = level if by_hand else pyro.sample("own", pyro.distributions.Normal(level, 1.0))
            pyro.sample("obs", pyro.distributions.Normal(own, (1 + by_hand) ** 0.5), obs=y)

    batches = [{"group": np.arange(8) % n, "groups": n, "y": Y[:8] + n} for n in (2, 3)]
    found, expected = (
        fitted(bcl.from_pyro(program), *(one | {"by_hand": by_hand} for one in batches))
        for by_hand in (False, True)
    )
    assert_same_posterior(found, expected, shift=1e-3, ratio=1e-3)
    assert "each row's own integrated out" in found.history[-1].approximation


def test_a_coreset_keeps_whole_rows_and_counts_each_once():
    batches = {"y": Y[:10]}, {"y": Y[10:20]}
    learner = fitted(bcl.from_pyro(known_scales), *batches, coreset=bcl.coresets.Random(4))
    assert float(learner.posterior.variance["mu"]) == pytest.approx(1 / (1 + 20 / 2))
    assert float(learner.posterior.mean["mu"]) == pytest.approx(Y[:20].sum() / 2 / 11)


def test_a_latent_with_two_modes_is_warned_of():
    def program(y):
        noise = pyro.sample("noise", pyro.distributions.LogNormal(-1.0, 0.01))
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", pyro.distributions.Normal(0.3, 1.0))
            pyro.sample("obs", pyro.distributions.Normal(z**2, noise), obs=y)

    with pytest.warns(bcl.InferenceWarning, match="latents z are far from Gaussian"):
        fitted(bcl.from_pyro(program), {"y": 2 + X[:6] ** 2}, check=False)


@pytest.mark.parametrize(
    "scheme, coreset, message",
    [
        (bcl.SMC(keep_data=False), None, "'effect'.* SMC"),
        (bcl.ADF(), None, "'effect'.* ADF"),
        (bcl.OWM(), None, "'effect'.* OWM"),
        (bcl.NUTS(), bcl.coresets.Weighted(), "'effect'.*Weighted"),
        (bcl.NUTS(forgetting=0.5), None, "'effect'.*cannot fade"),
        (bcl.VCL(reference=True), None, "'effect'"),
    ],
)
def test_what_cannot_be_right_is_refused_by_name(scheme, coreset, message):
    with pytest.raises(bcl.InputError, match=message):
        fitted(random_effects(PYRO), *EFFECTS, scheme=scheme, coreset=coreset)


@pytest.mark.parametrize("read", [lambda z: z.cumsum(0), lambda z: z - z.mean()])
def test_a_row_may_not_read_another_rows_latent(read):
    def program(y):
        mu = pyro.sample("mu", pyro.distributions.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", pyro.distributions.Normal(0.0, 1.0))
            pyro.sample("obs", pyro.distributions.Normal(mu + read(z), 1.0), obs=y)

    with pytest.raises(bcl.InputError, match="depends on the other rows"):
        fitted(bcl.from_pyro(program), {"y": Y})
