"""Hierarchies of many groups, against closed forms, quadrature and the dense Laplace."""

from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from engines_alike import NUMPYRO, PYRO, fitted
from scipy.special import log_expit, logsumexp, roots_hermitenorm

import bayes_cl as bcl
from bayes_cl.engines.hierarchy import read
from bayes_cl.engines.hierarchy.pieces import Sum, units
from bayes_cl.posteriors import Sparse
from bayes_cl.schemes.laplace import sparse

pytestmark = pytest.mark.filterwarnings("error::bayes_cl.InferenceWarning")


def one_way(ppl, centred=True, binary=False):
    def program(g, n, y=None):
        mu = ppl.sample("mu", ppl.dist.Normal(0.0, 5.0))
        tau = ppl.sample("tau", ppl.dist.HalfNormal(2.0))
        with ppl.plate("groups", n):
            a = ppl.sample("a", ppl.dist.Normal(*((mu, tau) if centred else (0.0, 1.0))))
        mean = a[g] if centred else mu + tau * a[g]
        noise = None if binary else ppl.sample("s", ppl.dist.HalfNormal(2.0))
        with ppl.plate("rows", len(g)):
            rows = ppl.dist.Bernoulli(logits=mean) if binary else ppl.dist.Normal(mean, noise)
            ppl.sample("y", rows, obs=y)

    return ppl.model(program)


def grouped(groups, each=3, sd=0.5):
    random = np.random.default_rng(0)
    g = random.permutation(np.repeat(np.arange(groups), each))
    return {"g": g, "n": groups, "y": random.normal(1, sd, groups)[g] + random.normal(size=len(g))}


def batches(data, count):
    parts = np.array_split(np.arange(len(data["y"])), count)
    return [{k: v[part] if np.ndim(v) else v for k, v in data.items()} for part in parts]


def moments(log_density, **grids):
    mass = np.exp(log_density - logsumexp(log_density))
    means = {name: (mass * grid).sum() for name, grid in grids.items()}
    return {n: (means[n], np.sqrt((mass * (grids[n] - means[n]) ** 2).sum())) for n in grids}


def one_way_truth(data):
    """Of mu, log tau and log s. The groups' means and the squares within them suffice."""
    g, y, groups = data["g"], data["y"], data["n"]
    each = len(g) / groups
    means = np.bincount(g, y) / each
    axes = np.linspace(0.85, 1.15, 50), np.linspace(-1.1, -0.4, 50), np.linspace(-0.08, 0.08, 50)
    mu, tau, s = np.meshgrid(*axes)
    between = np.exp(2 * tau) + np.exp(2 * s) / each
    log = -groups / 2 * (np.log(between) + (means.var() + (means.mean() - mu) ** 2) / between)
    log -= (len(g) - groups) * s + ((y - means[g]) ** 2).sum() / 2 / np.exp(2 * s)
    log += tau + s - (np.exp(2 * tau) + np.exp(2 * s)) / 8 - mu**2 / 50
    return moments(log, mu=mu, tau=tau, s=s)


def assert_near(posterior, truth, sds=0.1, share=0.05):
    for name, (mean, sd) in truth.items():
        assert np.abs((posterior.mean[name].numpy() - mean) / sd).max() < sds, name
        assert np.abs(posterior.variance[name].sqrt().numpy() / sd - 1).max() < share, name


def of(posterior):
    return {n: (m.numpy(), posterior.variance[n].sqrt().numpy()) for n, m in posterior.mean.items()}


@pytest.fixture
def never_dense(monkeypatch):
    monkeypatch.delattr(Sparse, "dense")


@pytest.mark.parametrize(
    ("ppl", "scheme", "centred"),
    [(NUMPYRO, bcl.Laplace(), False), (PYRO, bcl.Laplace(), True), (PYRO, bcl.Auto(), False)],
)
def test_the_scale_of_many_groups_is_the_marginals(ppl, scheme, centred, never_dense):
    data = grouped(2000)
    early = data["g"] < 1500
    first, second = ({k: data[k][own] for k in "gy"} for own in (early, ~early))
    batches = first | {"n": 1500}, second | {"n": 2000}
    learner = fitted(one_way(ppl, centred), *batches, scheme=scheme)
    assert_near(learner.posterior, one_way_truth(data))
    assert learner.posterior.structure == "sparse"
    assert learner.stored == (0 if isinstance(scheme, bcl.Laplace) else 6000)
    assert learner.history[-1].check.shift == 0  # the integral is exact


