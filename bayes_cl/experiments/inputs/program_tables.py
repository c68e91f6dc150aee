"""A table as a stream for a program: its columns as arguments, its gaps, and its plates' sizes."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayes_cl.columns import columns_by_argument
from bayes_cl.data.stream import Stream
from bayes_cl.data.tables.cells import count_rows, some
from bayes_cl.data.tables.named_columns import NamedColumns, read_columns, with_integers
from bayes_cl.data.tables.scaling import Scaling
from bayes_cl.errors import InputError, require_choice, unknown
from bayes_cl.experiments.inputs.named_data import TEST_FRACTION, named_stream
from bayes_cl.models.programs.program import Program
from bayes_cl.models.tasks import read_batches
from bayes_cl.task import Task, groupings_of

_MOST_UNKNOWN = 3  # arguments whose values are looked for


def table_stream(
    program: Program,
    path: str | Path,
    constants: Mapping[str, Any],
    task_column: str | None = None,
    tasks: int | None = None,
    categorical: Collection[str] = (),
    missing: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    **scoring: Any,
) -> Stream:
    """The table's columns are the arguments of their names, in the user's own units."""
    require_choice("rule for missing cells", missing, None, "impute", "drop")
    signature = program.signature
    if extra := [name for name in constants if name not in signature.names]:
        raise unknown("argument", extra[0], signature.names)
    wanted = [name for name in signature.names if name not in constants]
    codes = [*categorical, *(name for name in program.reader.labels if name in wanted)]
    columns = read_columns(
        path,
        wanted,
        task_column,
        valued=signature.valued,
        categorical=codes,
        decimal=decimal,
        encoding=encoding,
    )
    sample = _sample(columns.values())
    binding = _Binding(program, constants)
    found = columns.arguments.values()
    if lacking := [name for name in signature.required if name in wanted and name not in found]:
        binding = _with_counts(binding, sample, lacking)
    columns, imputed = _settle_gaps(columns, binding, sample, missing)
    numbers = columns.values()
    parts = columns.cut(tasks)
    if task_column is not None and (share := scoring.get("test_fraction", TEST_FRACTION)):
        parts = _scorable(parts, share, columns.table.notes)

    def stream_of(numbers: pd.DataFrame) -> Stream:
        read = binding.tasks(numbers, parts)
        notes = [*dict.fromkeys(columns.table.notes), *binding.notes(read)]
        stream = named_stream(program, read, str(path), notes, **scoring)
        named = (replace(task, name=name) for task, name in zip(stream, parts, strict=True))
        return replace(stream, tasks=tuple(named))

    if not imputed:
        return stream_of(numbers)
    # Which rows are held out is known only once the program has read them, gaps filled.
    stream = stream_of(_imputed(numbers, imputed, list(parts.values())))
    training = [
        rows[task.train.rows.numpy()] for rows, task in zip(parts.values(), stream, strict=True)
    ]
    return stream_of(_imputed(numbers, imputed, training))


@dataclass(frozen=True)
class _Binding:
    """Where a program's arguments come from, if not from the columns of their names.

    Attributes:
        counts: those that are not given, and take the number of rows.
    """

    program: Program
    constants: Mapping[str, Any]
    counts: tuple[str, ...] = ()

    def batch(self, rows: pd.DataFrame) -> dict[str, Any]:
        signature = self.program.signature
        others = {**self.constants, **dict.fromkeys(self.counts, len(rows))}
        return columns_by_argument(signature.names, rows, others, signature.valued)

    def tasks(self, values: pd.DataFrame, parts: Mapping[str, np.ndarray]) -> list[Task]:
        """The program counts rows within a task, so its refusal is told with the task's place."""
        place = ""

        def batches() -> Iterator[dict[str, Any]]:
            nonlocal place
            for name, rows in parts.items():
                place = f"task {name!r}, whose row 0 is row {values.index[rows[0]]} of the table"
                yield self.batch(values.iloc[rows])

        try:
            return read_batches(self.program, batches())
        except InputError as error:
            raise InputError(f"in {place}: {error}") from error

    def read(self, rows: pd.DataFrame) -> Task:
        with warnings.catch_warnings(action="ignore"):  # the whole table will warn
            return read_batches(self.program, [self.batch(rows)])[0]

    def refusal(self, rows: pd.DataFrame) -> InputError | None:
        try:
            self.read(rows)
        except InputError as error:
            return error
        return None

    def notes(self, tasks: Sequence[Task]) -> Iterator[str]:
        yield from (f"{name} is the number of rows." for name in self.counts)
        for grouping in groupings_of(tasks):
            columns = " or ".join(grouping.columns)
            if labels := grouping.labels:
                yield f"{columns} has {len(labels):,} labels: {some(labels)}."
            for name in (name for name in grouping.sizes if name not in self.constants):
                if labels:
                    yield f"{name} is the number of labels of {columns} so far."
                else:
                    yield f"{name} is the largest {columns} so far, plus 1."


