"""`pruning`, and what it returns."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import nn

from bayes_cl.continual import Learner
from bayes_cl.diagnostics.pruning.ablation import ablate
from bayes_cl.diagnostics.pruning.shrinking import shrink
from bayes_cl.diagnostics.pruning.units import gaussian_of, unit_table
from bayes_cl.diagnostics.snapshots import as_snapshots
from bayes_cl.diagnostics.wiring import Hidden, hidden_layers
from bayes_cl.errors import InputError, require_count, require_positive, unknown
from bayes_cl.models.networks.module import ModuleModel
from bayes_cl.task import Task, as_task


@dataclass(frozen=True, eq=False)
class Pruning:
    """What `pruning` found. Tasks count from 0. The last three tables are None without held-out rows.

    Attributes:
        learner: the last snapshot.
        threshold: a unit is active if its `kl` is above this,
        snr: and its `outgoing_snr` is at least this.
        units: a row for each `layer`, `after_task` and `unit`. `kl` and `kl_previous` are nats for each incoming
            weight, from the original prior and from the previous task's posterior. `snr` is ‖μ‖/‖σ‖ of those weights.
            `outgoing_mass` is Σ μ² + σ² of its outgoing weights, and `outgoing_snr` their largest |μ|/σ.
            `contribution` is the sd over that task's rows of its first-order effect on the outputs (without rows,
            ‖μ‖ of its weights towards that task's head), relative to the layer's largest.
            A unit is `used` if it is `active` and its contribution is 0.1 or more.
            `recruited_by` is the task since which it has been active.
        removal: for each task, accuracy (or rmse) and nll, with all units and without the pruned ones.
        ablation: their means over the tasks when only `kept` units of one `layer` stay, for each `order`.
        transfer: how they change on each `task` without the units that were `recruited_by` one task.
    """

    learner: Learner
    threshold: float
    snr: float
    units: pd.DataFrame
    removal: pd.DataFrame | None
    ablation: pd.DataFrame | None
    transfer: pd.DataFrame | None
    _hidden: tuple[Hidden, ...]

    def __repr__(self) -> str:
        return f"{self.summary}\n{self.rule}\n{self.counts().to_string(index=False)}"

    def _repr_html_(self) -> str:
        return _reports().pruning_html(self)

    @property
    def layers(self) -> list[str]:
        """The hidden layers, from the input on."""
        return [hidden.name for hidden in self._hidden]

    @property
    def metric(self) -> str:
        """The score in the tables of ablations: "accuracy" or "rmse"."""
        return "rmse" if self.removal is not None and "rmse" in self.removal else "accuracy"

    @property
    def rule(self) -> str:
        """What counts as active, in words."""
        signal = (
            f", and some outgoing weight has |mean| / sd of {self.snr:g} or more"
            if self.snr
            else ""
        )
        return f"A unit is active if its incoming weights' mean KL from the prior is over {self.threshold:g} nats{signal}."

    @property
    def summary(self) -> str:
        """The finding in a sentence or two."""
        widths = ", ".join(
            f"{len(self.active(one.name))} of {one.size} in layer {one.name}"
            for one in self._hidden
        )
        text = f"Active units: {widths}."
        if self.removal is None or all(self.final(name)["active"].all() for name in self.layers):
            return text
        before, after = (self.removal[self.metric + end].mean() for end in ("", "_pruned"))
        if self.metric == "rmse":
            change, harmful = f"RMSE from {before:.4g} to {after:.4g}", after > 1.1 * before
        else:
            change, harmful = f"accuracy from {before:.2%} to {after:.2%}", after < before - 0.02
        verdict = (
            ", so they are not idle, and the count understates what this posterior uses"
            if harmful
            else ""
        )
        return f"{text} Removing the others takes the mean {change}{verdict}."

    def final(self, layer: int | str = 0) -> pd.DataFrame:
        """The rows of `units` after the last task, for one layer, by its name or its place among `layers`."""
        own = self.units[self.units["layer"] == self._layer(layer).name]
        return own[own["after_task"] == own["after_task"].max()].set_index("unit")

    def active(self, layer: int | str = 0) -> list[int]:
        """The layer's units that are active after the last task."""
        return self.final(layer).query("active").index.tolist()

    def counts(self) -> pd.DataFrame:
        """For each layer and task: units that are active, that it recruited, that it reuses, and that are free."""
        units = self.units
        new = (units["recruited_by"] == units["after_task"]).fillna(False).astype(bool)
        flags = units.assign(recruited=new, reused=units["used"] & ~new, free=~units["active"])
        table = flags.groupby(["layer", "after_task"], sort=False)[
            ["active", "recruited", "reused", "free"]
        ].sum()
        return table.loc[self.layers].reset_index()

    def sensitivity(
        self, thresholds: Sequence[float] | None = None, snr: float | None = None
    ) -> pd.DataFrame:
        """Each layer's active units after the last task, under thresholds from a tenth to ten times the one used.

        `snr` replaces the rule's own; with 0, the KL alone decides.
        """
        if thresholds is None:
            thresholds = [self.threshold * factor for factor in (0.1, 0.25, 0.5, 1, 2, 4, 10)]
        counts = {}
        for name in self.layers:
            units = self.final(name)
            kl = units["kl"][units["outgoing_snr"] >= (self.snr if snr is None else snr)].to_numpy()
            counts[name] = [int((kl > level).sum()) for level in thresholds]
        return pd.DataFrame(counts, pd.Index(thresholds, name="threshold"))

    def module(self) -> nn.Module:
        """A copy of the network that holds the posterior means, and only the active units."""
        learner = self.learner
        assert isinstance(learner.model, ModuleModel)
        cut = {
            one: self.final(one.name).query("not active").index.to_numpy() for one in self._hidden
        }
        return shrink(
            learner.model,
            learner.posterior.mean,
            cut,
            [learner.template(head) for head in learner.heads],
        )

    def report(self, path: str | os.PathLike[str], command: str | None = None) -> None:
        """Write one HTML file that opens offline. `command` is shown as the way to reproduce it."""
        _reports().write_pruning(self, path, command)

    def _layer(self, layer: int | str) -> Hidden:
        for place, hidden in enumerate(self._hidden):
            if layer in (hidden.name, place, place - len(self._hidden)):
                return hidden
        raise unknown("hidden layer", layer, self.layers)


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
        history: a `learner.snapshot()` from after each task; or one learner, which cannot tell who recruited a unit.
        tasks: held-out rows for each task learnt, for the ablations: a stream, whose test rows are used,
            or a list of `(x, y)` or `(x, y, head)`.
        threshold: a unit is active if the mean KL of its incoming weights from their prior is above this many nats,
        snr: and some outgoing weight's mean is this many sds from zero. With 0, the KL alone decides.
        draws: posterior draws in each ablation. A scheme that does not predict by sampling is scored at its mean.
    """
    require_positive(threshold=threshold, snr=snr or None)
    require_count(draws=draws)
    snapshots = as_snapshots(history)
    learner = snapshots[max(snapshots)].snapshot()
    model = learner.model
    layers = prunable_layers(model, [learner.template(head) for head in learner.heads])
    assert isinstance(model, ModuleModel)
    gaussian_of(learner, learner.heads[-1])
    held_out = [] if tasks is None else _held_out(learner, tasks)
    units = unit_table(model, layers, snapshots, held_out, threshold, snr)
    last = units[units["after_task"] == max(snapshots)]
    removal, ablation, transfer = (
        ablate(model, layers, learner, last, held_out, draws) if held_out else (None, None, None)
    )
    return Pruning(learner, threshold, snr, units, removal, ablation, transfer, tuple(layers))


def prunable_layers(model: Any, templates: Sequence[Task]) -> list[Hidden]:
    if not isinstance(model, ModuleModel):
        raise InputError("pruning needs the layers of a network, so a model from from_module")
    if not (layers := hidden_layers(model, templates)):
        raise InputError(
            "pruning finds no hidden layer: it needs a Bayesian linear or convolutional layer whose units feed "
            "another, one by one, with no LayerNorm or residual sum between them"
        )
    return layers


def _held_out(learner: Learner, tasks: Sequence[Any]) -> list[Task]:
    count, result = len(learner.history), []
    if len(tasks) < count:
        raise InputError(
            f"the learner has seen {count} tasks, but held-out rows were given for {len(tasks)}"
        )
    for given in list(tasks)[:count]:
        if hasattr(given, "test_x"):
            given = (given.test_x, given.test_y, given.head)
        if not isinstance(given, tuple | list) or len(given) not in (2, 3):
            raise InputError("tasks must be a stream, or a list of (x, y) or (x, y, head)")
        task = as_task(*given)
        result.append(learner.prepare(Task(task.x, task.y, learner.template(task.head).head)))
    return result


def _reports() -> Any:
    # By name, because reports are built on diagnostics and not the other way round.
    return importlib.import_module("bayes_cl.experiments.report")
