"""A module as one head sees it: its parameters, which of them are Bayesian, and its survey."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from bayes_cl.errors import InputError
from bayes_cl.models.base import Selector
from bayes_cl.models.networks.anatomy.selection import layer_of, selected
from bayes_cl.models.networks.anatomy.survey import MISFITS, Survey, find_last, survey
from bayes_cl.models.networks.calling import Caller
from bayes_cl.models.networks.heads import GrowingLinear
from bayes_cl.models.networks.likelihoods import Likelihood
from bayes_cl.models.networks.statistics import untrained_statistics
from bayes_cl.posteriors import Sites
from bayes_cl.randomness import seeded
from bayes_cl.task import Head, Rows, Task

_PROBED_CLASSES = 3


class View:
    """Until it has met rows, it takes the layer that is declared last to compute the outputs.

    Attributes:
        last: the parameters of the layer that computes the outputs, or of the head.
        readout: of those, the last layer's.
        bayesian: the names of the Bayesian parameters.
        growing: the parameters of a `GrowingLinear`.
        classes: how many classes it had in the latest task.
        untrained: the statistics of BatchNorm layers that have none yet.
    """

    def __init__(
        self, module: nn.Module, head: Head, select: Selector, trainable: Collection[str]
    ) -> None:
        self.module = module
        self.head = head
        self.caller = Caller(module, head)
        self.select = select
        self.trainable = trainable
        self.parameters = {
            name: value.detach()
            for name, value in module.named_parameters()
            if head is None or name.startswith(("body.", "heads."))
        }
        self.growing = [
            name
            for prefix, part in module.named_modules()
            if isinstance(part, GrowingLinear)
            for name, _ in part.named_parameters(prefix)
        ]
        self.untrained = untrained_statistics(module)
        self.classes = _PROBED_CLASSES
        self.survey: Survey | None = None
        self._filler: int | None = None
        self._choose(next(reversed(self.parameters), ""))

    def weights(self, classes: int | None = None) -> Sites:
        """The module's own values of the Bayesian parameters. Those of classes are zero."""
        own = {name: self.parameters[name] for name in self.bayesian}
        return own | self._grown(classes or self.classes)

    def run(self, weights: Sites, rows: Rows) -> Tensor:
        """The outputs in the module's own shape. `weights` may hold buffers too."""
        named = {f"module.{name}": value for name, value in weights.items()}
        tables: list[Any] = [part._parameters for part in self.module.modules()]
        tables += [part._buffers for part in self.module.modules()] if self.untrained else []
        own = [(table, dict(table.items())) for table in tables]
        try:
            return functional_call(self.caller, named, (rows,))
        except BaseException:  # an interrupt may have come while it swapped the weights in or out
            for held, parameters in own:
                for name, parameter in parameters.items():
                    held[name] = parameter
            raise

    def arranged(self, outputs: Tensor) -> Tensor:
        """With the classes last, where tokens or pixels have labels."""
        axis = self.survey and self.survey.class_axis
        return outputs.movedim(axis, -1) if axis else outputs

    def look_at(self, task: Task, likelihood: Likelihood) -> Survey:
        """The survey, which is made again if these rows could tell more."""
        if self.survey is None or not self.survey.serves(task):
            with seeded(0):
                if self.head is None:
                    parameters = self.parameters | self._grown(_PROBED_CLASSES)
                    self._choose(find_last(self.run, parameters, task, self.module) or self.last[0])
                self._require_growing_last(likelihood)
                weights = self.weights(_PROBED_CLASSES)
                self.survey = survey(self.run, weights, task, likelihood, self._pad_id())
        return self.survey

    def filler_for(self, task: Task) -> int:
        """A whole number for made-up rows. Zeros may be a sequence of no length, and be refused."""

        def takes(filler: int) -> bool:
            made_up = task.replace(roles=replace(task.roles, filler=filler)).template()
            with suppress(*MISFITS), seeded(0):
                self.run(self.weights(), made_up.inputs)
                return True
            return False

        if self._filler is None:
            has_ids = any(values.dtype == torch.long for values in task.inputs.values())
            self._filler = int(has_ids and not takes(0) and takes(1))
        return self._filler

    def _choose(self, last: str) -> None:
        names = list(self.parameters)
        in_head = [name for name in names if name.startswith("heads.")]
        self.readout = layer_of(last, names)
        self.last = self.readout if self.head is None else in_head
        self.bayesian = selected(self.select, names, self.trainable, self.last)

    def _grown(self, classes: int) -> Sites:
        empty = {name: self.parameters[name] for name in self.growing}
        return {name: value.new_zeros(classes, *value.shape[1:]) for name, value in empty.items()}

    def _require_growing_last(self, likelihood: Likelihood) -> None:
        if self.growing and not likelihood.softmax:
            raise InputError("GrowingLinear needs the likelihood Categorical()")
        if not set(self.growing) <= set(self.last) & set(self.bayesian):
            raise InputError(
                "GrowingLinear must be the last layer, or that of each head, and must not be frozen"
            )

    def _pad_id(self) -> int:
        """The id that the module's configuration, or else its first embedding, takes as padding."""
        parts = list(self.module.modules())
        ids = [getattr(getattr(part, "config", None), "pad_token_id", None) for part in parts]
        ids += [getattr(part, "padding_idx", None) for part in parts]
        return next((one for one in ids if isinstance(one, int)), 0)
