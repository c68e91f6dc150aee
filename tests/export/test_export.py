import random
from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from planted import two_tasks
from scipy import stats
from torch import nn

import bayes_cl as bcl
from bayes_cl.export import draws
from bayes_cl.export.arviz_seam import arviz
from bayes_cl.posteriors import Gaussian, Particles
from bayes_cl.randomness import seeded
from bayes_cl.task import Task

with seeded(0):
    # Nearly collinear.
    X = torch.randn(40, 1, dtype=torch.float64) + 0.05 * torch.randn(40, 2, dtype=torch.float64)
    Y = X.sum(1) + 0.5 * torch.randn(40, dtype=torch.float64)
COVARIANCE = torch.linalg.inv(torch.eye(2) + X.T @ X / 0.25)
MEAN = COVARIANCE @ X.T @ Y / 0.25


def linear(scheme, noise=0.5):
    model = bcl.from_module(nn.Linear(2, 1, bias=False).double(), bcl.likelihoods.Gaussian(noise))
    learner = bcl.Learner(model, scheme)
    learner.update(X, Y)
    return learner


@dataclass(frozen=True)
class Given:
    posterior: object

    def update(self, model, prior, tasks, seed):
        return self.posterior, bcl.Info("given")


@pytest.fixture(scope="module")
def exact():
    return linear(bcl.Laplace(covariance="full"))


@pytest.fixture(scope="module")
def exported(exact):
    return exact.to_arviz(X, Y, draws=4000, log_likelihood=True, pareto_k=True)


def test_groups_hold_the_conjugate_answers(exported):
    weights = exported["posterior"]["weight"]
    assert weights.dims == ("chain", "draw", "output", "input")
    np.testing.assert_allclose(
        weights.values.mean(1).ravel(), MEAN, atol=4 * COVARIANCE.max().sqrt() / 4000**0.5
    )
    np.testing.assert_allclose(np.cov(weights.values[0, :, 0].T), COVARIANCE, rtol=0.1)
    assert float(exported["prior"]["weight"].std()) == pytest.approx(1, abs=0.04)
    outputs = weights.values[0, :, 0] @ X.numpy().T
    np.testing.assert_allclose(
        exported["log_likelihood"]["y"][0], stats.norm.logpdf(Y, outputs, 0.5)
    )
    assert (exported["posterior_predictive"]["y"].values[0] - outputs).std() == pytest.approx(
        0.5, rel=0.02
    )
    np.testing.assert_allclose(
        exported["prior_predictive"]["y"].values[0].var(0), X.square().sum(1) + 0.25, rtol=0.12
    )
    np.testing.assert_array_equal(exported["observed_data"]["y"], Y)


def test_loo_equals_exact_leave_one_out_and_compare_prefers_the_true_noise(exported):
    inverse = torch.linalg.inv(X @ X.T + 0.25 * torch.eye(40))
    truth = stats.norm.logpdf(inverse @ Y / inverse.diag(), 0, inverse.diag().rsqrt()).sum()
    assert float(arviz().loo(exported, pointwise=True).pareto_k.max()) < 0.7
    wide = linear(bcl.Laplace(covariance="full"), noise=3.0).to_arviz(X, Y, log_likelihood=True)
    table = arviz().compare({"wide": wide, "true": exported})
    assert list(table.index) == ["true", "wide"]
    # ArviZ 1.x rounds it.
    assert table.filter(regex="^elpd(_loo)?$").iloc[0, 0] == pytest.approx(truth, abs=0.5)


def test_a_history_works_in_arviz_and_survives_netcdf(tmp_path):
    import matplotlib.pyplot as plt

    history, tasks = two_tasks()
    data = bcl.to_arviz(history, [Task(*task) for task in tasks], draws=400, log_likelihood=True)
    weights = data["posterior"]["heads.1.weight"]
    assert weights.dims == ("chain", "draw", "task", "class", "unit_0")
    assert weights.std("draw").mean(["chain", "class", "unit_0"]).values == pytest.approx(
        [1, 0.01], rel=0.05
    )
    right = (
        (data["posterior_predictive"]["y"] == data["observed_data"]["y"])
        .values[0, :, :, 200:]
        .mean((0, 2))
    )
    assert right == pytest.approx([0.5, 1], abs=0.1)  # head 1 is at its prior until its task
    assert len(arviz().summary(data, var_names=["heads.1.bias"], kind="stats")) == 4
    plt.switch_backend("agg")
    arviz().plot_forest(data, var_names=["heads.1.bias"])
    assert plt.gcf().axes
    plt.close("all")
    data.to_netcdf(str(tmp_path / "run.nc"))
    back = arviz().from_netcdf(str(tmp_path / "run.nc"))
    for group in (
        "posterior",
        "prior",
        "log_likelihood",
        "posterior_predictive",
        "observed_data",
        "constant_data",
    ):
        assert all(back[group][name].equals(data[group][name]) for name in data[group].data_vars)
    assert list(back["posterior"].attrs["approximation"]) == ["planted"] * 2


