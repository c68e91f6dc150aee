import pytest
import torch
from known import design, learn, linear_module, linear_program, linear_tasks, mlp
from torch import nn
from torch.testing import assert_close

import bayes_cl as bcl


def ridge(inputs, alpha):
    a = design(inputs.double())
    return alpha * torch.eye(a.shape[1]) + a.T @ a


@pytest.mark.parametrize("recursion", ["blocks", "rows"])
def test_sherman_morrison_on_the_inverse_gives_the_next_one(recursion):
    [(x, y)] = linear_tasks(1, rows=6)
    learner = bcl.Learner(linear_module(), bcl.OWM(alpha=0.5, recursion=recursion))
    p = torch.eye(4).double() / 0.5
    for row, a in enumerate(design(x)):
        learner.update(x[row : row + 1], y[row : row + 1])
        assert_close(learner.phi().inverse(), p - torch.outer(p @ a, p @ a) / (1 + a @ p @ a))
        p = learner.phi().inverse()


@pytest.mark.parametrize("exact_readout", [True, False])
def test_each_deep_layer_sums_the_inputs_that_it_had_at_the_end_of_each_task(exact_readout):
    model = bcl.from_module(mlp(3, 4, 2).double(), bcl.likelihoods.Categorical())
    learner = bcl.Learner(model, bcl.OWM(alpha=(0.5, 2.0), epochs=3, exact_readout=exact_readout))
    inputs, hidden = [], []
    for x, y in linear_tasks(2):
        learner.update(x, y > y.median())
        mean = learner.posterior.mean
        inputs.append(x)
        hidden.append((x @ mean["0.weight"].T + mean["0.bias"]).relu())
    for layer in (0, -2, "0", "0.weight"):
        assert_close(learner.phi(layer), ridge(torch.cat(inputs), 0.5))
    for layer in (None, 1, "2"):
        assert_close(learner.phi(layer), ridge(torch.cat(hidden), 2.0))


def test_each_head_has_its_own_and_the_latest_is_the_default():
    net = bcl.MultiHead(nn.Identity(), lambda: nn.Linear(3, 1).double())
    first, second = linear_tasks(2)
    model = bcl.from_module(net, bcl.likelihoods.Gaussian(0.5))
    learner = learn(model, bcl.OWM(alpha=0.5), [(*first, "a"), (*second, "b")])
    assert_close(learner.phi("heads.a"), ridge(first[0], 0.5))
    assert_close(learner.phi(), ridge(second[0], 0.5))
    learner.update(*first, "a")
    assert_close(learner.phi(), ridge(first[0].repeat(2, 1), 0.5))


def test_it_is_a_copy_and_counts_a_coresets_rows_once():
    [task] = linear_tasks(1)
    learner = learn(linear_module(), bcl.OWM(alpha=0.5), [task], coreset=bcl.coresets.Random(5))
    learner.phi().zero_()
    assert_close(learner.phi(), ridge(task[0], 0.5))


@pytest.mark.parametrize(
    "model, scheme, layer, message",
    [
        (linear_module(), bcl.Laplace(covariance="kronecker"), None, "scheme is OWM"),
        (linear_module(), bcl.FineTune(), None, "scheme is OWM"),
        (bcl.from_pyro(linear_program), bcl.Laplace(), None, "scheme is OWM"),
        (linear_module(), bcl.OWM(), "body", "unknown layer 'body'"),
        (linear_module(), bcl.OWM(), 1, "from 0 to 0"),
        (linear_module(), bcl.OWM(), 0.0, "unknown layer 0.0"),
    ],
)
def test_refusals(model, scheme, layer, message):
    with pytest.raises(bcl.InputError, match=message):
        learn(model, scheme, linear_tasks(1)).phi(layer)
