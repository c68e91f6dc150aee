"""Results on the terminal."""

import os

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from bayes_cl.errors import InputError
from bayes_cl.experiments.results import Results


def print_table(frame: pd.DataFrame) -> None:
    """A frame of text.

    In a log or a pipe it is as wide as it needs; on a terminal its cells wrap.
    """
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(map(str, frame)):
        words = index == 0 or title == "prediction"
        table.add_column(title, justify="left" if words else "right", overflow="fold")
    for row in frame.itertuples(index=False):
        table.add_row(*map(str, row))
    console.print(table)


def print_results(results: Results) -> None:
    """The table, its warnings, and where the files are."""
    print(f"\n{results.caption}\n")
    print_table(results.table())
    print("", *results.remarks, sep="\n")
    if results.folder:
        inside = results.folder.is_relative_to(os.getcwd())
        print(
            "results.csv and report.html are in "
            f"{os.path.relpath(results.folder) if inside else results.folder}"
        )


def require_success(*results: Results) -> None:
    """End the command with an error if any run failed."""
    runs = [run for part in results for run in part.runs]
    if failures := sum(run.error is not None for run in runs):
        raise InputError(
            f"{failures} of {len(runs)} runs failed; the same command tries them again"
        )
