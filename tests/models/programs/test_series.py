"""A series goes on across batches, and each filter agrees with an independent one."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import torch
from numpyro import sample
from numpyro.contrib.control_flow import scan
from scipy import special, stats
from statsmodels.tsa.exponential_smoothing.ets import ETSModel
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression
from statsmodels.tsa.statespace.structural import UnobservedComponents

import bayes_cl as bcl
from bayes_cl.models.programs.series.linearity import AFFINE, CONSTANT, OTHER, degrees
from bayes_cl.posteriors import Filtered
from bayes_cl.schemes.base import Traits
from bayes_cl.schemes.smc.mixture import Mixture

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=30)
Y = RANDOM.normal(size=30).cumsum() / 2 + RANDOM.normal(size=30)
GAPS = np.where(np.isin(np.arange(30), [4, 19, 20]), np.nan, Y)
CUTS = [16, 17, 22]  # no trial is due after the first batch, and one batch is a single row
DRAWS = 4096
NOISE = 4.5 / DRAWS**0.5  # of a mean, in sds


class AtOnePoint:
    """Filters each batch alone, as SMC does, but at one value of the parameters."""

    traits = Traits(keeps_rows=True, row_latents=None)

    def __init__(self, **point):
        self.theta = {name: torch.tensor([one], dtype=torch.float64) for name, one in point.items()}

    def update(self, model, prior, tasks, seed, earlier=None):
        [task], last = tasks, earlier and earlier.draws
        rows = (last.rows if last else 0, model.length(task))
        _, terms, beliefs = model.advance(self.theta, task, rows, last and last.beliefs)
        own = {"filter": model.filter_of(task), "rows": rows[1], "evidence": 0.0}
        found = Filtered(self.theta, torch.zeros(1), beliefs=beliefs, log_likelihoods=terms, **own)
        return found, bcl.Info("a point", evidence=float(terms), evidence_kind="exact")


def streamed(model, scheme, cuts=CUTS, **arrays):
    learner = bcl.Learner(model, scheme)
    for rows in np.split(np.arange(len(arrays["y"])), cuts):
        learner.update(**{name: values[rows] for name, values in arrays.items()})
    return learner


def cut_either_way(program, scheme, filter, **arrays):
    """The learner, and the log-likelihood, which like the forecast is that of a single batch."""
    model = bcl.from_numpyro(program)
    learner, whole = (streamed(model, scheme, cuts, **arrays) for cuts in (CUTS, []))
    total = sum(info.evidence for info in learner.history)
    assert total == pytest.approx(whole.history[0].evidence, abs=1e-9)
    assert torch.allclose(learner.posterior.beliefs, whole.posterior.beliefs)
    assert learner.history[-1].details["filter"].startswith(filter)
    return learner, total


def assert_moments(draws, mean, variance, slack=1):
    draws = np.asarray(draws, float)
    assert np.abs((draws.mean(0) - mean) / np.sqrt(variance)).max() < NOISE
    assert np.abs(draws.std(0) / np.sqrt(variance) - 1).max() < slack * NOISE


def test_smoothing_that_reads_its_data_by_index_is_statsmodels_ets():
    prior = dist.Beta(1, 1)  # in float32, which must not fail the trial

    def program(y):
        gain = sample("gain", prior)

        def step(level, t):
            sample("obs", dist.Normal(level, 1.5))
            return level + gain * (y[t] - level), None

        with numpyro.handlers.condition(data={"obs": y[1:]}):
            scan(step, y[0], jnp.arange(1, len(y)))

    learner, total = cut_either_way(program, AtOnePoint(gain=0.4), "the carry", y=Y)
    gain = special.expit(0.4)
    peer = ETSModel(Y[1:], initialization_method="known", initial_level=Y[0]).smooth([gain])
    assert total == pytest.approx(stats.norm.logpdf(peer.resid, 0, 1.5).sum())
    forecast = learner.forecast(3)
    variances = 1.5**2 * (1 + gain**2 * np.arange(3))
    assert_moments(paths := forecast.sample(DRAWS), peer.forecast(3), variances)
    assert np.cov(paths.T)[0, 1] == pytest.approx(gain * 1.5**2, rel=2 * NOISE)
    with pytest.raises(bcl.InputError, match="y has NaN where it cannot be left out"):
        learner.update(y=[np.nan])
    assert learner.stored == 30


def test_a_trend_with_seasons_a_covariate_and_gaps_is_statsmodels_kalman():
    def program(x, y=None):
        effect = sample("effect", dist.Normal(0, 1))

        def step(carry, _):
            level, slope, seasons = carry
            level = sample("level", dist.Normal(level + slope, 0.5))
            slope += 0.1 * sample("turn", dist.Normal())
            season = sample("season", dist.Normal(-seasons.sum(), 0.2))
            return (level, slope, jnp.append(season, seasons[:-1])), level + season

        _, signal = scan(step, (0.0, 0.0, jnp.zeros(2)), x)
        sample("y", dist.Normal(signal + effect * x, 0.8), obs=y)

    learner, total = cut_either_way(program, AtOnePoint(effect=0.3), "Kalman", x=X, y=GAPS)
    peer = UnobservedComponents(GAPS, "lltrend", seasonal=3, exog=X)
    peer.ssm.initialize_known(np.zeros(4), np.diag([0.25, 0.01, 0.04, 0]))
    peer.loglikelihood_burn = 0
    peer = peer.smooth([0.64, 0.25, 0.01, 0.04, 0.3])
    assert total == pytest.approx(peer.llf)
    assert_moments(learner.sample(DRAWS)["level"], peer.level.smoothed, peer.level.smoothed_cov)
    expected = peer.get_forecast(4, exog=X[:4])
    forecast = learner.forecast(4, x=X[:4])
    assert_moments(forecast.sample(DRAWS), expected.predicted_mean, expected.var_pred_mean)
    assert np.allclose(forecast.std, expected.se_mean, rtol=NOISE)
    densities = stats.norm.logpdf(
        expected.predicted_mean, expected.predicted_mean, expected.se_mean
    )
    assert np.allclose(forecast.log_prob(expected.predicted_mean), densities, atol=2 * NOISE)
    for message, use in {
        "needs x for each step": lambda: learner.forecast(2),
        "a row for each of the 2 steps": lambda: learner.forecast(2, x=X[:3]),
        "x has NaN": lambda: learner.update(x=[np.nan], y=[1.0]),
        "leave y out": lambda: learner.predict(x=[1.0], y=[1.0]),
    }.items():
        with pytest.raises(bcl.InputError, match=message):
            use()


def test_two_hidden_markov_chains_on_a_plate_are_statsmodels_markov_switching():
    moves = np.array([[0.9, 0.1], [0.3, 0.7]])

    def program(y):
        means = sample("means", dist.Normal(0, 2).expand([2]))
        with numpyro.plate("series", 2):
            first = sample("first", dist.Categorical(jnp.array([0.75, 0.25])))

        def step(state, seen):
            with numpyro.plate("series", 2):
                state = sample("state", dist.Categorical(jnp.asarray(moves)[state]))
                sample("y", dist.Normal(means[state], 1), obs=seen)
            return state, None

        scan(step, first, y)

    filter = "the forward algorithm, for each of 2"
    learner, total = cut_either_way(program, AtOnePoint(means=[-1, 1]), filter, y=np.c_[X, Y])
    peers = [MarkovRegression(one, 2).smooth([0.9, 0.3, -1, 1, 1]) for one in (X, Y)]
    assert total == pytest.approx(sum(peer.llf for peer in peers))
    smoothed = np.stack([peer.smoothed_marginal_probabilities for peer in peers], 1)
    assert np.allclose(
        learner.sample(DRAWS)["state"].double().mean(0), smoothed[..., 1], 0, NOISE / 2
    )
    assert np.allclose(learner.forecast(1)["state"].probs[0], smoothed[-1] @ moves, 0, NOISE / 2)


@pytest.mark.parametrize("observes_first", [False, True])
def test_counts_over_a_gaussian_state_are_those_of_a_dense_grid(observes_first):
    def walk(y):
        rate = sample("rate", dist.GaussianRandomWalk(sample("size", dist.HalfNormal(1)), len(y)))
        sample("y", dist.Poisson(jnp.exp(rate)), obs=y)

    def observing_first(y):
        size = sample("size", dist.HalfNormal(1))

        def step(rate, seen):
            sample("y", dist.Poisson(jnp.exp(rate)), obs=seen)
            return sample("rate", dist.Normal(rate, size)), None

        scan(step, 0.0, y)

    counts = np.floor(np.exp(GAPS / 2 + 1 + (np.arange(30) == 9) * 2))
    program = observing_first if observes_first else walk
    learner, total = cut_either_way(program, AtOnePoint(size=-0.7), "quadrature", y=counts)
    grid = np.linspace(-8, 8, 801)
    kernel = special.softmax(-((grid - grid[:, None]) ** 2) / 2 / np.exp(-1.4), 1)
    likelihoods = np.nan_to_num(stats.poisson.pmf(counts[:, None], np.exp(grid)), nan=1)
    forward = [(np.eye(801) if observes_first else kernel)[400] * likelihoods[0]]
    backward = [np.ones(801)]
    for t in range(1, 30):
        forward.append(forward[-1] @ kernel * likelihoods[t])
        backward.insert(0, kernel @ (backward[0] * likelihoods[-t]))
    assert total == pytest.approx(np.log(forward[-1].sum()), abs=0.02)
    if observes_first:
        return
    smoothed = np.array(forward) * backward / forward[-1].sum()
    mean = smoothed @ grid
    assert_moments(learner.sample(DRAWS)["rate"], mean, smoothed @ grid**2 - mean**2, slack=1.5)
    with pytest.raises(bcl.InputError, match="row 1 of the batch has a value of y that"):
        learner.update(y=[1.0, -1.0])


def local_level(y):
    drift, noise = (sample(name, dist.LogNormal(0, 0.7)) for name in ("drift", "noise"))

    def step(level, seen):
        level = sample("level", dist.Normal(level, drift))
        sample("y", dist.Normal(level, noise), obs=seen)
        return level, None

    scan(step, 0.0, y)


LEVEL = bcl.from_numpyro(local_level)


def exact_level(y, weights=1.0):
    """On a grid of the log scales: their moments, the log evidence, and the next row's moments."""
    axis = np.linspace(-3.5, 2.5, 121)
    logs = np.stack(np.meshgrid(axis, axis, indexing="ij")).reshape(2, -1)
    drift, noise = np.exp(2 * logs)
    mean = variance = 0
    density = stats.norm.logpdf(logs, 0, 0.7).sum(0) + 2 * np.log(0.05)
    for seen, weight in np.broadcast(y, weights):
        variance = variance + drift
        if not np.isnan(seen):
            density += weight * stats.norm.logpdf(seen, mean, np.sqrt(variance + noise))
            gain = variance / (variance + noise)
            mean, variance = mean + gain * (seen - mean), gain * noise
    mass = special.softmax(density)
    values = np.r_[logs, [mean]]
    spread = values**2 @ mass - (values @ mass) ** 2 + [0, 0, (variance + drift + noise) @ mass]
    return values @ mass, np.sqrt(spread), special.logsumexp(density)


