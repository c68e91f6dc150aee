"""Where Pyro's validation would raise, the log density is −inf.

Validation cannot stay on: it branches on values, which `vmap` forbids, and one impossible draw
would end the run. With it off, a density such as the Exponential's is finite outside its support.
A program may call `log_prob` by hand, and a mixture calls its components'. No handler sees those
calls, so each distribution's `log_prob` is wrapped. The wrappers act only while a program runs.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, wraps
from typing import Any

import pyro
import torch
from pyro.distributions import ExpandedDistribution, MaskedDistribution
from torch import Tensor
from torch.distributions import Distribution, Independent, Normal, constraints

from bayes_cl.models.programs.pyro.distributions import feasible, support
from bayes_cl.randomness import own_turn

LogProb = Callable[..., Tensor]

_OURS: Any = 0  # as the default of `validate_args` it is off, yet is not a user's own False
# These hand the value to another distribution, which is guarded in its turn.
_VIEWS = (Independent, MaskedDistribution, ExpandedDistribution)
_WRAPPED: dict[Any, LogProb] = {}  # by class, its own method


@contextmanager
def impossible_for_invalid() -> Iterator[None]:
    """Afterwards Pyro's setting and torch's are each as they were; the two can differ."""
    default = Distribution._validate_args
    if default is _OURS:
        yield
        return
    with own_turn() as ending:
        if not _WRAPPED:  # once for a whole update, since it takes longer than a run
            ending.enter_context(_wrapping())
        try:
            with pyro.validation_enabled(False):
                Distribution.set_default_validate_args(_OURS)
                yield
        finally:
            Distribution.set_default_validate_args(default)


@contextmanager
def _wrapping() -> Iterator[None]:
    """Each distribution's `log_prob` is guarded, also if its class is defined meanwhile."""
    base: Any = Distribution

    def wrap(kind: Any) -> None:
        if _needs_guard(kind):
            _WRAPPED[kind] = _own(kind)
            kind.log_prob = _guarded(_WRAPPED[kind])

    def on_definition(kind: Any, **options: Any) -> None:
        super(Distribution, kind).__init_subclass__(**options)
        wrap(kind)

    try:
        base.__init_subclass__ = classmethod(on_definition)
        for kind in _kinds():
            wrap(kind)
        yield
    finally:
        methods = _WRAPPED.copy()
        _WRAPPED.clear()
        del base.__init_subclass__
        for kind, method in methods.items():
            kind.log_prob = method


def unchecked_log_prob(fn: Any, value: Tensor) -> Tensor:
    """At a value that is known to be in the support, though rounding might fail the check."""
    if isinstance(fn, Normal):
        return fn.log_prob(value)
    terms = _with_validation(fn, False).log_prob(value)
    return terms if getattr(fn, "_validate_args", False) is False else _where_defined(fn, terms)


@lru_cache(512)
def _guarded(log_prob: LogProb) -> LogProb:
    @wraps(log_prob)
    def guarded(fn: Any, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if fn._validate_args is False or Distribution._validate_args is not _OURS:
            return log_prob(fn, value, *args, **kwargs)
        if fn._validate_args:  # it was made before the run, as a `PyroSample`'s is
            fn = _with_validation(fn, _OURS)
        if isinstance(fn, Normal):
            return log_prob(fn, value, *args, **kwargs)
        possible = support(fn)
        if _is_unbounded(possible):
            return _where_defined(fn, log_prob(fn, value, *args, **kwargs))
        value = torch.as_tensor(value)
        events = len(fn.event_shape)
        outside = _any_along(~possible.check(value), events - possible.event_dim)
        outside = outside & ~_any_along(value.isnan(), events)  # NaN must show as NaN
        safe = feasible(possible, value).to(value.dtype)  # or else the gradient would be NaN
        inside = torch.where(outside[(..., *[None] * events)], safe, value)
        terms = _where_defined(fn, log_prob(fn, inside, *args, **kwargs))
        return torch.where(outside, -math.inf, terms)

    vars(guarded)["guards"] = guarded
    return guarded


def _where_defined(fn: Any, terms: Tensor) -> Tensor:
    """−inf where a parameter is beyond its bounds, as a Poisson's negative rate is."""
    try:
        rules = fn.arg_constraints
    except NotImplementedError:
        return terms
    for name, rule in rules.items():
        parameter = vars(fn).get(name)
        if not isinstance(parameter, Tensor):
            continue
        events = parameter.dim() - len(fn.batch_shape)
        if hasattr(rule, "base_constraint"):
            rule, events = rule.base_constraint, rule.event_dim
        elif events > 0:
            continue
        if hasattr(rule, "lower_bound"):
            beyond = parameter < rule.lower_bound
            if hasattr(rule, "upper_bound"):
                beyond = beyond | (parameter > rule.upper_bound)
            terms = torch.where(_any_along(beyond, events), -math.inf, terms)
    return terms


def _is_unbounded(rule: Any) -> bool:
    while hasattr(rule, "base_constraint"):
        rule = rule.base_constraint
    return rule is constraints.real or constraints.is_dependent(rule)


def _any_along(flags: Tensor, events: int) -> Tensor:
    return flags.flatten(-events).any(-1) if events > 0 else flags


def _with_validation(fn: Any, setting: Any) -> Any:
    fn = copy.copy(fn)
    vars(fn)["_validate_args"] = setting
    return fn


def _kinds() -> set[Any]:
    """Found anew each time, since a user may define more."""
    found: set[Any] = set()
    latest: set[Any] = {Distribution}
    while latest:
        latest = {kind for base in latest for kind in base.__subclasses__()} - found
        found |= latest
    return found


@lru_cache(1024)
def _needs_guard(kind: type) -> bool:
    return "log_prob" in vars(kind) and not issubclass(kind, _VIEWS)


def _own(kind: type) -> LogProb:
    """A wrapper that an interrupt has left in place is not wrapped again."""
    method: Any = vars(kind)["log_prob"]
    own = getattr(method, "__wrapped__", method)
    return own if getattr(method, "guards", None) is method else method
