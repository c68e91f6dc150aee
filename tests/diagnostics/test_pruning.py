import math

import numpy as np
import pytest
import torch
from planted import plant, two_tasks
from torch import nn
from torch.distributions import Normal, kl_divergence

import bayes_cl as bcl
from bayes_cl.randomness import seeded

NAN = torch.nan


@pytest.fixture(autouse=True)
def _seed():
    with seeded(0):
        yield


@pytest.fixture(scope="module")
def run():
    history, tasks = two_tasks()
    return history, tasks, bcl.pruning(history, tasks)


def killed(module, dead):
    """Random means, except in each (layer, reader, units).

    There, incoming weights are at the prior and outgoing ones at zero.
    """
    means = {name: torch.randn_like(value) for name, value in module.named_parameters()}
    for layer, reader, units in dead:
        outgoing = means[f"{reader}.weight"]
        outgoing.view(len(outgoing), len(means[f"{layer}.bias"]), -1)[:, units] = 0
    for layer, _, units in dead:
        means[f"{layer}.weight"][units] = means[f"{layer}.bias"][units] = NAN
    return means


def mean_outputs(learner, x):
    return learner.model.forward(learner.posterior.mean, x, None)


def test_planted_dead_units_are_found_exactly_and_the_smaller_network_is_the_same_function():
    net, x = (
        nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 6), nn.Sigmoid(), nn.Linear(6, 3)),
        torch.randn(30, 5),
    )
    learner = plant(net, killed(net, [(0, 2, [0, 3, 7]), (2, 4, [1, 2])]), x)
    result = bcl.pruning(learner)
    assert result.layers == ["0", "2"]
    assert (result.active("0"), result.active(-1)) == ([1, 2, 4, 5, 6], [0, 3, 4, 5])
    small = result.module()
    assert [(part.in_features, part.out_features) for part in small[::2]] == [
        (5, 5),
        (5, 4),
        (4, 3),
    ]
    torch.testing.assert_close(small(x), mean_outputs(learner, x))
    assert net[0].weight.shape == learner.model.module[0].weight.shape == (8, 5)


def test_channels_are_followed_through_batchnorm_pooling_and_flattening():
    net = nn.Sequential(
        *(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4).requires_grad_(False), nn.ReLU(inplace=True)),
        *(nn.Conv2d(4, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 2)),
    )
    net[1].running_mean.normal_()
    x, means = torch.randn(10, 1, 8, 8), killed(net, [(0, 3, [2]), (3, 7, [0])])
    learner = plant(
        net, {site: mean for site, mean in means.items() if not site.startswith("1.")}, x
    )
    result = bcl.pruning(learner, [(x, mean_outputs(learner, x).argmax(1))], draws=4)
    assert (result.active(0), result.active(1)) == ([0, 1, 3], [1, 2])
    small = result.module()
    assert (small[1].num_features, small[7].in_features) == (3, 8)
    torch.testing.assert_close(small(x), mean_outputs(learner, x))
    assert result.removal["accuracy_pruned"].tolist() == [1.0]


def test_a_silenced_unit_is_pruned_although_its_incoming_weights_have_moved():
    net = nn.Sequential(nn.Linear(3, 2), nn.ReLU(), nn.Linear(2, 2))
    means = {
        "0.weight": torch.tensor([[1.0] * 3, [-1.0] * 3]),
        "2.weight": torch.tensor([[1.0, NAN], [-1.0, NAN]]),
    }
    learner = plant(net, means, torch.rand(5, 3))
    assert bcl.pruning(learner).active() == [0]
    assert bcl.pruning(learner, snr=0).active() == [0, 1]


def test_statistics_equal_their_definitions(run):
    units = run[2].units.set_index(["after_task", "unit"])
    kl = float(kl_divergence(Normal(torch.tensor([10.0, 0, 0, 0, 0]), 0.01), Normal(0, 1)).mean())
    assert units.loc[1, "kl"].tolist() == pytest.approx([0, kl, 0, 0, kl, 0])
    assert units.loc[1, "kl_previous"].tolist() == pytest.approx([0, 0, 0, 0, kl, 0])
    assert units.loc[(1, 4), "snr"] == pytest.approx(10 / (0.01 * math.sqrt(5)))
    assert units.loc[(1, 4), "outgoing_snr"] == pytest.approx(1000)
    assert units["outgoing_mass"][[(0, 1), (1, 1), (1, 0)]].tolist() == pytest.approx(
        [100.0002, 200.0004, 0.0004]
    )
    spreads = run[1][1][0].std(0)[:2]  # units 1 and 4 pass on x₀ and x₁ with equal weights
    assert units["contribution"][[(1, 1), (1, 4)]].tolist() == pytest.approx(
        spreads / spreads.max(), rel=1e-4
    )
    assert run[2].sensitivity([kl - 1, kl + 1]).to_numpy().tolist() == [[2], [0]]


