"""Opening the checkpoints of formats 1 and 2. No other code knows their shapes.

Their state had no `Past`: rows lay in `memory` and inside particles, a weighted coreset's posterior
in `fitted`, and the check's anchors in each entry of the history. A program's rows were named x
and y if they had been given by position.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor

from bayes_cl.continual.checkpoints import fingerprint
from bayes_cl.continual.encoding import decode
from bayes_cl.continual.history import History
from bayes_cl.continual.state import State
from bayes_cl.errors import InputError, warn
from bayes_cl.models import Model
from bayes_cl.models.base import one_draw
from bayes_cl.models.programs.evaluation import Evaluation
from bayes_cl.models.programs.program import Program
from bayes_cl.models.schema import Schema
from bayes_cl.models.tasks import with_own_names
from bayes_cl.pasts import Carried, Drawn, Kept, Past, WeightedRows
from bayes_cl.posteriors import Gaussian
from bayes_cl.randomness import derive_seed
from bayes_cl.schemes import Info
from bayes_cl.task import Task, merge_by_head

Node = dict[str, Any]  # encoded


def migrated(header: Node, tensors: dict[str, Tensor], model: Model) -> tuple[Node, State]:
    """The header with all of today's settings, and the state."""
    fields = dict(header["state"]["fields"])
    fields["history"] = _own_as_text(fields["history"])
    anchors = {}
    for info in fields["history"]["tuple"]:
        if check := info["fields"].get("check"):
            anchors = decode(check["fields"].pop("past"), tensors)
    inside = {"dict": _take_rows(fields["carried"])}
    if fields.get("fitted"):
        _take_rows(fields["fitted"])
    old = decode({"dict": fields}, tensors) | decode(inside, tensors)
    for name in ("templates", "memory"):
        old[name] = tuple(with_own_names(model, task) for task in old[name])
    old["data"] = [
        with_own_names(model, task).weighted(power) for task, power in old.get("data", ())
    ]
    state = State(
        _past(old, anchors),
        tuple(map(_schema, old["templates"])),
        History.of([*map(_marked, old["history"], count())]),
        old["method"],
        old.get("prior_scale") or _usual_networks_scale(header, model, old["templates"]),
        old.get("points", {}),
    )
    if any(_scales_discrete_latents(model, template) for template in old["templates"]):
        header = header | {"model": _with_priors_alone(header["model"])}
        warn(
            "an earlier release learnt this checkpoint, and summed out a discrete latent under a "
            "scale wrongly; its posterior has that error, so learn the stream again"
        )
    return {"check": True, "retractable": None} | header, state


def _usual_networks_scale(header: Node, model: Model, templates: Sequence[Task]) -> str | None:
    """`Network` with no prior had "inverse_fan_in", where any other module had N(0, 1)."""
    if not (model.network and model.network.prior.is_open):
        return None
    outline = decode(header["model"], {}) | {"surveys": ()}  # they are slow, and show no prior

    def has_prior(one: Model) -> bool:
        return fingerprint.difference(outline, one, templates, {}) != fingerprint.PRIOR

    narrow = model.network.with_prior_scale("inverse_fan_in")
    return "inverse_fan_in" if not has_prior(model) and has_prior(narrow) else None


def _marked(info: Info, number: int) -> Info:
    """The same each time that the file is opened, and otherwise as good as random."""
    return replace(info, mark=derive_seed(number, info.seconds, info.evidence))


def _scales_discrete_latents(model: Model, template: Task) -> bool:
    with suppress(InputError):  # the fingerprint will say that it is another model
        if isinstance(model, Program) and model.schema([template]).discrete:
            own = model.structure(template)
            point = one_draw(own.trial_point())
            return bool((own.runner.each(_power, own.call, point, template.rows, 1) != 1).any())
    return False


def _power(evaluation: Evaluation) -> Any:
    return evaluation.first.zeros(()) + evaluation.power()


def _with_priors_alone(fingerprint: Node) -> Node:
    """Its rows' log densities, which come after the prior's, are then not compared."""
    fields = fingerprint["dict"]
    densities = [[prior, *[math.nan] * len(rows)] for prior, *rows in fields["log_densities"]]
    return {"dict": fields | {"log_densities": densities}}


def _schema(template: Task) -> Schema:
    """Only the roles and the dtypes were kept. The model finds the rest from them."""
    return Schema(template.replace(roles=replace(template.roles, seen=1, checked=1)))


def _past(old: dict[str, Any], anchors: dict[str, list[list[float]]]) -> Past:
    carried, memory = old["carried"], old["memory"]
    if old.get("draws"):
        return Drawn(draws=old["draws"])
    if old.get("fitted") is not None:
        details = old["history"][-1].details
        error = math.hypot(details["coreset_error"], details["coreset_inherited_error"])
        return WeightedRows(old["fitted"], (), memory, carried, old["errors"], error)
    if rows := merge_by_head(old["data"]):
        return Kept(carried, memory, tuple(rows), old.get("base") or Gaussian())
    shaped = {
        name: torch.tensor(values, dtype=torch.float64).reshape(2, *carried.layout[name])
        for name, values in anchors.items()
        if name in carried.layout and len(values[0]) == math.prod(carried.layout[name])
    }
    return Carried(carried, memory, shaped)


def _take_rows(posterior: Node) -> Node:
    """Out of particles, the user's own classes of them too: their `data` and their `base`."""
    fields = posterior.get("fields", {})
    names = {"data", "base"} & fields.keys() if "log_weights" in fields else ()
    return {name: fields.pop(name) for name in names}


def _own_as_text(node: Any) -> Any:
    """Format 1 kept only the name of an object in an update's details."""
    match node:
        case {"own": str(name)} if len(node) == 1:
            return name
        case dict():
            return {key: _own_as_text(item) for key, item in node.items()}
        case list():
            return [_own_as_text(item) for item in node]
    return node
