"""A Bayesian coreset (Campbell and Broderick, 2018), kept by merging and reducing.

    Σᵢ wᵢ log p(rowᵢ | θ) ≈ the log-likelihood of all the rows seen + a constant,    wᵢ ≥ 0

Its error is the sd, over the posterior, of the difference between the two sides, in nats. To first
order no mean moves by more sds than that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_cl.errors import Doubt, InputError, require_count
from bayes_cl.models import Model
from bayes_cl.models.base import SMALL
from bayes_cl.pasts.coresets.probes import Probes, draw_probes, log_likelihoods
from bayes_cl.pasts.coresets.reduction import STAND_INS, reduce_rows
from bayes_cl.pasts.coresets.selection import Coreset
from bayes_cl.posteriors import Posterior, Sites
from bayes_cl.task import Task, count_rows, merge_by_head

TOLERANCE = 0.1  # nats
MOST_ROWS = 4000  # a reduction takes time as the cube of the budget
_AUTOMATIC = (300, 1500)  # the least and the most rows of a budget that is chosen for the user
_PIECE = 2048  # the most new rows in one reduction
_FRESH_PROBES = 256
_SURGE = 3.0  # an error that grows by this factor in one update has done so because θ moved


class Summary(NamedTuple):
    """Weighted rows, and for each task the stand-ins (N, ·) for the errors of their reductions."""

    tasks: tuple[Task, ...] = ()
    errors: tuple[Tensor, ...] = ()

    def joined(self, task: Task) -> Summary:
        """With the task's rows too, in one task for each head and set of constants."""
        task = task[:]  # a streamed task is read once
        weights = torch.ones(len(task)) if task.weights is None else task.weights
        tasks = (*self.tasks, task.replace(weights=weights.double().cpu()))
        errors = (*self.errors, torch.zeros(len(task), STAND_INS, dtype=torch.float64))
        signed = [one.replace(weights=own.cpu()) for one, own in zip(tasks, errors, strict=True)]
        merged = merge_by_head([one.replace(weights=_weights([one])) for one in tasks])
        return Summary(tuple(merged), tuple(_weights([one]) for one in merge_by_head(signed)))


class Accuracy(NamedTuple):
    """Errors at the present posterior: measured for this update, and estimated for earlier ones."""

    budget: int
    own: float
    inherited: float

    @property
    def error(self) -> float:
        return math.hypot(self.own, self.inherited)

    def details(self) -> dict[str, Any]:
        return {
            "coreset_budget": self.budget,
            "coreset_error": self.own,
            "coreset_inherited_error": self.inherited,
        }

    def doubts(self, before: float) -> tuple[Doubt, ...]:
        """`before` is the last update's `error`."""
        if self.inherited > max(TOLERANCE, _SURGE * before):
            text = (
                "the posterior has left the region that earlier probes covered, and the weighted "
                f"rows may be off there by over {TOLERANCE} nats; learn the stream again in a "
                f"mixed order, or with more rows, as in Weighted(budget={self._more()})"
            )
            return (Doubt(text, "left the probes", size=self.inherited / TOLERANCE),)
        if self.error > TOLERANCE:
            text = (
                f"a budget of {self.budget} rows is too small: the weighted rows are off by over "
                f"{TOLERANCE} nats; learn the stream again with Weighted(budget={self._more()})"
            )
            return (Doubt(text, "small budget", size=self.error / TOLERANCE),)
        return ()

    def _more(self) -> int:
        return min(3 * self.budget, MOST_ROWS)


@dataclass(frozen=True)
class Weighted(Coreset):
    """At most `budget` real rows, weighted so that they stand for all the rows seen.

    Each update fits the declared prior to these rows and the new ones, and then reduces them to as
    few as the model allows. By default the budget is 6d² for d values, from 300 to 1,500.
    """

    def __post_init__(self) -> None:
        if self.size is not None or self.refine != "all" or self.scheme is not None:
            raise InputError("a weighted coreset has one setting, as in Weighted(budget=300)")
        require_count(budget=self.budget)
        if (self.budget or 0) > MOST_ROWS:
            raise InputError(f"budget would be {self.budget:,}, and the limit is {MOST_ROWS:,}")

    def withhold(self, memory: Sequence[Task], task: Task) -> tuple[tuple[Task, ...], list[Task]]:
        """Every row is fitted before any is chosen."""
        return (), [*memory, task]

    def reduce(
        self, model: Model, posterior: Posterior, summary: Summary, task: Task
    ) -> tuple[Summary, Accuracy]:
        """Rows that stand for the summary and the task, around a posterior that has seen both."""
        tasks = [*summary.tasks, task]
        least, most = _AUTOMATIC
        budget = self.budget or min(max(6 * model.layout(tasks).size ** 2, least), most)
        probes = draw_probes(model, posterior, tasks, 3 * min(budget, count_rows(tasks)) + 128)
        fresh = posterior.sample(_FRESH_PROBES)
        inherited = _inherited_error(model, fresh, summary)
        gaps = torch.zeros(_FRESH_PROBES, dtype=torch.float64)
        for piece in task.batches(_PIECE):
            summary, gap = _reduced(model, summary.joined(piece), probes, fresh, budget)
            gaps += gap
        return summary, Accuracy(budget, _spread(gaps), inherited)


def require_reducible(model: Model, tasks: Sequence[Task]) -> None:
    size = model.layout(tasks).size
    if model.anatomy(tasks).hidden_layers or size > SMALL:
        raise InputError(
            f"coresets.Weighted suits a model of at most {SMALL:,} values with no hidden "
            f"layers, and not this one of {size:,}; use Random or KCenter, or select= a layer"
        )
    if any(task.roles.classes for task in tasks):
        raise InputError(
            "coresets.Weighted cannot follow GrowingLinear, since a new class changes the "
            "likelihood of the rows that have gone; give the layer all its outputs at once"
        )


def _reduced(
    model: Model, summary: Summary, probes: Probes, fresh: Sites, budget: int
) -> tuple[Summary, Tensor]:
    """One reduction, and what it adds to the log-likelihood at each fresh probe."""
    before = _weights(summary.tasks)
    terms = log_likelihoods(model, probes.theta, summary.tasks)
    weights, errors = reduce_rows(terms, probes, before, torch.cat(summary.errors), budget)
    changed = weights != before
    gaps = log_likelihoods(model, fresh, summary.tasks)[:, changed].double()
    sizes = [len(task) for task in summary.tasks]
    parts = zip(summary.tasks, weights.split(sizes), errors.split(sizes), strict=True)
    kept = [
        (task.replace(weights=own)[own.nonzero()[:, 0]], signed[own > 0])
        for task, own, signed in parts
        if own.any()
    ]
    return Summary(*zip(*kept, strict=True)), gaps @ (weights - before)[changed]


def _inherited_error(model: Model, fresh: Sites, summary: Summary) -> float:
    if not summary.tasks:
        return 0.0
    terms = log_likelihoods(model, fresh, summary.tasks).double()
    return _spread(terms[terms.isfinite().all(1)] @ torch.cat(summary.errors).cpu())


def _spread(gaps: Tensor) -> float:
    """The sd over the probes, or its root mean square over several columns."""
    return float(gaps.var(0).mean().sqrt().nan_to_num(math.inf, math.inf))


def _weights(tasks: Sequence[Task]) -> Tensor:
    return torch.cat([task.weights.cpu() for task in tasks if task.weights is not None])
