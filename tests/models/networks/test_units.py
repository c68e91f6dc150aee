import pyro
import pytest
import torch
from known import mlp
from torch import nn
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.models.networks.likelihoods import Categorical, Gaussian, StudentT

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")
SHORT = bcl.Laplace(epochs=5)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(2, 4, batch_first=True, bidirectional=True)
        self.out = nn.Linear(8, 1)

    def forward(self, x):
        return self.out(self.cell(x)[0][:, -1])


class WithSkip(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(2, 4, 1)

    def forward(self, x):
        return x[:, :1] + self.net(x)


NETWORKS = {
    "dense": (lambda: mlp(2, 4, 1), (2,)),
    "no bias": (
        lambda: nn.Sequential(nn.Linear(2, 4, bias=False), nn.Tanh(), nn.Linear(4, 1)),
        (2,),
    ),
    "flattened": (lambda: nn.Sequential(nn.Flatten(), mlp(6, 4, 1)), (3, 2)),
    "padded": (
        lambda: nn.Sequential(nn.Conv1d(3, 2, 3, padding=1), nn.Tanh(), nn.Flatten(), mlp(4, 1)),
        (3, 2),
    ),
    "recurrent": (Recurrent, (3, 2)),
    "heads": (lambda: bcl.MultiHead(nn.Sequential(mlp(2, 4), nn.Tanh()), lambda: mlp(4, 1)), (2,)),
}


def odd_rows(shape, count=40):
    x = torch.randn(count, *shape, dtype=torch.float64)
    return x * torch.tensor([50, 0.01]) + torch.tensor([900, 0]), 300 + 50 * x.flatten(1)[:, 0]


@pytest.mark.parametrize("name", NETWORKS)
def test_the_plain_module_and_a_checkpoint_take_the_datas_own_units(name, tmp_path):
    make, shape = NETWORKS[name]
    x, y = odd_rows(shape)
    head = "a" if name == "heads" else None
    model = bcl.from_module(make().double(), Gaussian())
    learner = bcl.Learner(model, SHORT)
    units = learner.update(x, y, head).details["units"]
    assert "x_spread" in units and units["y_centre"] == pytest.approx(float(y.mean()))
    expected = learner.predict(x, head, method="mean").mean
    assert_close(learner.module(head)(x)[:, 0], expected)
    learner.save(tmp_path / "learner")
    loaded = bcl.Learner.load(tmp_path / "learner", model)
    for one in learner, loaded:
        one.update(x + 1, y, head)
    assert_close(loaded.posterior.mean, learner.posterior.mean)


@pytest.mark.parametrize("likelihood", [Gaussian(), StudentT()])
def test_the_pyro_model_has_the_same_prior_as_the_schemes(likelihood):
    x, y = odd_rows((2,))
    learner = bcl.Learner(bcl.from_module(mlp(2, 4, 1).double(), likelihood), SHORT)
    learner.update(x, y)
    sites = pyro.poutine.trace(learner.model).get_trace(x).nodes
    prior = learner.model.gaussian_prior([learner.template()])
    for name in "0.weight", "2.weight", "2.bias":
        assert_close(sites[name]["fn"].mean, prior.mean[name])
        assert_close(sites[name]["fn"].variance, prior.variance[name])
    assert_close(sites["noise_scale"]["fn"].loc, y.std(correction=0).log())


def test_inputs_stay_as_they_are_if_more_than_one_layer_reads_them():
    x, y = odd_rows((2,))
    learner = bcl.Learner(bcl.from_module(WithSkip().double(), Gaussian()), SHORT)
    assert "units" not in learner.update(x, y).details


@pytest.mark.parametrize(
    "x",
    [
        torch.linspace(-3, -2.9, 40)[:, None].expand(-1, 40),  # the start of a sweep
        torch.eye(40),
        nn.functional.normalize(torch.linspace(1, 1600, 1600).sin().view(40, 40)),
    ],
)
def test_ordinary_inputs_and_a_given_prior_are_left_alone(x):
    y = torch.arange(40) % 2
    for scale, unit in (None, 1), (1.0, 1000):
        model = bcl.from_module(mlp(40, 4, 2).float(), Categorical(), scale)
        assert "units" not in bcl.Learner(model, SHORT).update(unit * x, y).details


def test_a_first_row_near_zero_sets_no_units():
    model = bcl.from_module(mlp(2, 4, 1), Gaussian(1.0))
    assert "units" not in bcl.Learner(model, SHORT).update([[0.01, 1.0]], [0.01]).details


def test_a_linear_models_prior_reaches_its_smallest_column_and_a_far_one():
    z = torch.randn(200, 3, dtype=torch.float64)
    x = z * torch.tensor([1e4, 0.001, 5]) + torch.tensor([0, 0, 2000])
    y = z.sum(1) + 0.1 * torch.randn_like(z[:, 0])
    learner = bcl.Learner(bcl.from_module(nn.Linear(3, 1).double(), Gaussian()), bcl.Laplace())
    learner.update(x, y)
    least_squares = torch.linalg.lstsq(torch.cat([x, x[:, :1] ** 0], 1), y).solution[:3]
    error = learner.posterior.mean["weight"][0] - least_squares
    assert (error.abs() < 0.1 * learner.posterior.variance["weight"][0].sqrt()).all()


@pytest.mark.parametrize(
    "scheme", [bcl.Laplace(), bcl.Laplace(covariance="kronecker"), bcl.OWM(), bcl.ADF()]
)
def test_a_linear_classifier_uses_its_smallest_column_and_a_far_one(scheme):
    z = torch.randn(600, 3, dtype=torch.float64)
    x, y = z * torch.tensor([1, 0.001, 5]) + torch.tensor([0, 0, 2000]), (z.sum(1) > 0).long()
    learner = bcl.Learner(bcl.from_module(nn.Linear(3, 2).double(), Categorical()), scheme)
    for rows in slice(150), slice(150, 300):
        learner.update(x[rows], y[rows])
    accuracy = bcl.metrics.accuracy(learner.predict(x[300:]).probs, y[300:])
    # Two columns alone give 0.80 ± 0.02.
    assert accuracy > 0.88


def test_exact_owm_is_conjugate_under_a_prior_with_another_sd_for_the_bias():
    x, y = torch.randn(10, 2, dtype=torch.float64), 3 + torch.randn(10, dtype=torch.float64)
    model = bcl.from_module(nn.Linear(2, 1).double(), Gaussian(0.5), {"weight": 0.1, "bias": 2.0})
    learner = bcl.Learner(model, bcl.OWM())
    for rows in slice(4), slice(4, None):
        learner.update(x[rows], y[rows])
    design = torch.column_stack([x, torch.ones(10)])
    precision = torch.tensor([100, 100, 0.25]).diag() + design.T @ design / 0.25
    assert_close(learner.posterior.covariance(), precision.inverse())
    assert_close(learner.posterior.mean["bias"], (precision.inverse() @ design.T @ y / 0.25)[2:])
