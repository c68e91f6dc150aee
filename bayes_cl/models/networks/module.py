"""Any `nn.Module` as a Bayesian model."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.func import vmap

from bayes_cl.arguments import Arguments, long_axes, read_labels, with_classes
from bayes_cl.errors import InputError, unknown
from bayes_cl.models.base import SMALL, Belief, Inputs, Moments, NetworkModel, Selector, count_draws
from bayes_cl.models.networks import reading
from bayes_cl.models.networks.anatomy import Anatomy
from bayes_cl.models.networks.anatomy.survey import Survey
from bayes_cl.models.networks.anatomy.view import View
from bayes_cl.models.networks.calling import quiet_vmap, required_inputs
from bayes_cl.models.networks.curvature import gauss_newton
from bayes_cl.models.networks.heads import MultiHead
from bayes_cl.models.networks.layers import Hook, Intercept, Layer, Operation
from bayes_cl.models.networks.likelihoods import Likelihood
from bayes_cl.models.networks.likelihoods.base import with_gaps
from bayes_cl.models.networks.priors import (
    AROUND_WEIGHTS,
    Prior,
    Scale,
    erasure_warning,
    looks_trained,
    predicts_well,
)
from bayes_cl.models.networks.statistics import Measuring
from bayes_cl.posteriors import Block, Gaussian, Layout, Posterior, Sites
from bayes_cl.posteriors.growth import with_new_rows
from bayes_cl.randomness import exclusive, seeded
from bayes_cl.task import Head, Rows, Task

_MOST_ACTIVATIONS = 2**27  # the numbers that the forward pass of one chunk may compute
_PEEKED_ROWS = 256


@exclusive
def from_module(
    module: nn.Module,
    likelihood: Likelihood,
    prior_scale: Scale = None,
    select: Selector = None,
    prior_mean: str | None = None,
) -> ModuleModel:
    """Put independent N(prior_mean, prior_scale²) priors on a module's parameters.

    The model works on a copy in evaluation mode. Dropout is on only while a point estimate is
    trained. BatchNorm is frozen; one that was never trained takes the first task's statistics.

    Args:
        module: maps inputs (N, …), one or several by name, to outputs (N, …) or to something with
            `logits`, each row by itself.
        likelihood: one of `bayes_cl.likelihoods`, or an own subclass of its `Likelihood`.
        prior_scale: the prior sd; "fan_in" for 1/√(inputs + 1) in each layer, or
            "inverse_fan_in" for min(1, 64/inputs); "evidence" or "evidence_by_layer" to choose it
            on the first task; or a dict that gives sds by name, prefix or glob.
            Around "weights" the default is a tenth of each layer's rms, and "fan_in" for the last.
        select: the Bayesian parameters; the others stay as they are. "last" is the layer that
            computes the outputs, or the heads. Also a name, a prefix or a glob as in
            `named_parameters()`, a list of these, or a predicate. By default, all that have
            `requires_grad`.
        prior_mean: "zero", or "weights" for the module's own values, to keep what it has learnt.
            If neither is given, the first update chooses a prior that suits the weights, the
            layers and the data's units.
    """
    return ModuleModel(module, likelihood, Prior(prior_mean, prior_scale), select)


class ModuleModel(NetworkModel):
    """A module with a prior and a likelihood, and a Pyro program `model(x, y=None, head=None)`."""

    def __init__(
        self, module: nn.Module, likelihood: Likelihood, prior: Prior, select: Selector
    ) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"from_module needs an nn.Module, not {type(module).__name__}")
        if not isinstance(likelihood, Likelihood):
            raise InputError(
                "likelihood must be an instance such as likelihoods.Categorical(), "
                f"not {likelihood!r}"
            )
        self.module = copy.deepcopy(module)
        self.likelihood = likelihood
        self.prior = prior
        self.select = select
        self.has_heads = isinstance(module, MultiHead)
        self._required = required_inputs(module.body if isinstance(module, MultiHead) else module)
        self._trainable: set[str] = set()
        self._views: dict[Head, View] = {}
        self._recurrent_dropout: dict[nn.RNNBase, float] = {}
        self._convolves = False
        self._activations = 1
        self._statistics: Sites = {}  # all the heads' `points`
        self._adopt(self.module)
        prior.require_sites([name for name, _ in self.module.named_parameters()])
        if not self.has_heads:
            self._view(None)  # a selector that matches nothing is refused now

    def __call__(self, x: Inputs, y: Tensor | None = None, head: Head = None) -> Tensor:
        point = {}
        for name, value in self.weights(head).items():
            loc = self.prior.loc(value) + self._centre(name, head)
            prior = dist.Normal(loc, self._prior_sd(name, head))
            point[name] = pyro.sample(name, prior.to_event(value.dim()))
            zero = value.new_zeros(())
        for name, scale in self.likelihood.sites.items():
            point[name] = pyro.sample(
                name, dist.LogNormal(zero + self._centre(name, head), scale)
            ).log()
        observation = self.distribution(point, x, y, head)
        observed = None if y is None else self.likelihood.over(y).observed(y)
        with pyro.plate("rows", observation.batch_shape[-1]):
            return pyro.sample("y", observation, obs=observed)

    @property
    def prior_scale(self) -> Scale:
        return self.prior.describe()["prior_scale"]

    def with_prior_scale(self, scale: Scale | Prior) -> ModuleModel:
        model = copy.copy(self)
        scale = Prior("weights") if scale == AROUND_WEIGHTS else scale
        model.prior = scale if isinstance(scale, Prior) else replace(self.prior, scale=scale)
        return model

    def stretches(self, tasks: Sequence[Task]) -> dict[str, float]:
        found = {name: self._unit(name, head) for name, head in self._heads_of(tasks).items()}
        return {name: unit for name, unit in found.items() if unit != 1}

    def with_points(self, points: Mapping[Head, Sites]) -> ModuleModel:
        if not (points or self.points):
            return self
        model = copy.copy(self)
        model.points = points
        model._statistics = {name: value for own in points.values() for name, value in own.items()}
        return model

    @torch.no_grad()
    def with_statistics(self, task: Task, learnt: Sites | None) -> ModuleModel:
        view = self._view(task.head)
        body_too = learnt is None and not self.keeps_weights
        new = {
            name: value.clone()
            for name, value in view.untrained.items()
            if body_too or (self.has_heads and name.startswith("heads."))
        }
        if not new:
            return self
        model = self.with_points({**self.points, task.head: new})
        rows = next(task.batches(self.chunk_size(1), shuffle=True))
        with Measuring(new):
            model.forward(self._own([task]) | (learnt or {}), rows.inputs, task.head)
        return model

    @contextmanager
    def dropping_out(self) -> Iterator[None]:
        parts = [part for part in self.module.modules() if not hasattr(part, "running_mean")]
        modes = [part.training for part in parts]
        try:
            for part in parts:
                part.training = True
            for part, rate in self._recurrent_dropout.items():
                part.dropout = rate
            yield
        finally:
            for part, mode in zip(parts, modes, strict=True):
                part.training = mode
            for part in self._recurrent_dropout:
                part.dropout = 0.0

    def module_at(self, point: Sites) -> nn.Module:
        folded = self.prior.units.fold(dict(self.module.named_parameters()) | point)
        return self._copy_at(point | folded)

    def weights(self, head: Head) -> Sites:
        return self._view(head).weights()

    def inventory(self) -> dict[str, str]:
        """Every parameter and buffer, as "bayesian" or "frozen". A head is listed once used."""
        bayesian = {name for view in self._views.values() for name in view.bayesian}
        names = [
            name for name, _ in (*self.module.named_parameters(), *self.module.named_buffers())
        ]
        return {name: "bayesian" if name in bayesian else "frozen" for name in names}

    def restricted(self, select: Selector, point: Sites) -> ModuleModel:
        return ModuleModel(self._copy_at(point), self.likelihood, self.prior, select)

    def forward(
        self, point: Sites, x: Inputs, head: Head, hooks: Mapping[str, Hook] | None = None
    ) -> Tensor:
        view = self._view(head)
        rows = {"x": x} if isinstance(x, Tensor) else x
        if view.survey and view.survey.form.keys() != rows.keys():
            raise InputError(f"this needs the module's inputs by name: {list(view.survey.form)}")
        if self.prior.units.entry:
            rows = {**rows, "x": self.prior.units.standardise(rows["x"])}
        count = len(next(iter(rows.values())))
        weights = {name: point[name] for name in view.bayesian}
        known = {
            name: self._statistics[name] for name in view.untrained if name in self._statistics
        }
        with Intercept(weights, hooks) if hooks else nullcontext():
            outputs = view.run(weights | known, rows)
        return view.arranged(outputs).reshape(count, -1)

    def distribution(
        self, point: Sites, x: Inputs, y: Tensor | None, head: Head
    ) -> dist.Distribution:
        view = self._view(head)
        if y is None and view.survey and view.survey.class_axis:
            rows = {"x": x} if isinstance(x, Tensor) else x
            y = torch.zeros_like(view.arranged(view.run(view.weights(), rows))[..., 0])
        likelihood = self.likelihood if y is None else self.likelihood.over(y)
        return likelihood.distribution(self.forward(point, x, head), point)

    def outputs(self, theta: Sites, task: Task) -> Tensor:
        outputs = self._outputs(theta, task)
        # Rows that are kept from before a class arrived do not know of it.
        return outputs[..., : len(task.roles.classes)] if task.roles.classes else outputs

    def anatomy(self, tasks: Sequence[Task]) -> Anatomy:
        if len(tasks) == 1:
            return self._survey(tasks[0]).anatomy
        return Anatomy.join([self._survey(task).anatomy for task in tasks])

    def is_linear(self, tasks: Sequence[Task]) -> bool:
        """Whether the outputs are an affine function of the Bayesian parameters."""
        return self.anatomy(tasks).linear

    def factorises(self, tasks: Sequence[Task]) -> bool:
        return self.has_heads and all(name.startswith("heads.") for name in self.layout(tasks))

    def read(self, given: Arguments, like: Task | None) -> Task:
        return reading.read(given, like, self._required, bool(self._view(given.head).growing))

    def prepare(self, task: Task) -> Task:
        view = self._view(task.head)
        inputs, outputs = self._fitted(task)
        given = task
        task = task.replace(rows=inputs | {"y": task.y.to(outputs.device)})
        task = task.replace(roles=replace(task.roles, filler=view.filler_for(task)))
        if view.growing:
            task = with_classes(task, ())
        survey = self._look_at(task)
        y = self._targets(task, view.arranged(outputs))
        reading.require_same_numbers(given, inputs | {"y": y})
        view.classes = len(task.roles.classes) or view.classes
        roles = replace(task.roles, padding=survey.padding)
        return task.replace(rows=inputs | {"y": y}, roles=roles)

    def made_up_targets(self, task: Task) -> Tensor:
        view = self._view(task.head)
        if view.growing:
            raise InputError("GrowingLinear has no classes yet; call update first")
        outputs = self._fitted(task)[1][:1].flatten(1)
        theta = dict.fromkeys(self.likelihood.sites, outputs.new_zeros(()))
        y = self.likelihood.distribution(torch.zeros_like(outputs), theta).sample()
        y = y[:, 0] if y.shape == (1, 1) else y
        return y.expand(len(task), *y.shape[1:])

    def with_outcome(self, task: Task, values: Any) -> Task:
        if classes := task.roles.classes:
            places, labels = read_labels(values)
            if strange := [label for label in labels if label not in classes]:
                raise unknown("label", strange[0], classes)
            values = torch.tensor([classes.index(label) for label in labels])[places]
        return super().with_outcome(task.replace(roles=replace(task.roles, blank=())), values)

    def widen(self, earlier: Task, task: Task) -> Task:
        if earlier.head != task.head or len(earlier.roles.classes) >= len(task.roles.classes):
            return earlier
        return earlier.replace(roles=replace(earlier.roles, classes=task.roles.classes))

    def grow(self, prior: Belief, tasks: Sequence[Task]) -> Belief:
        for task in tasks:
            view = self._view(task.head)
            if not view.growing or view.growing[0] not in prior.layout:
                continue
            known = prior.layout[view.growing[0]][0]
            view.classes = max(known, len(task.roles.classes))
            if known < view.classes:
                prior = with_new_rows(prior, self.gaussian_prior([task]).split(view.growing)[0])
        return prior

    def extend(self, prior: Gaussian, tasks: Sequence[Task]) -> Gaussian:
        return super().extend(self.grow(prior, tasks), tasks)

    def warnings(self, prior: Posterior, tasks: Sequence[Task]) -> tuple[str, ...]:
        first = isinstance(prior, Gaussian) and prior.new.issuperset(self.layout(tasks))
        if self.keeps_weights or not first:
            return ()
        with seeded(0), torch.no_grad():
            rows = tasks[0].peek(min(_PEEKED_ROWS, self.chunk_size(1)))
            own = self._own([rows])
            outputs = self.forward(own, rows.inputs, rows.head)
        if predicts_well(self.likelihood.over(rows.y), outputs, rows.y, self.layout([rows]).size):
            return (erasure_warning("the module already predicts these rows well"),)
        view = self._view(rows.head)
        body = (value for name, value in own.items() if name not in view.last)
        if (self.has_heads or view.growing) and looks_trained(body):  # a new head cannot tell
            return (erasure_warning("the module's body looks trained"),)
        return ()

    def layout(self, tasks: Sequence[Task]) -> Layout:
        shapes = {name: value.shape for name, value in self._own(tasks).items()}
        return Layout(shapes) | dict.fromkeys(self.likelihood.sites, ())

    def gaussian_prior(self, tasks: Sequence[Task]) -> Gaussian:
        loc = {name: self.prior.loc(value) for name, value in self._own(tasks).items()}
        like = next(iter(loc.values()))
        loc |= {name: like.new_zeros(()) for name in self.likelihood.sites}
        heads = self._heads_of(tasks)
        if self.prior.units:
            loc = {name: one + self._centre(name, heads.get(name)) for name, one in loc.items()}
        sds = {name: self._prior_sd(name, head) for name, head in heads.items()}
        sds |= self.likelihood.sites
        precision = {
            name: torch.as_tensor(sds[name] ** -2, dtype=like.dtype, device=like.device)
            for name in loc
        }
        return Gaussian.from_diagonal(loc, precision)

    def log_prior(self, theta: Sites, tasks: Sequence[Task], sites: Collection[str]) -> Tensor:
        return self.gaussian_prior(tasks).split(sites)[0].log_prob(theta)

    def sample_prior(self, given: Sites, tasks: Sequence[Task], count: int) -> Sites:
        return given | self.gaussian_prior(tasks).split(given)[1].sample(count)

    def log_likelihood(self, theta: Sites, task: Task) -> Tensor:
        return self.likelihood.over(task.y).log_prob(self.outputs(theta, task), theta, task.y)

    def probe(self, theta: Sites, task: Task) -> Tensor:
        """Past the survey, which would take made-up rows for real ones."""
        points = ({name: theta[name][draw] for name in theta} for draw in range(count_draws(theta)))
        model = self.with_points({})
        outputs = torch.stack([model.forward(point, task.inputs, task.head) for point in points])
        return self.likelihood.over(task.y).log_prob(outputs, theta, task.y)

    def moments(self, theta: Sites, task: Task) -> Moments:
        return self.likelihood.over(task.y).moments(self.outputs(theta, task), theta, task.y)

    def simulate(self, theta: Sites, task: Task) -> Tensor:
        draws = self.likelihood.over(task.y).distribution(self.outputs(theta, task), theta).sample()
        return draws.reshape(len(draws), *task.y.shape)

    def constrain(self, theta: Sites, tasks: Sequence[Task]) -> Sites:
        return theta | {name: theta[name].exp() for name in self.likelihood.sites if name in theta}

    def initial(self, prior: Gaussian, tasks: Sequence[Task]) -> Sites:
        prior = self.extend(prior, tasks)
        own = self._own(tasks)
        for name, head in self._heads_of(tasks).items() if self.prior.units else ():
            own[name] = own[name] * self._unit(name, head) + self._centre(name, head)
        point = prior.loc | {name: value for name, value in own.items() if name in prior.new}
        if new := prior.new & set(self.likelihood.sites):
            y = tasks[0].peek(1000).y
            y = y[y == y] if y.isnan().any() else y
            guesses = self.likelihood.initial(y) if len(y) else {}
            point |= {name: value for name, value in guesses.items() if name in new}
        return point

    def curvature(self, point: Sites, tasks: Sequence[Task], structure: str) -> list[Block]:
        return gauss_newton(self, point, tasks, structure)

    def is_small(self, tasks: Sequence[Task]) -> bool:
        return super().is_small(tasks) and self.is_linear(tasks)

    def chunk_size(self, draws: int) -> int:
        most = min(256 if self._convolves else 2048, max(1, _MOST_ACTIVATIONS // self._activations))
        return min(most, max(16, 2**18 // draws))

    def describe(self) -> dict[str, Any]:
        return {"kind": "module", "likelihood": repr(self.likelihood), **self.prior.describe()}

    def _adopt(self, module: nn.Module) -> None:
        """Make our copy of the module, or a view of it with a new head, ready for use."""
        self._trainable |= {name for name, one in module.named_parameters() if one.requires_grad}
        module.eval().requires_grad_(False)
        self.device = next((value.device for value in module.state_dict().values()), self.device)
        for name, part in module.named_modules():
            if isinstance(part, nn.modules.batchnorm._BatchNorm) and part.running_mean is None:
                raise InputError(
                    f"BatchNorm {name!r} has no running statistics, "
                    "so rows would depend on each other"
                )
            if isinstance(part, nn.Embedding | nn.EmbeddingBag):
                part.sparse = False  # the prior's gradient is dense anyway
            if isinstance(part, nn.RNNBase):  # cuDNN differentiates them only in training mode
                self._recurrent_dropout.setdefault(part, part.dropout)
                part.train().dropout = 0.0
            self._convolves |= isinstance(part, nn.modules.conv._ConvNd)

    def _view(self, head: Head) -> View:
        if head not in self._views:
            module = self.module
            if isinstance(module, MultiHead):
                module = module.only(head)
                self._adopt(module)
            elif head is not None:
                raise InputError(
                    f"unknown head {head!r}: this module has no heads; wrap it in MultiHead"
                )
            self._views[head] = View(module, head, self.select, self._trainable)
        return self._views[head]

    def _fitted(self, task: Task) -> tuple[Rows, Tensor]:
        """The inputs in dtypes that the module takes, and its outputs for a few of them."""
        view = self._view(task.head)
        weights = view.weights()
        like = next(iter(weights.values()))
        run = partial(view.run, weights)
        return reading.fitted_inputs(task.inputs, like, run, bool(task.roles.padding))

    def _survey(self, task: Task) -> Survey:
        """What `prepare` has found, or else what these rows show."""
        survey = self._view(task.head).survey
        if survey is not None and survey.real:
            return survey
        with seeded(0):
            return self._look_at(task.peek(_PEEKED_ROWS))

    def _look_at(self, task: Task) -> Survey:
        survey = self._view(task.head).look_at(task, self.likelihood)
        self._activations = max(self._activations, 1 << survey.activations.bit_length())
        return survey

    def _own(self, tasks: Sequence[Task]) -> Sites:
        """The module's own values of the tasks' sites, for the most classes that any task has."""
        own: Sites = {}
        for task in sorted(tasks, key=lambda task: len(task.roles.classes)):
            self._survey(task)
            own |= self._view(task.head).weights(len(task.roles.classes))
        return own

    def _prior_sd(self, site: str, head: Head) -> float | Tensor:
        sd = self.prior.sd(self.module, site, self._view(head).last) * self._unit(site, head)
        width = self.prior.units.widths.get(site)
        return sd if width is None else sd * width.to(self.module.get_parameter(site))

    def _unit(self, site: str, head: Head) -> float:
        return self.prior.units.stretch if site in self._view(head).readout else 1.0

    def _centre(self, site: str, head: Head) -> float:
        """What the targets' units add to the site's prior mean."""
        units = self.prior.units
        if site in self.likelihood.sites:
            return math.log(units.target_spread)
        return units.target_centre if site in self._view(head).readout[1:] else 0.0

    def _heads_of(self, tasks: Sequence[Task]) -> dict[str, Head]:
        """For each Bayesian parameter, a head that uses it."""
        return {name: task.head for task in tasks for name in self._view(task.head).bayesian}

    @torch.no_grad()
    def _copy_at(self, point: Sites) -> nn.Module:
        module = copy.deepcopy(self.module)
        for name, value in (*module.named_parameters(), *module.named_buffers()):
            value.data = (self._statistics | point).get(name, value).to(value).clone()
            value.requires_grad_(name in self._trainable)
        return module

    def _targets(self, task: Task, outputs: Tensor) -> Tensor:
        """y, checked against a few rows of outputs, axis by axis."""
        y = task.y
        shape = tuple(outputs.shape[1:])
        flat = outputs.reshape(len(outputs), -1)
        both = f"a row's outputs have shape {shape}, and its y {tuple(y.shape[1:])}"
        view = self._view(task.head)
        if view.growing:
            if shape != (view.classes,):
                raise InputError(f"GrowingLinear must give one logit a row for each class; {both}")
            return y
        if self._survey(task).class_axis:
            y = y.new_zeros(len(y), *shape[:-1]) if "y" in task.roles.blank else y
            if long_axes(y.shape[1:]) != long_axes(shape[:-1]):
                raise InputError(f"each position needs a label, but {both}")
            y = y.reshape(len(y), *shape[:-1])
            return self.likelihood.over(y).targets(y, flat)
        if not self.likelihood.fits_axes(tuple(y.shape[1:]), shape):
            raise InputError(f"{both}, and {self.likelihood} cannot match their axes")
        try:
            return with_gaps(self.likelihood, y).targets(y, flat)
        except InputError as error:  # it knows only the flattened outputs
            raise InputError(f"{error} ({both})") if len(shape) > 1 else error from None

    def _outputs(self, theta: Sites, task: Task) -> Tensor:
        survey = self._survey(task)
        weights = {name: theta[name] for name in self._view(task.head).bayesian}
        inputs = task.inputs
        draws = count_draws(weights)
        if draws > 1 and survey.anatomy.lone_readout and not survey.anatomy.stochastic:
            return self._read_out(survey.anatomy.layers[0], weights, task)
        if draws > 16 and (size := self.layout([task]).size) <= 20 * SMALL:
            chunk = min(2**24 // size, _MOST_ACTIVATIONS // (survey.activations * len(task)) + 1)
            forward = vmap(lambda point: self.forward(point, inputs, task.head), chunk_size=chunk)
            # Some operations, such as recurrent layers, have no batching rule.
            with suppress(RuntimeError), quiet_vmap():
                return forward(weights)
        points = (
            dict(zip(weights, values, strict=True))
            for values in zip(*weights.values(), strict=True)
        )
        return torch.stack([self.forward(point, inputs, task.head) for point in points])

    def _read_out(self, layer: Layer, theta: Sites, task: Task) -> Tensor:
        """(S, N, K) by one product for all the draws, many times faster than one for each."""
        seen = []

        def record(operation: Operation, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            seen.append((x.flatten(1), bias))
            return operation(x, weight, bias)

        self.forward(self.weights(task.head), task.inputs, task.head, {layer.weight: record})
        [(features, own_bias)] = seen
        weight = theta[layer.weight]
        bias = theta[layer.bias] if layer.bias else own_bias
        outputs = (weight.flatten(0, 1) @ features.T).unflatten(0, weight.shape[:2])
        return (outputs if bias is None else outputs + bias[..., None]).mT
