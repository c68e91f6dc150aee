"""Reading a batch for a program that needs all its rows: which arrays grow, and in what dtypes.

An array is rows if it is as long as one that a site observes, and else it is a constant.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import combinations
from math import prod
from typing import Any

import torch
from torch import Tensor

from bayes_cl.arguments import Arguments
from bayes_cl.arrays import as_tensor
from bayes_cl.errors import InputError
from bayes_cl.frames import aligned, column_names
from bayes_cl.labels import Grouping
from bayes_cl.models.programs.call import Call, WholeCall
from bayes_cl.models.programs.evaluation import Evaluation, Sketch
from bayes_cl.models.programs.reading import dtypes, failures, roles
from bayes_cl.models.programs.reading.labels.probe import Probe
from bayes_cl.models.programs.reading.reader import Reader
from bayes_cl.models.programs.reading.trials import identical
from bayes_cl.models.programs.run import Arrays
from bayes_cl.models.programs.runner import Runner, at_point
from bayes_cl.models.programs.whole import data as whole
from bayes_cl.models.programs.whole.data import Data
from bayes_cl.models.programs.whole.survey import WholeStructure, check, survey
from bayes_cl.task import Roles, Rows, Task

_REMEMBERED = 2  # structures, with their compiled code: the last rows', and the present ones'


class WholeReader:
    """Makes each batch one task with all the earlier rows.

    Args:
        by_rows: the program's usual reader, which has the roles that the user gave.
        reason: why the rows cannot be taken apart.
    """

    def __init__(self, by_rows: Reader, device: torch.device, reason: str) -> None:
        self.by_rows = by_rows
        self.signature = by_rows.signature
        self.device = device
        self.reason = reason
        self._structures: dict[tuple, WholeStructure] = {}

    def read(self, given: Arguments, like: Task | None) -> Task:
        if given.head is not None:
            raise InputError("rows that depend on each other can have no heads; use a column")
        complete = given.outcomes == "required"
        as_pair = given.x is not None and given.y is not None and not given.named
        pair = zip("xy", self.signature.pair, strict=False) if as_pair else ()
        aliases = {old: new for old, new in pair if old != new}

        def read(values: dict[str, Any], groupings: tuple[Grouping, ...]) -> Task:
            roles.require_arguments(self.signature, values, like, complete)
            if like is None:
                return self.first(values, Roles(aliases=aliases, groupings=groupings))
            return self._next(Data.of(like), values, complete).task()

        return self.by_rows.labelled(given, like, self._probe, read)

    def _probe(self, task: Task) -> Probe:
        data = (
            Data.of(task) if task.roles.dependence else Data(task.rows, task.constants, task.roles)
        )
        data = self._cast(data)

        def bind(changed: Task) -> tuple[Call, Rows]:
            own = Data(changed.rows, changed.constants, data.roles).task()
            return replace(call, constants=own.constants, constants_key=own.constants.key), own.rows

        with self.explaining(data.task()):
            runner, call, _ = self._sketched(data.task())
            return Probe(runner, Task(rows=data.arrays, constants=data.constants), bind)

    def first(self, values: dict[str, Any], known: Roles) -> Task:
        """The task of these rows alone."""
        named = self.by_rows.rows
        fixed = [*self.by_rows.constants, *(name for one in known.groupings for name in one.tables)]
        columns = {name: own for name in values if (own := column_names(values[name]))}
        converted = {name: roles.as_constant(value, name) for name, value in values.items()}
        arrays = {
            name: value
            for name, value in converted.items()
            if isinstance(value, Tensor) and value.dim() and name not in fixed
            if not named or name in named
        }
        if not any(map(len, arrays.values())):
            raise InputError("there are no rows: give an array with one entry for each example")
        known = replace(known, outcomes=(), counts=(), columns=known.columns | columns)
        others = {name: value for name, value in converted.items() if name not in arrays}
        data = self._cast(Data(arrays, others, replace(known, dependence=self.reason)))
        data = data.with_roles(outcomes=self._outcomes(data))
        if len(data.sets) > 1 and not named:
            data = _with_observed_sets(data)
        data = data.with_roles(counts=self._counts(data))
        self._check(data, {})
        return data.task()

    def again(self, rows: Task) -> Task:
        """The task of rows that were read as independent ones."""
        counts = dict.fromkeys(rows.roles.counts, len(rows))
        return self.first(rows.rows | rows.constants | counts, rows.roles)

    def structure(self, task: Task) -> WholeStructure:
        key = task.constants.key
        found = self._structures.pop(key, None)
        if found is None:
            with self.explaining(task):
                found = survey(*self._sketched(task), task)
        self._structures = dict([*self._structures.items()][1 - _REMEMBERED :]) | {key: found}
        return found

    def check_indices(self, data: Data) -> None:
        """JAX counts a negative index from the end, unseen if it is in an array of NumPy's."""
        self.structure(data.task()).trial  # noqa: B018 (it raises for one that is out of range)
        for name, values in data.arrays.items():
            if values.dtype == torch.long and (values < 0).any() and self._is_index(data, name):
                raise InputError(f"{name} has {values.min()}, but indices begin at 0")

    def _is_index(self, data: Data, name: str) -> bool:
        """Whether its least value is out of range, once it lies far before the start."""
        structure = self.structure(data.task())
        values = data.arrays[name]
        far = data.with_arrays({name: values.where(values > values.min(), -(2**30))}).task()
        call = replace(structure.call, constants=far.constants, constants_key=far.constants.key)
        try:
            structure.runner.report(call, structure.trial_point(), far.rows, strict=True)
        except Exception as error:
            return isinstance(error, IndexError)
        return False

    @contextmanager
    def explaining(self, task: Task) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if line := failures.own_line(error):
                raise InputError(f"{error}. That is{line}") from None
            raise
        except Exception as error:
            arrays, constants, _ = Data.of(task)
            sizes = [f"{name}={one}" for name, one in constants.items() if type(one) is int]
            shapes = [f"{name} of shape {tuple(one.shape)}" for name, one in arrays.items()]
            if isinstance(error, IndexError) and "bounds" in str(error):
                fault = "the data hold an index that is out of range for the program"
            else:
                fault = "the program fails"
            raise InputError(
                f"{fault}{failures.own_line(error)}, on all the rows so far "
                f"({', '.join(shapes + sizes)}): {failures.cause(error)}"
            ) from None

    def _next(self, earlier: Data, values: dict[str, Any], complete: bool) -> Data:
        columns = earlier.roles.columns
        batch = {}
        for name in earlier.arrays.keys() & values.keys():
            value = values[name]
            if name in columns and column_names(value):
                value = aligned(value, columns[name], name)
            batch[name] = as_tensor(value, name)
            if not batch[name].dim():
                raise InputError(f"{name} must have one row for each example, not a single number")
        constants = {name: roles.as_constant(values[name], name) for name in values.keys() - batch}
        counts = {name: constants.pop(name) for name in earlier.roles.counts if name in constants}
        blank = {} if complete else _blanks(earlier, batch, counts)
        batch = {name: (batch | blank)[name] for name in earlier.arrays}
        if not any(map(len, batch.values())):
            raise InputError(f"{next(iter(batch))} is empty: a task needs at least one row")
        if complete:
            declared = [*self.by_rows.rows, *self.by_rows.constants]
            whole.require_unambiguous(earlier, batch, constants, declared)
        data = earlier.followed_by(batch)
        for name, count in counts.items():
            if count not in (added := earlier.added(name, batch), data.constants[name]):
                raise InputError(f"{name} counts the rows, but it is {count} and they are {added}")
        data = self._with_sizes(data, constants).with_roles(blank=tuple(blank))
        if complete:
            self._check(data, {name: len(values) for name, values in earlier.arrays.items()})
            self._require_read(earlier, data)
        return data

    def _with_sizes(self, data: Data, constants: dict[str, Any]) -> Data:
        """All the rows share their constants, so one may change only as a plate grows."""
        changed = whole.changed(data.constants, constants)
        grown = [
            name for name in changed if whole.has_grown(data.constants.get(name), constants[name])
        ]
        resized = self._cast(data.with_constants({name: constants[name] for name in grown}))
        for name in changed:
            if name in grown and not isinstance(constants[name], Tensor):
                before = self._sketch(resized.with_constants({name: data.constants[name]}))
                if before and before.latent == self.structure(resized.task()).schema.latent:
                    grown.remove(name)
            if name not in grown:
                advice = "give each row its own, in an array"
                if isinstance(constants[name], Tensor):
                    advice = f"if it holds rows, give the model rows={[*data.arrays, name]}"
                raise InputError(
                    f"{name} is a constant, and differs from the earlier one, but the rows are "
                    f"fitted together; {advice}"
                )
        return resized

    def _check(self, data: Data, earlier: dict[str, int]) -> None:
        task = data.task()
        structure = self.structure(task)
        with self.explaining(task):
            self.check_indices(data)
            check(structure, earlier)

    def _require_read(self, earlier: Data, data: Data) -> None:
        """A constant such as `steps = len(y) - 1` would leave all later rows out."""
        sizes = [name for name, one in data.constants.items() if type(one) is int]
        sizes = [
            name for name in sizes if name not in (*data.roles.counts, *self.by_rows.constants)
        ]
        if not sizes or any(data.arrays[name].isnan().any() for name in data.roles.outcomes):
            return
        before, after = (
            sum(values.numel() for values in self.structure(one.task()).trial.values.values())
            for one in (earlier, data)
        )
        if 0 < before == after:
            raise InputError(
                f"the program observes none of the new rows. If {' or '.join(sizes)} follows their "
                f"number, compute it in the program; else give the model constants={sizes}"
            )

    def _outcomes(self, data: Data) -> tuple[str, ...]:
        """The arrays that move an observed value. No trace can follow them through NumPy."""

        def observed(data: Data) -> dict[str, Tensor]:
            runner, call, _ = self._sketched(task := data.task())
            return at_point(runner, _observed_values, call, {}, task)

        with self.explaining(data.task()):
            usual = observed(data)

        def moves(name: str, values: Tensor) -> bool:
            other = values.roll(1, 0)
            other = (values == 0).to(values) if identical(other, values) else other
            with suppress(Exception):
                found = observed(data.with_arrays({name: other}))
                return any(not identical(usual[site], found[site]) for site in usual)
            return False

        return tuple(
            name for name, values in data.arrays.items() if not len(values) or moves(name, values)
        )

    def _counts(self, data: Data) -> tuple[str, ...]:
        """The fewest whole numbers that must double for the program to read twice the rows."""
        equal = [
            name for name, one in data.constants.items() if type(one) is int and one in data.sets
        ]
        named = tuple(name for name in equal if name in self.by_rows.rows)
        equal = [name for name in equal if name not in (*named, *self.by_rows.constants)]

        def count_terms(counts: tuple[str, ...]) -> int:
            sketch = self._sketch(data.with_roles(counts=named + counts).followed_by(data.arrays))
            return sum(map(prod, sketch.observed.values())) if sketch else -1

        options = [one for size in range(len(equal) + 1) for one in combinations(equal, size)]
        return named + (max(options, key=count_terms) if equal else ())

    def _cast(self, data: Data) -> Data:
        """In the first dtypes that the program takes. Those in which the rows came are first."""
        errors: list[Exception] = []
        given = Task(rows=data.arrays, roles=data.roles, constants=data.constants)
        roles.require_finite_constants(given)
        for kept in _ways_to_keep(given):
            for dtype in dtypes.floats(given, kept, torch.float64, dtypes.LARGE_COUNT):
                cast = dtypes.cast(given, kept, dtype, self.device)
                candidate = Data(cast.rows, dict(cast.constants), data.roles)
                try:
                    if self._sketched(candidate.task())[0].dtype == dtype or dtype == torch.float64:
                        return candidate
                except InputError as error:
                    errors.insert(0, error)
                except Exception as error:
                    errors.append(error)
        # The run that came furthest was not stopped by a dtype.
        with self.explaining(data.task()):
            raise max(errors, key=failures.progress)

    def _sketch(self, data: Data) -> Sketch | None:
        with suppress(Exception):
            return self._sketched(data.task())[2]
        return None

    def _sketched(self, task: Task) -> tuple[Runner, Call, Sketch]:
        """A runner that has compiled nothing, and the first call that works."""
        dtype = dtypes.float_dtype(task) or torch.float64
        runner = copy.deepcopy(self.by_rows.runner(dtype))
        rows = max(map(len, Data.of(task).arrays.values()))
        call = replace(Call.of(self.signature, task), counts=(), whole=WholeCall(rows))
        try:
            sketch = runner.sketch(call, task.rows)
        except InputError:
            raise
        except Exception as error:
            call = replace(call, whole=call.whole._replace(numpy=True))
            try:
                sketch = runner.sketch(call, task.rows)
            except Exception as other:
                raise max(error, other, key=failures.progress) from None
        if sketch.wide and dtype != torch.float64:
            runner = copy.deepcopy(self.by_rows.runner(torch.float64))
        return runner, call, sketch


