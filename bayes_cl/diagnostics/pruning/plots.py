"""Plots of what `pruning` returns.

`layer` is a hidden layer's name, or its place among `result.layers`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from bayes_cl.diagnostics.display import style
from bayes_cl.diagnostics.display.axes import TITLES, factor, heatmap, plain_log_ticks
from bayes_cl.diagnostics.pruning.result import UnitUsage
from bayes_cl.diagnostics.pruning.units import Marginals, gaussian_of
from bayes_cl.errors import InputError, require_count
from bayes_cl.export import arviz_seam

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MOST_DENSITIES = 10


def incoming(
    result: UnitUsage, layer: int | str = 0, *, units: int = 12, shape: Sequence[int] | None = None
) -> Figure:
    """Tiles of the incoming means and sds of `units` units: active units, then pruned ones.

    A tile has `shape` (height, width); by default it is as square as the number of weights allows.
    """
    hidden = result._layer(layer)
    final = result.final(layer)
    posterior = result.learner.posterior
    shown = _showcase(final, units)
    mean, variance = (
        part[hidden.layer.weight][shown].cpu().numpy()
        for part in (posterior.mean, posterior.variance)
    )
    size = mean[0].size
    width = math.ceil(math.sqrt(size))
    if mean.ndim == 4:  # a filter's channels side by side
        across = math.ceil(math.sqrt(mean.shape[1]))
        mean, variance = (_mosaic(part, across) for part in (mean, variance))
    else:
        if shape is not None and (len(shape) != 2 or math.prod(shape) != size):
            raise InputError(
                f"shape must be a height and a width whose product is {size}, not {tuple(shape)}"
            )
        height, width = shape or (math.ceil(size / width), width)
        blank = ((0, 0), (0, height * width - size))
        mean, variance = (
            np.pad(part.reshape(len(shown), -1), blank, constant_values=np.nan).reshape(
                -1, height, width
            )
            for part in (mean, variance)
        )
    figure, axes = style.figure(2, 1, size=(1.3 + 0.76 * len(shown), 2.15))
    limit = float(np.nanquantile(np.abs(mean), 0.998)) or 1.0
    panels = (
        ("mean", mean, {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}),
        ("sd", variance**0.5, {"cmap": "cividis", "vmin": 0}),
    )
    gap = max(1, round(mean.shape[2] / 12))
    for axis, (title, tiles, options) in zip(axes, panels, strict=True):
        strip = np.hstack(list(np.pad(tiles, ((0, 0), (0, 0), (0, gap)), constant_values=np.nan)))
        image = heatmap(axis, strip, "", **options)
        axis.set(xticks=[], yticks=[], ylabel=title)
        figure.colorbar(
            image, cax=axis.inset_axes((1.005, 0.05, 0.1 / len(shown), 0.9))
        ).ax.tick_params(labelsize=7)
    centres = (mean.shape[2] + gap) * np.arange(len(shown)) + (mean.shape[2] - 1) / 2
    axes[0].set_xticks(centres, [_title(final, unit) for unit in shown], size=8)
    axes[0].xaxis.tick_top()
    axes[0].tick_params(length=0)
    return figure


def outgoing(result: UnitUsage, layer: int | str = 0, *, units: int = 12) -> Figure:
    """ArviZ's density of each unit's outgoing weights, for the ten whose means are largest.

    Pruned units are grey.
    """
    hidden = result._layer(layer)
    final = result.final(layer)
    learner = result.learner
    shown = _showcase(final, units)
    mean, variance = Marginals.of(gaussian_of(learner, learner.heads[-1])).outgoing(
        hidden, hidden.readers
    )
    noise = np.random.default_rng(0).normal(size=2000)
    # The marginals differ by shift and scale only.
    grid, heights = arviz_seam.density(np.concatenate([noise, -noise]))
    columns = min(len(shown), 6)
    rows = math.ceil(len(shown) / columns)
    figure, axes = style.figure(
        rows, columns, size=(0.4 + 1.6 * columns, 0.5 + 1.15 * rows), sharex=True
    )
    for axis, unit in zip(axes, shown, strict=False):
        colour = _colour(result) if final["active"][unit] else style.MUTED
        for weight in mean[unit].abs().argsort(descending=True)[:_MOST_DENSITIES]:
            values = float(mean[unit, weight]) + float(variance[unit, weight]) ** 0.5 * grid
            axis.plot(values, heights / heights.max(), color=colour, linewidth=1, alpha=0.8)
        axis.set_title(_title(final, unit).replace("\n", ", "), size=8)
        axis.set(yticks=[], ylim=(0, 1.05))
        axis.spines["left"].set_visible(False)
    for axis in axes[len(shown) :]:
        axis.set_visible(False)
    figure.supxlabel("outgoing weight", size=10)
    return figure


def unit_map(result: UnitUsage, layer: int | str = 0) -> Figure:
    """Units × tasks: active units' incoming KL, with a dot where the task uses the unit."""
    from matplotlib.colors import LinearSegmentedColormap, LogNorm, to_rgba

    own = result.units[result.units["layer"] == result._layer(layer).name]
    kl, active, used = (
        own.pivot(index="after_task", columns="unit", values=name)
        for name in ("kl", "active", "used")
    )
    first = np.where(active.any(), active.to_numpy().argmax(0), len(active))
    order = np.lexsort((-kl.max().to_numpy(), first))[: int(active.any().sum()) + 3]
    figure, (axis,) = style.figure(size=(10, 1.2 + min(0.3 * len(kl), 5)))
    norm = LogNorm(result.threshold, max(kl.max().max(), 4 * result.threshold), clip=True)
    colours = LinearSegmentedColormap.from_list(
        "kl", [to_rgba(_colour(result), alpha) for alpha in (0.25, 1)]
    )
    axis.set_facecolor("#F4F4F4")
    image = heatmap(
        axis, kl.where(active).to_numpy()[:, order], "", cmap=colours, norm=norm, aspect="auto"
    )
    axis.set_autoscale_on(False)
    axis.vlines(
        np.arange(1, len(order)) - 0.5,
        -0.5,
        len(kl) - 0.5,
        "white",
        linewidth=min(1, 60 / len(order)),
    )
    rows, columns = used.to_numpy()[:, order].nonzero()
    axis.scatter(
        columns, rows, min(22, 900 / len(order)), "white", edgecolors=style.INK, linewidths=0.5
    )
    step = math.ceil(len(kl) / 15)
    axis.set_yticks(range(0, len(kl), step), kl.index[::step])
    named = order.tolist() if len(order) <= 50 else []
    axis.set_xticks(range(len(named)), named, size=7)
    hidden = kl.shape[1] - len(order)
    more = f" ({hidden} more were never active)" if hidden else ""
    axis.set(xlabel=f"unit, in order of recruitment{more}", ylabel="after task")
    bar = figure.colorbar(image, pad=0.015, label="KL (nats a weight)")
    plain_log_ticks(bar.ax.yaxis)
    return figure


