"""Why a program cannot be read row by row, and what went wrong in it, in the user's own terms."""

from __future__ import annotations

import linecache
import math
import re
import traceback
from pathlib import Path
from types import FrameType

from bayes_cl.errors import InputError

REMEDY = (
    "The updates of bcl.Learner(model), NUTS() and SMC() can do without independent rows: with no "
    "coreset and no forgetting, they keep all the rows in order, and fit them together"
)
SEVERAL_SETS = "the arrays are several sets of rows"
_LIBRARIES = {"bayes_cl", "jax", "jaxlib", "numpyro", "pyro", "torch", "numpy", "scipy", "flax"}
_PLUMBING = {"contextlib", "functools", "typing", "abc"}
_TRACED = {  # by the name of JAX's error
    "TracerArrayConversionError": "NumPy is given an array that JAX traces; use jax.numpy there",
    "TracerBoolConversionError": "it branches on a value that JAX traces; use jnp.where or cond",
    "TracerIntegerConversionError": "a value that JAX traces is used as one of Python's integers",
    "NonConcreteBooleanIndexError": "it selects by a mask that JAX traces; use jnp.where",
    "ConcretizationTypeError": "a size or a number is taken from a value that JAX traces",
}
_TRACER = re.compile(r"\w*Tracer?d?[<(]+~?(\w+\[[\d,]*\])[^\s,]*")
_LONGEST = 300  # characters of an engine's message


class Unstructured(InputError):
    """The program lacks the structure that lets its rows be cut, dropped or reordered."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(cause, advice)
        self.cause = cause

    def __str__(self) -> str:
        return ". ".join(filter(None, [*self.args, REMEDY]))


class NoFilter(InputError):
    """No filter fits the program. The message says why, unless it has no loop at all."""


def is_about_tracing(error: BaseException) -> bool:
    return type(error).__name__ in _TRACED


def own_line(error: BaseException) -> str:
    """Such as " at models.py:12 (`n = len(group)`)": the last line of the user's that ran."""
    if not (frames := _own_frames(error)):
        return ""
    frame, number = frames[-1]
    code = linecache.getline(frame.f_code.co_filename, number).strip()
    return f" at {Path(frame.f_code.co_filename).name}:{number}" + (f" (`{code}`)" if code else "")


def cause(error: BaseException) -> str:
    """In one line, with no tracer in it."""
    kind = type(error).__name__
    if kind in _TRACED:
        return _TRACED[kind]
    text = str(error).strip() or traceback.extract_tb(error.__traceback__)[-1].line or ""
    text = " ".join(_TRACER.sub(r"\1", text.split("\n\n")[0]).split())
    return f"{kind}: {text[:_LONGEST]}{'…' * (len(text) > _LONGEST)}"


def progress(error: BaseException) -> float:
    """How far the program came: the line of its outermost function, or else past its end."""
    return next((number for _, number in _own_frames(error)), math.inf)


def _own_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    return [
        (frame, number)
        for frame, number in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES | _PLUMBING
    ]
