"""Compiled code: kept between processes, dropped once outgrown, and free of changing floats."""

import gc
import os
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import torch
from jax.experimental.compilation_cache import compilation_cache
from scipy import stats

import bayes_cl as bcl
from bayes_cl.models.programs.call import Call, Signature
from bayes_cl.models.programs.numpyro import bridge, code_cache
from bayes_cl.models.programs.numpyro.bridge import Compiler
from bayes_cl.models.tasks import read_batches
from bayes_cl.posteriors import Gaussian

X = torch.arange(3.0)
SIGNATURE = Signature(lambda y: None)


def call_of(size):
    return Call(SIGNATURE, None, (), {}, shapes=(("a", (size,)),))


def in_new_compiler(factor=2.0):
    """As in a new process, nothing in memory knows the function."""
    return Compiler().call(lambda call, x: factor * jnp.cumsum(x), (call_of(1),), X.dtype, X)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    names = ("jax_compilation_cache_dir", "jax_enable_compilation_cache")
    before = {name: getattr(jax.config, name) for name in names}
    jax.config.update("jax_compilation_cache_dir", None)
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()
    yield tmp_path / "bayes_cl" / "compiled"
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@pytest.fixture
def hits():
    events = []

    def listen(event, **details):
        events.extend([event] * event.endswith("cache_hits"))

    jax.monitoring.register_event_listener(listen)
    yield events
    jax.monitoring.unregister_event_listener(listen)


def entries(folder):
    return sorted(folder.glob("*-cache"))


def test_code_is_found_again_but_not_for_an_edited_function(folder, hits):
    assert in_new_compiler().tolist() == [0, 2, 6]
    assert not hits
    assert in_new_compiler().tolist() == [0, 2, 6]
    assert len(hits) == 1
    assert in_new_compiler(3.0).tolist() == [0, 3, 9]
    assert len(hits) == 1


def test_the_users_settings_and_own_functions_are_left_alone(folder):
    before = dict(jax.config.values)
    in_new_compiler()
    assert dict(jax.config.values) == before
    ours = entries(folder)
    jax.jit(lambda value: value * 17)(1)
    assert entries(folder) == ours != []


@pytest.mark.parametrize("setting", ["jax_compilation_cache_dir", "jax_enable_compilation_cache"])
def test_a_user_may_have_their_own_cache_or_none(folder, tmp_path, setting):
    jax.config.update(setting, str(tmp_path / "own") if setting.endswith("dir") else False)
    assert in_new_compiler().tolist() == [0, 2, 6]
    assert not folder.exists()


@pytest.mark.skipif(os.name != "posix", reason="modes are POSIX's")
def test_the_folder_is_private_or_else_not_used(folder, hits):
    in_new_compiler()
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    assert in_new_compiler().tolist() == [0, 2, 6]
    assert not hits


@pytest.mark.filterwarnings("error")
def test_a_half_written_entry_is_replaced(folder, hits):
    in_new_compiler()
    [entry] = entries(folder)
    entry.write_bytes(entry.read_bytes()[:100])
    assert [in_new_compiler().tolist() for _ in range(3)] == [[0, 2, 6]] * 3
    assert len(hits) == 1


@pytest.mark.filterwarnings("error")
def test_a_folder_that_cannot_be_made_only_costs_time(folder):
    folder.parent.write_text("a file")
    assert in_new_compiler().tolist() == [0, 2, 6]


def test_the_oldest_entries_make_room(folder, monkeypatch):
    in_new_compiler()
    [oldest] = entries(folder)
    room = int(2.5 * oldest.stat().st_size)
    monkeypatch.setitem(code_cache._SETTINGS, "jax_compilation_cache_max_size", room)
    for factor in (3.0, 4.0):
        in_new_compiler(factor)
    assert len(entries(folder)) == 2
    assert not oldest.exists()


def test_code_for_outgrown_sizes_is_freed(monkeypatch):
    made = []

    def compiled(lowered):
        code = lowered.compile()
        made.append(weakref.ref(code))
        return code

    def double(call, x):
        return 2 * x

    monkeypatch.setattr(bridge, "compiled", compiled)
    compiler = Compiler()
    for size in (1, 2, 1, 3, 4, 5, 4, 3):
        compiler.call(double, (call_of(size),), X.dtype, torch.ones(size))
    gc.collect()
    assert [code() is not None for code in made] == [False, False, True, True, True]


def noisy_mean(y, noise):
    mu = numpyro.sample("mu", dist.Normal(0, 2))
    numpyro.sample("obs", dist.Normal(mu, noise), obs=y)


def branching(y, noise):
    noisy_mean(y, noise if noise > 0 else 1.0)


def asking(y, noise):
    noisy_mean(y, noise if isinstance(noise, float) else 7.0)


BATCHES = [
    {"y": np.random.default_rng(size).normal(1, 1, size), "noise": noise}
    for size, noise in [(5, 0.5), (3, 2.0), (14, 1.25), (4, 0.5)]
]


@pytest.mark.parametrize("program", [noisy_mean, branching, asking])
def test_each_row_meets_its_own_float_constant(program):
    model = bcl.from_numpyro(program)
    tasks = read_batches(model, [*BATCHES[:3], BATCHES[3] | {"y": np.linspace(0, 1, 70)}])
    mu = torch.tensor([[0.3]], dtype=torch.float64)
    expected = stats.norm.logpdf(0.3, 0, 2)
    expected += sum(
        stats.norm.logpdf(one.rows["y"], 0.3, one.constants["noise"]).sum() for one in tasks
    )
    assert float(bcl.Target(model, Gaussian(), tasks).log_prob(mu)) == pytest.approx(
        expected, 1e-12
    )
    terms = model.log_likelihood({"mu": mu[0]}, tasks[1])[0]
    assert np.allclose(terms, stats.norm.logpdf(BATCHES[1]["y"], 0.3, 2.0), rtol=1e-12)


@pytest.mark.parametrize("scheme", [bcl.Laplace(), bcl.VCL()], ids=["Laplace", "VCL"])
def test_a_float_that_changes_compiles_nothing(scheme, monkeypatch):
    learner = bcl.Learner(bcl.from_numpyro(noisy_mean), scheme)
    for place, batch in enumerate(BATCHES):
        learner.update(batch)
        noise = learner.predict(noise=3.0 + place).noise_variance
        assert noise.tolist() == pytest.approx([(3.0 + place) ** 2])
        if place == 1:
            monkeypatch.setattr(bridge, "compiled", None)
    precision = 1 / 4 + sum(len(one["y"]) / one["noise"] ** 2 for one in BATCHES)
    mean = sum(one["y"].sum() / one["noise"] ** 2 for one in BATCHES) / precision
    assert float(learner.posterior.mean["mu"]) == pytest.approx(mean, abs=0.1 / precision**0.5)
    with pytest.raises(bcl.InputError, match="scale"):
        learner.update(BATCHES[0] | {"noise": -1.0})
