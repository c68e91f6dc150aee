"""Rows that depend on each other are all kept, and fitted and predicted together."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pyro
import pytest
import torch
from engines_alike import NUMPYRO, PYRO, both_engines, fitted
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer.util import potential_energy
from scipy import special, stats

import bayes_cl as bcl
from bayes_cl.posteriors import Particles
from bayes_cl.schemes.base import Traits

RANDOM = np.random.default_rng(0)
X = np.sort(RANDOM.uniform(0, 6, 24))
Y = 1 + 0.5 * X + RANDOM.normal(size=24)
GROUP = np.arange(24) // 6


class Unfitted:
    """Keeps rows as NUTS does, but only notes the log density at a point, which its draws are."""

    traits = Traits(keeps_rows=True, row_latents=None)

    def update(self, model, prior, tasks, seed, earlier=None):
        target = bcl.Target(model, prior, tasks)
        flat = torch.linspace(-0.6, 0.5, target.layout.size).double().expand(16, -1)
        draws = Particles(target.layout.unflatten(flat), torch.zeros(16))
        return draws, bcl.Info("a point", details={"density": float(target.log_prob(flat)[0])})


def halves(**arrays):
    return [{name: np.array_split(arrays[name], 2)[part] for name in arrays} for part in (0, 1)]


def unfitted(model, *batches):
    """The learner, its last log density, and where that was taken."""
    learner = fitted(model, *batches, scheme=Unfitted())
    point = {name: value.numpy() for name, value in learner.posterior.mean.items()}
    return learner, learner.history[-1].details["density"], point


def trend(ppl, feature, prior=lambda y: 0.0):
    def program(x, y=None):
        level = ppl.sample("level", ppl.dist.Normal(prior(y), 2.0))
        slope = ppl.sample("slope", ppl.dist.Normal(0.0, 2.0))
        ppl.sample("obs", ppl.dist.Normal(level + slope * feature(x), 1.0), obs=y)

    return ppl.model(program)


def exact_trend(feature, y, level=0.0):
    """The posterior's mean and covariance, and the log evidence."""
    design = np.stack([np.ones(len(y)), feature], 1)
    covariance = np.linalg.inv(np.eye(2) / 4 + design.T @ design)
    marginal = stats.multivariate_normal(
        np.full(len(y), level), 4 * design @ design.T + np.eye(len(y))
    )
    return covariance @ (design.T @ y + [level / 4, 0]), covariance, marginal.logpdf(y)


def centre(x):
    return x - x.mean()


def assert_near(draws, mean, covariance, tolerance=0.15):
    sds = np.sqrt(covariance.diagonal())
    assert np.abs((draws.mean(0).numpy() - mean) / sds).max() < tolerance
    assert np.abs(draws.std(0).numpy() / sds - 1).max() < tolerance


def states(y, reverse=False):
    size = numpyro.sample("size", dist.HalfNormal(1))

    def step(last, seen):
        state = numpyro.sample("state", dist.Uniform(last - size, last + 2 * size))
        noise = cond(
            seen > 2,
            lambda _: numpyro.sample("noise", dist.Gamma(2.0, 1.0)),
            lambda _: numpyro.sample("noise", dist.Gamma(3.0, 2.0)),
            None,
        )
        numpyro.sample("obs", dist.Normal(state, noise), obs=seen)
        return state, None

    scan(step, 0.0, y, reverse=reverse)


def test_latents_in_scan_and_cond_have_their_densities_and_jacobians():
    for reverse in (False, True):
        batches = [batch | {"reverse": reverse} for batch in halves(y=Y[:8])]
        _, density, point = unfitted(bcl.from_numpyro(states), *batches)
        size, noise = np.exp(point["size"]), np.exp(point["noise"])
        share = special.expit(point["state"])
        order = slice(None, None, -1 if reverse else 1)
        state = np.cumsum((size * (3 * share - 1))[order])[order]
        gamma = stats.gamma(np.where(Y[:8] > 2, 2, 3), scale=np.where(Y[:8] > 2, 1, 0.5))
        terms = np.log(share * (1 - share) * noise) + gamma.logpdf(noise)
        terms += stats.norm.logpdf(Y[:8], state, noise)
        assert density == pytest.approx(stats.halfnorm.logpdf(size) + point["size"] + terms.sum())


