"""A learner in one safetensors file: tensors, and a JSON header that says what they are.

docs/checkpoints.md describes the format. Changing it means a new `VERSION`, a migration and a new fixture.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
from importlib.metadata import version
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from bayes_cl.continual import coresets
from bayes_cl.continual.checkpoints import fingerprint
from bayes_cl.continual.state import State
from bayes_cl.errors import InputError
from bayes_cl.files import write_atomically
from bayes_cl.models import Model
from bayes_cl.posteriors import Block, Diagonal, Full, Gaussian, Kronecker, Particles
from bayes_cl.schemes import BUILT_IN, Info, Scheme
from bayes_cl.task import Task

VERSION = 1
_KEY = "bayes_cl"

# The only classes that a file can name.
_CLASSES: dict[str, type] = {
    **BUILT_IN,
    "random": coresets.Random,
    "k-center": coresets.KCenter,
    "state": State,
    "info": Info,
    "task": Task,
    "gaussian": Gaussian,
    "particles": Particles,
    "block": Block,
    "diagonal": Diagonal,
    "kronecker": Kronecker,
    "full": Full,
}
_NAMES = {kind: name for name, kind in _CLASSES.items()}


class _OwnCode(Exception):
    """The file has only the name of a class or function that its user wrote."""


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        tensors[key := str(len(tensors))] = (
            value.detach().cpu().clone(memory_format=torch.contiguous_format)
        )
        return {"tensor": key}
    if type(value) in _NAMES:
        names = (
            ("x", "y", "head")
            if isinstance(value, Task)
            else Block._fields
            if isinstance(value, Block)
            else None
        )
        names = names or [
            field.name for field in dataclasses.fields(value) if field.metadata.get("stored", True)
        ]  # type: ignore[assignment]
        return {
            "class": _NAMES[type(value)],
            "fields": {n: _encode(getattr(value, n), tensors) for n in names or ()},
        }
    if isinstance(value, dict):
        return {"dict": {str(name): _encode(item, tensors) for name, item in value.items()}}
    if isinstance(value, list | tuple):
        items = [_encode(item, tensors) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    return {"own": getattr(value, "__name__", type(value).__name__)}


def _decode(node: Any, tensors: dict[str, Tensor], strict: bool = False) -> Any:
    match node:
        case list():
            return [_decode(item, tensors, strict) for item in node]
        case {"tensor": key}:
            return tensors[key]
        case {"tuple": items}:
            return tuple(_decode(items, tensors, strict))
        case {"dict": items}:
            return {name: _decode(item, tensors, strict) for name, item in items.items()}
        case {"class": name, "fields": fields}:
            return _CLASSES[name](**_decode({"dict": fields}, tensors, strict))
        case {"own": name} if strict:
            raise _OwnCode(name)
        case {"own": name}:
            return name
    return node


def _checksum(header: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for key in sorted(tensors):
        digest.update(
            tensors[key].flatten().view(torch.uint8).numpy().data if tensors[key].numel() else b""
        )
    return digest.hexdigest()


def save(
    path: str | os.PathLike[str],
    model: Model,
    scheme: Scheme,
    coreset: coresets.Coreset | None,
    seed: int,
    state: State,
) -> None:
    tensors: dict[str, Tensor] = {}
    content = {
        "scheme": scheme,
        "coreset": coreset,
        "state": state,
        "model": fingerprint.take(model, state.templates),
    }
    body = {name: _encode(value, tensors) for name, value in content.items()}
    header = json.dumps(
        {"version": VERSION, "written_by": version("bayes-cl"), "seed": seed, **body}
    )
    write_atomically(
        path, safetensors.torch.save(tensors, {_KEY: header, "sha256": _checksum(header, tensors)})
    )


def load(
    path: str | os.PathLike[str],
    model: Model,
    scheme: Scheme | None,
    coreset: coresets.Coreset | None,
) -> tuple[Scheme, coresets.Coreset | None, int, State]:
    header, tensors = _read(path)
    tensors = {key: value.to(model.device) for key, value in tensors.items()}
    state = _decode(header["state"], tensors)
    if difference := fingerprint.difference(
        _decode(header["model"], tensors), model, state.templates
    ):
        raise InputError(f"{path} was saved for another model: {difference}")
    settings: dict[str, Any] = {"scheme": scheme, "coreset": coreset}
    for name, given in settings.items():
        try:
            settings[name] = given or _decode(header[name], tensors, strict=True)
        except _OwnCode as own:
            raise InputError(
                f"the {name} in {path} uses your own {own}; give it again with {name}="
            ) from None
    return settings["scheme"], settings["coreset"], header["seed"], state


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not os.path.isfile(path):
        raise InputError(f"there is no checkpoint file at {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is truncated, damaged or not a checkpoint ({error})") from None
    if _KEY not in metadata:
        raise InputError(f"{path} is a safetensors file, but not a bayes_cl checkpoint")
    if metadata.get("sha256") != _checksum(metadata[_KEY], tensors):
        raise InputError(f"{path} is damaged: its checksum does not match its content")
    header = json.loads(metadata[_KEY])
    if header["version"] > VERSION:
        raise InputError(
            f"{path} has format {header['version']}, from bayes_cl {header['written_by']}; upgrade to read it"
        )
    return header, tensors
