"""All that a learner knows, as one value, so that an update either happens whole or not at all."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor

from bayes_cl.models.networks.priors import Scale
from bayes_cl.posteriors import Gaussian, Particles, Posterior, Sites
from bayes_cl.schemes import Info
from bayes_cl.task import Head, Task


@dataclass(frozen=True)
class State:
    carried: Posterior = field(default_factory=Gaussian)
    memory: tuple[Task, ...] = ()
    templates: tuple[Task, ...] = ()  # the shapes of each head's data, the latest head last
    history: tuple[Info, ...] = ()
    method: str = "sampled"  # how to predict from the carried posterior
    # Under a weighted coreset: the last update's posterior, and what `Summary.errors` holds.
    fitted: Posterior | None = None
    errors: tuple[Tensor, ...] = ()
    # An earlier fit in the model's own space, until the first rows show what that space is.
    draws: Sites = field(default_factory=dict)
    prior_scale: Scale = None  # as the first task's evidence chose it
    points: dict[Head, Sites] = field(default_factory=dict)  # a program's, for each head

    def widened(self, widen: Callable[[Task], Task]) -> State:
        """With `widen` applied to all the rows that are held, so that they suit grown sites."""
        carried = self.carried
        if isinstance(carried, Particles):
            carried = replace(
                carried, data=tuple((widen(task), power) for task, power in carried.data)
            )
        templates = tuple(map(widen, self.templates))
        memory = tuple(widen(task) if len(task) else task for task in self.memory)
        return replace(self, carried=carried, memory=memory, templates=templates)
