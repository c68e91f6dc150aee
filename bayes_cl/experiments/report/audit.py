"""The page of an audit."""

from collections.abc import Sequence

import pandas as pd

from bayes_cl.diagnostics.auditing import Audit, plots
from bayes_cl.diagnostics.auditing.result import EXACT
from bayes_cl.diagnostics.display.page import Page
from bayes_cl.schemes.nuts.mixing import LEAST_ESS, MOST_R_HAT

_SOURCES = (
    "Total is the scheme against the truth. Step is the scheme against the exact product of its "
    "own previous posterior and the new likelihood, and inherited is that product against the "
    "truth. Family is the scheme fitted to all the data at once. Order is the furthest that "
    "another task order moves the final posterior. Each is a separate comparison: they do not "
    "add up. Particles have no density, and so no step, inherited error or k̂."
)
_MOST_PARAMETERS = 12


def audit_page(
    audit: Audit, name: str, notes: Sequence[str] = (), command: str | None = None
) -> Page:
    page = Page(f"Audit: {name}", " ".join(notes), command)
    page.warnings(audit.flags)
    page.section("Findings")
    page.table(pd.DataFrame(audit.findings.items(), columns=["scheme", "finding"]))
    if (task := audit.judged_task) is not None:
        page.section("Where the error comes from", _SOURCES)
        page.table(audit.table().round(2), audit.caption)
        page.figure(
            plots.audit_errors(audit),
            "The same distance after each task. Grey is the least noise floor.",
        )
        page.section("Against the truth")
        if (
            not audit.predictions_only
            and (audit.sketches[EXACT, task].draws.nunique() > 1).sum() > 1
        ):
            page.figure(
                plots.audit_contours(audit),
                "The regions that hold 50% and 95% of the mass. Grey is the truth.",
            )
        if audit.has_curves:
            page.figure(
                plots.audit_curves(audit),
                "The predicted mean ± 2 model sds, against x. Grey is the truth.",
            )
        _tables(
            page,
            audit,
            audit.frame[
                (audit.frame.after_task == task) & audit.frame.source.isin(["total", "model"])
            ],
        )
    if (audit.frame.metric == "pareto_k").any():
        page.section(
            "Pareto k̂",
            "This needs no reference. Above 0.7, the target has mass where the Gaussian has too "
            "little. A low value does not clear a scheme: k̂ sees neither a mode that the "
            "Gaussian never visits, nor too great a width.",
        )
        page.figure(
            plots.audit_pareto(audit),
            "Values below −0.5, as for an exact fit, or above 2 are drawn there.",
        )
    page.section(
        "References",
        f"NUTS is trusted with R-hat ≤ {MOST_R_HAT}, bulk and tail ESS ≥ {LEAST_ESS} and no "
        f"divergences, over every {'prediction' if audit.predictions_only else 'parameter'}. "
        "These judge the chains, never a scheme.",
    )
    shown = audit.references.drop(columns="problem").rename(
        columns={"after_task": "after task", "r_hat": "R-hat"}
    )
    shown["R-hat"] = shown["R-hat"].map("{:.3f}".format, na_action="ignore")
    page.table(shown.rename(columns={"ess": "ESS"}))
    return page


def _tables(page: Page, audit: Audit, rows: pd.DataFrame) -> None:
    """Each value, with its noise floor in brackets."""
    floors = rows.noise_floor.map(" ({:.2f})".format, na_action="ignore").fillna("")
    rows = rows.assign(cell=rows.value.map("{:z.2f}".format).str.replace("-", "−") + floors)

    def wide(part: pd.DataFrame, index: str, labels: list[str], title: str) -> pd.DataFrame:
        table = (
            part.pivot(index=index, columns="scheme", values="cell")
            .reindex(labels)
            .dropna(how="all")
        )
        return (
            table[[name for name in (EXACT, *audit.schemes) if name in table]]
            .rename_axis(title)
            .reset_index()
        )

    for metric, caption in (
        ("mean_error", "Error of the mean, in reference sds"),
        ("sd_ratio", "Sd over the truth's"),
    ):
        if len(own := rows[rows.metric == metric]):
            worst = (
                (own.value - (metric == "sd_ratio")).abs().groupby(own.subject, sort=False).max()
            )
            names = worst.index[worst.rank(ascending=False, method="first") <= _MOST_PARAMETERS]
            which = f", for the worst {len(names)} of {len(worst)} parameters" * (
                len(names) < len(worst)
            )
            page.table(
                wide(own, "subject", list(names), "parameter"),
                f"{caption} (and its noise floor){which}.",
            )
    whole = {
        "correlation_error": "worst error of a correlation",
        "prediction_distance": "Hellinger distance of predictions",
        "prediction_error": "error of predicted means, in model sds",
        "prediction_sd_ratio": "model sd over the truth's",
        "log_evidence": "log evidence",
        "forgetting": "forgetting, in nats a row",
    }
    own = rows.assign(metric=rows.metric.map(whole)).dropna(subset="metric")
    page.table(
        wide(own, "metric", list(whole.values()), "measure"),
        "Other measures (and their noise floors).",
    )
