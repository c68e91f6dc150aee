import pytest
import torch
from known import mlp
from scipy.optimize import minimize
from torch import nn

import bayes_cl as bcl
from bayes_cl.task import Task

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(30, 12, dtype=torch.float64, generator=GENERATOR)
TRUTH = torch.randn(12, dtype=torch.float64, generator=GENERATOR) * torch.tensor(
    [3.0] * 6 + [0.3] * 6
)
Y = X @ TRUTH + 0.5 * torch.randn(30, dtype=torch.float64, generator=GENERATOR)


class TwoParts(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(6, 1, bias=False).double()
        self.narrow = nn.Linear(6, 1, bias=False).double()

    def forward(self, x):
        return self.wide(x[:, :6]) + self.narrow(x[:, 6:])


def model(scale):
    return bcl.from_module(TwoParts(), bcl.likelihoods.Gaussian(0.5), scale)


def minus_log_evidence(log_sds):
    variances = torch.tensor(2 * log_sds).exp().repeat_interleave(12 // len(log_sds))
    covariance = X * variances @ X.T + 0.25 * torch.eye(30)
    return -float(torch.distributions.MultivariateNormal(0 * Y, covariance).log_prob(Y))


@pytest.mark.parametrize("rule, groups", [("evidence", 1), ("evidence_by_layer", 2)])
def test_the_scale_maximises_the_exact_evidence(rule, groups):
    best = minimize(minus_log_evidence, [0.0] * groups)
    info = bcl.Learner(model(rule), bcl.Laplace()).update(X, Y)
    chosen = info.details["prior_scale"]
    chosen = [chosen] if groups == 1 else [chosen["wide.*"], chosen["narrow.*"]]
    assert torch.tensor(chosen).log().tolist() == pytest.approx(best.x, abs=2e-3)
    assert info.evidence == pytest.approx(-best.fun, abs=1e-4)


def test_the_first_task_alone_chooses_and_a_checkpoint_remembers(tmp_path):
    shared = model("evidence")
    learner = bcl.Learner(shared, bcl.Laplace(forgetting=0.5))
    scale = learner.update(X[:20], Y[:20]).details["prior_scale"]
    learner.save(tmp_path / "learner")
    loaded = bcl.Learner.load(tmp_path / "learner", shared)
    fixed = bcl.Learner(model(scale), bcl.Laplace(forgetting=0.5))
    fixed.update(X[:20], Y[:20])
    for one in loaded, fixed:
        one.update(X[20:], 10 * Y[20:])
    torch.testing.assert_close(loaded.posterior.mean, fixed.posterior.mean)
    assert shared.prior_scale == "evidence"


def sds(net, scale, head=None):
    network = bcl.from_module(net, bcl.likelihoods.Categorical(), scale)
    task = bcl.Learner(network, bcl.Laplace()).read(torch.ones(2, 3), [0, 1], head, {})
    variances = network.gaussian_prior([task]).variance
    return {name: float(value.mean().sqrt()) for name, value in variances.items()}


def test_a_dict_gives_scales_by_site_and_refuses_a_name_that_matches_nothing():
    found = sds(mlp(3, 8, 2), {"0": 0.1, "0.bias": 5.0, "*.weight": "fan_in", "0.weight": 0.2})
    assert found == pytest.approx({"0.weight": 0.2, "0.bias": 5, "2.weight": 1 / 3, "2.bias": 1})
    heads = bcl.MultiHead(nn.Linear(3, 8), lambda: nn.Linear(8, 2))
    assert sds(heads, {"heads.*.*": 0.3}, "a")["heads.a.bias"] == pytest.approx(0.3)
    with pytest.raises(bcl.InputError, match=r"did you mean 0\.weight"):
        sds(mlp(3, 8, 2), {"0.wieght": 0.1})


def test_inverse_fan_in_narrows_only_the_layers_with_many_inputs():
    net = bcl.from_module(mlp(640, 128, 8, 2), bcl.likelihoods.Categorical(), "inverse_fan_in")
    task = net.prepare(Task(torch.randn(4, 640), torch.tensor([0, 1, 0, 1])))
    sds = {name: float(v.mean().sqrt()) for name, v in net.gaussian_prior([task]).variance.items()}
    expected = {"0": 0.1, "2": 0.5, "4": 1.0}
    assert sds == pytest.approx({name: expected[name[0]] for name in sds})


@pytest.mark.parametrize("scheme", [bcl.Laplace(), bcl.OWM(), bcl.SMC(particles=200)])
@pytest.mark.parametrize(("x_unit", "y_unit"), [(1, 1e3), (1e-3, 1)])
def test_with_no_prior_given_a_line_is_found_in_any_units(scheme, x_unit, y_unit):
    x, y = X[:, :1] * x_unit, (3 + 2 * X[:, 0] + 0.1 * X[:, 1]) * y_unit
    learner = bcl.Learner(
        bcl.from_module(nn.Linear(1, 1).double(), bcl.likelihoods.Gaussian()), scheme
    )
    assert learner.update(x, y).details["prior_scale"] >= 1000
    least_squares = torch.linalg.lstsq(torch.cat([x, x**0], 1), y).solution
    expected = float(least_squares[0] * x_unit + least_squares[1])
    sd = 0.1 * y_unit * (2 / 30) ** 0.5
    assert float(learner.predict([[x_unit]]).mean) == pytest.approx(expected, abs=sd / 2)


def test_ordinary_units_and_a_given_scale_are_left_alone():
    assert bcl.Learner(model(None), bcl.Laplace()).update(X, Y).details["prior_scale"] == 1
    learner = bcl.Learner(model(1.0), bcl.Laplace())
    learner.update(X, 1000 * Y)
    assert learner.model.prior_scale == 1