def assert_near_exact(learner, tolerance, *arguments):
    mean, sd, _ = exact_level(*arguments)
    posterior, forecast = learner.posterior, learner.forecast(1)
    means = np.array([*posterior.mean.values(), forecast.mean[0]], float)
    sds = np.array([*(one.sqrt() for one in posterior.variance.values()), forecast.std[0]], float)
    assert np.abs((means - mean) / sd).max() < tolerance and np.abs(sds / sd - 1).max() < tolerance


def test_a_learner_with_no_scheme_follows_a_series_and_goes_on_from_a_checkpoint(tmp_path):
    learner = streamed(LEVEL, None, y=GAPS[:25])
    learner.save(tmp_path / "saved")
    loaded = bcl.Learner.load(tmp_path / "saved", LEVEL)
    assert loaded.update(y=GAPS[25:]).evidence == learner.update(y=GAPS[25:]).evidence
    assert loaded.posterior.values["drift"].equal(learner.posterior.values["drift"])
    assert "SMC on all the rows" in repr(learner) and learner.stored == 30
    assert "replays" not in learner.history[1].details  # one row moves no particle
    assert_near_exact(learner, 0.12, GAPS)
    scores = sum(info.score for info in learner.history)
    assert scores == pytest.approx(exact_level(GAPS)[2], abs=0.12)
    posterior = learner.to_arviz(draws=512).posterior
    assert posterior["level"].dims == ("chain", "draw", "time") and posterior.sizes["time"] == 30
    assert [axis.get_ylabel() for axis in bcl.plots.fan(learner, 1).axes] == ["level", "y"]
    assert_near_exact(learner.retract(-1), 0.12, np.r_[GAPS[:25], [np.nan] * 5])


