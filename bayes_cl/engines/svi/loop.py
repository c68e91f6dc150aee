"""Running `pyro.infer.SVI`: its optimiser, its loop, and a parameter store of its own."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.optim import PyroOptim
from torch import Tensor

from bayes_cl.engines.adam import Adam, without_denormals
from bayes_cl.engines.svi.plan import Plan
from bayes_cl.errors import DivergenceError
from bayes_cl.models.programs.pyro.validation import impossible_for_invalid
from bayes_cl.progress import metered


class FusedAdam(PyroOptim):
    """One fused Adam for each rate, where Pyro's own makes an optimiser for each parameter."""

    def __init__(self, rate: Callable[[Tensor], float], plan: Plan) -> None:
        super().__init__(torch.optim.Adam, {})
        self.rate = rate
        self.plan = plan
        self.adams: list[Adam] = []

    def __call__(self, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        if not self.adams:
            groups: dict[float, list[Tensor]] = {}
            for param in params:
                groups.setdefault(self.rate(param), []).append(param)
            self.adams = [
                Adam(group, rate, self.plan.horizon, self.plan.beta2)
                for rate, group in groups.items()
            ]
        for adam in self.adams:
            adam.step([torch.zeros_like(p) if p.grad is None else p.grad for p in adam.params])
            for param in adam.params:
                param.grad = None  # or Pyro would fill it with zeros, and the next step add to them


@without_denormals()
def run(step: Callable[[], float], steps: int) -> Tensor:
    """Each step's loss."""
    losses = []
    with metered(steps) as tick:
        for index in range(steps):
            losses.append(step())
            if not math.isfinite(losses[-1]):
                raise diverged(index)
            tick(lambda: float(losses[-1]))
    return torch.tensor(losses, dtype=torch.float64)


def diverged(step: int) -> DivergenceError:
    return DivergenceError(
        f"the fit diverged: the ELBO is not finite at step {step}; lower lr or rescale the data"
    )


@contextmanager
def isolated() -> Iterator[None]:
    """A parameter store of its own, no outer handlers and no raising validation, for now."""
    with (
        pyro.get_param_store().scope(),
        impossible_for_invalid(),
        poutine.block(),
        torch.enable_grad(),
    ):
        yield
