import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyro
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from known import conjugate, learn, linear_module, linear_program, linear_tasks, mlp, moments, same
from torch import nn

import bayes_cl as bcl
from bayes_cl.continual import checkpoints

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.errors.InferenceWarning")
TESTS = Path(__file__).parent.parent

RESUME = """
import sys, torch, bayes_cl as bcl
net = bcl.MultiHead(torch.nn.Linear(3, 4), lambda: torch.nn.Linear(4, 2))
learner = bcl.Learner.load(sys.argv[1], bcl.from_module(net, bcl.likelihoods.Categorical()))
learner.update(torch.linspace(-1, 1, 24).view(8, 3), torch.arange(8) % 2, head=1)
learner.save(sys.argv[1])
"""


def test_going_on_in_a_new_process_equals_the_uninterrupted_run(tmp_path):
    x, y, path = torch.linspace(-1, 1, 24).view(8, 3), torch.arange(8) % 2, tmp_path / "learner"
    model = bcl.from_module(
        bcl.MultiHead(nn.Linear(3, 4), lambda: nn.Linear(4, 2)), bcl.likelihoods.Categorical()
    )
    learner = learn(
        model, bcl.VCL(epochs=5), [(-x, y, 0)], coreset=bcl.coresets.KCenter(budget=4), seed=3
    )
    learner.save(path)
    subprocess.run([sys.executable, "-c", RESUME, path], check=True)
    learner.update(x, y, head=1)
    resumed = bcl.Learner.load(path, model)
    assert same(resumed.posterior, learner.posterior)
    assert resumed.predict(x, 0).probs.equal(learner.predict(x, 0).probs)


@settings(max_examples=25)
@given(
    scheme=st.sampled_from(
        [bcl.Laplace(epochs=1, covariance=kind) for kind in ("diagonal", "kronecker", "full")]
        + [
            bcl.OWM(epochs=1, alpha=(1.0, 2.0)),
            bcl.Joint(epochs=1),
            bcl.SMC(particles=10, moves=1, select="last", epochs=1),
        ]
    ),
    coreset=st.sampled_from(
        [None, bcl.coresets.Random(budget=1), bcl.coresets.KCenter(2, scheme=None, refine="head")]
    ),
    heads=st.lists(st.integers(-3, 3) | st.text("aé\"' =", min_size=1), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    seed=st.integers(0, 2**70),
)
def test_a_round_trip_loses_nothing(tmp_path_factory, scheme, coreset, heads, dtype, seed):
    path = tmp_path_factory.mktemp("checkpoint") / "new folder" / "learner"
    model = bcl.from_module(
        bcl.MultiHead(nn.Linear(2, 2).to(dtype), lambda: nn.Linear(2, 1)),
        bcl.likelihoods.Gaussian(),
    )
    x = torch.randn(5, 2)
    learner = learn(
        model, scheme, [(x, x.sum(1), head) for head in heads], coreset=coreset, seed=seed
    )
    learner.save(path)
    loaded = bcl.Learner.load(path, model)
    assert (loaded.scheme, loaded.coreset, loaded.seed, loaded.heads) == (
        scheme,
        coreset,
        seed,
        learner.heads,
    )
    assert loaded.history == learner.history and same(loaded.carried, learner.carried)
    assert loaded.predict(x, heads[0]).std.equal(learner.predict(x, heads[0]).std)


@pytest.mark.parametrize(
    "name, tolerance", [("laplace", 1e-8), ("owm", 1e-8), ("smc", 0.1), ("diagonal", 1.0)]
)
def test_format_1_still_opens_and_goes_on(name, tolerance):
    """Each fixture has learnt the first two of `linear_tasks()`."""
    learner = bcl.Learner.load(
        TESTS / "fixtures" / f"checkpoint-v1-{name}.safetensors", linear_module()
    )
    assert len(learner.history) == 2
    learner.update(*linear_tasks()[2])
    torch.testing.assert_close(
        moments(learner.posterior)[0], conjugate(linear_tasks())[0], atol=tolerance, rtol=0
    )


@pytest.fixture
def saved(tmp_path):
    learn(linear_module(), bcl.Laplace(), linear_tasks(1)).save(tmp_path / "learner")
    return tmp_path / "learner"


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda content: content[:-9], "truncated"),
        (lambda content: content[:40], "truncated"),
        (lambda content: b"", "truncated"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (lambda content: content.replace(b'"0":{"dtype', b'"+":{"dtype'), "checksum"),
        (lambda content: safetensors.torch.save({"a": torch.ones(1)}), "not a bayes_cl checkpoint"),
    ],
)
def test_a_damaged_file_is_named(saved, spoil, message):
    saved.write_bytes(spoil(saved.read_bytes()))
    with pytest.raises(ValueError, match=message):
        bcl.Learner.load(saved, linear_module())


