"""The runs of a comparison, and the tables that are made from them."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayes_cl.diagnostics.display.page import fragment
from bayes_cl.diagnostics.metrics import Array
from bayes_cl.diagnostics.plots.comparisons import ranked
from bayes_cl.errors import InputError, require_choice
from bayes_cl.experiments import prequential
from bayes_cl.experiments.storage.comparison_folder import ComparisonFolder
from bayes_cl.experiments.storage.records import Run

COLUMNS = ["scheme", "seed", "after_task", "task", "metric", "value"]
_UNSCORED = (
    "warning: no task could be scored before it was learnt, as when each has a new head; "
    "take the scenario domain or class"
)


@dataclass(frozen=True, eq=False)
class Results:
    """What `compare` found. Summaries use finished runs only.

    Attributes:
        config: "data" (its name, scenario, kind, task names, notes, …), "arms" (each scheme's full
            settings, coreset and model, by name), "seeds", "orders", "evaluate" and "validation".
        runs: in the order of the arms, then by seed.
        versions: of Python and of the libraries.
        command: the command line that made them, if one did.
        folder: where they are stored, if they are.
    """

    config: dict[str, Any]
    runs: tuple[Run, ...]
    versions: dict[str, str]
    command: str | None = None
    folder: Path | None = None

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Results:
        """Read the folder that was given as `out`, even while it is being filled."""
        store = ComparisonFolder(Path(folder))
        header = store.header()
        return cls(
            header["config"],
            store.runs(header["config"]),
            header["versions"],
            header["command"],
            store.path,
        )

    def __repr__(self) -> str:
        return "\n".join([self.caption, self.table().to_string(index=False), *self.remarks])

    def _repr_html_(self) -> str:
        return fragment(self.caption, ranked_table(self), self.remarks)

    @property
    def schemes(self) -> list[str]:
        return list(self.config["arms"])

    @property
    def scenario(self) -> str:
        return self.config["data"]["scenario"]

    @property
    def is_prequential(self) -> bool:
        """Whether each task was scored before it was learnt, with no rows held out."""
        return self.config["evaluate"] == "prequential"

    @property
    def metrics(self) -> list[str]:
        """The metrics of each task, the leading one (such as accuracy or rmse) first."""
        if self.is_prequential:
            final = self.final()
            return [name for name in ("score", "accuracy", "rmse", "nll") if name in final]
        return list(
            dict.fromkeys(name for run in self.finished() for name in run.steps[-1].scores[0])
        )

    @property
    def caption(self) -> str:
        """What the figures are figures of."""
        config = self.config
        data = self.config["data"]
        orders = f" × {len(config['orders'])} task orders" if len(config["orders"]) > 1 else ""
        runs = f"mean ± standard error over {_count(len(config['seeds']), 'paired seed')}{orders}"
        if len(config["seeds"]) == 1 and not orders:
            runs = "one seed"
        if self.is_prequential:
            return (
                f"{data['name']}: {_count(len(data['tasks']), 'task')}, each scored before it was "
                f"learnt; {runs}. The score is the log predictive density in nats, summed over the "
                f"{_count(self.running()['task'].nunique(), 'task')} that all have scored. "
                "How far it is behind the best has the standard error over those tasks."
            )
        return (
            f"{data['name']}: {data['kind']}, {self.scenario}-incremental, "
            f"{_count(len(data['tasks']), 'task')}. On "
            f"{'validation' if config['validation'] else 'test'} rows after the last task; {runs}."
        )

    @property
    def remarks(self) -> list[str]:
        """A line for each distinct warning and failure of each scheme."""
        found: dict[tuple[str, str], set[int]] = {}
        for run in self.runs:
            messages = [f"warning: {message}" for step in run.steps for message in step.warnings]
            if run.finished and all("score" not in (s.ahead or {}) for s in run.steps):
                messages += [_UNSCORED] * self.is_prequential
            for message in messages + ([f"failed: {run.error}"] if run.error else []):
                found.setdefault((run.scheme, message), set()).add(run.seed)
        return [
            f"{scheme} (seed{'s' * (len(seeds) > 1)} "
            f"{', '.join(map(str, sorted(seeds)))}) {message}"
            for (scheme, message), seeds in found.items()
        ]

    @property
    def frame(self) -> pd.DataFrame:
        """The rows of results.csv.

        Tasks count from 0, as they were met; `order` is there if there are several. A prequential
        run scores task t after task t − 1.
        """
        rows = [
            (run.scheme, run.seed, after, task, metric, value, run.order)
            for run in self.runs
            for after, step in enumerate(run.steps)
            for task, scores in enumerate(step.scores)
            for metric, value in scores.items()
        ] + [
            (run.scheme, run.seed, task - 1, task, metric, value, run.order)
            for run in self.runs
            for task, step in enumerate(run.steps)
            for metric, value in (step.ahead or {}).items()
        ]
        frame = pd.DataFrame(rows, columns=[*COLUMNS, "order"])
        return frame if len(self.config["orders"]) > 1 else frame[COLUMNS]

    def finished(self, scheme: str | None = None) -> list[Run]:
        require_choice("scheme", scheme, None, *self.schemes)
        return [run for run in self.runs if run.finished and scheme in (None, run.scheme)]

    def label(self, scheme: str) -> str:
        """The scheme's name with its note, as every table and legend shows it."""
        note = self._note(scheme)
        return f"{scheme} ({note})" if note else scheme

    def final(self) -> pd.DataFrame:
        """Each finished run's figures, indexed by scheme, seed and order."""
        runs = self.finished()
        index = pd.MultiIndex.from_tuples(
            [run.key for run in runs], names=["scheme", "seed", "order"]
        )
        final = pd.DataFrame([run.final() for run in runs], index)
        return prequential.totals(runs).join(final) if self.is_prequential and runs else final

    def running(self) -> pd.DataFrame:
        """scheme, task, score, behind, behind_se: of a prequential comparison, after each task.

        `score` is summed so far, and `behind` is what it lacks of that of the scheme that ends
        best. The standard error is that of a sum of the tasks' paired differences.
        """
        if not self.is_prequential:
            raise InputError('running scores need a comparison with evaluate="prequential"')
        return prequential.running(self.finished())

    def summary(self, relative_to: str | None = None) -> pd.DataFrame:
        """A row for each scheme: the mean of each figure, and its standard error as `<figure>_se`.

        With `relative_to`, they are those of the differences from that scheme, seed by seed.
        """
        final = self.final()
        if relative_to is not None:
            if not self.finished(relative_to):
                raise InputError(f"{relative_to} has no finished run to compare with")
            final = final.sub(
                final.reindex([(relative_to, *key[1:]) for key in final.index]).to_numpy()
            )
        groups = final.groupby("scheme")
        with np.errstate(invalid="ignore"):  # an infinite NLL has no standard error
            figures = groups.mean().join(groups.sem().add_suffix("_se"))
        facts = pd.DataFrame(
            {
                "note": [self._note(scheme) for scheme in self.schemes],
                "scenario": self.scenario,
                "prediction": [self._prediction(scheme) for scheme in self.schemes],
                "runs": [len(self.finished(scheme)) for scheme in self.schemes],
            },
            pd.Index(self.schemes, name="scheme"),
        )
        if self.is_prequential:
            last = self.running().drop_duplicates("scheme", keep="last").set_index("scheme")
            facts = facts.join(last[["behind", "behind_se"]].astype(float))
        return facts.join(figures[[f"{name}{end}" for name in final for end in ("", "_se")]])

    def table(self) -> pd.DataFrame:
        """The summary as text, for reading."""
        summary = self.summary()
        percent = "accuracy" in self.metrics
        styles = {
            "score": ("score", 1, ".1f"),
            "behind": ("behind the best", 1, ".1f"),
            "accuracy": ("accuracy %", 100, ".1f"),
            "rmse": ("RMSE", 1, ".4g"),
            "when_learnt": ("log-likelihood when learnt", 1, ".1f"),
            "log_likelihood": ("log-likelihood", 1, ".1f"),
            "recognised": ("recognised %", 100, ".1f"),
            "classifier_kl": ("classifier's KL", 1, ".2f"),
            "ess": ("ESS", 1, ".1f"),
            "nll": ("NLL", 1, ".3f"),
            "ece": ("ECE", 1, ".3f"),
            "auroc": ("OOD AUROC", 1, ".3f"),
            "forgetting": ("forgetting %", 100, ".1f") if percent else ("forgetting", 1, ".3g"),
            "shift": ("shift", 1, ".2f"),
            "sd_ratio": ("sd ratio", 1, ".2f"),
            "inherited": ("inherited", 1, ".2f"),
        }
        table = {"scheme": [self.label(scheme) for scheme in self.schemes]}
        for name, (title, unit, form) in styles.items():
            if name in summary and summary[name].notna().any():
                pairs = zip(unit * summary[name], unit * summary[f"{name}_se"], strict=True)
                table[title] = [_with_error(mean, error, form) for mean, error in pairs]
        for name, title, form in [
            ("score_error", "Monte Carlo error", ".1f"),
            ("seconds", "seconds", ".1f"),
            ("stored", "rows kept", ",.0f"),
        ]:
            if name in summary and summary[name].notna().any():
                table[title] = [_with_error(mean, math.nan, form) for mean in summary[name]]
        table["prediction"] = list(summary["prediction"])
        planned = len(self.config["seeds"]) * len(self.config["orders"])
        if (summary["runs"] < planned).any():
            table["runs"] = [f"{count} of {planned}" for count in summary["runs"]]
        return pd.DataFrame(table)

    def to_latex(self) -> str:
        """`table()` for a paper, with its caption. It needs the package booktabs."""
        styled = self.table().style.hide().format(escape="latex")
        caption = pd.DataFrame([[self.caption]]).style.format(escape="latex").hide().hide(axis=1)
        text = styled.format_index(escape="latex", axis=1).to_latex(
            hrules=True, caption=caption.to_string().strip()
        )
        return text.replace("±", r"$\pm$").replace("×", r"$\times$").replace("–", "--")

    def matrices(self, scheme: str, metric: str | None = None) -> Array:
        """(runs, after task, task), with NaN where nothing was evaluated.

        By default of the leading metric.
        """
        if self.is_prequential:
            raise InputError("a prequential comparison scores each task only once; see running()")
        require_choice("metric", metric, None, *self.metrics)
        tasks = len(self.config["data"]["tasks"])
        found = [run.matrix(metric or self.metrics[0]) for run in self.finished(scheme)]
        return np.reshape(found, (-1, tasks, tasks))

    def reliability(self) -> pd.DataFrame:
        """scheme, rows, expected, observed: the final calibration over all tasks and runs.

        For classifiers, each confidence bin's mean confidence and accuracy. For regression, the
        nominal and the true coverage of central intervals.
        """
        steps = slice(None) if self.is_prequential else slice(-1, None)
        rows = [
            (scheme, int(count), expected / count, observed / count)
            for scheme in self.schemes
            if (
                bins := [
                    s.bins for run in self.finished(scheme) for s in run.steps[steps] if s.bins
                ]
            )
            for count, expected, observed in np.sum(bins, 0)
            if count
        ]
        return pd.DataFrame(rows, columns=["scheme", "rows", "expected", "observed"])

    def contraction(self) -> pd.DataFrame:
        """scheme, seed, after_task, site, low, median, high: quantiles of posterior sds.

        Site "all" pools them.
        """
        rows = [
            (run.scheme, run.seed, after, site, *quantiles)
            for run in self.finished()
            for after, step in enumerate(run.steps)
            for site, quantiles in step.sds.items()
        ]
        return pd.DataFrame(
            rows, columns=["scheme", "seed", "after_task", "site", "low", "median", "high"]
        )

    def checks(self) -> pd.DataFrame:
        """scheme, seed, figure, value, site: the worst that each run's checks found."""
        rows = [
            (run.scheme, run.seed, figure, *worst)
            for run in self.finished()
            for figure, worst in run.worst_checks().items()
        ]
        return pd.DataFrame(rows, columns=["scheme", "seed", "figure", "value", "site"])

    def _note(self, scheme: str) -> str:
        notes = (
            step.info["note"] for run in self.runs if run.scheme == scheme for step in run.steps
        )
        return "; ".join(dict.fromkeys(filter(None, notes)))

    def _prediction(self, scheme: str) -> str:
        methods = {run.steps[-1].prediction or "–" for run in self.finished(scheme)}
        return ", ".join(sorted(methods))


def ranked_table(results: Results) -> pd.DataFrame:
    """The best first, and schemes without a finished run last."""
    names = ranked(results) if results.finished() else []
    order = [results.schemes.index(name) for name in dict.fromkeys([*names, *results.schemes])]
    return results.table().iloc[order]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _with_error(mean: float, error: float, form: str) -> str:
    if math.isnan(mean):
        return "–"
    error_form = ".2g" if form.endswith("g") else form
    return f"{mean:z{form}}" + ("" if math.isnan(error) else f" ± {error:{error_form}}")
