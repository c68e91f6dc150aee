"""On a small network the defaults reach the mode, and a search that is cut short says so."""

import itertools
import re
import warnings

import pytest
import torch
from known import learn, mlp

import bayes_cl as bcl
from bayes_cl.task import Task, minibatches

pytestmark = pytest.mark.filterwarnings("error::bayes_cl.errors.InferenceWarning")


@pytest.fixture
def problem():
    x = torch.randn(900, 4)
    y = (x @ torch.randn(4, 3)).argmax(1)
    model = bcl.from_module(mlp(4, 8, 3), bcl.likelihoods.Categorical())
    return model, (x[:300], y[:300]), (x[300:], y[300:])


def accuracy(learner, x, y):
    return float((learner.predict(x).probs.argmax(1) == y).float().mean())


def test_the_default_reaches_the_height_that_full_batch_lbfgs_does(problem):
    model, (x, y), _ = problem
    mode = learn(model, bcl.Laplace(), [(x, y)]).posterior.loc
    point = {name: value.clone().requires_grad_() for name, value in mode.items()}
    lbfgs = torch.optim.LBFGS(point.values(), max_iter=200, line_search_fn="strong_wolfe")

    def loss():
        lbfgs.zero_grad()
        logits = torch.func.functional_call(model.module, point, x)
        value = torch.nn.functional.cross_entropy(logits, y, reduction="sum")
        value = value + sum(weight.square().sum() for weight in point.values()) / 2
        value.backward()
        return value.detach()

    assert lbfgs.step(loss) - loss() < 1


@pytest.mark.parametrize("kind", [bcl.Laplace, bcl.EWC, bcl.SI, bcl.FineTune, bcl.Joint])
def test_a_search_that_stops_short_names_a_site_and_more_epochs(kind, problem):
    model, train, test = problem
    advice = rf"not converged.*'\d\.(weight|bias)'.*bcl\.{kind.__name__}\(epochs=(\d+)\)"
    with pytest.warns(bcl.InferenceWarning, match=advice) as caught:
        short = learn(model, kind(epochs=40), [train])
    assert int(re.search(advice, str(caught[0].message))[2]) > 40
    assert accuracy(short, *test) < 0.9 < accuracy(learn(model, kind(), [train]), *test)


@pytest.mark.parametrize("scheme", [bcl.OWM(epochs=2), bcl.OWM(lr=1e-3), bcl.VCL(epochs=30)])
def test_the_epochs_that_a_warning_advises_silence_it(scheme, problem):
    model, train, _ = problem
    kind = type(scheme)
    advice = rf"converge.*bcl\.{kind.__name__}\(epochs=(\d+)\)"
    with pytest.warns(bcl.InferenceWarning, match=advice) as caught:
        learn(model, scheme, [train])
    epochs = int(re.search(advice, str(caught[0].message))[1])
    assert not learn(model, kind(epochs=epochs), [train]).history[0].warnings


def test_a_search_that_crawls_says_so_though_it_gains_little(problem):
    model, train, _ = problem
    warnings.filterwarnings("ignore", "the fit is no better than guessing")  # true, and said too
    for scheme in bcl.Laplace(epochs=100, lr=2e-4), bcl.VCL(lr=1e-3):
        with pytest.warns(bcl.InferenceWarning, match=r"not converged.*\(epochs=\d+\)"):
            learn(model, scheme, [train])


def test_a_network_that_can_fit_every_row_is_not_told_to_train_for_longer():
    model = bcl.from_module(mlp(8, 40, 1), bcl.likelihoods.Gaussian(), 1.0)
    with pytest.warns(bcl.InferenceWarning, match="'noise_scale' is still falling.*bcl.VCL"):
        learn(model, bcl.Laplace(), [(torch.randn(40, 8), torch.randn(40))])


def test_no_minibatch_is_a_remainder_of_one_row_that_stands_for_all():
    task = Task(torch.randn(103, 2), torch.randn(103))
    steps = list(itertools.islice(minibatches([task], 51), 3))
    assert sorted(len(batch) for [(batch, _)] in steps) == [34, 34, 35]
    assert [weight * len(batch) for [(batch, weight)] in steps] == pytest.approx([103] * 3)
