"""Classes that arrive."""

import numpy as np
import pytest
import torch
from known import SCHEMES, learn
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import bayes_cl as bcl
from bayes_cl.models.networks.likelihoods import Categorical
from bayes_cl.posteriors import Block, Diagonal, Full, Gaussian, Kronecker
from bayes_cl.posteriors.growth import with_new_rows

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")

CENTRES = {"pear": [3.0, 0], "fig": [-3.0, 0], "apple": [0, 3.0], "lime": [0, -3.0]}


def fruit(*names, rows=15):
    labels = list(names) * rows
    generator = torch.Generator().manual_seed(len(names) + rows)
    noise = 0.5 * torch.randn(len(labels), 2, generator=generator)
    return torch.tensor([CENTRES[label] for label in labels]) + noise, labels


def growing(hidden=False, **options):
    body = [nn.Linear(2, 8), nn.ReLU()] if hidden else []
    net = nn.Sequential(*body, bcl.GrowingLinear(8 if hidden else 2))
    return bcl.from_module(net, Categorical(), **options)


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("name", SCHEMES)
def test_every_scheme_gains_an_output_for_each_new_label(name, hidden, tmp_path):
    if name == "vcl-kronecker" and hidden:
        pytest.skip("its search for a mode is slow, and the layer grows as it does alone")
    model = growing(hidden)
    learner = learn(model, SCHEMES[name], [fruit("pear", "fig")])
    earlier = learner.snapshot()
    learner.save(tmp_path / "saved")
    learner = bcl.Learner.load(tmp_path / "saved", model)
    x, y = fruit("apple", "fig", "pear")
    learner.update(x, y)
    prediction = learner.predict(x)
    assert prediction.classes == ["fig", "pear", "apple"]
    assert bcl.metrics.score(prediction, y)[0]["accuracy"] > 0.9
    assert earlier.predict(x).probs.shape == (45, 2)


def test_exact_owm_equals_having_declared_all_the_classes():
    tasks = [fruit("pear"), fruit("fig", "lime"), fruit("apple", "pear")]
    grown = learn(growing(), bcl.OWM(forgetting=0.8), tasks)
    classes = grown.predict(tasks[0][0]).classes
    numbered = [(x, [classes.index(label) for label in y]) for x, y in tasks]
    model = bcl.from_module(nn.Sequential(nn.Linear(2, 4)), Categorical())
    declared = learn(model, bcl.OWM(forgetting=0.8), numbered)
    assert_close(grown.phi(), declared.phi())
    for site in ("0.weight", "0.bias"):
        assert_close(
            *(
                one.posterior.loc[site] / one.posterior.state["0.weight/gain"]
                for one in (grown, declared)
            )
        )


def test_smc_that_keeps_its_data_equals_having_declared_all_the_classes():
    x = torch.randn(30, 1)
    y = (x[:, 0] > 0).long().where(torch.arange(30) < 25, 2)
    tasks = [(x[:25], y[:25]), (x[25:], y[25:])]
    grown, declared = (
        learn(bcl.from_module(layer, Categorical()), bcl.SMC(), tasks)
        for layer in (bcl.GrowingLinear(1), nn.Linear(1, 3))
    )
    # The sds are 0.7, and there are about 500 effective particles. An evidence has an sd of 0.15.
    assert_close(grown.posterior.mean, declared.posterior.mean, rtol=0, atol=0.2)
    evidence = [sum(info.evidence for info in one.history) for one in (grown, declared)]
    assert evidence[0] == pytest.approx(evidence[1], abs=0.6)


