"""An audit's figures in words.

An error is named only if it is large enough to matter and well clear of noise.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_cl.diagnostics.auditing.gaps import RATIOS

# The least error that is worth a sentence. For a ratio, of its logarithm.
MATTERS = {
    "mean_error": 0.1,
    "sd_ratio": 0.1,
    "correlation_error": 0.1,
    "distance": 0.15,
    "prediction_error": 0.15,
    "prediction_sd_ratio": 0.1,
    "prediction_distance": 0.03,
    "log_evidence_error": 0.5,
    "forgetting": 0.1,
}
_CLEAR = (
    1.5  # times the floor: some of many figures pass a 99th percentile by chance, but hardly this
)
MOST_K = 0.7
REMEDY = (
    "A better fit of each step cannot undo inherited error. Learner(model) with no scheme (auto) "
    "avoids it by keeping a few weighted rows, and NUTS() by keeping all."
)


class Traits(NamedTuple):
    """What the wording must know of a scheme."""

    form: str  # "diagonal", "kronecker", "full", "particles", "point" or "failed"
    row_by_row: bool = False  # whether it learns in sequence even when it is given all the data
    note: str = ""
    remarks: tuple[str, ...] = ()


def truth_finding(rows: pd.DataFrame, references: pd.DataFrame, held_out: bool) -> str:
    trusted = references[references.trusted]
    flagged = references[~references.trusted]
    sentences = []
    if len(chains := trusted[trusted.method == "NUTS"]):
        sentences.append(
            f"The truth is from NUTS after {_tasks(chains)} (R-hat ≤ {chains.r_hat.max():.3f}, "
            f"ESS ≥ {chains.ess.min():,.0f}, no divergences)."
        )
    if len(closed := trusted[trusted.method != "NUTS"]):
        sentences.append(f"The truth is in closed form after {_tasks(closed)}.")
    if len(flagged):
        sentences.append(
            f"The reference failed its checks after {_tasks(flagged)} "
            f"({flagged.problem.iloc[-1]}), so nothing is compared with it there."
        )
    if len(fall := _notable(rows[rows.metric == "forgetting"].tail(1))) and fall.value.iloc[0] > 0:
        sentences.append(
            f"Even the exact posterior forgets: by task {fall.after_task.iloc[0]} the log density "
            f"of earlier tasks has fallen by {fall.value.iloc[0]:.2f} nats a row. That is the "
            "model, not the inference."
        )
        sentences += ["Those are training rows, so part of the fall is a loss of overfitting."] * (
            not held_out
        )
    return " ".join(sentences)


def scheme_finding(
    rows: pd.DataFrame,
    exact: pd.DataFrame,
    traits: Traits,
    task: int | None,
    predictions_only: bool,
) -> str:
    if traits.form == "failed":
        return f"It could not run: {traits.remarks[0]}"
    sentences = []
    if task is None:
        sentences.append("There is no trusted reference, so its error is unknown.")
    else:
        now = rows[rows.after_task == task]
        limits = exact[exact.after_task == task]
        errors = _errors(now, limits, traits, predictions_only)
        sentences += [f"After task {task}, {errors[0][0].lower()}{errors[0][1:]}", *errors[1:]]
        sentences += _worse_before(
            rows, task, "prediction_distance" if predictions_only else "distance"
        )
        for _, row in _notable(
            now[(now.source == "total") & (now.metric == "log_evidence_error")]
        ).iterrows():
            sentences.append(
                f"Its log evidence ({row.subject}) is {abs(row.value):.1f} too "
                f"{_high_or_low(row.value)}."
            )
    if len(moved := _notable(rows[rows.source == "order"])):
        row = moved.sort_values(["metric", "value"], ascending=[True, False]).iloc[0]
        what = (
            "posterior by {:.2f} reference sd"
            if row.metric == "distance"
            else "predictions by {:.2f} (Hellinger)"
        )
        sentences.append(
            f"Task order matters: the order {row.subject} moves the final {what.format(row.value)}."
        )
    steps = rows[(rows.metric == "pareto_k") & (rows.source == "step") & (rows.value > MOST_K)]
    if len(steps) and not predictions_only:  # no Gaussian covers the symmetric modes of a network
        sentences.append(
            f"Pareto k̂ against the {steps.subject.iloc[0]} is above {MOST_K} at "
            f"{_tasks(steps)} (up to {steps.value.max():.2f}): that target has mass where "
            "this Gaussian has too little."
        )
        measured = rows[
            (rows.metric == "distance")
            & (rows.source == "step")
            & rows.after_task.isin(steps.after_task)
        ]
        if len(measured) == len(steps) and _notable(measured).empty:
            sentences.append(
                "The step's measured error is small there, so this concerns only the far tails."
            )
    remarks = [*[f"note: {traits.note}"] * bool(traits.note), *traits.remarks]
    return " ".join([*sentences, *(f"{remark[0].upper()}{remark[1:]}." for remark in remarks)])


def verdict(
    rows: pd.DataFrame, limits: pd.DataFrame, traits: Traits, predictions_only: bool
) -> str:
    """A scheme's worst error after one task, and its main source, in one line."""
    if traits.form == "point":
        return "It is a single point, with no uncertainty."
    main, others = _metrics(predictions_only)
    total = rows[rows.source == "total"]
    ranked = pd.concat([_notable(total[total.metric.isin(names)]) for names in (main, others)])
    if ranked.empty:
        measured = (total.metric == others[-1]).any()
        return "No error matters." if measured else "Its error cannot be measured."
    row = next(ranked.itertuples())
    share = _shares(row, rows)
    if _is_inherited(row, rows):
        return f"{_statement(row)}: inherited."
    if share.get("family", 0) > 0.5 and _is_mean_field(row, limits, traits):
        return f"{_statement(row)}: the mean-field family."
    if share.get("family", 0) > 0.5 and not (traits.row_by_row and row.after_task):
        return f"{_statement(row)}: its family, even when fitted at once."
    return f"{_statement(row)}."