@pytest.mark.parametrize("scheme", [bcl.Laplace(), bcl.Auto()])
def test_labels_arrive_and_a_checkpoint_goes_on(scheme, tmp_path, never_dense):
    data = grouped(1500)
    named = {"g": np.char.add("g", data["g"].astype(str)), "y": data["y"]}
    first, second = batches(named, 2)
    model = one_way(PYRO, centred=False)
    learner = fitted(model, first, scheme=scheme)
    learner.save(tmp_path / "saved")
    learner = bcl.Learner.load(tmp_path / "saved", model)
    learner.update(second)
    whole = fitted(model, named)
    assert learner.labels("g") == whole.labels("g")
    assert_near(learner.posterior, of(whole.posterior), 0.01, 0.02)
    evidence = sum(info.evidence for info in learner.history)
    assert evidence == pytest.approx(whole.history[0].evidence, abs=0.05)

    seen, unseen = learner.predict(g=["g7", "new"], draws=1000).model_variance
    tau = float(learner.sample(100)["tau"].mean())
    assert unseen == pytest.approx(tau**2, rel=4 * (2 / 1000) ** 0.5)
    assert seen == pytest.approx(1 / (3 + tau**-2), rel=4 * (2 / 1000) ** 0.5)
    assert learner.to_arviz(draws=10)["posterior"]["a"].shape[-1] == len(learner.labels("g"))


def test_forgetting_fades_the_likelihood_and_not_the_prior():
    parts = batches(grouped(1500), 2)
    schemes = bcl.Laplace(forgetting=0.8), bcl.Auto(forgetting=0.8)
    carried, kept = (fitted(one_way(PYRO), *parts, scheme=one).posterior for one in schemes)
    assert_near(carried, of(kept), 0.02, 0.03)
    assert carried.variance["s"] > 1.1 * fitted(one_way(PYRO), *parts).posterior.variance["s"]


def test_a_small_model_grows_into_a_large_one():
    data = grouped(2000)
    order = np.argsort(data["g"])
    early, late = ({k: data[k][own] for k in "gy"} for own in (order[:90], order[90:]))
    learner = fitted(one_way(PYRO), early | {"n": 30}, check=False)
    assert learner.posterior.structure == "full"
    learner.update(late | {"n": 2000})
    assert_near(learner.posterior, one_way_truth(data), 0.25)


GROUPS = 70
SCHOOL = torch.arange(GROUPS) % 9


def nested_and_crossed(g, h, x, y=None):
    tau, rho, s = (pyro.sample(name, dist.HalfNormal(2.0)) for name in ("tau", "rho", "s"))
    school = pyro.sample("school", dist.Normal(0.0, rho).expand([9]).to_event(1))
    a = pyro.sample("a", dist.Normal(school[SCHOOL], tau).to_event(1))
    z = pyro.sample("z", dist.Normal(0.0, 1.0).expand([GROUPS]).to_event(1))
    pyro.sample("y", dist.StudentT(9.0, a[g] + x * z[h] * tau, s), obs=y)


def two_columns(g, h, x, y=None):
    tau = pyro.sample("tau", dist.HalfNormal(2.0))
    with pyro.plate("teams", GROUPS):
        a = pyro.sample("a", dist.Normal(0.0, tau))
    pyro.sample("y", dist.Normal((a[g] - a[h]).tanh() + x, 1.0), obs=y)


def slopes(g, h, x, y=None):
    tau = pyro.sample("tau", dist.HalfNormal(2.0).expand([2]).to_event(1))
    root = pyro.sample("root", dist.LKJCholesky(2, x.new_tensor(2.0)))
    s = pyro.sample("s", dist.HalfNormal(2.0))
    z = pyro.sample("z", dist.Normal(0.0, 1.0).expand([2, GROUPS]).to_event(2))
    u = tau[:, None] * root @ z
    pyro.sample("y", dist.Normal(u[0, g] + u[1, g] * x + 0 * h, s), obs=y)