def test_forgetting_fades_the_rows_terms_and_not_the_state():
    learner = streamed(LEVEL, bcl.SMC(forgetting=0.5), y=GAPS)
    assert_near_exact(learner, 0.12, GAPS, np.repeat([1 / 8, 1 / 4, 1 / 2, 1], [16, 1, 5, 8]))


def test_laplace_carries_the_state_and_few_rows_and_is_audited(tmp_path):
    def program(y):  # θ and the state are jointly Gaussian, so it is exact
        slope = sample("slope", dist.Normal(0, 1))

        def step(level, t):
            level = sample("level", dist.Normal(level + slope * (t % 3), 0.5))
            sample("y", dist.Normal(level + jnp.where(t > 1, y[t - 2] / 4, 0), 1), obs=y[t])
            return level, None

        scan(step, 0.0, jnp.arange(len(y)))

    learner = streamed(bcl.from_numpyro(program), bcl.Laplace(), [16, 17, 22, 29], y=Y)
    trend, rows = (np.arange(30) % 3).cumsum(), np.arange(1, 31)
    marginal = np.outer(trend, trend) + np.minimum.outer(rows, rows) / 4 + np.eye(30)
    rest = Y - np.r_[0, 0, Y[:-2]] / 4
    gain = np.linalg.solve(marginal, trend)
    assert float(learner.posterior.mean["slope"]) == pytest.approx(gain @ rest)
    assert float(learner.posterior.variance["slope"]) == pytest.approx(1 - gain @ trend)
    evidence = stats.multivariate_normal.logpdf(rest, None, marginal)
    assert sum(info.evidence for info in learner.history) == pytest.approx(evidence)
    assert learner.template().roles.seen <= 4  # the rows that the lag reads
    batches = [{"y": part} for part in np.split(Y, [16])]
    found = bcl.audit(learner.model, ["laplace"], batches, out=tmp_path, progress=False).frame
    last = found[found.after_task == 1].set_index("metric").value
    assert np.allclose(last["log_evidence"], evidence) and last["mean_error"].abs().max() < 1e-6


