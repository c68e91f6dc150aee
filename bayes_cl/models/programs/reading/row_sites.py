"""The sites of a program that can be predicted, and the data that each of them observes."""

from __future__ import annotations

from torch import Tensor

from bayes_cl.models.programs.call import SITE_VALUE
from bayes_cl.models.programs.reading.trials import Trials, agree, identical
from bayes_cl.models.schema import RowSite


def sources(trials: Trials, site: str) -> tuple[str, ...]:
    """The rows of data that an observed site's value is made from."""
    names = [name for name in trials.rows if not name.startswith(SITE_VALUE)]
    traced = tuple(name for name in names if name in trials.reads.values[site])
    # A value that has passed through NumPy has lost its provenance.
    return traced or tuple(name for name in names if _follows(trials, site, name))


def row_sites(trials: Trials) -> dict[str, RowSite]:
    """In the program's order, by the user's names: `obs_mask` adds "_observed" to them."""
    sketch = trials.sketch
    sites = {}
    for name in (name for name in sketch.order if name in trials.row_axes):
        if name in sketch.outcomes:
            own = sources(trials, name)
            column = next((source for source in own if _is_column(trials, name, source)), None)
            outcome = name.removesuffix("_observed")
            support = sketch.outcomes[name]
            site = RowSite(name, str(support), own, column, bool(support.is_discrete))
            sites[outcome if outcome in sketch.imputed else name] = site
        elif name in sketch.derived and trials.follows_its_row(name):
            sites[name] = RowSite(name)
    return sites


def _follows(trials: Trials, site: str, source: str) -> bool:
    before, *others = (report.values[site] for _, report in trials.altered(source))
    return any(not identical(after, before) for after in others)


def _is_column(trials: Trials, site: str, source: str) -> bool:
    """Whether the site observes these rows as they are, though maybe reshaped or filled in."""
    if trials.passed_on.get(site) == source:
        return True
    (values, before), *others = ((rows, one.values[site]) for rows, one in trials.altered(source))
    if trials.sketch.outcomes[site].is_discrete:  # anything but a label may be clipped
        others = others[:1] if others and not identical(others[0][1], before) else others
    moved = [(altered, after) for altered, after in others if not identical(after, before)]
    copies = (
        _is_copy(after, before, rows) and _is_copy(before, after, values) for rows, after in moved
    )
    return bool(moved) and all(copies)


def _is_copy(after: Tensor, before: Tensor, source: Tensor) -> bool:
    """Entries that did not move are let off, as a masked one may have been filled in."""
    if not after.numel() == before.numel() == source.numel():
        return False
    moved = (after != before).flatten()
    return agree(after.flatten()[moved].float(), source.flatten()[moved].float())