def mixed(count=700, dtype=np.float64):
    random = np.random.default_rng(0)
    g, h = random.integers(GROUPS, size=(2, count))
    a, b = random.normal(size=(2, GROUPS))
    x, noise = random.normal(size=(2, count))
    y = a[g] + (a + b)[g] * x / 2 + noise
    return {"g": g, "h": h, "x": x.astype(dtype), "y": y.astype(dtype)}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("program", "effects"),
    [(nested_and_crossed, ["school", "a", "z"]), (two_columns, ["a"]), (slopes, ["z"])],
)
def test_the_hessian_and_its_slope_are_autograds(program, effects, dtype):
    model = bcl.from_pyro(program)
    task = bcl.Learner(model).read(None, None, None, mixed(200, dtype))
    reading = read(model, [task])
    runs, sites = reading.sparse(np.ones(reading.size), reading.origin)
    assert sites == effects
    at = np.random.default_rng(0).normal(0, 0.5, reading.size)
    density, dense = Sum(runs), bcl.Target(model, bcl.posteriors.Gaussian(), [task])
    order = dense.layout.positions(reading.layout)
    point = torch.tensor(at).to(reading.like)[order.argsort()]
    local, chosen = density.expand(at), np.flatnonzero(reading.marked(sites))
    found = bcl.posteriors.precision.symmetric(len(at), density.ends, local.entries).toarray()
    expected = dense.precision(point)[order][:, order].numpy()
    close = {"atol": 3e3 * reading.eps * abs(expected).max()}
    np.testing.assert_allclose(found[chosen][:, chosen], expected[chosen][:, chosen], **close)
    np.testing.assert_allclose(
        density.products(at, units(chosen[:2], len(at))), expected[chosen[:2]], **close
    )

    v = np.random.default_rng(1).normal(size=len(at)) * reading.marked(sites)
    rows, columns = density.ends
    slope = dense.curvature_slope(point, torch.tensor(v)[None, order.argsort()])[order]
    pulled = local.pull(v[rows] * v[columns] * (2 - (rows == columns)))
    np.testing.assert_allclose(pulled, -slope, atol=3e3 * reading.eps * abs(pulled).max())


@pytest.fixture
def at_the_mode(monkeypatch):
    monkeypatch.setattr(sparse, "with_skews", lambda mode: (mode, {}))


def test_the_marginal_is_that_of_small_models(at_the_mode):
    data = grouped(GROUPS, 8, 1.0)
    data["y"] = 1.0 * (data["y"] > 0.5)
    model = one_way(PYRO, centred=False, binary=True)
    own, dense = (
        fitted(model, data, scheme=bcl.Laplace(covariance=c), check=False) for c in (None, "full")
    )
    assert (own.posterior.structure, dense.posterior.structure) == ("sparse", "full")
    assert_near(own.posterior, of(dense.posterior), 0.02, 0.02)
    assert own.history[0].evidence == pytest.approx(dense.history[0].evidence, abs=0.02)
    assert own.history[0].check is None


def test_non_centred_slopes_are_streamed_without_loss(at_the_mode):
    data, model = mixed(), bcl.from_pyro(slopes)
    data["x"][350:] = 0  # the last batch does not show what the slopes' scale does
    streamed = fitted(model, *batches(data, 2))
    assert_near(streamed.posterior, of(fitted(model, data).posterior), 0.02, 0.03)


def test_a_scale_that_cannot_be_remembered_is_named():
    def program(g, y=None):
        tau = pyro.sample("tau", dist.HalfNormal(2.0).expand([2]).to_event(1))
        z = pyro.sample("z", dist.Normal(0.0, 1.0).expand([300]).to_event(1))
        pyro.sample("y", dist.Normal(1 + tau[g % 2] * z[g], 1.0), obs=y)

    data = grouped(300, sd=1.0)
    with pytest.warns(bcl.InferenceWarning, match="scale of 'z' differs between its groups"):
        fitted(bcl.from_pyro(program), {"g": data["g"], "y": data["y"]})