def counted_groups(group, x, N, y=None):
    level = numpyro.sample("level", dist.Normal(0, 1), sample_shape=(len(np.unique(group)),))
    gaps = np.nonzero(np.isnan(x))[0]
    fills = numpyro.sample("fills", dist.Normal(3, 1), sample_shape=gaps.shape)
    walk = numpyro.sample("walk", dist.GaussianRandomWalk(0.3, N))
    numpyro.sample("obs", dist.Normal(level[group] + x.at[gaps].set(fills) + walk, 1), obs=y)


def test_the_density_is_numpyros_own_on_all_the_rows():
    x = np.where(np.arange(24) % 7 == 6, np.nan, X) + 0 * GROUP
    x[:12] = X[:12]  # so that a site has no entries at first
    batches = [batch | {"N": 12} for batch in halves(group=GROUP, x=x, y=Y)]
    learner, density, point = unfitted(bcl.from_numpyro(counted_groups), *batches)
    with jax.enable_x64():
        expected = -potential_energy(counted_groups, (GROUP, jnp.array(x), 24, Y), {}, point)
    assert density == pytest.approx(float(expected))
    assert learner.stored == 24 and "np.unique(group)" in learner.template().roles.dependence


def test_discrete_latents_are_summed_out_only_where_rows_do_not_share_them():
    def program(y, lag):
        gap = pyro.sample("gap", pyro.distributions.Normal(y.mean(), 1.0))
        z = pyro.sample("z", pyro.distributions.Bernoulli(0.3).expand([len(y)]))
        pyro.sample("obs", pyro.distributions.Normal(gap * (z + lag * z.roll(1)), 1.0), obs=y)

    for lag, count in (0, 24), (1, 6):
        batches = [batch | {"lag": lag} for batch in halves(y=Y[:count])]
        _, density, point = unfitted(bcl.from_pyro(program), *batches)
        z = np.array([*np.ndindex((2,) * count)]) if lag else np.array([[0], [1]])
        means = point["gap"] * (z + lag * np.roll(z, 1, 1))
        terms = stats.bernoulli.logpmf(z, 0.3) + stats.norm.logpdf(Y[:count], means)
        total = special.logsumexp(terms.sum(1) if lag else terms, 0).sum()
        assert density == pytest.approx(total + stats.norm.logpdf(point["gap"], Y[:count].mean()))
    with pytest.raises(bcl.InputError, match="'z' cannot be summed out"):
        unfitted(bcl.from_pyro(program), {"y": Y, "lag": 1})


def test_a_class_for_each_row_and_a_choice_for_each_annotation_are_summed_out():
    def program(label):
        dist = pyro.distributions
        care = pyro.sample("care", dist.Beta(2.0, 2.0).expand([label.shape[1]]))
        with pyro.plate("items", len(label), dim=-2):
            truth = pyro.sample("truth", dist.Bernoulli(0.3))
            ease = pyro.sample("ease", dist.Normal(truth, 1.0))
            with pyro.plate("annotators", label.shape[1]):
                careful = pyro.sample("careful", dist.Bernoulli(care))
                pyro.sample("obs", dist.Bernoulli(logits=careful * (truth + ease)), obs=label)

    label = RANDOM.integers(2, size=(6, 10))
    _, density, point = unfitted(bcl.from_pyro(program), *halves(label=label))
    care, truth = special.expit(point["care"]), np.arange(2)[:, None, None]
    careful = stats.bernoulli.pmf(label, special.expit(truth + point["ease"]))
    items = (care * careful + (1 - care) / 2).prod(2, keepdims=True)
    items *= stats.bernoulli.pmf(truth, 0.3) * stats.norm.pdf(point["ease"], truth)
    prior = stats.beta.logpdf(care, 2, 2) + np.log(care * (1 - care))
    assert density == pytest.approx(np.log(items.sum(0)).sum() + prior.sum())


def test_a_plate_that_the_data_size_is_seen_in_a_first_batch_of_one_group():
    def program(group, y):
        level = pyro.sample("level", pyro.distributions.Normal(0.0, 1.0).expand([group.max() + 1]))
        pyro.sample("obs", pyro.distributions.Normal(level[group], 1.0), obs=y)

    learner = unfitted(bcl.from_pyro(program), {"group": GROUP[:6], "y": Y[:6]})[0]
    assert "size of latent site 'level'" in learner.template().roles.dependence


