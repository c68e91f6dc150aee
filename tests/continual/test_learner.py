from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from known import SCHEMES, learn, linear_module, linear_program, linear_tasks, mlp, same
from torch import nn

import bayes_cl as bcl

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.errors.InferenceWarning")
X, Y = torch.linspace(-1, 1, 24).view(8, 3), torch.arange(8) % 2


def classifier(scheme=None, seed=0):
    net = bcl.MultiHead(nn.Linear(3, 4), lambda: nn.Linear(4, 2))
    model = bcl.from_module(net, bcl.likelihoods.Categorical())
    return learn(
        model, scheme or bcl.VCL(epochs=3), [(X, Y, 0)], coreset=bcl.coresets.Random(2), seed=seed
    )


def spoilt(value):
    return X.index_fill(0, torch.tensor([5]), value)


@pytest.mark.parametrize(
    "task, message",
    [
        ((spoilt(torch.nan), Y, 0), "x has NaN in row 5"),
        ((spoilt(torch.inf), Y, 0), "x has an infinite value in row 5"),
        ((X, Y.where(torch.arange(8) != 5, torch.nan), 0), "NaN in row 5, which Categorical"),
        ((X.double() * 1e300, Y, 0), "infinite"),
        ((X, Y[:5], 0), "differ in length"),
        ((X[:, :2], Y, 0), r"shape \(2,\)"),
        ((X[:, :2], Y, 1), "does not fit the module"),
        ((X, X, 0), "y has shape"),
        ((X[:0], Y[:0], 0), "empty"),
        ((X, Y + 1, 0), "label 2 in row 1 is out of range"),
        ((X, Y - 1, 0), "label -1 in row 0"),
        ((X, Y / 2, 0), "label 0.5 in row 1"),
        ((X, ["cat"] * 8, 0), "y has text in row 0"),
        ((X, None, 0), "needs targets"),
        ((X, Y, None), "say which"),
        ((X, Y, 0.5), "integer or a string"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(task, message):
    learner = classifier()
    twin = learner.snapshot()
    with pytest.raises(ValueError, match=message):
        learner.update(*task)
    assert (learner.heads, len(learner.history)) == ([0], 1)
    for each in (learner, twin):
        each.update(X, Y, 1)
    assert same(learner.posterior, twin.posterior)


def test_predicting_needs_a_known_head_and_drawing_a_first_task():
    with pytest.raises(ValueError, match="unknown head 7"):
        classifier().predict(X, head=7)
    with pytest.raises(ValueError, match="no task yet"):
        bcl.Learner(linear_module(), bcl.VCL()).sample(1)


def test_an_interrupt_or_a_divergence_changes_nothing():
    learner = classifier()
    carried, memory = learner.carried, learner.memory

    def interrupt(module, inputs):
        if torch.is_grad_enabled() and module.weight.requires_grad:
            raise KeyboardInterrupt

    with (
        learner.model.module.body.register_forward_pre_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        learner.update(X, Y, 1)
    with pytest.raises(ValueError, match="diverged"):
        learner.update(X * 1e30, Y, 1)
    assert learner.carried is carried and learner.memory is memory and learner.heads == [0]
    assert not pyro.get_param_store().keys() and not pyro.poutine.runtime._PYRO_STACK
    assert learner.update(X, Y, 1).stored == 4


def test_interleaved_learners_equal_their_solo_runs_and_leave_the_users_parameters():
    model, scheme = bcl.from_module(mlp(3, 4, 1), bcl.likelihoods.Gaussian()), bcl.VCL(epochs=5)
    tasks = linear_tasks(2)
    solo = [learn(model, scheme, tasks, seed=seed) for seed in (0, 1)]
    together = [bcl.Learner(model, scheme, seed=seed) for seed in (0, 1)]
    with pyro.get_param_store().scope():
        pyro.param("0.weight/loc", torch.tensor(7.0))
        for task in tasks:
            for learner in together:
                torch.rand(3)
                learner.update(*task)
                learner.predict(task[0])
        assert {name: float(value.detach()) for name, value in pyro.get_param_store().items()} == {
            "0.weight/loc": 7.0
        }
    assert all(same(a.posterior, b.posterior) for a, b in zip(solo, together, strict=True))
    assert not same(solo[0].posterior, solo[1].posterior)


def test_tensors_arrays_frames_and_lists_are_alike():
    ((x, y),) = linear_tasks(1)
    forms = [
        (x, y),
        (x.numpy(), y.numpy()),
        (pd.DataFrame(x.numpy()), pd.Series(y.numpy())),
        (x.tolist(), y.tolist()),
    ]
    forms.append((np.asfortranarray(x.numpy()), y.numpy()[::-1][::-1]))
    first, *others = (learn(linear_module(), bcl.OWM(), [form]).posterior for form in forms)
    assert all(same(first, other) for other in others)


@pytest.mark.parametrize(
    "scheme", [bcl.VCL(epochs=3), bcl.Laplace(epochs=3), bcl.OWM(epochs=3), bcl.ADF()]
)
def test_updates_work_with_gradients_switched_off(scheme):
    with torch.no_grad():
        torch.manual_seed(0)
        quiet = classifier(scheme).posterior
    torch.manual_seed(0)
    assert same(quiet, classifier(scheme).posterior)


def test_an_own_scheme_is_one_small_class(tmp_path):
    @dataclass(frozen=True)
    class Stubborn:
        def update(self, model, prior, tasks, seed):
            return prior, bcl.Info("the prior", details={"rows": np.int64(len(tasks[0]))})

    learner = learn(linear_module(), Stubborn(), linear_tasks())
    assert float(learner.posterior.variance["bias"]) == pytest.approx(4)
    learner.save(tmp_path / "own")
    with pytest.raises(ValueError, match="your own Stubborn; give it again with scheme="):
        bcl.Learner.load(tmp_path / "own", linear_module())
    assert (
        bcl.Learner.load(tmp_path / "own", linear_module(), Stubborn()).history == learner.history
    )


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: bcl.VCL(covariance="ful"), "did you mean full"),
        (lambda: bcl.VCL(epochs=0), "epochs must be a positive whole number"),
        (lambda: bcl.Laplace(lr=float("nan")), "lr must be a positive number"),
        (lambda: bcl.ADF(forgetting=1.5), "forgetting"),
        (lambda: bcl.SMC(ess=1.0), "ess"),
        (lambda: bcl.OWM(when="step"), "needs an alpha"),
        (lambda: bcl.Learner(linear_module(), bcl.VCL), "instance"),
        (lambda: bcl.Learner(nn.Linear(1, 1), bcl.VCL()), "from_module"),
        (lambda: bcl.coresets.Random(3, budget=3), "not both"),
    ],
)
def test_bad_settings_are_refused_at_once(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("kind", ["module", "program"])
@pytest.mark.parametrize("name", ["vcl", "laplace", "smc", "adf"])
def test_torchs_modes_change_no_result(name, kind, mode):
    def run():
        torch.manual_seed(0)
        model = linear_module() if kind == "module" else bcl.from_pyro(linear_program)
        tasks = linear_tasks(2, rows=5)
        learner = learn(model, SCHEMES[name], tasks)
        return learner.predict(tasks[0][0]).std, learner.history

    with mode():
        std, history = run()
    usual = run()
    assert std.equal(usual[0]) and history == usual[1]
