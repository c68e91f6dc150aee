"""Plots of the `Results` of a generative model that learns one class after another."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from bayes_cl.diagnostics.display import style
from bayes_cl.diagnostics.display.axes import TITLES, factor, whole_ticks
from bayes_cl.diagnostics.plots.comparisons import ranked

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def triangles(results: Any) -> Figure:
    """For each scheme's first run, a sample of each class (across) after each task (down)."""
    names = ranked(results)
    columns = min(3, len(names))
    rows = math.ceil(len(names) / columns)
    figure, axes = style.figure(rows, columns, size=(3.4 * columns, 3.6 * rows))
    for axis in axes:
        axis.set_axis_off()
    for axis, name in zip(axes, names, strict=False):
        axis.imshow(_triangle(results.finished(name)[0].steps), cmap="gray", vmin=0, vmax=255)
        axis.set_title(style.plain(results.label(name)), size=10)
    return figure


def by_task(results: Any, metric: str, schemes: list[str]) -> Figure:
    """A panel for each task, with its score after it and after each later one."""
    tasks = results.config["data"]["tasks"]
    columns = min(5, len(tasks))
    rows = math.ceil(len(tasks) / columns)
    figure, axes = style.figure(rows, columns, size=(11, 0.7 + 2.1 * rows), sharex=True)
    looks = style.looks(results.schemes)
    for name in schemes:
        scores = factor(metric) * results.matrices(name, metric).mean(0)
        for axis, column in zip(axes, scores.T, strict=False):
            axis.plot(column, markersize=3, linewidth=1.2, label=style.plain(name), **looks[name])
    for axis, task in zip(axes, tasks, strict=False):
        axis.set_title(style.plain(f"class {task}"), size=9)
        whole_ticks(axis.xaxis)
    for axis in axes[len(tasks) :]:
        axis.set_visible(False)
    figure.supxlabel("after task", size=10)
    figure.supylabel(TITLES[metric], size=10)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def _triangle(steps: Any) -> np.ndarray:
    """Pictures are square, or else are shown as one line. What is yet to be learnt is blank."""
    pixels = len(bytes.fromhex(steps[-1].pictures[0]))
    side = math.isqrt(pixels)
    shape = (side, side) if side**2 == pixels else (1, pixels)
    grid = np.full((len(steps), len(steps), *shape), np.nan)
    for row, step in zip(grid, steps, strict=True):
        for task, picture in enumerate(step.pictures):
            row[task] = np.frombuffer(bytes.fromhex(picture), np.uint8).reshape(shape)
    return np.block([list(row) for row in grid])
