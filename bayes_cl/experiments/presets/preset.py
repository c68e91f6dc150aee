"""An experiment, and the published figures to set it against."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bayes_cl import data
from bayes_cl.data.images import Folder
from bayes_cl.experiments.inputs.arms import Arm, name_arms
from bayes_cl.experiments.storage.configuration import describe


@dataclass(frozen=True)
class Claim:
    """A published figure (% for an accuracy), and whether we saw it in its authors' own words."""

    accuracy: float
    source: str
    checked: bool = False

    def __str__(self) -> str:
        return f"{self.accuracy:g}{'' if self.checked else '*'} ({self.source})"


@dataclass(frozen=True)
class Preset:
    """Rows that share a stream.

    Attributes:
        evaluate: after the "last" task, or after "each", as forgetting needs.
        figures: what the table shows beside `metric`, such as "forgetting", "nll" or "ece".
        metric: the leading figure, which the published ones are of.
        beside: more rows of the same experiment, which need another stream.
        pruning: whether to measure which hidden units each task recruits.
        rivals: for each tuned row, the settings that it won against, by what differs.
    """

    protocol: str
    stream: Callable[[Folder], data.Stream]
    model: Any
    arms: Mapping[str, Any]
    published: Mapping[str, tuple[Claim, ...]] = field(default_factory=dict)
    evaluate: str = "last"
    figures: tuple[str, ...] = ()
    beside: tuple[Preset, ...] = ()
    metric: str = "accuracy"
    pruning: bool = False
    rivals: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @property
    def rows(self) -> list[str]:
        return [row for part in (self, *self.beside) for row in part.arms]

    def settings(self) -> dict[str, str]:
        """Each row's scheme, coreset, model and draws, with every setting, as JSON."""
        arms = name_arms(self.arms, None, self.model)
        return {name: json.dumps(describe(arm)) for name, arm in arms.items()}

    def search(self, rows: Sequence[str]) -> Preset:
        """The experiment in which each of these rows meets its rivals."""
        arms = {}
        for row in rows:
            arms[row] = self.arms[row]
            arms |= {f"{row}, {change}": arm for change, arm in self.rivals[row].items()}
        return replace(self, arms=arms, published={}, beside=())


def varied(scheme: Any, model: Any = None, **others: Sequence[Any]) -> dict[str, Arm]:
    """Rivals of a scheme, each with another value of one setting."""
    return {
        f"{setting}={value}": Arm(replace(scheme, **{setting: value}), model=model)
        for setting, values in others.items()
        for value in values
    }


def also(change: str, rivals: Mapping[str, Arm]) -> dict[str, Arm]:
    """Rivals that share a second change."""
    return {f"{change}, {name}": arm for name, arm in rivals.items()}
