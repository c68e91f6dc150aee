"""Deep OWM: SGD in which each layer's gradient is projected away from its past inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor

from bayes_cl.engines.adam import decay, without_denormals
from bayes_cl.errors import DivergenceError
from bayes_cl.models.networks import likelihoods
from bayes_cl.models.networks.curvature import Sensitivity
from bayes_cl.models.networks.layers import Layer, join_matrix, split_matrix
from bayes_cl.models.networks.module import ModuleModel
from bayes_cl.schemes.owm.ledger import Ledger, for_each
from bayes_cl.schemes.owm.projection import Projector
from bayes_cl.schemes.shared.descent import count_steps
from bayes_cl.task import Task, count_rows, minibatches

if TYPE_CHECKING:
    from bayes_cl.schemes.owm import OWM


class Training:
    """One update of every layer that the tasks use."""

    def __init__(
        self, settings: OWM, model: ModuleModel, ledger: Ledger, tasks: Sequence[Task]
    ) -> None:
        self.settings, self.model, self.ledger, self.tasks = settings, model, ledger, tasks
        self.batch_size = settings.batch_size or 128
        self.point = model.initial(ledger.posterior, tasks)
        self.projectors: dict[Layer, Projector] = {}
        self.alpha_decay: dict[Layer, float | None] = {}
        for layers in (model.layers([task]) for task in tasks):
            self.alpha_decay |= for_each(layers, settings.alpha_decay)
            for layer, alpha in for_each(layers, settings.alpha).items():
                matrix, moment = (
                    join_matrix(layer, self.point),
                    ledger.forgetting * ledger.moment(layer),
                )
                self.projectors[layer] = Projector(
                    matrix, moment, ledger.read(layer.weight, "alpha") or alpha
                )
        for layer, projector in self.projectors.items():  # views, which follow the steps
            self.point |= split_matrix(layer, projector.matrix, self.point)

    @without_denormals()
    def descend(self) -> None:
        settings, regression = (
            self.settings,
            isinstance(self.model.likelihood, likelihoods.Gaussian),
        )
        total = count_rows(self.tasks)
        steps = count_steps(
            self.tasks, self.batch_size, settings.epochs, usual=5, least=1500 if regression else 300
        )
        visit = (
            math.ceil(total / self.batch_size) / steps if settings.inputs == "examples" else 1
        )  # of a whole row
        for index, step in zip(
            range(steps), minibatches(self.tasks, self.batch_size), strict=False
        ):
            directions: dict[Layer, Tensor] = {}
            for batch, weight in step:
                view = Sensitivity(self.model, self.point, batch)
                errors = self._errors(view) * (weight / total)
                for layer, gradients in view.gradients(errors[..., None]).items():
                    projector, inputs = self.projectors[layer], view.inputs[layer]
                    if settings.when == "step":  # a smaller α is the same as heavier rows
                        fall = (self.alpha_decay[layer] or 1.0) ** (index / steps)
                        projector.absorb(self._rows(inputs) * math.sqrt(visit / fall), now=True)
                    shrink = (
                        0.0 if layer in directions else settings.weight_decay
                    )  # once, however many heads share it
                    direction = projector.direction(
                        gradients.flatten(0, 2), inputs.flatten(0, 1), shrink
                    )
                    directions[layer] = (
                        directions[layer] + direction if layer in directions else direction
                    )
            norm = math.hypot(*(float(direction.norm()) for direction in directions.values()))
            if not math.isfinite(norm):
                raise DivergenceError(
                    f"the fit diverged: the gradient is not finite at step {index}; lower lr"
                )
            lr = (settings.lr or (0.02 if regression else 0.1)) * (
                decay(index, steps) if settings.anneal else 1.0
            )
            for layer, direction in directions.items():
                clipped = direction if norm <= settings.clip else direction * (settings.clip / norm)
                self.projectors[layer].step(clipped, lr, settings.momentum)

    def record(self, readouts: Sequence[Layer]) -> None:
        """The tasks' inputs enter Φ, unless they have at each step, and all but `readouts` enter the ledger."""
        settings, model, squares, values = self.settings, self.model, 0.0, 0
        for task in self.tasks:
            sums: dict[Layer, Tensor] = {}
            for batch in task.batches(
                self.batch_size if settings.inputs == "batch-means" else model.chunk_size(1)
            ):
                view = Sensitivity(model, self.point, batch)
                squares, values = (
                    squares + float(self._errors(view).square().sum()),
                    values + view.outputs.numel(),
                )
                for layer, inputs in view.inputs.items():
                    if layer in readouts:
                        continue
                    if settings.inputs == "task-means":
                        sums[layer] = sums.get(layer, 0) + inputs.sum(0)
                    elif settings.when == "task":
                        self.projectors[layer].absorb(self._rows(inputs))
            for layer, total in sums.items():
                self.projectors[layer].absorb(total / len(task))
        variance = (getattr(model.likelihood, "scale", None) or 1.0) ** 2
        if model.infers_noise and not readouts:
            variance = self.ledger.pool(likelihoods.NOISE, squares, values)
        for layer in (layer for layer in self.projectors if layer not in readouts):
            projector = self.projectors[layer]
            usual = settings.relative_alpha * float(projector.moment.diagonal().mean())
            projector.alpha = projector.alpha or usual or 1.0
            self.ledger.set_layer(
                layer, projector.matrix, projector.phi(), variance, projector.alpha
            )

    def _rows(self, inputs: Tensor) -> Tensor:
        return inputs.flatten(0, 1) if self.settings.inputs == "examples" else inputs.mean(0)

    def _errors(self, view: Sensitivity) -> Tensor:
        """The loss's gradient in the outputs: cross-entropy's, or half the squared error's."""
        likelihood, outputs, y = self.model.likelihood, view.outputs, view.batch.y
        if isinstance(likelihood, likelihoods.Categorical):
            return outputs.softmax(1) - F.one_hot(y, outputs.shape[1])
        means = outputs.sigmoid() if isinstance(likelihood, likelihoods.Bernoulli) else outputs
        return means - likelihood.observed(y)
