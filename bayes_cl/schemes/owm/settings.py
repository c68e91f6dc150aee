"""OWM's settings, which its exact and its deep part both read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

from bayes_cl.errors import InputError, require_below_one, require_choice, require_positive
from bayes_cl.models.networks.layers import Layer
from bayes_cl.schemes.base import require_forgetting
from bayes_cl.schemes.shared.descent import Descent

_OF_LEAST_SQUARES = ("alpha", "recursion", "forgetting")  # the others steer the projected SGD


@dataclass(frozen=True, kw_only=True)
class Settings(Descent):
    """`OWM` says what each means."""

    alpha: float | tuple[float, ...] | None = None
    relative_alpha: float = 0.01
    exact_readout: bool = True
    recursion: str = "blocks"
    inputs: str = "examples"
    when: str = "task"
    alpha_decay: float | tuple[float, ...] = 1.0
    momentum: float = 0.9
    anneal: bool = True
    weight_decay: float = 0.0
    clip: float = 10.0
    forgetting: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("alpha", "alpha_decay"):
            setting = getattr(self, name)
            for value in setting if isinstance(setting, tuple | list) else [setting]:
                require_positive(**{name: value})
        require_positive(relative_alpha=self.relative_alpha, clip=self.clip)
        require_choice("recursion", self.recursion, "blocks", "rows")
        require_choice("inputs", self.inputs, "examples", "batch-means", "task-means")
        require_choice("when", self.when, "task", "step")
        require_forgetting(self.forgetting)
        require_below_one(momentum=self.momentum)
        if not (isinstance(self.weight_decay, int | float) and 0 <= self.weight_decay < math.inf):
            raise InputError(f"weight_decay must be a number from 0, not {self.weight_decay!r}")
        if self.when == "step" and (self.alpha is None or self.inputs == "task-means"):
            raise InputError('when="step" needs an alpha, and inputs "examples" or "batch-means"')

    @property
    def given(self) -> list[str]:
        """The settings that differ from their defaults."""
        return [one.name for one in fields(Settings) if getattr(self, one.name) != one.default]

    @property
    def idle(self) -> dict[str, str]:
        """The settings that the others leave without effect, and why."""
        idle = {} if self.when == "step" else {"alpha_decay": 'it needs when="step"'}
        return idle if self.alpha is None else idle | {"relative_alpha": "alpha is given"}

    @property
    def asks_for_descent(self) -> bool:
        return any(name not in (*_OF_LEAST_SQUARES, *self.idle) for name in self.given)


def by_layer(
    layers: Sequence[Layer], setting: float | Sequence[float] | None
) -> dict[Layer, float | None]:
    """A setting that is given once, or once for each layer."""
    values = setting if isinstance(setting, Sequence) else [setting] * len(layers)
    if len(values) != len(layers):
        raise InputError(
            f"OWM was given {len(values)} values of alpha or alpha_decay, for {len(layers)} layers"
        )
    return dict(zip(layers, values, strict=True))
