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
    same,
)
from torch import nn

import bayes_cl as bcl
from bayes_cl.pasts.coresets import Weighted
from bayes_cl.task import Task

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")

TASKS = linear_tasks(4, 40)
LINEAR = bcl.from_pyro(linear_program)


def line(x, y=None):
    slope = pyro.sample("slope", dist.Normal(x.new_zeros(()), 10.0))
    sigma = pyro.sample("sigma", dist.HalfCauchy(x.new_ones(())))
    pyro.sample("y", dist.Normal(slope * x, sigma), obs=y)


def logistic(x, y=None):
    w = pyro.sample("w", dist.Normal(x.new_zeros(x.shape[1]), 2.0).to_event(1))
    pyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)


def location(y):
    pyro.sample(
        "y", dist.StudentT(3.0, pyro.sample("mu", dist.Normal(y.new_zeros(()), 50.0))), obs=y
    )


def labelled(rows, width):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, width, generator=generator, dtype=torch.float64)
    x[:, 0] += torch.linspace(-2, 2, rows)
    return x, torch.bernoulli(x.sum(1).sigmoid(), generator=generator)


def gaps(learner, tasks, theta):
    """The weighted rows' log-likelihood less that of all the rows, at each draw."""
    model = learner.model
    kept = sum(model.total_log_likelihood(theta, rows) for rows in learner.memory)
    return kept - sum(
        model.total_log_likelihood(theta, learner.prepare(Task(*one))) for one in tasks
    )


def test_a_regression_sorted_by_its_target_is_exact_in_a_few_rows():
    x = torch.linspace(-1, 3, 200, dtype=torch.float64)
    y, order = (2 * x + (40 * x).sin()).sort()
    tasks = list(zip(x[order].split(25), y.split(25), strict=True))
    model = bcl.from_pyro(line)
    learner = learn(model, bcl.Laplace(), tasks, coreset=Weighted(), retractable=0)
    batch = learn(model, bcl.Laplace(), [(x[order], y)])
    torch.testing.assert_close(moments(learner.posterior), moments(batch.posterior))
    [rows] = learner.memory
    assert len(rows) == learner.stored <= 4  # Σx², Σxy, Σy² and the count
    assert float(rows.weights.sum()) == pytest.approx(200)
    assert (rows.weights > 0).all()
    assert torch.isin(rows.y, y).all()
    assert not learner.carried.layout
    assert learner.history[-1].check.inherited == 0
    assert [info.evidence is None for info in learner.history[:2]] == [False, True]


@pytest.mark.parametrize("model", [LINEAR, linear_module()], ids=["program", "module"])
@pytest.mark.parametrize(
    ("scheme", "tolerance"),
    [
        (bcl.Laplace(), 1e-6),
        (bcl.VCL(covariance="full"), 0.05),
        (bcl.SMC(), 0.18),  # four standard errors of 500 effective particles
    ],
    ids=["laplace", "vcl", "smc"],
)
def test_each_scheme_gives_the_batch_posterior(model, scheme, tolerance):
    learner = learn(model, scheme, TASKS[:3], coreset=Weighted(), check=False)
    mean, covariance, _ = conjugate(TASKS[:3])
    found, spread = moments(learner.posterior)
    sd = covariance.diagonal().sqrt()
    assert ((found - mean).abs() / sd).max() < tolerance
    assert (spread.diagonal().sqrt() / sd - 1).abs().max() < tolerance
    assert learner.stored <= 3 * 15  # for each batch, a regression's 14 sums, and the count


def test_an_inferred_noise_counts_the_weights():
    model = bcl.from_module(nn.Linear(3, 1).double(), bcl.likelihoods.Gaussian())
    learner = learn(model, bcl.Laplace(), TASKS, coreset=Weighted())
    batch = learn(model, bcl.Laplace(), [map(torch.cat, zip(*TASKS, strict=True))])
    torch.testing.assert_close(
        moments(learner.posterior), moments(batch.posterior), atol=1e-3, rtol=0
    )


def test_nuts_on_weighted_rows_matches_quadrature():
    x, y = labelled(600, 2)
    model = bcl.from_pyro(logistic)
    tasks = list(zip(x.split(200), y.split(200), strict=True))
    learner = learn(model, bcl.NUTS(draws=150), tasks, coreset=Weighted(budget=40))

    def log_density(w):
        return dist.Bernoulli(logits=w @ x.T).log_prob(y).sum(1) - w.square().sum(1) / 8

    _, mean, covariance = grid_moments(log_density, (0, 2, 80), (0, 2, 80))
    found, spread = moments(learner.posterior)
    sd = covariance.diagonal().sqrt()
    assert ((found - mean).abs() / sd).max() < 0.13  # four standard errors
    assert (spread.diagonal().sqrt() / sd - 1).abs().max() < 0.12
    assert max(info.stored for info in learner.history) <= 40


