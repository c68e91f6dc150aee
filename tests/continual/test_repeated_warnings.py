"""A warning is worth reading only if it is not repeated."""

import dataclasses
import warnings

import torch
from torch import nn

import bayes_cl as bcl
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
