"""Several outcomes, deterministic sites, masks, factors and discrete latents."""

import numpy as np
import pytest
import torch
from engines_alike import NUMPYRO, PYRO, both_engines, fitted
from scipy import stats
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.posteriors import Gaussian

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=30)
MEDIATOR = X + 0.5 * RANDOM.normal(size=30)
Y = np.exp(MEDIATOR + 0.2 * RANDOM.normal(size=30))


def chain(ppl):
    def program(x, m=None, y=None):
        a = ppl.sample("a", ppl.dist.Normal(0.0, 1.0))
        b = ppl.sample("b", ppl.dist.Normal(0.0, 1.0))
        ppl.deterministic("indirect", a * b)
        with ppl.plate("rows", len(x)):
            level = ppl.deterministic("level", a * x)
            mediator = ppl.sample("mediator", ppl.dist.Normal(level, 0.5), obs=m)
            log_y = None if y is None else ppl.xp.log(y)
            ppl.sample("log_y", ppl.dist.Normal(b * mediator, 0.2), obs=log_y)

    return program


@both_engines
def test_every_site_equals_the_engines_own_predictive(ppl):
    program = chain(ppl)
    learner = fitted(ppl.model(program), {"x": X, "m": MEDIATOR, "y": Y}, scheme=bcl.SMC())
    draws = learner.posterior.values
    expected = {
        name: torch.tensor(np.asarray(values)).reshape(1000, -1).double()
        for name, values in ppl.predictive(program, draws, {"x": X[:4]}).items()
    }
    prediction = learner.predict(x=X[:4])
    assert_close(prediction["level"].mean, expected["level"].mean(0))
    assert_close(prediction["level"].std, expected["level"].std(0, correction=0))
    assert_close(
        learner.sample(1000)["indirect"].sort().values, expected["indirect"][:, 0].sort().values
    )
    for name in "mediator", "log_y":
        error = 4 * float(expected[name].std(0).max()) * (2 / 1000) ** 0.5  # of two samples' means
        assert_close(prediction[name].mean, expected[name].mean(0), atol=error, rtol=0)
        assert_close(prediction[name].std, expected[name].std(0), atol=error, rtol=0)
        assert_close(
            prediction[name].sample(4000).std(0), expected[name].std(0), atol=error, rtol=0
        )
    given = learner.predict(x=X[:4], m=MEDIATOR[:4])["log_y"]
    assert_close(given.mean, draws["b"].mean() * torch.tensor(MEDIATOR[:4]))
    densities = stats.norm(draws["b"].numpy()[:, None] * MEDIATOR[:4], 0.2).pdf(np.log(Y[:4]))
    assert_close(given.log_prob(np.log(Y[:4])), torch.tensor(densities).mean(0).log())
    with pytest.raises(bcl.InputError, match="'mediator', 'log_y'"):
        _ = prediction.mean
    with pytest.raises(bcl.InputError, match="unknown site 'y'"):
        prediction["y"]


@both_engines
def test_a_transform_is_not_passed_off_as_its_argument(ppl):
    def program(x, y=None):
        b = ppl.sample("b", ppl.dist.Normal(0.0, 1.0))
        ppl.sample("root", ppl.dist.Normal(b * x, 0.5), obs=ppl.xp.sqrt(y))

    learner = bcl.Learner(ppl.model(program), bcl.Laplace())
    learner.update(X, Y)
    prediction = learner.predict(X)
    assert_close(prediction["root"].mean, torch.tensor(X * (X @ Y**0.5) / (X @ X + 0.25)))
    with pytest.raises(bcl.InputError, match=r"transform.*prediction\['root'\]"):
        _ = prediction.mean


@pytest.mark.parametrize("kind", ["program", "linearised", "sampled"])
def test_quantiles_are_those_of_the_conjugate_predictive(kind):
    def program(x, y=None):
        PYRO.sample(
            "obs",
            PYRO.dist.Normal(PYRO.sample("b", PYRO.dist.Normal(0.0, 1.0)) * x[:, 0], 0.5),
            obs=y,
        )

    module = bcl.from_module(
        torch.nn.Linear(1, 1, bias=False).double(), bcl.likelihoods.Gaussian(0.5)
    )
    learner = bcl.Learner(bcl.from_pyro(program) if kind == "program" else module, bcl.Laplace())
    learner.update(X[:2, None], MEDIATOR[:2])
    variance = 1 / (1 + X[:2] @ X[:2] / 0.25)
    exact = stats.norm(3 * variance * X[:2] @ MEDIATOR[:2] / 0.25, (9 * variance + 0.25) ** 0.5)
    prediction = learner.predict([[3.0]], draws=8000, method=None if kind == "program" else kind)
    found = prediction.quantile([0.1, 0.5, 0.9])
    error = 4 * exact.std() * 1.71 * (2 / 4000) ** 0.5  # 1.71 sd/√n is a decile's standard error
    assert found[:, 0].numpy() == pytest.approx(exact.ppf([0.1, 0.5, 0.9]), abs=error)
    assert prediction.quantile(0.5).equal(found[1])


