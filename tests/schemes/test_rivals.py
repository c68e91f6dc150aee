"""Replay, DER++, the nearest class mean and the reservoir, each against its definition."""

import copy

import pytest
import torch
import torch.nn.functional as F
from known import learn, mlp
from scipy import stats
from sklearn.neighbors import NearestCentroid
from torch import nn

import bayes_cl as bcl
from bayes_cl.task import Task

CATEGORICAL = bcl.likelihoods.Categorical()


def test_a_reservoir_is_uniform_over_rows_however_they_are_cut():
    counts, trials = torch.zeros(60), 600
    for _ in range(trials):
        memory = ()
        for head, rows in enumerate(torch.arange(60).split([2, 30, 1, 1, 20, 6])):
            memory, _ = bcl.coresets.Reservoir(10).withhold(memory, Task(rows, rows, head % 2))
        kept = torch.cat([rows.y for rows in memory])
        assert len(kept.unique()) == len(kept) == 10
        counts[kept] += 1
    assert stats.chisquare(counts).pvalue > 0.001  # conservative, as rows are not replaced


@pytest.mark.parametrize("scheme", [bcl.Replay(epochs=3, lr=0.1), bcl.DERpp(epochs=3, lr=0.1)])
def test_the_steps_are_those_of_plain_torch(scheme):
    net = mlp(2, 5, 3).double()
    tasks = [(torch.randn(8, 2).double(), torch.randint(3, (8,))) for _ in range(3)]
    model = bcl.from_module(net, CATEGORICAL, 1.0)
    learner = learn(model, scheme, tasks, coreset=bcl.coresets.Reservoir(100))
    net, kept = copy.deepcopy(net), []
    sgd = torch.optim.SGD(net.parameters(), 0.1)
    for x, y in tasks:
        for _ in range(3):
            sgd.zero_grad()
            loss = F.cross_entropy(net(x), y)
            if kept:
                old_x, old_y, logits = map(torch.cat, zip(*kept, strict=True))
                loss += F.cross_entropy(net(old_x), old_y)
                loss += getattr(scheme, "alpha", 0) * F.mse_loss(net(old_x), logits)
            loss.backward()
            sgd.step()
        kept.append((x, y, net(x).detach()))
    assert learner.predict(x).probs.allclose(net(x).softmax(1)) and learner.stored == 24


@pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")
@pytest.mark.parametrize("scheme", [bcl.Replay(), bcl.DERpp()])
def test_replay_keeps_classes_that_arrive_and_goes_on_from_a_checkpoint(scheme, tmp_path):
    stream = bcl.data.split_digits("class")
    model = bcl.from_module(nn.Sequential(*mlp(64, 50, 1)[:2], bcl.GrowingLinear(50)), CATEGORICAL)
    learner = bcl.Learner(model, scheme, bcl.coresets.Reservoir())
    for task in stream:
        learner.update(task.x, task.y)
        learner.save(tmp_path / "saved")
        learner = bcl.Learner.load(tmp_path / "saved", model)
    for task in stream:  # fine-tuning has 0 on all but the last
        assert bcl.metrics.score(learner.predict(task.test_x), task.test_y)[0]["accuracy"] > 0.7


def test_replay_asks_for_rows():
    with pytest.raises(bcl.InputError, match="Reservoir"):
        bcl.Learner(bcl.from_module(mlp(2, 3), CATEGORICAL), bcl.Replay())


@pytest.mark.filterwarnings("ignore:self.within_class_std_dev_")
@pytest.mark.parametrize("layer", [nn.Linear(64, 10), bcl.GrowingLinear(64)])
def test_the_nearest_mean_is_scikit_learns(layer):
    stream = bcl.data.split_digits("class")
    halves = [(task.x[half::2], task.y[half::2]) for half in (0, 1) for task in stream]
    learner = learn(bcl.from_module(layer, CATEGORICAL, 0.1), bcl.NearestMean(), halves)
    peer = NearestCentroid().fit(*map(torch.cat, zip(*halves, strict=True)))
    x = torch.cat([task.test_x for task in stream])
    assert learner.predict(x).probs.argmax(1).tolist() == peer.predict(x).tolist()
    assert learner.stored == 0
