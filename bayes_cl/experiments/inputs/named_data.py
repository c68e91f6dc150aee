"""A stream for a program that takes its data by name, from its batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import narwhals.stable.v2 as nw
import torch
from torch import Tensor

from bayes_cl.arguments import Arguments
from bayes_cl.columns import columns_by_argument
from bayes_cl.continual.refit import read_either_way
from bayes_cl.continual.state import State
from bayes_cl.data.stream import Stream, StreamTask, View
from bayes_cl.errors import InputError, unknown
from bayes_cl.frames import is_frame
from bayes_cl.models.base import Model, one_draw
from bayes_cl.models.programs.program import Program
from bayes_cl.models.programs.reading.failures import Unstructured
from bayes_cl.models.tasks import read_batches
from bayes_cl.posteriors import Gaussian, Sites
from bayes_cl.randomness import seeded
from bayes_cl.schemes import Auto
from bayes_cl.task import Task

TEST_FRACTION = 0.25


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NamedTask(StreamTask):
    """Its views hold the inputs side by side, and the observed values of the scored `site`.

    Attributes:
        prequential: whether its test rows are its training rows, predicted before they are learnt.
        given: the arguments as the user gave them, if the rows depend on each other. Only the
            learner can read them then, and `batch` is the stream's first.
    """

    batch: Task = field(compare=False)
    site: str | None = None
    prequential: bool = False
    given: dict[str, Any] | None = None

    @property
    def data(self) -> Task:
        return self.batch[self.train.rows]

    @property
    def test_data(self) -> Task:
        return self.batch[self.test.rows]


def named_stream(
    model: Program,
    batches: Sequence[Any],
    name: str = "batches",
    target: str | None = None,
    test_fraction: float = TEST_FRACTION,
    prequential: bool = False,
    read_all: Callable[[Model, Sequence[Any]], list[Task]] = read_batches,
) -> Stream:
    """Each batch is a task, of which a random share is held out to score the site `target` on.

    A prequential stream holds out nothing, and so its rows may depend on each other.
    """
    if not 0 <= test_fraction < 1:
        raise InputError(f"the test fraction must lie in [0, 1), not {test_fraction!r}")
    raw = prequential and not isinstance(batches[0], Task)
    if raw and as_learnt(model, batches[0])[1].roles.dependence:
        return _in_order(model, batches, name)
    try:
        read = read_all(model, batches)
    except InputError as error:
        if raw and Unstructured in (type(error), type(error.__cause__)):  # it has shown late
            return _in_order(model, batches, name)
        raise
    site = _scored_site(model, read[0], target, prequential) if test_fraction else None
    tasks = []
    classifies = False
    for index, batch in enumerate(read):
        observed = batch.y
        held = torch.zeros(len(batch), dtype=torch.bool)
        if site is not None:
            with seeded(index):
                theta = one_draw(model.initial(Gaussian(), [batch]))
                focused = model.focus(site, batch)
                observed = model.replicate(theta, batch, draw=False)[site][0]
                classifies = focused.moments(theta, batch.peek(1)).probs is not None
                rows = scorable(model, theta, batch, site)
                count = min(round(test_fraction * len(rows)), len(batch) - 1)
                held[rows if prequential else rows[torch.randperm(len(rows))[:count]]] = True
        parts = (~held | prequential, held)
        train, test = (View(batch.x, observed, part.nonzero()[:, 0]) for part in parts)
        own: Any = {"batch": batch, "site": site, "prequential": prequential}
        tasks.append(NamedTask(str(index), train, test, 1, batch.head, **own))
    scenario = "domain" if read[0].head is None else "task"
    notes = (f"Predictions are scored at site {site!r}.",) if site else ()
    kind = "classification" if classifies else "regression"
    return Stream(name, tuple(tasks), scenario, kind, notes)


def scorable(model: Model, theta: Sites, batch: Task, site: str) -> Tensor:
    """The rows that this site does not mask."""
    return model.focus(site, batch).log_likelihood(theta, batch)[0].nonzero()[:, 0]


def as_learnt(program: Program, batch: Any) -> tuple[Any, Task]:
    """A first batch as `Learner(program)` reads it, and the view of the program that takes it."""
    given = partial(Arguments.of, batch, None, None, {})
    return read_either_way(
        program.by_rows, Auto(), None, State(), lambda: read_batches(program, [batch])[0], given
    )


def _in_order(model: Program, batches: Sequence[Any], name: str) -> Stream:
    first = as_learnt(model, batches[0])[1]
    train, test = (View(first.x, first.y, torch.arange(count)) for count in (len(first), 0))
    task = partial(NamedTask, train=train, test=test, outputs=1, batch=first, prequential=True)
    tasks = (
        task(str(index), given=_arguments(model, batch)) for index, batch in enumerate(batches)
    )
    return Stream(name, tuple(tasks), "domain", "regression")


def _arguments(model: Program, batch: Any) -> dict[str, Any]:
    """By name, and with a frame's columns in their own library's types, which can be pickled."""
    if is_frame(batch):
        batch = columns_by_argument(model.signature.names, batch, {}, model.signature.valued)
    return {name: nw.to_native(value, pass_through=True) for name, value in batch.items()}


def _scored_site(model: Model, task: Task, target: str | None, optional: bool) -> str | None:
    observed = {
        name: site for name, site in model.schema([task]).row_sites.items() if site.observed
    }
    chosen = [name for name, site in observed.items() if target in (None, name, site.column)]
    if target is not None and not chosen:
        raise unknown("observed site", target, observed)
    if len(chosen) != 1 and optional:
        return None
    if len(chosen) != 1:
        raise InputError(
            f"one observed site is scored, and the program has {list(observed)}; "
            "say which as the target"
        )
    return chosen[0]
