"""Progress bars on a terminal, and a line for each ended run in a log or a notebook."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from bayes_cl.experiments.storage.records import Run

_MOST_BARS = 12


class Bars:
    """A bar that counts finished tasks for each scheme, or one for all if they are many."""

    def __init__(self, runs: Sequence[Run], tasks: int, show: bool) -> None:
        console = Console(
            stderr=True,
            force_jupyter=False,
            quiet=not show,
            markup=False,
            highlight=False,
            emoji=False,
        )
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
        )
        self.display = Progress(
            *columns, console=console, transient=True, disable=not (show and console.is_terminal)
        )
        self.tasks = tasks
        self.ended = {run.key for run in runs if run.finished}
        self.done = {run.key: len(run.steps) for run in runs}
        few = len({run.scheme for run in runs}) <= _MOST_BARS
        groups: dict[str, list[tuple[str, int, int]]] = {}
        for run in runs:
            groups.setdefault(run.scheme if few else f"{len(runs)} runs", []).append(run.key)
        self.bars = {
            self.display.add_task(name, total=tasks * len(keys)): keys
            for name, keys in groups.items()
        }
        if begun := sum(self.done.values()):
            self.say(f"Going on from {begun} of {tasks * len(runs)} tasks.")
        self.update({})

    def say(self, line: str) -> None:
        self.display.console.print(line, soft_wrap=True)

    def update(self, done: Mapping[tuple[str, int, int], int]) -> None:
        self.done |= {key: count for key, count in done.items() if key not in self.ended}
        for bar, keys in self.bars.items():
            self.display.update(bar, completed=sum(self.done[key] for key in keys))

    def end(self, run: Run) -> None:
        self.update({run.key: self.tasks})
        self.ended.add(run.key)
        if self.display.disable:
            order = f", order {run.order}" * bool(run.order)
            outcome = "failed" if run.error else f"{sum(step.seconds for step in run.steps):.1f} s"
            self.say(
                f"[{len(self.ended)}/{len(self.done)}] {run.scheme}, seed "
                f"{run.seed}{order}: {outcome}"
            )