@both_engines
def test_text_indexes_a_plate_that_the_program_counts(ppl):
    def program(store, y=None):
        level = ppl.sample("level", ppl.dist.Normal(0.0, 1.0).expand([len(np.unique(store))]))
        ppl.sample("obs", ppl.dist.Normal(level[store], 1.0), obs=y)

    batches = halves(store=np.array(["Oslo", "Lima", "Oslo", "Pune"])[GROUP], y=Y)
    learner, _, point = unfitted(ppl.model(program), *batches)
    assert learner.labels("store") == ["Oslo", "Lima", "Pune"]
    target = bcl.Target(learner.model, bcl.posteriors.Gaussian(), [learner.template()[:1]])
    assert np.allclose(target.precision(target.initial()), np.diag([13, 7, 7]))
    assert np.allclose(learner.predict(store=["Pune", "Oslo"]).mean, point["level"][[2, 0]])


@pytest.mark.parametrize("scheme", [bcl.Auto(), bcl.SMC()], ids=["auto", "smc"])
def test_a_prior_and_a_covariate_that_read_the_data_follow_all_of_it(scheme, tmp_path):
    model = trend(PYRO, centre, lambda y: y.mean())
    first, second = halves(x=X, y=Y)
    fitted(model, first, scheme=scheme).save(tmp_path / "saved")
    learner = bcl.Learner.load(tmp_path / "saved", model)
    learner.update(second)
    mean, covariance, evidence = exact_trend(centre(X), Y, Y.mean())
    assert_near(torch.stack([*learner.sample(4000).values()], 1), mean, covariance)
    if scheme == bcl.SMC():
        assert sum(info.evidence for info in learner.history) == pytest.approx(evidence, abs=0.15)
    else:
        assert "the prior of site 'level' depends on the data" in repr(learner)

    # The new rows move the mean of x, and with it the meaning of the level.
    new = np.array([12.0, 20.0])
    both = centre(np.r_[X, new])
    mean, covariance, _ = exact_trend(both[:24], Y, Y.mean())
    design = np.stack([np.ones(2), both[24:]], 1)
    sds = np.sqrt((design @ covariance @ design.T).diagonal())
    prediction = learner.predict(x=new)
    assert np.abs((prediction.mean.numpy() - design @ mean) / sds).max() < 0.15
    assert np.allclose(prediction.model_variance.sqrt(), sds, rtol=0.15)


@pytest.mark.parametrize("in_plate", [False, True])
def test_smc_is_right_as_sites_grow(in_plate):
    def program(y):
        level = pyro.sample("level", pyro.distributions.Normal(0.0, 2.0))
        own = pyro.sample("own", pyro.distributions.Normal(level, 1.0).expand([len(y)]))
        pyro.sample(
            "obs", pyro.distributions.Normal(own if in_plate else own.cumsum(0), 1.0), obs=y
        )

    learner = fitted(bcl.from_pyro(program), *halves(y=Y[:8]), scheme=bcl.SMC())
    prior = 4 + np.diag(np.arange(9) > 0)
    design = np.c_[np.zeros(8), np.eye(8) if in_plate else np.tri(8)]
    covariance = np.linalg.inv(np.linalg.inv(prior) + design.T @ design)
    draws = learner.sample(4000)
    assert_near(torch.column_stack([*draws.values()]), covariance @ design.T @ Y[:8], covariance)
    evidence = stats.multivariate_normal.logpdf(Y[:8], None, design @ prior @ design.T + np.eye(8))
    assert sum(info.evidence for info in learner.history) == pytest.approx(evidence, abs=0.25)


@both_engines
def test_a_gaussian_process_predicts_given_the_kept_rows(ppl):
    def kernel(xp, x, log_width):
        return xp.exp(-((x[:, None] - x) ** 2) / xp.exp(log_width)) + 0.2 * xp.eye(len(x))

    def program(x, y=None):
        covariance = kernel(ppl.xp, x, ppl.sample("log_width", ppl.dist.Normal(0.0, 1.0)))
        ppl.sample("obs", ppl.dist.MultivariateNormal(0 * x + 1, covariance), obs=y)

    learner, _, point = unfitted(ppl.model(program), *halves(x=X, y=Y))
    new = np.array([2.0, 7.0, 7.1])
    both = kernel(np, np.r_[X, new], point["log_width"])
    gain = np.linalg.solve(both[:24, :24], both[:24, 24:]).T
    mean, covariance = 1 + gain @ (Y - 1), both[24:, 24:] - gain @ both[:24, 24:]
    prediction = learner.predict(x=new)
    assert np.allclose(prediction.mean, mean) and np.allclose(
        prediction.std**2, covariance.diagonal()
    )
    expected = stats.norm.logpdf([1, 2, 3], mean, prediction.std)
    assert np.allclose(prediction.log_prob([1, 2, 3]), expected)
    assert np.allclose(np.cov(prediction.sample(4000).T), covariance, atol=0.1)


