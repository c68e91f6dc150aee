"""What is learnt about a module from real rows, and which modules are refused."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from known import learn, mlp, prepared
from modules import Lambda, Pooled, tokens
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import bayes_cl as bcl
from bayes_cl.models.networks.likelihoods import Bernoulli, Categorical, Gaussian

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")


class Untrainable:
    def update(self, model, prior, tasks, seed):
        raise AssertionError("a refusal must come before training")


def refused(net, likelihood, x, y, match):
    with pytest.raises(bcl.InputError, match=match):
        learn(bcl.from_module(net, likelihood), Untrainable(), [(x, y)])


@pytest.mark.parametrize("rows", [1, 2, 5, 7, 30])
@pytest.mark.parametrize("length, padding", [(1, 0), (5, 0), (7, 0), (3, 4), (6, 40)])
def test_the_anatomy_is_the_same_for_any_rows_length_and_padding(rows, length, padding):
    ids, y = tokens(rows, length)
    found = {}
    for select in ("last", ["each", "out"]):
        model = bcl.from_module(Pooled(), Categorical(), select=select)
        anatomy = model.anatomy([prepared(model, F.pad(ids, (0, padding)), y)])
        found[anatomy.linear] = [(layer.weight, layer.shared) for layer in anatomy.layers]
    assert found[True] == [("out.weight", False)]
    assert found[False] == [("each.weight", True), ("out.weight", False)]


@pytest.mark.parametrize("length", [5, 7])
def test_a_time_major_layer_is_not_taken_for_rows_when_their_numbers_agree(length):
    swap = Lambda(lambda x: x.transpose(0, 1))
    net = nn.Sequential(swap, nn.Linear(3, 2), Lambda(lambda x: x.sum(0)))
    model = bcl.from_module(net, Categorical())
    anatomy = model.anatomy([prepared(model, torch.randn(length, length, 3), torch.zeros(length))])
    assert not anatomy.layers and anatomy.other_sites == ("1.weight", "1.bias")


def test_later_rows_can_show_that_a_module_is_not_linear():
    class Gated(nn.Linear):
        def forward(self, x):
            return torch.where(x[:, :1] > 0, super().forward(x).tanh(), super().forward(x))

    model = bcl.from_module(Gated(2, 1), Gaussian(1.0))
    x = torch.rand(6, 2)
    assert [model.is_linear([prepared(model, one, x[:, 0])]) for one in (-x, x, -x)] == [1, 0, 0]


def test_a_loaded_learner_goes_on_as_the_saved_one_and_its_file_holds_no_row(tmp_path):
    net = Pooled()
    (first, second), path = (tokens(seed=0), tokens(length=9, seed=1)), tmp_path / "saved"

    def model():
        return bcl.from_module(net, Categorical(), select=["each", "last"])

    learner = learn(model(), bcl.Laplace(epochs=3), [first])
    learner.save(path)
    loaded = bcl.Learner.load(path, model())
    assert not loaded.template().x.any()
    assert loaded.predict(second[0]).probs.equal(learner.predict(second[0]).probs)
    for one in (learner, loaded):
        one.update(*second)
    assert_close(loaded.posterior.variance, learner.posterior.variance, rtol=0, atol=0)


def test_a_readout_after_masked_pooling_equals_one_on_the_same_features():
    net = Pooled().double()
    ids, y = tokens()
    features = net.features(ids).detach()
    whole = learn(bcl.from_module(net, Categorical(), select="last"), bcl.Laplace(), [(ids, y)])
    alone = learn(bcl.from_module(net.out, Categorical()), bcl.Laplace(), [(features, y)])
    assert_close(whole.predict(ids).probs, alone.predict(features).probs)


def test_padding_changes_no_kronecker_factor():
    net = Pooled().double()
    ids, y = tokens()
    variances = [
        learn(
            bcl.from_module(net, Categorical(), select=["each", "out"]),
            bcl.Laplace(epochs=2),
            [(F.pad(ids, (0, more)), y)],
        ).posterior.variance
        for more in (0, 20)
    ]
    assert_close(*variances)


def test_last_is_the_layer_that_computes_the_outputs():
    class Scaled(Pooled):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.ones(()))
            self.unused = nn.Linear(4, 2)

        def forward(self, ids):
            outputs = super().forward(ids) / self.temperature
            self.unused(self.features(ids))
            return outputs

    model = bcl.from_module(Scaled(), Categorical(), select="last")
    learner = learn(model, bcl.Laplace(), [tokens()])
    assert list(learner.posterior.mean) == ["out.weight", "out.bias"]


@pytest.mark.parametrize(
    "end, likelihood, name",
    [
        (nn.Softmax(-1), Categorical(), "softmax"),
        (Lambda(lambda z: z.exp() / z.exp().sum(1, keepdim=True)), Categorical(), "softmax"),
        (Lambda(lambda z: z[:, :1].sigmoid().squeeze(1)), Bernoulli(), "sigmoid"),
    ],
)
def test_a_net_that_squashes_its_logits_is_refused(end, likelihood, name):
    net = nn.Sequential(nn.Linear(3, 2), end)
    refused(net, likelihood, torch.randn(8, 3), torch.zeros(8), f"ends in a {name}")


@pytest.mark.parametrize(
    "end, likelihood", [(nn.LogSoftmax(-1), Categorical()), (nn.Sigmoid(), Gaussian(1.0))]
)
def test_a_squash_that_does_no_harm_is_taken(end, likelihood):
    model = bcl.from_module(nn.Sequential(nn.Linear(3, 2), end), likelihood)
    y = torch.zeros(8) if likelihood.softmax else torch.rand(8, 2)
    assert model.anatomy([prepared(model, torch.randn(8, 3), y)]).hidden_layers


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(
    "mix",
    [
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: x / x.abs().min(),
        lambda x: x.cumsum(0),
        lambda x: x / len(x),
    ],
)
def test_a_net_whose_rows_mix_is_refused(mix, rows):
    net = nn.Sequential(Lambda(mix), nn.Linear(3, 2))
    nn.init.zeros_(net[1].weight)
    refused(net, Categorical(), torch.randn(rows, 3), torch.zeros(rows), "mixes its rows")


@pytest.mark.parametrize(
    "net, likelihood, x, y, shapes",
    [
        (nn.Linear(3, 2), Categorical(), (8, 5, 3), (8,), r"\(5, 2\).*\(\)"),
        (nn.Linear(3, 2), Categorical(), (8, 5, 3), (8, 4), r"\(5, 2\).*\(4,\)"),
        (nn.Linear(3, 5), Categorical(), (8, 5, 3), (8, 5), r"\(5, 5\).*\(5,\).*class_axis"),
        (nn.Conv2d(1, 2, 1), Bernoulli(), (8, 1, 4, 4), (8, 4, 4, 2), r"\(2, 4, 4\).*\(4, 4, 2\)"),
        (nn.Linear(3, 2), Gaussian(), (8, 5, 3), (8, 5), r"\(5, 2\).*\(5,\)"),
        (
            nn.Linear(3, 2),
            bcl.likelihoods.HeteroscedasticGaussian(),
            (8, 5, 3),
            (8, 5),
            r"\(5, 2\).*\(5,\)",
        ),
        (
            nn.Sequential(Lambda(lambda x: x.transpose(0, 1)), nn.Linear(3, 1)),
            Gaussian(),
            (5, 5, 3),
            (5, 5),
            r"rows along their first axis.*\(7, 5\).*\(5, 7, 1\)",
        ),
    ],
)
def test_axes_that_do_not_match_are_refused_with_both_shapes(net, likelihood, x, y, shapes):
    refused(net, likelihood, torch.randn(x), torch.zeros(y), shapes)


def test_a_later_task_cannot_swap_its_axes_either():
    x, y = torch.randn(8, 1, 3, 4), torch.zeros(8, 2, 3, 4)
    learner = learn(bcl.from_module(nn.Conv2d(1, 2, 1), Bernoulli()), bcl.Laplace(), [(x, y)])
    with pytest.raises(bcl.InputError, match=r"\(3, 4, 2\).*\(2, 3, 4\)"):
        learner.update(x, y.permute(0, 2, 3, 1))


@pytest.mark.parametrize("pixels", [False, True])
def test_labels_for_each_position_equal_rows_of_their_own_without_the_ignored(pixels):
    x = torch.randn(10, 4, 2, dtype=torch.float64)
    y = torch.randint(3, (10, 4)).where(torch.rand(10, 4) < 0.7, 255)
    counted = y != 255
    flat = learn(
        bcl.from_module(nn.Linear(2, 3).double(), Categorical()),
        bcl.Laplace(),
        [(x[counted], y[counted])],
    )
    net = nn.Conv1d(2, 3, 1) if pixels else nn.Linear(2, 3)
    inputs = x.mT if pixels else x
    model = bcl.from_module(net.double(), Categorical(ignore_index=255))
    learner = learn(model, bcl.Laplace(), [(inputs, y)])
    assert_close(learner.posterior.covariance(), flat.posterior.covariance())
    assert learner.history[0].evidence == pytest.approx(flat.history[0].evidence)
    prediction = learner.predict(inputs, method="mean")
    expected = flat.predict(x.flatten(0, 1), method="mean").probs.view(10, 4, 3)
    assert_close(prediction.probs, expected)
    terms = expected.gather(2, y.clamp_max(2)[..., None])[..., 0].log()
    assert_close(prediction.log_prob(y), (terms * counted).sum(1))
    assert learner.predict(inputs).sample(2).shape == (2, 10, 4)


@pytest.mark.parametrize(
    "scheme",
    [
        bcl.VCL(epochs=60, lr=0.1),
        bcl.VCL(epochs=150, lr=0.05, reference=True),
        bcl.Laplace(epochs=60, lr=0.05),
        bcl.OWM(epochs=60),
        bcl.SMC(particles=30, moves=1, select="2", epochs=60, lr=0.05),
    ],
)
def test_schemes_learn_a_label_for_each_token(scheme):
    x = torch.randn(40, 5, 2)
    y = (x[..., 0] > 0).long()
    hidden = y.where(torch.rand(40, 5) < 0.7, -100)
    learner = learn(bcl.from_module(mlp(2, 6, 2), Categorical()), scheme, [(x, hidden)])
    assert (learner.predict(x).probs.argmax(-1) == y).float().mean() > 0.85


def test_the_random_root_for_many_positions_is_unbiased():
    outputs = torch.randn(1, 70 * 2).expand(200, -1)
    roots = Categorical().over(torch.zeros(200, 70)).hessian_root(outputs, {})
    probs = outputs[0].view(70, 2).softmax(1)
    expected = torch.block_diag(*(torch.diag(p) - torch.outer(p, p) for p in probs))
    # Each entry is a mean of 25,600 terms of sd at most 0.25.
    assert_close((roots @ roots.mT).mean(0), expected, rtol=0, atol=5 * 0.25 / 160)


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])
def test_laplace_on_a_recurrent_net_has_the_curvature_and_predictions_of_its_jacobian(cell):
    net = nn.Sequential(cell(2, 3, batch_first=True), Lambda(lambda pair: pair[0][:, -1]))
    model = bcl.from_module(net.append(nn.Linear(3, 1)), Gaussian(0.5))
    x = torch.randn(6, 4, 2)
    learner = learn(model, bcl.Laplace(epochs=2, covariance="full"), [(x, x.sum((1, 2)))])
    layout = learner.posterior.layout
    jacobian = torch.autograd.functional.jacobian(
        lambda flat: model.forward(layout.unflatten(flat), x, None)[:, 0],
        layout.flatten(learner.posterior.loc),
    )
    precision = torch.eye(layout.size) + jacobian.T @ jacobian / 0.25
    assert_close(learner.posterior.dense_precision().float(), precision, rtol=1e-4, atol=1e-4)
    expected = (jacobian @ precision.inverse() @ jacobian.T).diagonal()
    assert_close(learner.predict(x).model_variance, expected, rtol=1e-3, atol=1e-5)


def test_an_id_beyond_the_vocabulary_is_named_wherever_it_is():
    ids, y = tokens(40)
    learner = learn(
        bcl.from_module(Pooled(sparse=True), Categorical()), bcl.VCL(epochs=2), [(ids, y)]
    )
    ids[33, 0] = 99
    with pytest.raises(bcl.InputError, match=r"id 99 is beyond the vocabulary.* 0 to 29"):
        learner.predict(ids)
    refused(Pooled(), Categorical(), ids, y, "id 99 is beyond")


def padded_by_batch(ids, y):
    def collate(items):
        rows, labels = zip(*items, strict=True)
        return nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.stack(labels)

    items = [(row[row > 0], label) for row, label in zip(ids, y, strict=True)]
    return DataLoader(
        items, batch_sampler=torch.arange(len(y)).view(-1, 2).tolist(), collate_fn=collate
    )


def test_batches_of_differing_length_give_the_fit_of_one_array():
    model = bcl.from_module(Pooled().double(), Categorical(), select="last")
    ids, y = tokens()
    whole, streamed = (
        learn(model, bcl.Laplace(), [task]).posterior
        for task in [(ids, y), (padded_by_batch(ids, y),)]
    )
    assert_close(streamed.loc, whole.loc)


def test_differing_lengths_are_refused_if_padding_would_change_the_outputs():
    net = nn.Sequential(nn.Embedding(30, 2), Lambda(lambda x: x.mean(1)))
    with pytest.raises(bcl.InputError, match="in earlier tasks it had shape"):
        learn(bcl.from_module(net, Categorical()), Untrainable(), [(padded_by_batch(*tokens()),)])


@pytest.mark.parametrize("as_list", [False, True])
def test_masked_cells_are_never_data(as_list):
    x = np.ma.masked_greater(np.arange(12).reshape(4, 3), 10)
    refused(nn.Linear(3, 2), Categorical(), list(x) if as_list else x, [0, 1, 0, 1], "row 3")


@pytest.mark.parametrize("method", ["linearised", "sampled"])
def test_prediction_takes_few_rows_at_once_when_there_are_many_classes(method):
    model = bcl.from_module(nn.Linear(2, 400), Categorical())
    x = torch.randn(30, 2)
    learner = learn(model, bcl.Laplace(epochs=1), [(x[:2], [0, 1])])
    sizes = []
    model.module.register_forward_hook(lambda module, inputs, outputs: sizes.append(len(outputs)))
    learner.predict(x, method=method, draws=1000)
    assert max(sizes) * 400 * (400 if method == "linearised" else 1000) <= 2**23


def test_a_module_that_packs_its_sequences_never_meets_an_empty_one(tmp_path):
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(9, 3, padding_idx=0)
            self.read = nn.GRU(3, 3, batch_first=True)
            self.out = nn.Linear(3, 2)

        def forward(self, x):
            packed = nn.utils.rnn.pack_padded_sequence(self.embed(x), (x > 0).sum(1), True, False)
            return self.out(self.read(packed)[1][-1])

    net = Packed()
    x, y = torch.tensor([[3, 1, 0], [2, 0, 0], [8, 5, 4], [7, 7, 0]]), torch.tensor([0, 1, 0, 1])
    learner = learn(bcl.from_module(net, Categorical()), bcl.VCL(epochs=2), [(x, y)])
    learner.save(tmp_path / "file")
    loaded = bcl.Learner.load(tmp_path / "file", bcl.from_module(net, Categorical()))
    assert_close(loaded.predict(x, draws=4).probs, learner.predict(x, draws=4).probs)
    loaded.update(x[:, :2], y)
