"""A run's history: a learner as it was after each of several tasks."""

from collections.abc import Sequence
from itertools import pairwise

from bayes_cl.continual import Learner
from bayes_cl.errors import InputError


def as_snapshots(history: Learner | Sequence[Learner]) -> dict[int, Learner]:
    """{the task, from 0, that it learnt last: the learner}."""
    learners = list(history) if isinstance(history, list | tuple) else [history]
    snapshots = {
        len(learner.history) - 1: learner for learner in learners if isinstance(learner, Learner)
    }
    if not learners or not all(isinstance(learner, Learner) for learner in learners):
        raise InputError("give a Learner, or a list with a learner.snapshot() from after each task")
    if -1 in snapshots:
        raise InputError("the learner has seen no task yet; call update first")
    if len(snapshots) < len(learners) or any(
        first > second for first, second in pairwise(snapshots)
    ):
        raise InputError(
            "each learner of a history must have seen more tasks than the last: keep learner.snapshot()"
        )
    last = snapshots[max(snapshots)]
    for learner in snapshots.values():
        templates = [learner.template(head) for head in learner.heads]
        if not set(learner.heads) <= set(last.heads) or learner.model.layout(
            templates
        ) != last.model.layout(templates):
            raise InputError("the learners of a history must share one model")
    return snapshots
