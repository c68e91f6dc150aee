"""A table as a stream for a program: its columns as arguments, its gaps, and its plates' sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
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
from bayes_cl.experiments.inputs.named_data import named_stream
from bayes_cl.models.programs.program import Program
from bayes_cl.models.tasks import read_batches
from bayes_cl.task import Task

_ROWS = "the number of rows"  # stands in place of a column, for an argument that counts the rows
_MOST_UNKNOWN = 3  # arguments whose values are looked for


def table_stream(
    program: Program,
    path: str | Path,
    constants: Mapping[str, Any],
    task_column: str | None = None,
    tasks: int | None = None,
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
    columns = read_columns(
        path, wanted, task_column, valued=signature.valued, decimal=decimal, encoding=encoding
    )
    sample = _sample(columns.numbers())
    binding = _Binding(program, constants, {})
    found = columns.arguments.values()
    if lacking := [name for name in signature.required if name in wanted and name not in found]:
        binding = _with_sizes(binding, sample, lacking)
    columns, imputed = _settle_gaps(columns, binding, sample, missing)
    numbers = columns.numbers()
    parts = columns.cut(tasks)
    notes = [*columns.table.notes, *binding.notes()]

    def stream_of(numbers: pd.DataFrame) -> Stream:
        stream = named_stream(program, binding.tasks(numbers, parts), str(path), notes, **scoring)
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
        sizes: for each that is not given, the column whose plate it sizes, or else `_ROWS`.
    """

    program: Program
    constants: Mapping[str, Any]
    sizes: dict[str, str]

    def batch(self, rows: pd.DataFrame, highest: pd.Series) -> dict[str, Any]:
        """`highest` holds each column's largest value so far."""
        sizes = {
            name: len(rows) if column == _ROWS else int(highest[column]) + 1
            for name, column in self.sizes.items()
        }
        signature = self.program.signature
        others = {**self.constants, **sizes}
        return columns_by_argument(signature.names, rows, others, signature.valued)

    def tasks(self, numbers: pd.DataFrame, parts: Mapping[str, np.ndarray]) -> list[Task]:
        """The program counts rows within a task, so its refusal is told with the task's place."""
        place = ""

        def batches() -> Iterator[dict[str, Any]]:
            nonlocal place
            highest = numbers.min()
            for name, rows in parts.items():
                place = f"task {name!r}, whose row 0 is row {numbers.index[rows[0]]} of the table"
                highest = np.fmax(highest, numbers.iloc[rows].max())
                yield self.batch(numbers.iloc[rows], highest)

        try:
            return read_batches(self.program, batches())
        except InputError as error:
            raise InputError(f"in {place}: {error}") from error

    def read(self, rows: pd.DataFrame, **changes: int) -> Task:
        return read_batches(self.program, [self.batch(rows, rows.max()) | changes])[0]

    def refusal(self, rows: pd.DataFrame, **changes: int) -> InputError | None:
        try:
            self.read(rows, **changes)
        except InputError as error:
            return error
        return None

    def notes(self) -> list[str]:
        return [
            f"{name} is {_ROWS}."
            if column == _ROWS
            else f"{name} is the largest {column} so far, plus 1."
            for name, column in self.sizes.items()
        ]


def _sample(numbers: pd.DataFrame) -> pd.DataFrame:
    """A few rows with no gap to try the program on, which end with each column's largest index."""
    complete = numbers.dropna()
    complete = with_integers(complete if len(complete) else numbers.ffill().bfill().fillna(0))
    extremes = [int(complete[name].to_numpy().argmax()) for name in _indices(complete)]
    return complete.iloc[[*range(min(len(complete), 8)), *extremes]]


def _indices(rows: pd.DataFrame) -> list[str]:
    return [name for name in rows if rows[name].dtype == np.int64 and rows[name].min() >= 0]


def _with_sizes(binding: _Binding, sample: pd.DataFrame, lacking: list[str]) -> _Binding:
    """A size is accepted only if the program runs with it, and refuses the column with one less."""
    advice = (
        f"the program needs {', '.join(lacking)}, which the table lacks; "
        f"give it as in --constant {lacking[0]}=10"
    )
    if len(lacking) > _MOST_UNKNOWN:
        raise InputError(advice)
    values = {_ROWS: len(sample)} | {name: int(sample[name].max()) + 1 for name in _indices(sample)}

    def is_needed(guess: _Binding, name: str, column: str) -> bool:
        if column == _ROWS:
            return name in guess.read(sample).roles.counts
        error = guess.refusal(sample, **{name: values[column] - 1})
        return error is not None and isinstance(error.__cause__, IndexError)

    failure = None
    for columns in product(sorted(values, key=lambda name: -values[name]), repeat=len(lacking)):
        guess = replace(binding, sizes=dict(zip(lacking, columns, strict=True)))
        if error := guess.refusal(sample):
            failure = failure or error
        elif all(is_needed(guess, name, column) for name, column in guess.sizes.items()):
            return guess
    raise InputError(advice + (f". With a guess, {failure}" if failure else ""))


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