@pytest.mark.parametrize(
    "other, message",
    [
        (lambda: linear_module(4), "does not take the same data"),
        (
            lambda: bcl.from_module(mlp(3, 2, 1).double(), bcl.likelihoods.Gaussian(0.5)),
            "site 'weight'",
        ),
        (
            lambda: bcl.from_module(nn.Linear(3, 1).double(), bcl.likelihoods.Gaussian(0.5), 3.0),
            "the prior differs",
        ),
        (
            lambda: bcl.from_module(nn.Linear(3, 1).double(), bcl.likelihoods.Gaussian(0.6), 2.0),
            "the likelihood",
        ),
        (lambda: bcl.from_pyro(linear_program), "module model"),
    ],
)
def test_another_models_file_is_refused(saved, other, message):
    with pytest.raises(ValueError, match=f"another model.*{message}"):
        bcl.Learner.load(saved, other())


def test_a_later_format_asks_for_an_upgrade(saved, monkeypatch):
    monkeypatch.setattr(checkpoints.file, "VERSION", 0)
    with pytest.raises(ValueError, match="upgrade"):
        bcl.Learner.load(saved, linear_module())


def test_a_failed_write_leaves_the_old_file_and_no_litter(saved, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        learn(linear_module(), bcl.OWM(), linear_tasks()).save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_a_renamed_tensor_in_format_1_is_damage(tmp_path):
    content = (TESTS / "fixtures" / "checkpoint-v1-laplace.safetensors").read_bytes()
    (tmp_path / "learner").write_bytes(content.replace(b'"0":{"dtype', b'"+":{"dtype'))
    with pytest.raises(bcl.InputError, match="damaged"):
        bcl.Learner.load(tmp_path / "learner", linear_module())


@dataclass(frozen=True, eq=False)
class Tagged(bcl.posteriors.Full):
    tags: dict


@dataclass(frozen=True, eq=False)
class Counted(bcl.posteriors.Gaussian):
    rows: int = 0


@dataclass(frozen=True)
class Counting:
    """Laplace, in classes of its own."""

    tag: object

    def update(self, model, prior, tasks, seed):
        fitted, info = bcl.Laplace().update(model, prior, tasks, seed)
        [(sites, precision)] = fitted.blocks
        block = bcl.posteriors.Block(sites, Tagged(precision.matrix, {3: self.tag}))
        return Counted(fitted.loc, (block,), rows=getattr(prior, "rows", 0) + len(tasks[0])), info


def test_a_users_own_posterior_and_precision_come_back_whole(tmp_path):
    tasks = linear_tasks()
    scheme = Counting(np.arange(3))
    learn(linear_module(), scheme, tasks[:2]).save(tmp_path / "learner")
    loaded = bcl.Learner.load(tmp_path / "learner", linear_module(), scheme)
    assert loaded.carried.blocks[0].precision.tags[3].tolist() == [0, 1, 2]
    loaded.update(*tasks[2])
    assert loaded.carried.rows == sum(len(task[0]) for task in tasks)
    torch.testing.assert_close(moments(loaded.posterior)[0], conjugate(tasks)[0])


def test_what_cannot_come_back_is_refused_before_anything_is_written(saved):
    before = saved.read_bytes()
    with pytest.raises(bcl.InputError, match="cannot hold Generator"):
        learn(linear_module(), Counting(torch.Generator()), linear_tasks(1)).save(saved)
    learner = learn(linear_module(), Counting(None), linear_tasks(1))
    object.__setattr__(learner.carried, "extra", 1)
    with pytest.raises(bcl.InputError, match=r"cannot hold Counted\.extra"):
        learner.save(saved)
    assert saved.read_bytes() == before


def clinics(N, clinic, n_clinics, noise, y=None):
    with pyro.plate("clinics", n_clinics):
        level = pyro.sample("level", pyro.distributions.Normal(0.0, 1.0))
    with pyro.plate("patients", N):
        pyro.sample("obs", pyro.distributions.Normal(level[clinic], noise), obs=y)


def test_format_2_still_opens_and_goes_on():
    """The fixture is Laplace with Random(2), after N=3, clinic=[0, 1, 1] and y=[2, 3, 3] of two."""
    path = TESTS / "fixtures" / "checkpoint-v2-named.safetensors"
    learner = bcl.Learner.load(path, bcl.from_pyro(clinics))
    assert learner.stored == 2
    learner.update(clinic=[2, 0], n_clinics=3, noise=1.0, y=[6.0, 1.0])
    assert learner.posterior.mean["level"].tolist() == pytest.approx([1, 2, 3])


def test_the_usual_network_of_format_2_opens_under_the_prior_that_it_had():
    model = bcl.from_module(mlp(2, 80, 2), bcl.likelihoods.Categorical())
    learner = bcl.Learner.load(TESTS / "fixtures" / "checkpoint-v2-network.safetensors", model)
    assert learner.model.prior_scale == "inverse_fan_in"
    assert learner.predict([[-1.0, -1.0], [1.0, 1.0]]).probs.argmax(1).tolist() == [0, 1]
