"""Structure makes a model quick; without it, all the rows are kept and fitted together."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bayes_cl.arguments import Arguments
from bayes_cl.continual.series import continued
from bayes_cl.continual.state import State
from bayes_cl.continual.step import advance
from bayes_cl.continual.suitability import can_refit, chosen
from bayes_cl.errors import InputError, warn
from bayes_cl.models import Model
from bayes_cl.models.prediction import Prediction, predict_sites
from bayes_cl.models.programs.call import ITEM, SITE_VALUE
from bayes_cl.models.programs.program import Program
from bayes_cl.models.programs.reading.failures import SEVERAL_SETS, NoFilter, Unstructured
from bayes_cl.models.programs.reading.trials import TRIAL, repeated
from bayes_cl.models.programs.whole.ahead import Ahead
from bayes_cl.models.programs.whole.data import Data
from bayes_cl.models.programs.whole.program import Whole
from bayes_cl.pasts import Earlier, Kept, Lesson
from bayes_cl.pasts.base import grown
from bayes_cl.pasts.coresets import Coreset
from bayes_cl.posteriors import Gaussian, Particles
from bayes_cl.randomness import seeded
from bayes_cl.schemes import Info, Scheme, traits_of
from bayes_cl.task import Task


def read_either_way(
    model: Model,
    scheme: Scheme,
    coreset: Coreset | None,
    state: State,
    by_rows: Callable[[], Task],
    given: Callable[[], Arguments],
) -> tuple[Model, Task]:
    """A batch as rows of their own if the program allows, and else joined to the earlier ones."""
    if model.series:
        return _read_on(model.series, scheme, coreset, state, by_rows)
    if isinstance(model, Whole) or not isinstance(model, Program) or model.is_neural:
        return model, by_rows()
    refits = can_refit(scheme, coreset)
    try:
        task = by_rows()
        grown(model, state.templates, [task])  # refuses growth that changes what has been learnt
        if refits:
            _require_settled(model, scheme, task, None if state.history else given)
        return model, task
    except InputError as error:
        refusal = error
    # Among arrays of several lengths, it has failed on the likeliest reading.
    root = refusal.__cause__ if isinstance(refusal.__cause__, InputError) else refusal
    lack = root.cause if isinstance(root, Unstructured) else ""
    crashed = root.__cause__ is not None and not isinstance(root.__cause__, IndexError)
    if not state.history and (series := model.as_series("a state passes from row to row")):
        try:
            task = series.read(given(), None)
        except InputError:  # it has no loop; or else the refit's reading will say what is wrong
            pass
        else:
            try:
                return series, continued(series, scheme, coreset, task, None)
            except NoFilter as error:
                lack = f"the program is a series that no filter fits, since {error}"
                refusal = Unstructured(lack, *root.args[1:2])
    kept = _all_rows(state)
    if lack and refits and kept is None:
        raise InputError(
            f"{lack}. Only this batch has shown it, and the earlier rows are no longer all kept in "
            "order; learn the stream again with NUTS() or SMC()"
        )
    wraps = isinstance(root.__cause__, IndexError) and "index -" in str(root.__cause__)
    if kept is None or wraps or (lack and not refits):
        raise refusal
    fails = "the program does not run on a part of its rows"
    whole = Whole(model, lack or (fails if root.__cause__ else f"row by row, {root}"))
    try:
        arguments = given()
        earlier = [whole.whole_reader.again(rows) for rows in kept]
        return whole, whole.read(arguments, next(iter(earlier), None))
    except InputError as error:
        raise error if lack or (crashed and root is refusal) else refusal from None


def _read_on(
    series: Any, scheme: Scheme, coreset: Coreset | None, state: State, read: Callable[[], Task]
) -> tuple[Model, Task]:
    """A series goes on as one, unless these rows show that no filter fits it."""
    task = read()
    try:
        return series, continued(series, scheme, coreset, task, state.templates[0])
    except NoFilter as error:
        lack = f"the program is a series that no filter fits, since {error}"
    if not (can_refit(scheme, coreset) and (arguments := series.plain(task))):
        raise Unstructured(lack, "Only this batch has shown it")
    whole = Whole(series.program, lack)
    return whole, whole.whole_reader.first(arguments, task.roles)


def with_own_evidence(info: Info, history: Sequence[Info]) -> Info:
    """That of the last batch, from that of all the rows."""
    earlier = [one.evidence for one in history if one.evidence is not None]
    if info.evidence is None or len(earlier) < len(history):
        return replace(info, evidence=None, evidence_kind=None)
    return replace(info, evidence=info.evidence - sum(earlier))


def steps_ahead(template: Task, steps: int, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a prediction of this many rows after the kept ones."""
    if not template.roles.dependence:
        raise InputError("the model's rows are independent, so it has no steps ahead; use predict")
    data = Data.of(template)
    roles, arguments = data.roles, {}
    if given := inputs.keys() & {*roles.outcomes}:
        raise InputError(f"{min(given)} is what a forecast gives, so leave it out")
    for name, values in data.arrays.items():
        if name in roles.outcomes:
            arguments[name] = torch.full((steps, *values.shape[1:]), torch.nan)
        elif name not in inputs and name.partition(ITEM)[0] not in inputs:
            raise InputError(f"a forecast needs {name} for each step ahead")
        elif name in inputs and np.shape(inputs[name])[:1] != (steps,):
            raise InputError(f"{name} must have a row for each of the {steps} steps ahead")
    sized = {name for grouping in roles.groupings for name in grouping.sizes}
    for name in data.constants.keys() - {*roles.counts, *sized}:
        if not name.startswith(SITE_VALUE):
            arguments[name] = data.constants[name]
    nested: dict[str, Any] = dict(inputs)
    for name, value in arguments.items():
        argument, is_item, key = name.partition(ITEM)
        nested[argument] = (
            {key: value, **nested.get(argument, {})} if is_item else nested.get(name, value)
        )
    return nested


