"""A schema together with the engine that runs its program."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from bayes_cl.models.programs.call import Call, Signature
from bayes_cl.models.programs.evaluation import Report
from bayes_cl.models.programs.reading.trials import trial_point, with_trial_latents
from bayes_cl.models.programs.room import Room
from bayes_cl.models.programs.runner import Runner
from bayes_cl.models.schema import Schema
from bayes_cl.posteriors import Gaussian, Layout, Sites
from bayes_cl.task import Rows, Task


@dataclass(frozen=True, eq=False)
class Structure:
    """A program at one head, one set of constants and one shape of rows.

    Attributes:
        normals: the loc and scale of each latent site whose prior is Gaussian once unconstrained.
        room, padded: if its plates are padded, how; and the structure that it was cropped from.
    """

    schema: Schema
    signature: Signature
    runner: Runner
    normals: dict[str, tuple[Tensor, Tensor]]
    room: Room | None = field(default=None, kw_only=True)
    padded: Structure | None = field(default=None, kw_only=True)

    @property
    def template(self) -> Task:
        assert self.schema.template is not None
        return self.schema.template

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.schema.latent)

    @cached_property
    def call(self) -> Call:
        schema = self.schema
        explained = tuple(name for name in schema.observed if name not in schema.penalties)
        return replace(
            Call.of(self.signature, self.template),
            shapes=tuple(schema.latent.items()),
            local=tuple(schema.local.items()),
            discrete=tuple((name, *own) for name, own in schema.discrete.items()),
            row_axes=tuple((name, axis) for name, axis in schema.row_axes.items() if axis),
            penalties=tuple(schema.penalties.items()),
            pooled=any(name not in schema.row_axes for name in explained),
            given=explained if schema.local else (),
            room=self.room,
        )

    @cached_property
    def gaussian(self) -> Gaussian:
        """The sites whose prior is an independent Gaussian in unconstrained space."""
        loc = {}
        precision = {}
        for name, shape in self.layout.items():
            if name in self.normals and name not in (*self.schema.parents, *self.schema.improper):
                mean, sd = self.normals[name]
                loc[name] = mean.to(self.zero).expand(shape)
                precision[name] = sd.to(self.zero) ** -2
        return Gaussian.from_diagonal(loc, precision)

    @cached_property
    def device(self) -> torch.device:
        return self.zero.device

    @property
    def zero(self) -> Tensor:
        """On the device and in the dtype of the work."""
        return next(iter(self.template.rows.values())).new_zeros((), dtype=self.runner.dtype)

    def trial_point(self, scale: float = 0.1) -> Sites:
        return trial_point(self.layout, self.zero, scale)

    @cached_property
    def usual_point(self) -> Sites:
        """`trial_point`, for readers that leave it as it is."""
        return self.trial_point()

    def report(self, point: Sites, rows: Rows, strict: bool = False) -> Report:
        own = {name: point[name] for name in self.layout}
        return self.runner.report(self.call, own, rows, strict)

    def stretched(self, task: Task) -> tuple[Task, Tensor]:
        """Each row once or more, in order, to a size that is cheap and even; and their origins."""
        size = 2 * math.ceil(self.runner.room_for(max(len(task), 8)) / 2)
        origins = torch.arange(size) * len(task) // size
        return with_trial_latents(task[origins], self.call, self.runner.dtype), origins
