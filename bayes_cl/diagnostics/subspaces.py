"""What OWM protects in each layer, and how much room is left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import Tensor

from bayes_cl.continual import Learner
from bayes_cl.diagnostics.display import style
from bayes_cl.errors import InputError
from bayes_cl.export.snapshots import as_snapshots
from bayes_cl.models.base import NetworkModel
from bayes_cl.models.networks.curvature import Sensitivity
from bayes_cl.models.networks.layers import Layer
from bayes_cl.posteriors import Gaussian
from bayes_cl.schemes.owm.state import LayerState
from bayes_cl.task import Task, as_task

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DRIFT_ROWS = 1000


@dataclass(frozen=True, eq=False)
class Subspaces:
    """OWM's state for each layer, named by its weight, after each task.

    Attributes:
        frame: `layer`, `task`, `inputs` (D, with the bias), `alpha`, `free` (tr(αP)/D, from 1 down
            to 0), `protected` (directions in which αP < ½) and `drift` (see `subspaces`).
        spectra: {(layer, task): Φ's eigenvalues, largest first}.
        bases: {(layer, task): (D, protected) orthonormal columns that span the protected subspace}.
    """

    frame: pd.DataFrame
    spectra: dict[tuple[str, int], Tensor]
    bases: dict[tuple[str, int], Tensor]

    def __repr__(self) -> str:
        return self.frame.to_string(index=False)

    def _repr_html_(self) -> str:
        return self.frame.to_html(index=False)


def subspaces(
    history: Learner | Sequence[Learner], tasks: Sequence[Any] | None = None
) -> Subspaces:
    """Diagnose an OWM learner, or a list with its `snapshot()` after each task.

    With the `tasks` that it learnt (a stream, or (x, y[, head]) tuples), `drift` is measured too:
    ‖ΔW·a‖ / ‖W·a‖ over the earlier tasks' inputs a to the layer, where ΔW is the change since the
    snapshot before.
    """
    rows = []
    spectra = {}
    bases = {}
    before: Learner | None = None
    for index, learner in as_snapshots(history).items():
        model = learner.model.network
        posterior = learner.carried
        if not (model and isinstance(posterior, Gaussian) and posterior.state):
            raise InputError("subspaces needs a learner whose scheme is OWM")
        drifts = _drifts(model, before, posterior, tasks) if before and tasks is not None else {}
        for layer in model.anatomy([learner.template(head) for head in learner.heads]).layers:
            if (alpha := posterior.state.get(f"{layer.weight}/alpha")) is None:
                continue  # a head whose rows are all in the coreset
            values, vectors = (
                part.flip(-1)
                for part in torch.linalg.eigh(posterior.layer_precision(layer.sites).inputs)
            )
            passed = alpha / values.clamp_min(alpha)  # the eigenvalues of αP
            protected = passed < 0.5
            spectra[layer.weight, index] = values
            bases[layer.weight, index] = vectors[:, protected]
            figures = (float(passed.mean()), int(protected.sum()), drifts.get(layer, torch.nan))
            rows.append((layer.weight, index, len(values), alpha, *figures))
        before = learner
    columns = ["layer", "task", "inputs", "alpha", "free", "protected", "drift"]
    return Subspaces(pd.DataFrame(rows, columns=columns), spectra, bases)


def _drifts(
    model: NetworkModel, before: Learner, now: Gaussian, tasks: Sequence[Any]
) -> dict[Layer, float]:
    old = before.carried
    assert isinstance(old, Gaussian)
    sums: dict[Layer, Tensor] = {}
    for given in tasks[: len(before.history)]:
        task = as_task(*given) if isinstance(given, tuple) else Task(given.x, given.y, given.head)
        for batch in before.prepare(task[:: 1 + len(task) // _DRIFT_ROWS]).batches(
            model.chunk_size(1)
        ):
            for layer, inputs in Sensitivity(model, old.loc, batch).inputs.items():
                then, later = (
                    inputs.double() @ LayerState.read(posterior, layer).weights.T
                    for posterior in (old, now)
                )
                sums[layer] = torch.stack(
                    [(later - then).square().sum(), then.square().sum()]
                ) + sums.get(layer, 0)
    return {layer: float((moved / size).sqrt()) for layer, (moved, size) in sums.items()}


def spectrum(result: Subspaces) -> Figure:
    """Φ's eigenvalues over α in each layer, darker for later tasks.

    Directions above the line are protected.
    """
    layers = result.frame.groupby("layer", sort=False)
    figure, axes = style.figure(1, len(layers), (3.2 * len(layers), 3), sharey=True)
    for axis, (layer, rows) in zip(axes, layers, strict=True):
        for task, alpha in zip(rows["task"], rows["alpha"], strict=True):
            shade = 0.25 + 0.75 * (task + 1) / (rows["task"].max() + 1)
            axis.semilogy(
                (result.spectra[str(layer), task] / alpha).cpu(),
                color=style.colour("owm"),
                alpha=shade,
            )
        axis.axhline(2, color=style.MUTED, linestyle=":")
        axis.set(title=style.plain(layer), xlabel="direction")
    axes[0].set_ylabel("eigenvalue of Φ / α")
    return figure


def capacity(result: Subspaces) -> Figure:
    """Each layer's free capacity, and the drift of its old outputs, against the task."""
    figure, axes = style.figure(1, 2)
    for axis, column, label in zip(
        axes, ("free", "drift"), ("free capacity, tr(αP)/D", "drift of old outputs"), strict=True
    ):
        for layer, rows in result.frame.groupby("layer", sort=False):
            axis.plot(rows["task"], rows[column], marker="o", label=style.plain(layer))
        axis.set(xlabel="after task", ylabel=label, ylim=(0, None))
        axis.locator_params(axis="x", integer=True)
    axes[0].legend(frameon=False)
    return figure
