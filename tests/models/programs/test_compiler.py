"""Compiled code: kept between processes, and dropped once its sizes are outgrown."""

import gc
import os
import weakref

import jax
import jax.numpy as jnp
import pytest
import torch
from jax.experimental.compilation_cache import compilation_cache

from bayes_cl.models.programs.call import Call, Signature
from bayes_cl.models.programs.numpyro import bridge, code_cache
from bayes_cl.models.programs.numpyro.bridge import Compiler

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
