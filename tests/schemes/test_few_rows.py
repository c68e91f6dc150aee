"""With no settings, a network learns from its first few hundred rows."""

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import bayes_cl as bcl

_DIGITS = load_digits()
_ORDER = torch.randperm(len(_DIGITS.target), generator=torch.Generator().manual_seed(0))
X, Y = torch.tensor(_DIGITS.data).float()[_ORDER] / 16, torch.tensor(_DIGITS.target)[_ORDER]
TEST = slice(-600, None)
MARGIN = 0.07  # 3 standard errors of the gap between two accuracies near 0.8


def network():
    return nn.Sequential(nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 10))


def streamed(scheme, rows, batch):
    learner = bcl.Learner(bcl.from_module(network(), bcl.likelihoods.Categorical()), scheme)
    for part in torch.arange(rows).split(batch):
        learner.update(X[part], Y[part])
    return learner, bcl.metrics.accuracy(learner.predict(X[TEST], draws=50).probs, Y[TEST])


def plain(rows, passes):
    net = network()
    adam = torch.optim.Adam(net.parameters(), 0.01)
    for part in torch.arange(rows).split(10) * passes:
        adam.zero_grad()
        nn.functional.cross_entropy(net(X[part]), Y[part]).backward()
        adam.step()
    return bcl.metrics.accuracy(net(X[TEST]).detach(), Y[TEST])


def test_adf_keeps_up_with_one_pass_of_adam():
    assert streamed(bcl.ADF(), 300, 300)[1] > plain(300, passes=1) - MARGIN


def test_vcl_tempers_small_batches_unless_it_is_told_not_to():
    learner, accuracy = streamed(bcl.VCL(), 90, 15)
    untempered, without = streamed(bcl.VCL(kl_weight=1), 90, 15)
    assert accuracy > max(without, plain(90, passes=1)) + MARGIN
    first = learner.history[0]
    assert (first.details["kl_weight"], first.evidence_kind) == (0.1, "tempered ELBO")
    assert untempered.history[0].evidence_kind == "ELBO"


def test_vcl_does_not_temper_a_larger_task():
    assert streamed(bcl.VCL(), 150, 150)[0].history[0].details["kl_weight"] == 1


@pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")
def test_the_default_classifier_keeps_the_classes_that_came_first():
    x, y = X[:1000].numpy(), Y[:1000].numpy()
    in_pairs = bcl.ContinualClassifier(random_state=0)
    for pair in range(5):
        in_pairs.partial_fit(x[y // 2 == pair], y[y // 2 == pair])
    at_once = bcl.ContinualClassifier(bcl.Laplace(), random_state=0).fit(x, y)
    assert at_once.learner_.stored == 0
    assert in_pairs.score(X[TEST], Y[TEST]) > at_once.score(X[TEST], Y[TEST]) - 0.02