def _metrics(predictions_only: bool) -> tuple[list[str], list[str]]:
    """Those of the means and sds, and the others."""
    if predictions_only:
        return ["prediction_error", "prediction_sd_ratio"], ["prediction_distance"]
    return ["mean_error", "sd_ratio"], ["correlation_error", "distance"]


def inherits(rows: pd.DataFrame, traits: Traits, predictions_only: bool) -> bool:
    """Whether an error that the finding names after this task is one that `REMEDY` is for."""
    named = _worst(rows, traits, predictions_only)[1]
    return not predictions_only and any(_is_inherited(row, rows) for row in named)


def _worst(
    rows: pd.DataFrame, traits: Traits, predictions_only: bool
) -> tuple[dict[str, Any], list[Any]]:
    """The worst notable row of each metric, and those among them to name."""
    main, others = _metrics(predictions_only)
    ranked = _notable(rows[(rows.source == "total") & rows.metric.isin(main + others)])
    worst = {row.metric: row for row in ranked.drop_duplicates("metric").itertuples()}
    if traits.form == "point":
        worst = {metric: row for metric, row in worst.items() if metric == main[0]}
    named = [row for metric, row in worst.items() if metric in main] or list(worst.values())[:1]
    return worst, named


def _errors(
    rows: pd.DataFrame, limits: pd.DataFrame, traits: Traits, predictions_only: bool
) -> list[str]:
    """The worst error of the means and of the sds, each with its cause; then what else is wrong."""
    total = rows[rows.source == "total"]
    main, others = _metrics(predictions_only)
    worst, named = _worst(rows, traits, predictions_only)
    sentences = ["It is a single point, with no uncertainty."] * (traits.form == "point")
    sentences += [f"{_statement(row)}{_cause(row, rows, limits, traits)}" for row in named]
    if "correlation_error" in worst and worst.keys() & set(main):
        sentences.append(f"{_statement(worst['correlation_error'])}.")
    if inherits(rows, traits, predictions_only):
        sentences.append(REMEDY)
    return sentences or [_all_clear(total[total.metric.isin(main + others)], others[-1])]


def _all_clear(rows: pd.DataFrame, metric: str) -> str:
    if not (rows.metric == metric).any():
        return "Its error cannot be measured, since the predictions have no finite variance."
    row = rows[rows.metric == metric].iloc[0]
    unit = "reference sd" if metric == "distance" else "(Hellinger)"
    figures = (
        f"its distance from the truth is {row.value:.2g} {unit}, and the "
        f"floor is {row.noise_floor:.2g}"
    )
    if (_sizes(rows) <= rows.noise_floor).all():
        return f"It is at the noise floor: {figures}."
    return f"No error is both large enough to matter and clear of noise: {figures}."


def _statement(row: Any) -> str:
    """A clause."""
    if row.metric in RATIOS:
        subject = f"sd of {row.subject}" if row.subject else "model sd of the predictions"
        if row.value < 1e-6:
            return f"The {subject} is zero"
        return f"The {subject} is {_amount(row)} too {'large' if row.value > 1 else 'small'}"
    return {
        "mean_error": f"The mean of {row.subject} is {_amount(row)} too {_high_or_low(row.value)}",
        "prediction_error": f"The predicted means are off by {_amount(row)}",
        "correlation_error": f"The correlation of {row.subject} is off by {_amount(row)}",
        "distance": (
            f"Its shape is wrong: no mean or sd is clearly off, but its distance is {_amount(row)}"
        ),
        "prediction_distance": (
            f"The predictions are at a Hellinger distance of {_amount(row)} from the truth's"
        ),
    }[row.metric]


