"""Streams in which a generative model learns one class after another."""

from dataclasses import dataclass, replace
from typing import Any

from bayes_cl.data.scenarios import split
from bayes_cl.data.stream import Stream, StreamTask, View
from bayes_cl.task import Roles, Task


@dataclass(frozen=True, eq=False, repr=False)
class ClassTask(StreamTask):
    """The rows x of one class are all that there is to learn. The label only judges samples."""

    @property
    def label(self) -> int:
        return int(self.train.targets[self.train.rows[0]])

    @property
    def data(self) -> Task:
        return self._rows(self.train)

    @property
    def test_data(self) -> Task:
        return self._rows(self.test)

    def _rows(self, view: View) -> Task:
        return Task(view.x, head=self.head, roles=Roles(outcomes=("x",)))


def one_class_each(train: tuple[Any, Any], test: tuple[Any, Any], name: str) -> Stream:
    """A task and a head for each class of labelled images (x, y)."""
    stream = split(train, test, 1, "task", name)
    tasks = tuple(ClassTask(**vars(task)) for task in stream)
    return replace(stream, tasks=tasks, kind="generation")
