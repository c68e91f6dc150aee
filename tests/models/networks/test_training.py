"""What a user of torch expects of a fit: dropout, a callback, a prior, and word of a failure."""

import io

import numpyro
import pytest
import torch
from known import learn, mlp, same
from torch import nn

import bayes_cl as bcl

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")

CATEGORICAL = bcl.likelihoods.Categorical()


def rows(count=64):
    x = torch.randn(count, 2)
    return x, (x[:, 0] > 0).long()


@pytest.mark.parametrize(
    "scheme", [bcl.FineTune, bcl.Joint, bcl.EWC, bcl.SI, bcl.OWM, bcl.Laplace, bcl.VCL]
)
def test_dropout_is_on_only_while_a_point_is_trained(scheme):
    first, last, task = nn.Linear(2, 8), nn.Linear(8, 2), rows()
    nets = [nn.Sequential(first, nn.ReLU(), nn.Dropout(rate), last) for rate in (0.0, 0.5)]
    without, dropped = (
        learn(bcl.from_module(net, CATEGORICAL), scheme(epochs=5), [task]) for net in nets
    )
    is_equal = without.posterior.mean["0.weight"].equal(dropped.posterior.mean["0.weight"])
    assert is_equal == (scheme in (bcl.Laplace, bcl.VCL))
    twice = dropped.predict(task[0][[0, 0]], method="mean").probs
    assert twice[0].allclose(twice[1])


@pytest.mark.parametrize("scheme", [bcl.VCL, bcl.Laplace, bcl.OWM, bcl.FineTune])
def test_a_callback_sees_each_step_and_changes_nothing(scheme):
    model, task, seen = bcl.from_module(mlp(2, 8, 2), CATEGORICAL), rows(128), []
    with bcl.reporting(lambda step: (seen.append(step), torch.rand(3))):
        watched = learn(model, scheme(epochs=60), [task])
    assert same(watched.posterior, learn(model, scheme(epochs=60), [task]).posterior)
    assert [step.total for step in seen] == list(range(len(seen)))
    assert [step.step for step in seen[-60:]] == list(range(60)) and seen[-1].steps == 60
    assert seen[-1].loss < seen[-60].loss


def test_a_compiled_fit_reports_its_elbo():
    def program(y):
        mu = numpyro.sample("mu", numpyro.distributions.Normal())
        numpyro.sample("y", numpyro.distributions.Normal(mu), obs=y)

    seen = []
    with bcl.reporting(seen.append):
        info = bcl.Learner(bcl.from_numpyro(program), bcl.VCL()).update(y=torch.randn(9))
    assert len(seen) == info.details["steps"]
    assert -seen[-1].loss == pytest.approx(info.evidence, abs=0.5)


def test_a_callback_that_raises_leaves_the_learner_as_it_was():
    net = nn.Sequential(nn.Dropout(), mlp(2, 8, 2))
    learner = bcl.Learner(bcl.from_module(net, CATEGORICAL), bcl.FineTune())
    with bcl.reporting(lambda step: 1 / 0), pytest.raises(ZeroDivisionError):
        learner.update(*rows())
    assert not learner.history and not any(part.training for part in learner.model.module.modules())


@pytest.mark.parametrize("is_terminal, bar", [(True, True), (True, False), (False, True)])
def test_a_long_fit_shows_a_bar_only_on_a_terminal(is_terminal, bar, monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(screen, "isatty", lambda: is_terminal)
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr("bayes_cl.progress._PATIENCE", 0)
    monkeypatch.setenv("TERM", "xterm")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    with bcl.reporting(bar=bar):
        learn(bcl.from_module(mlp(2, 8, 2), CATEGORICAL), bcl.FineTune(epochs=3), [rows()])
    assert ("fitting" in screen.getvalue()) == (is_terminal and bar)
    assert bool(screen.getvalue()) == (is_terminal and bar)


def test_before_any_update_a_module_predicts_from_its_prior():
    x = torch.tensor([[0.0, 0.0], [1.0, 2.0]])
    model = bcl.from_module(nn.Linear(2, 3), bcl.likelihoods.Gaussian(0.5), 2.0)
    learner = bcl.Learner(model, bcl.Laplace())
    prediction = learner.predict(x, method="linearised")
    assert prediction.mean.equal(torch.zeros(2, 3))
    assert prediction.model_variance.allclose(torch.tensor([[4.0], [24.0]]).expand(2, 3))
    assert not learner.predict(x).sample(1).equal(learner.predict(x).sample(1))
    y = torch.randn(2, 3)
    learner.update(x, y)
    assert same(learner.posterior, learn(model, bcl.Laplace(), [(x, y)]).posterior)
    heads = bcl.MultiHead(nn.Linear(2, 4), lambda: nn.Linear(4, 5))
    assert bcl.Learner(bcl.from_module(heads, CATEGORICAL)).predict(x, "a").probs.shape == (2, 5)


@pytest.mark.parametrize("scheme", [bcl.VCL(epochs=300), bcl.Laplace(), bcl.ADF()])
def test_a_fit_that_is_no_better_than_guessing_says_so(scheme):
    x, y = rows(200)

    def kinds(x, y):
        learner = bcl.Learner(bcl.from_module(mlp(2, 8, 2), CATEGORICAL, 1.0), scheme)
        return {doubt.kind for doubt in learner.update(x, y).doubts}

    assert "guessing" in kinds(x / 10_000, y)
    assert "guessing" not in kinds(x, y) | kinds(x, 0 * y)
