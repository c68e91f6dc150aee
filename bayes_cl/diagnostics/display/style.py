"""How figures look: one colour for each scheme, and nothing in pyplot's global state."""

from __future__ import annotations

import functools
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INK = "#222222"
MUTED = "#777777"
FAINT = "#DDDDDD"

# From the colour-blind-safe palettes of Okabe and Ito, and of Paul Tol. References are black or
# grey.
_COLOURS = {
    "auto": "#6A3D9A",
    "vcl": "#0072B2",
    "laplace": "#D55E00",
    "adf": "#009E73",
    "smc": "#CC79A7",
    "owm": "#E69F00",
    "ewc": "#56B4E9",
    "si": "#999933",
    "coresetonly": "#882255",
    "replay": "#CC6677",
    "derpp": "#AA3377",
    "nearestmean": "#997700",
    "finetune": "#999999",
    "joint": "#000000",
    "nuts": "#44AA99",
    "exact": "#000000",
}
_SPARE = ("#332288", "#AA4499", "#117733", "#661100")
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#999933")
_LINES = ("-", "--", ":", "-.")
_MARKERS = "os^DvPX"


def colour(label: str) -> str:
    """A scheme's colour, from a label that starts with its name, as "vcl:covariance=full" does."""
    words = re.findall(r"[^\W_]+", str(label).lower()) or [""]
    known = _COLOURS.get("".join(words[:2])) or _COLOURS.get(words[0])
    return known or _SPARE[zlib.crc32(words[0].encode()) % len(_SPARE)]


def looks(labels: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Keywords of `Axes.plot` for each label.

    Labels that share a colour differ in line and marker.
    """
    seen: Counter[str] = Counter()
    result = {}
    for label in dict.fromkeys(labels):
        own = colour(label)
        result[label] = {
            "color": own,
            "linestyle": _LINES[seen[own] % len(_LINES)],
            "marker": _MARKERS[seen[own] % len(_MARKERS)],
        }
        seen[own] += 1
    return result


def plain(text: object) -> str:
    """A user's text as matplotlib shows it unchanged: dollar signs would start a formula."""
    return str(text).replace("$", r"\$")


def figure(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (7, 3.5), **options: Any
) -> tuple[Figure, Any]:
    """A figure of `size` inches and a flat array of its axes. `options` go to `Figure.subplots`."""
    canvas = _figure_class()(figsize=size, layout="constrained")
    axes = canvas.subplots(rows, columns, squeeze=False, **options).ravel()
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.spines[["left", "bottom"]].set_color(MUTED)
        axis.tick_params(color=MUTED, labelcolor=INK, labelsize=9)
        axis.set_axisbelow(True)
    return canvas, axes


def png(canvas: Figure, dpi: int = 144) -> bytes:
    """The figure as a PNG file. `savefig` would draw it twice, once only to lay it out."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    buffer = io.BytesIO()
    own = (canvas.canvas, canvas.dpi)
    try:
        canvas.set_dpi(dpi)
        FigureCanvasAgg(canvas).print_png(buffer, metadata={"Software": None})
    finally:
        canvas.set_canvas(own[0])
        canvas.set_dpi(own[1])
    return buffer.getvalue()


@functools.cache
def _figure_class() -> Any:
    from matplotlib.figure import Figure

    class Plot(Figure):
        """Shows itself in a notebook, which a plain figure does only once pyplot has been used."""

        def _repr_png_(self) -> bytes:
            return png(self, dpi=100)

    return Plot
