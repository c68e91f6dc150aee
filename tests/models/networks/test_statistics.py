"""BatchNorm that was never trained, and the plain module that a learner gives back."""

import pytest
import torch
from known import learn
from torch import nn
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.models.networks.likelihoods import Categorical
from bayes_cl.randomness import seeded

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")

with seeded(0):
    X = 5 + 3 * torch.randn(40, 3)
Y = (X[:, 0] > 5).long()


def normalised():
    with seeded(0):
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2))


@pytest.mark.parametrize(
    "scheme", [bcl.FineTune(epochs=2), bcl.Laplace(epochs=2), bcl.SMC(particles=20, epochs=2)]
)
def test_the_first_task_sets_the_statistics_for_good(scheme, tmp_path):
    net = normalised()
    model = bcl.from_module(
        net, Categorical(), 1.0, select="last" if isinstance(scheme, bcl.SMC) else None
    )
    learn(model, scheme, [(X, Y)]).save(tmp_path / "file")
    learner = bcl.Learner.load(tmp_path / "file", model)
    learner.update(-X, Y)
    module = learner.module()
    inputs = net[0](X).detach()
    assert_close(module[1].running_mean, inputs.mean(0))
    assert_close(module[1].running_var, inputs.var(0))
    assert_close(module(X).softmax(1), learner.predict(X, method="mean").probs)
    assert not model.module[1].running_mean.any()


def test_trained_statistics_stay():
    net = normalised()
    net(2 * X)
    learner = learn(bcl.from_module(net, Categorical()), bcl.FineTune(epochs=2), [(X, Y)])
    assert learner.module()[1].running_mean.equal(net[1].running_mean)


def test_a_later_head_measures_the_body_as_it_has_been_learnt():
    net = bcl.MultiHead(normalised()[:3], lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)))
    learner = learn(bcl.from_module(net, Categorical()), bcl.FineTune(epochs=5), [(X, Y, "a")])
    before = learner.module("a")
    learner.update(X / 2, Y, "b")
    after = learner.module("b")
    assert after.body[1].running_mean.equal(before.body[1].running_mean)
    assert_close(after.head[0].running_mean, before.body(X / 2).mean(0))
    assert_close(after(X).softmax(1), learner.predict(X, "b").probs)


def test_the_module_is_plain_torch_with_a_row_for_each_class():
    net = nn.Sequential(nn.Linear(3, 4).requires_grad_(False), bcl.GrowingLinear(4))
    learner = bcl.Learner(bcl.from_module(net, Categorical()), bcl.OWM())
    learner.update(X, ["ab"[label] for label in Y])
    learner.update(-X, ["c"] * 40)
    module = learner.module()
    assert [type(part) for part in module] == [nn.Linear] * 2 and not module.training
    assert [one.requires_grad for one in module.parameters()] == [False, False, True, True]
    expected = learner.predict(X).probs
    assert_close(module(X).softmax(1), expected)
    module[1].weight.data.zero_()
    assert learner.predict(X).probs.equal(expected)