def test_new_rows_follow_the_kept_ones_or_are_refused():
    learner, _, point = unfitted(trend(PYRO, lambda x: x.cumsum(0)), *halves(x=X, y=Y))
    expected = point["level"] + point["slope"] * (X.sum() + np.array([1, 3]))
    assert np.allclose(learner.predict(x=[1.0, 2.0]).mean, expected)
    assert np.allclose(learner.predict(x=[1.0, 2.0]).log_prob(expected), stats.norm.logpdf(0))

    def lagged(x, y, leak=0.0):
        slope = pyro.sample("slope", pyro.distributions.Normal(0.0, 1.0))
        mean = x[1:] + slope * y[:-1] + leak * y.mean()
        pyro.sample("obs", pyro.distributions.Normal(mean, 1.0), obs=y[1:])

    learner, _, point = unfitted(bcl.from_pyro(lagged), *halves(x=X, y=Y))
    assert np.allclose(learner.predict(x=[1.0]).mean, 1 + point["slope"] * Y[-1])
    stepwise = learner.predict(x=[1.0, 2.0], y=[5.0, 7.0]).mean
    assert np.allclose(stepwise, [1, 2] + point["slope"] * np.array([Y[-1], 5]))
    with pytest.raises(bcl.InputError, match="depends on y of the new rows before it"):
        learner.predict(x=[1.0, 2.0])
    with pytest.raises(bcl.InputError, match="would depend on their y"):
        unfitted(bcl.from_pyro(lagged), {"x": X, "y": Y, "leak": 1.0})[0].predict(x=[1.0])


def test_a_random_walk_is_predicted_from_where_it_stopped():
    def program(y):
        level = numpyro.sample("level", dist.GaussianRandomWalk(1.0, len(y)))
        numpyro.sample("obs", dist.Normal(level, 1), obs=y)

    learner = bcl.Learner(bcl.from_numpyro(program))
    learner.update(y=Y[:6])
    prior = np.minimum.outer(*[np.arange(1, 9)] * 2) + np.eye(8)
    gain = np.linalg.solve(prior[:6, :6], prior[:6, 6:]).T
    draws = learner.predict(y=[np.nan] * 2).sample(4000)
    assert_near(draws, gain @ Y[:6], prior[6:, 6:] - gain @ prior[:6, 6:])


def test_dependence_that_shows_late_is_fitted_if_the_rows_are_there_and_else_refused():
    model = trend(PYRO, lambda x: x / x.max().clamp_min(6))
    early, late = {"x": X, "y": Y}, {"x": 3 * X, "y": Y}
    learner = fitted(model, early, scheme=bcl.SMC())
    assert not learner.template().roles.dependence
    learner.update(late)
    mean, covariance, _ = exact_trend(np.r_[X, 3 * X] / (3 * X.max()), np.r_[Y, Y])
    assert_near(torch.stack([*learner.sample(4000).values()], 1), mean, covariance)

    learner = fitted(model, early, scheme=bcl.Auto(), coreset=bcl.coresets.Weighted(budget=16))
    learner.coreset = None
    with pytest.raises(bcl.InputError, match="no longer all kept in order"):
        learner.update(late)
    assert len(learner.history) == 1


@pytest.mark.parametrize(
    "scheme, coreset",
    [
        (bcl.Laplace(), None),
        (bcl.NUTS(keep_data=False), None),
        (bcl.SMC(forgetting=0.9), None),
        (bcl.NUTS(), bcl.coresets.Weighted()),
        (bcl.Auto(), bcl.coresets.Random(4)),
    ],
)
def test_what_drops_weighs_or_fades_rows_names_the_remedy(scheme, coreset, tmp_path):
    model = trend(PYRO, centre)
    first, second = halves(x=X, y=Y)
    unfitted(model, first)[0].save(tmp_path / "saved")
    for learner in (
        bcl.Learner(model, scheme, coreset),
        bcl.Learner.load(tmp_path / "saved", model, scheme, coreset),
    ):
        with pytest.raises(bcl.InputError, match=r"other rows.*bcl.Learner\(model\), NUTS"):
            learner.update(second)


