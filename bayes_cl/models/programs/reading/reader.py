"""Fitting a user's data to a program. It is tried on them only until their schema is known."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from bayes_cl.arguments import Arguments, read_rows
from bayes_cl.arrays import require_unrounded
from bayes_cl.errors import InputError, unknown
from bayes_cl.frozen import replace
from bayes_cl.labels import Grouping
from bayes_cl.models.programs.call import ITEM, Call, Signature
from bayes_cl.models.programs.evaluation import Evaluation
from bayes_cl.models.programs.reading import checks, dtypes, failures, roles
from bayes_cl.models.programs.reading.independence import dependence
from bayes_cl.models.programs.reading.labels.entries import Batch
from bayes_cl.models.programs.reading.labels.probe import Probe
from bayes_cl.models.programs.reading.padding import Padding
from bayes_cl.models.programs.reading.structure import Structure
from bayes_cl.models.programs.reading.survey import survey
from bayes_cl.models.programs.reading.trials import TRIAL, repeated, with_trial_latents
from bayes_cl.models.programs.runner import Runner
from bayes_cl.models.schema import Schema
from bayes_cl.posteriors.growth import Growth
from bayes_cl.task import Task


class Reader:
    """Makes tasks for one program, and remembers what the program is like on each kind of task.

    Args:
        requirement: what the function must do, for the message when it fails.
        rows, constants: arguments whose role the user has given.
        labels: arguments whose whole numbers are labels.
        narrow: whether to keep to float32 unless the data have more digits, as networks do.
    """

    def __init__(
        self,
        signature: Signature,
        runner: Callable[[torch.dtype], Runner],
        requirement: str,
        rows: Collection[str],
        constants: Collection[str],
        labels: Collection[str],
        narrow: bool,
    ) -> None:
        self.signature = signature
        self.runner = runner
        self.requirement = requirement
        self._usual = torch.float32 if narrow else torch.float64
        self._large = dtypes.EXACT_IN_FLOAT32 if narrow else dtypes.LARGE_COUNT
        self.rows, self.constants, self.labels = (
            [one] if isinstance(one, str) else one for one in (rows, constants, labels)
        )
        for name in (*self.rows, *self.constants, *self.labels):
            if name.partition(ITEM)[0] not in signature.names and not signature.open:
                raise unknown("argument", name, signature.names)
        self._structures: dict[tuple, Structure] = {}
        self._latest: tuple[Any, Any] = None, None
        self._independent: set[Structure] = set()
        self._sizes: dict[tuple, dict[str, object]] = {}
        self._padding = Padding(self.structure, attrgetter("form"))

    @property
    def has_local_sites(self) -> bool:
        return any(structure.call.local for structure in self._structures.values())

    def read(self, given: Arguments, like: Task | None, device: torch.device) -> Task:
        def read(values: dict, groupings: tuple[Grouping, ...]) -> Task:
            roles.require_arguments(self.signature, values, like, given.outcomes == "required")
            if like is not None:
                return roles.like_earlier(values, given, like)
            is_pair = given.x is not None and given.y is not None and not given.named
            if is_pair and not (self.constants or groupings):
                pair = read_rows({"x": given.x, "y": given.y}, given.head, None)
                return self.signature.named(pair)
            return self._infer_roles(values, given, groupings, device)

        def probe(task: Task) -> Probe:
            task = self._cast(task, device)
            with self.explaining(task):
                return Probe(
                    self._runner_for(task),
                    task,
                    lambda one: (Call.of(self.signature, one), one.rows),
                )

        return self.labelled(given, like, probe, read)

    def labelled(
        self,
        given: Arguments,
        like: Task | None,
        probe: Callable[[Task], Probe],
        read: Callable[[dict, tuple[Grouping, ...]], Task],
    ) -> Task:
        """What `read` makes of the arguments by name, once they hold no labels and lack no size."""
        values = roles.by_argument(self.signature, given, like)
        if like is not None and not (self.labels or _has_labels(like, given)):
            lacking = [name for name in self.signature.required if name not in values]
            if all(name in like.rows for name in lacking) and not _has_dicts(values):
                return read(values, ())
        batch = Batch(self.signature, values, given, like, self.labels, probe)
        failures = {}
        for columns in batch.readings():
            try:
                indexed, groupings = batch.indexed(columns)
                return read(indexed, groupings).with_groupings(groupings)
            except InputError as error:
                failures[len(columns)] = error
        raise failures[max(failures)]

    def prepare(self, task: Task, device: torch.device) -> Task:
        return self._checked(self._cast(task, device))

    def _checked(self, task: Task) -> Task:
        """Rows are shown to be independent for each new schema, and when their number doubles."""
        structure = self.structure(task)
        seen = max(task.roles.seen, len(task))
        shown = structure.padded or structure
        due = shown not in self._independent or seen >= 2 * task.roles.checked
        if shown not in self._independent or not checks.are_plainly_good(structure, task):
            with self.explaining(task):
                checks.check_rows(structure, task)
        if due and not task.roles.blank:
            with self.explaining(task):
                if found := dependence(structure, task):
                    raise found.refusal()
            self._independent.add(shown)
            task = task.replace(roles=replace(task.roles, checked=seen))
        return roles.with_ranges(task)

    def structure(self, task: Task) -> Structure:
        first = task if type(task) is Task else task.peek(64)
        key = first.form
        form, latest = self._latest
        if key is form:  # an update asks dozens of times, and a form is slow to hash
            return latest
        if known := self._structures.get(key):
            self._latest = key, known
            return known
        if self._within_padding(first) is None:
            with self.explaining(first):
                found = survey(self._runner_for(first), Call.of(self.signature, first), first)
            self._structures[key] = self._structures.setdefault(found.template.form, found)
        return self._structures[key]

    def _within_padding(self, task: Task) -> Structure | None:
        def latent(task: Task) -> object:
            return self._runner_for(task).sketch(Call.of(self.signature, task), task.rows).latent

        if task.roles.grown and self.runner(self._usual).compiles:
            with suppress(Exception):  # the survey will say what is wrong
                if found := self._padding.structure(task, latent):
                    return self._structures.setdefault(task.form, found)
        return None

    def recall(self, schema: Schema) -> None:
        """Take a saved schema as found, unless the program's sites have been edited since."""
        template = schema.template
        assert template is not None
        if not schema.latent or template.roles.grown or template.form in self._structures:
            return
        with suppress(Exception):  # the survey will say what is wrong
            known = Structure(schema, self.signature, self._runner_for(template), {})
            rows = repeated(with_trial_latents(template, known.call, known.runner.dtype), TRIAL)
            sketch = known.runner.sketch(replace(known.call, row_axes=()), rows)
            parts = ("latent", "observed", "derived")
            if all(
                [*getattr(sketch, one).items()] == [*getattr(schema, one).items()] for one in parts
            ):
                known = replace(known, normals=known.report(known.trial_point(), rows).normals)
                self._structures[template.form] = known
                self._independent.add(known)

    def widen(self, earlier: Task, task: Task) -> Task:
        """Earlier rows, with the constants that size the task's grown sites, and in its dtype."""
        earlier = earlier.with_groupings(task.roles.groupings)
        if type(earlier) is type(task) is Task and earlier.form == task.form:
            return earlier
        if len(earlier) and task.peek(1).is_wider_than(earlier.peek(1)):
            device = self.structure(task).zero.device
            earlier = dtypes.cast(earlier, dtypes.as_given(earlier), torch.float64, device)
        if earlier.constants.key == task.constants.key:
            return earlier
        key = self.structure(earlier), self.structure(task), tuple(earlier.roles.ranges.items())
        if key not in self._sizes:
            self._sizes[key] = self._changed_sizes(*key[:2], earlier.roles.ranges)
        return _resized(earlier, self._sizes[key], task)

    def _changed_sizes(
        self, before: Structure, after: Structure, ranges: dict[str, tuple[int, int]]
    ) -> dict[str, object]:
        """Refuses constants under which what has been learnt would mean something else."""
        old = before.template
        sizes = {}
        if Growth(before.layout, after.layout):
            sizes = {
                name: value
                for name, value in after.template.constants.items()
                if self._is_size(name, old.constants.get(name), after.template)
            }
        with self.explaining(old):
            widened = self.structure(_resized(old, sizes, after.template))
            if after.padded is None or before.padded is not after.padded:  # else it is one program
                checks.check_continuation(before, widened, after, ranges)
        return sizes

    def _is_size(self, name: str, old: object, template: Task) -> bool:
        """Whether the constant has changed because a plate has: its size, or data about groups."""
        new = template.constants[name]
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            longer = old.dim() == new.dim() and new.numel() > old.numel()
            if longer and not new[tuple(map(slice, old.shape))].equal(old.to(new)):
                raise InputError(f"{name} may gain entries, but its earlier ones have changed")
            return old.shape != new.shape
        if not isinstance(new, int) or old == new:
            return False
        structure = self.structure(template)
        if structure.room and name in structure.room.sizes:
            return True
        constants = template.constants | {name: old}
        reverted = template.replace(constants={k: v for k, v in constants.items() if v is not None})
        call = replace(Call.of(self.signature, reverted), local=structure.call.local)
        try:
            sketch = structure.runner.sketch(call, reverted.rows)
        except Exception:
            return True
        return sketch.latent != structure.schema.latent

    def _infer_roles(
        self, values: dict, given: Arguments, groupings: tuple[Grouping, ...], device: torch.device
    ) -> Task:
        """The one way to take the arguments as rows, counts and constants under which all works."""
        found = []
        errors = []
        constants = [*self.constants, *(name for one in groupings for name in one.tables)]
        for candidate in roles.possible_tasks(values, given, self.rows, constants):
            try:
                cast = self._cast(candidate.with_groupings(groupings), device)
                found.append(self._with_counts(cast))
            except InputError as error:
                errors.append((len(candidate.rows), error, candidate))
        # An array about the groups could also be read as rows, with the groups as their latents.
        found = [task for task in found if not self.structure(task).call.local] or found
        if len(found) > 1:
            options = " or ".join(f"rows={list(task.rows)}" for task in found)
            raise failures.Unstructured(
                failures.SEVERAL_SETS,
                f"If they are not, it cannot tell which are the rows; give the model {options}",
            )
        if found:
            return found[0]
        _, failure, task = max(errors, key=lambda entry: entry[0])
        if len(errors) == 1:
            raise failure
        lengths = [f"{len(one)} of {', '.join(one.rows)}" for _, _, one in errors]
        raise InputError(
            f"the arrays differ in length, with {' and '.join(lengths)}. "
            f"With {', '.join(task.rows)} as the rows and the others as constants, {failure}"
        ) from failure

    def _with_counts(self, task: Task) -> Task:
        errors = []
        for counted in roles.possible_counts(task):
            try:
                outcomes = self.structure(counted).template.roles.outcomes
                return self._checked(
                    counted.replace(roles=replace(counted.roles, outcomes=outcomes))
                )
            except InputError as error:
                errors.append(error)
        # A refusal says more than the crash of a run in which a count did not follow the rows.
        raise next((error for error in errors if error.__cause__ is None), errors[-1])

    def _cast(self, task: Task, device: torch.device) -> Task:
        """Whole numbers become floats, unless the program can take them only as they are."""
        roles.require_finite_constants(task)
        is_wide = type(task) is Task and dtypes.float_dtype(task) == torch.float64
        known = is_wide and task.roles.checked and self._structures.get(task.form)
        if known and task.weights is None and known.device == device:
            return task  # it is like one that came from here, and no wider dtype is left
        failure: Exception = ValueError("no dtype suits it")
        tried = []
        for kept in self._ways_to_keep(task, device):
            if kept in tried:
                continue
            tried.append(kept)
            for place, dtype in enumerate(dtypes.floats(task, kept, self._usual, self._large)):
                candidate = dtypes.cast(task, kept, dtype, device)
                try:
                    if self._runs(candidate):
                        return candidate
                except InputError:
                    raise
                except Exception as error:
                    failure = failure if place else error
        if "dtype" in str(failure):  # the program has tensors of its own in float32
            for name, values in task.rows.items():
                advice = "subtract an origin, or give the program's own tensors float64"
                require_unrounded(values, torch.float32, name, advice)
        with self.explaining(task):
            raise failure

    def _ways_to_keep(self, task: Task, device: torch.device) -> Iterator[dtypes.Kept]:
        if task.roles.checked:  # it has been given the dtypes of earlier tasks
            yield dtypes.as_given(task)
        yield dtypes.too_long(task)
        whole = dtypes.as_whole(task.rows)
        kept: dtypes.Kept = {}
        while whole:  # numbers that turn out to be a mask may have stopped the trace
            trial = task.replace(rows=task.rows | whole)
            dtype = dtypes.float_dtype(trial) or self._usual
            trial = dtypes.cast(trial, dtypes.as_given(trial), dtype, device)
            call = Call.of(self.signature, trial)
            kept |= dtypes.suitable(self.runner(dtype).whole_dtypes(_uses, call, trial.rows), whole)
            if all(whole[name].dtype == kept[name] for name in kept):
                break
            whole |= {name: whole[name].to(kept[name]) for name in kept}
        yield dtypes.too_long(task) | kept
        yield dtypes.as_given(task)
        yield dtypes.as_given(task) | kept

    def _runs(self, task: Task) -> bool:
        """False if the program works in a wider dtype. Raises whatever the program does."""
        dtype = dtypes.float_dtype(task)
        if known := self._structures.get(task.form) or self._within_padding(task):
            return dtype in (known.runner.dtype, None)
        call = Call.of(self.signature, task)
        sketch = self.runner(dtype or self._usual).sketch(call, task.rows)
        return not (sketch.wide and dtype == torch.float32)

    def _runner_for(self, task: Task) -> Runner:
        runner = self.runner(dtypes.float_dtype(task) or self._usual)
        narrow = runner.dtype != torch.float64
        if narrow and runner.sketch(Call.of(self.signature, task), task.rows).wide:
            return self.runner(torch.float64)
        return runner

    @contextmanager
    def explaining(self, task: Task) -> Iterator[None]:
        """Whatever goes wrong inside the user's function is told with the data that it had."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            sizes = [f"{name}={one}" for name, one in task.constants.items() if type(one) is int]
            shapes = [f"{name} of shape {tuple(rows.shape)}" for name, rows in task.rows.items()]
            if isinstance(error, IndexError) and "out" in str(error) and "bounds" in str(error):
                given = f" with {', '.join(sizes)}" if sizes else ""
                place = "before the start" if "index -" in str(error) else "past the end"
                raise InputError(
                    f"the data hold an index that is out of range for the program{given}, "
                    f"{place} of its plate: {error}"
                ) from error
            line, cause = failures.own_line(error), failures.cause(error)
            if failures.is_about_tracing(error):
                raise failures.Unstructured(
                    f"the program needs its data as they are{line}", f"Row by row, {cause}"
                ) from error
            others = [
                f"the constant {name}"
                for name, one in task.constants.items()
                if type(one) is not int
            ]
            raise InputError(
                f"the program fails{line}, on {', '.join(shapes + sizes + others)} "
                f"(it must {self.requirement}): {cause}"
            ) from error


def _has_labels(like: Task, given: Arguments) -> bool:
    return bool(like.roles.groupings or (given.latest is not None and given.latest.roles.groupings))


def _has_dicts(values: dict) -> bool:
    return any(ITEM in name or isinstance(one, Mapping) for name, one in values.items())


def _resized(earlier: Task, sizes: dict[str, object], task: Task) -> Task:
    grown = {*earlier.roles.grown, *(name for name in task.roles.grown if name in sizes)}
    roles = replace(earlier.roles, grown=tuple(sorted(grown)))
    return earlier.replace(constants=earlier.constants | sizes, roles=roles)


def _uses(evaluation: Evaluation) -> None:
    """The program's own code, and its masks. The densities take whole numbers in any dtype."""
    run = evaluation.kind(evaluation.call, {}, evaluation.rows, sketching=True)
    for site in (run.latent | run.observed).values():
        if hasattr(site.mask, "ndim"):
            _ = ~site.mask