def predict_ahead(
    model: Model,
    scheme: Scheme,
    state: State,
    joined: Task,
    method: str,
    draws: int | None,
    seed: int,
) -> Prediction:
    """Of the rows that `joined` has after the kept ones."""
    posterior = state.past.posterior
    assert isinstance(model, Whole)
    if model.series:
        if method != "sampled":
            raise InputError(f'a series is forecast by method="sampled", and not "{method}"')
        return model.series.forecast(posterior, state.templates[0], joined, draws, seed)
    if not isinstance(posterior, Particles):
        raise InputError("rows that depend on each other are predicted only from particles")
    with seeded(seed):
        ahead = Ahead(model, state.templates[0], joined, posterior)
    if ahead.refit:
        scheme = chosen(ahead, scheme, None, ahead.refit, state.past).scheme
        lesson = Lesson(Gaussian(), ahead.refit, earlier=Earlier(posterior, (), 1.0))
        fitted = advance(ahead, scheme, lesson, seed)
        for doubt in fitted.info.doubts:
            warn(f"in the fit with the new rows, {doubt}")
        return predict_sites(ahead, fitted.posterior, ahead.rows, method, None, seed)
    return predict_sites(ahead, posterior, ahead.rows, method, None, seed)


def _require_settled(
    model: Program, scheme: Scheme, task: Task, first: Callable[[], Arguments] | None
) -> None:
    """These rows can be read one by one, but are better kept together while that is possible."""
    schema = model.schema([task])
    if schema.local and traits_of(scheme).row_latents is None:
        raise Unstructured(f"latent site {next(iter(schema.local))!r} has a value for each row")
    if first is None:
        return
    if empty := [name for name, shape in schema.latent.items() if 0 in shape]:
        raise Unstructured(f"latent site {empty[0]!r} has no entries until some row needs them")
    if resized := _sized_by_data(model, task):
        raise Unstructured(f"the size of latent site {resized[0]!r} depends on the data")
    if schema.penalties and any(getattr(one, "ndim", 0) for one in task.constants.values()):
        sets = 0
        with suppress(InputError):  # what was taken for a part of the prior may be rows
            sets = len(Data.of(Whole(model, SEVERAL_SETS).read(first(), None)).sets)
        if sets > 1:
            raise Unstructured(SEVERAL_SETS)


def _sized_by_data(model: Program, task: Task) -> list[str]:
    """The sites that other values would resize, which a first batch of one group does not show."""
    structure = model.structure(task)
    rows = repeated(task, TRIAL)
    for name, values in rows.items():
        if values.dtype != torch.bool:
            rows[name] = torch.cat([values[:-1], values.amax(0, keepdim=True) + 1])
    with suppress(Exception):  # an index may have no room
        found = structure.runner.sketch(replace(structure.call, row_axes=()), rows).latent
        return [name for name, shape in found.items() if structure.layout.get(name) != shape]
    return []


def _all_rows(state: State) -> Sequence[Task] | None:
    """Every row so far, in order and at its full weight, in at most one task; or None."""
    if not state.history:
        return []
    past = state.past
    if not isinstance(past, Kept) or past.base.loc or past.held:
        return None
    if len(past.rows) != 1 or len(state.templates) != 1:
        return None
    [rows] = past.rows
    whole = len(rows) == state.templates[0].roles.seen
    return past.rows if whole and (rows.weights is None or (rows.weights == 1).all()) else None
