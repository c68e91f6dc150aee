"""A stream for a program that takes its data by name, from its batches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from bayes_cl.data.stream import Stream, StreamTask, View
from bayes_cl.errors import InputError, unknown
from bayes_cl.models.base import Model, one_draw
from bayes_cl.models.tasks import read_batches
from bayes_cl.posteriors import Gaussian
from bayes_cl.randomness import seeded
from bayes_cl.task import Task

TEST_FRACTION = 0.25


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NamedTask(StreamTask):
    """Its views hold the inputs side by side, and the observed values of the scored `site`."""

    batch: Task = field(compare=False)
    site: str | None = None

    @property
    def data(self) -> Task:
        return self.batch[self.train.rows]

    @property
    def test_data(self) -> Task:
        return self.batch[self.test.rows]


def named_stream(
    model: Model,
    batches: Sequence[Any],
    name: str = "batches",
    notes: Sequence[str] = (),
    target: str | None = None,
    test_fraction: float = TEST_FRACTION,
) -> Stream:
    """Each batch is a task, of which a random share is held out to score the site `target` on."""
    if not 0 <= test_fraction < 1:
        raise InputError(f"the test fraction must lie in [0, 1), not {test_fraction!r}")
    read = read_batches(model, batches)
    site = _scored_site(model, read[0], target) if test_fraction else None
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
                scorable = focused.log_likelihood(theta, batch)[0].nonzero()[:, 0]  # not masked
                count = min(round(test_fraction * len(scorable)), len(batch) - 1)
                held[scorable[torch.randperm(len(scorable))[:count]]] = True
        train, test = (View(batch.x, observed, rows.nonzero()[:, 0]) for rows in (~held, held))
        tasks.append(NamedTask(str(index), train, test, 1, batch.head, batch=batch, site=site))
    scenario = "domain" if read[0].head is None else "task"
    scored = [f"Predictions are scored at site {site!r}."] if site else []
    kind = "classification" if classifies else "regression"
    return Stream(name, tuple(tasks), scenario, kind, (*notes, *scored))


def _scored_site(model: Model, task: Task, target: str | None) -> str:
    observed = {
        name: site for name, site in model.schema([task]).row_sites.items() if site.observed
    }
    chosen = [name for name, site in observed.items() if target in (None, name, site.column)]
    if target is not None and not chosen:
        raise unknown("observed site", target, observed)
    if len(chosen) != 1:
        raise InputError(
            f"one observed site is scored, and the program has {list(observed)}; "
            "say which as the target"
        )
    return chosen[0]
