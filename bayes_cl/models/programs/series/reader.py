"""Reading a batch of a series: it is joined to the rows so far, and nothing is compiled for it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import torch
from torch import Tensor

from bayes_cl.arguments import Arguments
from bayes_cl.arrays import require_finite
from bayes_cl.errors import InputError
from bayes_cl.models.programs.call import Call, WholeCall
from bayes_cl.models.programs.evaluation import Evaluation
from bayes_cl.models.programs.numpyro.bridge import Compiler, room_for
from bayes_cl.models.programs.reading import failures
from bayes_cl.models.programs.reading.failures import NoFilter
from bayes_cl.models.programs.reading.reader import Reader
from bayes_cl.models.programs.reading.trials import trial_point
from bayes_cl.models.programs.series import passes
from bayes_cl.models.programs.series.data import Held, Notes
from bayes_cl.models.programs.series.passes import SeriesCall, SeriesRunner
from bayes_cl.models.programs.series.steps import Form, has_loop
from bayes_cl.models.programs.series.survey import survey
from bayes_cl.models.programs.series.trial import Trial, tried, with_columns
from bayes_cl.models.programs.whole.data import Data, changed
from bayes_cl.models.programs.whole.reader import WholeReader
from bayes_cl.models.programs.whole.survey import WholeStructure
from bayes_cl.models.schema import RowSite, Schema
from bayes_cl.posteriors import Layout, Sites
from bayes_cl.task import Constants, Rows, Task

_REMEMBERED = 4  # capacities with their compiled code, and tasks with their padded rows


@dataclass(frozen=True, eq=False)
class Surveyed:
    """A program at one capacity, with the runner that holds its compiled code."""

    form: Form
    capacity: int
    runner: SeriesRunner
    schema: Schema = field(default_factory=Schema)
    sizes: dict[int, int] = field(default_factory=dict)  # of a belief, by the number of nodes
    tried: set[int] = field(default_factory=set)  # hashes of the rows that passed a trial

    @property
    def point(self) -> Sites:
        return trial_point(Layout(self.schema.latent), torch.zeros((), dtype=torch.float64), 0.5)

    def call(self, held: Held, rows: Rows | None = None, span: int = 0) -> SeriesCall:
        notes = held.notes
        given = {
            "rows": rows or held.padded(self.capacity),
            "weights": held.weights(self.capacity),
            "first": torch.tensor(notes.first),
            "stop": torch.tensor(held.length),
        }
        if notes.slope is not None:
            given |= {"anchor": notes.anchor, "belief": notes.belief, "slope": notes.slope}
        shapes, whole = tuple(self.schema.latent.items()), self.form.call.whole
        own: dict[str, Any] = {"form": self.form, "nodes": notes.nodes, "span": span}
        signature = self.form.call.signature
        return SeriesCall(signature, None, (), given, shapes=shapes, whole=whole, **own)

    def belief_size(self, call: SeriesCall) -> int:
        if call.nodes not in self.sizes:
            self.sizes[call.nodes] = self.runner.shapes(passes.first_belief, call, self.point).size
        return self.sizes[call.nodes]


@dataclass(frozen=True, eq=False)
class SeriesStructure(WholeStructure):
    whole_call: SeriesCall
    surveyed: Surveyed

    @property
    def largest(self) -> int:  # type: ignore[override]
        """A gradient stores the belief of each step."""
        return self.whole_call.span * self.surveyed.belief_size(self.whole_call)


class SeriesReader(WholeReader):
    """`read` only joins rows. `check` says whether they are a series, and sound.

    Args:
        surveys: the program's own, which all its learners share.
    """

    def __init__(self, by_rows: Reader, device: torch.device, reason: str, surveys: dict) -> None:
        super().__init__(by_rows, device, reason)
        self.surveys: dict[tuple, Surveyed] = surveys

    def read(self, given: Arguments, like: Task | None) -> Task:
        earlier = like and Held.of(like)
        data = Data.of(super().read(given, earlier.data.task() if earlier else None))
        if len(data.sets) > 1:
            raise NoFilter("its arrays differ in length")
        wide = {name: _widened(values) for name, values in data.arrays.items()}
        return Held(data.with_arrays(wide), earlier.notes if earlier else Notes()).task()

    def structure(self, task: Task) -> SeriesStructure:
        def make() -> SeriesStructure:
            held = Held.of(task)
            own = self.surveyed(held)
            call = own.call(held, span=room_for(max(held.length - held.notes.first, 1)))
            schema = replace(own.schema, template=task.template())
            return SeriesStructure(schema, self.signature, own.runner, {}, call, own)

        return _remembered(self._structures, task.constants.key, make)

    def surveyed(self, held: Held, ahead: int = 0) -> Surveyed:
        data, capacity = held.data, held.capacity(ahead)
        counts, outcomes = data.roles.counts, data.roles.outcomes
        fixed = Constants(
            {n: _widened(one) for n, one in data.constants.items() if n not in counts}
        )
        kinds = tuple((name, one.shape[1:], one.dtype) for name, one in data.arrays.items())

        def make() -> Surveyed:
            call = Call(self.signature, None, (), fixed, fixed.key, whole=WholeCall(capacity))
            with _explaining():
                return _surveyed(Form(call, counts, outcomes), held, capacity, apart=True)

        return _remembered(self.surveys, (capacity, kinds, counts, outcomes, fixed.key), make)

    def check(self, task: Task, earlier: int) -> None:
        """Of the rows after the first `earlier`. A trial is due whenever the rows have doubled."""
        held, structure = Held.of(task), self.structure(task)
        if held.length.bit_length() > earlier.bit_length():
            with _explaining():
                _require_sound(structure.surveyed, held)
        self.screen(structure.surveyed, structure.whole_call, earlier)

    def screen(self, own: Surveyed, call: SeriesCall, first: int) -> None:
        call = replace(call, span=0).having(first=torch.tensor(first))
        rows, stop = call.constants["rows"], int(call.constants["stop"])
        new = {name: values[first:stop] for name, values in rows.items()}
        for name, values in new.items():
            require_finite(values, name, missing=True)
        outside, spread = own.runner.once(passes.screened, call, own.point)
        if any(values.isnan().any() for values in new.values()):
            filled = call.having(rows={name: one.nan_to_num(1) for name, one in rows.items()})
            if (spread & ~own.runner.once(passes.screened, filled, own.point)[1]).any():
                _refuse_gap(new, own.form)
        if outside[:stop].any():
            raise InputError(
                f"row {int(outside.nonzero()[0]) - first} of the batch has a value of "
                f"{' or '.join(own.form.outcomes)} that its site's distribution cannot give"
            )
        # −1 is pandas' code for a missing category, which JAX would count from the end.
        whole = [name for name in rows if rows[name].dtype == torch.long]
        far = rows | {name: rows[name].where(rows[name] >= 0, -(2**30)) for name in whole}
        error = own.runner.once(passes.out_of_range, call.having(rows=far), own.point)
        if jax.tree.map(Tensor.numpy, error).get():  # perhaps only in the padding
            raise NoFilter("an index is out of range")

    def _check(self, data: Data, earlier: dict[str, int]) -> None:
        return

    def _require_read(self, earlier: Data, data: Data) -> None:
        return

    def _with_sizes(self, data: Data, constants: dict[str, Any]) -> Data:
        if not changed(data.constants, constants):
            return data
        plain = WholeReader(self.by_rows, self.device, self.reason)
        return plain._with_sizes(data, constants)

    def _outcomes(self, data: Data) -> tuple[str, ...]:
        runner, call, _ = self._sketched(data.task())
        if not has_loop(call, runner.dtype == torch.float64):
            raise NoFilter("")
        # Before the first step, as in an autoregression's first row, no site observes anything.
        longer = {name: values.repeat_interleave(32, 0) for name, values in data.arrays.items()}
        return super()._outcomes(data) or super()._outcomes(data.with_arrays(longer))


def _surveyed(blank: Form, held: Held, capacity: int, apart: bool) -> Surveyed:
    form = survey(blank, held.padded(capacity), apart)
    own = Surveyed(form, capacity, SeriesRunner(torch.float64, Compiler()))
    held = Held(held.data, Notes(head=held.notes.head, dropped=held.notes.dropped))
    sketches = []
    own.runner.shapes(
        lambda run: sketches.append(Evaluation.sketch(run)), own.call(held, span=1), {}
    )
    [sketch] = sketches
    schema = Schema(
        row_sites={},
        latent=sketch.latent,
        derived=sketch.derived,
        plates=sketch.plates,
        improper=tuple(sketch.improper),
        shared=tuple(sketch.derived),
    )
    own = replace(own, schema=schema)
    trial = _trial(own, held)
    if not trial.apart:
        return _surveyed(blank, held, capacity, apart=False)
    _require_sound(own, held, trial)
    form = with_columns(form, trial)
    sites = {name: RowSite(name) for name in form.shapes}
    for name, column in form.columns.items():
        del sites[name]
        sites[name.removesuffix("_observed")] = RowSite(name, "the site's", form.outcomes, column)
    return replace(own, form=form, schema=replace(schema, row_sites=sites))


def _trial(own: Surveyed, held: Held) -> Trial:
    """Inputs are moved a little, since one that has been zero so far would hide what reads it."""
    count = max(held.length, own.form.lag + 1)
    real, rows = held.padded(own.capacity), held.padded(own.capacity, junk=True)
    for name, values in rows.items():
        values[:count] = real[name][:count]
        if values.is_floating_point() and name not in own.form.outcomes:
            values += torch.arange(values.numel()).square().remainder(7).view_as(values) / 64
    call = own.call(Held(held.data, Notes()), rows, count)
    return own.runner.once(tried, call, own.point)


def _require_sound(own: Surveyed, held: Held, trial: Trial | None = None) -> None:
    mark = hash(Constants(held.data.arrays).key)
    if mark in own.tried:
        return
    trial = trial or _trial(own, held)
    if wrong := [name for name, same in trial.sites.items() if not same]:
        raise NoFilter(f"site {wrong[0]!r} reads more of the series than one step can give it")
    if not trial.apart:
        raise NoFilter("its series have turned out to depend on each other")
    if not trial.settled:
        raise NoFilter("its outcome is not linear and normal, and reads two steps' states")
    own.tried.add(mark)


def _refuse_gap(new: Rows, form: Form) -> None:
    for name in (name for name in new if name not in form.outcomes):
        require_finite(new[name], name)
    name = next(name for name in form.outcomes if new[name].isnan().any())
    raise InputError(
        f"{name} has NaN where it cannot be left out: the program computes with it, or it is a "
        "part of one multivariate value. Say in the step what stands for a missing value, as with "
        "jnp.where(jnp.isnan(seen), predicted, seen)"
    )


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except NoFilter:
        raise
    except Exception as error:
        cause = f"{failures.own_line(error)}: {failures.cause(error)}"
        raise NoFilter(f"it cannot be run one step at a time{cause}") from error


def _widened(value: Any) -> Any:
    """A filter's sums over thousands of steps need float64."""
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


def _remembered(cache: dict, key: tuple, make: Any) -> Any:
    cache[key] = cache.pop(key, None) or make()
    while len(cache) > _REMEMBERED:
        del cache[next(iter(cache))]
    return cache[key]