def test_few_binary_rows_are_corrected_or_warned_of():
    groups, random = 2000, np.random.default_rng(0)
    g = random.permutation(np.repeat(np.arange(groups), 3))
    y = 1.0 * (random.logistic(size=len(g)) < random.normal(-1, 1.3, groups)[g])
    ones = np.bincount(g, y).astype(int)
    nodes, weights = roots_hermitenorm(60)
    mu, tau = np.meshgrid(np.linspace(-1.4, -0.6, 50), np.linspace(-0.2, 0.7, 50))
    a, k = mu[..., None, None] + np.exp(tau)[..., None, None] * nodes, np.arange(4)[:, None]
    joint = k * log_expit(a) + (3 - k) * log_expit(-a) + np.log(weights)
    each = logsumexp(joint, -1)
    log = each @ np.bincount(ones) + tau - np.exp(2 * tau) / 8 - mu**2 / 50
    truth = moments(log, mu=mu, tau=tau)
    given = joint - each[..., None] + log[..., None, None]
    effects = np.array([moments(given[..., k, :], a=a[..., 0, :])["a"] for k in range(4)])

    data, model = {"g": g, "n": groups, "y": y}, one_way(PYRO, binary=True)
    chosen = fitted(model, data, scheme=bcl.Auto()).posterior
    assert_near(chosen, truth | {"a": effects[ones].T}, 0.1, 0.1)
    with pytest.warns(bcl.InferenceWarning, match="'tau' is shifted"):
        plain = fitted(model, data)
    error = abs(float(plain.posterior.mean["tau"]) - truth["tau"][0]) / truth["tau"][1]
    assert plain.history[0].check.shift == pytest.approx(error, rel=0.2)
    with pytest.warns(bcl.InferenceWarning, match="probably wrong"):
        fitted(model, *batches(data, 3))


def test_the_scale_of_few_groups_keeps_its_skew():
    def program(g, h, y=None):
        mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfNormal(1.0))
        with pyro.plate("few", 5):
            b = pyro.sample("b", dist.Normal(0.0, tau))
        with pyro.plate("many", 100):
            a = pyro.sample("a", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mu + a[g] + b[h], 1.0), obs=y)

    random, g = np.random.default_rng(1), np.arange(100)
    y = random.normal(size=100) * 2**0.5 + np.array([-0.5, 0, 0.1, 0.3, 0.6])[g % 5]
    learner = fitted(bcl.from_pyro(program), {"g": g, "h": g % 5, "y": y})
    means = np.bincount(g % 5, y) / 20
    mu, tau = np.meshgrid(np.linspace(-4, 4, 400), np.linspace(-12, 2, 1400))
    between = np.exp(2 * tau) + 2 / 20
    log = -5 / 2 * (np.log(between) + (means.var() + (means.mean() - mu) ** 2) / between)
    log += tau - np.exp(2 * tau) / 2 - mu**2 / 50
    assert_near(learner.posterior, moments(log, mu=mu, tau=tau), 0.1, 0.1)
    levels, below = np.array([0.05, 0.5, 0.95]), np.exp(log - logsumexp(log)).sum(1).cumsum()
    drawn = np.log(np.quantile(learner.sample(20_000)["tau"], levels))
    np.testing.assert_allclose(np.interp(drawn, tau[:, 0], below), levels, atol=0.02)
    assert learner.history[0].details["skewed"] == ["tau"]


def test_the_joint_mode_is_never_taken_unasked():
    def program(g, y=None):
        tau = pyro.sample("tau", dist.HalfNormal(2.0))
        with pyro.plate("groups", 1200):
            a = pyro.sample("a", dist.Normal(0.0, tau))
        pyro.sample("y", dist.Normal(a[g] - a.mean(), 1.0), obs=y)

    data, model = grouped(1200), bcl.from_pyro(program)
    rows = {"g": data["g"], "y": data["y"]}
    with pytest.raises(bcl.InputError, match=r"cannot integrate out a.*too many entries of 'a'"):
        fitted(model, rows)
    with pytest.raises(bcl.InputError, match=r"at most 1,000.*too many entries of 'a'.*VCL"):
        fitted(model, rows, scheme=bcl.Auto())
    diagonal = bcl.Laplace(covariance="diagonal")
    with pytest.raises(bcl.InputError, match="takes no covariance"):
        fitted(one_way(PYRO), data, scheme=diagonal)
    with pytest.warns(bcl.InferenceWarning):
        joint = fitted(one_way(PYRO), data, scheme=replace(diagonal, integrate=(), epochs=1))
    assert joint.history[0].details["integrated"] == []


