"""What is read from a learner, and a run's history: the learner after each of several tasks."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Protocol, TypeVar

from bayes_cl.errors import InputError
from bayes_cl.models import Model
from bayes_cl.posteriors import Posterior
from bayes_cl.schemes import Info, Scheme
from bayes_cl.task import Head, Task


class LearnerLike(Protocol):
    """The part of `Learner` that an export reads."""

    model: Model
    scheme: Scheme
    seed: int

    @property
    def history(self) -> Sequence[Info]: ...
    @property
    def heads(self) -> list[Head]: ...
    @property
    def posterior(self) -> Posterior: ...
    def posterior_for(self, head: Head = None) -> Posterior: ...
    def template(self, head: Head = None) -> Task: ...
    def prepare(self, task: Task) -> Task: ...
    def prediction_method(self, head: Head = None) -> str: ...
    def read(
        self,
        x: Any,
        y: Any,
        head: Any,
        data: Mapping[str, Any],
        outcomes: str,
        latest: Task | None = None,
    ) -> Task: ...


AnyLearner = TypeVar("AnyLearner", bound=LearnerLike)


def as_snapshots(history: AnyLearner | Sequence[AnyLearner]) -> dict[int, AnyLearner]:
    """{the task, from 0, that it learnt last: the learner}."""
    learners = list(history) if isinstance(history, Sequence) else [history]
    if not learners or not all(hasattr(learner, "posterior_for") for learner in learners):
        raise InputError("give a Learner, or a list with a learner.snapshot() from after each task")
    tasks = [len(learner.history) - 1 for learner in learners]
    if -1 in tasks:
        raise InputError("the learner has seen no task yet; call update first")
    if any(first >= second for first, second in pairwise(tasks)):
        raise InputError(
            "each learner of a history must have seen more tasks than the last: "
            "keep learner.snapshot()"
        )
    last = learners[-1]
    for learner in learners:
        templates = [learner.template(head) for head in learner.heads]
        known = set(learner.heads) <= set(last.heads)
        if not known or learner.model.layout(templates) != last.model.layout(templates):
            raise InputError("the learners of a history must share one model")
    return dict(zip(tasks, learners, strict=True))