@both_engines
@pytest.mark.parametrize("way", ["obs_mask", "handler", "method"])
def test_missing_outcomes_count_for_nothing(ppl, way):
    def program(x, y=None):
        normal = ppl.dist.Normal(ppl.sample("b", ppl.dist.Normal(0.0, 1.0)) * x, 0.5)
        seen = ~ppl.xp.isnan(y)
        with ppl.plate("rows", len(x)), ppl.mask(mask=seen if way == "handler" else True):
            normal = normal.mask(seen) if way == "method" else normal
            ppl.sample("obs", normal, obs=y, obs_mask=seen if way == "obs_mask" else None)

    seen = np.arange(30) % 3 > 0
    learner = fitted(ppl.model(program), {"x": X, "y": np.where(seen, MEDIATOR, np.nan)})
    slope = X[seen] @ MEDIATOR[seen] / (X[seen] @ X[seen] + 0.25)
    assert_close(learner.predict(x=X)["obs"].mean, torch.tensor(slope * X))


def test_a_missing_value_that_another_site_reads_is_refused():
    def program(x, seen, y):
        b = PYRO.sample("b", PYRO.dist.Normal(0.0, 1.0))
        with PYRO.plate("rows", len(y)):
            filled = PYRO.sample("x", PYRO.dist.Normal(0.0, 1.0), obs=x, obs_mask=seen)
            PYRO.sample("y", PYRO.dist.Normal(b * filled, 1.0), obs=y)

    with pytest.raises(bcl.InputError, match="'y' reads a value that is missing in row 29"):
        fitted(bcl.from_pyro(program), {"x": X, "seen": np.arange(30) < 29, "y": Y})


@both_engines
@pytest.mark.parametrize("summed", [False, True])
def test_a_censored_rows_factor_is_its_own_term(ppl, summed):
    def program(censored, time):
        rate = ppl.sample("rate", ppl.dist.Gamma(2.0, 1.0))
        ppl.sample("obs", ppl.dist.Exponential(rate).mask(~censored), obs=time)
        survived = -rate * time * censored
        ppl.factor("survived", survived.sum() if summed else survived)

    censored = np.arange(30) > 20  # none among the first rows
    batches = [{"censored": censored[rows], "time": Y[rows]} for rows in (slice(7), slice(7, 30))]
    learner = fitted(ppl.model(program), *batches, scheme=bcl.Joint())
    rate = (2 + 21) / (1 + Y.sum())  # the mode of the log of a Gamma is its mean
    assert float(learner.sample(1)["rate"]) == pytest.approx(rate)
    task = learner.read({"censored": censored, "time": Y}, None, None, {})
    terms = learner.model.log_likelihood(learner.posterior.values, task)[0]
    assert_close(terms, torch.tensor(np.log(rate) * ~censored - rate * Y))


def test_a_sequential_plate_is_a_likelihood_too():
    def coin(flips):
        fairness = PYRO.sample("fairness", PYRO.dist.Beta(10.0, 10.0))
        for index in PYRO.plate("flips", len(flips)):
            PYRO.sample(f"obs_{index}", PYRO.dist.Bernoulli(fairness), obs=flips[index])

    learner = fitted(bcl.from_pyro(coin), [1.0] * 6 + [0.0] * 4)
    assert float(learner.posterior.mean["fairness"].sigmoid()) == pytest.approx(16 / 30, rel=1e-4)


@both_engines
def test_a_factor_that_reads_no_row_is_prior_and_counts_once(ppl):
    def program(y):
        mu = ppl.sample("mu", ppl.dist.Normal(0.0, 1.0))
        ppl.factor("shrink", -1.5 * mu**2)
        ppl.sample("obs", ppl.dist.Normal(mu, 1.0), obs=y)

    posterior = fitted(ppl.model(program), Y[:10], Y[10:20], Y[20:]).posterior
    assert float(posterior.variance["mu"]) == pytest.approx(1 / (1 + 3 + 30))


