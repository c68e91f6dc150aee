"""Parts that several plots share."""

from __future__ import annotations

from typing import Any

import numpy as np

from bayes_cl.diagnostics.display import style

TITLES = {
    "score": "score (nats)",
    "accuracy": "accuracy (%)",
    "rmse": "RMSE",
    "nll": "NLL (nats a row)",
    "ece": "ECE",
    "auroc": "OOD AUROC",
    "log_likelihood": "log-likelihood (nats a row)",
    "ess": "effective sample size",
    "recognised": "samples recognised (%)",
    "classifier_kl": "classifier's KL (nats)",
    "test_rows_recognised": "test rows recognised (%)",
}
_FRACTIONS = ("accuracy", "recognised", "test_rows_recognised")
HIGHER_IS_BETTER = (*_FRACTIONS, "log_likelihood", "ess", "score", "auroc")


def factor(metric: str) -> int:
    """Accuracy is stored as a fraction and shown as a percentage."""
    return 100 if metric in _FRACTIONS else 1


def whole_ticks(*sides: Any) -> None:
    from matplotlib.ticker import MaxNLocator

    for side in sides:
        side.set_major_locator(
            MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        )


def plain_log_ticks(side: Any) -> None:
    """0.1 rather than 10⁻¹, which is also much quicker to draw."""
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    low, high = sorted(side.get_view_interval())
    sparse = (1,) if high > 30 * low else (1, 2, 5)
    side.set_major_locator(LogLocator(subs=sparse if high > 4 * low else "all"))
    side.set_major_formatter(FormatStrFormatter("%g"))
    side.set_minor_formatter(NullFormatter())


def heatmap(axis: Any, values: np.ndarray, form: str, **options: Any) -> Any:
    """A matrix, with its values written in the cells if they fit. NaN is left blank."""
    image = axis.imshow(values, interpolation="nearest", **options)
    axis.spines[:].set_visible(False)
    axis.tick_params(length=0)
    whole_ticks(axis.xaxis, axis.yaxis)
    if form:
        for (row, column), value in np.ndenumerate(values):
            if np.isfinite(value):
                dark = np.dot(image.cmap(image.norm(value))[:3], (0.3, 0.59, 0.11)) < 0.5
                colour = "white" if dark else style.INK
                text = axis.text(
                    column,
                    row,
                    f"{value:z{form}}".replace("-", "−"),
                    ha="center",
                    va="center",
                    size=8,
                    color=colour,
                )
                text.set_in_layout(False)
    return image