def test_what_would_cut_the_rows_is_refused_and_the_rest_works(tmp_path):
    learner = unfitted(trend(PYRO, centre), *halves(x=X, y=Y))[0]
    assert learner.to_arviz(draws=10).prior["slope"].shape == (1, 10)
    for use in (
        lambda: learner.to_arviz(x=X, y=Y),
        lambda: learner.generate(2, x=[1.0, 2.0]),
        learner.pyro_model,
        lambda: bcl.audit(learner.model, ["nuts"], halves(x=X, y=Y)),
        lambda: bcl.compare(halves(x=X, y=Y), ["nuts"], model=learner.model),
    ):
        with pytest.raises(bcl.InputError, match="depends on the other rows"):
            use()
    learner.save(tmp_path / "saved")
    edited = trend(PYRO, lambda x: centre(x) + 0.1 * (torch.arange(len(x)) == 17))
    with pytest.raises(bcl.InputError, match="another model"):
        bcl.Learner.load(tmp_path / "saved", edited, Unfitted())


def two_sets(x, y, blank, knots, lags=3):
    level = pyro.sample("level", pyro.distributions.Normal(0.0, 1.0))
    mean = level + x.roll(lags) * knots.sum()
    pyro.sample("obs", pyro.distributions.Normal(mean, 1.0), obs=y)
    pyro.sample("blanks", pyro.distributions.Normal(level, 1.0), obs=blank)


FIRST = {"x": X[:12], "y": Y[:12], "blank": Y[:5] - 1, "knots": X[:3]}
SECOND = {"x": X[12:], "y": Y[12:], "blank": Y[5:7] - 1, "knots": X[:3]}


def test_observed_sets_of_rows_grow_and_other_arrays_stay():
    learner, density, point = unfitted(bcl.from_pyro(two_sets), FIRST, SECOND)
    gaps = np.r_[0, Y - np.roll(X, 3) * X[:3].sum(), Y[:7] - 1] - point["level"]
    assert density == pytest.approx(stats.norm.logpdf(gaps).sum()) and learner.stored == 31


@pytest.mark.parametrize(
    "first, second, message",
    [
        ({}, {"blank": FIRST["blank"]}, r"whether blank are new rows or constants.*constants=\["),
        ({}, {"knots": X[3:6]}, r"knots is a constant.*rows=\["),
        ({"lags": 12}, {"lags": 12}, "whether lags counts the rows"),
        ({"lags": 3}, {"lags": 4}, "lags is a constant"),
        ({}, {"x": X[13:]}, r"test_whole.py:\d+ \(`pyro.sample\(\"obs\".*x of shape \(23,\)"),
        ({}, {"y": np.r_[Y[12:23], np.nan]}, "y has NaN in row 11"),
    ],
)
def test_a_batch_that_is_ambiguous_or_bad_is_refused(first, second, message):
    learner = unfitted(bcl.from_pyro(two_sets), FIRST | first)[0]
    with pytest.raises(bcl.InputError, match=message):
        learner.update(SECOND | second)
    assert learner.stored == 17


@both_engines
@pytest.mark.parametrize("index", [9, -1])
def test_an_index_out_of_range_is_refused(ppl, index):
    def program(group, y):
        level = ppl.sample("level", ppl.dist.Normal(0.0, 1.0).expand([len(np.unique(group))]))
        ppl.sample("obs", ppl.dist.Normal(level[group], 1.0), obs=y)

    with pytest.raises(bcl.InputError, match=r"out of range|begin at 0"):
        unfitted(ppl.model(program), {"group": np.r_[GROUP[1:], index], "y": Y})


def test_what_cannot_run_is_told_by_its_line_with_no_tracer():
    def program(y):
        level = numpyro.sample("level", dist.Normal(np.mean(np.asarray(y)), 1))
        numpyro.sample("obs", dist.Normal(np.tanh(level), 1), obs=y)

    with pytest.raises(bcl.InputError, match=r"np.tanh\(level\).*use jax.numpy") as refusal:
        unfitted(bcl.from_numpyro(program), {"y": Y})
    assert "Trace" not in str(refusal.value) and "\n" not in str(refusal.value)


def test_code_that_was_compiled_for_earlier_lengths_goes():
    learner = unfitted(trend(NUMPYRO, np.sort), {"x": X[:8], "y": Y[:8]})[0]
    first = weakref.ref(learner.model.structure(learner.template()).runner.compiler)
    for start in 8, 16:
        learner.update(x=X[start : start + 8], y=Y[start : start + 8])
    gc.collect()
    assert first() is None