@both_engines
def test_discrete_latents_of_a_row_are_summed_out(ppl):
    def program(y):
        mu = ppl.sample("mu", ppl.dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        with ppl.plate("rows", len(y)):
            kind = ppl.dist.Categorical(ppl.xp.asarray([0.25, 0.25, 0.5]))
            z = ppl.sample("z", kind, infer={"enumerate": "parallel"})
            wide = ppl.sample("wide", ppl.dist.Bernoulli(0.125))
            ppl.sample("obs", ppl.dist.Normal(mu[z], 1.0 + wide), obs=y)

    model = ppl.model(program)
    task = bcl.Learner(model, bcl.Laplace()).read(Y, None, None, {})
    mu = np.array([-1.0, 0.5, 3.0])
    theta = {"mu": torch.tensor(mu)[None]}
    weights = np.outer([0.25, 0.25, 0.5], [0.875, 0.125])
    densities = stats.norm(mu[:, None], [1, 2]).pdf(Y[:, None, None])
    expected = np.log((weights * densities).sum((1, 2)))
    assert model.log_likelihood(theta, task)[0].numpy() == pytest.approx(expected, rel=1e-6)
    mean = weights.sum(1) @ mu
    variance = (weights * (mu[:, None] ** 2 + [1, 4])).sum() - mean**2
    moments = model.moments(theta, task)
    assert [float(moments.mean[0, 0]), float(moments.noise[0, 0])] == pytest.approx(
        [mean, variance]
    )
    draws = model.simulate({"mu": theta["mu"].expand(200, 3)}, task)
    assert float(draws.mean()) == pytest.approx(mean, abs=4 * (variance / 6000) ** 0.5)


@both_engines
def test_a_latent_bound_gives_no_density_beyond_it(ppl):
    def program(y):
        top = ppl.sample("top", ppl.dist.Uniform(0.0, 20.0))
        ppl.sample("obs", ppl.dist.Uniform(0.0, top), obs=y)

    values = np.linspace(1, 12, 10)
    top = fitted(ppl.model(program), values, scheme=bcl.SMC()).sample(1000)["top"]
    exact = stats.truncpareto(9, 20 / 12, scale=12)
    assert top.min() >= 12
    assert float(top.mean()) == pytest.approx(exact.mean(), abs=0.15 * exact.std())
    with pytest.raises(bcl.InputError, match=r"y in row 1 \(-3.0\) is out of range"):
        fitted(ppl.model(program), np.array([1.0, -3.0]))


@both_engines
def test_smc_starts_from_a_flat_prior_and_finds_the_evidence(ppl):
    def program(y):
        mu = ppl.sample("mu", ppl.dist.Normal(0.0, 1.0).mask(False))
        ppl.sample("obs", ppl.dist.Normal(mu, 50.0), obs=y)

    values = 1e4 + 50 * X
    learner = fitted(ppl.model(program), values[:10], values[10:], scheme=bcl.SMC())
    exact = stats.norm(values.mean(), 50 / 30**0.5)
    mu = learner.sample(1000)["mu"]
    assert float(mu.mean()) == pytest.approx(exact.mean(), abs=0.15 * exact.std())
    assert float(mu.std()) == pytest.approx(exact.std(), rel=0.15)
    evidence = stats.norm(exact.mean(), 50).logpdf(values).sum() - exact.logpdf(exact.mean())
    assert sum(info.evidence for info in learner.history) == pytest.approx(evidence, abs=0.2)
    with pytest.raises(bcl.InputError, match="'mu' cannot be sampled"):
        learner.model.sample_prior(Gaussian().sample(5), [learner.template()], 5)


def test_both_engines_give_a_correlation_matrix_the_same_posterior():
    def correlations(ppl):
        def program(data):
            root = ppl.sample("root", ppl.dist.LKJCholesky(2, 1.0 + 0 * data[0, 0]))
            ppl.sample("obs", ppl.dist.MultivariateNormal(0 * data[0], scale_tril=root), obs=data)

        return fitted(ppl.model(program), np.stack([X, MEDIATOR], 1)).sample(500)["root"]

    first, second = map(correlations, (PYRO, NUMPYRO))
    assert_close(first, second, atol=1e-5, rtol=0)
    assert first[:, 1, 0].mean() > 0.7
