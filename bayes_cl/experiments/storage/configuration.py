"""An experiment in plain values: enough to read what was run, and to tell it from any other."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import inspect
import json
import math
import platform
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bayes_cl.continual import spans
from bayes_cl.continual.checkpoints import fingerprint
from bayes_cl.data import Stream
from bayes_cl.errors import InputError
from bayes_cl.experiments.inputs import own_code
from bayes_cl.experiments.inputs.named_data import NamedTask
from bayes_cl.experiments.inputs.networks import Network
from bayes_cl.models import Model
from bayes_cl.models.base import one_draw
from bayes_cl.models.tasks import prepare_like, widened
from bayes_cl.posteriors import Gaussian
from bayes_cl.randomness import seeded
from bayes_cl.schemes import VCL
from bayes_cl.schemes.vcl.underfitting import MOST_ROWS
from bayes_cl.task import Head, Task, groupings_of

_LIBRARIES = ("bayes-cl", "torch", "pyro-ppl", "numpyro", "jax", "numpy", "pandas", "scikit-learn")


def versions() -> dict[str, str]:
    found = {name: version(name) for name in _LIBRARIES}
    return found | {"python": platform.python_version(), "platform": platform.platform()}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def describe_stream(stream: Stream) -> dict[str, Any]:
    views = [view for task in stream for view in (task.train, task.test)]
    parts = [getattr(view, field.name) for view in views for field in dataclasses.fields(view)]
    distinct = {id(part): part for part in parts}  # the tasks share their data, which is read once
    described = {key: describe(part) for key, part in distinct.items()}
    named = [task for task in stream if isinstance(task, NamedTask)]
    batches = [task.batch for task in named]
    constants = [describe(batch.constants) for batch in batches]
    constants += [one.labels for one in groupings_of(batches) if one.labels]
    constants += [digest(_cells(task.given)) for task in named if task.given is not None]
    constants += [] if stream.ood is None else [describe(stream.ood)]
    return {
        "name": stream.name,
        "scenario": stream.scenario,
        "kind": stream.kind,
        "tasks": [task.name for task in stream],
        "rows": [[len(task.train), len(task.test)] for task in stream],
        "digest": digest([described[id(part)] for part in parts] + constants),
        "notes": list(stream.notes),
    }


def _cells(value: Any) -> Any:
    """Data as a user gave them, in JSON's terms."""
    if isinstance(value, Mapping):
        return {str(name): _cells(item) for name, item in value.items()}
    if isinstance(value, Tensor) or not hasattr(value, "__array__"):
        return describe(value)
    return np.asarray(value).astype(str).tolist()


@dataclasses.dataclass(eq=False)
class ModelOnData:
    """A model, with a function that gives its prepared tasks: what a fingerprint is taken of."""

    model: Model
    tasks: Callable[[], Iterable[Task]]

    @functools.cached_property
    def fingerprint(self) -> dict[str, Any]:
        _, templates, found = self._read
        return fingerprint.take(self.model, templates, found, {})

    def difference(self, saved: dict[str, Any]) -> str | None:
        first, templates, _ = self._read
        # A fingerprint with no surveys was taken on the first task alone.
        return fingerprint.difference(
            saved, self.model, templates if "surveys" in saved else [first], {}
        )

    @functools.cached_property
    def _read(self) -> tuple[Task, list[Task], spans.Spans]:
        """The first template, each head's widest, and the spans. One task is in memory at once."""
        found: spans.Spans = {}
        by_head: dict[Head, list[Task]] = {}
        with seeded(0):
            for task in self.tasks():
                found = spans.spanning(found, [task])
                by_head.setdefault(task.head, []).append(task.template())
            widest = [widened(self.model, own)[-1] for own in by_head.values()]
        return next(iter(by_head.values()))[0], widest, found


def describe_model(source: Any, model: Model, stream: Stream) -> dict[str, Any]:
    """Also tries the model on the first task, so that a misfit is refused before any training."""
    if source is None or isinstance(source, Network):
        return {"hidden": (source or Network()).widths(stream), **describe(model.describe())}
    try:
        with seeded(0):
            rows = prepare_like(model, stream[0].data, None)
            template = rows.template()
            sites = fingerprint.outline(model, [template])["shapes"]
            theta = one_draw(model.initial(Gaussian(), [template]))
            predicts = not rows.roles.dependence
            classifies = predicts and model.moments(theta, template).probs is not None
    except Exception as error:
        raise InputError(
            f"the model does not fit {stream.name}: {own_code.one_line(error)}"
        ) from error
    # Counts, say, would have been renumbered as labels.
    if stream.kind == "classification" and not classifies and len(rows.outcomes) == 1:
        raise InputError(
            "the target was read as classes, but the model gives no class probabilities; "
            "for a table of numbers or counts, use --kind regression --no-scale"
        )
    return {"source": describe(source), **describe(model.describe()), "sites": sites}


def as_run(scheme: Any, model: Model, tasks: Iterable[Task], fewest_rows: int) -> Any:
    """With any `kl_weight` that it is sure to take, since naming that makes no other run."""
    if not isinstance(scheme, VCL) or scheme.kl_weight is not None:
        return scheme
    if fewest_rows <= MOST_ROWS and model.network and not model.is_small([next(iter(tasks))]):
        return scheme
    return dataclasses.replace(scheme, kl_weight=1.0)


def describe(value: Any, depth: int = 6) -> Any:
    """Any value in JSON's terms.

    Code is known by its name and a digest of its source, and an array by its digest.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, Tensor | np.ndarray):
        data = (
            torch.as_tensor(value).detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        )
        return f"array{list(value.shape)} {hashlib.sha256(data.data).hexdigest()[:12]}"
    if inspect.isclass(value) or inspect.isroutine(value):
        return _code(value)
    if depth == 0 or isinstance(value, Model | nn.Module):
        return _code(type(value))
    if isinstance(value, Mapping):
        return {str(key): describe(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [describe(item, depth - 1) for item in value]
    if isinstance(value, functools.partial):
        return describe({"function": value.func, "arguments": value.args, **value.keywords}, depth)
    names: Iterable[str] = [
        name for name in getattr(value, "__dict__", ()) if not name.startswith("_")
    ]
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    return describe({"class": type(value)} | {name: getattr(value, name) for name in names}, depth)


def _code(value: Any) -> str:
    module = str(value.__module__)
    name = value.__qualname__
    if module.startswith(own_code.PREFIX):
        return f"{name} {module.removeprefix(own_code.PREFIX)}"
    if module.partition(".")[0] in ("bayes_cl", "torch", "pyro", "numpyro"):
        return name
    try:
        return f"{name} {digest(inspect.getsource(value))}"
    except (OSError, TypeError):  # typed at a prompt
        return name