@pytest.mark.filterwarnings("ignore::bayes_cl.errors.InferenceWarning")
@pytest.mark.parametrize("name", ["VCL", "ADF", "SMC", "OWM", "EWC", "FineTune"])
def test_every_scheme_exports_its_own_mean(name):
    learner = linear(getattr(bcl, name)(**{"epochs": 20} if name == "VCL" else {}))
    data = learner.to_arviz(X, Y, log_likelihood=True)
    error = 4 * learner.posterior.variance["weight"].max().sqrt() / 1000**0.5 + 1e-9
    np.testing.assert_allclose(
        data["posterior"]["weight"].mean("draw")[0], learner.posterior.mean["weight"], atol=error
    )
    assert np.isfinite(data["log_likelihood"]["y"]).all()


def test_a_program_is_exported_in_its_own_space_under_the_names_given():
    def program(x, y=None):
        slope = pyro.sample("slope", dist.Normal(x.new_zeros(2), 1).to_event(1))
        noise = pyro.sample("noise", dist.Exponential(x.new_tensor(2.0)))
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", dist.Normal(x @ slope, noise), obs=y)

    learner = bcl.Learner(bcl.from_pyro(program), bcl.Laplace())
    learner.update(X, Y)
    data = learner.to_arviz(X[:3], dims={"slope": ["feature"]}, coords={"feature": ["age", "dose"]})
    assert data["posterior"]["slope"].sel(feature="dose").shape == (1, 1000)
    assert float(data["posterior"]["noise"].mean()) == pytest.approx(0.5, abs=0.15)
    assert float(data["prior"]["noise"].mean()) == pytest.approx(0.5, abs=0.07)
    assert not hasattr(data, "observed_data")


def test_linearised_schemes_export_linearised_predictions():
    with seeded(0):
        net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)).double()
    learner = bcl.Learner(
        bcl.from_module(net, bcl.likelihoods.Gaussian(0.5)), bcl.Laplace(epochs=50, lr=0.05)
    )
    learner.update(X, Y)
    simulated = learner.to_arviz(X[:5], draws=400)["posterior_predictive"]["y"]
    np.testing.assert_allclose(simulated.std("draw")[0], learner.predict(X[:5]).std, rtol=0.15)


def test_choosing_a_unit_chooses_its_incoming_and_outgoing_weights():
    learner = two_tasks()[0][-1]
    whole = learner.to_arviz(draws=5)["posterior"]
    part = learner.to_arviz(draws=5, sites=["body.*.weight", "heads.1"], units={"unit_0": [4, 1]})[
        "posterior"
    ]
    assert list(part.data_vars) == ["body.body.weight", "heads.1.weight", "heads.1.bias"]
    for site in ("body.body.weight", "heads.1.weight"):
        assert part[site].equals(whole[site].sel(unit_0=[4, 1]))


def test_particles_keep_their_weights_and_distinct_ones_are_counted():
    values = torch.tensor(
        [[[0.0, 1.0]], [[1.0, -2.0]], [[1.0, -2.0]], [[10.0, 5.0]]], dtype=torch.float64
    )
    particles = Particles({"weight": values}, torch.tensor([0.7, 0.1, 0.15, 0.05]).log())
    posterior = linear(Given(particles)).to_arviz(draws=1000)["posterior"]
    np.testing.assert_allclose(
        posterior["weight"].mean("draw")[0], particles.mean["weight"], rtol=1e-6
    )
    np.testing.assert_allclose(
        posterior["weight"].var("draw")[0], particles.variance["weight"], rtol=1e-6
    )
    assert (posterior.attrs["particles"], posterior.attrs["distinct_particles"]) == (4, 3)


def test_a_narrow_guide_gets_no_rhat_and_is_flagged_by_pareto_k(exported):
    mean_field = Gaussian.from_diagonal(
        {"weight": MEAN[None]}, {"weight": COVARIANCE.inverse().diag()[None]}
    )
    with pytest.warns(bcl.InferenceWarning, match="Pareto"):
        narrow = linear(Given(mean_field)).to_arviz(X, Y, draws=4000, pareto_k=True)
    assert narrow["posterior"].attrs["pareto_k"] > 0.7 > exported["posterior"].attrs["pareto_k"]
    # Cut into several, the draws would earn an R-hat of 1.00.
    assert narrow["posterior"].sizes["chain"] == 1
    assert arviz().summary(narrow, round_to="none")["r_hat"].isna().all()
    evidence = stats.multivariate_normal.logpdf(Y, cov=X @ X.T + 0.25 * torch.eye(40))
    np.testing.assert_allclose(exported["sample_stats"]["log_ratio"], evidence, atol=1e-4)


def test_pareto_k_of_a_history_uses_the_tasks_seen_so_far(exact):
    learner, history, tasks = (
        bcl.Learner(exact.model, exact.scheme),
        [],
        [Task(X[:20], Y[:20]), Task(X[20:], Y[20:])],
    )
    for task in tasks:
        learner.update(task.x, task.y)
        history.append(learner.snapshot())
    assert (
        bcl.to_arviz(history, tasks, draws=100, pareto_k=True)["posterior"].attrs["pareto_k"]
        == [-np.inf] * 2
    )


