"""Compiled code kept between processes, by JAX's own cache in a folder of ours.

JAX names an entry by the traced computation, its own version and the processor, so an edited
program never meets old code. Its cache is one setting for the whole process, so ours is set only
while one of our functions compiles.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from bayes_cl.files import cache_folder
from bayes_cl.randomness import exclusive

_SETTINGS = {
    "jax_compilation_cache_max_size": 2**26,  # bytes. A bound also makes processes take turns.
    "jax_persistent_cache_min_compile_time_secs": 0.0,
    "jax_raise_persistent_cache_errors": True,
}


@exclusive
def compiled(lowered: Any) -> Any:
    """`lowered.compile()`, from the cache if it is there. A fault of the cache only costs time."""
    if (folder := _folder()) is None:
        return lowered.compile()
    try:
        with _caching_in(folder):
            return lowered.compile()
    except TimeoutError:  # another process has the lock
        return lowered.compile()
    except Exception:
        result = lowered.compile()  # which raises, unless the cache was at fault
        _empty(folder)  # JAX never replaces an entry that a killed process left half written
        return result


def _folder() -> Path | None:
    """None if the user has a cache, or wants none, or if the folder is not the user's alone.

    Entries are run as code, and hold the arrays that a program closes over.
    """
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:
        return None
    try:
        folder = cache_folder() / "compiled"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):  # there may be no home, or it may be read-only
        return None
    private = os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o077)
    return folder if private else None


@contextmanager
def _caching_in(folder: Path) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(compilation_cache.reset_cache)
        for name, value in (_SETTINGS | {"jax_compilation_cache_dir": str(folder)}).items():
            undo.callback(jax.config.update, name, getattr(jax.config, name))
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        yield


def _empty(folder: Path) -> None:
    for entry in folder.glob("[!.]*"):  # not the lock
        with suppress(OSError):
            entry.unlink()