def sensitivity(result: UnitUsage) -> Figure:
    """How many units count as active under each threshold.

    A plateau means that the count is no artefact.
    """
    thresholds = list(result.threshold * np.geomspace(0.01, 100, 201))
    table = result.sensitivity(thresholds)
    alone = result.sensitivity(thresholds, snr=0)
    figure, axes = _panels(result)
    for axis, name in zip(axes, result.layers, strict=False):
        axis.step(
            thresholds, alone[name], "--", color=style.MUTED, linewidth=1, label="by KL alone"
        )
        axis.step(thresholds, table[name], color=_colour(result), label="by the rule")
        axis.axvline(result.threshold, color=style.MUTED, linewidth=1, linestyle=":")
        axis.set(
            xscale="log", xlabel="threshold (nats a weight)", ylabel="active units", ylim=(0, None)
        )
        plain_log_ticks(axis.xaxis)
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False, fontsize=9
    )
    return figure


def ablation(result: UnitUsage) -> Figure:
    """The mean score as a layer's units are removed by KL, by incoming magnitude, or at random."""
    table = _measured(result.ablation)
    metric = result.metric
    orders = {
        "kl": ("least KL first", "-", _colour(result)),
        "magnitude": ("smallest first", "--", style.INK),
        "random": ("at random", ":", style.MUTED),
    }
    figure, axes = _panels(result)
    for axis, name in zip(axes, result.layers, strict=False):
        for order, (label, line, colour) in orders.items():
            rows = table[(table["layer"] == name) & (table["order"] == order)]
            axis.plot(rows["kept"], factor(metric) * rows[metric], line, color=colour, label=label)
        size = len(result.final(name))
        axis.axvline(
            len(result.active(name)),
            color=_colour(result),
            alpha=0.25,
            linewidth=4,
            label="the active units",
        )
        axis.set_xscale("symlog", linthresh=1, linscale=0.3)
        ticks = [tick for tick in (0, 1, 3, 10, 30, 100, 300, 1000) if tick < 0.7 * size] + [size]
        axis.set_xticks(ticks, map(str, ticks))
        axis.set(xlim=(size * 1.1, 0), xlabel="units kept", ylabel=TITLES[metric])
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False, fontsize=9
    )
    return figure


