"""Each class's moments stand for its rows."""

import numpy as np
import pytest
import torch
from known import learn, linear_module, linear_tasks, mlp, same
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bayes_cl as bcl
from bayes_cl.pasts import Summarised
from bayes_cl.task import Task

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.errors.InferenceWarning")
CATEGORICAL = bcl.likelihoods.Categorical()
FEW = bcl.coresets.Moments(draws=400)


def growing(inputs, *before):
    net = nn.Sequential(*before, nn.Linear(inputs, 64), nn.ReLU(), bcl.GrowingLinear(64))
    return bcl.from_module(net, CATEGORICAL)


def blobs(rows=60):
    y = torch.arange(4 * rows) // rows
    return torch.randn(len(y), 2) / 2 + 4 * torch.stack([y % 2 - 0.5, y // 2 - 0.5], 1), y


def in_pairs(x, y):
    return [(x[y // 2 == pair], y[y // 2 == pair]) for pair in range(int(y.max()) // 2 + 1)]


def accuracy(learner, x, y, head=None):
    prediction = learner.predict(x, head)
    return float((torch.tensor(prediction.classes)[prediction.probs.argmax(1)] == y).float().mean())


@pytest.mark.parametrize("rank", [3, 8, 40])
def test_the_clusters_add_up_to_the_rows_moments(rank):
    x = torch.randn(300, 8).double() @ torch.randn(8, 8).double() + 50
    weights, policy, parts = torch.rand(300).double(), bcl.coresets.Moments(rank=rank), ()
    for rows in torch.arange(300).tensor_split([1, 3, 100]):
        parts = policy.added(parts, x[rows], weights[rows])
    assert len(parts) == max(rank // 8, 1) and sum(len(one.factor) for one in parts) <= rank
    whole = sum(parts[1:], parts[0])
    found = ((whole.factor.T @ whole.factor + whole.rest.diag()) / whole.count).numpy()
    expected = np.cov(x.numpy().T, aweights=weights.numpy(), ddof=0)
    np.testing.assert_allclose(whole.mean, np.average(x, 0, weights))
    np.testing.assert_allclose(found.diagonal(), expected.diagonal())
    if rank >= 8:
        np.testing.assert_allclose(found, expected, atol=1e-9)
    error = whole.sample(40_000).T.cov().numpy() - found  # its sd is at most √(2 / 40,000)
    assert abs(error / np.sqrt(np.outer(found.diagonal(), found.diagonal()))).max() < 0.03


def test_each_class_weighs_as_its_faded_rows_do():
    model, (x, y) = bcl.from_module(mlp(2, 4, 4), CATEGORICAL), blobs()
    first, second = (
        model.prepare(Task(x[rows], y[rows])) for rows in (slice(150), slice(150, 240))
    )
    past = Summarised(summaries=Summarised().target(model, first, 0.5, FEW).summaries)
    for task, expected in (second, [30, 30, 45, 60]), (first, [90, 90, 45]):
        tasks = past.target(model, task, 0.5, FEW).tasks
        ones = [torch.ones(len(one)) if one.weights is None else one.weights for one in tasks]
        counts = torch.cat([one.y for one in tasks]).bincount(torch.cat(ones).double())
        np.testing.assert_allclose(counts, expected, rtol=1e-5)


def test_on_gaussian_classes_a_linear_model_gets_the_posterior_of_all_the_rows():
    y = torch.arange(3000) // 1000
    x = torch.randn(3000, 2).double() + torch.eye(3, 2)[y]
    model = bcl.from_module(nn.Linear(2, 3).double(), CATEGORICAL)
    batches = list(zip(x.split(1000), y.split(1000), strict=True))
    streamed = learn(model, bcl.Laplace(), batches, coreset=bcl.coresets.Moments(rank=2))
    ours, refit = streamed.predict(x[::30]), learn(model, bcl.Laplace(), [(x, y)]).predict(x[::30])
    assert (ours.probs - refit.probs).abs().mean() < 0.01  # the posterior's own sd is about 0.012


def test_with_no_settings_digits_in_pairs_are_learnt_as_well_as_at_once():
    (x, y), (test_x, test_y) = bcl.data.images.digits()
    x, test_x = x.flatten(1), test_x.flatten(1)
    learner = learn(growing(64), None, in_pairs(x, y))
    at_once = learn(growing(64), bcl.Laplace(), [(x, y)])
    assert learner.stored == 0 and "Laplace on each class's moments" in repr(learner)
    assert accuracy(learner, test_x, test_y) > accuracy(at_once, test_x, test_y) - 0.02


def test_a_plain_last_layer_whose_classes_arrive_keeps_them_too(tmp_path):
    (x, y), (test_x, test_y) = bcl.data.images.digits()
    x, test_x = x.flatten(1), test_x.flatten(1)
    model, pairs = bcl.from_module(mlp(64, 64, 10), CATEGORICAL), in_pairs(x, y)
    learn(model, None, pairs[:2]).save(tmp_path / "four")
    learner = bcl.Learner.load(tmp_path / "four", model)
    for pair in pairs[2:]:
        learner.update(*pair)
    at_once = learn(model, None, [(x, y)])
    assert at_once.history[0].details["chosen"] == "Laplace"
    assert accuracy(learner, test_x, test_y) > accuracy(at_once, test_x, test_y) - 0.02


@pytest.mark.parametrize(
    ("outputs", "labels"), [(10, [0, 3, 5]), (2, [0] * 50), (4, [0, 1, 2] * 20)]
)
def test_a_class_that_may_be_missing_by_chance_is_not_awaited(outputs, labels):
    learner = bcl.Learner(bcl.from_module(mlp(2, 4, outputs), CATEGORICAL))
    info = learner.update(torch.randn(len(labels), 2), torch.tensor(labels))
    assert info.details["chosen"] == "Laplace"


def test_classes_that_no_one_gaussian_fits():
    y, turn = torch.arange(1200) % 4, 6 * torch.rand(1200)
    angle = turn + y * torch.pi / 2
    x = turn[:, None] / 3 * torch.stack([angle.cos(), angle.sin()], 1)
    assert accuracy(learn(growing(2), None, in_pairs(x[:900], y[:900])), x[900:], y[900:]) > 0.9


def test_a_module_gets_no_draw_that_it_cannot_take():
    class Log(nn.Module):
        def forward(self, x):
            return x.log()

    x, y = blobs()
    assert accuracy(learn(growing(2, Log()), None, in_pairs(x.exp(), y)), x.exp(), y) > 0.9


def test_heads_text_labels_and_loaders():
    x, y = blobs()
    net = bcl.MultiHead(nn.Sequential(nn.Linear(2, 16), nn.ReLU()), lambda: bcl.GrowingLinear(16))
    learner = bcl.Learner(bcl.from_module(net, CATEGORICAL), coreset=FEW)
    for rows in in_pairs(x, y):
        learner.update(DataLoader(TensorDataset(*rows), batch_size=50), head="quadrant")
    learner.update(x, np.where(y % 2, "right", "left"), head="side")
    assert accuracy(learner, x, y, "quadrant") > 0.97
    assert learner.predict(x, "side").probs.argmax(1).eq(y % 2).float().mean() > 0.97


def test_a_checkpoint_has_no_row_and_goes_on_exactly(tmp_path):
    x, y = blobs()
    x = torch.cat([x, torch.randn(len(x), 38)], 1)
    first, second = in_pairs(x, y)
    learner = learn(model := growing(40), bcl.Laplace(), [first], coreset=FEW)
    learner.save(tmp_path / "first")
    resumed = bcl.Learner.load(tmp_path / "first", model)
    for each in (learner, resumed):
        each.update(*second)
    assert same(resumed.posterior, learner.posterior)
    stored = load_file(tmp_path / "first").values()
    vectors = torch.cat([one.reshape(-1, 40).float() for one in stored if one.shape[-1:] == (40,)])
    assert torch.cdist(vectors, x).min() > 1


def test_trained_or_frozen_features_are_left_to_owm():
    net = nn.Sequential(
        nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), bcl.GrowingLinear(8)
    )
    for settings in {"prior_mean": "weights"}, {"select": ["2", "4"]}:
        learner = bcl.Learner(bcl.from_module(net, CATEGORICAL, **settings))
        assert learner.update(*blobs()).details["chosen"] == "OWM"


def test_what_moments_cannot_do_is_refused(tmp_path):
    rows, model = blobs(), growing(2)
    with pytest.raises(bcl.InputError, match="one label a row"):
        learn(linear_module(), bcl.Laplace(), linear_tasks(), coreset=FEW)
    with pytest.raises(bcl.InputError, match="Moments does not work under this OWM"):
        bcl.Learner(model, bcl.OWM(), FEW)
    with pytest.raises(bcl.InputError, match="cannot keep updates retractable"):
        bcl.Learner(model, coreset=FEW, retractable=2).update(*rows)
    with pytest.raises(bcl.InputError, match="moments have mixed it"):
        learn(model, None, [rows], coreset=FEW).retract(0)
    linear = learn(
        bcl.from_module(nn.Linear(2, 4), CATEGORICAL), bcl.Laplace(), [rows], coreset=FEW
    )
    with pytest.raises(bcl.InputError, match="each class's moments"):
        bcl.merge([linear, linear])
    learn(model, bcl.Laplace(), [rows]).save(tmp_path / "carried")
    with pytest.raises(bcl.InputError, match="learnt without it"):
        bcl.Learner.load(tmp_path / "carried", model, coreset=FEW).update(*rows)


def test_the_posterior_is_carried_until_a_class_is_overdue():
    x, y = blobs()
    learner = bcl.Learner(growing(2), bcl.Laplace(), FEW)
    learner.update(x, y)

    def is_drawn(rows):
        return "moments" in learner.update(x[rows], y[rows]).approximation

    assert not is_drawn(slice(None, None, 10))
    # Each absent class is due a quarter of the rows or a little less, and 12 make it overdue.
    assert [is_drawn(slice(start, start + 20)) for start in (0, 20, 40)] == [False, False, True]
    assert accuracy(learner, x, y) > 0.97