def _amount(row: Any, unit: bool = True) -> str:
    if row.metric in RATIOS:
        factor = max(row.value, 1 / row.value) if row.value else math.inf
        decimals = int(factor < 2) + int(factor < 10)
        return f"{factor:.{decimals}f}×"
    in_sds = unit and row.metric in ("mean_error", "prediction_error", "distance")
    return f"{abs(row.value):.2f}" + " reference sd" * in_sds


def _cause(row: Any, rows: pd.DataFrame, limits: pd.DataFrame, traits: Traits) -> str:
    """The rest of the sentence. The sources do not add up, so each is only set beside the total."""
    parts = _sources(row, rows)
    if "family" not in parts or math.isinf(_signed(row)):
        return "."
    share = _shares(row, rows)
    batch = f"fitted to all the data at once it is off by {_amount(parts['family'], unit=False)}"
    if share["family"] > 0.5 and _is_mean_field(row, limits, traits):
        return f"; most of it is the mean-field family ({batch})."
    if share["family"] > 0.5 and not (traits.row_by_row and row.after_task):
        return (
            "; most of it is the limit of this family and its way of fitting, "
            f"not the sequence ({batch})."
        )
    lead = "" if traits.row_by_row else f"; it comes from learning in sequence ({batch})"
    if "step" not in parts or "inherited" not in parts:
        return f"{lead}."
    step, inherited = (_amount(parts[source], unit=False) for source in ("step", "inherited"))
    if min(share["step"], share["inherited"]) > max(share["step"], share["inherited"]) / 2:
        blame = (
            f"from both this step's projection ({step}) and error inherited from "
            f"earlier ones ({inherited})"
        )
    elif share["step"] > share["inherited"]:
        blame = f"mostly from this step's projection ({step}; inherited: {inherited})"
    else:
        blame = f"mostly inherited from earlier steps ({inherited}; this step's projection: {step})"
    return f"{lead}, {blame}."


def _sources(row: Any, rows: pd.DataFrame) -> dict[str, Any]:
    """The same figure under each source of error."""
    same = rows[
        (rows.metric == row.metric)
        & ((rows.subject == row.subject) | (row.metric == "correlation_error"))
    ]
    return {part.source: part for part in same.itertuples()}


def _shares(row: Any, rows: pd.DataFrame) -> dict[str, float]:
    return {source: _signed(part) / _signed(row) for source, part in _sources(row, rows).items()}


def _is_inherited(row: Any, rows: pd.DataFrame) -> bool:
    """Whether most of this error is inherited, and more than is due to the step or the family."""
    share = _shares(row, rows)
    return share.get("inherited", 0) > max(0.5, share.get("step", 0), share.get("family", 0))


def _is_mean_field(row: Any, limits: pd.DataFrame, traits: Traits) -> bool:
    """Whether a diagonal Gaussian's narrowness is what the truth's correlations predict."""
    if traits.form != "diagonal":
        return False
    predicted = limits[
        (limits.metric == "mean_field_sd_ratio") & (limits.subject == row.subject)
    ].value
    narrow = (
        row.metric == "sd_ratio"
        and row.value < 1
        and bool((predicted < math.sqrt(row.value)).any())
    )
    return narrow or row.metric == "correlation_error"


def _worse_before(rows: pd.DataFrame, task: int, metric: str) -> list[str]:
    totals = rows[(rows.source == "total") & (rows.metric == metric)]
    earlier = _notable(totals[totals.value > 2 * totals[totals.after_task == task].value.max()])
    return [
        f"It was further from the truth after task {row.after_task}, at a "
        f"distance of {_amount(row)}."
        for row in earlier.head(1).itertuples()
    ]


def _signed(row: Any) -> float:
    if row.metric in RATIOS:
        return math.log(row.value) if row.value else -math.inf
    # Each source has its own worst pair.
    return abs(row.value) if row.metric == "correlation_error" else row.value


def _sizes(rows: pd.DataFrame) -> Any:
    return np.abs(np.array([_signed(row) for row in rows.itertuples()], float))


def _notable(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows that deserve a sentence, the worst first."""
    sizes = _sizes(rows)
    least = rows.metric.map(MATTERS).to_numpy(float)
    ranked = rows.assign(severity=sizes / least)[
        (sizes > least) & (sizes > _CLEAR * rows.noise_floor.to_numpy(float))
    ]
    return ranked.sort_values("severity", ascending=False, kind="stable")


def _high_or_low(value: float) -> str:
    return "high" if value > 0 else "low"


def _tasks(rows: pd.DataFrame) -> str:
    numbers = rows.after_task.tolist()
    if len(numbers) > 2 and numbers == list(range(numbers[0], numbers[-1] + 1)):
        return f"tasks {numbers[0]} to {numbers[-1]}"
    return f"task{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