@pytest.mark.parametrize("structure", ["diagonal", "kronecker", "full"])
def test_a_gaussian_grows_into_itself_times_the_prior_of_the_new_rows(structure):
    outputs, inputs = (torch.randn(size, size).double() for size in (2, 4))
    precision = Kronecker(outputs @ outputs.T, inputs @ inputs.T, damping=4.0)
    loc = {"w": torch.randn(2, 3).double(), "b": torch.randn(2).double()}
    blocks = {
        "kronecker": [Block(("w", "b"), precision)],
        "full": [Block(("w", "b"), Full(precision.dense()))],
        "diagonal": [Block((name,), Diagonal(1 + loc[name].flatten().square())) for name in loc],
    }
    old = Gaussian(loc, tuple(blocks[structure]))
    zeros = {"w": torch.zeros(5, 3).double(), "b": torch.zeros(5).double()}
    declared = Gaussian.from_diagonal(zeros, dict.fromkeys(zeros, torch.tensor(4.0)))
    grown = with_new_rows(old, declared)
    theta = declared.sample(6)
    new = torch.distributions.Normal(0.0, 0.5)
    expected = old.log_prob({name: value[:, :2] for name, value in theta.items()})
    expected += sum(new.log_prob(value[:, 2:]).flatten(1).sum(1) for value in theta.values())
    assert grown.structure == structure
    assert_close(grown.log_prob(theta), expected, rtol=1e-6, atol=1e-5)


def test_a_coreset_meets_the_later_classes_too():
    tasks = [fruit("pear", "fig"), fruit("apple", "lime")]
    learner = learn(growing(), bcl.Laplace(), tasks, coreset=bcl.coresets.Random(30))
    x, y = (torch.cat([x for x, _ in tasks]), [label for _, y in tasks for label in y])
    order = learner.predict(x).classes
    model = bcl.from_module(nn.Sequential(nn.Linear(2, 4)), Categorical())
    batch = learn(model, bcl.Laplace(), [(x, [order.index(label) for label in y])])
    assert_close(learner.posterior.loc, batch.posterior.loc, rtol=1e-3, atol=1e-3)


def test_a_loader_may_bring_its_labels_in_any_batch():
    x, y = fruit("pear", "fig", "lime")
    items = sorted(zip(x, y, strict=True), key=lambda item: item[1])
    batches = torch.arange(45).view(-1, 5).tolist()
    streamed = learn(growing(), bcl.Laplace(), [(DataLoader(items, batch_sampler=batches),)])
    whole = learn(growing(), bcl.Laplace(), [(x, y)])
    assert_close(streamed.posterior.loc, whole.posterior.loc, rtol=1e-3, atol=1e-3)


def test_numbers_are_labels_too_and_compare_scores_them_in_any_order():
    def grown():
        return nn.Sequential(bcl.GrowingLinear(64))

    stream = bcl.data.split_digits("class")
    results = bcl.compare(
        stream, ["owm"], model=grown, seeds=1, orders=[[3, 1, 4, 0, 2]], progress=False
    )
    assert results.summary()["accuracy"].item() > 0.9


@pytest.mark.parametrize(
    "labels, cause",
    [
        ([1, 2], "mix text and numbers"),
        (["fig", None], "row 1 is None"),
        (np.ma.array(["fig", "pear"], mask=[0, 1]), "row 1 is nan"),
        ([0.5, 1.0], "row 0 is 0.5"),
        ([["fig", "fig"], ["fig", "fig"]], "one class label a row"),
    ],
)
def test_bad_labels_are_refused(labels, cause):
    learner = learn(growing(), bcl.OWM(), [fruit("pear", "fig")])
    with pytest.raises(bcl.InputError, match=cause):
        learner.update(torch.randn(2, 2), labels)
    with pytest.raises(bcl.InputError, match="unknown label 'kiwi'"):
        learner.predict(torch.randn(1, 2)).log_prob(["kiwi"])


def test_a_growing_layer_that_is_not_last_is_refused():
    net = nn.Sequential(bcl.GrowingLinear(2), nn.Linear(3, 2))
    with pytest.raises(bcl.InputError, match="must be the last layer"):
        learn(bcl.from_module(net, Categorical()), bcl.VCL(), [fruit("pear", "fig")])
