"""Finding a mode: by Newton's method for a small model, and else by rounds of minibatch Adam."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from bayes_cl.engines.target import Target
from bayes_cl.errors import Doubt, require_count, require_positive
from bayes_cl.models import Model
from bayes_cl.models.base import SMALL
from bayes_cl.posteriors import Sites
from bayes_cl.schemes.base import NOT_CONVERGED, worst_site
from bayes_cl.schemes.shared.loss import End, Loss
from bayes_cl.task import Task, count_rows

BATCH_SIZE = 256
OPTIONS = ("epochs", "batch_size", "lr")
_MORE_ROUNDS = 3
_ADVISED_STEPS = 1000
_FULL_WORK = 100  # rows


def rows_a_step(given: int | None, tasks: Sequence[Task], usual: int = BATCH_SIZE) -> int:
    """The rows in a step: the scheme's own setting, or else a DataLoader's, or else the usual."""
    return given or tasks[-1].roles.batch_size or usual


def count_steps(
    tasks: Sequence[Task], batch_size: int, epochs: int | None, default_epochs: int, least: int
) -> int:
    """`epochs` passes if given. Otherwise `default_epochs`, but no fewer than `least` steps."""
    batches = math.ceil(count_rows(tasks) / batch_size)
    return epochs * batches if epochs else max(least, default_epochs * batches)


def share_of_work(target: Target) -> float:
    """Of the usual least number of steps. A few more rows move a large network only a little."""
    if target.new or not target.model.network or target.layout.size <= SMALL:
        return 1.0
    return min(1.0, max(0.1, count_rows(target.tasks) / _FULL_WORK))


def more_epochs(scheme: str, tasks: Sequence[Task], batch_size: int, steps: int) -> str:
    """Advice for a fit that stopped short after so many steps."""
    epochs = math.ceil(max(5 * steps, _ADVISED_STEPS) / math.ceil(count_rows(tasks) / batch_size))
    return f"Try bcl.{scheme}(epochs={epochs})"


def is_regression(target: Target) -> bool:
    """Fitting a curve takes more steps than separating classes."""
    template = target.tasks[0].template()
    return (
        target.model.moments(target.layout.unflatten(target.initial()[None]), template).probs
        is None
    )


class Found(NamedTuple):
    point: Sites
    warnings: tuple[str, ...]
    path_integral: Any  # as in `End`, over all the rounds


@dataclass(frozen=True, kw_only=True)
class Descent:
    """The settings of a search for a mode. Left out, they suit the model and the data."""

    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None

    def __post_init__(self) -> None:
        require_count(epochs=self.epochs, batch_size=self.batch_size)
        require_positive(lr=self.lr)

    def find_mode(
        self, target: Target, start: Sites | None = None, drops_out: bool = False
    ) -> tuple[Sites, tuple[str, ...]]:
        """The target's mode and any warning: by Newton's method for a small model, else by Adam."""
        if not target.model.is_small(target.tasks):
            return self.search(target, start, drops_out=drops_out)[:2]
        mode, converged = target.mode(None if start is None else target.layout.flatten(start))
        return target.layout.unflatten(mode), () if converged else (_no_mode(target, mode),)

    def descend(self, target: Target, start: Sites | None = None, with_prior: bool = True) -> Sites:
        """The point that `search` finds, for a fit that only starts from it."""
        return self.search(target, start, with_prior)[0]

    def search(
        self,
        target: Target,
        start: Sites | None = None,
        with_prior: bool = True,
        tracks_path: bool = False,
        drops_out: bool = False,
    ) -> Found:
        """Adam on −log target, and a warning if it stopped short.

        Unless `epochs` is given, a small network gets more rounds until its loss is level.
        """
        batch_size = rows_a_step(self.batch_size, target.tasks)
        regression = is_regression(target)
        least = 1500 if regression else 200
        steps, full = (
            count_steps(target.tasks, batch_size, self.epochs, 8, round(share * least))
            for share in (share_of_work(target), 1)
        )
        lr = self.lr or (0.01 if regression else 0.003)
        rows = count_rows(target.tasks)
        loss = Loss(target, batch_size, with_prior, tracks_path, drops_out)
        flat = target.initial() if start is None else target.layout.flatten(start)
        end = loss.minimise(flat, steps, lr)
        if steps < full and end.stopped_short(rows):  # these rows were a surprise
            end, steps = loss.minimise(flat, full, lr), full
        taken = steps
        path_integral = end.path_integral
        extended = self.epochs is None and target.layout.size <= SMALL
        for _ in range(_MORE_ROUNDS if extended else 0):
            if end.is_level(rows) or _noise_is_falling(target, end):
                break
            more = max(steps, 400)
            end = loss.minimise(end.point, more, self.lr or (0.01 if regression else 0.02))
            taken += more
            if path_integral is not None and end.path_integral is not None:
                path_integral += end.path_integral
        point = target.layout.unflatten(end.point)
        if not end.stopped_short(rows):
            return Found(point, (), path_integral)
        fault = f"{end}. {more_epochs(type(self).__name__, target.tasks, batch_size, taken)}"
        if self.epochs is None and _noise_is_falling(target, end):
            fault = (
                f"{end.moving!r} is still falling, as it does when a network can fit every row. "
                "Try bcl.VCL(), or a likelihood with a known scale"
            )
        return Found(point, (_not_converged(fault, end.moving),), path_integral)


@dataclass(frozen=True, kw_only=True)
class ModeSearch(Descent):
    """A scheme that calls `find_mode`."""

    def idle_options(self, model: Model, tasks: Sequence[Task]) -> dict[str, str]:
        reason = "a model this small is solved by Newton's method"
        return dict.fromkeys(OPTIONS, reason) if model.is_small(tasks) else {}


def _noise_is_falling(target: Target, end: End) -> bool:
    """Then the network is overfitting, and more steps make it worse."""
    network = target.model.network
    return network is not None and end.moving in network.likelihood.sites


def _no_mode(target: Target, point: Tensor) -> Doubt:
    gradient = target.value_and_grad(point[None])[1][0]
    site = worst_site(target.layout, gradient.abs())
    fault = (
        f"the density is steepest in {site!r}, and there may be no mode, if a scale can shrink to "
        "zero. Try bcl.Learner(model)"
    )
    return _not_converged(fault, site)


def _not_converged(fault: str, site: str) -> Doubt:
    return Doubt(f"the search for a mode has not converged: {fault}", NOT_CONVERGED, site)
