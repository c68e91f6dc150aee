import pytest
import torch
from known import design, learn, linear_module, linear_tasks
from torch import nn
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.diagnostics.subspaces import capacity, spectrum


def run(alpha):
    tasks = linear_tasks(count=2, rows=2, width=7)
    learner = bcl.Learner(
        bcl.from_module(nn.Linear(7, 1).double(), bcl.likelihoods.Gaussian(1.0)),
        bcl.OWM(alpha=alpha),
    )
    history = [learner.update(*task) and learner.snapshot() for task in tasks]
    return bcl.subspaces(history, tasks), history, tasks


def test_each_row_protects_one_direction_and_the_basis_is_that_of_qr():
    result, _, tasks = run(1e-8)
    assert list(result.frame["protected"]) == [2, 4]
    assert list(result.frame["free"]) == pytest.approx([6 / 8, 4 / 8], abs=1e-5)
    ours, qr = (
        result.bases["weight", 1],
        torch.linalg.qr(design(torch.cat([x for x, _ in tasks])).T).Q,
    )
    assert_close(ours @ ours.T, qr @ qr.T)
    assert result.frame["drift"][1] < 1e-6


def test_drift_is_the_relative_change_of_old_outputs_and_is_plotted():
    result, history, tasks = run(5.0)
    then, now = (learner.predict(tasks[0][0]).mean for learner in history)
    assert result.frame["drift"][1] == pytest.approx(float((now - then).norm() / then.norm()))
    assert list(capacity(result).axes[0].lines[0].get_ydata()) == list(result.frame["free"])
    assert list(spectrum(result).axes[0].lines[1].get_ydata()) == pytest.approx(
        (result.spectra["weight", 1] / 5).tolist()
    )


def test_another_scheme_is_refused():
    with pytest.raises(ValueError, match="OWM"):
        bcl.subspaces(learn(linear_module(), bcl.Laplace(), linear_tasks(1)))
