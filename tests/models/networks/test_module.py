import contextlib
import copy
import cProfile
import itertools

import pyro
import pytest
import torch
from known import learn, linear_module, linear_tasks, mlp, prepared
from torch import nn
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.models.networks.likelihoods import Categorical


def normalised():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))


def test_every_parameter_and_buffer_is_bayesian_or_frozen():
    net = normalised()
    inventory = bcl.from_module(net, Categorical(), select=["0", "3.bias"]).inventory()
    assert set(inventory) == set(net.state_dict())
    assert [name for name, role in inventory.items() if role == "bayesian"] == [
        "0.weight",
        "0.bias",
        "3.bias",
    ]
    assert inventory["1.running_mean"] == "frozen"


@pytest.mark.parametrize(
    "select, sites",
    [
        ("last", ["3.weight", "3.bias"]),
        ("*.bias", ["0.bias", "1.bias", "3.bias"]),
        (lambda n: n == "0.bias", ["0.bias"]),
    ],
)
def test_select(select, sites):
    assert list(bcl.from_module(normalised(), Categorical(), select=select).weights(None)) == sites


@pytest.mark.parametrize("select", ["3.wieght", ["0", "9"], lambda name: False, []])
def test_a_selector_that_matches_nothing_raises(select):
    with pytest.raises(ValueError, match="select matches"):
        bcl.from_module(normalised(), Categorical(), select=select)


def test_the_users_module_and_the_frozen_statistics_stay_as_they_were():
    net = normalised()
    before, model = copy.deepcopy(net.state_dict()), bcl.from_module(net, Categorical())
    learn(model, bcl.Laplace(epochs=3), [(torch.randn(30, 3) + 5, torch.randint(2, (30,)))])
    assert net.training and all(
        parameter.requires_grad and parameter.grad is None for parameter in net.parameters()
    )
    assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert_close(model.module.state_dict(), before, rtol=0, atol=0)


def test_batch_statistics_are_refused():
    with pytest.raises(ValueError, match="BatchNorm '1'"):
        bcl.from_module(
            nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, track_running_stats=False)),
            Categorical(),
        )


def test_the_model_is_a_pyro_program_with_the_same_density():
    model = bcl.from_module(mlp(3, 4, 1), bcl.likelihoods.Gaussian(), prior_scale="fan_in")
    task = prepared(model, torch.randn(6, 3), torch.randn(6))
    trace = pyro.poutine.trace(model).get_trace(task.x, task.y)
    theta = {name: trace.nodes[name]["value"][None] for name in model.layout([task])}
    theta["noise_scale"] = log_noise = theta["noise_scale"].log()
    ours = (
        model.log_prior(theta, [task], theta) + model.log_likelihood(theta, task).sum() - log_noise
    )
    assert_close(ours[0], trace.log_prob_sum(), rtol=1e-4, atol=1e-4)
    assert pyro.infer.Predictive(model, num_samples=3)(task.x)["y"].shape == (3, 6, 1)


def test_heads_may_differ_in_size_and_an_old_head_is_left_alone():
    net = bcl.MultiHead(nn.Linear(3, 4), lambda head: nn.Linear(4, {"a": 2, "b": 5}[head]))
    learner, x = (
        bcl.Learner(bcl.from_module(net, Categorical()), bcl.Laplace(epochs=2)),
        torch.randn(20, 3),
    )
    learner.update(x, torch.randint(2, (20,)), head="a")
    first = learner.posterior.loc["heads.a.weight"]
    learner.update(x, torch.randint(5, (20,)), head="b")
    assert learner.posterior.loc["heads.a.weight"].equal(first)
    assert [learner.predict(x, head).probs.shape[1] for head in "ab"] == [2, 5]
    assert len(net.heads) == 0
    with pytest.raises(ValueError, match="unknown head 'c'"):
        learner.update(x, torch.zeros(20), head="c")


def test_integer_inputs_are_indices_only_where_they_must_be():
    x, y = torch.randint(5, (20, 3)), torch.randint(2, (20,))
    embedding = nn.Sequential(nn.Embedding(5, 2), nn.Flatten(), nn.Linear(6, 2))
    for net, dtype in ((embedding, torch.long), (nn.Linear(3, 2), torch.float32)):
        learner = learn(bcl.from_module(net, Categorical()), bcl.Laplace(epochs=2), [(x, y)])
        assert learner.template().x.dtype == dtype
        assert learner.predict(x).probs.shape == (20, 2)


def test_work_follows_the_modules_dtype():
    ((x, y),) = linear_tasks(1)
    assert (
        learn(linear_module(), bcl.Laplace(), [(x.float(), y.float())])
        .predict(x.float())
        .mean.dtype
        == torch.float64
    )
    single = bcl.from_module(nn.Linear(3, 1), bcl.likelihoods.Gaussian(1.0))
    assert (
        learn(single, bcl.Laplace(), [(x.numpy(), y.numpy())]).sample(2)["weight"].dtype
        == torch.float32
    )


def test_an_update_does_little_for_each_head_that_it_does_not_touch():
    net = bcl.MultiHead(nn.Identity(), lambda: nn.Linear(3, 1))
    learner = bcl.Learner(bcl.from_module(net, bcl.likelihoods.Gaussian(0.1)), bcl.OWM())
    x = torch.randn(4, 3)
    calls = {}
    for head in range(60):
        with cProfile.Profile() if head in (9, 59) else contextlib.nullcontext() as profile:
            learner.update(x, x.sum(1), head)
        if profile:
            calls[head] = sum(entry.callcount for entry in profile.getstats())
    assert calls[59] < 1.15 * calls[9]


@pytest.mark.parametrize("swaps", range(4))
def test_an_interrupt_between_two_swaps_of_weights_harms_nothing(swaps, monkeypatch, tmp_path):
    x, y = torch.randn(20, 2), torch.arange(20) % 2
    learner = bcl.Learner(bcl.from_module(nn.Linear(2, 2), Categorical()), bcl.Laplace())
    learner.update(x, y)
    own = dict(learner.model.module.named_parameters())
    accessor = torch.nn.utils._named_member_accessor
    swap, done = accessor.swap_tensor, itertools.count()

    def interrupted(*args, **kwargs):
        previous = swap(*args, **kwargs)
        if next(done) == swaps:
            raise KeyboardInterrupt
        return previous

    monkeypatch.setattr(accessor, "swap_tensor", interrupted)
    with pytest.raises(KeyboardInterrupt):
        learner.update(x, y)
    assert all(value is own[name] for name, value in learner.model.module.named_parameters())
    learner.save(tmp_path / "learner.safetensors")
    learner.update(x, y)
    assert len(learner.history) == 2
