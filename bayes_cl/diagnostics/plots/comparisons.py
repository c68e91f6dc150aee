"""Plots of the `Results` of `compare` or `sweep`. Each takes `schemes`, to show only some."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bayes_cl.diagnostics.display import style
from bayes_cl.diagnostics.display.axes import (
    HIGHER_IS_BETTER,
    TITLES,
    factor,
    heatmap,
    plain_log_ticks,
    whole_ticks,
)
from bayes_cl.errors import InputError, require_choice

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Schemes = Sequence[str] | None


def ranked(results: Any, metric: str | None = None, schemes: Schemes = None) -> list[str]:
    """The schemes that have a finished run, the best first."""
    metric = _metric(results, metric)
    means = results.final()[metric].groupby("scheme").mean()[_finished(results, schemes)]
    return list(means.sort_values(ascending=metric not in HIGHER_IS_BETTER, kind="stable").index)


def ranking(results: Any, metric: str | None = None, *, schemes: Schemes = None) -> Figure:
    """The mean over the tasks after the last one, ± a standard error over the runs (small dots)."""
    metric = _metric(results, metric)
    names = ranked(results, metric, schemes)
    figure, (axis,) = style.figure(size=(7.5, 0.9 + 0.36 * len(names)))
    final = factor(metric) * results.final()[metric]
    for row, name in enumerate(names):
        runs = final[name].to_numpy()
        look = _look(results, name)
        axis.plot(runs, np.full(len(runs), row), ".", color=look["color"], alpha=0.35, markersize=5)
        axis.errorbar(runs.mean(), row, xerr=_error(runs), capsize=3, **look | {"linestyle": ""})
    _name_rows(axis, results, names)
    title = TITLES[metric]
    axis.set_xlabel(title if results.is_prequential else f"mean {title} after the last task")
    return figure


def running(results: Any, *, schemes: Schemes = None) -> Figure:
    """A prequential comparison's summed scores, less those of the scheme that ends best.

    Bands are ± a standard error over the tasks so far.
    """
    ranks = ranked(results, None, schemes)
    table = results.running()
    if not (names := [name for name in ranks if (table["scheme"] == name).any()]):
        raise InputError("no scheme here has a score")
    figure, (axis,) = style.figure(size=(9, 3.6))
    looks = {name: _look(results, name) for name in names}
    if len({look["color"] for look in looks.values()}) < len(names):  # their bands would merge
        for look, colour in zip(looks.values(), itertools.cycle(style.PALETTE)):
            look["color"] = colour
    for name, look in looks.items():
        own = table[table["scheme"] == name]
        task, gap, error = own["task"], -own["behind"], own["behind_se"]
        every = math.ceil(len(own) / 15)
        axis.plot(task, gap, markersize=4, markevery=every, label=_label(results, name, 34), **look)
        axis.fill_between(
            task, gap - error, gap + error, color=look["color"], alpha=0.15, linewidth=0
        )
    axis.set(xlabel="after task", ylabel="score less the best's (nats)")
    axis.grid(axis="y", color=style.FAINT)
    whole_ticks(axis.xaxis)
    figure.legend(loc="outside right center", frameon=False, fontsize=9, handlelength=2.8)
    return figure


def curves(results: Any, metric: str | None = None, *, schemes: Schemes = None) -> Figure:
    """After each task, the mean over the tasks so far, and the first task alone.

    Bands are ± a standard error.
    """
    metric = _metric(results, metric)
    names = ranked(results, metric, schemes)
    figure, axes = style.figure(1, 2, size=(10, 3.4), sharey=True)
    for name in names:
        scores = factor(metric) * results.matrices(name, metric)
        look = _look(results, name)
        after = np.flatnonzero(~np.isnan(scores[0, :, 0]))
        for axis, runs in zip(
            axes, (np.nanmean(scores[:, after], 2), scores[:, after, 0]), strict=True
        ):
            mean = runs.mean(0)
            error = _error(runs)
            axis.plot(after, mean, markersize=4, markevery=math.ceil(len(after) / 15), **look)
            axis.fill_between(
                after, mean - error, mean + error, color=look["color"], alpha=0.15, linewidth=0
            )
    for axis, title in zip(axes, ("all tasks so far", "the first task"), strict=True):
        axis.set_title(title, size=10)
        axis.set_xlabel("after task")
        axis.grid(axis="y", color=style.FAINT)
        whole_ticks(axis.xaxis)
    axes[0].set_ylabel(TITLES[metric])
    _legend(figure, results, names)
    return figure


def matrices(results: Any, metric: str | None = None, *, schemes: Schemes = None) -> Figure:
    """Each task's score after each later task, averaged over the runs.

    Forgetting shows down a column.
    """
    metric = _metric(results, metric)
    names = ranked(results, metric, schemes)
    means = np.stack([factor(metric) * results.matrices(name, metric).mean(0) for name in names])
    rows = math.ceil(len(names) / 4)
    columns = math.ceil(len(names) / rows)
    finite = means[np.isfinite(means)]
    figure, axes = style.figure(rows, columns, size=(1 + 2.3 * columns, 0.2 + 2.4 * rows))
    limits = {"vmin": finite.min(), "vmax": finite.max()} if finite.size else {}
    form = ".0f" if metric == "accuracy" else ".2g"
    if means.shape[1] > 6:
        form = ""  # the cells are too small for text
    for axis, name, values in zip(axes, names, means, strict=False):
        image = heatmap(
            axis,
            values,
            form,
            cmap="cividis" if metric in HIGHER_IS_BETTER else "cividis_r",
            aspect="auto",
            **limits,
        )
        axis.set_title(_label(results, name, 28), size=9)
    for axis in axes[len(names) :]:
        axis.set_visible(False)
    for axis in axes[::columns]:
        axis.set_ylabel("after task")
    for axis in axes[len(names) - columns :]:
        axis.set_xlabel("task")
    figure.colorbar(
        image, ax=list(axes), label=TITLES[metric], shrink=0.8 / rows**0.5
    ).outline.set_visible(False)
    return figure


def calibration(results: Any, *, schemes: Schemes = None) -> Figure:
    """A reliability diagram after the last task. Bins of under 10 rows are left out."""
    names = ranked(results, None, schemes)
    table = results.reliability()
    figure, (axis,) = style.figure(size=(7.5, 3.9))
    for name in names:
        own = table[(table["scheme"] == name) & (table["rows"] >= 10)]
        axis.plot(
            own["expected"], own["observed"], markersize=4, linewidth=1.2, **_look(results, name)
        )
    limits = (min(axis.get_xlim()[0], axis.get_ylim()[0]), 1.02)
    axis.set(xlim=limits, ylim=limits)
    axis.axline((1, 1), slope=1, color=style.MUTED, linewidth=1, linestyle=":", zorder=0)
    classifies = "accuracy" in results.metrics
    axis.set_xlabel("confidence" if classifies else "nominal coverage of central intervals")
    axis.set_ylabel("accuracy" if classifies else "true coverage")
    _legend(figure, results, names)
    return figure


def contraction(results: Any, site: str = "all", *, schemes: Schemes = None) -> Figure:
    """The median and the 5% quantile of the carried posterior's marginal sds, after each task."""
    table = results.contraction()
    if table.empty:
        raise InputError("no scheme here has a posterior with any width: all are point estimates")
    require_choice("site", site, *table["site"].unique())
    table = table[table["site"] == site]
    names = [name for name in ranked(results, None, schemes) if (table["scheme"] == name).any()]
    figure, axes = style.figure(1, 2, size=(10, 3.2), sharey=True)
    for axis, column, title in zip(axes, ("median", "low"), ("median", "5% quantile"), strict=True):
        for name in names:
            sds = table[table["scheme"] == name].groupby("after_task")[column].mean()
            axis.plot(
                sds[sds > 0],
                markersize=4,
                markevery=math.ceil(len(sds) / 15),
                **_look(results, name),
            )
        axis.set_title(title, size=10)
        axis.set_xlabel("after task")
        axis.grid(axis="y", color=style.FAINT)
        whole_ticks(axis.xaxis)
    axes[0].set(ylabel="posterior sd", yscale="log")
    plain_log_ticks(axes[0].yaxis)
    _legend(figure, results, names)
    return figure


