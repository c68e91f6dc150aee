"""`pruning`, and what it returns."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch

from bayes_cl.continual import Learner
from bayes_cl.diagnostics.pruning.ablation import ablate
from bayes_cl.diagnostics.pruning.report import pruning_html, write_pruning
from bayes_cl.diagnostics.pruning.result import UnitUsage
from bayes_cl.diagnostics.pruning.units import gaussian_of, unit_table
from bayes_cl.errors import InputError, require_count, require_positive
from bayes_cl.export.snapshots import as_snapshots
from bayes_cl.export.wiring import Hidden, hidden_layers
from bayes_cl.models.base import NetworkModel
from bayes_cl.task import Task


class Pruning(UnitUsage):
    """The tables of `UnitUsage`, with their report."""

    def _repr_html_(self) -> str:
        return pruning_html(self)

    def report(self, path: str | os.PathLike[str], command: str | None = None) -> None:
        """Write one HTML file that opens offline. `command` is shown as the way to reproduce it."""
        write_pruning(self, path, command)


@torch.no_grad()
def pruning(
    history: Learner | Sequence[Learner],
    tasks: Sequence[Any] | None = None,
    *,
    threshold: float = 0.02,
    snr: float = 1.0,
    draws: int = 20,
) -> Pruning:
    """Measure which hidden units (or channels) of a network a Gaussian posterior uses.

    Args:
        history: a `learner.snapshot()` from after each task; or one learner, which cannot tell who
            recruited a unit.
        tasks: held-out rows for each task learnt, for the ablations: a stream, whose test rows are
            used, or a list of `(x, y)` or `(x, y, head)`. Several inputs are a dict.
        threshold: a unit is active if the mean KL of its incoming weights from their prior is above
            this many nats,
        snr: and some outgoing weight's mean is this many sds from zero. With 0, the KL alone
            decides.
        draws: posterior draws in each ablation. A scheme that does not predict by sampling is
            scored at its mean.
    """
    require_positive(threshold=threshold, snr=snr or None)
    require_count(draws=draws)
    snapshots = as_snapshots(history)
    learner = snapshots[max(snapshots)].snapshot()
    model = learner.model.require_network("pruning")
    layers = prunable_layers(model, [learner.template(head) for head in learner.heads])
    gaussian_of(learner, learner.heads[-1])
    held_out = [] if tasks is None else _held_out(learner, tasks)
    units = unit_table(model, layers, snapshots, held_out, threshold, snr)
    last = units[units["after_task"] == max(snapshots)]
    removal, ablation, transfer = (
        ablate(model, layers, learner, last, held_out, draws) if held_out else (None, None, None)
    )
    return Pruning(learner, threshold, snr, units, removal, ablation, transfer, tuple(layers))


def prunable_layers(model: NetworkModel, templates: Sequence[Task]) -> list[Hidden]:
    if not (layers := hidden_layers(model, templates)):
        raise InputError(
            "pruning finds no hidden layer: it needs a Bayesian linear or convolutional layer "
            "whose units feed another, one by one, with no LayerNorm or residual sum between them"
        )
    return layers


def _held_out(learner: Learner, tasks: Sequence[Any]) -> list[Task]:
    count = len(learner.history)
    result = []
    if len(tasks) < count:
        raise InputError(
            f"the learner has seen {count} tasks, but held-out rows were given for {len(tasks)}"
        )
    for given in list(tasks)[:count]:
        if hasattr(given, "test_x"):
            given = (given.test_x, given.test_y, given.head)
        if not isinstance(given, tuple | list) or len(given) not in (2, 3):
            raise InputError("tasks must be a stream, or a list of (x, y) or (x, y, head)")
        x, y, head = (*given, None)[:3]
        result.append(learner.read(x, y, learner.template(head).head, {}))
    return result