def test_what_would_take_rows_out_is_refused_by_name():
    for settings, message in (
        ((bcl.NUTS(), bcl.coresets.Random(4)), "a coreset would take rows out"),
        ((bcl.ADF(),), "ADF does not learn a series"),
    ):
        with pytest.raises(bcl.InputError, match=message):
            bcl.Learner(LEVEL, *settings).update(y=GAPS[:16])


@pytest.mark.parametrize(
    "mean, why",
    [
        (lambda level, y: level + y.max(), "'y' reads more of the series"),
        (lambda level, y: level / len(y), "'y' reads more of the series"),
        (lambda level, y: level + sample("jolt", dist.Cauchy()), "neither all normal nor all"),
    ],
)
def test_a_program_that_no_filter_fits_is_left_to_the_refit(mean, why):
    def program(y):
        drift = sample("drift", dist.HalfNormal(1))

        def step(level, seen):
            level = sample("level", dist.Normal(level, drift))
            sample("y", dist.Normal(mean(level, y), 1), obs=seen)
            return level, None

        scan(step, 0.0, y)

    with pytest.raises(bcl.InputError, match=f"no filter fits, since .*{why}.*keep all the rows"):
        bcl.Learner(bcl.from_numpyro(program), bcl.Laplace()).update(y=Y[:4])


@pytest.mark.parametrize("reach", [1.0, 0.5])
def test_moves_from_a_poor_mixture_leave_a_skewed_target_as_it_is(reach):
    target = torch.distributions.Gumbel(torch.zeros(2).double(), 1.0)
    points, mixture = target.sample((DRAWS,)), Mixture.fitted(2 * torch.randn(99, 2).double(), 0.15)
    for _ in range(30):
        offers, correction = mixture.proposed(points, reach)
        gain = (target.log_prob(offers) - target.log_prob(points)).sum(1) + correction
        points = offers.where((torch.rand(DRAWS).log() < gain)[:, None], points)
    assert_moments(points, np.euler_gamma, np.pi**2 / 6)


def test_linearity_is_read_off_the_code():
    def results(x, c):
        affine = jnp.roll(x, 1).at[0].set(c[0] * x.sum() + 1) / c, jnp.where(c > 0, x, c) @ c
        return jnp.exp(c), affine, (jnp.clip(x, -1e9, 1e9), x * x, c / x, x + (x > 1e9))

    found = degrees(results, jnp.ones(2), jnp.ones(2))(True, False)
    assert found == (CONSTANT, (AFFINE,) * 2, (OTHER,) * 4)
