"""What every scheme owes a network that is given no prior."""

import functools

import known
import pytest
import torch
import torch.nn.functional as F
from known import mlp
from sklearn.datasets import load_digits
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.schemes import BUILT_IN

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")

_SHORT = {"epochs": 20, "lr": 0.05}
QUICK = known.SCHEMES | {
    "finetune": bcl.FineTune(**_SHORT),
    "replay": bcl.Replay(**_SHORT),
    "derpp": bcl.DERpp(**_SHORT),
}
NEEDS_ROWS = ("coreset-only", "replay", "derpp")
_DIGITS = load_digits()
_ORDER = torch.randperm(len(_DIGITS.target), generator=torch.Generator().manual_seed(0))
X, Y = torch.tensor(_DIGITS.data).float()[_ORDER] / 16, torch.tensor(_DIGITS.target)[_ORDER]
X, Y = X[Y < 4], Y[Y < 4]
TRAIN, TEST = slice(200), slice(200, None)


def curve(name, x_units, y_units):
    """Two tasks in these units, and the prediction in the first ones."""
    torch.manual_seed(0)
    x = torch.randn(60, 2, dtype=torch.float64)
    y = x[:, 0].sin() + x[:, 1].abs() + 0.2 * torch.randn_like(x[:, 0])
    model = bcl.from_module(mlp(2, 6, 1).double(), bcl.likelihoods.Gaussian())
    coreset = bcl.coresets.Reservoir(20) if name in NEEDS_ROWS else None
    learner = bcl.Learner(model, QUICK[name], coreset, check=False)
    x = x * torch.tensor(x_units[0]) + torch.tensor(x_units[1])
    for rows in slice(40), slice(40, None):
        learner.update(x[rows], y_units[0] * y[rows] + y_units[1])
    prediction = learner.predict(x, draws=50)
    return (prediction.mean - y_units[1]) / y_units[0], prediction.std / y_units[0]


@pytest.mark.parametrize("name", QUICK)
def test_other_units_change_a_fit_only_by_those_units(name):
    large = curve(name, ([100.0, 3.0], [0.0, 2000.0]), (50, 300))
    small = curve(name, ([0.001, 1e4], [0.01, 0.0]), (0.001, 0))
    assert_close(large, small, rtol=0, atol=0.02)  # a tenth of the noise


def pixels(sizes):
    """From 0 to 255; or, for a sampler's sake, a quarter as many from 0 to 1."""
    return 255 * X if sizes[0] == 64 else F.avg_pool2d(X.view(-1, 8, 8), 2).flatten(1)


@functools.cache
def torch_accuracy(sizes):
    x, net = pixels(sizes) / pixels(sizes).max(), mlp(*sizes)
    adam = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(200):
        adam.zero_grad()
        F.cross_entropy(net(x[TRAIN]), Y[TRAIN]).backward()
        adam.step()
    return bcl.metrics.accuracy(net(x[TEST]).detach(), Y[TEST])


@pytest.fixture(scope="module", params=BUILT_IN)
def fitted(request):
    name = request.param
    sizes = {"nuts": (16, 4), "nearest-mean": (64, 4)}.get(name, (64, 20, 4))
    torch.manual_seed(0)
    model = bcl.from_module(mlp(*sizes), bcl.likelihoods.Categorical())
    coreset = bcl.coresets.Reservoir(200) if name in NEEDS_ROWS else None
    learner = bcl.Learner(model, BUILT_IN[name](), coreset)
    learner.update(pixels(sizes)[TRAIN], Y[TRAIN])
    return learner, sizes


def test_a_default_fit_comes_near_a_plain_one_in_torch(fitted):
    learner, sizes = fitted
    accuracy = bcl.metrics.accuracy(learner.predict(pixels(sizes)[TEST], draws=50).probs, Y[TEST])
    # These two take less from their rows: one pass, and each class's mean.
    margin = 0.08 if isinstance(learner.scheme, bcl.ADF | bcl.NearestMean) else 0.04
    assert accuracy > torch_accuracy(sizes) - margin  # 0.04 is 4 standard errors of the gap


def test_successive_draws_are_independent_and_equal_rows_of_one_are_equal(fitted):
    (learner, sizes), count = fitted, 400
    between = pixels(sizes).mean(0, keepdim=True).expand(2, -1)
    prediction = learner.predict(between, draws=50)
    function = prediction.sample(5, noise=False)
    assert_close(function[:, 0], function[:, 1])
    first, second = (learner.sample(count)["0.bias"][:, 0].double() for _ in range(2))
    if first.std() > 0:  # a point has no spread
        assert torch.corrcoef(torch.stack([first, second]))[0, 1].abs() < 4 / count**0.5
    first, second = (prediction.sample(count)[:, 0] for _ in range(2))
    by_chance = float(prediction.probs[0].square().sum())
    assert float((first == second).float().mean()) == pytest.approx(by_chance, abs=2 / count**0.5)
