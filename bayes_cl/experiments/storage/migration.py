"""Headers of format 1. No other file knows their shapes."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

from bayes_cl.continual.checkpoints import fingerprint
from bayes_cl.experiments.storage.configuration import digest
from bayes_cl.models import Model
from bayes_cl.task import Task

# The first headers lack these settings. Their runs had these values.
_UNRECORDED: dict[str, dict[str, Any]] = {
    "VCL": {"reference": False},
    "Laplace": {"integrate": None},
}


def comparison_header(header: dict[str, Any]) -> dict[str, Any]:
    """In format 2, where a model's densities are a fingerprint, and no part of its settings."""
    if header["format"] > 1:
        return header
    arms = _completed(header["config"]["arms"])
    fingerprints = {}
    for name, arm in arms.items():
        model = arm["model"]
        if densities := model.pop("probe", None):
            fingerprints[name] = {
                "kind": model["kind"],
                "shapes": model["sites"],
                "log_densities": [list(map(float, densities))],
            }
    return header | {"config": header["config"] | {"arms": arms}, "fingerprints": fingerprints}


def audit_identities(
    model: Model, tasks: Sequence[Task], probes: Sequence[Task], config: dict[str, Any]
) -> set[str]:
    """The digests by which format 1 knew this audit. It kept no more of its configuration."""
    data = hashlib.sha256()
    for task in (*tasks, *probes):
        data.update(f"Task({len(task)} rows, head={task.head!r})".encode())
        data.update(task.x.numpy(force=True).tobytes() + task.y.numpy(force=True).tobytes())
        data.update(repr(task.constants.key).encode() if task.constants else b"")
        data.update(b"" if task.weights is None else task.weights.numpy(force=True).tobytes())
    outline = fingerprint.outline(model, [task.template() for task in tasks])
    outline["log_densities"] = [f"{value:.3g}" for row in outline["log_densities"] for value in row]
    return {
        digest([data.hexdigest(), outline, _without(config["arms"], kinds), config["settings"]])
        for kinds in (["Laplace"], ["Laplace", "VCL"])
    }


def _completed(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    fields = {key: _completed(value) for key, value in node.items()}
    return _UNRECORDED.get(str(node.get("class")), {}) | fields


def _without(node: Any, kinds: Sequence[str]) -> Any:
    """Less those of the `_UNRECORDED` settings of these schemes that have their usual values."""
    if isinstance(node, list):
        return [_without(item, kinds) for item in node]
    if not isinstance(node, dict):
        return node
    usual = _UNRECORDED[node["class"]] if node.get("class") in kinds else {}
    return {
        key: _without(value, kinds)
        for key, value in node.items()
        if key not in usual or value != usual[key]
    }
