"""Each step of a fit, for callbacks and for a progress bar."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from bayes_cl.randomness import seeded

_PATIENCE = 3.0  # seconds before a fit shows its bar


class Report(NamedTuple):
    """One step of a fit. An update may make several fits, such as a start and then the ELBO's.

    Attributes:
        total: the steps that this callback has seen before, which can be a plot's x-axis.
        step: the place of this one in its fit, from 0.
        steps: how many the fit has.
        loss: what the step descends, on its minibatch: minus the ELBO under VCL.
    """

    total: int
    step: int
    steps: int
    loss: float


Listener = Callable[[int, int, float], object]

_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())
_shows_bar = ContextVar("shows bar", default=True)


@contextmanager
def reporting(
    callback: Callable[[Report], object] | None = None, bar: bool = True
) -> Iterator[None]:
    """Within this block, `callback` sees each step of every fit that takes gradient steps.

    An error that it raises stops the update, and leaves the learner as it was.

    Args:
        bar: whether a fit that takes over 3 seconds shows a bar, in a terminal or a notebook.
    """
    seen = 0

    def listen(step: int, steps: int, loss: float) -> None:
        nonlocal seen
        if callback:
            callback(Report(seen, step, steps, loss))
        seen += 1

    listeners = _listeners.set((*_listeners.get(), *[listen] * bool(callback)))
    shows_bar = _shows_bar.set(bar and _shows_bar.get())
    try:
        yield
    finally:
        _listeners.reset(listeners)
        _shows_bar.reset(shows_bar)


@contextmanager
def metered(steps: int) -> Iterator[Callable[[Callable[[], float]], None]]:
    """A function to call after each step, with a way to get its loss if anyone listens."""
    listeners, taken = _listeners.get(), 0
    due = time.monotonic() + _PATIENCE if _shows_bar.get() else None
    advance: Callable[[], object] | None = None

    def tick(loss: Callable[[], float]) -> None:
        nonlocal taken, due, advance
        if listeners:
            with seeded(taken):  # whatever they draw, the fit stays the same
                value = loss()
                for listen in listeners:
                    listen(taken, steps, value)
        if due and time.monotonic() > due:
            due, advance = None, stack.enter_context(_bar(taken, steps))
        if advance:
            advance()
        taken += 1

    with ExitStack() as stack:
        yield tick


@contextmanager
def _bar(taken: int, steps: int) -> Iterator[Callable[[], object]]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    is_watched = console.is_terminal or console.is_jupyter
    with Progress(console=console, transient=True, disable=not is_watched) as bar:
        task = bar.add_task("fitting", total=steps, completed=taken)
        yield lambda: bar.advance(task)
