"""A series' state and outcomes, so far and to come."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from bayes_cl.diagnostics.display import style
from bayes_cl.errors import InputError, require_count
from bayes_cl.models.programs.whole.data import Data

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DRAWS = 512
_BANDS = (0.9, 0.5)


def fan(learner: Any, steps: int, *, last: int = 200, entry: int = 0, **inputs: Any) -> Figure:
    """A panel for each site of a series: its past, and then a forecast, with 50% and 90% bands.

    An outcome's past is the rows that are kept, and a state's is its smoothed path.

    Args:
        last: how many rows of the past to show.
        entry: which of a site's values in a step, such as which of several series.
        inputs: as for `Learner.forecast`.
    """
    require_count(last=last)
    forecast = learner.forecast(steps, **inputs)
    template, series = learner.template(), learner.model.series
    end = series.length(template) if series else template.roles.seen
    paths = series.timeline(template)[0] if series else {}
    draws = learner.sample(_DRAWS) if paths else {}
    arrays = Data.of(template).arrays if learner.stored else {}
    sites = learner.model.schema([template]).row_sites
    count = len(forecast.sites)
    figure, axes = style.figure(count, 1, size=(8, 0.6 + 2.2 * count), sharex=True)
    for axis, name in zip(axes, forecast.sites, strict=True):
        ahead = _picked(forecast[name].sample(_DRAWS), entry, name)
        _bands(axis, end, ahead, style.colour("laplace"))
        column = sites[name].column if name in sites else name
        if name in paths:
            path = _picked(draws[name].movedim(1 + paths[name][0], 1), entry, name)[:, -last:]
            _bands(axis, end - path.shape[1], path, style.colour("vcl"))
        elif column in arrays:
            seen = _picked(arrays[column][None], entry, name)[0, -last:]
            axis.plot(np.arange(end - len(seen), end), seen, ".", color=style.INK, markersize=3)
        axis.axvline(end - 0.5, color=style.FAINT, linewidth=1)
        axis.set_ylabel(style.plain(name))
    axes[-1].set_xlabel("row")
    return figure


def _picked(draws: Tensor, entry: int, name: str) -> np.ndarray:
    """(S, steps). A site with one value has it for every entry."""
    values = draws.reshape(*draws.shape[:2], -1).double().numpy(force=True)
    if values.shape[2] > 1 and not 0 <= entry < values.shape[2]:
        raise InputError(f"site {name!r} has {values.shape[2]} entries, so there is no {entry}")
    return values[..., entry if values.shape[2] > 1 else 0]


def _bands(axis: Any, start: int, draws: np.ndarray, colour: str) -> None:
    rows = start + np.arange(draws.shape[1])
    for mass in _BANDS:
        low, high = np.quantile(draws, [(1 - mass) / 2, (1 + mass) / 2], 0)
        axis.fill_between(rows, low, high, color=colour, alpha=0.22, linewidth=0)
    axis.plot(rows, np.median(draws, 0), color=colour, linewidth=1.2)
