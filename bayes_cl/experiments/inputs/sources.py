"""A stream from a standard name or from a table's path."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bayes_cl import data
from bayes_cl.data.named import NAMES
from bayes_cl.errors import InputError, require_count, unknown
from bayes_cl.experiments.inputs.own_models import as_program
from bayes_cl.experiments.inputs.program_tables import table_streams

_PROGRAM_SETTINGS = (
    "tasks",
    "task_column",
    "target",
    "test_fraction",
    "categorical",
    "missing",
    "decimal",
    "encoding",
    "prequential",
)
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


def open_for_programs(
    source: str, models: Sequence[Any], constants: Mapping[str, Any], **settings: Any
) -> list[data.Stream]:
    """A table's columns by name for each model, if they are programs that take them so; or none.

    Given a target, a lone program of two arguments gets the other columns as x and the target as y.
    So do several, if those arguments are called x and y.
    """
    settings = {key: value for key, value in settings.items() if value is not None}
    is_table = source.lower().replace("_", "-") not in NAMES
    programs = [program for model in models if is_table and (program := as_program(model))]
    takes_pair = all(
        len(own.pair) == 2
        and {*own.required} <= {*own.pair}
        and (len(models) == 1 or own.pair == ["x", "y"])
        for own in (program.signature for program in programs)
    )
    if len(programs) < len(models) or (takes_pair and "target" in settings and not constants):
        if constants:
            raise InputError(
                "--constant is for a table and a program that takes its columns by name"
            )
        return []
    require_count(tasks=settings.get("tasks"))
    path = Path(source)
    if folder := settings.pop("data_dir", None):
        path = path if path.exists() else Path(folder) / path
    if settings.get("scale") is False:
        del settings["scale"]
    if others := [key for key in settings if key not in _PROGRAM_SETTINGS]:
        raise InputError(
            f"--{others[0].replace('_', '-')} does not apply: the program takes the columns "
            "by name, as they are"
        )
    return table_streams(programs, path, constants, **settings)
