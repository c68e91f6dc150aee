"""An option that is given changes the result, or the learner says that it cannot."""

import dataclasses

import pytest
import torch
from known import learn, linear_module, linear_tasks, mlp

import bayes_cl as bcl

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.errors.InferenceWarning")

DESCENT = {"epochs": 3, "batch_size": 7, "lr": 0.123}
OTHER_VALUES = {
    bcl.FineTune(epochs=2): DESCENT,
    bcl.Joint(epochs=2): DESCENT,
    bcl.EWC(epochs=2): DESCENT | {"strength": 2.0, "forgetting": 0.5},
    bcl.SI(epochs=2): DESCENT | {"strength": 2.0, "damping": 3.0, "forgetting": 0.5},
    bcl.Laplace(epochs=2): DESCENT
    | {"covariance": "diagonal", "curvature_weight": 2.0, "prediction": "mean", "forgetting": 0.5}
    | {"integrate": ["bias"]},
    bcl.SMC(particles=20, moves=1, epochs=2): DESCENT
    | {
        "particles": 21,
        "ess": 0.2,
        "moves": 4,
        "keep_data": False,
        "select": "*bias",
        "forgetting": 0.5,
    },
    bcl.VCL(epochs=6, start="previous", samples=2): DESCENT
    | {"covariance": "full", "scale_lr": 0.3, "anneal": False, "beta2": 0.5, "samples": 4}
    | {"kl_weight": 0.5, "start": "fresh", "initial_variance": 0.1, "precondition": False}
    | {"forgetting": 0.5, "reference": True},
}
MODELS = {
    "linear": linear_module(),
    "network": bcl.from_module(mlp(3, 4, 1).double(), bcl.likelihoods.Gaussian(0.5), 0.3),
}


def outcome(model, scheme):
    tasks = linear_tasks(2)
    learner = learn(model, scheme, tasks, check=False)
    prediction = learner.predict(tasks[0][0], draws=20)
    said = [message for info in learner.history for message in info.warnings]
    return torch.cat([prediction.mean, prediction.std]), said


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("scheme", OTHER_VALUES, ids=lambda scheme: type(scheme).__name__)
def test_each_option_takes_effect_or_is_named(scheme, model):
    usual, _ = outcome(MODELS[model], scheme)
    ignored = []
    for name, value in OTHER_VALUES[scheme].items():
        try:
            found, said = outcome(MODELS[model], dataclasses.replace(scheme, **{name: value}))
        except bcl.InputError as error:
            assert name in str(error)
            continue
        named = any(f"({name}=…) has no effect" in message for message in said)
        if found.equal(usual) != named:
            ignored.append(name)
    assert not ignored


def test_the_table_has_every_option():
    for scheme, values in OTHER_VALUES.items():
        # `guide` is code, and `local=False` is met wherever nothing is reparameterised.
        assert {field.name for field in dataclasses.fields(scheme)} - {"guide", "local"} == {
            *values
        }
