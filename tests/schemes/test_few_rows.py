"""With no settings, a network learns from its first few hundred rows."""

import pytest
import torch
from known import mlp
from sklearn.datasets import load_diabetes, load_digits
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


@pytest.mark.parametrize("scheme", [bcl.Laplace(), bcl.VCL(), bcl.OWM()])
def test_the_steps_of_a_later_update_follow_its_rows(scheme):
    learner = streamed(scheme, 200, 200)[0]

    def steps(rows):
        seen = []
        with bcl.reporting(lambda *step: seen.append(step)):
            learner.snapshot().update(X[200 : 200 + rows], Y[200 : 200 + rows])
        return len(seen)

    assert 0 < 4 * steps(10) < steps(200)


def test_a_narrow_prior_is_chosen_only_for_rows_that_repay_it():
    def update(rows, scale=None):
        model = bcl.from_module(network(), bcl.likelihoods.Categorical(), scale)
        return bcl.Learner(model).update(X[:rows], Y[:rows])

    assert update(600).details["prior_scale"] == "inverse_fan_in"
    assert update(10).details["prior_scale"] == 1
    with pytest.warns(bcl.InferenceWarning, match="no better than guessing"):
        update(10, 0.01)


@pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")
def test_a_default_network_does_not_overfit_a_small_table():
    x, y = load_diabetes(return_X_y=True, scaled=False)
    linear, hidden = (
        bcl.ContinualRegressor(hidden=one, random_state=0)
        .fit(x[:200], y[:200])
        .score(x[200:], y[200:])
        for one in ((), [50])
    )
    assert hidden > linear - 0.1  # under N(0, 1) its R² is negative


@pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")
def test_vcl_tempers_a_regression_that_it_would_ignore():
    x = torch.linspace(-3, 3, 40)[:, None]
    net = nn.Sequential(nn.Linear(1, 50), nn.ReLU(), nn.Linear(50, 1))
    learner = bcl.Learner(bcl.from_module(net, bcl.likelihoods.Gaussian()), bcl.VCL())
    info = learner.update(x, (2 * x).sin() + 0.2 * torch.randn_like(x))
    assert info.details["kl_weight"] == 0.1
    assert (learner.predict(x).mean - (2 * x).sin()).square().mean() < 0.25  # a guess has 0.5


@pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")
def test_vcl_tempers_a_deep_network_on_hundreds_of_rows_but_not_for_their_noise():
    def kl_weight(y):
        model = bcl.from_module(mlp(64, *[128] * 5, 10), bcl.likelihoods.Categorical())
        return bcl.Learner(model, bcl.VCL()).update(X[:200], y).details["kl_weight"]

    assert (kl_weight(Y[:200]), kl_weight(torch.randint(10, (200,)))) == (0.1, 1)
