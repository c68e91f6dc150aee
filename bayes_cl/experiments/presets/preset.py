"""An experiment, and the published figures to set it against."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from bayes_cl import data
from bayes_cl.data.images import Folder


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

    @property
    def rows(self) -> list[str]:
        return [row for part in (self, *self.beside) for row in part.arms]
