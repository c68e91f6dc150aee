"""Values as JSON with their tensors set aside, and back. No file can name any code to run."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayes_cl.continual.track import Track
from bayes_cl.errors import Doubt, InputError
from bayes_cl.labels import Grouping
from bayes_cl.models.networks.priors import Prior
from bayes_cl.models.networks.units import Units
from bayes_cl.models.schema import RowSite, Schema
from bayes_cl.pasts import Carried, Drawn, Kept, Summarised, WeightedRows, coresets
from bayes_cl.pasts.carried import Step
from bayes_cl.pasts.coresets.moments import Scatter
from bayes_cl.pasts.summarised import Summary
from bayes_cl.posteriors import (
    Block,
    Chains,
    Diagonal,
    Filtered,
    Full,
    Gaussian,
    Kronecker,
    Particles,
    Sparse,
    Storable,
)
from bayes_cl.posteriors.hierarchy import Hierarchical, Remembered, Scales
from bayes_cl.schemes import BUILT_IN, Info
from bayes_cl.schemes.base import Check
from bayes_cl.task import Roles, Task

_CLASSES: dict[str, type] = {
    **BUILT_IN,
    "random": coresets.Random,
    "reservoir": coresets.Reservoir,
    "k-center": coresets.KCenter,
    "weighted": coresets.Weighted,
    "moments": coresets.Moments,
    "carried": Carried,
    "drawn": Drawn,
    "step": Step,
    "kept": Kept,
    "weighted rows": WeightedRows,
    "summarised": Summarised,
    "summary": Summary,
    "scatter": Scatter,
    "track": Track,
    "info": Info,
    "doubt": Doubt,
    "check": Check,
    "task": Task,
    "roles": Roles,
    "grouping": Grouping,
    "schema": Schema,
    "row site": RowSite,
    "gaussian": Gaussian,
    "particles": Particles,
    "chains": Chains,
    "filtered": Filtered,
    "block": Block,
    "diagonal": Diagonal,
    "kronecker": Kronecker,
    "full": Full,
    "sparse": Sparse,
    "hierarchical": Hierarchical,
    "remembered": Remembered,
    "scales": Scales,
    "prior": Prior,
    "units": Units,
}
_NAMES = {kind: name for name, kind in _CLASSES.items()}
_PLAIN = {type(None), bool, int, float, str}


class OwnCode(Exception):
    """The file has only the name of a class or function that its user wrote."""


def encode(value: Any, tensors: dict[str, Tensor], whole: bool = True) -> Any:
    """Adds to `tensors`. What cannot come back is refused if `whole`, and else only named."""

    def each(items: Any) -> list[Any]:
        return [one if type(one) in _PLAIN else encode(one, tensors, whole) for one in items]

    def by_name(items: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(items, each(items.values()), strict=True))

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Doubt):
        return {"class": "doubt", "fields": {"text": str(value), **vars(value)}}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": encode(torch.from_numpy(value.copy()), tensors)}
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": key}
    if isinstance(value, Grouping) and value.labels:  # every stored task has them: write them once
        text = json.dumps(value.labels).encode()
        key = f"labels {hashlib.sha256(text).hexdigest()[:16]}"
        tensors[key] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        own = by_name(_fields(value) | {"labels": None})
        return {"class": "grouping", "fields": own | {"labels": {"labels": key}}}
    if type(value) in _NAMES:
        return {"class": _NAMES[type(value)], "fields": by_name(_fields(value))}
    if isinstance(value, Storable) and dataclasses.is_dataclass(value):
        _require_fields_alone(value)
        place = [type(value).__module__, type(value).__qualname__]
        return {"derived": place, "fields": by_name(_fields(value))}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": by_name(value)}
    if isinstance(value, dict):
        return {"pairs": each(value.items())}
    if isinstance(value, list):
        return each(value)
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return {"tuple": each(value)}
    name = getattr(value, "__name__", type(value).__name__)
    if whole:
        raise InputError(
            f"a checkpoint cannot hold {name}, which would be lost; it takes numbers, text, "
            "tensors, lists and dicts, and dataclasses that derive from posteriors.Storable"
        )
    return {"own": name}


def decode(node: Any, tensors: dict[str, Tensor]) -> Any:
    match node:
        case list():
            return [decode(item, tensors) for item in node]
        case {"tensor": key}:
            return tensors[key]
        case {"array": tensor}:
            return decode(tensor, tensors).numpy(force=True)
        case {"labels": key}:
            return tuple(json.loads(tensors[key].numpy(force=True).tobytes()))
        case {"tuple": items}:
            return tuple(decode(items, tensors))
        case {"pairs": items}:
            return dict(decode(items, tensors))
        case {"dict": items}:
            return {name: decode(item, tensors) for name, item in items.items()}
        case {"class": name, "fields": fields}:
            return _CLASSES[name](**decode({"dict": fields}, tensors))
        case {"derived": [module, name], "fields": fields}:
            return _derived(module, name)(**decode({"dict": fields}, tensors))
        case {"own": name}:
            raise OwnCode(name)
    return node


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, Task):
        return value.fields()
    if isinstance(value, Block):
        return value._asdict()
    kind: Any = type(value)
    return {name: getattr(value, name) for name in _stored(kind)}


@cache
def _stored(kind: Any) -> list[str]:
    own = dataclasses.fields(kind)
    return [field.name for field in own if field.init and field.metadata.get("stored", True)]


def _require_fields_alone(value: Any) -> None:
    """All that the value holds must come back through its constructor."""
    kind = type(value)
    restored = {field.name for field in dataclasses.fields(value) if field.init}
    for name in getattr(value, "__dict__", {}).keys() - restored:
        if not isinstance(getattr(kind, name, None), cached_property):
            raise InputError(
                f"a checkpoint cannot hold {kind.__name__}.{name}, which would be lost; "
                "make it a field that the dataclass's constructor takes, or a cached_property"
            )


def _derived(module: str, name: str) -> type:
    """A script's classes change their module when it is imported, so a lone namesake will do."""
    namesakes = Storable.defined.get(name, {})
    if module in namesakes:
        return namesakes[module]
    if len(namesakes) != 1:
        raise InputError(f"the checkpoint holds a {name}; import it from {module} before loading")
    return next(iter(namesakes.values()))
