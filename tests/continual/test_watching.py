"""Scores against closed forms, and the warnings of a surprise and of a repeat."""

import math
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from known import conjugate, grid_moments, learn, linear_module, linear_program, linear_tasks

import bayes_cl as bcl
from bayes_cl.pasts.coresets import Weighted

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")

TASKS = linear_tasks()


def kinds(info):
    return {doubt.kind for doubt in info.doubts}


@pytest.mark.parametrize(
    ("scheme", "coreset"),
    [
        (bcl.Laplace(), None),
        (bcl.Laplace(), Weighted()),
        (bcl.ADF(), None),
        (bcl.OWM(), None),
        (bcl.SMC(particles=1000), None),
        (None, None),
    ],
)
def test_scores_sum_to_the_log_evidence(scheme, coreset):
    history = learn(linear_module(), scheme, TASKS, coreset=coreset).history
    for count in (1, 2, 3):
        error = math.hypot(*(info.score_error or 0 for info in history[:count]))
        found = sum(info.score for info in history[:count])
        assert abs(found - conjugate(TASKS[:count])[2]) < 4 * error + 1e-3
        assert error < 0.4


@pytest.mark.parametrize("scheme", [bcl.Laplace(forgetting=0.7), bcl.Auto(forgetting=0.7)])
def test_a_score_is_under_the_faded_past(scheme):
    info = learn(bcl.from_pyro(linear_program), scheme, TASKS[:2]).history[1]
    right = conjugate(TASKS[:2], [0.7, 1.0])[2] - conjugate(TASKS[:1], [0.7])[2]
    assert abs(info.score - right) < 4 * info.score_error + 1e-3


def test_a_mean_field_fit_has_the_score_and_not_its_bound():
    learner = learn(linear_module(), bcl.VCL(epochs=200, lr=0.1), TASKS[:1])
    [info] = learner.history
    right = conjugate(TASKS[:1])[2]
    assert info.evidence + 1 < info.score == pytest.approx(right, abs=1e-4)


def normal(y=None):
    mean = pyro.sample("mean", dist.Normal(0.0, 50.0))
    sd = pyro.sample("sd", dist.HalfNormal(20.0))
    pyro.sample("y", dist.Normal(mean, sd), obs=y)


def test_a_batch_far_from_the_past_is_scored_and_warned_of():
    weeks = np.random.default_rng(0).normal(10, 1, size=(3, 40))
    weeks[2, 7] = 16
    learner = bcl.Learner(bcl.from_pyro(normal))
    with pytest.warns(bcl.InferenceWarning, match=r"rows 7, .*learner\.retract\(2\)"):
        infos = [learner.update(y=week) for week in weeks * [[1], [1], [1.3]]]
    y = torch.tensor(weeks * [[1], [1], [1.3]]).flatten()

    def log_density(at):
        prior = dist.Normal(0.0, 50.0).log_prob(at[:, 0]) + dist.HalfNormal(20.0).log_prob(at[:, 1])
        return prior + dist.Normal(at[:, :1], at[:, 1:]).log_prob(y).sum(1)

    right = grid_moments(log_density, (9.5, 12.5, 100), (1.2, 3.5, 100))[0]
    error = math.hypot(*(info.score_error for info in infos))
    assert abs(sum(info.score for info in infos) - right) < 4 * error < 1.5
    assert [bool(info.warnings) for info in infos] == [False, False, True]


def test_each_surprise_is_raised_and_so_is_a_repeat():
    weeks = np.random.default_rng(0).normal(10, 1, size=(4, 200))
    learner = bcl.Learner(bcl.from_pyro(normal), bcl.Laplace())
    learner.update(y=weeks[0])
    for week in weeks[1:3]:
        with pytest.warns(bcl.InferenceWarning, match="less probable"):
            learner.update(y=5 * week)
        learner.retract(-1)
    with pytest.warns(bcl.InferenceWarning, match=r"same as that of update 0.*retract\(5\)"):
        learner.update(y=weeks[0])
    assert "repeated batch" not in kinds(learner.update(y=5 * weeks[1]))  # that one is gone


def test_a_few_outcomes_may_come_again():
    model = bcl.from_module(torch.nn.Linear(1, 1), bcl.likelihoods.Bernoulli())
    design = torch.linspace(1, 2, 20)[:, None], torch.zeros(20)
    assert "repeated batch" not in kinds(learn(model, bcl.Laplace(), [design] * 2).history[1])


def shops(shop, n_shops, y=None):
    with pyro.plate("shops", n_shops):
        level = pyro.sample("level", dist.Normal(0.0, 10.0))
    pyro.sample("y", dist.Normal(level[shop], 1.0), obs=y)


def test_a_new_group_is_no_surprise_and_an_old_one_is_named():
    random = np.random.default_rng(0)
    learner = bcl.Learner(bcl.from_pyro(shops), bcl.Laplace())

    def week(**levels):
        y = np.repeat([*levels.values()], 30) + random.normal(size=30 * len(levels))
        return learner.update(shop=np.repeat([*levels], 30), y=y)

    week(Oslo=1, Lima=2)
    assert not week(Oslo=1, Lima=2, Pune=300).warnings
    assert "whose shop is 'Lima'" in week(Oslo=1, Lima=8, Pune=300).warnings[0]


def test_the_model_is_not_surprised_by_its_own_streams():
    def heavy(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.StudentT(3.0, slope * x, x.abs() + 0.01), obs=y)

    random = np.random.default_rng(0)
    learner = bcl.Learner(bcl.from_pyro(heavy), bcl.Laplace())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*less probable")
        for _ in range(40):  # the rows' spread changes, so that many batches are simulated
            x = random.normal(size=random.integers(1, 60)) * 10 ** random.uniform(-2, 2)
            learner.update(x, 0.5 * x + (abs(x) + 0.01) * random.standard_t(3, len(x)))
    assert np.ptp([info.score / info.rows for info in learner.history]) > 5