def transfer(result: UnitUsage) -> Figure:
    """What each task loses without the units that one task recruited.

    Right of the diagonal is forward transfer.
    """
    table = _measured(result.transfer)
    metric = result.metric
    tasks = range(len(result.learner.history))
    figure, axes = _panels(result, height=3.6)
    for axis, name in zip(axes, result.layers, strict=False):
        own = table[table["layer"] == name].pivot(
            index="recruited_by", columns="task", values=f"{metric}_change"
        )
        loss = own.reindex(index=tasks, columns=tasks).to_numpy(float) * (
            -100 if metric == "accuracy" else 1
        )
        limit = float(np.abs(np.nan_to_num(loss)).max()) or 1.0
        points = ".1f" if len(tasks) <= 6 else ".0f"
        form = ".2g" if metric == "rmse" else points
        if len(tasks) > 10:
            form = ""  # the cells are too small for text
        image = heatmap(axis, loss, form, cmap="RdBu_r", vmin=-limit, vmax=limit)
        axis.set(xlabel="task that is scored", ylabel="without the units recruited by")
        label = "points of accuracy lost" if metric == "accuracy" else "rise in RMSE"
        figure.colorbar(image, label=label, shrink=0.8).outline.set_visible(False)
    return figure


def _panels(result: UnitUsage, height: float = 3.0) -> tuple[Figure, np.ndarray]:
    count = len(result.layers)
    rows = math.ceil(count / 2)
    columns = min(count, 2)
    figure, axes = style.figure(rows, columns, size=(2.4 + 3.8 * columns, height * rows))
    for axis, name in zip(axes, result.layers, strict=False):
        axis.set_title(f"layer {style.plain(name)}", size=10)
    for axis in axes[count:]:
        axis.set_visible(False)
    return figure, axes


def _showcase(final: pd.DataFrame, count: int) -> list[int]:
    """Each task's strongest units, taken in turn, and then typical pruned ones.

    The pruned ones get a sixth of the places, or what is left.
    """
    require_count(units=count)
    ranked = final.sort_values("kl", ascending=False)
    active = ranked[ranked["active"]]
    pruned = ranked.index[~ranked["active"]]
    turns = active.groupby("recruited_by").cumcount().sort_values(kind="stable")
    chosen = active.loc[turns.index[: count - min(len(pruned), count // 6)]].sort_values(
        "recruited_by", kind="stable"
    )
    spare = min(count - len(chosen), len(pruned))
    return [
        *chosen.index,
        *pruned[((np.arange(spare) + 0.5) * len(pruned) / max(spare, 1)).astype(int)],
    ]


def _mosaic(filters: np.ndarray, across: int) -> np.ndarray:
    """(units, channels, height, width) as (units, H, W), with `across` channels in a row."""
    units, channels, height, width = filters.shape
    padded = np.pad(
        filters, ((0, 0), (0, -channels % across), (0, 0), (0, 0)), constant_values=np.nan
    )
    return (
        padded.reshape(units, -1, across, height, width)
        .swapaxes(2, 3)
        .reshape(units, -1, across * width)
    )


def _title(final: pd.DataFrame, unit: int) -> str:
    return f"unit {unit}\n" + (
        f"task {final['recruited_by'][unit]}" if final["active"][unit] else "pruned"
    )


def _colour(result: UnitUsage) -> str:
    return style.colour(type(result.learner.scheme).__name__)


def _measured(table: pd.DataFrame | None) -> pd.DataFrame:
    if table is None:
        raise InputError("ablations need held-out rows: give pruning its tasks")
    return table