def test_recruitment_reuse_and_capacity(run):
    result = run[2]
    assert result.final()["recruited_by"].dropna().to_dict() == {1: 0, 4: 1}
    assert result.counts()[["active", "recruited", "reused", "free"]].to_numpy().tolist() == [
        [1, 1, 0, 5],
        [2, 1, 1, 4],
    ]


def test_one_learner_cannot_know_the_previous_task(run):
    assert bcl.pruning(run[0][-1]).units["kl_previous"].isna().all()


def test_ablation_keeps_accuracy_longest_in_the_order_of_kl(run):
    history, tasks, result = run
    accuracy = result.ablation.set_index(["order", "kept"])["accuracy"]
    assert accuracy["kl", 2] == pytest.approx(accuracy["kl", 6], abs=0.006)
    assert accuracy["kl", 2] > 0.98 and accuracy["random", 2] < 0.9 and accuracy["kl", 0] < 0.6
    x, y, head = tasks[1]
    assert result.removal["nll"][1] == pytest.approx(
        -float(history[-1].predict(x, head).log_prob(y).mean()), rel=0.1
    )


def test_a_count_that_the_ablation_refutes_says_so(run):
    history, tasks, result = run
    assert "not idle" in bcl.pruning(history, tasks, threshold=100, draws=1).summary
    assert "not idle" not in result.summary


def test_transfer_is_forward_only(run):
    change = run[2].transfer.set_index(["recruited_by", "task"])["accuracy_change"]
    assert max(change[0, 0], change[0, 1], change[1, 1]) < -0.35
    assert abs(change[1, 0]) <= 0.005


def test_the_smaller_network_keeps_every_head(run):
    small = run[2].module()
    for x, y, head in run[1]:
        assert (small(x, head).argmax(1) == y).all() and small.heads[str(head)].in_features == 2


def test_regression_under_a_kronecker_posterior_is_scored_at_the_mode():
    x = torch.randn(60, 2)
    y = x.sum(1)
    model = bcl.from_module(
        nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)), bcl.likelihoods.Gaussian()
    )
    learner = bcl.Learner(model, bcl.Laplace(covariance="kronecker", epochs=30, lr=0.05))
    learner.update(x, y)
    rmse = (learner.predict(x).mean - y).square().mean().sqrt()
    np.testing.assert_allclose(bcl.pruning(learner, [(x, y)]).removal["rmse"], rmse, rtol=1e-4)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inner, self.outer, self.last = (nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        x = self.first(x)
        return self.last(x + self.outer(self.inner(x).relu()).view(-1, 4))


def test_only_layers_whose_units_stay_apart_are_measured():
    x = torch.randn(5, 4)
    assert bcl.pruning(plant(Residual(), {}, x)).layers == ["inner"]
    for net in (nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2)), nn.Linear(4, 2)):
        with pytest.raises(bcl.InputError, match="no hidden layer"):
            bcl.pruning(plant(net, {}, x))


def test_a_module_that_assumes_its_width_is_refused_by_name():
    net = nn.Sequential(nn.Linear(4, 4), nn.Unflatten(1, (4, 1)), nn.Flatten(), nn.Linear(4, 2))
    with pytest.raises(bcl.InputError, match="assumes a width"):
        bcl.pruning(plant(net, killed(net, [(0, 3, [1])]), torch.randn(5, 4))).module()


def test_mistakes_are_named(run):
    history, tasks, result = run
    points = bcl.Learner(history[0].model, bcl.FineTune(epochs=1))
    points.update(*tasks[0])
    for call, message in [
        (lambda: bcl.pruning(points), "FineTune does not give one"),
        (lambda: bcl.pruning([history[1], history[1]]), "snapshot"),
        (lambda: bcl.pruning(history, tasks[:1]), "given for 1"),
        (lambda: bcl.pruning(history, [task[:2] for task in tasks]), "which head"),
        (lambda: bcl.pruning(history, threshold=-1), "threshold"),
        (lambda: result.active(3), "unknown hidden layer"),
    ]:
        with pytest.raises(bcl.InputError, match=message):
            call()
