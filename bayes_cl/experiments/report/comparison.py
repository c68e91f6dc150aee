"""The report of `compare` and `sweep`."""

from __future__ import annotations

import json
import os
from typing import Any

import pandas as pd

from bayes_cl.diagnostics.display.page import Page
from bayes_cl.diagnostics.plots import comparisons as plots
from bayes_cl.diagnostics.plots import generative
from bayes_cl.experiments.results import Results, ranked_table
from bayes_cl.experiments.runs.generative import SAMPLES
from bayes_cl.experiments.storage.records import BADNESS

_MOST_LINES = 12  # schemes in one plot of lines or matrices
_NEAR = 0.15  # the share of the best log-likelihood within which schemes get a closer plot


def write_comparison(results: Results, path: str | os.PathLike[str]) -> None:
    data = results.config["data"]
    page = Page(f"Schemes compared on {data['name']}", results.caption, results.command)
    page.section("Ranking")
    table = ranked_table(results)
    forgetting = "Forgetting is the mean fall of the earlier tasks from their best scores."
    page.table(table, forgetting if table.columns.str.startswith("forgetting").any() else "")
    if results.is_prequential and len(results.running()):
        page.figure(
            plots.running(results, schemes=plots.ranked(results)[:_MOST_LINES]),
            "Each summed score, less that of the one that ends best. Bands are ± one standard "
            "error over the tasks so far; a gap of under two of them shows little.",
        )
    elif results.finished() and not results.is_prequential:
        page.figure(
            plots.ranking(results), "Bars are ± one standard error; small dots are single runs."
        )
    if results.remarks:
        page.section("Warnings")
        page.warnings(results.remarks)
    if len(checks := results.checks()):
        _add_checks(page, checks)
    if results.finished() and data["kind"] == "generation" and not results.is_prequential:
        _add_samples(page, results)
    elif results.finished():
        _add_plots(page, results)
    page.section("Setup", "What each scheme approximated, and the settings that it was given.")
    setup = pd.DataFrame([_setup(results, name) for name in results.schemes])
    shared = {"model": setup.pop("model")[0]} if setup["model"].nunique() == 1 else {}
    page.table(setup)
    for note in data.get("notes", ()):
        page.text(note)
    page.facts(
        {
            **shared,
            "tasks": "; ".join(f"{index}: {name}" for index, name in enumerate(data["tasks"])),
            "seeds": ", ".join(map(str, results.config["seeds"])),
            "versions": ", ".join(
                f"{name} {version}" for name, version in results.versions.items()
            ),
        }
    )
    page.write(path)


def _add_checks(page: Page, checks: pd.DataFrame) -> None:
    page.section("Checks", "Each update's own estimate of its errors, with the site that has them.")
    rows: dict[str, dict[str, str]] = {}
    for (scheme, figure), runs in checks.groupby(["scheme", "figure"], sort=False):
        worst = runs.loc[runs["value"].map(BADNESS[figure]).idxmax()]
        row = rows.setdefault(scheme, {"scheme": scheme})
        row[figure.replace("_", " ")] = f"{worst['value']:.2f} ({worst['site']})"
    page.table(
        pd.DataFrame(rows.values()),
        "The worst over all tasks and runs; the ranking has the mean of each run's worst. Shift is "
        "the error of a mean that one update added, and inherited the error that earlier ones "
        "left, both in true sds. The sd ratio is an sd over the true one.",
    )


def _add_plots(page: Page, results: Results) -> None:
    names = plots.ranked(results)
    best = names[:_MOST_LINES]
    which = (
        f"The plots below show the best {len(best)} of the {len(names)} schemes."
        if best != names
        else ""
    )
    if not results.is_prequential:
        page.section("Task by task", which)
        page.figure(
            plots.curves(results, schemes=best),
            "Means over the runs; bands are ± one standard error.",
        )
        page.figure(
            plots.matrices(results, schemes=best),
            "Each task after each later one. Forgetting shows down a column.",
        )
    if len(results.reliability()):
        when = "Before each task was learnt" if results.is_prequential else "After the last task"
        page.section("Calibration")
        page.figure(
            plots.calibration(results, schemes=best),
            f"{when}, over all tasks and runs, in bins of 10 rows or more. Below the line is "
            "overconfident.",
        )
    if results.contraction()["scheme"].isin(best).any():
        page.section("Posterior contraction")
        page.figure(
            plots.contraction(results, schemes=best),
            "Marginal sds of the carried posterior, over the sites that the task uses. A narrow "
            "weight can learn little more. Point estimates have no sd, and that of EWC, SI or "
            "OWM only says how it guards a weight.",
        )
    page.section("Time and stored data")
    page.figure(
        plots.cost(results, schemes=best),
        "Time covers updates and refinement on a coreset, not prediction.",
    )


def _add_samples(page: Page, results: Results) -> None:
    names = plots.ranked(results)[:_MOST_LINES]
    page.section("Samples")
    page.figure(
        generative.triangles(results),
        "Each class (across) after each task (down): the first sample of each scheme's first run.",
    )
    page.section("Test log-likelihood by task")
    page.figure(
        generative.by_task(results, "log_likelihood", names),
        "Importance-sampled, with each task's own encoder as the proposal, and so a lower bound.",
    )
    final = results.summary()["log_likelihood"]
    near = [name for name in names if final[name] > final.max() - _NEAR * abs(final.max())]
    if near != names:
        page.figure(generative.by_task(results, "log_likelihood", near), "The same, for the best.")
    real = results.summary()["test_rows_recognised"].max()
    page.section(
        "A classifier's verdict",
        f"A network that was trained on the real rows, and recognises {real:.1%} of the test rows, "
        f"judges {SAMPLES} samples of each class. Its KL is −log of the probability that it gives "
        "the intended class.",
    )
    page.figure(generative.by_task(results, "recognised", names), "Means over the runs.")


def _setup(results: Results, scheme: str) -> dict[str, Any]:
    arm = results.config["arms"][scheme]
    steps = [step for run in results.runs if run.scheme == scheme for step in run.steps]
    return {
        "scheme": scheme,
        "posterior": "; ".join(dict.fromkeys(step.info["approximation"] for step in steps)),
        "settings": "; ".join(
            _in_words(part) for name, part in arm.items() if part and name != "model"
        ),
        "model": _in_words(arm["model"]),
    }


def _in_words(settings: Any) -> str:
    if not isinstance(settings, dict):
        return settings if isinstance(settings, str) else json.dumps(settings)
    parts = {name: _in_words(value) for name, value in settings.items() if value is not None}
    return ", ".join(
        f"{name} ({text})" if isinstance(settings[name], dict) else f"{name}={text}"
        for name, text in parts.items()
    )