def test_log_likelihood_is_opt_in_and_computed_in_chunks(exact, monkeypatch):
    assert not hasattr(exact.to_arviz(X, Y, draws=10), "log_likelihood")
    shapes, whole = [], exact.model.log_likelihood
    monkeypatch.setattr(draws, "_VALUES_AT_ONCE", 8)
    monkeypatch.setattr(exact.model, "chunk_size", lambda count: 16)
    monkeypatch.setattr(
        exact.model,
        "log_likelihood",
        lambda *given: shapes.append(whole(*given).shape) or whole(*given),
    )
    data = exact.to_arviz(X, Y, draws=10, log_likelihood=True)
    assert max(shapes) == (4, 16)
    outputs = data["posterior"]["weight"].values[0, :, 0] @ X.numpy().T
    np.testing.assert_allclose(data["log_likelihood"]["y"][0], stats.norm.logpdf(Y, outputs, 0.5))
    assert len(np.unique(outputs, axis=0)) == 10


def test_an_oversized_export_is_refused_with_its_size(exact):
    with pytest.raises(
        bcl.InputError, match=r"62 GiB \(parameters 2, predictions 40, log-likelihood 20\)"
    ):
        exact.to_arviz(X, Y, draws=2**26, log_likelihood=True)


def test_exporting_is_repeatable_and_leaves_the_generators_alone(exact):
    state = torch.get_rng_state()
    first, second = (exact.to_arviz(X, draws=5)["posterior_predictive"]["y"] for _ in range(2))
    assert first.equals(second) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sites": "wieght"}, "did you mean weight"),
        ({"units": {"input": [2]}}, "below 2"),
        ({"units": {"unit": [0]}}, "unknown dimension"),
        ({"dims": {"weight": ["a"]}}, "2 distinct names"),
        ({"dims": {"weight": ["a", "draw"]}}, "cannot name"),
        ({"coords": {"input": ["a"]}}, "1 labels"),
        ({"log_likelihood": True, "x": X}, "need rows"),
        ({"x": X[:, :1], "y": Y}, "shape"),
        ({"head": 3}, "unknown head"),
    ],
)
def test_mistakes_are_named(exact, options, message):
    with pytest.raises(bcl.InputError, match=message):
        exact.to_arviz(**options)


def scoped(data):
    with pyro.plate("trend/shops", 2):
        level = pyro.sample("trend/level", dist.Normal(0.0, 5.0))
    with pyro.plate("sales/days", len(data["shop"])):
        mean = pyro.deterministic("sales/mean", level[data["shop"]])
        pyro.sample("sales/obs", dist.Normal(mean, 1.0), obs=data["y"])


SALES = {"shop": np.array([0, 1, 1]), "y": np.array([1.0, 2.0, 3.0])}


@pytest.fixture(scope="module")
def weeks():
    learner = bcl.Learner(bcl.from_pyro(scoped), bcl.Laplace())
    return [learner.update(data=SALES) and learner.snapshot() for _ in range(2)]


def test_names_with_a_slash_survive_netcdf_and_come_back_as_draws(weeks, tmp_path):
    labels = {"trend/shops": ["Oslo", "Lima"], "sales/days": ["Mon", "Tue", "Wed"]}
    data = weeks[-1].to_arviz(data=SALES, log_likelihood=True, coords=labels, draws=200)
    data.to_netcdf(str(tmp_path / "fit.nc"))
    back = arviz().from_netcdf(str(tmp_path / "fit.nc"))
    lima = back["posterior"]["trend.level"].sel({"trend.shops": "Lima"})
    np.testing.assert_allclose(back["posterior"]["sales.mean"].sel({"sales.days": "Tue"}), lima)
    assert back["observed_data"]["sales.obs"].sel({"sales.days": "Wed"}) == 3
    assert back["constant_data"]["data.shop"].values.tolist() == [0, 1, 1]
    again = bcl.Learner.from_draws(weeks[-1].model, back, bcl.Laplace(), like={"data": SALES})
    assert float(again.posterior.mean["trend/level"][1]) == pytest.approx(float(lima.mean()))
    assert list(weeks[-1].to_arviz(sites="trend", draws=2)["posterior"]) == ["trend.level"]


def test_a_historys_tasks_take_labels(weeks):
    days = np.array(["2025-01-06", "2025-01-13"], "datetime64[ns]")
    numbered = bcl.to_arviz(weeks, draws=5)["posterior"]["trend.level"]
    for labels in (["week 1", "week 2"], days):
        run = bcl.to_arviz(weeks, draws=5, coords={"task": labels})["posterior"]["trend.level"]
        np.testing.assert_array_equal(run.sel(task=labels[1]), numbered.sel(task=1))
    with pytest.raises(bcl.InputError, match="'task' has size 2, but coords gives it 1"):
        bcl.to_arviz(weeks, coords={"task": ["week 1"]})


def test_an_export_leaves_the_global_generators_alone(weeks, exact):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    weeks[-1].to_arviz(data=SALES, draws=5, log_likelihood=True)
    exact.to_arviz(X, Y, draws=100, pareto_k=True)
    assert states() == before
