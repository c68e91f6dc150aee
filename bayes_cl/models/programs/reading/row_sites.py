"""The sites of a program that can be predicted, and the data that each of them observes."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from bayes_cl.models.programs.reading.trials import Trials, agree, identical


class RowSite(NamedTuple):
    """A site with a value for each row, which can therefore be predicted.

    Attributes:
        name: as the engine has it.
        support: None for a deterministic site.
        sources: the rows of data that an observed value is made from.
        column: the one of them that it equals, or None if it is a transform.
    """

    name: str
    support: Any = None
    sources: tuple[str, ...] = ()
    column: str | None = None


def observed_sites(trials: Trials) -> dict[str, RowSite]:
    """Alter each array in turn, and see which observed values follow it, and whether exactly."""
    supports = trials.sketch.outcomes
    rows = {name: values.nan_to_num() for name, values in trials.rows.items()}
    before = trials.on(rows).values
    copies: dict[str, dict[str, bool]] = {name: {} for name in supports}  # by site, then source
    for source, values in rows.items():
        labels = (values == 0).to(values)
        for altered in [labels, values + 2] if values.is_floating_point() else [labels]:
            try:
                after = trials.on(rows | {source: altered}).values
            except (IndexError, RuntimeError, ValueError):
                continue  # these are indices, or parameters with a range
            for name in supports.keys() & after.keys():
                if not identical(after[name], before[name]):
                    beyond_labels = altered is not labels and supports[name].is_discrete
                    exact = beyond_labels or _is_copy(after[name], before[name], altered)
                    exact = exact and _is_copy(before[name], after[name], values)
                    copies[name][source] = copies[name].get(source, True) and exact
    return {
        name: RowSite(name, supports[name], tuple(own), next(filter(own.get, own), None))
        for name, own in copies.items()
    }


def row_sites(trials: Trials, observed: dict[str, RowSite]) -> dict[str, RowSite]:
    """In the program's order, by the user's names: `obs_mask` adds "_observed" to them."""
    sites = {}
    for name in trials.sketch.order:
        if name in observed and trials.has_row_terms(name):
            outcome = name.removesuffix("_observed")
            sites[outcome if outcome in trials.sketch.imputed else name] = observed[name]
        elif name in trials.sketch.derived and trials.follows_its_row(name):
            sites[name] = RowSite(name)
    return sites


def _is_copy(after: Tensor, before: Tensor, source: Tensor) -> bool:
    """Entries that did not move are let off, as a masked one may have been filled in."""
    if not after.numel() == before.numel() == source.numel():
        return False
    moved = (after != before).flatten()
    return agree(after.flatten()[moved].float(), source.flatten()[moved].float())
