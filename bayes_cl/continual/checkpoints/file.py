"""Writing and reading a checkpoint: tensors, and a JSON header that says what they are.

docs/checkpoints.md describes the format. A change needs a new `VERSION`, a migration and a fixture.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from bayes_cl.continual.checkpoints import fingerprint
from bayes_cl.continual.checkpoints.migration import migrated
from bayes_cl.continual.encoding import OwnCode, decode, encode
from bayes_cl.continual.history import History
from bayes_cl.continual.prior_scale import with_scale
from bayes_cl.continual.state import State
from bayes_cl.errors import InputError
from bayes_cl.files import write_atomically
from bayes_cl.models import Model
from bayes_cl.models.programs.whole.program import whole_view
from bayes_cl.pasts.coresets import Coreset
from bayes_cl.schemes import Scheme

VERSION = 3
_KEY = "bayes_cl"


def save(
    path: str | os.PathLike[str],
    model: Model,
    scheme: Scheme,
    coreset: Coreset | None,
    seed: int,
    check: bool,
    retractable: int | None,
    state: State,
) -> None:
    tensors: dict[str, Tensor] = {}
    fields = {one.name: getattr(state, one.name) for one in dataclasses.fields(state)} | {
        "history": state.history.to_tensors()
    }
    del fields["spans"]  # they are exact, and could give a row away
    marks = fingerprint.take(model, state.templates, state.spans, state.past.posterior.mean)
    content = {
        "seed": seed,
        "check": check,
        "retractable": retractable,
        "scheme": encode(scheme, tensors, whole=False),  # own code is given again on loading
        "coreset": encode(coreset, tensors, whole=False),
        "state": encode(fields, tensors),
        "model": encode(marks, tensors),
    }
    _write(path, content, tensors)


def load(
    path: str | os.PathLike[str], model: Model, scheme: Scheme | None, coreset: Coreset | None
) -> tuple[Scheme, Coreset | None, int, bool, int | None, State]:
    header, tensors = _read(path)
    tensors = {key: value.to(model.device) for key, value in tensors.items()}
    try:
        if header["version"] < VERSION:
            header, state = migrated(header, tensors, model)
        else:
            fields = decode(header["state"], tensors)
            state = State(**fields | {"history": History.from_tensors(fields["history"])})
    except OwnCode as own:
        raise InputError(f"{path} has only the name of your {own}, not its numbers") from None
    except KeyError as key:  # the checksum of format 1 does not cover the tensors' names
        raise InputError(f"{path} is damaged: it has no tensor {key}") from None
    model = whole_view(model, state.schemas)
    for schema in state.schemas:
        model.recall(schema)
    saved = decode(header["model"], tensors)
    if difference := fingerprint.difference(
        saved, with_scale(model, state.prior_scale), state.templates, state.past.posterior.mean
    ):
        raise InputError(f"{path} was saved for another model: {difference}")
    state = replace(state, spans=fingerprint.spans_of(saved, state.templates))
    state = replace(state, schemas=()).with_templates(model, state.templates)
    settings: dict[str, Any] = {"scheme": scheme, "coreset": coreset}
    for name, given in settings.items():
        try:
            settings[name] = given or decode(header[name], tensors)
        except OwnCode as own:
            message = f"the {name} in {path} uses your own {own}; give it again with {name}="
            raise InputError(message) from None
    scheme, coreset = settings.values()
    assert scheme is not None
    return scheme, coreset, header["seed"], header["check"], header["retractable"], state


def save_value(path: str | os.PathLike[str], value: Any) -> None:
    """Anything that a checkpoint can hold, in a file of the same kind."""
    tensors: dict[str, Tensor] = {}
    _write(path, {"value": encode(value, tensors)}, tensors)


def load_value(path: str | os.PathLike[str]) -> Any:
    header, tensors = _read(path)
    return decode(header["value"], tensors)


def _write(
    path: str | os.PathLike[str], content: dict[str, Any], tensors: dict[str, Tensor]
) -> None:
    header = json.dumps({"version": VERSION, "written_by": version("bayes-cl"), **content})
    metadata = {_KEY: header, "sha256": _checksum(header, tensors, VERSION)}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def _checksum(header: str, tensors: dict[str, Tensor], file_format: int) -> str:
    digest = hashlib.sha256(header.encode())
    for key, tensor in sorted(tensors.items()):
        if file_format > 1:
            digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not os.path.isfile(path):
        raise InputError(f"there is no checkpoint file at {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        header = json.loads(metadata[_KEY])
        file_format = int(header["version"])
    except KeyError:
        raise InputError(f"{path} is a safetensors file, but not a bayes_cl checkpoint") from None
    except (safetensors.SafetensorError, ValueError, TypeError) as error:
        raise InputError(f"{path} is truncated, damaged or not a checkpoint ({error})") from None
    if file_format > VERSION:
        release = header.get("written_by")
        raise InputError(
            f"{path} has format {file_format}, from bayes_cl {release}; upgrade to read it"
        )
    if metadata.get("sha256") != _checksum(metadata[_KEY], tensors, file_format):
        raise InputError(f"{path} is damaged: its checksum does not match its content")
    return header, tensors
