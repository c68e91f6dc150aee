"""Pyro's own ELBOs on the reference model: with the reference guide, or with a user's own."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import ELBO, SVI, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoGuide
from torch import Tensor

from bayes_cl.arguments import given_as_pair
from bayes_cl.engines.svi import reference
from bayes_cl.engines.svi.loop import FusedAdam, isolated, run
from bayes_cl.engines.svi.pairs import Weighted, pair_for
from bayes_cl.engines.svi.plan import Fit, Plan
from bayes_cl.engines.svi.sites import Prior
from bayes_cl.errors import InputError
from bayes_cl.models.base import Model
from bayes_cl.posteriors import Gaussian, Particles, Sites
from bayes_cl.task import Task, minibatches

_DRAWS = 2000


def fit_reference(
    source: Model, prior: Gaussian, tasks: Sequence[Task], start: Gaussian, plan: Plan
) -> Fit:
    """Train `reference.model` and `reference.guide`, with no shortcut."""
    pair = pair_for(source, prior, start)
    task = _one_head(source, prior, tasks, "reference=True")

    def rate(param: Tensor) -> float:
        is_loc = pyro.get_param_store().param_name(param).endswith(".loc")
        return plan.lr if is_loc else plan.scale_lr / 2  # the guide learns log-sds

    with isolated():
        elbo = TraceMeanField_ELBO(plan.samples)
        losses = _train(pair.batch_model, pair.batch_guide, elbo, rate, task, plan)
        fitted = {name: reference.mean_field(name, pair.start) for name in start.loc}
    loc = {name: normal.loc for name, normal in fitted.items()}
    precision = {name: 1 / normal.variance for name, normal in fitted.items()}
    return Fit(Gaussian.from_diagonal(loc, precision), losses, plan, "reference")


def fit_own_guide(
    source: Model,
    prior: Gaussian,
    tasks: Sequence[Task],
    guide: Callable[..., Any],
    plan: Plan,
    full: bool,
) -> Fit:
    """The Gaussian with the fitted guide's moments in unconstrained space."""
    pair = pair_for(source, prior)
    task = _one_head(source, prior, tasks, "an own guide")
    layout = source.layout(tasks)
    if isinstance(guide, AutoGuide):
        raise InputError(
            f"give the guide's class, as in guide={type(guide).__name__}: each task needs a new one"
        )
    if full and layout.size > _DRAWS / 20:
        raise InputError(
            f"{_DRAWS:,} draws of an own guide give no full covariance "
            f"over more than {_DRAWS // 20} values"
        )

    def model(*pair_of_rows: Tensor, **named: Any) -> None:
        rows = dict(zip(first.rows, pair_of_rows, strict=False)) | named
        pair.batch_model(first.replace(rows={name: rows[name] for name in first.rows}), len(task))

    def run_declared() -> None:
        pair_for(source, Gaussian()).batch_model(first, len(first))

    def draw() -> Sites:
        drawn = poutine.trace(_call).get_trace(guide, first)
        if missing := set(layout) - set(drawn.nodes):
            raise InputError(f"the guide does not sample {sorted(missing)}")
        declared = poutine.trace(poutine.replay(run_declared, drawn))  # a support may be latent
        nodes = declared.get_trace().nodes
        sites = Prior(prior, {name: nodes[name]["fn"] for name in layout})
        return sites.unconstrain({name: nodes[name]["value"].detach() for name in layout})

    first = task.peek(2)
    with isolated():
        if next(iter(inspect.signature(guide).parameters), "") == "model":
            guide = guide(model)
        draw()  # a guide that lacks a site is refused before any training
        losses = _train(
            pair.batch_model,
            lambda batch, size: _call(guide, batch),
            Trace_ELBO(plan.samples),
            lambda param: plan.lr,
            task,
            plan,
        )
        with torch.no_grad():
            draws = [draw() for _ in range(_DRAWS)]
    values = {name: torch.stack([point[name] for point in draws]) for name in layout}
    if flat := [name for name, value in values.items() if (value == value[0]).all()]:
        raise InputError(
            f"the guide puts all its mass on one value of {flat}, which cannot be the next prior"
        )
    return Fit(Particles(values, torch.zeros(_DRAWS)).gaussian(full), losses, plan, "own guide")


def _call(guide: Callable[..., Any], batch: Task) -> Any:
    """A user's guide takes the data as the user gave them."""
    if given_as_pair(batch):
        return guide(batch.x, batch.y)
    return guide(**batch.rows, **batch.constants, **dict.fromkeys(batch.roles.counts, len(batch)))


def _one_head(source: Model, prior: Gaussian, tasks: Sequence[Task], who: str) -> Task:
    if len(tasks) > 1:
        raise InputError(
            f'{who} takes one head at a time; give the coreset a size and refine="head"'
        )
    if others := set(prior.loc) - set(source.layout(tasks)):
        raise InputError(f"{who} cannot update {sorted(others)}, which belong to another head")
    return tasks[0]


def _train(
    model: Callable[[Task, int], Any],
    guide: Callable[[Task, int], Any],
    elbo: ELBO,
    rate: Callable[[Tensor], float],
    task: Task,
    plan: Plan,
) -> Tensor:
    """Each step's loss. A weight w on the KL is 1/w on the likelihood, and w on their sum."""
    svi = SVI(Weighted(1 / plan.kl_weight)(model), guide, FusedAdam(rate, plan), elbo)
    batches = (batch for ((batch, _),) in minibatches([task], plan.batch_size))
    return plan.kl_weight * run(lambda: svi.step(next(batches), len(task)), plan.steps)
