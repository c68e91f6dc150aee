"""Rerunning a published experiment, and setting our figures beside the published ones."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from bayes_cl.data.images import Folder
from bayes_cl.errors import require_choice, require_count
from bayes_cl.experiments.comparison import Comparison, list_seeds, require_runs
from bayes_cl.experiments.presets import PRESETS, Preset
from bayes_cl.experiments.results import Results


@dataclass(frozen=True)
class Reproduction:
    preset: Preset
    results: Results

    def __repr__(self) -> str:
        return "\n".join(
            [self.results.caption, self.table().to_string(index=False), *self.footnotes()]
        )

    def table(self) -> pd.DataFrame:
        """Mean accuracy over the tasks after the last one, as text."""
        rows = []
        for name, ours in zip(
            self.results.schemes, self.results.summary().to_dict("records"), strict=True
        ):
            claims = self.preset.published.get(name, ())
            error = "" if math.isnan(ours["accuracy_se"]) else f" ± {100 * ours['accuracy_se']:.2f}"
            rows.append(
                {
                    "scheme": self.results.label(name),
                    "ours %": f"{100 * ours['accuracy']:.2f}{error}" if ours["runs"] else "failed",
                    "published %": "; ".join(map(str, claims)) or "–",
                    "seeds": str(ours["runs"]),
                    "seconds a seed": f"{ours['seconds']:.0f}",
                }
            )
        return pd.DataFrame(rows)

    def footnotes(self) -> list[str]:
        claims = [
            claim for name in self.results.schemes for claim in self.preset.published.get(name, ())
        ]
        unchecked = ["* Taken second hand, and not checked against the paper."] * any(
            not c.checked for c in claims
        )
        versions = ", ".join(f"{name} {version}" for name, version in self.results.versions.items())
        return [self.preset.protocol, *unchecked, *self.results.remarks, versions]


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
) -> Reproduction:
    """Run a preset, or `only` some of its rows.

    With `out`, the same call goes on where it stopped.
    """
    require_choice("experiment", name, *PRESETS)
    preset = PRESETS[name]
    for row in only or ():
        require_choice("row", row, *preset.arms)
    arms = {row: preset.arms[row] for row in only or preset.arms}
    require_count(workers=workers, threads=threads)
    require_runs(len(arms), list_seeds(seeds), 1)
    comparison = Comparison(
        preset.stream(data_dir), arms, preset.model, seeds=seeds, evaluate="last", device=device
    )
    return Reproduction(preset, comparison.run(out, workers, threads, command=command))