def _scorable(
    parts: Mapping[str, np.ndarray], share: float, notes: list[str]
) -> dict[str, np.ndarray]:
    """A task with too few rows to hold one out joins the next. The last joins the one before."""

    def suffice(names: list[str]) -> bool:
        count = sum(len(parts[name]) for name in names)
        return min(round(share * count), count - 1) > 0

    runs: list[list[str]] = []
    for name in parts:
        if not runs or suffice(runs[-1]):
            runs.append([])
        runs[-1].append(name)
    if len(runs) > 1 and not suffice(runs[-1]):
        runs[-2:] = [runs[-2] + runs[-1]]
    named = {" to ".join(dict.fromkeys([run[0], run[-1]])): run for run in runs}
    if joined := [name for name, run in named.items() if len(run) > 1]:
        notes.append(f"joined tasks that have too few rows to hold one out: {some(joined)}")
    return {name: np.concatenate([parts[one] for one in run]) for name, run in named.items()}


def _sample(values: pd.DataFrame) -> pd.DataFrame:
    """A few rows with no gap to try the program on."""
    complete = values.dropna()
    return with_integers((complete if len(complete) else values.ffill().bfill().fillna(0))[:9])


def _with_counts(binding: _Binding, sample: pd.DataFrame, lacking: list[str]) -> _Binding:
    """Of the arguments that the table lacks, those that are no plate's size must count the rows."""
    failures = []
    for size in range(len(lacking) + 1) if len(lacking) <= _MOST_UNKNOWN else ():
        for counts in combinations(lacking, size):
            guess = replace(binding, counts=counts)
            try:
                if {*counts} <= {*guess.read(sample).roles.counts}:
                    return guess
            except InputError as error:
                failures.append(str(error))
    causes = [one for one in failures if not one.startswith("the program needs")]
    raise InputError(
        f"the program needs {', '.join(lacking)}, which the table lacks; "
        f"give it as in --constant {lacking[0]}=10"
        + (f". With a guess, {causes[0]}" if causes else "")
    )


def _settle_gaps(
    columns: NamedColumns, binding: _Binding, sample: pd.DataFrame, missing: str | None
) -> tuple[NamedColumns, list[str]]:
    """The rows that are kept, and the columns to impute.

    A gap stays if the program takes it, as one does that masks it. Otherwise a row with no outcome
    is dropped, as is one with no target in any table, and a gap in an input follows `missing`.
    """
    gappy = [name for name in columns.headers if columns[name].missing.any()]
    if not gappy:
        return columns, []
    task = binding.read(sample)
    inputs = []
    for name in gappy:
        trial = sample.assign(**{name: [np.nan, *sample[name].iloc[1:]]})
        if binding.refusal(trial) is None:
            continue
        if columns.arguments[name] in task.roles.outcomes or missing == "drop":
            columns = columns.without_gaps(name)
        else:
            inputs.append(name)
    imputed = [name for name in inputs if columns[name].missing.any()]
    for name in imputed:
        column = columns[name]
        if sample[name].dtype == object:
            column.refuse(column.missing, "is a missing label; fill it in, or use --missing drop")
        if not task.rows[columns.arguments[name]].is_floating_point():
            column.refuse(column.missing, "is a missing index or mask; use --missing drop")
        if missing is None or column.missing.all():
            column.refuse(column.missing, "is missing; fill it in, or use --missing drop or impute")
        columns.table.notes.append(
            f"imputed {column.name!r} in {count_rows(column.missing.sum())} "
            f"(row {some(column.cells.index[column.missing])}) by the first task's training mean"
        )
    return columns, imputed


def _imputed(numbers: pd.DataFrame, names: list[str], tasks: list[np.ndarray]) -> pd.DataFrame:
    """Each gap holds the mean of its column in the first of the tasks that has a number there."""
    values = numbers[names].to_numpy(float)
    scaling = Scaling(values)
    for rows in tasks:
        scaling.learn(values[rows])
    return numbers.assign(**dict(zip(names, scaling.apply(values, scale=False).T, strict=True)))
