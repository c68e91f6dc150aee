"""Schemes and coresets as text.

Examples are `laplace:covariance=kronecker,curvature_weight=6`, `k-center:40` and `file.py:Name`.
"""

from __future__ import annotations

import ast
import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from bayes_cl.errors import InputError, unknown
from bayes_cl.experiments.inputs import own_code
from bayes_cl.pasts import coresets
from bayes_cl.schemes import BUILT_IN, Scheme

CORESETS: dict[str, type] = {
    "random": coresets.Random,
    "reservoir": coresets.Reservoir,
    "k-center": coresets.KCenter,
    "weighted": coresets.Weighted,
    "moments": coresets.Moments,
}
_WORDS = {"true": True, "false": False, "none": None}


def parse_scheme(spec: str, settings: Mapping[str, Any] | None = None) -> Scheme:
    """The scheme that `spec` describes, with further `settings`."""
    source, rest = _source(spec, "scheme", BUILT_IN)
    scheme = _make(source, _settings(spec, rest) | dict(settings or {}), spec)
    if not callable(getattr(scheme, "update", None)):
        raise InputError(
            f"{spec} is not a scheme: it has no method update(model, prior, tasks, seed)"
        )
    return scheme


def has_setting(spec: str, key: str) -> bool:
    """Whether the scheme that `spec` describes takes this setting."""
    return _takes(_maker(_source(spec, "scheme", BUILT_IN)[0]), key)


def parse_coreset(spec: str) -> coresets.Coreset | None:
    """`random:40`, `k-center:budget=200,refine=head`, `weighted`, `file.py:select:40` or `none`."""
    if spec.strip().lower() == "none":
        return None
    source, rest = _source(spec, "coreset", CORESETS)
    first = "budget=" if source is coresets.Reservoir else "size="
    settings = _settings(spec, re.sub(r"^(?=[-\d])", first, rest))
    if inspect.isfunction(source):
        source, settings = coresets.Custom, settings | {"selector": source}
    coreset = _make(source, settings, spec)
    if not isinstance(coreset, coresets.Coreset):
        raise InputError(f"{spec} is neither a Coreset nor a function selector(x, y, count)")
    return coreset


def split_arm(spec: str) -> tuple[str, str | None]:
    """`vcl+random:40` → (`vcl`, `random:40`)."""
    scheme, *coreset = re.split(r"\+(?!\d+(?:[,+]|$))", spec, maxsplit=1)  # but not within 1e+3
    return scheme, coreset[0] if coreset else None


def _source(spec: str, kind: str, known: Mapping[str, type]) -> tuple[Any, str]:
    if parts := own_code.split_reference(spec.strip()):
        return own_code.load(parts[0]), parts[1]
    name, _, rest = (part.strip() for part in spec.partition(":"))
    if name.lower() not in known:
        raise unknown(kind, name, known)
    return known[name.lower()], rest


def _settings(spec: str, text: str) -> dict[str, Any]:
    settings = {}
    for item in re.split(r",(?![^\[(]*[\])])", text) if text else ():
        key, _, value = (part.strip() for part in item.partition("="))
        key = key.replace("-", "_")
        if not key or not value:
            raise InputError(
                f"{spec}: settings have the form name:key=value,key=value, and {item!r} does not"
            )
        if key in settings:
            raise InputError(f"{spec}: {key} is given twice")
        try:
            settings[key] = (
                _WORDS[value.lower()] if value.lower() in _WORDS else ast.literal_eval(value)
            )
        except (ValueError, SyntaxError):
            settings[key] = value
    return settings


def _maker(source: Any) -> Callable[..., Any]:
    return source if callable(source) else type(source)


def _takes(maker: Callable[..., Any], key: str) -> bool:
    parameters = inspect.signature(maker).parameters
    return key in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values())


def _make(source: Any, settings: dict[str, Any], spec: str) -> Any:
    """Call a class or a function with the settings, or change them in an instance."""
    maker = _maker(source)
    if maker is not source and not settings:
        return source
    parameters = inspect.signature(maker).parameters
    try:
        for key, value in settings.items():
            if not _takes(maker, key):
                raise unknown("setting", key, parameters)
            default = parameters[key].default if key in parameters else None
            if isinstance(default, bool) and not isinstance(value, bool):
                raise InputError(f"{key} must be true or false, not {value!r}")
            if value is None and isinstance(default, int | float):
                raise InputError(f"{key} needs a number")
            if isinstance(value, str) and key == "scheme":
                settings[key] = parse_scheme(value)
            elif isinstance(value, str) and own_code.split_reference(value):
                settings[key] = own_code.load(value)
        return maker(**settings) if maker is source else dataclasses.replace(source, **settings)
    except Exception as error:
        raise InputError(f"{spec}: {own_code.one_line(error)}") from error
