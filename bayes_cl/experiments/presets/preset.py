"""An experiment, and the published figures to set it against."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from bayes_cl import data
from bayes_cl.data.images import Folder


@dataclass(frozen=True)
class Claim:
    """A published accuracy, in percent, and whether we have seen it in its authors' own words."""

    accuracy: float
    source: str
    checked: bool = False

    def __str__(self) -> str:
        return f"{self.accuracy:g}{'' if self.checked else '*'} ({self.source})"


@dataclass(frozen=True)
class Preset:
    protocol: str
    stream: Callable[[Folder], data.Stream]
    model: Any
    arms: Mapping[str, Any]
    published: Mapping[str, tuple[Claim, ...]] = field(default_factory=dict)
