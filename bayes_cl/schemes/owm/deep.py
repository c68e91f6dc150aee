"""Deep OWM: SGD in which each layer's gradient is projected away from its past inputs."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from bayes_cl.engines.adam import decay, without_denormals
from bayes_cl.engines.target import Target
from bayes_cl.errors import DivergenceError, Doubt
from bayes_cl.models import NetworkModel
from bayes_cl.models.networks.curvature import Sensitivity
from bayes_cl.models.networks.layers import Layer, join_matrix, split_matrix
from bayes_cl.posteriors import Gaussian
from bayes_cl.progress import metered
from bayes_cl.schemes.base import NOT_CONVERGED
from bayes_cl.schemes.owm.projection import Projector
from bayes_cl.schemes.owm.readout import known_variance
from bayes_cl.schemes.owm.settings import Settings, by_layer
from bayes_cl.schemes.owm.state import LayerState, estimate_noise
from bayes_cl.schemes.shared.descent import count_steps, more_epochs, rows_a_step, share_of_work
from bayes_cl.schemes.shared.loss import Loss, Trail
from bayes_cl.task import Step, Task, count_rows, minibatches

_SOFT = 0.5  # of the gain's first guess


class Training:
    """One update of every layer that the tasks use."""

    def __init__(
        self, settings: Settings, model: NetworkModel, prior: Gaussian, tasks: Sequence[Task]
    ) -> None:
        self.settings = settings
        self.model = model
        self.tasks = tasks
        self.target = Target(model, prior, tasks)
        self.rows = count_rows(tasks)
        self.batch_size = rows_a_step(settings.batch_size, tasks, 128)
        self.point = model.initial(prior, tasks)
        self.projectors: dict[Layer, Projector] = {}
        self.alpha_decay: dict[Layer, float | None] = {}
        for layers in (model.anatomy([task]).layers for task in tasks):
            self.alpha_decay |= by_layer(layers, settings.alpha_decay)
            for layer, alpha in by_layer(layers, settings.alpha).items():
                past = LayerState.read(prior, layer)
                matrix = join_matrix(layer, self.point)
                moment = settings.forgetting * past.moment
                self.projectors[layer] = Projector(matrix, moment, past.alpha or alpha)
        for layer, projector in self.projectors.items():  # views, which follow the steps
            self.point |= split_matrix(layer, projector.matrix, self.point)
        stretches = model.stretches(tasks)
        self.units = {layer: stretches.get(layer.weight, 1.0) for layer in self.projectors}
        # Φ has none of the rows that a module was pretrained on, so its prior must protect them.
        self.stiffness: dict[Layer, float] = {}
        if model.keeps_weights:
            precision = model.gaussian_prior(tasks).precision_diagonal()
            scale = known_variance(model) / (self.rows * (1 - settings.momentum))
            for layer in self.projectors:
                self.stiffness[layer] = scale * float(precision[layer.weight].mean())

    def soften(self, prior: Gaussian) -> None:
        """Lower the gain of a readout that will be solved anew, if the rows lack some classes.

        Calibrated logits are sure that such rows belong to the absent classes. The steep gradients
        that follow move the hidden layers further than the rows need.
        """
        for task in self.tasks if self.model.likelihood.softmax else ():
            layer = self.model.anatomy([task]).layers[-1]
            past = LayerState.read(prior, layer)
            labels = torch.cat([rows.y.unique() for rows in task.batches(4096)]).unique()
            if past.offset and len(labels) < len(past.weights):
                self.projectors[layer].matrix.mul_(_SOFT / math.exp(past.offset.mean))

    @without_denormals()
    def descend(self) -> tuple[str, ...]:
        """Take the steps. Returns a warning if they stopped short."""
        settings = self.settings
        classifies = self.model.likelihood.offers("class_codes")
        least = round((300 if classifies else 1500) * share_of_work(self.target))
        first_lr = settings.lr or (0.1 if classifies else 0.02)
        steps = count_steps(self.tasks, self.batch_size, settings.epochs, 5, least)
        # Each visit adds a share of a row to Φ, so that the row counts once in all.
        share = (
            math.ceil(self.rows / self.batch_size) / steps if settings.inputs == "examples" else 1
        )
        flatten = self.target.layout.flatten
        trail = Trail(
            Loss(self.target, self.batch_size, with_prior=False), flatten(self.point), steps
        )
        batches = minibatches(self.tasks, self.batch_size)
        with metered(steps) as tick, self.model.dropping_out():
            for index, step in zip(range(steps), batches, strict=False):
                trail.visit(index, step, self.point)
                lr = first_lr * decay(index, steps) if settings.anneal else first_lr
                self._step(self._directions(step, index / steps, share), lr)
                tick(partial(self._loss, step))
        end = trail.end(flatten(self.point))
        if not end.stopped_short(self.rows):
            return ()
        advice = more_epochs("OWM", self.tasks, self.batch_size, steps)
        return (Doubt(f"OWM's projected steps have not converged: {end}. {advice}", NOT_CONVERGED),)

    def record(self, posterior: Gaussian, readouts: Sequence[Layer]) -> Gaussian:
        """`posterior` with the trained weights and the new Φ of each layer but `readouts`."""
        layers = [layer for layer in self.projectors if layer not in readouts]
        squares, values = self._absorb_inputs(layers)
        variance = known_variance(self.model)
        noise = self.model.likelihood.gaussian_noise
        if noise and noise.scale is None and not readouts:
            posterior, variance = estimate_noise(posterior, noise.site, squares, values)
        for layer in layers:
            projector = self.projectors[layer]
            mean_eigenvalue = float(projector.moment.diagonal().mean())
            default_alpha = self.settings.relative_alpha * mean_eigenvalue
            projector.alpha = projector.alpha or default_alpha or 1.0
            state = LayerState(projector.matrix.double(), projector.phi(), projector.alpha)
            posterior = state.write(posterior, layer, variance)
        return posterior

    def _step(self, directions: dict[Layer, Tensor], lr: float) -> None:
        clip = self.settings.clip
        norms = (float(one.norm()) * self.units[layer] for layer, one in directions.items())
        norm = math.hypot(*norms)
        if not math.isfinite(norm):
            raise DivergenceError("the fit diverged: the gradient is not finite; lower lr")
        for layer, direction in directions.items():
            clipped = direction if norm <= clip else direction * (clip / norm)
            rate = lr * self.units[layer] ** 2  # a plain step on W / unit
            self.projectors[layer].step(clipped, rate, self.settings.momentum)
        for layer, stiffness in self.stiffness.items():
            self.projectors[layer].pull_back(lr * stiffness)

    def _loss(self, step: Step) -> float:
        at = self.target.layout.flatten(self.point)
        return -float(self.target.terms.likelihood.on_minibatch(step, at))

    def _directions(self, step: Step, progress: float, share: float) -> dict[Layer, Tensor]:
        """Each layer's projected gradient of the mean loss."""
        directions: dict[Layer, Tensor] = {}
        is_squared = self.model.likelihood.gaussian_noise is not None
        unit = self.model.prior.units.target_spread**2 if is_squared else 1.0
        for batch, weight in step:
            sensitivity = Sensitivity(self.model, self.point, batch)
            errors = self.model.likelihood.over(batch.y).loss_gradient(sensitivity.outputs, batch.y)
            errors = errors * (weight / self.rows / unit)
            for layer, gradients in sensitivity.gradients(errors[..., None]).items():
                projector = self.projectors[layer]
                inputs = sensitivity.inputs[layer]
                if self.settings.when == "step":  # a smaller α is the same as heavier rows
                    alpha_ratio = (self.alpha_decay[layer] or 1.0) ** progress
                    projector.absorb(self._rows(inputs) * math.sqrt(share / alpha_ratio), now=True)
                factors = gradients.flatten(0, 2), inputs.flatten(0, 1)
                if layer in directions:  # weights decay once, however many heads share them
                    directions[layer] = directions[layer] + projector.direction(*factors)
                else:
                    directions[layer] = projector.direction(*factors, self.settings.weight_decay)
        return directions

    def _absorb_inputs(self, layers: Sequence[Layer]) -> tuple[float, int]:
        """Add the tasks' inputs to Φ, unless each step has. Returns Σ error², and its terms."""
        settings = self.settings
        size = self.batch_size if settings.inputs == "batch-means" else self.model.chunk_size(1)
        squares = 0.0
        values = 0
        for task in self.tasks:
            sums: dict[Layer, Tensor] = {}
            for batch in task.batches(size):
                sensitivity = Sensitivity(self.model, self.point, batch)
                errors = self.model.likelihood.over(batch.y).loss_gradient(
                    sensitivity.outputs, batch.y
                )
                squares += float(errors.square().sum())
                values += errors.numel()
                for layer, inputs in sensitivity.inputs.items():
                    if layer not in layers:
                        continue
                    if settings.inputs == "task-means":
                        sums[layer] = sums.get(layer, 0) + inputs.sum(0)
                    elif settings.when == "task":
                        self.projectors[layer].absorb(self._rows(inputs))
            for layer, total in sums.items():
                self.projectors[layer].absorb(total / len(task))
        return squares, values

    def _rows(self, inputs: Tensor) -> Tensor:
        return inputs.flatten(0, 1) if self.settings.inputs == "examples" else inputs.mean(0)
