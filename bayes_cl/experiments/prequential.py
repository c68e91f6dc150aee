"""The figures of runs that scored each task before they learnt it (Dawid, 1984).

Totals compare only if they cover the same tasks. A point estimate has no score for the first task,
say, and then that task counts for no run.
"""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from bayes_cl.experiments.storage.records import Run

RUN = ["scheme", "seed", "order"]


def by_task(runs: Sequence[Run]) -> pd.DataFrame:
    """A row for each run and task, and a column for each metric; NaN if it does not count."""
    index = [(*run.key, task) for run in runs for task in range(len(run.steps))]
    frame = pd.DataFrame(
        [step.ahead for run in runs for step in run.steps],
        pd.MultiIndex.from_tuples(index, names=[*RUN, "task"]),
        dtype=float,
    )
    frame = frame.reindex(columns=list(dict.fromkeys(["score", "score_error", *frame])))
    known = frame.notna()
    # A run that has no such figure at all does not compete for it.
    counts = (known | ~known.groupby(RUN).transform("any")).groupby("task").transform("all")
    return frame.where(counts.assign(score_error=counts["score"]))


def totals(runs: Sequence[Run]) -> pd.DataFrame:
    """Each run's summed score, and its other metrics pooled over the rows that were predicted."""
    frame = by_task(runs)

    def total(values: pd.Series) -> pd.Series:
        return values.groupby(RUN, sort=False).sum(min_count=1)

    def mean(values: pd.Series) -> pd.Series:
        return total(values * frame["rows"]) / total(values.notna() * frame["rows"])

    pooled = {
        "score": total,
        "score_error": lambda values: total(values**2) ** 0.5,
        "accuracy": mean,
        "rmse": lambda values: mean(values**2) ** 0.5,
        "nll": mean,
    }
    return pd.DataFrame({name: pool(frame[name]) for name, pool in pooled.items() if name in frame})


def running(runs: Sequence[Run]) -> pd.DataFrame:
    """Each scheme's summed score after each task, and how far that is behind the final best's.

    With dₜ the difference of two schemes' scores on task t, each a mean over its runs,

        behind = Σₜ dₜ,    behind_se = √T · sd(dₜ),    over the T tasks so far.
    """
    if not runs or (each := by_task(runs)["score"].dropna()).empty:
        return pd.DataFrame(columns=["scheme", "task", "score", "behind", "behind_se"])
    scores = each.groupby(["scheme", "task"], sort=False).mean().unstack("scheme")
    gaps = scores.rsub(scores[scores.sum().idxmax()], axis=0)
    errors = (gaps.expanding().var() * gaps.expanding().count()) ** 0.5
    parts = {"score": scores.cumsum(), "behind": gaps.cumsum(), "behind_se": errors}
    return pd.DataFrame({name: part.unstack() for name, part in parts.items()}).reset_index()
