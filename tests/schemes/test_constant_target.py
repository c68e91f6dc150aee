"""A constant first target under inferred noise is fitted, or the message names it."""

import pytest
import torch
from torch import nn

import bayes_cl as bcl

X = torch.randn(30, 2, generator=torch.Generator().manual_seed(0))


def learner(scheme, module=None, scale=None):
    torch.manual_seed(0)
    model = bcl.from_module(module or nn.Linear(2, 1), bcl.likelihoods.Gaussian(scale))
    return bcl.Learner(model, scheme)


@pytest.mark.parametrize(
    "scheme", [bcl.Laplace, bcl.VCL, bcl.ADF, bcl.EWC, bcl.SI, bcl.FineTune, bcl.Joint]
)
def test_a_scheme_whose_noise_would_collapse_names_the_cause(scheme):
    with pytest.raises(bcl.InputError, match="target is constant"):
        learner(scheme()).update(X, torch.zeros(30))


def test_a_large_network_warns():
    module = nn.Sequential(nn.Linear(2, 300), nn.ReLU(), nn.Linear(300, 1))
    with pytest.warns(bcl.InferenceWarning) as caught:
        learner(bcl.FineTune(epochs=1), module).update(X, torch.zeros(30))
    assert any("target is constant" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(("scheme", "scale"), [(bcl.OWM, None), (bcl.Laplace, 0.3)])
def test_owm_and_a_known_noise_go_on_learning(scheme, scale):
    fitted = learner(scheme(), scale=scale)
    fitted.update(X, torch.zeros(30))
    fitted.update(X, X[:, 0])
    torch.testing.assert_close(fitted.predict(X).mean, X[:, 0] / 2, atol=0.1, rtol=0)


def test_a_constant_target_is_learnt_once_the_noise_has_met_data():
    fitted = learner(bcl.Laplace())
    fitted.update(X, X[:, 0] * X[:, 1])
    fitted.update(X, torch.zeros(30))
    assert fitted.predict(X).std.min() > 0.1
