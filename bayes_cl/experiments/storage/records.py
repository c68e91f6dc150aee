"""What is kept of one run: plain values, which are stored as JSON."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayes_cl.diagnostics import metrics
from bayes_cl.diagnostics.display.axes import HIGHER_IS_BETTER

# The figures of an update's check, and how to tell the worse of two values.
BADNESS: dict[str, Callable[[float], float]] = {
    "shift": abs,
    "sd_ratio": lambda ratio: abs(math.log(ratio)),
    "inherited": abs,
}


@dataclass(frozen=True)
class Step:
    """What was measured after one task.

    Attributes:
        info: the fields of the update's `Info`.
        seconds: the update, and any refinement on the coreset. Prediction is left out.
        warnings: those of the update and of the refinement.
        sds: the 5%, 50% and 95% quantiles of the carried posterior's marginal sds, for each site
            that the task uses and for "all" of them. Empty for a point estimate.
        scores: {metric: value} for each task so far. Empty if nothing was evaluated now.
        prediction: how those predictions were made; a `method` of `Learner.predict`.
        bins: calibration over all tasks so far: (rows, expected hits, observed hits) for each bin.
        pictures: of a generative model, a sample of each task so far: a byte a pixel, in hex.
        ahead: in a prequential run, {metric: value} of this task before it was learnt, as far as
            there is one. `prediction` and `bins` are then about that.
    """

    info: dict[str, Any]
    seconds: float
    warnings: list[str]
    sds: dict[str, list[float]]
    scores: list[dict[str, float]]
    prediction: str | None
    bins: list[list[float]]
    pictures: list[str] = dataclasses.field(default_factory=list)
    ahead: dict[str, float] | None = None


@dataclass(frozen=True)
class Run:
    """One scheme under one seed and one task order.

    Attributes:
        order: an index into the configuration's task orders.
        steps: one for each task that is done.
        error: why the run failed, in one line; `traceback` has the rest.
    """

    scheme: str
    seed: int
    order: int = 0
    steps: tuple[Step, ...] = ()
    finished: bool = False
    error: str | None = None
    traceback: str | None = None

    def __repr__(self) -> str:
        stopped = f"failed: {self.error}" if self.error else "unfinished"
        state = "finished" if self.finished else stopped
        return f"Run({self.scheme!r}, seed {self.seed}, {len(self.steps)} tasks, {state})"

    @property
    def key(self) -> tuple[str, int, int]:
        return self.scheme, self.seed, self.order

    def matrix(self, metric: str) -> metrics.Array:
        """(after task, task), with NaN where nothing was evaluated."""
        values = np.full((len(self.steps),) * 2, np.nan)
        for row, step in zip(values, self.steps, strict=True):
            row[: len(step.scores)] = [scores.get(metric, np.nan) for scores in step.scores]
        return values

    def final(self) -> dict[str, float]:
        """A finished run's figures: each metric's mean over tasks, checks, forgetting, cost.

        A prequential run's metrics depend on its rivals, and are in `Results.final`.
        """
        last = self.steps[-1]
        checks = {name: value for name, (value, _) in self.worst_checks().items()}
        cost = {"seconds": sum(step.seconds for step in self.steps), "stored": last.info["stored"]}
        if last.ahead is not None:
            return checks | cost
        figures = {name: float(self.matrix(name)[-1].mean()) for name in last.scores[0]}
        leading = next(iter(figures))
        merit = self.matrix(leading) if leading in HIGHER_IS_BETTER else -self.matrix(leading)
        if leading == "log_likelihood":
            figures["when_learnt"] = float(merit.diagonal().mean())
        return {
            **figures,
            **checks,
            "forgetting": metrics.forgetting(merit),
            "backward_transfer": metrics.backward_transfer(merit),
            **cost,
        }

    def worst_checks(self) -> dict[str, tuple[float, str]]:
        """The worst of each figure of the updates' checks, if any, with its site."""
        checks = [check for step in self.steps if (check := step.info.get("check"))]
        worst = {}
        for name, badness in BADNESS.items() if checks else ():
            check = max(checks, key=lambda one: badness(one[name]))
            worst[name] = check[name], check["sites"][name]
        return worst

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Run:
        fields = json.loads(text)
        return cls(**fields | {"steps": tuple(Step(**step) for step in fields["steps"])})
