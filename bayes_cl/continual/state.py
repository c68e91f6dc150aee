"""All that a learner knows, as one value, so that an update either happens whole or not at all."""

from __future__ import annotations

from dataclasses import dataclass, field

from bayes_cl.continual.history import History
from bayes_cl.continual.spans import Spans
from bayes_cl.models.networks.priors import Scale
from bayes_cl.pasts import Carried, Past
from bayes_cl.posteriors import Sites
from bayes_cl.task import Head, Task


@dataclass(frozen=True)
class State:
    past: Past = field(default_factory=Carried)
    templates: tuple[Task, ...] = ()  # the shapes of each head's data, the latest head last
    history: History = field(default_factory=History)
    method: str = "sampled"  # how to predict from the past's posterior
    prior_scale: Scale = None  # as the first task's evidence chose it
    points: dict[Head, Sites] = field(default_factory=dict)  # a program's, for each head
    raised: dict[str, float] = field(default_factory=dict)  # each kind of warning, and its size
    spans: Spans = field(default_factory=dict)  # exact here, and only ever saved coarsely
