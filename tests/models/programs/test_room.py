"""Plates that grow are padded, which must change nothing but the time."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import torch

import bayes_cl as bcl


def crossed(user, item, users, items, y=None):
    level = numpyro.sample("level", dist.Normal(0, 2))
    with numpyro.plate("users", users):
        taste = numpyro.sample("taste", dist.Normal(level, 1).expand([2]).to_event(1))
    with numpyro.plate("items", items):
        quality = numpyro.sample("quality", dist.Normal(0, 1))
    numpyro.deterministic("doubled", 2 * quality)
    numpyro.sample("y", dist.Normal(taste[user, 0] - taste[user, 1] / 2 + quality[item], 1), obs=y)


def batch(users, items):
    random = np.random.default_rng(users)
    user, item = ([*random.integers(size, size=4), size - 1] for size in (users, items))
    return {"user": user, "item": item, "users": users, "items": items, "y": random.normal(size=5)}


def assert_exact(learner, batches):
    users, items = batches[-1]["users"], batches[-1]["items"]
    size = 1 + 2 * users + items
    lines = np.eye(size)
    lines[0, 0] = 1 / 2
    lines[1 : 1 + 2 * users, 0] = -1
    precision, pull = lines.T @ lines, np.zeros(size)
    for one in batches:
        for user, item, y in zip(one["user"], one["item"], one["y"], strict=True):
            row = np.zeros(size)
            row[[1 + 2 * user, 2 + 2 * user, 1 + 2 * users + item]] = 1, -1 / 2, 1
            precision, pull = precision + np.outer(row, row), pull + y * row
    posterior = learner.posterior
    layout = posterior.layout.only(["level", "taste", "quality"])
    np.testing.assert_allclose(posterior.dense_precision(layout), precision, atol=1e-7)
    mean = np.linalg.solve(precision, pull)
    np.testing.assert_allclose(layout.flatten(posterior.loc), mean, atol=1e-7)


def test_new_groups_are_exact_and_run_no_code_of_the_program(tmp_path):
    runs = []

    def counted(user, item, users, items, y=None):
        runs.append(users)
        crossed(user, item, users, items, y)

    batches = [batch(*sizes) for sizes in [(2, 2), (3, 3), (4, 3), (6, 6), (9, 7)]]
    learner = bcl.Learner(bcl.from_numpyro(counted), bcl.Laplace(), check=False)
    for one in batches:
        runs.clear()
        learner.update(one)
    assert not runs
    assert_exact(learner, batches)

    draws = learner.sample(10)
    assert draws["taste"].shape == (10, 9, 2) and draws["doubled"].equal(2 * draws["quality"])
    unseen = learner.predict(user=[0, 9], item=[7, 7], users=10, items=8).model_variance
    level = learner.posterior.variance["level"]
    assert unseen[1] == pytest.approx(float(level) / 4 + 1.25 + 1, rel=0.2)
    with pytest.raises(bcl.InputError, match="out of range"):
        learner.update(batches[-1] | {"user": [0, 1, 2, 3, 9]})

    learner.save(tmp_path / "learner")
    loaded = bcl.Learner.load(tmp_path / "learner", bcl.from_numpyro(crossed))
    for one in (learner, loaded):
        one.update(batches[-1])
    assert torch.equal(learner.posterior.loc["taste"], loaded.posterior.loc["taste"])


def reading(total, otherwise):
    def program(group, odd, groups, y=None):
        with numpyro.plate("groups", groups):
            a = numpyro.sample("a", dist.Normal(0, 1))
        numpyro.deterministic("total", total(a))
        numpyro.sample("y", dist.Normal(jnp.where(odd < 0, otherwise(a), a[group]), 1), obs=y)

    learner = bcl.Learner(bcl.from_numpyro(program), bcl.ADF(), check=False)
    for groups in (2, 3):
        learner.update(group=[0, groups - 1], odd=[1.0, 1.0], groups=groups, y=[0.5, 1.0])
    return learner


def test_a_program_that_would_see_the_padding_goes_without():
    learner = reading(jnp.sum, lambda a: 0.0)
    draws = learner.sample(4)
    torch.testing.assert_close(draws["total"], draws["a"].sum(1))


def test_a_later_row_that_would_see_the_padding_is_refused():
    learner = reading(lambda a: a[0], jnp.mean)
    with pytest.raises(bcl.InputError, match="whole of a plate that grows"):
        learner.update(group=[0, 1], odd=[1.0, -1.0], groups=3, y=[0.5, 1.0])