def cost(results: Any, *, schemes: Schemes = None) -> Figure:
    """The time that all updates took, and the rows of data held after the last one."""
    names = ranked(results, None, schemes)
    summary = results.summary().loc[names]
    figure, axes = style.figure(1, 2, size=(9, 0.9 + 0.32 * len(names)), sharey=True)
    panels = (
        ("seconds", "seconds of training", "{:.1f}"),
        ("stored", "rows of data kept", "{:,.0f}"),
    )
    for axis, (column, title, form) in zip(axes, panels, strict=True):
        bars = axis.barh(
            range(len(names)), summary[column], 0.6, color=[style.colour(name) for name in names]
        )
        axis.bar_label(bars, fmt=form, padding=3, size=8)
        axis.set(xlabel=title, xlim=(0, 1.15 * summary[column].max() or 1))
    whole_ticks(axes[1].xaxis)
    _name_rows(axes[0], results, names)
    axes[0].grid(False)
    return figure


def _metric(results: Any, metric: str | None) -> str:
    _finished(results, None)
    require_choice("metric", metric, None, *results.metrics)
    return metric or results.metrics[0]


def _finished(results: Any, schemes: Schemes) -> list[str]:
    if not hasattr(results, "matrices"):
        raise InputError(
            f"this plot needs the Results of compare or sweep, not {type(results).__name__}"
        )
    asked = [schemes] if isinstance(schemes, str) else schemes or results.schemes
    if not (names := [name for name in asked if results.finished(name)]):
        raise InputError("there is no finished run to plot")
    return names


def _error(runs: np.ndarray) -> Any:
    with np.errstate(invalid="ignore"):
        return (
            runs.std(0, ddof=1) / math.sqrt(len(runs))
            if len(runs) > 1
            else np.zeros(runs.shape[1:])
        )


def _look(results: Any, name: str) -> dict[str, Any]:
    return style.looks(results.schemes)[name]


def _label(results: Any, name: str, width: int = 44) -> str:
    return style.plain(textwrap.fill(results.label(name), width, max_lines=2, placeholder="…"))


def _name_rows(axis: Any, results: Any, names: list[str]) -> None:
    axis.set_yticks(range(len(names)), [_label(results, name) for name in names])
    axis.set_ylim(len(names) - 0.4, -0.6)
    axis.grid(axis="x", color=style.FAINT)


def _legend(figure: Figure, results: Any, names: list[str]) -> None:
    from matplotlib.lines import Line2D

    handles = [Line2D([], [], markersize=4, **_look(results, name)) for name in names]
    labels = [_label(results, name, 34) for name in names]
    figure.legend(
        handles, labels, loc="outside right center", frameon=False, fontsize=9, handlelength=2.8
    )
