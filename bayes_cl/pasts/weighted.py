"""A past that is weighted rows. Those that go live on in the weights of the others."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from bayes_cl.errors import Doubt
from bayes_cl.models import Model
from bayes_cl.pasts.base import Account, Lesson, Past, Turn, grown
from bayes_cl.pasts.carried import as_gaussian
from bayes_cl.pasts.coresets import Coreset, Weighted
from bayes_cl.pasts.coresets.probes import log_likelihoods
from bayes_cl.pasts.coresets.reserve import ERRORS, ORIGIN, WEIGHT, WORKING, Reserve
from bayes_cl.pasts.coresets.weighted import (
    DENSE,
    MOST_ROWS,
    require_reducible,
    with_fewer_working,
)
from bayes_cl.pasts.kept import MIXED, Kept, renumbered
from bayes_cl.posteriors import Posterior, Sites
from bayes_cl.task import Task, count_rows

TOLERANCE = 0.1  # nats; a reserve that is further off is warned of
_WORKING_TOLERANCE = 0.03  # nats; a fit whose working rows are further off is made again
_FEW = 512  # so many rows cost a fit less than choosing among them would
_DRAWS = 256  # over which an error is measured
_PATIENCE = 3  # after a surprise, old rows wait until they are this many times what is due
_SURGE = 3.0  # an error that grows by this factor in one update has done so because θ moved


@dataclass(frozen=True, eq=False)
class WeightedRows(Kept):
    """`rows` is a reserve. An update fits the new rows and a few working rows that stand for it.

    The rows of each of the latest updates stand for that update alone. Older ones are mixed.

    Attributes:
        errors: for each task of `rows`, the stand-ins (N, ·) for the errors of its reductions.
        error: their size at the last posterior, in nats.
        working: for each task of `rows`, the weights (N,) of the working rows; or none, if all are.
        thinned: how many mixed rows there were when they were last thinned.
        thin_at: how many there will be when they are next.
        choose_at: likewise for the working rows.
        is_exact: whether the last thinning found that a few rows are exact.
    """

    errors: tuple[Tensor, ...] = ()
    error: float = 0.0
    working: tuple[Tensor, ...] = ()
    thinned: int = 0
    thin_at: int = 0
    choose_at: int = 0
    is_exact: bool = True

    @classmethod
    def following(cls, past: Past) -> Self:
        if isinstance(past, cls):
            return past
        kept = Kept.following(past)
        reserve = Reserve.of(kept.rows, origins=kept.origins or MIXED)
        return cls(kept.posterior, kept.held, base=kept.base)._with_reserve(reserve)

    def lesson(self, model: Model, tasks: Sequence[Task], forgetting: float) -> Lesson:
        rows = Reserve.of(self.rows, self.working).rows(WORKING)
        lesson = Kept(self.posterior, self.held, rows, self.base).lesson(model, tasks, forgetting)
        require_reducible(model, lesson.tasks)
        return lesson._replace(last=None)  # it was fitted to other rows, with another evidence

    def absorb(
        self, model: Model, lesson: Lesson, posterior: Posterior, coreset: Coreset | None
    ) -> tuple[Past, Account]:
        assert isinstance(coreset, Weighted)
        old = self._reserve(grown(model, self.rows, lesson.new)).faded(lesson.faded)
        draws = posterior.sample(_DRAWS)
        working_error, inherited = _errors(model, draws, old)
        if working_error > _WORKING_TOLERANCE:
            return replace(self, working=()), Account(again=True)

        reserve = old + Reserve.of(lesson.new, origins=lesson.turn.number)
        past, reserve, own = self._thinned(model, posterior, draws, reserve, coreset, lesson.turn)
        count = int(reserve.ledger[:, WORKING].count_nonzero())
        if count > max(past.choose_at, _FEW) and posterior.layout.size <= DENSE:
            reserve = with_fewer_working(model, posterior, reserve)
            left = int(reserve.ledger[:, WORKING].count_nonzero())
            past = replace(past, choose_at=_next_attempt(count, left))

        past = replace(
            past._with_reserve(reserve),
            posterior=posterior,
            held=(),
            base=as_gaussian(lesson.prior),
            error=math.hypot(own, inherited),
        )
        details = {
            "coreset_budget": coreset.room(float(reserve.ledger[:, WEIGHT].sum())),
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

    def chosen(self, numbers: Mapping[int, int]) -> Self:
        """All of them work, since a working row may stand for any other."""
        reserve = self._reserve(self.rows)
        ledger = reserve.ledger.clone()
        ledger[:, ORIGIN], places = renumbered(ledger[:, ORIGIN].long(), numbers)
        ledger[:, WORKING] = 0
        ledger[places, WORKING] = ledger[places, WEIGHT]
        ledger[:, WEIGHT] = ledger[:, WORKING]
        return replace(self._with_reserve(reserve.with_ledger(ledger)), choose_at=0)

    def joined(self, other: Self) -> Self:
        return self._with_reserve(self._reserve(self.rows) + other._reserve(other.rows))

    def _reserve(self, rows: Sequence[Task]) -> Reserve:
        return Reserve.of(rows, self.working, self.errors, self.origins or MIXED)

    def _with_reserve(self, reserve: Reserve) -> Self:
        pairs = zip(reserve.tasks, reserve.column(WEIGHT), strict=True)
        return replace(
            self,
            rows=tuple(task.replace(weights=own) for task, own in pairs),
            errors=reserve.column(ERRORS),
            working=reserve.column(WORKING),
            origins=tuple(own.long() for own in reserve.column(ORIGIN)),
        )

    def _thinned(
        self,
        model: Model,
        posterior: Posterior,
        draws: Sites,
        reserve: Reserve,
        coreset: Weighted,
        turn: Turn,
    ) -> tuple[Self, Reserve, float]:
        """The new rows and the mixed ones, each if they are due; and the error that this adds."""
        origins = reserve.ledger[:, ORIGIN]
        is_crowded = turn.is_thrifty and not turn.is_wary and len(reserve) > coreset.room(0)
        latest = origins.unique().flip(0)[: 0 if is_crowded else turn.window]
        is_old = ~torch.isin(origins, latest) | (origins == MIXED)
        count = int(reserve.ledger[is_old, WEIGHT].count_nonzero())
        new = int(((origins == turn.number) & ~is_old).sum())
        fewest = 4 * posterior.layout.size
        due = max(self.thin_at, fewest) * (_PATIENCE if turn.is_wary and turn.window else 1)
        chosen = []
        # Within their room only an exact reduction is made, which no surprise can spoil.
        if not turn.is_wary if new > coreset.room(new) else self.is_exact and new > fewest:
            chosen.append(turn.number)
        if count >= min(due, (coreset.budget or due) + 1):
            ledger = reserve.ledger.clone()
            ledger[is_old, ORIGIN] = MIXED
            reserve = reserve.with_ledger(ledger)
            chosen.append(MIXED)
        past, error = self, 0.0
        for origin in chosen:
            before = reserve.distinct()
            last = self.thinned if origin == MIXED else 0
            ledger = coreset.thin(model, posterior, before, origin, last)
            change = (ledger - before.ledger)[:, [WEIGHT]]
            error = math.hypot(error, _spread(_possible(_sums(model, draws, before.tasks, change))))
            own = ledger[:, ORIGIN] == origin
            had, has = (int(one[own, WEIGHT].count_nonzero()) for one in (before.ledger, ledger))
            given = count if origin == MIXED else new
            past = replace(past, is_exact=2 * has < min(given, coreset.room(0)))
            if origin != MIXED:
                ledger[own, WORKING] = ledger[own, WEIGHT]
            else:
                past = replace(past, thinned=has, thin_at=_next_attempt(had, has))
                if coreset.budget or 2 * own.sum() >= len(own):  # then they are soon chosen afresh
                    ledger[:, WORKING] = ledger[:, WEIGHT]
                    past = replace(past, choose_at=0)
            reserve = before.with_ledger(ledger)
        return past, reserve, error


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
