"""Any `nn.Module` as a Bayesian model."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from bayes_cl.errors import InputError, require_positive, unknown
from bayes_cl.models.base import SMALL, Moments, NetworkModel, Selector, count_draws
from bayes_cl.models.networks.anatomy import Anatomy, examine
from bayes_cl.models.networks.curvature import gauss_newton
from bayes_cl.models.networks.heads import MultiHead
from bayes_cl.models.networks.layers import Hook, Intercept, Layer, Operation
from bayes_cl.models.networks.likelihoods import Likelihood
from bayes_cl.posteriors import Block, Gaussian, Layout, Sites
from bayes_cl.task import Head, Task


def from_module(
    module: nn.Module,
    likelihood: Likelihood,
    prior_scale: float | str = 1.0,
    select: Selector = None,
) -> ModuleModel:
    """Put independent N(0, prior_scale²) priors on a module's parameters.

    The model works on a copy in evaluation mode: dropout is off, and BatchNorm is frozen.

    Args:
        module: maps (N, …) inputs to (N, K) outputs, each row by itself.
        likelihood: one of `bayes_cl.likelihoods`, or an own subclass of its `Likelihood`.
        prior_scale: the prior sd, or "fan_in" for 1/√(inputs + 1) in each layer.
        select: the Bayesian parameters; the others stay as they are. "last" is the last layer, or
            the heads. Also a name, a prefix or a glob as in `named_parameters()`, a list of these,
            or a predicate. By default, all that have `requires_grad`.
    """
    return ModuleModel(module, likelihood, prior_scale, select)


class ModuleModel(NetworkModel):
    """A module with a prior and a likelihood, and a Pyro program `model(x, y=None, head=None)`."""

    def __init__(
        self, module: nn.Module, likelihood: Likelihood, prior_scale: float | str, select: Selector
    ) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"from_module needs an nn.Module, not {type(module).__name__}")
        if not isinstance(likelihood, Likelihood):
            raise InputError(
                "likelihood must be an instance such as likelihoods.Categorical(), "
                f"not {likelihood!r}"
            )
        if prior_scale != "fan_in":
            require_positive(prior_scale=prior_scale)
        self.module = copy.deepcopy(module).eval()
        self.likelihood = likelihood
        self.prior_scale = prior_scale
        self.select = select
        self.has_heads = isinstance(module, MultiHead)
        self._trainable = {name for name, value in module.named_parameters() if value.requires_grad}
        self.module.requires_grad_(False)
        self._follow_device()
        self._weights: dict[Head, Sites] = {}
        self._anatomies: dict[Head, Anatomy] = {}
        for name, part in self.module.named_modules():
            if isinstance(part, nn.modules.batchnorm._BatchNorm) and part.running_mean is None:
                raise InputError(
                    f"BatchNorm {name!r} has no running statistics, "
                    "so rows would depend on each other"
                )
        if not self.has_heads:
            self.weights(None)  # a selector that matches nothing is refused now

    def __call__(self, x: Tensor, y: Tensor | None = None, head: Head = None) -> Tensor:
        point = {}
        for name, value in self.weights(head).items():
            prior = dist.Normal(torch.zeros_like(value), self._prior_scale(name))
            point[name] = pyro.sample(name, prior.to_event(value.dim()))
        for name, scale in self.likelihood.sites.items():
            point[name] = pyro.sample(name, dist.LogNormal(x.new_zeros(()), scale)).log()
        observation = self.likelihood.distribution(self.forward(point, x, head), point)
        with pyro.plate("rows", len(x)):
            return pyro.sample(
                "y", observation, obs=None if y is None else self.likelihood.observed(y)
            )

    def weights(self, head: Head) -> Sites:
        if head not in self._weights:
            if isinstance(self.module, MultiHead):
                own = self.module.head(head).named_parameters(f"heads.{head}")
                self._trainable |= {name for name, value in own if value.requires_grad}
                self.module.requires_grad_(False)
                self._follow_device()  # a body may have no tensors to tell it
            elif head is not None:
                raise InputError(
                    f"unknown head {head!r}: this module has no heads; wrap it in MultiHead"
                )
            parameters = {
                name: value
                for name, value in self.module.named_parameters()
                if not self.has_heads or name.startswith(("body.", f"heads.{head}."))
            }
            self._weights[head] = {
                name: parameters[name].detach() for name in self._selected(list(parameters))
            }
        return self._weights[head]

    def inventory(self) -> dict[str, str]:
        """Every parameter and buffer, as "bayesian" or "frozen". A head is listed once used."""
        bayesian = {name for weights in self._weights.values() for name in weights}
        names = [
            name for name, _ in (*self.module.named_parameters(), *self.module.named_buffers())
        ]
        return {name: "bayesian" if name in bayesian else "frozen" for name in names}

    def restricted(self, select: Selector, point: Sites) -> ModuleModel:
        model = ModuleModel(self.module, self.likelihood, self.prior_scale, select)
        for name, value in model.module.named_parameters():
            value.copy_(point.get(name, value))
        return model

    def forward(
        self, point: Sites, x: Tensor, head: Head, hooks: Mapping[str, Hook] | None = None
    ) -> Tensor:
        weights = {name: point[name] for name in self.weights(head)}
        arguments = (x, head) if self.has_heads else (x,)
        if not hooks:
            return functional_call(self.module, weights, arguments).reshape(len(x), -1)
        with Intercept(weights, hooks):
            outputs = functional_call(self.module, weights, arguments)
        return outputs.reshape(len(x), -1)

    def outputs(self, theta: Sites, task: Task) -> Tensor:
        weights = {name: theta[name] for name in self.weights(task.head)}
        anatomy = self._anatomy(task)
        only_readout = len(anatomy.layers) == 1 and anatomy.relu_network
        if count_draws(weights) > 1 and only_readout and not anatomy.stochastic:
            return self._read_out(anatomy.layers[0], weights, task)
        if count_draws(weights) > 16 and (size := self.layout([task]).size) <= 20 * SMALL:
            try:
                return vmap(
                    lambda point: self.forward(point, task.x, task.head), chunk_size=2**24 // size
                )(weights)
            except RuntimeError:
                pass  # some operations, such as recurrent layers, have no batching rule
        points = (
            dict(zip(weights, values, strict=True))
            for values in zip(*weights.values(), strict=True)
        )
        return torch.stack([self.forward(point, task.x, task.head) for point in points])

    def anatomy(self, tasks: Sequence[Task]) -> Anatomy:
        if len(tasks) == 1:
            return self._anatomy(tasks[0])
        return Anatomy.join([self._anatomy(task) for task in tasks])

    def is_linear(self, tasks: Sequence[Task]) -> bool:
        """Whether the outputs are an affine function of the Bayesian parameters."""
        return self.anatomy(tasks).linear

    def factorises(self, tasks: Sequence[Task]) -> bool:
        return self.has_heads and all(name.startswith("heads.") for name in self.layout(tasks))

    def prepare(self, task: Task) -> Task:
        weights = self.weights(task.head)
        like = next(iter(weights.values()))
        failure = None
        # Integer inputs are numbers unless the module can only take them as indices.
        for dtype in [like.dtype] if task.x.is_floating_point() else [like.dtype, torch.long]:
            try:
                outputs = self.forward(weights, task.x[:2].to(like.device, dtype), task.head)
            except (RuntimeError, IndexError, ValueError, TypeError) as error:
                failure = failure or error
            else:
                y = self.likelihood.targets(task.y.to(like.device), outputs)
                return task.replace(rows={"x": task.x.to(like.device, dtype), "y": y})
        raise InputError(f"x of shape {tuple(task.x.shape)} does not fit the module: {failure}")

    def layout(self, tasks: Sequence[Task]) -> Layout:
        shapes = {
            name: value.shape for task in tasks for name, value in self.weights(task.head).items()
        }
        return Layout(shapes) | dict.fromkeys(self.likelihood.sites, ())

    def gaussian_prior(self, tasks: Sequence[Task]) -> Gaussian:
        like = next(iter(self.weights(tasks[0].head).values()))
        loc = {name: like.new_zeros(shape) for name, shape in self.layout(tasks).items()}
        return Gaussian.from_diagonal(
            loc, {name: like.new_tensor(self._prior_scale(name) ** -2) for name in loc}
        )

    def log_prior(self, theta: Sites, tasks: Sequence[Task], sites: Collection[str]) -> Tensor:
        return self.gaussian_prior(tasks).split(sites)[0].log_prob(theta)

    def sample_prior(self, given: Sites, tasks: Sequence[Task], count: int) -> Sites:
        return given | self.gaussian_prior(tasks).split(given)[1].sample(count)

    def log_likelihood(self, theta: Sites, task: Task) -> Tensor:
        return self.likelihood.log_prob(self.outputs(theta, task), theta, task.y)

    def moments(self, theta: Sites, task: Task) -> Moments:
        return self.likelihood.moments(self.outputs(theta, task), theta, task.y)

    def simulate(self, theta: Sites, task: Task) -> Tensor:
        draws = self.likelihood.distribution(self.outputs(theta, task), theta).sample()
        return draws.reshape(len(draws), *task.y.shape)

    def constrain(self, theta: Sites, tasks: Sequence[Task]) -> Sites:
        return theta | {name: theta[name].exp() for name in self.likelihood.sites if name in theta}

    def initial(self, prior: Gaussian, tasks: Sequence[Task]) -> Sites:
        prior = self.extend(prior, tasks)
        point = dict(prior.loc)
        for task in tasks:
            point |= {
                name: value for name, value in self.weights(task.head).items() if name in prior.new
            }
        if new := prior.new & set(self.likelihood.sites):
            guesses = self.likelihood.initial(tasks[0].peek(1000).y)
            point |= {name: value for name, value in guesses.items() if name in new}
        return point

    def curvature(self, point: Sites, tasks: Sequence[Task], structure: str) -> list[Block]:
        return gauss_newton(self, point, tasks, structure)

    def is_small(self, tasks: Sequence[Task]) -> bool:
        return super().is_small(tasks) and self.is_linear(tasks)

    def chunk_size(self, draws: int) -> int:
        convolves = any(isinstance(part, nn.modules.conv._ConvNd) for part in self.module.modules())
        return min(256 if convolves else 2048, max(16, 2**18 // draws))

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "module",
            "likelihood": repr(self.likelihood),
            "prior_scale": self.prior_scale,
        }

    def _follow_device(self) -> None:
        self.device = next(
            (value.device for value in self.module.state_dict().values()), self.device
        )

    def _prior_scale(self, site: str) -> float:
        if site in self.likelihood.sites:
            return self.likelihood.sites[site]
        if not isinstance(self.prior_scale, str):
            return self.prior_scale
        parameter = self.module.get_parameter(site)
        weight = getattr(self.module.get_submodule(site.rpartition(".")[0]), "weight", None)
        weight = parameter if parameter.dim() > 1 or weight is None else weight
        return 1 / math.sqrt(weight[0].numel() + 1) if weight.dim() > 1 else 1.0

    def _selected(self, names: list[str]) -> list[str]:
        if self.select is None or callable(self.select):
            chosen = list(filter(self.select or self._trainable.__contains__, names))
            if not chosen:
                raise InputError(
                    "select matches no parameter"
                    if self.select
                    else "the module has no trainable parameter"
                )
            return chosen
        matched: set[str] = set()
        for pattern in [self.select] if isinstance(self.select, str) else self.select:
            if pattern == "last" and names:
                owner = names[-1].rpartition(".")[0]
                found = {
                    n
                    for n in names
                    if (n.startswith("heads.") if self.has_heads else n.rpartition(".")[0] == owner)
                }
            else:
                found = {
                    name
                    for name in names
                    if fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")
                }
            if not found:
                raise InputError(f"select matches nothing: {unknown('parameter', pattern, names)}")
            matched |= found
        if not matched:
            raise InputError("select matches no parameter")
        return [name for name in names if name in matched]

    def _anatomy(self, task: Task) -> Anatomy:
        if task.head not in self._anatomies:
            forward = partial(self.forward, head=task.head)
            x = task.template().x[[0, 1, 0, 1, 0, 1, 0]]
            self._anatomies[task.head] = examine(forward, self.weights(task.head), x, task.head)
        return self._anatomies[task.head]

    def _read_out(self, layer: Layer, theta: Sites, task: Task) -> Tensor:
        """(S, N, K) by one product for all the draws, many times faster than one for each."""
        seen = []

        def record(operation: Operation, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            seen.append((x.flatten(1), bias))
            return operation(x, weight, bias)

        self.forward(self.weights(task.head), task.x, task.head, {layer.weight: record})
        [(features, own_bias)] = seen
        weight = theta[layer.weight]
        bias = theta[layer.bias] if layer.bias else own_bias
        outputs = (weight.flatten(0, 1) @ features.T).unflatten(0, weight.shape[:2])
        return (outputs if bias is None else outputs + bias[..., None]).mT
