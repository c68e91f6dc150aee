"""All that a learner knows, as one value, so that an update either happens whole or not at all."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from bayes_cl.continual.history import History
from bayes_cl.continual.spans import Spans
from bayes_cl.continual.track import Track
from bayes_cl.continual.watching.repeats import no_digests
from bayes_cl.frozen import replace
from bayes_cl.models import Model
from bayes_cl.models.networks.priors import Prior, Scale
from bayes_cl.models.schema import Schema
from bayes_cl.pasts import Carried, Past
from bayes_cl.posteriors import Sites
from bayes_cl.task import Head, Task


@dataclass(frozen=True)
class State:
    past: Past = field(default_factory=Carried)
    schemas: tuple[Schema, ...] = ()  # what each head's data mean, the latest head last
    history: History = field(default_factory=History)
    method: str = "sampled"  # how to predict from the past's posterior
    prior_scale: Scale | Prior = None  # as the first task chose it
    points: dict[Head, Sites] = field(default_factory=dict)  # the model's, for each head
    raised: dict[str, float] = field(default_factory=dict)  # each kind of warning, and its size
    spans: Spans = field(default_factory=dict)  # exact here, and only ever saved coarsely
    digests: Tensor = field(default_factory=no_digests)  # by which a batch is known again
    track: Track = field(default_factory=Track)  # the earlier posteriors, in outline

    @cached_property
    def templates(self) -> tuple[Task, ...]:
        return tuple(schema.template for schema in self.schemas if schema.template is not None)

    def with_templates(self, model: Model, templates: Iterable[Task]) -> State:
        if (templates := tuple(templates)) == self.templates:
            return self
        known = {schema.template: schema for schema in self.schemas}
        schemas = [
            known[one] if one in known else replace(model.schema([one]), template=one)
            for one in templates
        ]
        return replace(self, schemas=tuple(schemas))

    def as_wide_as(self, task: Task) -> State:
        """In float64 from now on, if the task has numbers that the float32 so far would spoil."""
        own = [one for one in self.templates if one.head == task.head] or self.templates[-1:]
        if not (own and task.peek(1).is_wider_than(own[0])):
            return self
        return replace(self, past=_in_float64(self.past), points=_in_float64(self.points))


def _in_float64(value: Any) -> Any:
    """All the beliefs in it. Its rows are widened by the model."""
    if isinstance(value, Tensor):
        return value.double() if value.is_floating_point() else value
    if is_dataclass(value) and not isinstance(value, type):
        own = {one.name: getattr(value, one.name) for one in fields(value) if one.init}
        return dataclasses.replace(value, **_in_float64(own))
    if isinstance(value, dict):
        return {key: _in_float64(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_in_float64, value))
    return value