def _observed_values(evaluation: Evaluation) -> Arrays:
    run = evaluation.kind(evaluation.call, {}, evaluation.rows, sketching=True)
    return {name: site.value for name, site in run.observed.items() if not run.is_factor(site)}


def _with_observed_sets(data: Data) -> Data:
    """Of arrays of several lengths, those that are as long as no outcome become constants."""
    sets = [names for names in data.sets.values() if set(names) & set(data.roles.outcomes)]
    if not sets:
        options = " or ".join(f"rows={names}" for names in data.sets.values())
        raise InputError(f"cannot tell which arrays are the rows; give the model {options}")
    arrays = {name: one for name, one in data.arrays.items() if any(name in own for own in sets)}
    others = {name: one for name, one in data.arrays.items() if name not in arrays}
    return data._replace(arrays=arrays).with_constants(others)


def _blanks(earlier: Data, batch: Rows, counts: dict[str, int]) -> Rows:
    """Placeholders for what a prediction leaves out, as many as the others of its set have rows."""
    unfilled = [one for one in earlier.roles.outcomes if one in batch and batch[one].isnan().all()]
    blank = {}
    for size, names in earlier.sets.items():
        given = {len(batch[name]) for name in names if name in batch}
        given = given or {
            count for name, count in counts.items() if earlier.constants[name] == size
        }
        lacking = [name for name in names if name not in batch]
        if lacking and len(given) > 1:
            raise InputError(
                f"cannot tell how many rows of {lacking[0]} to predict; give it as NaN"
            )
        count = max(given, default=0 if batch or counts else 1)
        for name in (name for name in names if name in lacking + unfilled):
            blank[name] = whole.placeholders(
                earlier.arrays[name], len(batch.get(name, range(count)))
            )
    return blank


def _ways_to_keep(task: Task) -> Iterator[dtypes.Kept]:
    """Which arrays are whole numbers: as given, and then with ever more of them otherwise."""
    given = dtypes.as_given(task)
    whole_numbers = {
        name: values.dtype
        for name, values in dtypes.as_whole(task.rows).items()
        if task.rows[name].isfinite().all()
    }
    open_names = [name for name in whole_numbers if name not in dtypes.too_long(task)]
    sizes = dict.fromkeys([0, 1, 2, len(open_names)])
    for names in (names for size in sizes for names in combinations(open_names, size)):
        yield {
            name: one for name, one in whole_numbers.items() if (name in given) != (name in names)
        }
