"""A series in the loop: a batch joined to it, its filter checked, and its rows kept or dropped."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from bayes_cl.errors import Doubt, InputError
from bayes_cl.pasts import Kept, Past
from bayes_cl.pasts.coresets import Coreset
from bayes_cl.posteriors import Posterior
from bayes_cl.schemes import Info, Scheme, traits_of
from bayes_cl.task import Task

_GROWTH = 1.05  # of the rows, between two checks of a quadrature
_LATE_GROWTH = 1.5  # once it has the most nodes, and a check can only warn
_CHECKED_DRAWS = 16
_MOST_ERROR = 0.08  # in sds of the posterior
_MOST_NODES = 80


def continued(
    series: Any, scheme: Scheme, coreset: Coreset | None, task: Task, earlier: Task | None
) -> Task:
    """The joined rows, checked, and with the earlier ones faded if they are kept."""
    traits, name = traits_of(scheme), type(scheme).__name__
    keeps = bool(traits.keeps_rows or traits.choose)
    rows = series.length(earlier) if earlier else 0
    series.whole_reader.check(task, rows)
    if coreset is not None:
        raise InputError("a coreset would take rows out of the series; leave the coreset out")
    if not traits.takes_weights:
        raise InputError(
            f"this {name} does not learn a series; use bcl.Learner(model), SMC, NUTS, Laplace, or "
            "VCL with its own diagonal or full guide"
        )
    if earlier and keeps != series.is_whole(earlier):
        had, does = ("dropped", "needs them") if keeps else ("kept", "carries no filters")
        raise InputError(
            f"the series' rows were {had} so far, and this {name} {does}; keep the scheme"
        )
    if keeps:
        return series.faded(task, rows, traits.forgetting)
    return task if earlier else series.finer(task) or task  # it cannot be refined later


def followed(
    series: Any, task: Task, added: int, learn: Callable[[Task], tuple[Past, Info]]
) -> tuple[Task, Past, Info]:
    """The update, by a finer quadrature if need be, and the task that the next one goes on from."""
    past, info = learn(task)
    rows = series.length(task)
    told = {"filter": series.filter_of(task)}
    growth = _LATE_GROWTH if series.nodes(task) >= _MOST_NODES else _GROWTH
    is_due = added == rows or int(math.log(rows, growth)) > int(math.log(rows - added, growth))
    if not isinstance(past, Kept):
        task = series.without_rows(task, past.posterior.mean)
    elif is_due and (finer := series.finer(task)):
        error = told["filter_error"] = _error(series, past.posterior, task, finer)
        if error > _MOST_ERROR and series.nodes(finer) <= _MOST_NODES:
            return followed(series, finer, added, learn)
        if error > 2 * _MOST_ERROR:
            text = (
                f"the filter's quadrature may move the posterior by {error:.2g} sd; the outcome's "
                "density may have a jump in the state, or the state may hardly move"
            )
            doubt = Doubt(text, "quadrature", size=error / 2 / _MOST_ERROR)
            info = replace(info, warnings=(*info.warnings, doubt))
    approximation = f"{info.approximation}; the state is integrated out by {told['filter']}"
    return task, past, replace(info, approximation=approximation, details=info.details | told)


@torch.no_grad()
def _error(series: Any, posterior: Posterior, task: Task, finer: Task) -> float:
    """The sd of the log-likelihood's error. To first order no mean moves by more sds than that."""
    draws = posterior.sample(_CHECKED_DRAWS)
    coarse, fine = (series.advance(draws, one).log_likelihood for one in (task, finer))
    return round(float((coarse - fine).std().nan_to_num(math.inf)), 4)
