"""Seeds that leave the user's random number generators as they were, in one thread at a time."""

import functools
import hashlib
import math
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from numpy.random import mtrand
from torch import Tensor

# The generators, Pyro's handlers and a module's swapped-in weights belong to the whole process.
_TURN = threading.RLock()
_ENDINGS: list[ExitStack] = []  # that of the outermost turn, while there is one
_LENT: list[np.random.MT19937] = []  # one for each `seeded` that is open
_KEPT_NORMALS = 2**9, 2**16  # fewer are quick to draw, and more are too many to keep

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@contextmanager
def own_turn() -> Iterator[ExitStack]:
    """Alone, and outside any `torch.inference_mode`, under which gradients are silently zero.

    Turns nest. The stack is closed as the outermost one ends, such as a whole update's.
    """
    with _TURN, torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
        if _ENDINGS:
            yield _ENDINGS[0]
            return
        with ExitStack() as ending:
            try:
                _ENDINGS.append(ending)
                yield ending
            finally:
                _ENDINGS.clear()


def exclusive(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Let no other thread into the library's global state while the function runs."""

    @functools.wraps(function)
    def in_turn(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with _TURN, _turn_if_needed():
            return function(*args, **kwargs)

    return in_turn


def _turn_if_needed() -> AbstractContextManager[Any]:
    """`own_turn`, unless it would add nothing for this thread, which has the lock."""
    return nullcontext() if _ENDINGS and not torch.is_inference_mode_enabled() else own_turn()


def derive_seed(*keys: object) -> int:
    """A 31-bit seed that depends on the keys alone, the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(keys).encode()).digest()[:4], "big") >> 1


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, which Pyro and users' code draw from, and then restore them."""
    with _TURN, _turn_if_needed():
        cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
        cpu, python = torch.default_generator.get_state(), random.getstate()
        # Copying NumPy's state takes longer than all else, so a spare generator takes its place.
        # Only a normal value that the user's has in hand would be lost by that.
        numpy: Any = None if _LENT else np.random.get_state(legacy=False)
        bits = mtrand.get_bit_generator()
        depth = len(_LENT)
        try:
            _LENT.append(_spare(depth))
            mtrand.set_bit_generator(_LENT[-1])
            np.random.seed(seed % 2**32)
            random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if cuda:
                torch.cuda.manual_seed_all(seed)
            yield
        finally:
            del _LENT[depth:]
            mtrand.set_bit_generator(bits)
            if numpy and numpy["has_gauss"]:
                np.random.set_state(numpy)
            random.setstate(python)
            torch.default_generator.set_state(cpu)
            if cuda:
                torch.cuda.set_rng_state_all(cuda)


def normals(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """`torch.randn`, in the dtype and on the device of `like`.

    Each prediction starts from the same seed, so the latest few are kept, by the generator's state.
    """
    if not (like.is_cpu and _KEPT_NORMALS[0] <= math.prod(shape) <= _KEPT_NORMALS[1]):
        return torch.randn(shape, dtype=like.dtype, device=like.device)
    generator = torch.default_generator
    drawn, after = _normals_from(generator.get_state().numpy().tobytes(), shape, like.dtype)
    generator.set_state(after)
    return drawn.clone()


@functools.lru_cache(4)
def _normals_from(
    state: bytes, shape: tuple[int, ...], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return torch.randn(shape, dtype=dtype), torch.default_generator.get_state()


@functools.cache
def _spare(depth: int) -> np.random.MT19937:
    return np.random.MT19937(0)
