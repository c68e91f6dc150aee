"""Every plot of the reports, as a function that returns a matplotlib figure.

pyplot's state is left alone.
"""

from bayes_cl.diagnostics.auditing.plots import (
    audit_contours,
    audit_curves,
    audit_errors,
    audit_pareto,
)
from bayes_cl.diagnostics.plots.comparisons import (
    calibration,
    contraction,
    cost,
    curves,
    matrices,
    ranking,
    running,
)
from bayes_cl.diagnostics.plots.learners import history
from bayes_cl.diagnostics.plots.series import fan
from bayes_cl.diagnostics.pruning.plots import (
    ablation,
    incoming,
    outgoing,
    sensitivity,
    transfer,
    unit_map,
)
from bayes_cl.diagnostics.subspaces import capacity, spectrum

__all__ = [
    "ablation",
    "audit_contours",
    "audit_curves",
    "audit_errors",
    "audit_pareto",
    "calibration",
    "capacity",
    "contraction",
    "cost",
    "curves",
    "fan",
    "history",
    "incoming",
    "matrices",
    "outgoing",
    "ranking",
    "running",
    "sensitivity",
    "spectrum",
    "transfer",
    "unit_map",
]
