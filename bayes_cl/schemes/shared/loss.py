"""One round of minibatch Adam on −log target, and how far from level a descent ended."""

from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.engines.adam import Adam, without_denormals
from bayes_cl.engines.target import Target
from bayes_cl.errors import DivergenceError
from bayes_cl.models.density.terms import Terms
from bayes_cl.posteriors import Sites
from bayes_cl.progress import metered
from bayes_cl.schemes.base import worst_site
from bayes_cl.task import Step, minibatches

_AVERAGED = 16  # points
_COMPARED = 4  # minibatches


class End(NamedTuple):
    """Where a round ended.

    Attributes:
        point: (size,).
        fall: how much lower the loss is there than at the mean of the third quarter's points.
            Taking their mean removes the jitter that annealing would have removed anyway.
        moving: the site that moved the most between the two.
        whole_fall: how much lower the loss is than at the round's start.
        path_integral: (size,), if the loss tracks it: −Σ g·δθ over the steps, where g is the
            gradient without the carried Gaussian. It is each entry's share of the fall.
    """

    point: Tensor
    fall: float
    moving: str
    whole_fall: float
    path_integral: Tensor | None = None

    def is_level(self, rows: int) -> bool:
        """Whether another round has next to nothing to gain."""
        return self.fall < max(0.5, 0.002 * rows)

    def stopped_short(self, rows: int) -> bool:
        """Whether the loss was falling nearly as fast as ever, or by much for each row.

        At a steady pace `fall` would be 19% of the whole. In a good fit it is 4% at most.
        """
        steady = self.fall > 0.07 * self.whole_fall
        return self.fall > max(2.0, (0.005 if steady else 0.5) * rows)

    def __str__(self) -> str:
        return (
            f"the loss still fell by {self.fall:,.0f} nats near the end, when {self.moving!r} "
            "moved the most"
        )


@dataclass(frozen=True)
class Loss:
    """−log target, or minus its log-likelihood alone, on minibatches."""

    target: Target
    batch_size: int
    with_prior: bool
    tracks_path: bool = False
    drops_out: bool = False  # whether a network trains as in torch

    @property
    def terms(self) -> Terms:
        """All but the carried Gaussian, whose gradient is known."""
        return self.target.terms if self.with_prior else self.target.terms.likelihood

    @without_denormals()
    def minimise(self, start: Tensor, steps: int, lr: float) -> End:
        layout = self.target.layout
        flat = start.detach().clone()
        blocks = list(self.target.prior.parts()) if self.with_prior else []
        network = self.target.model.network
        is_stretched = network and network.stretches(self.target.tasks)
        units = layout.flatten(self.target.units()) if is_stretched else None
        stepped = flat if units is None else flat / units
        adam = Adam([stepped, *self.target.model.free_points], lr, steps)
        trail = Trail(self, start, steps)
        path_integral = torch.zeros_like(start) if self.tracks_path else None
        batches = minibatches(self.target.tasks, self.batch_size)
        mode = network.dropping_out() if network and self.drops_out else nullcontext()
        with metered(steps) as tick, mode:
            for index, step in zip(range(steps), batches, strict=False):
                loss, (gradient, *by_points) = self.terms.descent(step, flat)
                if not torch.isfinite(loss):
                    raise DivergenceError(
                        f"the fit diverged: the loss is not finite at step {index}; "
                        "lower lr or rescale the data"
                    )
                with torch.no_grad():
                    point = layout.unflatten(flat)
                    trail.visit(index, step, point)
                    by_prior = {
                        name: torch.zeros_like(point[name]) for name in self.target.declared
                    }
                    for part, loc, precision in blocks:
                        by_prior |= part.unflatten(precision.matvec(part.flatten(point) - loc))
                    before = flat.clone() if self.tracks_path else flat
                    total = gradient + layout.flatten(by_prior) if self.with_prior else gradient
                    adam.step([total if units is None else total * units, *by_points])
                    if units is not None:
                        torch.mul(stepped, units, out=flat)
                    if path_integral is not None:
                        path_integral.sub_(gradient * (flat - before))
                tick(loss.item)
        return trail.end(flat)._replace(path_integral=path_integral)

    @torch.no_grad()
    def fall(self, earlier: Tensor, end: Tensor, steps: Sequence[Step]) -> float:
        """On the same minibatches at both points, less twice its standard error."""
        before, after = map(self.target.layout.unflatten, (earlier, end))
        on = self.terms.on_minibatch
        falls = torch.stack([on(step, end) - on(step, earlier) for step in steps])
        fall = float(falls.mean() - 2 * falls.std(correction=0) / len(steps) ** 0.5)
        for part, loc, precision in self.target.prior.parts() if self.with_prior else ():
            move = part.flatten(before) - part.flatten(after)
            midpoint = part.flatten(after) + move / 2
            fall += float(move @ precision.matvec(midpoint - loc))
        return fall


class Trail:
    """What a descent of `steps` steps must remember to judge its end."""

    def __init__(self, loss: Loss, start: Tensor, steps: int) -> None:
        self.loss = loss
        self.layout = loss.target.layout
        self.start = start
        self.averaged = range(steps // 2, 3 * steps // 4 + 1, 1 + steps // (4 * _AVERAGED))
        self.earlier = torch.zeros_like(start)
        self.latest: deque[Step] = deque(maxlen=_COMPARED)

    @torch.no_grad()
    def visit(self, index: int, step: Step, point: Sites) -> None:
        self.latest.append(step)
        if index in self.averaged:
            self.earlier += self.layout.flatten(point) / len(self.averaged)

    def end(self, point: Tensor) -> End:
        fall = self.loss.fall(self.earlier, point, self.latest)
        moving = worst_site(self.layout, (point - self.earlier).abs())
        return End(point, fall, moving, self.loss.fall(self.start, point, self.latest))
