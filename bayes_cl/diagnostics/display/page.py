"""A self-contained page, built block by block. All text is escaped, and the page runs no script."""

from __future__ import annotations

import base64
import html
import math
import os
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import jinja2
import pandas as pd

from bayes_cl.diagnostics.display import style
from bayes_cl.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DPI = 144


class Page:
    """Blocks appear in the order of the calls.

    Args:
        title: the heading.
        summary: a sentence or two under it.
        command: what reproduces the page, shown last.
    """

    def __init__(self, title: str, summary: str = "", command: str | None = None) -> None:
        self.title = title
        self.summary = summary
        self.command = command
        self._blocks: list[dict[str, Any]] = []

    def section(self, heading: str, text: str = "") -> None:
        self._blocks.append({"kind": "section", "heading": heading})
        self.text(text)

    def text(self, text: str) -> None:
        if text:
            self._blocks.append({"kind": "text", "text": text})

    def facts(self, facts: Mapping[str, object]) -> None:
        """Names and values, such as settings."""
        self._blocks.append(
            {"kind": "facts", "facts": {name: _cell(value) for name, value in facts.items()}}
        )

    def warnings(self, messages: Iterable[str]) -> None:
        """A box that stands out, or nothing if there are no messages."""
        if messages := list(messages):
            self._blocks.append({"kind": "warnings", "messages": messages})

    def table(self, frame: pd.DataFrame, caption: str = "") -> None:
        """The frame's columns, without its index.

        A column named "scheme" shows each scheme's colour.
        """
        numeric = [
            all(_is_figure(value) for value in frame.iloc[:, i]) for i in range(frame.shape[1])
        ]
        rows = [
            [
                {"text": _cell(value), "colour": name == "scheme" and style.colour(value)}
                for name, value in zip(frame.columns, row, strict=True)
            ]
            for row in frame.itertuples(index=False)
        ]
        self._blocks.append(
            {
                "kind": "table",
                "columns": list(frame.columns),
                "numeric": numeric,
                "rows": rows,
                "caption": caption,
            }
        )

    def figure(self, figure: Figure, caption: str) -> None:
        data = base64.b64encode(style.png(figure, _DPI)).decode()
        self._blocks.append(
            {
                "kind": "figure",
                "data": data,
                "width": round(96 * figure.get_figwidth()),
                "caption": caption,
            }
        )

    def html(self) -> str:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."),
            autoescape=True,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        return environment.get_template("page.html").render(
            page=self, blocks=self._blocks, version=version("bayes-cl")
        )

    def write(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.html())


def fragment(caption: str, table: pd.DataFrame, remarks: Iterable[str]) -> str:
    """A table between two texts, with no style of its own, for a notebook."""
    items = "".join(f"<li>{html.escape(remark)}</li>" for remark in remarks)
    return f"<p>{html.escape(caption)}</p>{table.to_html(index=False, border=0)}" + (
        items and f"<ul>{items}</ul>"
    )


def _cell(value: Any) -> str:
    if value is None or value is pd.NA or (isinstance(value, Real) and math.isnan(value)):
        return "–"
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{value:,}"
    if isinstance(value, Real):
        return (f"{value:,.0f}" if 1e3 <= abs(float(value)) < 1e9 else f"{value:.3g}").replace(
            "-", "−"
        )
    return str(value)


def _is_figure(value: Any) -> bool:
    """Whether to align it to the right: a number, or text such as "98.1 ± 0.2"."""
    return isinstance(value, Real) or set(_cell(value)) <= set("0123456789.,±%+−-–e ")
