"""A table as a stream for a program: its columns as arguments, its gaps, and its plates' sizes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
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
from bayes_cl.experiments.inputs.named_data import TEST_FRACTION, as_learnt, named_stream
from bayes_cl.models import Model
from bayes_cl.models.programs.program import Program
from bayes_cl.models.tasks import read_batches
from bayes_cl.task import Task, groupings_of

_MOST_UNKNOWN = 3  # arguments whose values are looked for


def table_streams(
    programs: Sequence[Program],
    path: str | Path,
    constants: Mapping[str, Any],
    task_column: str | None = None,
    tasks: int | None = None,
    categorical: Collection[str] = (),
    missing: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    prequential: bool = False,
    **scoring: Any,
) -> list[Stream]:
    """The table's columns are the arguments of their names, in the user's own units.

    Each program takes its own columns, and all of them the same rows.
    """
    require_choice("rule for missing cells", missing, None, "impute", "drop")
    names = dict.fromkeys(name for program in programs for name in program.signature.names)
    if extra := [name for name in constants if name not in names]:
        raise unknown("argument", extra[0], names)
    read = partial(read_columns, path, task=task_column, decimal=decimal, encoding=encoding)
    bound = [
        _bound(_Binding(program, constants, prequential), read, categorical, missing)
        for program in programs
    ]
    shared = reduce(np.intersect1d, (columns.table.frame.index for _, columns, _ in bound))
    streams: list[Stream] = []
    for binding, columns, imputed in bound:
        lost = ~columns.table.frame.index.isin(shared)
        columns = replace(columns, table=columns.table.without(lost, "that another model lacks"))
        parts = columns.cut(tasks)
        share = scoring.get("test_fraction", TEST_FRACTION)
        if task_column is not None and share and not prequential:
            parts = _scorable(parts, share, columns.table.notes)
        stream_of = partial(binding.stream, parts, str(path), columns.table.notes, scoring)
        numbers = columns.values()
        rows = list(parts.values())
        if imputed and not prequential:
            # Which rows are held out is known only once a program has read them, gaps filled.
            like = streams[0] if streams else stream_of(_imputed(numbers, imputed, rows))
            rows = [own[task.train.rows.numpy()] for own, task in zip(rows, like, strict=True)]
        streams.append(stream_of(_imputed(numbers, imputed, rows) if imputed else numbers))
    return streams


def _bound(
    binding: _Binding,
    read: Callable[..., NamedColumns],
    categorical: Collection[str],
    missing: str | None,
) -> tuple[_Binding, NamedColumns, list[str]]:
    """With its counts found; its columns, less the rows that it cannot use; and those to impute."""
    signature = binding.program.signature
    own = {name: value for name, value in binding.constants.items() if name in signature.names}
    binding = replace(binding, constants=own)
    wanted = [name for name in signature.names if name not in own]
    codes = [*categorical, *(name for name in binding.program.reader.labels if name in wanted)]
    columns = read(wanted, valued=signature.valued, categorical=codes)
    sample = _sample(columns.values())
    found = columns.arguments.values()
    if lacking := [name for name in signature.required if name in wanted and name not in found]:
        binding = _with_counts(binding, sample, lacking)
    return binding, *_settle_gaps(columns, binding, sample, missing)


@dataclass(frozen=True)
class _Binding:
    """Where a program's arguments come from, if not from the columns of their names.

    Attributes:
        counts: those that are not given, and take the number of rows.
    """

    program: Program
    constants: Mapping[str, Any]
    prequential: bool = False
    counts: tuple[str, ...] = ()

    def batch(self, rows: pd.DataFrame) -> dict[str, Any]:
        signature = self.program.signature
        others = {**self.constants, **dict.fromkeys(self.counts, len(rows))}
        return columns_by_argument(signature.names, rows, others, signature.valued)

    def stream(
        self,
        parts: Mapping[str, np.ndarray],
        name: str,
        notes: Sequence[str],
        scoring: Mapping[str, Any],
        values: pd.DataFrame,
    ) -> Stream:
        """The program counts rows within a task, so its refusal is told with the task's place."""
        notes = list(dict.fromkeys(notes))
        place = ""

        def placed(batches: Sequence[Any]) -> Iterator[Any]:
            nonlocal place
            for (name, rows), batch in zip(parts.items(), batches, strict=True):
                place = f"task {name!r}, whose row 0 is row {values.index[rows[0]]} of the table"
                yield batch

        def read_all(model: Model, batches: Sequence[Any]) -> list[Task]:
            try:
                read = read_batches(model, placed(batches))
            except InputError as error:
                raise InputError(f"in {place}: {error}") from error
            notes.extend(self.notes(read))
            return read

        batches = [self.batch(values.iloc[rows]) for rows in parts.values()]
        settings = {"prequential": self.prequential, "read_all": read_all, **scoring}
        stream = named_stream(self.program, batches, name, **settings)
        named = (replace(task, name=name) for task, name in zip(stream, parts, strict=True))
        return replace(stream, tasks=tuple(named), notes=(*notes, *stream.notes))

    def read(self, rows: pd.DataFrame) -> Task:
        with warnings.catch_warnings(action="ignore"):  # the whole table will warn
            if self.prequential:
                return as_learnt(self.program, self.batch(rows))[1]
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
