"""SVI with a user's own Pyro guide, projected onto the Gaussian that the next task needs."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoGuide
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from bayes_cl.engines.svi.loop import FusedAdam, isolated, run
from bayes_cl.engines.svi.plan import Plan
from bayes_cl.errors import InputError
from bayes_cl.models.base import Model, one_draw
from bayes_cl.posteriors import Gaussian, Particles, Sites
from bayes_cl.task import Task, minibatches

_DRAWS = 2000


class _Carry(poutine.messenger.Messenger):
    """Silences the declared priors that `prior` replaces, and weights the likelihood."""

    def __init__(self, prior: Gaussian, weight: float) -> None:
        super().__init__()
        self.prior, self.weight = prior, weight
        self.point: Sites = {}
        self.log_jacobian = torch.zeros(())

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        if msg["is_observed"]:
            msg["scale"] = msg["scale"] * self.weight
        elif msg["name"] in self.prior.loc:
            msg["mask"] = False

    def _pyro_post_sample(self, msg: dict[str, Any]) -> None:
        if not msg["is_observed"] and not site_is_subsample(msg):
            transform = biject_to(msg["fn"].support)
            value = self.point[msg["name"]] = transform.inv(msg["value"])
            if msg["name"] in self.prior.loc:
                self.log_jacobian = (
                    self.log_jacobian + transform.log_abs_det_jacobian(value, msg["value"]).sum()
                )


def fit_own_guide(
    model: Model, prior: Gaussian, task: Task, guide: Callable[..., Any], plan: Plan, full: bool
) -> tuple[Gaussian, Tensor]:
    """The Gaussian with the fitted guide's moments in unconstrained space, and each step's loss."""
    if not callable(model):
        raise InputError("a Pyro guide needs a model from from_pyro or from_module")
    if isinstance(guide, AutoGuide):
        raise InputError(
            f"give the guide's class, as in guide={type(guide).__name__}: each task needs a new one"
        )
    if full and model.layout([task]).size > _DRAWS / 20:
        raise InputError(
            f"{_DRAWS:,} draws of an own guide give no full covariance over more than {_DRAWS // 20} values"
        )
    weight = 1 / plan.kl_weight

    def program(x: Tensor, y: Tensor | None = None) -> Sites:
        with _Carry(prior, weight * len(task) / len(x)) as carry:
            model(x, y, task.head)
        if missing := set(prior.loc) - set(carry.point):
            raise InputError(
                f"an own guide cannot update {sorted(missing)}, which belong to another head"
            )
        if prior.loc:
            pyro.factor(
                "carried prior", prior.log_prob(one_draw(carry.point))[0] - carry.log_jacobian
            )
        return carry.point

    with isolated():
        fitted = (
            guide(program)
            if next(iter(inspect.signature(guide).parameters), "") == "model"
            else guide
        )
        first = task.peek(2)
        if missing := set(model.layout([task])) - set(
            poutine.trace(fitted).get_trace(first.x, first.y).nodes
        ):
            raise InputError(f"the guide does not sample {sorted(missing)}")
        svi = SVI(
            lambda step: program(step[0][0].x, step[0][0].y),
            lambda step: fitted(step[0][0].x, step[0][0].y),
            FusedAdam(lambda _: plan.lr, plan),
            Trace_ELBO(plan.samples),
        )
        losses = run(svi, minibatches([task], plan.batch_size), plan.steps) / weight
        with torch.no_grad():
            draws = [
                poutine.replay(program, poutine.trace(fitted).get_trace(first.x, first.y))(
                    first.x, first.y
                )
                for _ in range(_DRAWS)
            ]
    values = {name: torch.stack([draw[name] for draw in draws]) for name in draws[0]}
    if flat := [name for name, value in values.items() if (value == value[0]).all()]:
        raise InputError(
            f"the guide puts all its mass on one value of {flat}, which cannot be the next prior"
        )
    return Particles(values, torch.zeros(_DRAWS)).gaussian(full), losses
