"""Running a model or a guide whose parameters are sites or point estimates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor, nn
from torch.distributions import transform_to

from bayes_cl.errors import InputError
from bayes_cl.models.networks.layers import Hook, Intercept
from bayes_cl.models.programs.call import Call
from bayes_cl.models.programs.evaluation import Evaluation, Sketch
from bayes_cl.models.programs.neural.parameters import Parameters, Substitute, narrowed
from bayes_cl.models.programs.pyro.run import Message, PyroRun, PyroRunner, evaluate, stacked
from bayes_cl.models.programs.reading.trials import TRIAL
from bayes_cl.models.programs.run import Site, bare_parameter
from bayes_cl.models.programs.runner import Read
from bayes_cl.posteriors import Sites
from bayes_cl.randomness import exclusive
from bayes_cl.task import Rows

_MOST_VECTORISED = 20_000  # values of θ. Beyond them a loop over the draws is quicker than `vmap`.


class ModelRun(PyroRun):
    """A Bayesian parameter is a latent site, and a point estimate is taken from `point`.

    Attributes:
        declared: each parameter's unconstrained value as the user gave it.
    """

    parameters: Parameters

    def execute(self) -> None:
        self.declared: Sites = {}
        self._values: Sites = {}
        self._substitute = Substitute()
        with _empty_store(), self._substitute:
            super().execute()

    def density(self, site: Site, value: Tensor) -> Tensor:
        if self.takes_grey(site) and not torch.is_grad_enabled():
            # torch's own takes four times as long, and half as long as a decoder.
            logits = site.fn.logits
            return torch.addcmul(logits.abs().sigmoid().log() - logits.relu(), logits, value)
        return super().density(site, value)

    def _pyro_param(self, msg: Message) -> None:
        if msg["value"] is not None:
            return
        name = msg["name"].replace("$$$", ".")
        if name not in self._values:
            own, constraint = _as_declared(name, msg)
            transform = transform_to(constraint)
            self.declared[name] = transform.inv(own)
            value = transform(self._unconstrained(name, self.declared[name]))
            self._values[name] = value
            if isinstance(own, nn.Parameter):  # a module ignores what `pyro.param` returns
                self._substitute.values[id(own)] = value
        msg["value"] = self._values[name]

    def _unconstrained(self, name: str, declared: Tensor) -> Tensor:
        if self.parameters.is_bayesian(name):
            prior = dist.Normal(self.zeros(()), self.parameters.prior_scale)
            return self.visit(name, Site(prior, tuple(declared.shape), None, 1, {}), None)
        if not self.parameters.is_point(name):
            raise bare_parameter(name, "pyro")
        return self._estimate(name, declared)

    def _estimate(self, name: str, declared: Tensor) -> Tensor:
        if name not in self.point:  # a trial, which must repeat though the first value is random
            is_fixed = isinstance(declared, nn.Parameter)
            return declared.detach().to(self.dtype) if is_fixed else made_up(declared, self.dtype)
        if self.point[name].shape != declared.shape:
            raise InputError(
                f"parameter {name!r} has shape {tuple(declared.shape)}, but earlier it had "
                f"{tuple(self.point[name].shape)}; it may not depend on the rows, so compute a "
                "row's values from its data"
            )
        return self.point[name]


class GuideRun(ModelRun):
    """Draws each local site. All its parameters are point estimates, unless the model's too."""

    def visit(self, name: str, site: Site, observed: Tensor | None) -> Tensor:
        if observed is not None:
            return observed
        if name not in dict(self.call.local):
            raise InputError(
                f"the guide samples {name!r}, but must sample only the model's continuous latents "
                f"of each row ({', '.join(dict(self.call.local)) or 'it has none'}); the scheme "
                "infers the others"
            )
        if not (site.fn.has_rsample and site.is_plain) or isinstance(site.fn, dist.Delta):
            raise InputError(
                f"the guide's site {name!r} must have a reparameterised density, neither scaled "
                "nor masked; a Delta would maximise over it"
            )
        site.value = site.fn.expand(site.shape).rsample()
        self.local[name] = site
        return site.value

    def _unconstrained(self, name: str, declared: Tensor) -> Tensor:
        return self._estimate(name, declared)


@dataclass(frozen=True, eq=False)
class NeuralRunner(PyroRunner):
    """Runs with one head's `points`, and with `hooks` on the layers whose weights they name."""

    parameters: Parameters
    points: Sites = field(default_factory=dict)
    hooks: Mapping[str, Hook] = field(default_factory=dict)
    layer_dtype: torch.dtype | None = None

    @cached_property
    def kinds(self) -> tuple[type[ModelRun], type[GuideRun]]:
        return _kinds(self.dtype, self.parameters)

    def sketch(self, call: Call, rows: Rows) -> Sketch:
        """A network is slow on a whole task, which only a constant could be tied to."""
        few = {name: values[: 2 * TRIAL] for name, values in rows.items()}
        return super().sketch(call, rows if call.constants else few)

    def each(self, read: Read, call: Call, theta: Sites, rows: Rows, count: int) -> Any:
        size = sum(theta[name][0].numel() for name, _ in call.shapes if name in theta)
        vectorise = size <= _MOST_VECTORISED
        return stacked(lambda point: self.once(read, call, point, rows), theta, count, vectorise)

    @exclusive
    def once(self, read: Read, call: Call, point: Sites, rows: Rows) -> Any:
        point = self.points | point
        hooks = self.hooks
        if self.layer_dtype:
            hooks = {name: partial(narrowed, self.layer_dtype, hooks.get(name)) for name in point}
        with Intercept(point, hooks) if hooks else nullcontext():
            return evaluate(read, Evaluation(self.kinds[0], call, point, rows))


def made_up(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Small values with this shape, the same on every call."""
    values = torch.arange(1, like.numel() + 1, dtype=torch.float64).square().sin()
    return (0.1 * values).reshape(like.shape).to(like.device, dtype)


@contextmanager
def _empty_store() -> Iterator[None]:
    """A `PyroModule` writes to the store whatever the handlers do."""
    store = pyro.get_param_store()
    try:
        with store.scope():
            yield
    finally:
        # `scope` unlinks the parameters of an SVI step under way, and reading links them again.
        list(store.values())


@cache
def _kinds(dtype: torch.dtype, parameters: Parameters) -> Any:
    settings = {"dtype": dtype, "parameters": parameters}
    return tuple(type(kind.__name__, (kind,), settings) for kind in (ModelRun, GuideRun))


def _as_declared(name: str, msg: Message) -> tuple[Tensor, constraints.Constraint]:
    """The parameter's first value and its constraint. A `PyroParam` leaves both in the store."""
    own = msg["args"][1] if len(msg["args"]) > 1 else None
    if own is not None:
        return own() if callable(own) else own, msg["kwargs"].get("constraint", constraints.real)
    store = pyro.get_param_store()
    if msg["name"] not in store:
        raise InputError(f"pyro.param({name!r}) needs a first value; the global store is not read")
    return store[msg["name"]], store.get_state()["constraints"][msg["name"]]
