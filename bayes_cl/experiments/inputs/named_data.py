"""A stream for a program that takes its data by name: from batches, or from a table's columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from bayes_cl.columns import columns_by_argument
from bayes_cl.data.stream import Stream, StreamTask, View
from bayes_cl.data.tables import read_columns
from bayes_cl.errors import InputError, unknown
from bayes_cl.models.base import Model, one_draw
from bayes_cl.models.programs.program import Program
from bayes_cl.models.tasks import read_batches
from bayes_cl.posteriors import Gaussian
from bayes_cl.randomness import seeded
from bayes_cl.task import Task

_ROWS = "the number of rows"  # stands in place of a column, for an argument that counts the rows
_MOST_UNKNOWN = 3  # arguments whose values are looked for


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
    test_fraction: float = 0.25,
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
        label = getattr(batches[index], "attrs", {}).get("name", str(index))
        tasks.append(NamedTask(label, train, test, 1, batch.head, batch=batch, site=site))
    scenario = "domain" if read[0].head is None else "task"
    scored = [f"Predictions are scored at site {site!r}."] if site else []
    kind = "classification" if classifies else "regression"
    return Stream(name, tuple(tasks), scenario, kind, (*notes, *scored))


def table_stream(
    program: Program,
    path: str | Path,
    constants: Mapping[str, Any],
    task_column: str | None = None,
    tasks: int | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    **scoring: Any,
) -> Stream:
    """The table's columns are the arguments of their names, in the user's own units."""
    signature = program.signature
    if extra := [name for name in constants if name not in signature.names]:
        raise unknown("argument", extra[0], signature.names)
    wanted = [name for name in signature.names if name not in constants]
    frames = read_columns(path, wanted, task_column, tasks, decimal=decimal, encoding=encoding)
    batches = [columns_by_argument(signature.names, frame, dict(constants)) for frame in frames]
    missing = [name for name in signature.required if name not in batches[0]]
    sizes = _find_sizes(program, pd.concat(frames), constants, missing) if missing else {}
    for index, batch in enumerate(batches):
        so_far = pd.concat(frames[: index + 1]) if sizes else frames[index]
        for name, column in sizes.items():
            batch[name] = len(frames[index]) if column == _ROWS else int(so_far[column].max()) + 1
    notes = [
        f"{name} is {_ROWS}."
        if column == _ROWS
        else f"{name} is the largest {column} so far, plus 1."
        for name, column in sizes.items()
    ]
    named = [_Batch(batch, frame.attrs) for batch, frame in zip(batches, frames, strict=True)]
    return named_stream(program, named, str(path), [*frames[0].attrs["notes"], *notes], **scoring)


class _Batch(dict):
    def __init__(self, values: Mapping[str, Any], attrs: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.attrs = attrs


def _scored_site(model: Model, task: Task, target: str | None) -> str:
    observed = {name: site for name, site in model.observables(task).items() if site.observed}
    chosen = [name for name, site in observed.items() if target in (None, name, site.column)]
    if target is not None and not chosen:
        raise unknown("observed site", target, observed)
    if len(chosen) != 1:
        raise InputError(
            f"one observed site is scored, and the program has {list(observed)}; "
            "say which as the target"
        )
    return chosen[0]


def _find_sizes(
    program: Program, table: pd.DataFrame, constants: Mapping[str, Any], missing: list[str]
) -> dict[str, str]:
    """For each missing argument, the column whose plate it sizes, or else that it counts the rows.

    A size is accepted only if the program runs with it, and refuses the column with one less.
    """
    advice = (
        f"the program needs {', '.join(missing)}, which the table lacks; "
        f"give it as in --constant {missing[0]}=10"
    )
    if len(missing) > _MOST_UNKNOWN:
        raise InputError(advice)
    indices = [name for name in table if table[name].dtype == np.int64 and table[name].min() >= 0]
    extremes = [int(table[name].to_numpy().argmax()) for name in indices]
    rows = table.iloc[[*extremes, *range(min(len(table), 8))]]
    values = {_ROWS: len(rows)} | {name: int(table[name].max()) + 1 for name in indices}

    def read(sizes: Mapping[str, int]) -> Task:
        batch = columns_by_argument(program.signature.names, rows, {**constants, **sizes})
        return read_batches(program, [batch])[0]

    def is_needed(sizes: dict[str, int], name: str, column: str) -> bool:
        if column == _ROWS:
            return name in read(sizes).roles.counts
        try:
            read(sizes | {name: sizes[name] - 1})
        except InputError as error:
            return isinstance(error.__cause__, IndexError)
        return False

    failure = None
    for columns in product(sorted(values, key=lambda name: -values[name]), repeat=len(missing)):
        choice = dict(zip(missing, columns, strict=True))
        sizes = {name: values[column] for name, column in choice.items()}
        try:
            read(sizes)
        except InputError as error:
            failure = failure or error
            continue
        if all(is_needed(sizes, name, column) for name, column in choice.items()):
            return choice
    raise InputError(advice + (f". With a guess, {failure}" if failure else ""))
