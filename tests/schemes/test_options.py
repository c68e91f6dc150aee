"""An option that is given changes the result, or the learner says that it cannot.

Every built-in scheme enters with every one of its fields, so a new one needs a value below.
"""

import dataclasses

import pytest
import torch
from known import learn, linear_module, linear_tasks, mlp

import bayes_cl as bcl
from bayes_cl.schemes import BUILT_IN, traits_of

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.errors.InferenceWarning")

QUICK = {"epochs": 2, "particles": 20, "moves": 1, "draws": 10, "chains": 2}
SETTINGS = {"vcl": {"epochs": 6, "start": "previous", "samples": 2}, "owm": {"epochs": None}}
OTHER_VALUES = {
    **{"epochs": 3, "batch_size": 7, "lr": 0.123, "forgetting": 0.5, "anneal": False},
    **{"strength": 2.0, "damping": 3.0, "scheme": bcl.Laplace(epochs=2)},
    **{"curvature_weight": 2.0, "prediction": "mean", "integrate": ["bias"]},
    **{"particles": 21, "ess": 0.2, "moves": 4, "keep_data": False, "select": "*bias"},
    **{"draws": 11, "chains": 3, "acceptance": 0.6, "passes": 2, "shuffle": False},
    **{"scale_lr": 0.3, "beta2": 0.5, "samples": 4, "kl_weight": 0.5, "start": "fresh"},
    **{"initial_variance": 0.1, "precondition": False, "reference": True},
    **{"alpha": 3.0, "relative_alpha": 0.5, "exact_readout": False, "recursion": "rows"},
    **{"inputs": "batch-means", "when": "step", "alpha_decay": 0.1, "momentum": 0.0},
    **{"weight_decay": 0.1, "clip": 0.01, "beta": 0.5},
}
UNTRIED = {"guide", "local"}  # code; and met wherever nothing is reparameterised
MODELS = {
    "linear": linear_module(),
    "network": bcl.from_module(mlp(3, 4, 1).double(), bcl.likelihoods.Gaussian(0.5), 0.3),
}


def outcome(model, scheme):
    tasks = linear_tasks(2)
    traits = traits_of(scheme)
    coreset = None if traits.carries and not traits.replays else bcl.coresets.Random(10)
    learner = learn(model, scheme, tasks, coreset=coreset, check=False)
    prediction = learner.predict(tasks[0][0], draws=20)
    kinds = {doubt.kind for info in learner.history for doubt in info.warnings}
    return torch.cat([prediction.mean, prediction.std]), kinds


def other_value(scheme, option):
    if option == "covariance":
        return {bcl.VCL: "full", bcl.ADF: "kronecker"}.get(type(scheme), "diagonal")
    return OTHER_VALUES[option]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", [name for name in BUILT_IN if dataclasses.fields(BUILT_IN[name])])
def test_each_option_takes_effect_or_is_named(name, model):
    if (name, model) == ("nuts", "network"):
        pytest.skip("hidden units take it long trajectories")
    options = [field.name for field in dataclasses.fields(BUILT_IN[name])]
    settings = {option: QUICK[option] for option in options if option in QUICK}
    scheme = BUILT_IN[name](**settings | SETTINGS.get(name, {}))
    usual, _ = outcome(MODELS[model], scheme)
    ignored = []
    for option in (option for option in options if option not in UNTRIED):
        try:
            changed = dataclasses.replace(scheme, **{option: other_value(scheme, option)})
            found, kinds = outcome(MODELS[model], changed)
        except bcl.InputError as error:
            assert option in str(error)
            continue
        if found.equal(usual) != (f"idle {option}" in kinds):
            ignored.append(option)
    # A closed form is the same in any order of the rows.
    assert ignored == (["shuffle"] if (name, model) == ("adf", "linear") else [])
