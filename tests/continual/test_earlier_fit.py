import numpy as np
import numpyro
import pyro
import pyro.distributions as dist
import pytest
import torch
from known import conjugate, learn, linear_program, linear_tasks, moments

import bayes_cl as bcl

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")

TASKS = linear_tasks(3, 30)
LINEAR = bcl.from_pyro(linear_program)
from_draws = bcl.Learner.from_draws


def exact_draws(count=1000):
    """Of the first task's posterior, with exactly its mean and covariance."""
    mean, covariance, _ = conjugate(TASKS[:1])
    noise = np.random.default_rng(0).normal(size=(count, 4))
    noise = np.linalg.qr(noise - noise.mean(0))[0] * count**0.5
    flat = mean.numpy() + noise @ np.linalg.cholesky(covariance.numpy()).T
    return {"weight": flat[:, :3], "bias": flat[:, 3]}


def assert_conjugate(learner, tolerance):
    mean, covariance, _ = conjugate(TASKS)
    found, spread = moments(learner.posterior)
    sd = covariance.diagonal().sqrt()
    assert ((found - mean).abs() / sd).max() < tolerance
    assert (spread.diagonal().sqrt() / sd - 1).abs().max() < tolerance


# The samplers' tolerances are four standard errors.
SCHEMES = [(bcl.Laplace(), 1e-6), (bcl.SMC(), 0.18), (bcl.NUTS(draws=150), 0.13)]


@pytest.mark.parametrize(("scheme", "tolerance"), SCHEMES)
def test_the_old_rows_are_compressed_once(scheme, tolerance):
    learner = from_draws(LINEAR, exact_draws(), scheme, *TASKS[0])
    assert learner.stored <= 15
    torch.testing.assert_close(moments(learner.posterior), conjugate(TASKS[:1])[:2])
    for task in TASKS[1:]:
        learner.update(*task)
    assert_conjugate(learner, tolerance)


@pytest.mark.parametrize(
    ("scheme", "tolerance", "coreset"),
    [*((*one, None) for one in SCHEMES), (bcl.Laplace(), 1e-6, bcl.coresets.Weighted())],
)
def test_without_them_a_gaussian_is_carried_for_good(scheme, tolerance, coreset, tmp_path):
    with pytest.warns(bcl.InferenceWarning, match="one Gaussian"):
        learner = from_draws(LINEAR, exact_draws(), scheme, coreset=coreset)
    for task in TASKS[1:]:
        learner.save(tmp_path / "learner")
        learner = bcl.Learner.load(tmp_path / "learner", LINEAR)
        learner.update(*task)
    assert_conjugate(learner, tolerance)


def test_arviz_data_and_a_list_of_batches():
    data = learn(LINEAR, bcl.Laplace(), TASKS[:2]).to_arviz()
    batches = [{"x": x, "y": y} for x, y in TASKS[:2]]
    learner = from_draws(LINEAR, data, bcl.Laplace(), batches)
    learner.update(*TASKS[2])
    assert_conjugate(learner, 1e-6)


def test_predicting_at_once_needs_the_shapes_of_the_data():
    x, y = TASKS[1]
    draws = exact_draws()
    with pytest.raises(bcl.InputError, match="like="):
        from_draws(LINEAR, draws, bcl.Laplace()).predict(x)
    learner = from_draws(LINEAR, draws, bcl.Laplace(), like={"x": x, "y": y})
    expected = x.numpy() @ draws["weight"].mean(0) + draws["bias"].mean()
    np.testing.assert_allclose(learner.predict(x, method="mean").mean, expected)


def pyro_bounded(y):
    top = pyro.sample("top", dist.Exponential(1.0))
    shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
    pyro.sample("y", dist.Normal(pyro.sample("mu", dist.Uniform(0.0, top)), shares[0]), obs=y)


def numpyro_bounded(y):
    own = numpyro.distributions
    top = numpyro.sample("top", own.Exponential(1.0))
    shares = numpyro.sample("shares", own.Dirichlet(np.ones(3)))
    numpyro.sample("y", own.Normal(numpyro.sample("mu", own.Uniform(0.0, top)), shares[0]), obs=y)


@pytest.mark.parametrize("model", [bcl.from_pyro(pyro_bounded), bcl.from_numpyro(numpyro_bounded)])
def test_constrained_draws_of_several_chains_come_back_as_they_were(model):
    random = np.random.default_rng(0)
    top = random.uniform(1, 2, (2, 8))
    draws = {
        "top": top,
        "mu": top * random.random((2, 8)),
        "shares": random.dirichlet([5] * 3, (2, 8)),
    }
    learner = from_draws(model, draws, bcl.Laplace(), y=random.normal(size=5))
    found = model.constrain(learner.posterior.values, [learner.template()])
    for site, values in draws.items():
        np.testing.assert_allclose(found[site], values.reshape(found[site].shape), rtol=1e-6)
    with pytest.raises(bcl.InputError, match=r"'mu'.*support"):
        from_draws(model, draws | {"mu": top + 1}, bcl.Laplace(), y=np.zeros(5))


def test_the_next_batch_may_bring_new_groups():
    def groups(group, size, y=None):
        with pyro.plate("groups", size):
            effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(effect[group], 1.0), obs=y)

    draws = {"effect": np.tile([[1.0, 3], [3, 3], [1, 5], [3, 5]], (5, 1))}  # N([2, 4], I)
    learner = from_draws(bcl.from_pyro(groups), draws, bcl.Laplace())
    learner.update(group=np.array([0, 2]), size=3, y=np.array([0.0, 6]))
    assert learner.posterior.mean["effect"].tolist() == pytest.approx([1, 4, 3])
    assert learner.posterior.variance["effect"].tolist() == pytest.approx([0.5, 1, 0.5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda draws: {"weight": draws["weight"]}, "lack the site 'bias'"),
        (lambda draws: draws | {"weight": draws["weight"][:, :2]}, "have shape"),
        (lambda draws: draws | {"bias": draws["bias"][:50]}, "same number"),
        (lambda draws: draws | {"bias": draws["bias"] * np.nan}, "not finite"),
        (lambda draws: draws | {"bias": draws["bias"] * 0}, "all the same"),
        (lambda draws: list(draws.values()), "ArviZ data"),
    ],
)
def test_bad_draws_are_refused(change, message):
    with pytest.raises(bcl.InputError, match=message):
        from_draws(LINEAR, change(exact_draws()), bcl.Laplace(), *TASKS[0])
