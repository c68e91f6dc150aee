"""Programs that read their own columns of the same batches, and whether their scores compare."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_cl.arguments import Arguments
from bayes_cl.columns import fold_name
from bayes_cl.data import Stream
from bayes_cl.errors import InputError
from bayes_cl.experiments.inputs.named_data import as_learnt, scorable
from bayes_cl.models.base import one_draw
from bayes_cl.models.programs.program import Program
from bayes_cl.models.programs.series.data import Held
from bayes_cl.models.programs.whole.program import Whole
from bayes_cl.randomness import seeded


def alike(candidates: Mapping[str, tuple[Program, Any]]) -> dict[str, Stream]:
    """Each one's stream, with the first one's test rows. All must observe the same values.

    A density of log y, or one of fewer rows, would otherwise win or lose for that reason alone.
    """
    (first, (program, like)), *others = candidates.items()
    streams = {first: like}
    if not others:
        return streams
    expected = _observed(program, like)
    for name, (program, stream) in others:
        if difference := expected.difference(_observed(program, stream)):
            raise InputError(
                f"the scores of {first} and {name} cannot be compared: {difference}. Each must "
                "observe the same rows in the same units; for log y write LogNormal, or another "
                "transformed distribution"
            )
        if stream.kind != like.kind and not like[0].prequential:
            raise InputError(f"{first} is for {like.kind}, but {name} is for {stream.kind}")
        tasks = (
            replace(
                own,
                train=replace(own.train, rows=other.train.rows),
                test=replace(own.test, rows=other.test.rows),
            )
            for own, other in zip(stream, like, strict=True)
        )
        streams[name] = stream if like[0].prequential else replace(stream, tasks=tuple(tasks))
    return streams


class _Observed(NamedTuple):
    """What a program's score is a density of.

    Attributes:
        values: those of each batch, sorted; none if the likelihood is a factor.
        dependent: whether its rows depend on each other. Only the first batch is read then.
    """

    columns: list[str]
    values: list[Tensor]
    dependent: bool = False

    def difference(self, other: _Observed) -> str | None:
        if [*map(fold_name, self.columns)] != [*map(fold_name, other.columns)]:
            return f"one explains {', '.join(self.columns)}, the other {', '.join(other.columns)}"
        for index, pair in enumerate(zip(self.values, other.values, strict=False)):
            fewer, more = sorted(pair, key=len)
            if self.dependent or other.dependent:  # a series may be conditioned on its first rows
                same = bool(torch.isin(fewer, more).all())
            else:
                same = not len(fewer) or fewer.equal(more)
            if not same:
                return f"they observe different values of {', '.join(self.columns)} in task {index}"
        return None


def _observed(program: Program, stream: Any) -> _Observed:
    first = stream[0]
    if first.given is not None:
        return _observed_in_order(program, first.given)
    sites = program.schema([first.batch]).row_sites
    scored = [name for name in sites if sites[name].observed] if first.prequential else [first.site]
    columns = first.batch.roles.outcomes if first.prequential else sites[first.site].sources
    values = []
    for batch in (task.batch for task in stream):
        with seeded(0):
            theta = one_draw(program.structure(batch).trial_point())
            found = program.replicate(theta, batch, draw=False)
            parts = [found[name][0][scorable(program, theta, batch, name)] for name in scored]
        values.append(_sorted(parts))
    return _Observed(sorted(columns), values)


def _observed_in_order(program: Program, batch: Any) -> _Observed:
    view, task = as_learnt(program, batch)
    columns = sorted(task.roles.outcomes)
    if view.series:  # its filter hides the sites in one factor
        if all(site.column for site in view.schema([task]).row_sites.values() if site.observed):
            arrays = Held.of(task).data.arrays
            return _Observed(columns, [_sorted(arrays[name] for name in columns)], dependent=True)
        view = Whole(program, task.roles.dependence)
        task = view.read(Arguments.of(batch, None, None, {}), None)
    structure = view.structure(task)
    found = structure.report(structure.trial_point(), task.rows).values
    return _Observed(columns, [_sorted(found.values())], dependent=True)


def _sorted(parts: Iterable[Tensor]) -> Tensor:
    values = torch.cat([torch.zeros(0), *(part.flatten().float().cpu() for part in parts)])
    return values[values.isfinite()].sort().values
