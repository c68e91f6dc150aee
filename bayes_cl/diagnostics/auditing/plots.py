"""Plots of an audit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bayes_cl.diagnostics.auditing.beliefs import Array
from bayes_cl.diagnostics.auditing.findings import MOST_K
from bayes_cl.diagnostics.auditing.result import EXACT, Audit
from bayes_cl.diagnostics.display import style
from bayes_cl.errors import InputError, unknown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SOURCES = {
    "total": "Against the truth",
    "step": "This step's projection",
    "inherited": "Inherited",
    "family": "Fitted to all data at once",
}
_MASSES = (0.95, 0.5)


def audit_errors(audit: Audit) -> Figure:
    """The distance against the task, with a panel for each source of error.

    Grey is the least noise floor.
    """
    rows = audit.frame[audit.frame.metric == audit.metric]
    figure, axes = style.figure(1, len(_SOURCES), size=(10, 3.4), sharex=True, sharey=True)
    for axis, (source, title) in zip(axes, _SOURCES.items(), strict=True):
        own = rows[rows.source == source]
        floors = own.groupby("after_task").noise_floor.min()
        axis.fill_between(
            floors.index.to_numpy(float), 0, floors.to_numpy(float), color=style.FAINT, linewidth=0
        )
        _lines(axis, audit, own, title)
    axes[0].set_ylabel(
        "Hellinger distance of predictions"
        if audit.predictions_only
        else "distance, in reference sds"
    )
    axes[0].set_ylim(bottom=0)
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    return figure


def audit_pareto(audit: Audit) -> Figure:
    """Pareto k̂ against the task, for each of its two targets.

    Values below −0.5 or above 2 are drawn there.
    """
    rows = audit.frame[audit.frame.metric == "pareto_k"]
    rows = rows.assign(value=rows.value.clip(-0.5, 2))
    figure, axes = style.figure(1, 2, size=(8, 3.4), sharex=True, sharey=True)
    for axis, (subject, own) in zip(axes, rows.groupby("subject", sort=False), strict=False):
        axis.axhline(MOST_K, color=style.MUTED, linewidth=1)
        _lines(axis, audit, own, f"Against {subject}")
    axes[0].set_ylabel("Pareto $\\hat{k}$")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    return figure


def audit_contours(
    audit: Audit, parameters: Sequence[str] | None = None, tasks: Sequence[int] | None = None
) -> Figure:
    """Each scheme's 50% and 95% regions over the truth's, in grey.

    Args:
        audit: from `bayes_cl.audit`.
        parameters: two names, such as "beta[0]". By default the worst fitted, and its closest
            correlate.
        tasks: a row of panels after each of these. By default the first, the last, and the one with
            the worst error.
    """
    if audit.predictions_only:
        raise InputError(
            "this model is judged by its predictions alone, so its parameters are not compared"
        )
    tasks = _tasks(audit, tasks)
    pair = list(parameters or _telling_pair(audit, tasks[0]))
    if len(pair) != 2:
        raise InputError(f"contours need two parameters, not {pair}")
    figure, axes = _grid(audit, tasks, sharex="row", sharey="row")
    for task, row in zip(tasks, axes, strict=True):
        truth = audit.sketches[EXACT, task].draws
        if missing := [name for name in pair if name not in truth]:
            raise unknown("parameter", missing[0], truth)
        *filled, levels = _density(truth[pair].to_numpy())
        for name, axis in zip(audit.schemes, row, strict=True):
            axis.contourf(*filled, [*levels, np.inf], colors=["#E4E4E4", "#B8B8B8"])
            draws = audit.sketches[name, task].draws[pair].to_numpy()
            if len(np.unique(draws, axis=0)) < 50:
                axis.plot(*draws.T, "x", color=style.colour(name))
            else:
                axis.contour(*_density(draws), colors=style.colour(name), linewidths=1.3)
            axis.set_xlabel(style.plain(pair[0]))
        clouds = [audit.sketches[name, task].draws[pair] for name in (EXACT, *audit.schemes)]
        low = np.min([c.quantile(0.01) for c in clouds], 0)
        high = np.max([c.quantile(0.99) for c in clouds], 0)
        low, high = low - (high - low) / 8, high + (high - low) / 8
        row[0].set(
            xlim=(low[0], high[0]),
            ylim=(low[1], high[1]),
            ylabel=f"after task {task}\n{style.plain(pair[1])}",
        )
    return figure


def audit_curves(audit: Audit, tasks: Sequence[int] | None = None) -> Figure:
    """For a model of one input: each scheme's mean ± 2 model sds, over the truth's in grey."""
    tasks = _tasks(audit, tasks)
    if not audit.has_curves:
        raise InputError("curves need a model with one real input and no heads")
    figure, axes = _grid(audit, tasks, sharex=True, sharey="row")
    for task, row in zip(tasks, axes, strict=True):
        for name, axis in zip(audit.schemes, row, strict=True):
            (x, mean, sd), (_, own_mean, own_sd) = (
                np.asarray(audit.sketches[key, task].curve) for key in (EXACT, name)
            )
            axis.fill_between(x, mean - 2 * sd, mean + 2 * sd, color=style.FAINT, linewidth=0)
            axis.plot(x, mean, color=style.MUTED, linewidth=1)
            for sign in (-2, 0, 2):
                axis.plot(
                    x,
                    own_mean + sign * own_sd,
                    color=style.colour(name),
                    linewidth=0.7 if sign else 1.5,
                )
        row[0].set_ylabel(f"after task {task}")
    return figure


def _lines(axis: Any, audit: Audit, rows: Any, title: str) -> None:
    every = range(audit.references.after_task.max() + 1)
    for name, look in style.looks(audit.schemes).items():
        if len(own := rows[rows.scheme == name]):  # a flagged task leaves a gap in the line
            values = own.set_index("after_task").value.reindex(every)
            axis.plot(every, values, label=style.plain(name), markersize=4, clip_on=False, **look)
    axis.set_title(title, fontsize=10)
    axis.set_xlabel("after task")
    axis.locator_params(axis="x", integer=True)


def _tasks(audit: Audit, tasks: Sequence[int] | None) -> list[int]:
    known = [task for name, task in audit.sketches if name == EXACT]
    if not known or not set(tasks or ()) <= set(known):
        raise InputError(f"there is a trusted reference only after these tasks: {known or 'none'}")
    totals = audit.frame[(audit.frame.source == "total") & (audit.frame.metric == audit.metric)]
    return list(tasks or sorted({known[0], *totals.nlargest(1, "value").after_task, known[-1]}))


def _grid(audit: Audit, tasks: Sequence[int], **options: Any) -> tuple[Figure, Any]:
    count = len(audit.schemes)
    figure, axes = style.figure(
        len(tasks), count, size=(0.8 + 1.9 * count, 0.3 + 2.1 * len(tasks)), **options
    )
    for name, axis in zip(audit.schemes, axes, strict=False):
        axis.set_title(
            style.plain(name).replace(":", ":\n", 1), fontsize=10, color=style.colour(name)
        )
    return figure, axes.reshape(len(tasks), count)


def _telling_pair(audit: Audit, task: int) -> list[str]:
    """Among the parameters that exist after `task`, and that vary."""
    draws = audit.sketches[EXACT, task].draws
    draws = draws.loc[:, draws.nunique() > 1]
    rows = audit.frame[(audit.frame.source == "total") & (audit.frame.metric == "mean_error")]
    rows = rows[rows.subject.isin(draws.columns)]
    worst = rows.subject.iloc[rows.value.abs().argmax()]
    return [worst, *draws.drop(columns=worst).corrwith(draws[worst]).abs().nlargest(1).index]


def _density(draws: Array) -> tuple[Array, Array, Array, Array]:
    """x, y, a kernel density estimate, and its levels.

    The grid follows the cloud, so thin ridges are resolved.
    """
    from scipy.ndimage import gaussian_filter

    centre = draws.mean(0)
    (variances, vectors) = np.linalg.eigh(np.corrcoef(draws.T))
    root = draws.std(0)[:, None] * vectors * np.sqrt(variances.clip(1e-12))
    edges = np.linspace(-5, 5, 101)
    width = 0.8 * len(draws) ** (-1 / 6)
    # So that smoothing adds no variance.
    white = np.linalg.solve(root, (draws - centre).T) * np.sqrt(1 - width**2)
    density = gaussian_filter(
        np.histogram2d(white[0], white[1], edges)[0], width / (edges[1] - edges[0])
    ) / len(draws)
    ranked = np.sort(density.ravel())[::-1]
    levels = ranked[np.searchsorted(ranked.cumsum(), np.multiply(_MASSES, ranked.sum()))]
    middles = (edges[1:] + edges[:-1]) / 2
    x, y = (
        np.tensordot(root, np.meshgrid(middles, middles, indexing="ij"), 1) + centre[:, None, None]
    )
    return x, y, density, levels
