"""Arguments and options that several commands share, and what they stand for."""

from __future__ import annotations

import ast
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from bayes_cl.errors import InputError

if TYPE_CHECKING:
    from bayes_cl.data import Stream

Data = Annotated[
    str,
    Argument(
        help=(
            "split- or permuted- followed by digits, mnist, fashion or notmnist; or a table "
            "(CSV, TSV, Parquet, npz)."
        )
    ),
]
DataDir = Annotated[
    Path | None, Option(metavar="DIR", help="A folder that holds the IDX files; it is only read.")
]
Scenario = Annotated[
    str | None, Option(metavar="task|domain|class", help="What is known at prediction time.")
]
Tasks = Annotated[
    int | None, Option(min=1, metavar="N", help="How many tasks. A table is cut in row order.")
]
Target = Annotated[str | None, Option(metavar="COLUMN", help="The table's column to predict.")]
TaskColumn = Annotated[
    str | None,
    Option(
        metavar="COLUMN",
        help="The table's column that names each row's task. For a program, also date:year.",
    ),
]
Kind = Annotated[
    str | None,
    Option(metavar="classification|regression", help="Override what the target suggests."),
]
Features = Annotated[
    str | None,
    Option(metavar="A,B,…", help="The table's input columns. By default all the others."),
]
Categorical = Annotated[
    str | None,
    Option(
        metavar="A,B,…", help="Columns of numbers that are really categories, or codes of groups."
    ),
]
Missing = Annotated[
    str | None, Option(metavar="impute|drop", help="What to do with rows that have empty cells.")
]
Scale = Annotated[
    bool | None,
    Option("--scale/--no-scale", help="Whether to standardise the table. By default, yes."),
]
TestFraction = Annotated[
    float | None, Option(metavar="FRACTION", help="The share of each task held out: 0.25.")
]
Decimal = Annotated[
    str | None, Option(metavar=".|,", help="The table's decimal mark, if it is ambiguous.")
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The table's encoding, if it is ambiguous.")
]

Schemes = Annotated[
    list[str] | None,
    Option(
        metavar="SPEC...",
        help="Such as vcl, laplace:covariance=kronecker, vcl+random:40 or file.py:Name.",
    ),
]
Coreset = Annotated[
    str | None,
    Option(
        metavar="SPEC",
        help="Such as random:40, reservoir:200, k-center:budget=200 or weighted. For all schemes.",
    ),
]
Model = Annotated[
    str | None,
    Option(metavar="FILE.py:NAME", help="Your Pyro or NumPyro program, module, or factory of one."),
]
Constants = Annotated[
    list[str] | None,
    Option(metavar="NAME=VALUE...", help="Arguments of your program that are not columns."),
]
Hidden = Annotated[
    list[int] | None,
    Option(min=0, metavar="WIDTH...", help="The network's hidden layers; 0 for a linear model."),
]
PriorScale = Annotated[
    str | None,
    Option(metavar="SD|RULE", help="The weights' prior sd; or inverse_fan_in, fan_in or evidence."),
]
Device = Annotated[str, Option(metavar="NAME", help="A torch device, such as cuda.")]

Seed = Annotated[int, Option(min=0, metavar="N", help="Decides every random choice.")]
Seeds = Annotated[
    int, Option(min=1, metavar="N", help="Run seeds 0 to N − 1, the same for every scheme.")
]
Out = Annotated[
    Path | None,
    Option(metavar="DIR", help="The output folder. By default a new one under results/."),
]
Workers = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Runs at a time. By default as many as the cores allow."),
]
Threads = Annotated[int, Option(min=1, metavar="N", help="Threads for each run.")]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Send the runs to this Dask scheduler.")
]


def data_settings(ctx: Context) -> dict[str, Any]:
    """The values of the options that say how to read DATA."""
    names = (
        "data_dir tasks target task_column kind features categorical missing scale "
        "test_fraction decimal encoding"
    )
    return {name: ctx.params[name] for name in names.split()}


def load_stream(data: str, **settings: Any) -> Stream:
    """DATA as a stream.

    `settings` are the data options above, by name; those that are None are left out.
    """
    from bayes_cl.experiments.inputs.sources import open_stream

    return open_stream(data, **_with_lists(settings))


def _with_lists(settings: dict[str, Any]) -> dict[str, Any]:
    texts = [key for key in ("features", "categorical") if isinstance(settings.get(key), str)]
    return settings | {key: [name.strip() for name in settings[key].split(",")] for key in texts}


def named_streams(
    data: str, models: list[Any], constant: list[str] | None, **settings: Any
) -> list[Stream]:
    """DATA as a stream for each model, if they are programs that take a table's columns by name."""
    from bayes_cl.experiments.inputs.sources import open_for_programs

    constants = {}
    for item in constant or ():
        name, equals, text = item.partition("=")
        if not equals:
            raise InputError(f"--constant takes NAME=VALUE, not {item!r}")
        try:
            constants[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            constants[name] = text
    return open_for_programs(data, models, constants, **_with_lists(settings))


def model_source(
    model: str | None, hidden: list[int] | None = None, prior_scale: str | None = None
) -> Any:
    """What `compare` takes as its model, from --model, --hidden and --prior-scale."""
    from bayes_cl.experiments.inputs.networks import Network
    from bayes_cl.models.networks.priors import RULES

    if model is not None:
        if hidden or prior_scale:
            raise InputError(
                "--hidden and --prior-scale describe the built-in network, so "
                "they cannot go with --model"
            )
        return model
    try:
        scale = prior_scale if prior_scale is None or prior_scale in RULES else float(prior_scale)
    except ValueError:
        raise InputError(
            f"--prior-scale must be a positive number or {', '.join(RULES)}, not {prior_scale!r}"
        ) from None
    if hidden == [0]:
        return Network((), scale)
    return Network(tuple(hidden) if hidden else None, scale)
