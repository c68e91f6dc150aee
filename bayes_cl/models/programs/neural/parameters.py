"""Which of a program's parameters are Bayesian, and how other values take their place."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bayes_cl.errors import InputError, require_positive, unknown
from bayes_cl.models.networks.layers import Hook, Operation
from bayes_cl.models.networks.priors import falls_under

Patterns = str | Collection[str]


@dataclass(frozen=True)
class Parameters:
    """The arguments of `from_pyro` that have these names."""

    bayesian: tuple[str, ...]
    points: tuple[str, ...]
    prior_scale: float

    @classmethod
    def of(cls, bayesian: Patterns, points: Patterns, prior_scale: float) -> Parameters:
        require_positive(prior_scale=prior_scale or 0)
        return cls(_listed(bayesian), _listed(points), prior_scale)

    def is_bayesian(self, name: str) -> bool:
        return _matches(name, self.bayesian) and not self.is_point(name)

    def is_point(self, name: str) -> bool:
        return _matches(name, self.points)

    def require_matches(
        self, bayesian: Collection[str], points: Collection[str], has_heads: bool
    ) -> None:
        """Each pattern must choose a parameter; or one of each list, if heads have their own."""
        for option, names in {"bayesian": bayesian, "points": points}.items():
            patterns = getattr(self, option)
            idle = [one for one in patterns if not any(falls_under(name, one) for name in names)]
            if idle and not (has_heads and len(idle) < len(patterns)):
                cause = unknown("parameter", idle[0], names or [*bayesian, *points])
                raise InputError(f"{option} matches nothing that it could choose: {cause}")


class Substitute(TorchFunctionMode):
    """Gives torch's functions another value wherever they are handed one of these parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[int, Tensor] = {}  # by the parameter's id

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = {name: self._replaced(value) for name, value in (kwargs or {}).items()}
        return func(*map(self._replaced, args), **named)

    def _replaced(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._replaced, value))
        return self.values.get(id(value), value)


def narrowed(
    dtype: torch.dtype,
    hook: Hook | None,
    operation: Operation,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """A layer, or its hook, with the products in `dtype`."""

    def narrow(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        own_bias = None if bias is None else bias.to(dtype)
        return operation(x.to(dtype), weight.to(dtype), own_bias).to(x.dtype)

    return hook(narrow, x, weight, bias) if hook else narrow(x, weight, bias)


def _listed(patterns: Patterns) -> tuple[str, ...]:
    several = isinstance(patterns, Collection) and not isinstance(patterns, str)
    listed = tuple(patterns) if several else (patterns,)
    for pattern in listed:
        if not isinstance(pattern, str):
            raise InputError(
                "parameters are chosen by the names that pyro.module or pyro.param gives them, "
                f"not by a {type(pattern).__name__}"
            )
    return listed  # type: ignore[return-value]


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(falls_under(name, pattern) for pattern in patterns)
