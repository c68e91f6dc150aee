import itertools

import pytest
import torch
import torch.nn.functional as F
from known import mlp, prepared
from torch import nn
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.engines.svi import problems as svi
from bayes_cl.engines.svi.plan import Plan
from bayes_cl.models.networks.chain import half_noise
from bayes_cl.posteriors import Gaussian

CLASSES = bcl.likelihoods.Categorical()


class Net(nn.Module):
    """Two dense layers, joined by `between(hidden, x)`."""

    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.between = nn.Linear(4, 4), nn.Linear(4, 2), between

    def forward(self, x):
        x = x.view(x.size(0), -1)
        return self.second(self.between(self.first(x), x))


class Lopsided(bcl.likelihoods.Categorical):
    def log_prob(self, outputs, theta, y):
        return super().log_prob(outputs, theta, y) * (1 + 9 * y)


def tied():
    layer = nn.Linear(4, 4)
    return nn.Sequential(nn.Flatten(), layer, nn.ReLU(), layer)


def flat(*modules):
    return nn.Sequential(nn.Flatten(), *modules)


@pytest.mark.parametrize(
    "net",
    [
        Net(lambda hidden, x: hidden.relu() + x),
        Net(lambda hidden, x: x),
        Net(lambda hidden, x: F.dropout(hidden, training=True)),
        Net(lambda hidden, x: hidden.relu() if hidden.isfinite().all() else hidden),
        Net(lambda hidden, x: F.dropout(hidden, inplace=True)),
        Net(lambda hidden, x: hidden.mul_(2)),
        Net(lambda hidden, x: hidden.relu().tanh()),
        flat(nn.ReLU(), nn.Linear(4, 2)),
        flat(nn.Linear(4, 3), nn.GELU(), nn.Linear(3, 2)),
        flat(nn.Linear(4, 2, bias=False)),
        flat(nn.Linear(4, 3).requires_grad_(False), nn.Linear(3, 2)),
        nn.Sequential(nn.Linear(2, 3), nn.Flatten(), nn.Linear(6, 2)),
        tied(),
    ],
)
def test_anything_more_than_dense_layers_in_a_row_is_no_chain(net):
    model = bcl.from_module(net, CLASSES)
    assert not model.anatomy([prepared(model, torch.randn(5, 2, 2), torch.zeros(5))]).chains


@pytest.mark.parametrize(
    "samples, used", [(1, 1), (3, 1), (2, 2)]
)  # used: how many of the heads have rows
@pytest.mark.parametrize(
    "net, likelihood, heads",
    [
        (flat(mlp(4, 5, 3, 2)), CLASSES, [None]),
        (Net(lambda hidden, x: F.dropout(hidden.tanh(), training=False)), CLASSES, [None]),
        (
            bcl.MultiHead(flat(nn.Linear(4, 5), nn.ReLU(inplace=True)), lambda: nn.Linear(5, 2)),
            CLASSES,
            [0, 1],
        ),
        (
            flat(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 1), nn.Tanh()),
            bcl.likelihoods.Gaussian(0.7),
            [None],
        ),
        (flat(mlp(4, 3, 2)), Lopsided(), [None]),
        (flat(mlp(4, 3, 1)), bcl.likelihoods.Bernoulli(), [None]),
    ],
)
def test_the_gradient_by_hand_is_that_of_the_pyro_program_under_the_same_noise(
    net, likelihood, heads, samples, used, monkeypatch
):
    model = bcl.from_module(net.double(), likelihood)
    tasks = [prepared(model, torch.randn(7, 2, 2), torch.randint(2, (7,)), head) for head in heads]
    like = model.gaussian_prior(tasks).loc
    prior, start, metric = (
        Gaussian.from_diagonal(
            {name: torch.randn_like(value) for name, value in like.items()},
            {name: 1 + 9 * torch.rand_like(value) for name, value in like.items()},
        )
        for _ in range(3)
    )
    tasks = tasks[-used:]
    plan = Plan(1, 7, 0.1, 0.1, samples, metric, kl_weight=0.7, local=True)
    problem = svi.ChainProblem(model, prior, tasks, start, plan)
    offsets, step = list(problem.field.offsets.values()), [(task, 2.5) for task in tasks]
    for values in offsets:
        values.data.normal_(0, 0.3)
    chain = model.anatomy(tasks).chains[0]
    widths = [model.weights(tasks[0].head)[link.bias].numel() for link in chain]
    noise = (
        part
        for _ in itertools.count()
        for part in half_noise(sum(widths), 7 * samples, offsets[0]).split(widths)
    )
    # The layers get the chain's random numbers. A head without rows draws its weights with none.
    monkeypatch.setattr(
        torch, "randn_like", lambda like: 2 * next(noise).T if len(like) == 7 * samples else 0
    )
    with svi.isolated():
        for seed in range(2):  # the second time, its buffers have been used
            torch.manual_seed(seed)
            loss = problem.loss_and_grads(problem.model, problem.guide, step)
            torch.manual_seed(seed)
            expected = problem.loss(problem.model, problem.guide, step)
            assert_close(loss, expected)
            assert_close(
                [offset.grad for offset in offsets], list(torch.autograd.grad(expected, offsets))
            )
