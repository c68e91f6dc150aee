"""Rerunning a published experiment, and setting our figures beside the published ones."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from bayes_cl.data.images import Folder
from bayes_cl.errors import InputError, require_choice, require_count
from bayes_cl.experiments.comparison import Comparison, list_seeds, require_runs
from bayes_cl.experiments.presets import PRESETS, Preset
from bayes_cl.experiments.results import Results
from bayes_cl.experiments.runs.pruning import measure_units
from bayes_cl.experiments.storage.comparison_folder import ComparisonFolder
from bayes_cl.experiments.storage.spreadsheets import write_csv

# Each figure's heading, scale and format.
_STYLES = {
    "accuracy": ("ours %", 100, ".2f"),
    "when_learnt": ("when learnt", 1, ".1f"),
    "log_likelihood": ("at the end", 1, ".1f"),
    "recognised": ("recognised %", 100, ".1f"),
    "ess": ("ESS", 1, ".1f"),
    "forgetting": ("forgetting %", 100, ".2f"),
    "nll": ("NLL", 1, ".3f"),
    "ece": ("ECE", 1, ".3f"),
}
_VALIDATION = 0.1
_TRANSFER = (
    "Forward and backward transfer are the most points of accuracy that a task loses without the "
    "units that one earlier, or later, task recruited. Each run has a report in the folder pruning."
)


@dataclass(frozen=True)
class Reproduction:
    """The rows of one stream. Those of an experiment's other streams are `beside` it.

    An experiment on pruning also has `units`, with a row for each run and hidden layer.
    """

    preset: Preset
    results: Results
    beside: tuple[Reproduction, ...] = ()
    units: pd.DataFrame | None = None

    def __repr__(self) -> str:
        tables = (table.to_string(index=False) for table in self.tables())
        return "\n".join([self.caption, *tables, *self.footnotes()])

    def tables(self) -> list[pd.DataFrame]:
        return [self.table()] if self.units is None else [self.table(), self.units]

    @property
    def parts(self) -> tuple[Reproduction, ...]:
        return (self, *self.beside)

    @property
    def caption(self) -> str:
        return "\n".join(part.results.caption for part in self.parts)

    def table(self) -> pd.DataFrame:
        """Means over the tasks after the last one, as text."""
        wanted = {
            self.preset.metric,
            *(name for part in self.parts for name in part.preset.figures),
        }
        figures = [name for name in _STYLES if name in wanted]
        return pd.DataFrame([row for part in self.parts for row in part._rows(figures)])

    def footnotes(self) -> list[str]:
        claims = [
            claim
            for part in self.parts
            for name in part.results.schemes
            for claim in part.preset.published.get(name, ())
        ]
        unchecked = ["* Taken second hand, and not checked against the paper."] * any(
            not c.checked for c in claims
        )
        protocols = [part.preset.protocol for part in self.parts]
        remarks = [remark for part in self.parts for remark in part.results.remarks]
        versions = ", ".join(f"{name} {version}" for name, version in self.results.versions.items())
        protocols += [_TRANSFER] * (self.units is not None)
        return [*protocols, *unchecked, *remarks, versions]

    def _rows(self, figures: Sequence[str]) -> list[dict[str, str]]:
        summaries = self.results.summary().to_dict("index")
        published = "published %" if self.preset.metric == "accuracy" else "published"
        return [
            {
                "scheme": self.results.label(name),
                "prior sd": _prior(self.results.config["arms"][name]["model"]),
                **{_STYLES[figure][0]: _cell(ours, figure) for figure in figures},
                published: "; ".join(map(str, self.preset.published.get(name, ()))) or "–",
                "seeds": str(ours["runs"]),
                "seconds a seed": f"{ours.get('seconds', math.nan):.0f}",
            }
            for name, ours in summaries.items()
        ]


def _prior(model: Mapping[str, Any]) -> str:
    scale = model.get("prior_scale", "the program's")
    centre = " around the weights" * (model.get("prior_mean") == "weights")
    return (f"{scale:g}" if isinstance(scale, float) else str(scale)) + centre


def _cell(summary: Mapping[str, Any], figure: str) -> str:
    if not summary["runs"]:
        return "failed"
    _, scale, style = _STYLES[figure]
    numbers = (summary.get(name, math.nan) for name in (figure, f"{figure}_se"))
    return " ± ".join(f"{scale * one:{style}}" for one in numbers if not math.isnan(one)) or "–"


def reproduce(
    name: str,
    *,
    data_dir: Folder = None,
    only: Sequence[str] | None = None,
    seeds: int = 3,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = 1,
    threads: int = 1,
    device: str = "cpu",
    command: str | None = None,
    search: bool = False,
) -> Reproduction:
    """Run a preset, or `only` some of its rows.

    With `out`, the same call goes on where it stopped. Rows that need another stream are kept in a
    subfolder, named for its scenario. With `search`, the tuned rows run beside their rivals, and
    are scored on a tenth of the training rows. `out` then gets their scores and settings in
    search.csv.
    """
    require_choice("experiment", name, *PRESETS)
    preset = PRESETS[name]
    for row in only or ():
        require_choice("row", row, *preset.rows)
    if search:
        if not preset.rivals:
            raise InputError(f"{name} has no tuned row, so there is nothing to search")
        for row in only or ():
            require_choice("tuned row", row, *preset.rivals)
        preset, only = preset.search(only or list(preset.rivals)), None
    validation = _VALIDATION if search else None
    require_count(workers=workers, threads=threads)
    require_runs(len(only or preset.rows), list_seeds(seeds), 1)
    found = []
    for part in (preset, *preset.beside):
        if arms := {row: part.arms[row] for row in only or part.arms if row in part.arms}:
            stream = part.stream(data_dir)
            folder = out if out is None or part is preset else Path(out, stream.scenario)
            comparison = Comparison(
                stream,
                arms,
                part.model,
                seeds=seeds,
                validation=validation,
                evaluate=part.evaluate,
                device=device,
                of_preset=True,
            )
            if not part.pruning:
                results = comparison.run(folder, workers, threads, command=command)
                found.append(Reproduction(part, results))
                if search and folder:
                    scores = results.summary().reset_index()
                    settings = scores["scheme"].map(part.settings())
                    write_csv(
                        scores.assign(settings=settings), Path(folder, "search.csv").expanduser()
                    )
                continue
            with TemporaryDirectory() as scratch:  # the analysis reads each task's checkpoint
                results = comparison.run(
                    folder or scratch, workers, threads, command=command, keep_checkpoints=True
                )
                found.append(Reproduction(part, results, units=_units(comparison, results)))
    return replace(found[0], beside=tuple(found[1:]))


def _units(comparison: Comparison, results: Results) -> pd.DataFrame:
    assert results.folder
    place = comparison.stream, ComparisonFolder(results.folder), comparison.config["device"]
    runs = [run for run in results.finished() if run.scheme in comparison.arms]
    return pd.concat(
        [measure_units(run, comparison.arms[run.scheme], *place) for run in runs], ignore_index=True
    )
