"""A grid of settings, chosen among on validation rows.

Only the best of each scheme meets the test rows.
"""

from __future__ import annotations

import itertools
import math
import os
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_cl.errors import LIMITS, InputError, require_count
from bayes_cl.experiments.comparison import Comparison, list_seeds, require_runs
from bayes_cl.experiments.inputs import own_code, specs
from bayes_cl.experiments.inputs.arms import Arm
from bayes_cl.experiments.inputs.networks import Network
from bayes_cl.experiments.inputs.sources import open_stream
from bayes_cl.experiments.inputs.sweep_files import ModelSection, SweepFile, read_sweep
from bayes_cl.experiments.results import Results
from bayes_cl.experiments.storage.comparison_folder import ComparisonFolder
from bayes_cl.experiments.storage.spreadsheets import write_csv
from bayes_cl.schemes import traits_of


@dataclass(frozen=True, eq=False)
class Sweep:
    """What a sweep found.

    Attributes:
        validation: every candidate, scored on validation rows.
        selection: a row for each candidate: its group, validation score, and whether it was chosen.
        test: the chosen ones, trained again on all the training rows and scored on the test rows.
    """

    validation: Results
    selection: pd.DataFrame
    test: Results


def sweep(
    path: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    device: str = "cpu",
    workers: int | None = 1,
    threads: int = 1,
    scheduler: str | None = None,
    progress: bool = True,
    command: str | None = None,
    data_dir: str | os.PathLike[str] | None = None,
) -> Sweep:
    """Run the sweep that a TOML file describes. The options are those of `compare`.

    `out` gets two comparisons, validation/ and test/. `data_dir` replaces the file's own.
    """
    require_count(workers=workers, threads=threads)
    plan = read_sweep(Path(path))
    seeds = list_seeds(plan.seeds)
    choosing = seeds if plan.validation_seeds is None else list_seeds(plan.validation_seeds)
    source = plan.data.model_dump()
    if data_dir is not None:
        source["data_dir"] = Path(data_dir).expanduser().absolute()
    with chdir(Path(path).parent):  # paths in the file are relative to it
        model = _model(plan.model)
        groups = _candidates(plan, choosing)
        require_runs(len(groups), seeds, plan.orders)
        stream = open_stream(**source)
    metrics = ("accuracy", "nll", "ece") if stream.kind == "classification" else ("rmse", "nll")
    if (metric := plan.select or metrics[0]) not in metrics:
        raise InputError(
            f"{path}: select must be one of {', '.join(metrics)} for {stream.kind}, not {metric}"
        )
    out = None if out is None else Path(out).expanduser()
    if out is not None and ComparisonFolder(Path(out)).holds_experiment():
        raise InputError(
            f"{out} holds a different experiment (a comparison, not a sweep); choose another folder"
        )

    def run(stage: str, arms: dict[str, Arm], **settings: Any) -> Results:
        comparison = Comparison(stream, arms, model, orders=plan.orders, device=device, **settings)
        folder = None if out is None else Path(out, stage)
        results = comparison.run(folder, workers, threads, scheduler, progress, command)
        # The folder may hold more, from a larger grid, but candidates compete on the same seeds.
        runs = tuple(
            run for run in results.runs if run.scheme in arms and run.seed in comparison.seeds
        )
        return replace(results, config=comparison.config, runs=runs)

    arms = {name: arm for group in groups.values() for name, arm in group.items()}
    validation = run(
        "validation", arms, seeds=choosing, validation=plan.validation, evaluate="last"
    )
    selection = _select(validation, groups, metric)
    chosen = {name: arms[name] for name in selection.loc[selection["chosen"], "scheme"]}
    if out is not None:
        _require_same_choice(ComparisonFolder(Path(out, "test")), chosen)
        write_csv(selection, Path(out, "selection.csv"))
    return Sweep(validation, selection, run("test", chosen, seeds=seeds, evaluate=plan.evaluate))


def _model(section: ModelSection) -> Any:
    settings = section.model_dump(exclude_none=True, exclude={"source"})
    if section.source and settings:
        raise InputError(
            f"model.{next(iter(settings))} describes the built-in network, so "
            "it cannot go with a source"
        )
    if section.source:
        return own_code.load(section.source)
    return Network(section.hidden, section.prior_scale)


def _candidates(plan: SweepFile, seeds: list[int]) -> dict[str, dict[str, Arm]]:
    """For each scheme and coreset, the arms to choose among, each named by its spec."""
    groups: dict[str, dict[str, Arm]] = {}
    for (spec, settings), memory in itertools.product(plan.schemes.items(), plan.coresets):
        top_level = settings.keys() & SweepFile.model_fields.keys()
        if misplaced := sorted(key for key in top_level if not specs.has_setting(spec, key)):
            raise InputError(
                f"{misplaced[0]} belongs at the top of the file, above [schemes.{spec}]"
            )
        grid = {
            key: value if isinstance(value, list) else [value] for key, value in settings.items()
        }
        if not 0 < (count := math.prod(map(len, grid.values()))) <= LIMITS["runs"]:
            raise InputError(
                f"schemes.{spec} has {count:,} combinations of settings; "
                f"it needs 1 to {LIMITS['runs']:,}"
            )
        coreset = specs.parse_coreset(memory)
        require_runs(sum(map(len, groups.values())) + count, seeds, plan.orders)
        ending = f"+{memory}" if coreset else ""
        arms = {}
        for values in itertools.product(*grid.values()):
            choice = dict(zip(grid, values, strict=True))
            scheme = specs.parse_scheme(spec, choice)
            words = ",".join(f"{key}={value}" for key, value in choice.items())
            if coreset or traits_of(scheme).carries:
                arms[spec + ("," if "=" in spec else ":") * bool(words) + words + ending] = Arm(
                    scheme, coreset
                )
        groups[spec + ending] = arms
    return groups


def _select(validation: Results, groups: dict[str, dict[str, Arm]], metric: str) -> pd.DataFrame:
    """A candidate with a failed run is never chosen, since its mean would cover luckier seeds."""
    summary = validation.summary()
    if metric not in summary:
        raise InputError(
            f"this model's predictions have no {metric}; set select to one of {validation.metrics}"
        )
    frame = pd.DataFrame(
        [(group, name) for group, arms in groups.items() for name in arms],
        columns=["group", "scheme"],
    )
    frame = frame.join(summary[["note", "runs", metric, f"{metric}_se"]], on="scheme")
    whole = frame[
        frame["runs"] == len(validation.config["seeds"]) * len(validation.config["orders"])
    ]
    if whole.empty:
        raise InputError(f"every candidate had a run that failed: {validation.remarks[-1]}")
    merit = whole[metric] if metric == "accuracy" else -whole[metric]
    return frame.assign(chosen=frame.index.isin(merit.groupby(whole["group"]).idxmax()))


def _require_same_choice(folder: ComparisonFolder, chosen: dict[str, Arm]) -> None:
    tested = folder.header()["config"]["arms"] if folder.holds_experiment() else ()
    if dropped := [name for name in tested if name not in chosen]:
        raise InputError(
            f"{folder.path} holds {dropped[0]}, which is no longer chosen; move "
            "that folder and run again"
        )
