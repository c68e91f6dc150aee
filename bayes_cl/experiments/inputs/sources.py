"""A stream from a standard name or from a table's path."""

import os
from pathlib import Path
from typing import Any

from bayes_cl import data
from bayes_cl.data.named import NAMES
from bayes_cl.errors import InputError, require_count, unknown

_NAMED_SETTINGS = ("data_dir", "scenario", "tasks")


def open_stream(source: str | os.PathLike[str], **settings: Any) -> data.Stream:
    """`data.load` or `data.table`, whichever `source` calls for.

    Settings that are None are left out.
    """
    settings = {key: value for key, value in settings.items() if value is not None}
    require_count(tasks=settings.get("tasks"))
    name = str(source).lower().replace("_", "-")
    if name in NAMES:
        if others := [key for key in settings if key not in _NAMED_SETTINGS]:
            raise InputError(
                f"{others[0].replace('_', '-')} is a setting for tables, and {name} is not one"
            )
        return data.load(name, **settings)
    path = Path(source)
    if not path.suffix and not path.is_file():
        raise unknown("data set", str(source), NAMES)
    if "target" not in settings:
        raise InputError(f"say which column of {path} to predict, with --target")
    if folder := settings.pop("data_dir", None):
        path = path if path.exists() else Path(folder) / path
    return data.table(path, **settings)
