import warnings

import numpy as np
import numpyro
import pyro
import pyro.distributions as dist
import pytest
import torch
from known import conjugate, learn, linear_module, linear_tasks, mlp, moments, same

import bayes_cl as bcl
from bayes_cl.export import arviz_seam

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")

TASKS = linear_tasks()
QUICK = {"draws": 150}  # 1,200 draws, and so standard errors of about 0.03 sd and 3%


def assert_conjugate(posterior, tasks, powers=None, errors=1):
    """Within four standard errors, when `errors` updates have each added their own."""
    mean, covariance, _ = conjugate(tasks, powers)
    found, spread = moments(posterior)
    sd = covariance.diagonal().sqrt()
    assert ((found - mean).abs() / sd).max() < 0.13 * errors**0.5
    assert (spread.diagonal().sqrt() / sd - 1).abs().max() < 0.12 * errors**0.5


@pytest.fixture(scope="module")
def refitted():
    return learn(linear_module(), bcl.NUTS(**QUICK), TASKS)


def test_it_keeps_every_row_and_finds_the_batch_posterior(refitted):
    assert_conjugate(refitted.posterior, TASKS)
    assert [info.stored for info in refitted.history] == [20, 40, 60]
    assert [info.details["start"] for info in refitted.history] == ["cold", "warm", "warm"]


def test_it_can_carry_a_gaussian_instead():
    learner = learn(linear_module(), bcl.NUTS(keep_data=False, **QUICK), TASKS[:2])
    assert_conjugate(learner.posterior, TASKS[:2], errors=4)
    assert learner.stored == 0


def test_forgetting_fades_the_kept_rows():
    learner = learn(linear_module(), bcl.NUTS(forgetting=0.2, **QUICK), TASKS[:2])
    assert_conjugate(learner.posterior, TASKS[:2], [0.2, 1.0])


def test_arviz_gets_the_chains_themselves(refitted):
    data = refitted.to_arviz()
    chains = refitted.posterior.values["bias"].view(8, 150, 1)
    np.testing.assert_array_equal(data.posterior["bias"], chains)
    np.testing.assert_array_equal(data.sample_stats["diverging"], refitted.posterior.diverging)
    np.testing.assert_array_equal(refitted.to_arviz(draws=40).posterior["bias"], chains[:, :40])
    every = np.concatenate([data.posterior["weight"][:, :, 0], data.posterior["bias"]], 2)
    every = np.moveaxis(every, 2, 0)
    details = refitted.history[-1].details
    assert details["r_hat"] == pytest.approx(
        max(arviz_seam.arviz().rhat(one) for one in every), abs=1e-3
    )
    assert details["ess"] == pytest.approx(
        min(arviz_seam.arviz().ess(one) for one in every), rel=0.25
    )


def test_a_checkpoint_holds_the_sampler(refitted, tmp_path):
    refitted.save(tmp_path / "learner")
    loaded = bcl.Learner.load(tmp_path / "learner", linear_module())
    original = refitted.snapshot()
    for learner in (original, loaded):
        learner.update(*TASKS[0])
    assert same(original.posterior, loaded.posterior)


def test_chains_in_two_modes_warn_and_leave_one_that_dies():
    def signed(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 3.0))
        pyro.sample("y", dist.Normal(x[:, 0] * w**2 + x[:, 1] * w, 0.1), obs=y)

    learner = bcl.Learner(bcl.from_pyro(signed), bcl.NUTS(draws=50))
    with pytest.warns(bcl.InferenceWarning, match="have not mixed"):
        learner.update(torch.tensor([[1.0, 0]] * 2), torch.tensor([4.0, 4]))
    info = learner.update(torch.tensor([[0.0, 1]] * 2), torch.tensor([-2.0, -2]))
    assert info.details["start"] == "cold"
    assert (learner.posterior.values["w"] + 2).abs().max() < 0.1


def test_divergences_warn():
    def funnel(x, y=None):
        scale = pyro.sample("scale", dist.LogNormal(0.0, 4.0))
        level = pyro.sample("level", dist.Normal(0.0, scale))
        pyro.sample("y", dist.Normal(level * x, 10.0), obs=y)

    learner = bcl.Learner(bcl.from_pyro(funnel), bcl.NUTS(draws=10, chains=4, acceptance=0.3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        info = learner.update(torch.ones(2), torch.zeros(2))
    assert info.details["divergences"] == learner.posterior.diverging.sum() > 0
    assert any("diverged" in str(warning.message) for warning in caught)


def test_groups_arrive_in_a_numpyro_program():
    normal = numpyro.distributions.Normal

    def groups(group, size, y=None):
        with numpyro.plate("groups", size):
            effect = numpyro.sample("effect", normal(0.0, 1.0))
        numpyro.sample("y", normal(effect[group] + numpyro.sample("mu", normal(0, 2)), 1), obs=y)

    group = np.repeat(np.arange(4), 5)
    y = np.random.default_rng(0).normal(group)
    learner = bcl.Learner(
        bcl.from_numpyro(groups), bcl.NUTS(), bcl.coresets.Weighted(), retractable=0
    )
    learner.update(group=group[:10], size=2, y=y[:10])
    info = learner.update(group=group[10:], size=4, y=y[10:])
    design = np.column_stack([np.eye(4)[group], np.ones(20)])
    covariance = np.linalg.inv(design.T @ design + np.diag([1, 1, 1, 1, 0.25]))
    sd = np.sqrt(covariance.diagonal())
    draws = np.column_stack([learner.posterior.values[site] for site in ("effect", "mu")])
    assert np.abs((draws.mean(0) - covariance @ design.T @ y) / sd).max() < 0.07
    assert np.abs(draws.std(0) / sd - 1).max() < 0.07
    assert info.details["start"] == "warm"
    assert info.stored <= 9  # a sum and a count for each group, and the total weight


def test_a_class_that_arrives_counts_against_the_old_rows_too():
    model = bcl.from_module(bcl.GrowingLinear(1), bcl.likelihoods.Categorical())
    tasks = [(torch.zeros(60, 1), [0, 1] * 30), (torch.zeros(20, 1), [2] * 20)]
    probs = learn(model, bcl.NUTS(draws=50), tasks).predict(torch.zeros(1, 1)).probs[0]
    assert probs.tolist() == pytest.approx([3 / 8, 3 / 8, 1 / 4], abs=0.02)


@pytest.mark.parametrize("settings", [{"chains": 1}, {"draws": 3}, {"acceptance": 1.0}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(bcl.InputError):
        bcl.NUTS(**settings)


def test_a_large_network_is_refused():
    model = bcl.from_module(mlp(3, 300, 1).double(), bcl.likelihoods.Gaussian(1.0))
    with pytest.raises(bcl.InputError, match="at most 1,000 values"):
        learn(model, bcl.NUTS(), TASKS)
