"""What a function can read besides its arguments: globals, closures, attributes and their items."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Number
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LIBRARIES = {"bayes_cl", "numpy", "pyro", "scipy", "torch", *sys.stdlib_module_names}
_FIXED = (Number, str, bytes, range, slice, type(None), BuiltinFunctionType, CodeType)
_FIXED_IN_LIBRARIES = (np.generic, np.ufunc, torch.dtype, torch.device)
_MOST_VALUES = 256  # watching more would cost as much as a run
_MOST_BYTES = 2**16  # of one array


class _Opaque(Exception):
    """Some value might change unseen."""


class Surroundings:
    """Tells whether any of it has been rebound or written. A tape reads tensors' values itself."""

    def __init__(self) -> None:
        self._readings: list[tuple[Callable[[], Any], Any]] = []
        self._met: dict[int, Any] = {}  # holding a value keeps its id unique

    @classmethod
    def of(cls, value: Any) -> Surroundings | None:
        """None if they cannot all be watched."""
        surroundings = cls()
        try:
            surroundings._watch(lambda: [value, torch.get_default_dtype()], ())
        except (_Opaque, ValueError):  # a closure's cell may be empty
            return None
        return surroundings

    def are_unchanged(self) -> bool:
        return all(read() == before for read, before in self._readings)

    def _watch(self, values: Callable[[], Iterable[Any]], names: tuple[str, ...]) -> None:
        self._note(lambda: [*map(id, values())])
        for value in [*values()]:
            if id(value) not in self._met or isinstance(value, ModuleType):
                self._met[id(value)] = value
                self._enter(value, names)

    def _note(self, read: Callable[[], Any]) -> None:
        self._readings.append((read, read()))
        if len(self._met) + len(self._readings) > _MOST_VALUES:
            raise _Opaque

    def _enter(self, value: Any, names: tuple[str, ...]) -> None:
        """`names` are those that the nearest function uses, as globals or as attributes."""
        if isinstance(value, _FIXED + _FIXED_IN_LIBRARIES) or _is_library_code(value):
            return
        if isinstance(value, Tensor):
            self._note(lambda: (value.data_ptr(), value.shape))
        elif isinstance(value, np.ndarray) and value.nbytes <= _MOST_BYTES:
            self._note(value.tobytes)
        elif isinstance(value, dict):
            self._watch(lambda: [*value, *value.values()], names)
        elif isinstance(value, list | tuple | set | frozenset):
            self._watch(lambda: value, names)
        elif isinstance(value, FunctionType):
            names = _names(value.__code__)
            self._watch(partial(_held, value, names), names)
        elif isinstance(value, ModuleType):
            self._watch(partial(map, vars(value).get, names), names)
        elif isinstance(value, MethodType):
            self._watch(lambda: [value.__self__, value.__func__], names)
        elif isinstance(value, partial):
            self._watch(lambda: [value.func, value.args, value.keywords], names)
        elif isinstance(value, type):
            own_names = [name for name in vars(value) if name == "__call__" or name[:2] != "__"]
            self._watch(lambda: [*value.__bases__, *map(vars(value).get, own_names)], names)
        elif hasattr(value, "__dict__") and not isinstance(value, property | staticmethod):
            self._watch(lambda: [type(value), vars(value)], names)
        else:
            raise _Opaque


def _is_library_code(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES
    is_code = isinstance(value, type) or (isinstance(value, FunctionType) and not value.__closure__)
    return is_code and str(value.__module__).partition(".")[0] in _LIBRARIES


def _held(function: FunctionType, names: tuple[str, ...]) -> list[Any]:
    own = function.__code__, function.__defaults__, function.__kwdefaults__
    closed = [cell.cell_contents for cell in function.__closure__ or ()]
    return [*own, *closed, *map(function.__globals__.get, names)]


def _names(code: CodeType) -> tuple[str, ...]:
    inner = (_names(one) for one in code.co_consts if isinstance(one, CodeType))
    return tuple(dict.fromkeys([*code.co_names, *(name for own in inner for name in own)]))
