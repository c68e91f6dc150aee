"""Each option of OWM and ADF takes effect, or is named in a warning or an error."""

import dataclasses

import pytest
import torch
from known import learn, mlp
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import bayes_cl as bcl
from bayes_cl.models.networks.likelihoods import Categorical, Gaussian

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")

OTHER_VALUES = {
    bcl.OWM: {
        "epochs": 7,
        "batch_size": 5,
        "lr": 0.01,
        "alpha": 3.0,
        "relative_alpha": 0.5,
        "exact_readout": False,
        "recursion": "rows",
        "inputs": "batch-means",
        "when": "step",
        "alpha_decay": 0.1,
        "momentum": 0.0,
        "anneal": False,
        "weight_decay": 0.1,
        "clip": 0.01,
        "forgetting": 0.5,
    },
    bcl.ADF: {"covariance": "kronecker", "passes": 2, "shuffle": False, "forgetting": 0.5},
}


def fitted(scheme, sizes):
    torch.manual_seed(0)
    x = torch.randn(2, 12, 2, dtype=torch.float64)
    model = bcl.from_module(mlp(*sizes).double(), Categorical())
    learner = learn(model, scheme, [(part, part[:, 0] > 0) for part in x])
    posterior = learner.posterior
    return posterior.layout.flatten(posterior.mean), " ".join(learner.history[0].warnings)


@pytest.mark.parametrize(
    "base, sizes",
    [
        (bcl.OWM(), (2, 2)),
        (bcl.OWM(epochs=4, alpha=1.0), (2, 2)),
        (bcl.OWM(epochs=4), (2, 3, 2)),
        (bcl.OWM(epochs=4, alpha=1.0, when="step", exact_readout=False), (2, 3, 2)),
        (bcl.ADF(), (2, 2)),
    ],
)
def test_changing_any_option_changes_the_result_or_is_named(base, sizes):
    values = OTHER_VALUES[type(base)]
    assert values.keys() == {field.name for field in dataclasses.fields(base)}
    usual, _ = fitted(base, sizes)
    for name, value in values.items():
        # A lone layer that takes steps has no exact readout, as that value asks.
        granted = name == "exact_readout" and len(sizes) == 2 and base.epochs
        if getattr(base, name) == value or granted:
            continue
        try:
            other, said = fitted(dataclasses.replace(base, **{name: value}), sizes)
        except bcl.InputError as error:
            assert name in str(error)
        else:
            assert other.equal(usual) == (f"({name}=…) has no effect" in said), name


def test_the_batch_mean_update_on_one_layer_is_the_papers():
    net = nn.Linear(3, 1, bias=False).double()
    x, y = torch.randn(2, 4, 3).double(), torch.randn(2, 4, 1).double()
    scheme = bcl.OWM(inputs="batch-means", alpha=0.5, epochs=1, lr=0.1, momentum=0.0, anneal=False)
    learner = learn(bcl.from_module(net, Gaussian(1.0)), scheme, zip(x, y, strict=True))
    weight = net.weight.detach()
    projector = torch.eye(3).double()
    for inputs, targets in zip(x, y, strict=True):
        weight = weight - 0.1 * (inputs @ weight.T - targets).T @ inputs / 4 @ projector
        gain = projector @ inputs.mean(0)
        projector = projector - torch.outer(gain, gain) / (0.5 + inputs.mean(0) @ gain)
    assert_close(learner.posterior.mean["weight"], weight)
    assert_close(0.5 * learner.phi().inverse(), projector)


def test_adf_shuffles_a_streamed_task_too():
    x = torch.randn(12, 2)
    model = bcl.from_module(nn.Linear(2, 2), Categorical())
    means = [
        learn(model, bcl.ADF(shuffle=shuffle), [(TensorDataset(x, x[:, 0] > 0),)]).posterior.mean
        for shuffle in (True, False)
    ]
    assert not means[0]["weight"].equal(means[1]["weight"])