def test_a_mean_field_finds_the_scale_and_is_told_to_be_too_narrow():
    data = grouped(2000)
    with pytest.warns(bcl.InferenceWarning, match="cuts 'a' loose|'tau' is too narrow"):
        learner = fitted(one_way(PYRO), data, scheme=bcl.VCL())
    (mean, sd), own = one_way_truth(data)["tau"], of(learner.posterior)["tau"]
    assert abs(own[0] - mean) < sd / 2
    assert own[1] == pytest.approx((2 * 2000) ** -0.5, rel=0.2)  # as if the effects were known
    assert learner.history[0].check.sd_ratio == pytest.approx(own[1] / sd, rel=0.05)


@pytest.mark.parametrize(("items", "cause"), [(40, "multiply or scale"), (8, "'d' scales other")])
def test_effects_that_multiply_each_other_are_not_trusted(items, cause):
    def program(g, h, y=None):
        tau = pyro.sample("tau", dist.LogNormal(-1.0, 0.1))
        d = pyro.sample("d", dist.LogNormal(0.0, tau).expand([items]).to_event(1))
        skill = pyro.sample("skill", dist.Normal(0.0, 1.0).expand([1000]).to_event(1))
        pyro.sample("y", dist.Normal(d[h] * skill[g], 1.0), obs=y)

    data = grouped(1000, sd=1.0)
    rows = {"g": data["g"], "h": np.arange(3000) % items, "y": data["y"] - 1}
    with pytest.raises(bcl.InputError, match=cause):
        fitted(bcl.from_pyro(program), rows, scheme=bcl.Auto())
    with pytest.raises(bcl.InferenceWarning, match=cause):  # as warnings are errors here
        fitted(bcl.from_pyro(program), rows)


@pytest.mark.parametrize(("binary", "way"), [(False, "SparseLaplace"), (True, "Sampling")])
def test_some_hundred_groups_are_sampled_unless_their_integral_is_exact(binary, way):
    data, model = grouped(400), one_way(PYRO, binary=binary)
    task = bcl.Learner(model).read(None, None, None, data | {"y": 1.0 * (data["y"] > 1)})
    assert type(bcl.Auto().choose(model, [task]).scheme).__name__ == way


def test_heads_share_their_groups():
    def program(g, y=None, head=None):
        tau = pyro.sample("tau", dist.HalfNormal(2.0))
        a = pyro.sample("a", dist.Normal(0.0, tau).expand([1200]).to_event(1))
        level = pyro.sample(f"level {head}", dist.Normal(0.0, 5.0))
        pyro.sample("y", dist.Normal(level + a[g], 1.0), obs=y)

    first, second = ({"g": one["g"], "y": one["y"]} for one in batches(grouped(1200), 2))
    heads = first | {"head": 0}, second | {"y": second["y"] + 2, "head": 1}
    posterior = fitted(bcl.from_pyro(program), *heads, scheme=bcl.Auto()).posterior
    for name, truth in {"level 0": 1, "level 1": 3, "tau": np.log(0.5)}.items():
        assert abs(posterior.mean[name] - truth) < 4 * posterior.variance[name].sqrt() < 0.3
    with pytest.raises(bcl.InputError, match="'level 0' is another head's"):
        fitted(bcl.from_pyro(program), *heads)


def test_a_network_that_is_written_as_a_program_is_no_hierarchy():
    def program(x, y=None):
        first = pyro.sample("first", dist.Normal(0.0, 1.0).expand([60, 20]).to_event(2))
        second = pyro.sample("second", dist.Normal(0.0, 1.0).expand([20]).to_event(1))
        pyro.sample("y", dist.Normal((x @ first).tanh() @ second, 1.0), obs=y)

    x, model = torch.randn(30, 60), bcl.from_pyro(program)
    assert not read(model, [bcl.Learner(model).read(x, x[:, 0], None, {})]).hierarchical
