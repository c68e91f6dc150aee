"""The hidden units that the finished runs of a comparison use, from each task's checkpoint."""

import warnings
from dataclasses import replace
from pathlib import Path

import pandas as pd

from bayes_cl.continual.learner import Learner, unrefined
from bayes_cl.data import Stream
from bayes_cl.diagnostics.pruning.analysis import Pruning, pruning
from bayes_cl.errors import InferenceWarning
from bayes_cl.experiments.inputs.arms import Arm
from bayes_cl.experiments.inputs.own_models import build_model
from bayes_cl.experiments.storage.comparison_folder import ComparisonFolder
from bayes_cl.experiments.storage.records import Run
from bayes_cl.experiments.storage.spreadsheets import write_csv

TABLES = ("units", "removal", "ablation", "transfer")


def measure_units(
    run: Run, arm: Arm, stream: Stream, folder: ComparisonFolder, device: str
) -> pd.DataFrame:
    """A row for each layer. The whole analysis goes to `pruning/` in the folder.

    A run with a coreset is measured twice: as it predicts, and before the coreset refines it.
    """
    model = build_model(arm.model, stream, run.seed, device)
    paths = [
        folder.checkpoint(replace(run, steps=run.steps[: last + 1])) for last in range(len(stream))
    ]
    history = [Learner.load(path, model, arm.scheme, arm.coreset) for path in paths]
    rows = _measure(run.scheme, run.seed, history, stream, folder)
    if arm.coreset:
        history = [*map(unrefined, history)]
        rows += _measure(f"{run.scheme}-unrefined", run.seed, history, stream, folder)
    return pd.DataFrame(rows)


def _measure(
    name: str, seed: int, history: list[Learner], stream: Stream, folder: ComparisonFolder
) -> list[dict[str, str | int]]:
    with warnings.catch_warnings(action="ignore", category=InferenceWarning):  # the run has them
        found = pruning(history, stream)
    own = folder.path / "pruning" / f"{name}-seed{seed}"
    own.mkdir(parents=True, exist_ok=True)
    write_tables(found, own)
    found.report(own / "report.html")
    return [{"scheme": name, "seed": seed, **_layer(found, layer)} for layer in found.layers]


def write_tables(found: Pruning, folder: Path) -> None:
    for table in TABLES:
        write_csv(getattr(found, table), folder / f"{table}.csv")


def _layer(found: Pruning, name: str) -> dict[str, str | int]:
    """Transfer is the most points that a task loses without the units that another recruited."""
    assert found.removal is not None and found.transfer is not None
    counts = found.counts().query("layer == @name")
    used = found.units.query("layer == @name").pivot(
        index="unit", columns="after_task", values="used"
    )
    first_used = used & (used.cumsum(axis="columns") == 1)
    transfer = found.transfer.query("layer == @name")
    lost = {
        direction: max([0, *-100 * transfer.query(pairs)["accuracy_change"]])
        for direction, pairs in [
            ("forward", "task > recruited_by"),
            ("backward", "task < recruited_by"),
        ]
    }
    return {
        "layer": name,
        "recruited by each task": " ".join(map(str, counts["recruited"])),
        "used": " ".join(map(str, used.sum())),
        "first used": " ".join(map(str, first_used.sum())),
        "active": len(found.active(name)),
        "all units %": f"{100 * found.removal['accuracy'].mean():.2f}",
        "active only %": f"{100 * found.removal['accuracy_pruned'].mean():.2f}",
        **{direction: f"{points:.1f}" for direction, points in lost.items()},
    }
