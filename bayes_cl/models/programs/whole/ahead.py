"""Predicting rows that follow the kept ones: the program on both, with the new outcomes unknown.

The draws serve as they are if the new rows change nothing about the kept ones. If they add latents
or move the kept rows' terms, as they move a covariate's mean, the program must be fitted again.
"""

from __future__ import annotations

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bayes_cl.arrays import as_rows, require_equal_lengths, require_finite
from bayes_cl.errors import InputError
from bayes_cl.labels import as_entries, as_labels
from bayes_cl.models.base import Moments
from bayes_cl.models.programs.call import Shape
from bayes_cl.models.programs.reading.trials import agree, identical
from bayes_cl.models.programs.whole import coming
from bayes_cl.models.programs.whole.coming import GIVEN, PLACE, Look
from bayes_cl.models.programs.whole.data import Data, placeholders
from bayes_cl.models.programs.whole.program import Whole
from bayes_cl.models.programs.whole.reader import WholeReader
from bayes_cl.models.programs.whole.survey import WholeStructure
from bayes_cl.models.schema import RowSite
from bayes_cl.posteriors import Particles, Sites
from bayes_cl.randomness import seeded
from bayes_cl.task import Task


class Ahead(Whole):
    """A model of the new rows.

    Args:
        kept: the task that `posterior` was fitted to.
        joined: the same, with the new rows after its own.

    Attributes:
        rows: the task to predict.
        refit: the tasks to fit first, or none if `posterior` will do.
    """

    def __init__(self, model: Whole, kept: Task, joined: Task, posterior: Particles) -> None:
        vars(self).update(vars(model))
        self._fitted = model.structure(kept)
        self.whole_reader = WholeReader(self.reader, self.device, kept.roles.dependence)
        self._joined = self.whole_reader.structure(joined)
        if self._joined.call.whole.entries:
            raise InputError(
                "rows with a discrete latent for each entry cannot be predicted together"
            )
        old, new = Data.of(kept), Data.of(joined)
        added = {name: len(new.arrays[name]) - len(old.arrays[name]) for name in old.arrays}
        if len(counts := set(added.values()) - {0}) > 1:
            raise InputError("the new rows differ in length; predict one set of rows at a time")
        self._count = counts.pop()
        given = () if set(new.roles.blank) & set(new.roles.outcomes) else new.roles.outcomes
        self._targets = [name for name in (*new.roles.blank, *given) if added[name]]
        self._blank = new.roles.blank
        with self.whole_reader.explaining(joined):
            self.whole_reader.check_indices(new)
            self.refit = self._study(old, new, posterior)
        self.rows = joined.replace(rows={PLACE: torch.arange(self._count, device=self.device)})

    def structure(self, task: Task) -> WholeStructure:
        is_kept = task.constants.key == self._fitted.template.constants.key
        return self._fitted if is_kept else self._joined

    def focus(self, name: str, task: Task) -> Ahead:
        if name in self._unsound:
            raise InputError(self._unsound[name])
        focused = copy.copy(self)
        focused._focus = name
        return focused

    def moments(self, theta: Sites, task: Task) -> Moments:
        return Moments(*(part[:, : len(task)] for part in self._read(coming.moments, theta, task)))

    def simulate(self, theta: Sites, task: Task) -> Tensor:
        return self._read(coming.draws, theta, task)[:, : len(task)]

    def log_weights(self, theta: Sites, task: Task) -> Tensor:
        return self._read(coming.densities, theta, task)[:, : len(task)]

    def with_outcome(self, task: Task, values: Any) -> Task:
        site = self._site(task)
        if not site.observed:
            raise InputError(f"site {site.name!r} is deterministic, and has no density")
        name = site.column or site.name
        if grouping := self.outcome_labels(task):
            values = as_entries(as_labels(values, name), grouping.labels or (), name)
        given = as_rows(values, name).to(self._joined.zero)
        require_equal_lengths({"the inputs": task.rows[PLACE], name: given})
        if given[0].numel() != self._examples[site.name][0].numel():
            shape = tuple(self._examples[site.name].shape[1:])
            raise InputError(
                f"each row of {name} must have shape {shape}, as site {site.name!r} has"
            )
        return task.replace(rows=task.rows | {GIVEN: given})

    def _read(self, read: Any, theta: Sites, task: Task) -> Any:
        return self._each(read, theta, task, replace(self._joined.call, focus=self._focus))

    def _study(self, old: Data, new: Data, posterior: Particles) -> list[Task]:
        """At one draw: on the kept rows alone, and with two sets of values for the new outcomes."""
        fitted, joined = self._fitted, self._joined
        some = Particles(posterior.sample(16), posterior.log_weights[:16] * 0)
        point = {name: one[0] for name, one in self.grow(some, [new.task()]).values.items()}
        before = _look(fitted, {name: one[0] for name, one in some.values.items()})
        shapes = _look(joined, point)
        places = self._places(before, shapes)
        known = {name: tuple(terms.shape[1:]) for name, terms in before.terms.items()}
        later = tuple(name for name in shapes.terms if name not in known)
        if not places:
            raise InputError(
                "the program has no site with a value for each row, so there is nothing to "
                "predict; factors, and loops with a site for each step, have none"
            )
        others = {
            name: torch.cat([old.arrays[name], placeholders(old.arrays[name], self._count, True)])
            for name in self._targets
        }
        for name in (name for name in others if identical(others[name], new.arrays[name])):
            others[name] = torch.cat(
                [old.arrays[name], placeholders(old.arrays[name], self._count)]
            )
        altered = self.whole_reader.structure(new.with_arrays(others).task())
        if altered.layout != joined.layout:
            raise InputError(self._needs("the program's latent sites"))
        after, other = (
            _look(_knowing(one, known, later, places), point) for one in (joined, altered)
        )

        hidden = [name for name in known if _moves(name, after, other)]
        self._joined = _knowing(joined, {name: known[name] for name in hidden}, later, places)
        for name, shape in known.items():
            if not agree(_corner(after.terms[name], shape), _corner(other.terms[name], shape)):
                raise InputError(self._needs(f"the kept rows' density at site {name!r}"))
        self._describe(places, hidden, after, other, new, others)

        same_sites = fitted.layout == joined.layout and _agree(before.latents, after.latents)
        told = [
            name
            for name in known
            if name not in hidden and after.terms[name].shape[1:] != known[name]
        ]
        kept_terms = {name: _corner(after.terms[name], shape) for name, shape in known.items()}
        if same_sites and not told and _agree(before.terms, kept_terms):
            return []
        if same_sites:  # a prior that reads the data stays as it was
            return [old.task().weighted(0), new.task()]
        if not (_agree(after.priors, other.priors) and _agree(after.latents, other.latents)):
            raise InputError(self._needs("the prior"))
        flat = [
            name
            for name in joined.schema.improper
            if fitted.layout.get(name) != joined.layout[name]
        ]
        if flat and not self._blank:
            raise InputError(
                f"the new rows add entries to site {flat[0]!r}; leave their outcomes out"
            )
        return [new.task()]

    def _places(self, before: Look, after: Look) -> dict[str, tuple[int, int]]:
        """For each site that has gained an entry for each new row, the axis, and its old length."""
        places = {}
        for name, values in (before.values | before.derived).items():
            old, new = values.shape, (after.values | after.derived)[name].shape
            axes = [
                axis for axis, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]
            ]
            gains = [new[axis] - old[axis] for axis in axes] if len(old) == len(new) else []
            if gains == [self._count] and self._joined.call.whole.items in (0, new[axes[0]]):
                places[name] = axes[0], old[axes[0]]
        return places

    def _describe(
        self,
        places: dict[str, tuple[int, int]],
        hidden: Collection[str],
        after: Look,
        other: Look,
        new: Data,
        others: Sites,
    ) -> None:
        """Which sites can be predicted, and for those that would be wrong, why."""
        sites = {}
        self._unsound = {}
        self._examples = {}
        for name, (axis, kept) in places.items():
            if name in after.derived:
                sites[name] = RowSite(name)
            elif name in hidden:
                values = [one.values[name].movedim(axis, 0)[kept:] for one in (after, other)]
                self._examples[name] = values[0]
                column = next((one for one in others if _is_tail(values[1], others[one])), None)
                shown = name.removesuffix("_observed") if self._joined.schema.imputed else name
                sites[shown] = RowSite(name, "the site's", tuple(others), column)
        for shown, site in sites.items():
            found = after.coming.get(site.name, [])
            if self._blank and not all(map(agree, found, other.coming.get(site.name, []))):
                self._unsound[shown] = (
                    f"at site {shown!r} a new row depends on {', '.join(self._targets)} of the new "
                    "rows before it. Predict one row; or give those, and each row is predicted "
                    "from the earlier ones"
                )
            elif found and found[-1].isnan().any():
                for name, array in new.arrays.items():
                    require_finite(array[-self._count :], name)
        self._joined = replace(self._joined, schema=replace(self._joined.schema, row_sites=sites))

    def _needs(self, what: str) -> str:
        return (
            f"new rows cannot be predicted, since {what} would depend on their "
            f"{', '.join(self._targets)}, which is yet to come"
        )


def _look(structure: WholeStructure, point: Sites) -> Look:
    with seeded(0):
        return structure.at(point, coming.look)


def _knowing(
    structure: WholeStructure,
    known: dict[str, Shape],
    unknown: tuple[str, ...],
    places: dict[str, tuple[int, int]],
) -> WholeStructure:
    call = structure.call
    whole = call.whole._replace(known=(*known.items(),), unknown=unknown, coming=(*places.items(),))
    return replace(structure, whole_call=replace(call, whole=whole))


def _moves(name: str, one: Look, other: Look) -> bool:
    """Whether the site observes an outcome that is yet to come. A factor has only its terms."""
    part = "values" if name in one.values else "terms"
    return not identical(getattr(one, part)[name], getattr(other, part)[name])


def _corner(terms: Tensor, shape: Shape) -> Tensor:
    return terms[(slice(None), *map(slice, shape))]


def _agree(first: Sites, second: Sites) -> bool:
    return all(agree(first[name], second[name]) for name in first)


def _is_tail(values: Tensor, array: Tensor) -> bool:
    tail = array[-len(values) :]
    return tail.numel() == values.numel() and agree(
        tail.flatten().float(), values.flatten().float()
    )
