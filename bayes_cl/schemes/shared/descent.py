"""Finding a mode by minibatch Adam, for models too large for Newton's method."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bayes_cl.engines.adam import Adam, without_denormals
from bayes_cl.errors import DivergenceError, require_count, require_positive
from bayes_cl.models import Target
from bayes_cl.models.base import one_draw
from bayes_cl.posteriors import Sites
from bayes_cl.task import Task, count_rows, minibatches

BATCH_SIZE = 256


def count_steps(
    tasks: Sequence[Task], batch_size: int, epochs: int | None, default_epochs: int, least: int
) -> int:
    """`epochs` passes if given. Otherwise `default_epochs`, but no fewer than `least` steps."""
    batches = math.ceil(count_rows(tasks) / batch_size)
    return epochs * batches if epochs else max(least, default_epochs * batches)


def is_regression(target: Target) -> bool:
    """Fitting a curve takes more steps than separating classes."""
    template = target.tasks[0].template()
    return (
        target.model.moments(target.layout.unflatten(target.initial()[None]), template).probs
        is None
    )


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
        self, target: Target, start: Sites | None = None
    ) -> tuple[Sites, tuple[str, ...]]:
        """The target's mode and any warning: by Newton's method for a small model, else by Adam."""
        if not target.model.is_small(target.tasks):
            return self.descend(target, start), ()
        mode, converged = target.mode(None if start is None else target.layout.flatten(start))
        warning = (
            "the search for a mode has not converged; "
            "there may be none, if a scale can shrink to zero"
        )
        return target.layout.unflatten(mode), () if converged else (warning,)

    @without_denormals()
    def descend(
        self,
        target: Target,
        start: Sites | None = None,
        with_prior: bool = True,
        observe: Callable[[Tensor, Tensor], object] | None = None,
    ) -> Sites:
        """Adam on −log target. `observe` gets each step's gradient of −log p(D | θ), and move."""
        model = target.model
        layout = target.layout
        tasks = target.tasks
        batch_size = self.batch_size or BATCH_SIZE
        regression = is_regression(target)
        steps = count_steps(tasks, batch_size, self.epochs, 8, 1500 if regression else 200)
        lr = self.lr or (0.01 if regression else 0.003)
        flat = (
            (target.initial() if start is None else layout.flatten(start))
            .detach()
            .clone()
            .requires_grad_()
        )
        blocks = list(target.prior.parts())
        adam = Adam([flat], lr, steps)
        for index, step in zip(range(steps), minibatches(tasks, batch_size), strict=False):
            with torch.enable_grad():
                point = layout.unflatten(flat)
                terms = [
                    weight * model.total_log_likelihood(one_draw(point), batch).sum()
                    for batch, weight in step
                ]
                loss = -sum(terms[1:], terms[0])
                if with_prior and target.declared:
                    loss = loss - model.log_prior(one_draw(point), tasks, target.declared).sum()
                (gradient,) = torch.autograd.grad(loss, flat)
            if not torch.isfinite(loss):
                raise DivergenceError(
                    f"the fit diverged: the loss is not finite at step {index}; "
                    "lower lr or rescale the data"
                )
            with torch.no_grad():
                by_prior = {name: torch.zeros_like(point[name]) for name in target.declared}
                for part, loc, precision in blocks if with_prior else ():
                    by_prior |= part.unflatten(precision.matvec(part.flatten(point) - loc))
                before = flat.clone() if observe else flat
                adam.step([gradient + layout.flatten(by_prior) if with_prior else gradient])
                if observe:
                    observe(gradient, flat - before)
        return layout.unflatten(flat.detach())
