"""A warning is worth reading only if it is not repeated."""

import dataclasses
import warnings

import pytest
import torch
from known import linear_module
from torch import nn

import bayes_cl as bcl
from bayes_cl.errors import Doubt
from bayes_cl.models.networks.likelihoods import Categorical


class DoubtsFewRows:
    def update(self, model, prior, tasks, seed):
        posterior, info = bcl.Laplace().update(model, prior, tasks, seed)
        few = sum(map(len, tasks)) < 10
        return posterior, dataclasses.replace(info, warnings=("few rows",) if few else ())


def test_refining_on_a_coreset_warns_once():
    model = bcl.from_module(nn.Linear(2, 2), Categorical())
    learner = bcl.Learner(model, DoubtsFewRows(), bcl.coresets.Random(2), check=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            x = torch.randn(30, 2)
            learner.update(x, (x[:, 0] > 0).long())
            learner.predict(x)
    assert [str(warning.message) for warning in caught].count("few rows") == 1


class Doubting:
    """Its doubt is as large as the first target."""

    def update(self, model, prior, tasks, seed):
        posterior, info = bcl.Laplace().update(model, prior, tasks, seed)
        size = float(tasks[0].y[0])
        return posterior, dataclasses.replace(
            info, warnings=(Doubt(f"{size:g}", "odd", size=size),)
        )


def test_a_much_worse_doubt_is_raised_again_at_the_users_line(tmp_path):
    learner = bcl.Learner(linear_module(1), Doubting(), check=False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for size in 1.0, 2.0, 2.9, 4.0, 1.0, 11.0, 1000.0:
            learner.update([[0.0]], [size])
            learner.save(tmp_path / "learner")
            learner = bcl.Learner.load(tmp_path / "learner", learner.model, Doubting())
    assert [str(warning.message) for warning in caught] == ["1", "4", "1000"]
    assert {warning.filename for warning in caught} == {__file__}


def test_a_warning_that_is_made_an_error_leaves_the_learner_as_it_was():
    learner = bcl.Learner(linear_module(1), Doubting())
    with warnings.catch_warnings(action="error"), pytest.raises(bcl.InferenceWarning):
        learner.update([[0.0]], [1.0])
    assert not learner.history
