"""Running a Pyro program at given unconstrained values, and finding out what it contains."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from bayes_cl.models.programs import structure as rules
from bayes_cl.models.programs.structure import Structure
from bayes_cl.posteriors import Gaussian, Layout, Sites
from bayes_cl.randomness import seeded
from bayes_cl.task import Task

Program = Callable[..., Any]
Message = dict[str, Any]


def unwrapped(fn: dist.Distribution) -> dist.Distribution:
    while isinstance(
        fn, torch.distributions.Independent | dist.torch_distribution.ExpandedDistribution
    ):
        fn = fn.base_dist
    return fn


class Run(poutine.messenger.Messenger):
    """One execution, with the latent sites set from `point`, or else drawn from their priors."""

    def __init__(self, point: Sites, dtype: torch.dtype) -> None:
        super().__init__()
        self.point, self.dtype = dict(point), dtype
        self.latent: dict[str, Message] = {}
        self.observed: dict[str, Message] = {}

    def of(self, program: Program, task: Task) -> Run:
        self.y = task.y
        with poutine.block(), pyro.validation_enabled(False), self:
            program(task.x, task.y, task.head)
        return self

    def values(self) -> Sites:
        return {name: site["value"] for name, site in self.latent.items()}

    def log_priors(self) -> Sites:
        return {
            name: _log_prob(site).sum()
            + site["transform"].log_abs_det_jacobian(self.point[name], site["value"]).sum()
            for name, site in self.latent.items()
        }

    def log_likelihood(self) -> Tensor:
        """(N,)."""
        terms = [_log_prob(site).reshape(len(self.y), -1).sum(1) for site in self.observed.values()]
        return sum(terms[1:], terms[0])

    def observation(self) -> dist.Distribution:
        """The distribution of y, expanded to its rows."""
        sites = list(self.observed.values())
        site = next((site for site in sites if site["value"] is self.y), sites[-1])
        fn = site["fn"]
        return fn.expand(site["value"].shape[: site["value"].dim() - fn.event_dim])

    def draw(self, msg: Message, *count: int) -> Tensor:
        try:
            return msg["transform"].inv(msg["fn"].sample(count).to(self.dtype))
        except NotImplementedError:
            raise rules.improper_prior(msg["name"]) from None

    def _pyro_sample(self, msg: Message) -> None:
        name = msg["name"]
        if site_is_subsample(msg):
            if msg["fn"].subsample_size is not None or msg["value"] is not None:
                raise rules.subsampled_plate(name)
        elif msg["is_observed"]:
            if not msg["infer"].get("_deterministic"):
                self.observed[name] = msg
        elif msg["fn"].support.is_discrete:
            raise rules.discrete_site(name)
        else:
            msg["transform"] = biject_to(msg["fn"].support)
            if name not in self.point:
                self.point[name] = self.draw(msg)
            msg["value"] = msg["transform"](self.point[name])
            self.latent[name] = msg

    def _pyro_param(self, msg: Message) -> None:
        raise rules.bare_parameter(msg["name"], "pyro")


class _Prototype(Run):
    """A run at small random values that carry gradients. It needs no prior that can be sampled."""

    def draw(self, msg: Message, *count: int) -> Tensor:
        shape = msg["transform"].inverse_shape(msg["fn"].shape())
        return (0.1 * torch.randn(shape, dtype=self.dtype, device=self.y.device)).requires_grad_()


def _log_prob(site: Message) -> Tensor:
    """Term by term: `to_event` over the rows is undone, so that a program without a plate works too."""
    fn = site["fn"]
    if site["mask"] is None and isinstance(site["scale"], int | float):
        while isinstance(fn, torch.distributions.Independent):
            fn = fn.base_dist
    with pyro.validation_enabled(False):
        return scale_and_mask(fn.log_prob(site["value"]), site["scale"], site["mask"])


def _prototype(program: Program, task: Task, dtype: torch.dtype) -> Run:
    with seeded(0):  # the same values on any rows
        return _Prototype({}, dtype).of(program, task)


def check(program: Program, structure: Structure, task: Task) -> None:
    real, blank = (
        _prototype(program, rows, structure.dtype) for rows in (task, structure.template)
    )
    rules.check_same_prior(real.log_priors(), blank.log_priors())
    for name, site in real.observed.items():
        rules.check_support(name, site["fn"].support.check(site["value"]), site["fn"].support, task)


def survey(program: Program, template: Task) -> Structure:
    dtype = template.y.dtype
    with torch.enable_grad():
        few, more = (_prototype(program, rows, dtype) for rows in rules.trial_rows(template))
        densities = few.log_priors()
    latent = [{name: value.shape for name, value in run.point.items()} for run in (few, more)]
    terms = [
        {name: _log_prob(site).shape for name, site in run.observed.items()} for run in (few, more)
    ]
    rules.check_shapes(latent, terms)
    rules.check_same_prior(densities, more.log_priors())
    rules.check_rows_apart(few.log_likelihood(), more.log_likelihood())
    parents, loc, precision = {}, {}, {}
    for name, site in few.latent.items():
        others = [other for other in few.point if other != name]
        if others and densities[name].requires_grad:
            slopes = torch.autograd.grad(
                densities[name],
                [few.point[o] for o in others],
                retain_graph=True,
                allow_unused=True,
            )
            if found := [
                other for other, slope in zip(others, slopes, strict=True) if slope is not None
            ]:
                parents[name] = found
        base, plain = unwrapped(site["fn"]), site["mask"] is None and site["scale"] == 1
        if (
            isinstance(base, torch.distributions.Normal | torch.distributions.LogNormal)
            and plain
            and name not in parents
        ):
            loc[name] = base.loc.detach().to(few.point[name]).expand(few.point[name].shape).clone()
            precision[name] = base.scale.to(dtype) ** -2
    wide = any(
        value.dtype == torch.float64 for value in (*densities.values(), few.log_likelihood())
    )
    layout = Layout(latent[0])
    return Structure(
        template,
        torch.float64 if wide else dtype,
        layout,
        Gaussian.from_diagonal(loc, precision),
        parents,
    )
