"""NumPyro's distributions that compiled code has NumPy draw, against SciPy's."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import torch
from scipy import stats

import bayes_cl as bcl
from bayes_cl.models.programs.call import Call, Signature
from bayes_cl.models.programs.numpyro.bridge import Compiler, room_for
from bayes_cl.models.programs.numpyro.drawing import draw
from bayes_cl.models.programs.numpyro.run import validating

CALL = Call(Signature(lambda y: None), None, (), {}, shapes=(("a", (1,)),))
SHARES = np.array([0.2, 0.5, 0.3])
both_widths = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def drawn(fn, dtype, shape=(200,), keys=200):
    """(keys, *shape, *event), with one key for each draw, as in a prediction."""

    def sampled(call, seeds):
        with validating(False):
            return jax.vmap(lambda seed: draw(fn(), jax.random.key(seed), shape))(seeds)

    seeds = torch.arange(keys, dtype=torch.int32)
    return Compiler().call(sampled, (CALL,), dtype, seeds, brief=True).numpy()


def assert_follows(draws, cdf):
    draws = np.sort(draws.astype(float), axis=None)
    assert len(draws) == 40_000
    levels = draws[400::400]
    below = np.searchsorted(draws, levels, side="right") / len(draws)
    assert abs(below - cdf(levels))[abs(levels) > 1e-30].max() < 0.01  # Kolmogorov's bound at 0.1%


@both_widths
@pytest.mark.parametrize(
    ("fn", "cdf"),
    [
        (lambda: dist.Gamma(0.05, 2.0), stats.gamma(0.05, scale=0.5).cdf),
        (lambda: dist.Gamma(1.0, 1.0), stats.expon.cdf),
        (lambda: dist.Chi2(4e6), stats.chi2(4e6).cdf),
        (lambda: dist.Beta(0.5, 3.0), stats.beta(0.5, 3).cdf),
        (lambda: dist.StudentT(2.5, 1.0, 3.0), stats.t(2.5, 1, 3).cdf),
        (lambda: dist.StudentT(np.inf, 1.0, 3.0), stats.norm(1, 3).cdf),
        (lambda: dist.NegativeBinomial2(12.0, 0.7), stats.nbinom(0.7, 0.7 / 12.7).cdf),
        (lambda: dist.Poisson(3.5), stats.poisson(3.5).cdf),
        (lambda: dist.Poisson(1e8), stats.poisson(1e8).cdf),
        (lambda: dist.Binomial(40.0, logits=1.0), stats.binom(40, 1 / (1 + np.exp(-1))).cdf),
        (lambda: dist.BetaBinomial(2.0, 0.5, 30), stats.betabinom(30, 2, 0.5).cdf),
        (lambda: dist.ZeroInflatedPoisson(0.3, 6.0), lambda k: 0.3 + 0.7 * stats.poisson.cdf(k, 6)),
    ],
)
def test_draws_have_their_distribution(fn, cdf, dtype):
    assert_follows(drawn(fn, dtype), cdf)


@both_widths
@pytest.mark.parametrize(
    ("fn", "total", "marginal"),
    [
        (lambda: dist.Dirichlet(2 * SHARES), 1, lambda p: stats.beta(2 * p, 2 - 2 * p)),
        (lambda: dist.Multinomial(25, SHARES), 25, lambda p: stats.binom(25, p)),
        (lambda: dist.DirichletMultinomial(SHARES, 9), 9, lambda p: stats.betabinom(9, p, 1 - p)),
    ],
)
def test_vectors_have_their_total_and_their_marginals(fn, total, marginal, dtype):
    draws = drawn(fn, dtype)
    assert np.allclose(draws.sum(-1), total)
    for place, share in enumerate(SHARES):
        assert_follows(draws[..., place], marginal(share).cdf)


def test_a_dirichlet_of_tiny_concentrations_picks_a_corner():
    draws = drawn(lambda: dist.Dirichlet(1e-5 * SHARES), torch.float64)
    assert draws.mean((0, 1)) == pytest.approx(SHARES, abs=0.01)  # 4 standard errors


def test_double_precision_survives_the_call():
    draws = drawn(lambda: dist.Gamma(1e20, 1e20 / (1 + 1e-8)), torch.float64)
    assert (draws - 1).mean() == pytest.approx(1e-8, rel=1e-3)
    assert draws.std() == pytest.approx(1e-10, rel=0.02)


@both_widths
def test_impossible_parameters_spoil_only_their_own_draws(dtype):
    def one(kind, *others):
        values = np.array([0.5, np.nan, -1.0])
        return drawn(lambda: kind(jnp.asarray(values), *others), dtype, (3,), keys=1)[0]

    for draws in (one(dist.Gamma), one(dist.StudentT), one(dist.Beta, 1.0)):
        assert np.isnan(draws).tolist() == [False, True, True]
    for counts in (one(dist.Poisson), one(dist.GammaPoisson), one(dist.BinomialProbs, 5)):
        assert (counts < 0).tolist() == [False, True, True]


@both_widths
def test_counts_that_a_vague_prior_makes_too_large_stay_large(dtype):
    assert drawn(lambda: dist.Poisson(np.array([1e30, np.inf])), dtype, (2,)).min() > 2e9


def visits(exposure, calls=None, sales=None):
    level = numpyro.sample("level", dist.Normal(0, 2))
    with numpyro.plate("rows", len(exposure)):
        calls = numpyro.sample("calls", dist.Poisson(exposure * jnp.exp(level)), obs=calls)
        numpyro.sample("sales", dist.Binomial(calls, 0.25), obs=sales)


def fitted(seed):
    learner = bcl.Learner(bcl.from_numpyro(visits), bcl.Laplace(), seed=seed)
    learner.update(exposure=np.ones(3), calls=np.array([9, 14, 11]), sales=np.array([2, 4, 1]))
    return learner


def test_quantiles_of_an_outcome_that_reads_a_drawn_one():
    """A Poisson that is thinned is a Poisson. The rows fill more than one chunk."""
    learner = fitted(0)
    exposure, levels = np.resize([20.0, 50.0, 80.0], 300), np.array([0.05, 0.5, 0.95])
    found = learner.predict(exposure=exposure)["sales"].quantile(levels).numpy()
    posterior = learner.posterior
    level = stats.norm(float(posterior.mean["level"]), float(posterior.variance["level"]) ** 0.5)

    def cdf(counts):
        values = level.ppf((np.arange(500) + 0.5) / 500)[:, None, None]
        return stats.poisson.cdf(counts, exposure * np.exp(values) / 4).mean(0)

    error = 4 * np.sqrt(levels * (1 - levels) * (1 / 1000 + 1 / 4000))[:, None]
    assert (cdf(found) > levels[:, None] - error).all()
    assert (cdf(found - 1) < levels[:, None] + error).all()


def test_draws_follow_from_the_seed_and_leave_numpys_generator_alone():
    before = np.random.get_state()[1].copy()
    one, again, other = (
        fitted(seed).predict(exposure=np.ones(5))["calls"].sample(50) for seed in (0, 0, 1)
    )
    assert one.equal(again)
    assert not one.equal(other)
    assert (np.random.get_state()[1] == before).all()


@pytest.mark.parametrize("draws", [1, 1000, 4000, 8000, 10**6])
def test_chunks_of_rows_need_no_padding(draws):
    rows = bcl.from_numpyro(visits).chunk_size(draws)
    assert room_for(rows) == rows <= max(16, 2**20 // draws)
