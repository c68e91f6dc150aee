"""Giving a module its named inputs, and taking its outputs out of whatever it returns."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from bayes_cl.errors import InputError
from bayes_cl.task import Head, Rows


class Caller(nn.Module):
    """rows → outputs, for any module. Parameters keep their names, after "module."."""

    def __init__(self, module: nn.Module, head: Head) -> None:
        super().__init__()
        self.module = module
        self.head = head

    def forward(self, rows: Rows) -> Tensor:
        if self.head is None:
            result = call(self.module, rows)
        else:
            named = {name: values for name, values in rows.items() if name != "x"}
            result = _logits(self.module(rows.get("x"), self.head, **named))
        if not isinstance(result, Tensor):
            fields = f" with {', '.join(result)}" if isinstance(result, Mapping) else ""
            raise InputError(
                f"the module returns a {type(result).__name__}{fields}, "
                "but must return one tensor, or something that has logits"
            )
        return result


def call(module: nn.Module, rows: Rows) -> Any:
    """x comes first and the rest by name. An `nn.Sequential` gives them to its first part."""
    named = {name: values for name, values in rows.items() if name != "x"}
    if named and _is_sequential(module):
        first, *others = cast(nn.Sequential, module)
        result = call(first, rows)
        for part in others:
            result = part(result)
        return _logits(result)
    return _logits(module(rows["x"], **named) if "x" in rows else module(**named))


def required_inputs(module: nn.Module) -> list[str]:
    """The names of the arguments that the module cannot do without."""
    if _is_sequential(module):
        return next(map(required_inputs, module.children()), [])
    if isinstance(module, torch.jit.ScriptModule):  # it has no signature
        return []
    parameters = inspect.signature(module.forward).parameters.values()
    named = (one for one in parameters if one.kind == one.POSITIONAL_OR_KEYWORD)
    return [one.name for one in named if one.default is one.empty]


@contextmanager
def quiet_vmap() -> Iterator[None]:
    """torch warns when it loops over an operation, as for attention, though the result is right."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield


def _is_sequential(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward


def _logits(result: Any) -> Any:
    if isinstance(result, Mapping):
        return result.get("logits", result)
    return getattr(result, "logits", result)
