"""Running `pyro.infer.SVI`: its optimiser, its loop, and a parameter store of its own."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import SVI
from pyro.optim import PyroOptim
from torch import Tensor

from bayes_cl.engines.adam import Adam, without_denormals
from bayes_cl.engines.svi.plan import Plan
from bayes_cl.errors import DivergenceError
from bayes_cl.task import Step


class FusedAdam(PyroOptim):
    """One fused Adam for each rate, where Pyro's own makes an optimiser for each parameter."""

    def __init__(self, rate: Callable[[Tensor], float], plan: Plan) -> None:
        super().__init__(torch.optim.Adam, {})
        self.rate, self.plan = rate, plan
        self.adams: list[Adam] = []

    def __call__(self, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        if not self.adams:
            rates = {param: self.rate(param) for param in params}
            self.adams = [
                Adam(
                    [p for p in rates if rates[p] == rate], rate, self.plan.horizon, self.plan.beta2
                )
                for rate in set(rates.values())
            ]
        for adam in self.adams:
            adam.step(
                [
                    torch.zeros_like(param) if param.grad is None else param.grad
                    for param in adam.params
                ]
            )
            for param in adam.params:
                param.grad = None  # or Pyro would fill it with zeros, and the next step add to them


@without_denormals()
def run(svi: SVI, batches: Iterator[Step], steps: int) -> Tensor:
    """Each step's loss."""
    losses = []
    for index in range(steps):
        losses.append(svi.step(next(batches)))
        if not math.isfinite(losses[-1]):
            raise DivergenceError(
                f"the fit diverged: the ELBO is not finite at step {index}; lower lr or rescale the data"
            )
    return torch.tensor(losses, dtype=torch.float64)


@contextmanager
def isolated() -> Iterator[None]:
    """A parameter store of its own, no outer handlers and no validation, all put back afterwards."""
    with (
        pyro.get_param_store().scope(),
        pyro.validation_enabled(False),
        poutine.block(),
        torch.enable_grad(),
    ):
        yield
