"""A past that is weighted rows. Those that go live on in the weights of the others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from bayes_cl.errors import Doubt
from bayes_cl.models import Model
from bayes_cl.pasts.base import Account, Lesson, Past, grown
from bayes_cl.pasts.carried import as_gaussian
from bayes_cl.pasts.coresets import Coreset, Weighted
from bayes_cl.pasts.coresets.probes import log_likelihoods
from bayes_cl.pasts.coresets.reserve import ERRORS, WEIGHT, WORKING, Reserve
from bayes_cl.pasts.coresets.weighted import (
    DENSE,
    MOST_ROWS,
    require_reducible,
    with_fewer_working,
)
from bayes_cl.pasts.kept import Kept
from bayes_cl.posteriors import Posterior, Sites
from bayes_cl.task import Task, count_rows

TOLERANCE = 0.1  # nats; a reserve that is further off is warned of
_WORKING_TOLERANCE = 0.03  # nats; a fit whose working rows are further off is made again
_FEW = 512  # so many rows cost a fit less than choosing among them would
_DRAWS = 256  # over which an error is measured
_SURGE = 3.0  # an error that grows by this factor in one update has done so because θ moved


@dataclass(frozen=True, eq=False)
class WeightedRows(Kept):
    """`rows` is a reserve. An update fits the new rows and a few working rows that stand for it.

    Attributes:
        errors: for each task of `rows`, the stand-ins (N, ·) for the errors of its reductions.
        error: their size at the last posterior, in nats.
        working: for each task of `rows`, the weights (N,) of the working rows; or none, if all are.
        thinned: how many rows the reserve had when it was last thinned.
        thin_at: how many it will have when it is next.
        choose_at: likewise for the working rows.
    """

    errors: tuple[Tensor, ...] = ()
    error: float = 0.0
    working: tuple[Tensor, ...] = ()
    thinned: int = 0
    thin_at: int = 0
    choose_at: int = 0

    @classmethod
    def following(cls, past: Past) -> Self:
        if isinstance(past, cls):
            return past
        kept = Kept.following(past)
        return cls(kept.posterior, kept.held, Reserve.of(kept.rows).rows(WEIGHT), kept.base)

    def lesson(self, model: Model, tasks: Sequence[Task], forgetting: float) -> Lesson:
        rows = Reserve.of(self.rows, self.working).rows(WORKING)
        lesson = Kept(self.posterior, self.held, rows, self.base).lesson(model, tasks, forgetting)
        require_reducible(model, lesson.tasks)
        return lesson

    def absorb(
        self, model: Model, lesson: Lesson, posterior: Posterior, coreset: Coreset | None
    ) -> tuple[Past, Account]:
        assert isinstance(coreset, Weighted)
        old = Reserve.of(grown(model, self.rows, lesson.new), self.working, self.errors)
        old = old.faded(lesson.faded)
        draws = posterior.sample(_DRAWS)
        working_error, inherited = _errors(model, draws, old)
        if working_error > _WORKING_TOLERANCE:
            return replace(self, working=()), Account(again=True)

        reserve = old + Reserve.of(lesson.new)
        past, own = self, 0.0
        due = max(self.thin_at, 4 * posterior.layout.size)
        if len(reserve) >= min(due, (coreset.budget or due) + 1):
            before = reserve.distinct()
            ledger = coreset.thin(model, posterior, before, self.thinned)
            change = (ledger - before.ledger)[:, [WEIGHT]]
            own = _spread(_possible(_sums(model, draws, before.tasks, change)))
            reserve = before.with_ledger(ledger)
            thin_at = _next_attempt(len(before), len(reserve))
            past = replace(past, thinned=len(reserve), thin_at=thin_at, choose_at=0)
        count = int(reserve.ledger[:, WORKING].count_nonzero())
        if count > max(past.choose_at, _FEW) and posterior.layout.size <= DENSE:
            reserve = with_fewer_working(model, posterior, reserve)
            left = int(reserve.ledger[:, WORKING].count_nonzero())
            past = replace(past, choose_at=_next_attempt(count, left))

        past = replace(
            past,
            posterior=posterior,
            held=(),
            rows=reserve.rows(WEIGHT),
            base=as_gaussian(lesson.prior),
            errors=reserve.column(ERRORS),
            error=math.hypot(own, inherited),
            working=reserve.column(WORKING),
        )
        details = {
            "coreset_budget": coreset.room(reserve),
            "coreset_error": own,
            "coreset_inherited_error": inherited,
            "coreset_working_rows": count_rows(lesson.old),
            "coreset_working_error": working_error,
        }
        doubts = _doubts(past.error, inherited, self.error, coreset.budget)
        return past, Account("weighted rows", details, doubts)

    @property
    def carried(self) -> Posterior:
        return self.base

    @property
    def memory(self) -> tuple[Task, ...]:
        return self.rows


def _next_attempt(before: int, after: int) -> int:
    """Once the rows have grown by a share, so that the cost for each new row stays the same."""
    return after + max(after // 3 if after < 0.9 * before else after, 16)


def _errors(model: Model, draws: Sites, reserve: Reserve) -> tuple[float, float]:
    """Of the working rows against the reserve, and of the reserve by its stand-ins."""
    if not len(reserve):
        return 0.0, 0.0
    ledger = reserve.ledger
    signed = torch.column_stack([ledger[:, WORKING] - ledger[:, WEIGHT], ledger[:, ERRORS]])
    if not signed.any():
        return 0.0, 0.0
    gaps = _sums(model, draws, reserve.tasks, signed)
    return _spread(gaps[:, 0]), _spread(_possible(gaps[:, 1:]))


def _possible(gaps: Tensor) -> Tensor:
    """A Gaussian has draws that some row rules out."""
    return gaps[gaps.isfinite().all(1)]


def _sums(model: Model, draws: Sites, tasks: Sequence[Task], weights: Tensor) -> Tensor:
    """(S, K): the log-likelihood under each column of weights (N, K), a few rows at a time."""
    pieces = [piece for task in tasks for piece in task.batches(4096)]
    total = torch.zeros((), dtype=torch.float64)
    for piece, own in zip(pieces, weights.split([*map(len, pieces)]), strict=True):
        terms = log_likelihoods(model, draws, [piece]).double()
        impossible = (~terms.isfinite()).double() @ (own != 0).double() > 0
        total = total + (terms.nan_to_num(0, 0, 0) @ own).masked_fill(impossible, torch.nan)
    return total


def _spread(gaps: Tensor) -> float:
    """The sd over the draws, or its root mean square over several columns."""
    return float(gaps.var(0).mean().sqrt().nan_to_num(math.inf, math.inf))


def _doubts(error: float, inherited: float, before: float, budget: int | None) -> tuple[Doubt, ...]:
    """`before` is the last update's `error`."""
    if error <= TOLERANCE:
        return ()
    more = "Weighted()"
    if budget and 3 * budget <= MOST_ROWS:
        more = f"Weighted(budget={3 * budget}), or with no budget"
    if budget and inherited <= max(TOLERANCE, _SURGE * before):
        text = (
            f"a budget of {budget} rows is too small: the weighted rows are off by over "
            f"{TOLERANCE} nats; learn the stream again with {more}"
        )
        return (Doubt(text, "small budget", size=error / TOLERANCE),)
    remedy = f"with more rows, as in {more}" if budget else "under NUTS(), which keeps every row"
    text = (
        "the posterior has left the region that earlier probes covered, and the weighted rows may "
        f"be off there by over {TOLERANCE} nats; learn the stream again in a mixed order, "
        f"or {remedy}"
    )
    return (Doubt(text, "left the probes", size=error / TOLERANCE),)
