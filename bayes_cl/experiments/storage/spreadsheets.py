"""CSV files in which users' text stays text."""

import os

import pandas as pd

from bayes_cl.files import write_atomically


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write the columns, atomically.

    Text that a spreadsheet would take for a formula gets a leading apostrophe.
    """
    safe = frame.rename(columns=_as_text)
    for name in safe.select_dtypes(exclude="number"):
        safe[name] = safe[name].map(_as_text)
    write_atomically(path, safe.to_csv(index=False, lineterminator="\n"))


def _as_text(value: object) -> object:
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value