def test_forgetting_scales_the_weights():
    learner = learn(LINEAR, bcl.Laplace(forgetting=0.5), TASKS[:3], coreset=Weighted())
    expected = conjugate(TASKS[:3], [0.25, 0.5, 1.0])[:2]
    torch.testing.assert_close(moments(learner.posterior), expected)


def test_a_long_batch_is_reduced_in_pieces():
    tasks = linear_tasks(2, 2500)
    learner = learn(LINEAR, bcl.Laplace(), tasks, coreset=Weighted(budget=20))
    torch.testing.assert_close(moments(learner.posterior), conjugate(tasks)[:2])


def test_a_small_budget_warns_once_and_its_error_is_measured():
    tasks = list(zip(*(part.split(300) for part in labelled(900, 6)), strict=True))
    learner = bcl.Learner(bcl.from_pyro(logistic), bcl.Laplace(), Weighted(budget=15), check=False)
    with pytest.warns(bcl.InferenceWarning, match=r"too small.*budget=45") as caught:
        first = learner.update(*tasks[0])
        true = float(gaps(learner, tasks[:1], learner.posterior.sample(4000)).std())
        learner.update(*tasks[1])
    assert first.details["coreset_error"] == pytest.approx(true, rel=0.3)
    assert sum("too small" in str(one.message) for one in caught) == 1


def test_leaving_the_probes_warns():
    y = torch.randn(6000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    learner = bcl.Learner(bcl.from_pyro(location), bcl.Laplace(), Weighted(budget=8), check=False)
    assert not learner.update(y=2 * y[:2000]).warnings
    with pytest.warns(bcl.InferenceWarning, match="left the region"):
        learner.update(y=y[2000:] / 2 + 4)


def test_the_row_that_bounds_a_support_is_kept():
    def uniform(y):
        top = pyro.sample("top", dist.LogNormal(y.new_zeros(()), 1.0))
        pyro.sample("y", dist.Uniform(0.0, top), obs=y)

    y = torch.rand(100, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    learner = bcl.Learner(bcl.from_pyro(uniform), bcl.SMC(), Weighted())
    learner.update(y=y)
    assert learner.memory[0].y.max() == y.max()
    assert learner.stored < 30


def test_a_checkpoint_goes_on_as_the_learner_does(tmp_path):
    learner = learn(LINEAR, bcl.SMC(particles=100), TASKS[:2], coreset=Weighted(budget=10))
    learner.save(tmp_path / "learner")
    loaded = bcl.Learner.load(tmp_path / "learner", LINEAR)
    assert same(learner.posterior, loaded.posterior)
    assert learner.update(*TASKS[2]) == loaded.update(*TASKS[2])
    assert learner.memory[0].weights.equal(loaded.memory[0].weights)


@pytest.mark.parametrize("scheme", [bcl.ADF(), bcl.OWM(), bcl.Joint(), bcl.VCL(reference=True)])
def test_a_scheme_that_cannot_use_weights_is_refused(scheme):
    with pytest.raises(bcl.InputError, match=type(scheme).__name__):
        learn(linear_module(), scheme, TASKS[:1], coreset=Weighted())


@pytest.mark.parametrize("scheme", [bcl.ADF(), bcl.OWM(), bcl.VCL(covariance="kronecker")])
def test_no_scheme_ignores_the_weights_of_a_task(scheme):
    task = Task(*TASKS[0], weights=torch.full((40,), 2.0))
    with pytest.raises(bcl.InputError, match="cannot weigh rows"):
        bcl.Learner(linear_module(), scheme).update(task)


def test_a_network_is_refused():
    model = bcl.from_module(mlp(3, 4, 1).double(), bcl.likelihoods.Gaussian(1.0))
    with pytest.raises(bcl.InputError, match="no hidden layers"):
        learn(model, bcl.Laplace(), TASKS, coreset=Weighted())


def test_classes_that_arrive_are_refused():
    model = bcl.from_module(bcl.GrowingLinear(3), bcl.likelihoods.Categorical())
    with pytest.raises(bcl.InputError, match="GrowingLinear"):
        learn(model, bcl.Laplace(), [(torch.randn(4, 3), [0, 1, 0, 1])], coreset=Weighted())


@pytest.mark.parametrize("settings", [{"size": 40}, {"budget": 0}, {"budget": 10**5}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(bcl.InputError, match="budget"):
        Weighted(**settings)
