"""A progress bar on a terminal, and a line for each step in a log or a notebook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from bayes_cl.progress import reporting


@contextmanager
def steps(total: int, show: bool) -> Iterator[Callable[[str], None]]:
    """A function to call with the name of each of `total` steps, as it begins."""
    console = Console(
        stderr=True, force_jupyter=False, quiet=not show, markup=False, highlight=False, emoji=False
    )
    name = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), name)
    drawn = show and console.is_terminal
    finished = count()
    display = Progress(*columns, console=console, transient=True, disable=not drawn)
    with display, reporting(bar=False):
        bar = display.add_task("", total=total)

        def begin(step: str) -> None:
            done = next(finished)
            display.update(bar, completed=done, description=step)
            if not drawn:
                console.print(f"[{done + 1}/{total}] {step}", soft_wrap=True)

        yield begin
