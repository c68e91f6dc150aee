"""A Bayesian coreset (Campbell and Broderick, 2018), in two tiers.

    Σᵢ wᵢ log p(rowᵢ | θ) ≈ the log-likelihood of all the rows seen + a constant,    wᵢ ≥ 0

That must hold for the reserve wherever the posterior may go. The working rows are the few of it
that an update fits. For them it need hold only nearby, since they can be chosen again.

An error is the sd, over the posterior, of the difference between the two sides, in nats. To first
order no mean moves by more sds than that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from bayes_cl.errors import InputError, require_count
from bayes_cl.models import Model
from bayes_cl.models.base import SMALL
from bayes_cl.pasts.coresets.probes import Region, log_likelihoods
from bayes_cl.pasts.coresets.reduction import Limits, Readings, reduce_rows
from bayes_cl.pasts.coresets.reserve import ERRORS, ORIGIN, WEIGHT, WORKING, Reserve
from bayes_cl.pasts.coresets.selection import Coreset
from bayes_cl.posteriors import Posterior
from bayes_cl.task import Task

MOST_ROWS = 4000  # a reduction takes time as the cube of the budget
DENSE = 50  # the most values whose quadratics fit in a block. Beyond it, only like rows can merge.
_ROOM = 18  # the reserve of N rows is at least this times √N
_WORKING_ROWS = 200  # the fewest, unless fewer are exact
_ALLOWED = 0.04  # nats, for all the reductions of the reserve together
_CHECKS = 128  # probes that measure a reduction


class Plan(NamedTuple):
    """One reduction.

    Attributes:
        least: the rows that it leaves, unless fewer are exact.
        block: the most rows that are compared with each other.
        reach: how far its probes go, in sds.
        checked_reach: likewise for those that measure its error.
        fall: the power by which a probe's importance falls with its distance.
        allowed: the error that it may add, in nats.
        is_forced: whether it leaves no more than `least`, whatever the error.
    """

    least: int
    block: int
    reach: float
    checked_reach: float
    fall: float
    allowed: float
    is_forced: bool = False


@dataclass(frozen=True)
class Weighted(Coreset):
    """Real rows, weighted so that they stand for all the rows seen.

    By default a row goes only if the others are measured to stand for it. That leaves about 18√N
    of N rows, or a handful if the model has sufficient statistics. `budget` is a hard limit.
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

    def room(self, seen: float) -> int:
        """The rows that may stand for so many, for the asking."""
        return self.budget or round(_ROOM * math.sqrt(max(seen, 2500)))

    def thin(
        self, model: Model, posterior: Posterior, reserve: Reserve, origin: int, last: int
    ) -> Tensor:
        """A ledger in which fewer rows of this origin have weight. The `last` left so many.

        Errors add in squares. So each thinning may spend the share that its new rows have brought.
        """
        ledger = reserve.ledger.clone()
        size, seen = posterior.layout.size, float(ledger[:, WEIGHT].sum())
        region = Region.around(model, posterior, reserve.tasks)
        if size <= DENSE:
            region = region.without_outliers(model, reserve.tasks, ledger[:, WEIGHT])
        own = ledger[:, ORIGIN] == origin
        weights = ledger[:, WEIGHT] * own
        count, own_seen = int(weights.count_nonzero()), float(weights.sum())
        plan = Plan(
            least=self.room(own_seen),
            # A model that was exact in a few rows needs no large blocks.
            block=min(_block(size, 1024), max(4 * last, 256) if last else count),
            reach=max(64, math.sqrt(seen / size)),  # there, a row's term has changed by about a nat
            checked_reach=16,
            fall=0.2,
            allowed=_ALLOWED * math.sqrt(min(max(count - last, 0) / own_seen, 1)),
        )
        if self.budget and count > self.budget:  # scarce rows serve the present first
            plan = plan._replace(is_forced=True, block=max(2 * self.budget, 512), fall=1.0)
        weights, errors = _reduced(model, region, reserve, weights, ledger[:, ERRORS], plan)
        ledger[own, WEIGHT], ledger[own, ERRORS] = weights[own], errors[own]
        return ledger


def with_fewer_working(model: Model, posterior: Posterior, reserve: Reserve) -> Reserve:
    """The reserve, with working rows that stand for the present ones around the posterior."""
    ledger = reserve.ledger.clone()
    region = Region.around(model, posterior, reserve.tasks)
    block = _block(posterior.layout.size, 512)
    plan = Plan(_WORKING_ROWS, block, reach=16, checked_reach=3, fall=0.4, allowed=_ALLOWED / 3)
    ledger[:, WORKING], _ = _reduced(
        model, region, reserve, ledger[:, WORKING], ledger[:, :0], plan
    )
    return reserve.with_ledger(ledger)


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


def _block(size: int, least: int) -> int:
    """Rows of a dense model stand for each other only if they are well over size²/2."""
    return 256 if size > DENSE else min(max(3 * size**2, least), 2048)


def _reduced(
    model: Model, region: Region, reserve: Reserve, weights: Tensor, errors: Tensor, plan: Plan
) -> tuple[Tensor, Tensor]:
    """New weights and stand-ins. Each round halves every block, if it can, and then regroups."""
    weights, errors = weights.clone(), errors.clone()
    tolerance = plan.allowed / math.sqrt(region.posterior.layout.size)
    while True:
        places = weights.nonzero()[:, 0]
        blocks = [places[own] for own in reserve.take(places).blocks(plan.block)]
        count = round((2.5 if plan.is_forced else 1.25) * len(blocks[0])) + 96
        fitting = region.probes(count, plan.reach, plan.fall, roaming=True)
        checking = region.probes(_CHECKS, plan.checked_reach, plan.fall)
        for own in blocks:
            tasks = reserve.take(own).tasks
            fit, check = [
                Readings(probes, log_likelihoods(model, probes.theta, tasks))
                for probes in (fitting, checking)
            ]
            least = plan.least
            if len(blocks) > 1:
                least = max(least * len(own) // len(places), len(own) // 2)
            most = least if plan.is_forced else len(own)
            limits = Limits(least, most, tolerance, float(weights[own].sum() / weights.sum()))
            weights[own], errors[own] = reduce_rows(fit, check, weights[own], errors[own], limits)
        left = int(weights.count_nonzero())
        has_arrived = 0 <= plan.least - left <= len(blocks)
        is_stuck = left > 0.7 * len(places) and not (plan.is_forced and left > plan.least)
        if len(blocks) == 1 or has_arrived or is_stuck:
            return weights, errors
