"""A sparse precision has the algebra of the dense matrix with the same numbers."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.posteriors import Full, Sparse
from bayes_cl.posteriors.elimination import Plan
from bayes_cl.posteriors.precision import symmetric

SIZE = 600
RANDOM = np.random.default_rng(0)
EVERY = np.arange(SIZE)
LINKS = {
    "independent": (EVERY[:0], EVERY[:0]),
    "nested": (EVERY[:550], 550 + EVERY[:550] // 11),
    "a chain": (EVERY[1:], EVERY[:-1]),
    "crossed": (RANDOM.integers(400, size=2000), RANDOM.integers(400, SIZE, size=2000)),
    "with a border": (EVERY[1:], 0 * EVERY[1:]),
}


def precision(name):
    rows, columns = LINKS[name]
    links = symmetric(SIZE, (rows, columns), RANDOM.choice([-1.0, 1.0], len(rows)))
    return Sparse.of(links + symmetric(SIZE, (EVERY, EVERY), 1 + abs(links).sum(1)))


@pytest.mark.parametrize("name", LINKS)
def test_the_algebra_is_the_dense_one(name):
    own = precision(name)
    dense = Full(own.dense())
    vectors = torch.randn(2, 3, SIZE, dtype=torch.float64)
    for method in ("matvec", "solve"):
        assert_close(getattr(own, method)(vectors), getattr(dense, method)(vectors))
    for method in ("logdet", "diagonal", "variance"):
        assert_close(getattr(own, method)(), getattr(dense, method)())
    root = own.colour(torch.eye(SIZE, dtype=torch.float64))
    assert_close(root.T @ root, dense.matrix.inverse())
    vectors.requires_grad_()
    [slope] = torch.autograd.grad((vectors * own.matvec(vectors)).sum() / 2, vectors)
    assert_close(slope, dense.matvec(vectors.detach()))


@pytest.mark.parametrize("name", ["nested", "crossed"])
def test_the_inverse_is_known_on_the_pattern(name):
    own = precision(name)
    rows, columns = own.places.numpy()
    plan = Plan(SIZE, rows, columns)
    places = plan.places(rows, columns)
    found = plan.factor(np.bincount(places, own.values.numpy(), plan.count)).inverse[places]
    assert plan.core < SIZE / 2
    np.testing.assert_allclose(found, own.dense().inverse()[rows, columns], atol=1e-12)
    assert plan.factor(np.bincount(places, own.values.numpy() - 9, plan.count)) is None


def test_groups_that_are_crossed_too_closely_are_refused(monkeypatch):
    monkeypatch.setattr("bayes_cl.posteriors.elimination.MOST_CORE", 100)
    with pytest.raises(bcl.InputError, match=r"crossed so closely.*limit is 100; leave out"):
        Plan(SIZE, *LINKS["crossed"])
