"""A prior that keeps what was pretrained, and the warning for one that does not."""

import functools

import pytest
import torch
from known import learn, mlp
from torch import nn
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.data.images import digits
from bayes_cl.models.networks.likelihoods import Categorical

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")

(X, Y), (TEST_X, TEST_Y) = digits()
FEW = X[-30:], Y[-30:]


@functools.cache
def pretrained():
    torch.manual_seed(0)
    net = mlp(64, 50, 10)
    adam = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(150):
        adam.zero_grad()
        nn.functional.cross_entropy(net(X[:-30]), Y[:-30]).backward()
        adam.step()
    return net


@pytest.mark.parametrize(
    "scheme",
    [bcl.VCL(), bcl.Laplace(), bcl.ADF(), bcl.OWM(), bcl.EWC(), bcl.SMC(particles=100)],
)
def test_a_few_rows_keep_the_accuracy_under_a_prior_around_the_weights(scheme):
    model = bcl.from_module(pretrained(), Categorical(), prior_mean="weights")
    learner = learn(model, scheme, [FEW])
    before = bcl.metrics.accuracy(pretrained()(TEST_X).detach(), TEST_Y)
    assert bcl.metrics.accuracy(learner.predict(TEST_X).probs, TEST_Y) > before - 0.02 > 0.93
    assert not any("prior_mean" in message for message in learner.history[0].warnings)


@pytest.mark.parametrize("scheme", [bcl.Laplace, bcl.ADF, bcl.OWM])
@pytest.mark.parametrize("forgetting", [1.0, 0.5])
def test_the_posterior_is_the_conjugate_one_around_the_weights(scheme, forgetting):
    net = nn.Linear(3, 1, bias=False).double()
    model = bcl.from_module(net, bcl.likelihoods.Gaussian(1.0), 0.5, prior_mean="weights")
    x, y = torch.randn(8, 3).double(), torch.randn(8).double()
    learner = learn(model, scheme(forgetting=forgetting), [(x[:4], y[:4]), (x[4:], y[4:])])
    weighted = x.T * torch.tensor([forgetting] * 4 + [1.0] * 4)
    expected = (weighted @ x + 4 * torch.eye(3)).inverse() @ (weighted @ y + 4 * net.weight[0])
    assert_close(learner.posterior.mean["weight"][0], expected.detach())


def with_heads(net, **options):
    heads = bcl.MultiHead(net[:2], lambda: nn.Linear(50, 10))
    return bcl.from_module(heads, Categorical(), **options)


def test_a_new_head_does_not_restart_a_pretrained_body():
    model = with_heads(pretrained(), prior_mean="weights")
    learner = learn(model, bcl.VCL(epochs=100), [(X[:200], Y[:200], 0), (*FEW, 1)])
    own = pretrained()[0].weight.detach()
    assert (learner.posterior.mean["body.0.weight"] - own).norm() < 0.1 * own.norm()
    assert bcl.metrics.accuracy(learner.predict(TEST_X, 0).probs, TEST_Y) > 0.9
    with pytest.raises(bcl.InputError, match="fresh"):
        learn(model, bcl.VCL(start="fresh"), [(*FEW, 0)])


@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("head", [None, 0])
def test_a_prior_around_zero_warns_once_and_only_of_a_trained_module(trained, head):
    net = pretrained() if trained else mlp(64, 50, 10)
    zero = {"prior_mean": "zero"}
    model = bcl.from_module(net, Categorical(), **zero) if head is None else with_heads(net, **zero)
    history = learn(model, bcl.Laplace(epochs=1), [(*FEW, head)] * 2).history
    warned = [any('prior_mean="weights"' in one for one in info.warnings) for info in history]
    assert warned == [trained, False]


@pytest.mark.parametrize("trained", [True, False])
def test_with_no_prior_given_trained_weights_are_kept(trained, tmp_path):
    net = pretrained() if trained else mlp(64, 50, 10)
    learn(bcl.from_module(net, Categorical()), bcl.Laplace(epochs=20), [FEW]).save(
        tmp_path / "file"
    )
    learner = bcl.Learner.load(tmp_path / "file", bcl.from_module(net, Categorical()))
    assert learner.history[0].details["prior_scale"] == (
        "around the trained weights" if trained else 1
    )
    settings = {"prior_mean": "weights"} if trained else {"prior_scale": 1.0}
    named = learn(
        bcl.from_module(net, Categorical(), **settings), bcl.Laplace(epochs=20), [FEW] * 2
    )
    learner.update(*FEW)
    assert_close(learner.posterior.mean, named.posterior.mean)
