"""Where theory says that schemes agree with the closed form, and so with each other."""

import itertools

import pytest
import torch
from known import (
    NOISE,
    conjugate,
    design,
    learn,
    linear_module,
    linear_program,
    linear_tasks,
    moments,
)
from torch.testing import assert_close

import bayes_cl as bcl

TASKS = linear_tasks()
EXACT = {
    "laplace": (linear_module, bcl.Laplace),
    "laplace, kronecker": (
        linear_module,
        lambda **options: bcl.Laplace(covariance="kronecker", **options),
    ),
    "laplace on a program": (lambda: bcl.from_pyro(linear_program), bcl.Laplace),
    "adf": (linear_module, bcl.ADF),
    "adf, kronecker": (linear_module, lambda **options: bcl.ADF(covariance="kronecker", **options)),
    "adf on a program": (lambda: bcl.from_pyro(linear_program), bcl.ADF),
    "owm": (linear_module, bcl.OWM),
    "owm by rows": (linear_module, lambda **options: bcl.OWM(recursion="rows", **options)),
}
exact = pytest.mark.parametrize("model, scheme", EXACT.values(), ids=EXACT)


def assert_exact(posterior, expected):
    assert_close(moments(posterior), expected[:2], rtol=1e-8, atol=1e-10)


@exact
def test_the_batch_posterior_and_evidence_in_any_order(model, scheme):
    for order in itertools.islice(itertools.permutations(TASKS), 1, None, 2):
        learner = learn(model(), scheme(), order)
        assert_exact(learner.posterior, conjugate(TASKS))
        assert sum(info.evidence for info in learner.history) == pytest.approx(
            conjugate(TASKS)[2], rel=1e-8
        )


@exact
def test_forgetting_discounts_each_task_geometrically_coreset_or_not(model, scheme):
    assert_exact(
        learn(model(), scheme(forgetting=0.5), TASKS).posterior, conjugate(TASKS, [0.25, 0.5, 1.0])
    )
    refined = learn(model(), scheme(forgetting=0.5), TASKS[:1], coreset=bcl.coresets.Random(5))
    assert_exact(refined.posterior, conjugate(TASKS[:1]))


CORESETS = [
    bcl.coresets.Random(5),
    bcl.coresets.KCenter(7, refine="head"),
    bcl.coresets.Random(100),
    bcl.coresets.KCenter(budget=10),
    bcl.coresets.Random(budget=2),
    bcl.coresets.Random(budget=45),
    bcl.coresets.Custom(4, selector=lambda x, y, count: y.argsort()[:count]),
]


@pytest.mark.parametrize("coreset", CORESETS)
@pytest.mark.parametrize("scheme", [bcl.Laplace(), bcl.ADF(), bcl.OWM()])
def test_with_any_coreset_each_row_counts_once(scheme, coreset):
    learner = bcl.Learner(linear_module(), scheme, coreset)
    for seen, task in enumerate(TASKS, 1):
        learner.update(*task)
        carried = learner.carried
        learner.predict(task[0])
        assert learner.carried is carried
        assert_exact(learner.posterior, conjugate(TASKS[:seen]))


def test_the_linearised_prediction_is_the_conjugate_one():
    (mean, covariance, _), (x, y) = conjugate(TASKS), TASKS[0]
    prediction, inputs = learn(linear_module(), bcl.OWM(), TASKS).predict(x), design(x)
    variance = (inputs @ covariance * inputs).sum(1)
    assert_close(prediction.mean, inputs @ mean)
    assert_close(prediction.model_variance, variance)
    assert_close(prediction.noise_variance, torch.full_like(y, NOISE**2))
    assert_close(
        prediction.log_prob(y),
        torch.distributions.Normal(inputs @ mean, prediction.std).log_prob(y),
    )


def test_the_sampled_prediction_agrees_with_it_and_ignores_chunking(monkeypatch):
    learner, (x, y) = learn(linear_module(), bcl.Laplace(), TASKS), TASKS[0]
    exact, sampled = learner.predict(x), learner.predict(x, method="sampled", draws=20_000)
    assert_close(sampled.mean, exact.mean)
    assert_close(sampled.model_variance, exact.model_variance, rtol=4 * (2 / 10_000) ** 0.5, atol=0)
    assert_close(sampled.log_prob(y), exact.log_prob(y), rtol=0, atol=0.04)
    monkeypatch.setattr(learner.model, "chunk_size", lambda draws: 3)
    assert_close(learner.predict(x, method="sampled", draws=20_000).std, sampled.std)
