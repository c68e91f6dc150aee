import pytest
import torch
from known import design, learn, mlp, prepared
from torch import nn
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.models.networks.curvature import gram, linearise
from bayes_cl.models.networks.likelihoods import Bernoulli, Categorical, Gaussian
from bayes_cl.task import Task


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.norm, self.out = (
            nn.Linear(4, 4),
            nn.LayerNorm(4),
            nn.Linear(4, 3, bias=False),
        )

    def forward(self, x):
        return self.out(self.norm(self.twice(self.twice(x).tanh())))


NETS = {
    "dense": (lambda: mlp(4, 5, 3), (4,)),
    "convolutional": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 2, 3, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.BatchNorm2d(2),
            nn.Flatten(),
            nn.Linear(8, 3),
        ),
        (2, 4, 4),
    ),
    "lone": (lambda: nn.Sequential(nn.Linear(4, 3), nn.Tanh()), (4,)),
    "lone without a bias": (lambda: nn.Linear(4, 3, bias=False), (4,)),
    "tied": (Tied, (4,)),
    "sequence": (
        lambda: nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(6, 3)),
        (3, 2),
    ),
}


def problem(kind, likelihood):
    make, shape = NETS[kind]
    model = bcl.from_module(make().double(), likelihood)
    y = torch.randint(2, (7,) if isinstance(likelihood, Categorical) else (7, 3))
    task = prepared(model, torch.randn(7, *shape), y)
    return model, task, model.weights(None)


def jacobians(model, task, point):
    layout = model.layout([task])
    return torch.autograd.functional.jacobian(
        lambda flat: model.forward(layout.unflatten(flat), task.x, None), layout.flatten(point)
    )


@pytest.mark.parametrize("likelihood", [Categorical(), Bernoulli(), Gaussian(0.5)])
@pytest.mark.parametrize("kind", NETS)
def test_curvature_is_the_sum_of_each_rows_gauss_newton_matrix(kind, likelihood, monkeypatch):
    model, task, point = problem(kind, likelihood)
    expected = 0
    for jacobian, output, y in zip(
        jacobians(model, task, point), model.forward(point, task.x, None), task.y, strict=True
    ):
        hessian = torch.autograd.functional.hessian(
            lambda f, y=y: -likelihood.distribution(f, {}).log_prob(y), output
        )
        expected = expected + jacobian.T @ hessian @ jacobian
    twice = Task(torch.cat([task.x] * 2), torch.cat([task.y] * 2))
    for rows in (3, 100):
        monkeypatch.setattr(model, "chunk_size", lambda draws, rows=rows: rows)
        assert_close(model.curvature(point, [task], "full")[0].precision.matrix, expected)
        diagonal = torch.cat(
            [block.precision.values for block in model.curvature(point, [twice], "diagonal")]
        )
        assert_close(diagonal, 2 * expected.diagonal())


def test_kronecker_curvature_is_exact_for_copies_of_one_row():
    model, task, point = problem("dense", Categorical())
    copies, layout = task[torch.zeros(5, dtype=torch.long)], model.layout([task])
    full = model.curvature(point, [copies], "full")[0].precision.matrix
    for sites, precision in model.curvature(point, [copies], "kronecker"):
        assert_close(precision.dense(), full[layout.positions(sites)][:, layout.positions(sites)])


def test_kronecker_curvature_is_exact_for_a_linear_convolution():
    model = bcl.from_module(nn.Conv2d(2, 3, 2, padding=1).double(), Gaussian(0.5))
    task, point = (
        prepared(model, torch.randn(4, 2, 3, 3), torch.randn(4, 3, 4, 4)),
        model.weights(None),
    )
    kronecker, full = (
        model.curvature(point, [task], kind)[0].precision.dense() for kind in ("kronecker", "full")
    )
    assert_close(kronecker, full)


@pytest.mark.parametrize("structure", ["diagonal", "kronecker", "full"])
def test_curvature_does_not_vanish_at_a_perfect_fit(structure):
    model, x = (
        bcl.from_module(nn.Linear(3, 1).double(), Gaussian(0.5)),
        torch.randn(9, 3, dtype=torch.float64),
    )
    point = model.weights(None)
    blocks = model.curvature(point, [Task(x, model.forward(point, x, None))], structure)
    assert_close(
        torch.cat([block.precision.diagonal() for block in blocks]),
        design(x).square().sum(0) / 0.25,
    )


@pytest.mark.parametrize("structure", ["diagonal", "kronecker", "full"])
@pytest.mark.parametrize("kind", NETS)
def test_the_linearised_covariance_is_j_sigma_j(kind, structure):
    model, task, _ = problem(kind, Categorical())
    posterior = learn(
        model, bcl.Laplace(covariance=structure, epochs=2), [(task.x, task.y)]
    ).posterior
    jacobian = jacobians(model, task, posterior.loc)
    assert_close(
        linearise(model, posterior, task)[1], jacobian @ posterior.covariance() @ jacobian.mT
    )


def test_the_symmetric_product():
    rows = torch.randn(10, 301, dtype=torch.float64)
    assert_close(gram(rows), rows.T @ rows)


@pytest.mark.parametrize("structure", ["diagonal", "kronecker", "full"])
def test_a_rows_weight_counts_as_that_many_copies(structure):
    model = bcl.from_module(mlp(2, 3, 1).double(), bcl.likelihoods.Gaussian())
    task = prepared(model, torch.randn(6, 2), torch.randn(6))
    point = model.initial(bcl.posteriors.Gaussian(), [task])
    copies = torch.tensor([1, 3, 0, 2, 1, 4])
    weighted, repeated = (
        [block.precision.dense() for block in model.curvature(point, [rows], structure)]
        for rows in (
            task.replace(weights=copies.double()),
            task[torch.arange(6).repeat_interleave(copies)],
        )
    )
    assert_close(weighted, repeated)
