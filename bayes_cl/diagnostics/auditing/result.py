"""What an audit returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import pandas as pd

from bayes_cl.diagnostics.auditing.beliefs import Array
from bayes_cl.diagnostics.auditing.findings import (
    Traits,
    inherits,
    scheme_finding,
    truth_finding,
    verdict,
)

COLUMNS = ["scheme", "after_task", "source", "metric", "subject", "value", "noise_floor"]
EXACT = "exact posterior"  # the name under which the truth appears among the schemes


class Sketch(NamedTuple):
    """What the plots show of one posterior."""

    draws: pd.DataFrame  # a column for each parameter, in the model's own space
    # For a model of one input: a grid, and the mean and model sd that are predicted on it.
    curve: Array | None


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """How far each scheme's posterior is from the truth, and why. Printing it gives the findings.

    Attributes:
        frame: every figure, with the columns scheme, after_task, source, metric, subject, value and
            noise_floor. Comparisons with a reference that failed its checks are absent.
        references: each reference's target, method, R-hat, ESS and divergences, and whether it is
            trusted.
        predictions_only: whether the model was judged by its predictions alone, as networks are.
        held_out: whether predictions were compared on test rows, rather than on training rows.
    """

    frame: pd.DataFrame
    references: pd.DataFrame
    predictions_only: bool
    held_out: bool
    traits: Mapping[str, Traits] = field(default_factory=dict)
    sketches: Mapping[tuple[str, int], Sketch] = field(default_factory=dict)

    def __repr__(self) -> str:
        return "\n\n".join(f"{name}: {text}" for name, text in self.findings.items())

    @property
    def schemes(self) -> list[str]:
        """The schemes that ran."""
        return [name for name, traits in self.traits.items() if traits.form != "failed"]

    @property
    def judged_task(self) -> int | None:
        """The last task after which the truth is known."""
        truths = self.references[(self.references.scheme == EXACT) & self.references.trusted]
        return int(truths.after_task.max()) if len(truths) else None

    @property
    def metric(self) -> str:
        """The one distance that `table` and the plot of errors show."""
        return "prediction_distance" if self.predictions_only else "distance"

    @property
    def caption(self) -> str:
        """What `table` shows."""
        what = (
            "The Hellinger distance of predictions"
            if self.predictions_only
            else "The distance in reference sds"
        )
        return (
            f"{what}, after task {self.judged_task}. The columns are separate "
            "comparisons, and do not add up."
        )

    @property
    def flags(self) -> list[str]:
        """A warning for each scheme that failed, and for each whose references did."""
        messages = [
            f"{name} could not run: {own.remarks[0]}"
            for name, own in self.traits.items()
            if own.form == "failed"
        ]
        for name, rows in self.references[~self.references.trusted].groupby("scheme", sort=False):
            whose = "the truth" if name == EXACT else f"the step of {name}"
            messages.append(
                f"NUTS for {whose} failed its checks after task "
                f"{', '.join(map(str, rows.after_task))} ({rows.problem.iloc[-1]}), and is not "
                "used there; raise draws, or reparameterise the model"
            )
        return messages

    @property
    def has_curves(self) -> bool:
        return any(sketch.curve is not None for sketch in self.sketches.values())

    @cached_property
    def findings(self) -> dict[str, str]:
        """A few sentences from `frame` for each scheme, and for the "exact posterior" itself."""
        exact = self.frame[self.frame.scheme == EXACT]
        found = {
            EXACT: truth_finding(
                exact, self.references[self.references.scheme == EXACT], self.held_out
            )
        }
        for name, traits in self.traits.items():
            own = self.frame[self.frame.scheme == name]
            found[name] = scheme_finding(
                own, exact, traits, self.judged_task, self.predictions_only
            )
        return found

    @property
    def verdicts(self) -> dict[str, str]:
        """One line for each scheme that ran: its worst error after `judged_task`, and the cause."""
        now = self.frame[self.frame.after_task == self.judged_task]
        exact = now[now.scheme == EXACT]
        return {
            name: verdict(now[now.scheme == name], exact, self.traits[name], self.predictions_only)
            for name in self.schemes
        }

    @property
    def inherits(self) -> bool:
        """Whether some scheme's error after `judged_task` comes mostly from earlier steps."""
        now = self.frame[self.frame.after_task == self.judged_task]
        return any(
            inherits(now[now.scheme == name], self.traits[name], self.predictions_only)
            for name in self.schemes
        )

    def table(self) -> pd.DataFrame:
        """Each scheme's distance from the truth after `judged_task`, and from each other source."""
        rows = self.frame[
            (self.frame.after_task == self.judged_task) & (self.frame.metric == self.metric)
        ]
        worst = rows.groupby(["scheme", "source"]).value.max()
        table = pd.DataFrame({"scheme": self.schemes})
        for source in ("total", "step", "inherited", "family", "order"):
            table[source] = [worst.get((name, source), float("nan")) for name in self.schemes]
        table.insert(
            2,
            "noise floor",
            table.scheme.map(rows[rows.source == "total"].set_index("scheme").noise_floor),
        )
        steps = self.frame[(self.frame.metric == "pareto_k") & (self.frame.source == "step")]
        table["worst step k̂"] = table.scheme.map(steps.groupby("scheme").value.max())
        return table
