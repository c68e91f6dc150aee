"""The tables that `pruning` makes, and what is read from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
from torch import nn

from bayes_cl.continual import Learner
from bayes_cl.diagnostics.pruning.shrinking import shrink
from bayes_cl.errors import unknown
from bayes_cl.export.wiring import Hidden


@dataclass(frozen=True, eq=False)
class UnitUsage:
    """What `pruning` found.

    Tasks count from 0. The last three tables are None without held-out rows.

    Attributes:
        learner: the last snapshot.
        threshold: a unit is active if its `kl` is above this,
        snr: and its `outgoing_snr` is at least this.
        units: a row for each `layer`, `after_task` and `unit`. `kl` and `kl_previous` are nats for
            each incoming weight, from the original prior and from the previous task's posterior.
            `snr` is ‖μ‖/‖σ‖ of those weights. `outgoing_mass` is Σ μ² + σ² of its outgoing weights,
            and `outgoing_snr` their largest |μ|/σ. `contribution` is the sd over that task's rows
            of its first-order effect on the outputs (without rows, ‖μ‖ of its weights towards that
            task's head), relative to the layer's largest. A unit is `used` if it is `active` and
            its contribution is 0.1 or more. `recruited_by` is the task since which it has been
            active.
        removal: for each task, accuracy (or rmse) and nll, with all units and without the pruned
            ones.
        ablation: their means over the tasks when only `kept` units of one `layer` stay, for each
            `order`.
        transfer: how they change on each `task` without the units that were `recruited_by` one
            task.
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
        return (
            "A unit is active if its incoming weights' mean KL from the prior is over "
            f"{self.threshold:g} nats{signal}."
        )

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
            change = f"RMSE from {before:.4g} to {after:.4g}"
            harmful = after > 1.1 * before
        else:
            change = f"accuracy from {before:.2%} to {after:.2%}"
            harmful = after < before - 0.02
        verdict = (
            ", so they are not idle, and the count understates what this posterior uses"
            if harmful
            else ""
        )
        return f"{text} Removing the others takes the mean {change}{verdict}."

    def final(self, layer: int | str = 0) -> pd.DataFrame:
        """One layer's rows of `units` after the last task, by its name or place in `layers`."""
        own = self.units[self.units["layer"] == self._layer(layer).name]
        return own[own["after_task"] == own["after_task"].max()].set_index("unit")

    def active(self, layer: int | str = 0) -> list[int]:
        """The layer's units that are active after the last task."""
        return self.final(layer).query("active").index.tolist()

    def counts(self) -> pd.DataFrame:
        """For each layer and task, how many units are active, recruited, reused and free."""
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
        """Each layer's active units after the last task, at 0.1 to 10 times the threshold.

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
        cut = {
            one: self.final(one.name).query("not active").index.to_numpy() for one in self._hidden
        }
        return shrink(
            learner.model.require_network("pruning"),
            learner.posterior.mean,
            cut,
            [learner.template(head) for head in learner.heads],
        )

    def _layer(self, layer: int | str) -> Hidden:
        for place, hidden in enumerate(self._hidden):
            if layer in (hidden.name, place, place - len(self._hidden)):
                return hidden
        raise unknown("hidden layer", layer, self.layers)
