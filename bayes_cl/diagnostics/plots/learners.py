"""What one learner has believed, and how well it foresaw each batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from bayes_cl.continual import Learner
from bayes_cl.continual.track import LEVELS, MOST_SITES, is_tracked
from bayes_cl.diagnostics.display import style
from bayes_cl.diagnostics.display.axes import whole_ticks
from bayes_cl.errors import InputError, unknown
from bayes_cl.labels import entry_name
from bayes_cl.models.base import SMALL
from bayes_cl.posteriors import Sites
from bayes_cl.randomness import seeded
from bayes_cl.task import groupings_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANELS = 6  # unless the sites are named
_MIXTURES = 32  # of levels, which show whether an entry's value hangs on other entries


class _Path(NamedTuple):
    """Each entry's quantiles (snapshots, levels), by its name."""

    entries: dict[str, np.ndarray]
    unconstrained: bool


def history(learner: Learner, sites: str | Sequence[str] | None = None) -> Figure:
    """Medians with 90% intervals, and each batch's score, against the updates.

    Args:
        sites: latent sites, or entries such as "level[Oslo]"; each gets a panel. By default the six
            smallest sites. A model of over 1,000 values or 64 sites has only its scores.
    """
    if not isinstance(learner, Learner):
        raise InputError(f"this plot needs a Learner, not {type(learner).__name__}")
    updates, paths = _paths(learner)
    if sites is None:
        sites = sorted(paths, key=lambda site: len(paths[site].entries))[:_PANELS]
    panels = {name: _chosen(name, paths) for name in ([sites] if isinstance(sites, str) else sites)}
    infos = list(learner.history)
    scores = np.array([math.nan if one.score is None else one.score / one.rows for one in infos])
    count = len(panels) + bool(scored := not np.isnan(scores).all())
    if not count:
        raise InputError("there is nothing to draw: no batch has a score, and no site is tracked")
    figure, axes = style.figure(count, size=(8, 0.6 + 1.6 * count), sharex=True)
    for axis, (name, path) in zip(axes, panels.items(), strict=False):
        _draw(axis, name, updates, path)
    retracted = [one.details["retracted"] for one in infos if "retracted" in one.details]
    if scored:
        axes[-1].plot(scores, ".-", color=style.INK, linewidth=0.8, markersize=4)
        axes[-1].set_title("score (nats a row)", size=10, loc="left")
        if retracted:
            axes[-1].plot(
                retracted, scores[retracted], "x", color=style.PALETTE[1], label="retracted"
            )
            axes[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8)
    for axis in axes:
        for index in (index for index, one in enumerate(infos) if "retracted" in one.details):
            axis.axvline(index, color=style.MUTED, linewidth=0.8, linestyle=":")
        axis.grid(axis="y", color=style.FAINT)
    axes[-1].set_xlabel("update")
    whole_ticks(axes[-1].xaxis)
    if panels and learner._state.past.held:
        figure.suptitle("The carried posterior, which has not seen the coreset's rows", size=10)
    return figure


def _paths(learner: Learner) -> tuple[Sequence[int], dict[str, _Path]]:
    """The snapshots, up to the latest update, in the model's own space."""
    learner.template(learner.heads[-1] if learner.heads else None)  # says what is missing
    state = learner._state
    posterior = state.past.posterior
    if not is_tracked(posterior):
        return (), {}
    track = state.track.with_snapshot(len(state.history) - 1, posterior)
    with seeded(0), torch.no_grad():
        own = _constrained(learner, track.quantiles)
    groupings = groupings_of(state.templates)
    paths = {}
    for name, quantiles in (track.quantiles | own).items():
        entries = {
            entry_name(groupings, name, index): quantiles[:, :, *index].numpy(force=True)
            for index in np.ndindex(quantiles.shape[2:])
        }
        paths[name] = _Path(entries, unconstrained=name not in own)
    return track.updates, paths


def _constrained(learner: Learner, quantiles: Sites) -> Sites:
    """Quantiles pass through a map only if it takes each entry alone, as exp does.

    Any other site, such as a simplex, is left out. It shows when entries take random levels.
    """
    theta, picks = {}, {}
    for name, values in quantiles.items():
        latest = values[-1]
        picks[name] = torch.randint_like(latest[[0] * _MIXTURES], len(LEVELS), dtype=torch.long)
        filled = values.where(~values.isnan(), latest).flatten(0, 1)
        theta[name] = torch.cat([latest.gather(0, picks[name]), filled])
    found = learner.model.constrain(theta, learner._state.templates)
    mapped = {}
    for name, values in quantiles.items():
        if name in found and found[name].shape == theta[name].shape:
            mixed, own = found[name][:_MIXTURES], found[name][_MIXTURES:].reshape(values.shape)
            if mixed.allclose(own[-1].gather(0, picks[name]), rtol=1e-6, atol=0):
                mapped[name] = own.sort(1).values.where(~values.isnan(), torch.nan)
    return mapped


def _chosen(name: str, paths: dict[str, _Path]) -> _Path:
    if not paths:
        raise InputError(
            f"only a posterior of at most {SMALL:,} values in {MOST_SITES} sites is tracked"
        )
    options = paths | {
        entry: path._replace(entries={entry: values})
        for path in paths.values()
        for entry, values in path.entries.items()
    }
    if name not in options:
        raise unknown("latent site or entry", name, options)
    return options[name]


def _draw(axis: Any, name: str, updates: Sequence[int], path: _Path) -> None:
    shown = list(path.entries.items())[: len(style.PALETTE)]
    for (entry, values), colour in zip(shown, style.PALETTE, strict=False):
        low, median, high = values.T
        axis.plot(updates, median, ".-", color=colour, markersize=3, label=style.plain(entry))
        axis.fill_between(updates, low, high, color=colour, alpha=0.15, linewidth=0)
    title = name + ", unconstrained" * path.unconstrained
    if len(shown) < len(path.entries):
        title += f": the first {len(shown)} of {len(path.entries):,} entries"
    axis.set_title(style.plain(title), size=10, loc="left")
    if len(shown) > 1:
        axis.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=7)
