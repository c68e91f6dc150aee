"""What every kind of past does. An update is

    lesson = past.target(task);    posterior = the scheme's fit to it;    past.absorb(posterior)

A past is a value, so an update that fails leaves it as it was.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple, Self

from bayes_cl.errors import Doubt
from bayes_cl.models import Model
from bayes_cl.pasts.coresets import Coreset
from bayes_cl.posteriors import Gaussian, Particles, Posterior, Sites
from bayes_cl.task import Task, count_rows, merge_by_head


class Earlier(NamedTuple):
    """Where a scheme that keeps rows may start from. Its answer does not depend on this.

    Attributes:
        draws: of the last posterior, which was the prior times the likelihood of `rows`.
        rows: the first tasks of this update, as they were then: unfaded, and with fewer classes.
        forgetting: the factor by which their weights have since been multiplied.
    """

    draws: Particles
    rows: tuple[Task, ...]
    forgetting: float


class Turn(NamedTuple):
    """What a past needs to know of an update, so that it can be retracted.

    Attributes:
        number: its place in the history.
        window: how many of the latest updates to keep apart.
        template: made-up rows like its own.
        earlier: the learner's templates before it.
        is_wary: whether one of the latest was a surprise, and may have dragged the posterior away.
        is_thrifty: whether to keep weighted rows apart only while few, or after a surprise.
        is_discreet: whether to keep no factor from which its few rows could be read.
    """

    number: int = -1
    window: int = 0
    template: Task | None = None
    earlier: tuple[Task, ...] | None = None
    is_wary: bool = False
    is_thrifty: bool = False
    is_discreet: bool = False


class Lesson(NamedTuple):
    """What one update fits: `prior` times the likelihood of the `old` and the `new` rows.

    Attributes:
        faded: the forgetting that has been applied already, so that the scheme must apply none.
        held: the rows that a coreset holds back from this update.
        anchors: {site: (2, *shape)}, where `prior` was fitted, for the update's check.
        last: the posterior of the `old` rows, of whatever kind it is.
        replayed: rows that `prior` has seen, for a scheme that trains on them again.
        stands_in: whether `old` stands for the `new` rows too, which are then not fitted.
        summaries: what will be remembered in place of all these rows.
    """

    prior: Posterior
    new: Sequence[Task]
    old: Sequence[Task] = ()
    earlier: Earlier | None = None
    faded: float = 1.0
    held: tuple[Task, ...] = ()
    anchors: Sites = {}  # noqa: RUF012
    turn: Turn = Turn()
    last: Posterior | None = None
    replayed: Sequence[Task] = ()
    stands_in: bool = False
    summaries: tuple[Any, ...] = ()

    @property
    def tasks(self) -> list[Task]:
        return [*self.old, *(() if self.stands_in else self.new)]


class Account(NamedTuple):
    """What a past adds to an update's `Info`, if it approximates anything itself.

    Attributes:
        again: whether the fit landed where its lesson is wrong. Nothing has been absorbed then, and
            the past that comes with this account must set the task's lesson anew.
    """

    form: str = ""
    details: Mapping[str, Any] = {}
    doubts: tuple[Doubt, ...] = ()
    again: bool = False


@dataclass(frozen=True, eq=False)
class Past(ABC):
    """All that a learner remembers of its data. Under Bayes, every row counts in it exactly once.

    Attributes:
        posterior: what the scheme last returned.
        held: a coreset's rows from each task, which `posterior` has not seen unless it replays.
    """

    posterior: Posterior = field(default_factory=Gaussian)
    held: tuple[Task, ...] = ()

    @classmethod
    @abstractmethod
    def following(cls, past: Past) -> Self:
        """A past of any kind as one of this kind, as when a checkpoint gets another scheme."""

    @abstractmethod
    def lesson(self, model: Model, tasks: Sequence[Task], forgetting: float) -> Lesson:
        """The fit that adds these rows to all that `posterior` has seen."""

    @abstractmethod
    def absorb(
        self, model: Model, lesson: Lesson, posterior: Posterior, coreset: Coreset | None
    ) -> tuple[Past, Account]:
        """The past once `posterior` has been fitted to the lesson."""

    @property
    @abstractmethod
    def apart(self) -> set[int]:
        """The updates whose parts of this past can still be told from the others'."""

    def target(
        self, model: Model, task: Task, forgetting: float, coreset: Coreset | None
    ) -> Lesson:
        """The lesson of a new task: its rows and the held ones, less those that are held now."""
        before = grown(model, self.held, [task])
        held, released = coreset.withhold(before, task) if coreset else ((), [*before, task])
        return self.lesson(model, merge_by_head(released), forgetting)._replace(held=held)

    def rehearsal(self, model: Model, task: Task, coreset: Coreset) -> Lesson:
        """The lesson of a new task, whole, with the held rows beside it."""
        before = grown(model, self.held, [task])
        held, replayed = coreset.withhold(before, task)[0], [rows for rows in before if len(rows)]
        return self.lesson(model, [task], 1.0)._replace(held=held, replayed=replayed)

    def settled(self, model: Model, tasks: Sequence[Task]) -> Past:
        """This past, once these tasks have shown the shapes of the model's sites."""
        return self

    @property
    def carried(self) -> Posterior:
        """The belief that the next update builds on."""
        return self.posterior

    @property
    def memory(self) -> tuple[Task, ...]:
        """The rows that a coreset has chosen."""
        return self.held

    @property
    def stored(self) -> int:
        """How many rows of data are in here."""
        return count_rows(self.held)


def grown(model: Model, earlier: Sequence[Task], tasks: Sequence[Task]) -> tuple[Task, ...]:
    """Earlier rows, as they are once sites have grown as they have in these tasks."""
    return tuple(reduce(model.widen, tasks, rows) if len(rows) else rows for rows in earlier)
