"""The report of `pruning`."""

from __future__ import annotations

import os

from bayes_cl.diagnostics.display.page import Page, fragment
from bayes_cl.diagnostics.pruning import plots
from bayes_cl.diagnostics.pruning.result import UnitUsage


def write_pruning(
    result: UnitUsage, path: str | os.PathLike[str], command: str | None, data: str | None = None
) -> None:
    learner = result.learner
    page = Page(
        f"Pruning by {type(learner.scheme).__name__}" + (f" on {data}" if data else ""),
        result.summary,
        command,
    )
    page.warnings(_warnings(result))
    counts = result.counts()
    for name in result.layers:
        page.section(f"Layer {name}")
        page.figure(
            plots.incoming(result, name),
            "Incoming weights after the last task, labelled with the task that recruited each "
            "unit. A pruned unit's are at or near the prior.",
        )
        page.figure(
            plots.unit_map(result, name),
            "Active units are coloured, and a dot marks those that the task uses.",
        )
        page.table(
            counts[counts["layer"] == name]
            .drop(columns="layer")
            .rename(columns={"after_task": "after task"}),
            "Reused units were recruited by an earlier task, and contribute to this one at least "
            "a tenth of what its largest unit does. Free units are the capacity that is left.",
        )
        page.figure(
            plots.outgoing(result, name),
            "Densities of each unit's largest outgoing weights, at equal heights.",
        )
    page.section("The threshold", result.rule)
    page.figure(
        plots.sensitivity(result),
        "Where the line is flat, the count does not depend on the threshold.",
    )
    if result.removal is not None:
        page.section(
            "Ablation",
            "A unit is removed by setting its outgoing weights to zero. Nothing is trained again.",
        )
        page.figure(
            plots.ablation(result),
            "The mean over all tasks, on held-out rows, after the last task.",
        )
        table = result.removal.copy()
        for column in table.filter(like="accuracy"):
            table[column] = table[column].map("{:.2%}".format)
        names = {"nll": "NLL", "rmse": "RMSE"}
        table.columns = [
            names.get(name, name) if "_" not in name else "without pruned units"
            for name in table.columns
        ]
        page.table(
            table.iloc[:, [0, 1, 3, 2, 4]],
            "With every unit, and without the pruned units of all layers.",
        )
        page.section("Transfer")
        page.figure(
            plots.transfer(result),
            "Right of the diagonal, later tasks rely on a task's units; "
            "left of it, earlier tasks do.",
        )
    page.section("Setup")
    page.facts(
        {
            "scheme": repr(learner.scheme),
            "posterior": learner.history[-1].approximation,
            "coreset": learner.coreset and repr(learner.coreset),
            **{
                name.replace("_", " "): value
                for name, value in learner.model.describe().items()
                if name != "kind"
            },
            "seed": str(learner.seed),
        }
    )
    page.write(path)


def pruning_html(result: UnitUsage) -> str:
    """What a notebook shows."""
    return fragment(f"{result.summary} {result.rule}", result.counts(), _warnings(result))


def _warnings(result: UnitUsage) -> list[str]:
    return [
        f"Task {task}: {text}"
        for task, info in enumerate(result.learner.history)
        for text in info.warnings
    ]
