"""The joint density of each row and its own latents, as a function of those latents."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bayes_cl.models.base import count_draws
from bayes_cl.models.density.engine import TORCH
from bayes_cl.models.programs.call import Call
from bayes_cl.models.programs.evaluation import Evaluation
from bayes_cl.models.programs.latents.factors import Factors, fit_factors
from bayes_cl.models.programs.runner import Read, Runner
from bayes_cl.posteriors import Layout, Sites
from bayes_cl.task import Rows, Task


@dataclass(frozen=True)
class RowJoint:
    """log p(zₙ, the call's given sites of row n | θₛ), where zₙ is d unconstrained values."""

    runner: Runner
    call: Call
    theta: Sites
    task: Task

    engine = TORCH

    @property
    def layout(self) -> Layout:
        return Layout(dict(self.call.local))

    def zeros(self) -> Tensor:
        """(S, N, d)."""
        like = next(iter(self.theta.values()))
        shape = (count_draws(self.theta), len(self.task), self.layout.size)
        return like.new_zeros(shape, dtype=self.runner.dtype)

    def __call__(self, z: Tensor) -> Tensor:
        """(K, S, N, d) → (K, S, N). Torch's is differentiable in z and θ."""
        theta = {
            name: value.expand(len(z), *value.shape).flatten(0, 1)
            for name, value in self.theta.items()
        }
        local, rows = self._padded(z.flatten(0, 1))
        shapes = tuple((name, tuple(value.shape[1:])) for name, value in local.items())
        call = replace(self.call, shapes=self.call.shapes + shapes)
        terms = self.runner.densities(Evaluation.log_likelihood, call, theta | local, rows)
        return terms[:, : len(self.task)].unflatten(0, z.shape[:2])

    def read(self, read: Read, z: Tensor | None) -> Any:
        """`read` for each draw, with the latents at z (S, N, d), or else drawn from their prior."""
        count = count_draws(self.theta)
        if z is None:
            call = replace(self.call, drawn=self.call.drawn | set(self.layout))
            return self.runner.each(read, call, self.theta, self.task.rows, count)
        local, rows = self._padded(z)
        return self.runner.each(read, self.call, self.theta | local, rows, count)

    @torch.no_grad()
    def factors(self) -> Factors:
        still = replace(self, theta={name: value.detach() for name, value in self.theta.items()})

        @torch.enable_grad()
        def value_and_grad(z: Tensor) -> tuple[Tensor, Tensor]:
            values = still(z.requires_grad_())
            return values.detach(), torch.autograd.grad(values.sum(), z)[0]

        return fit_factors(TORCH, value_and_grad, self.zeros())

    def _padded(self, z: Tensor) -> tuple[Sites, Rows]:
        """The runner would pad the rows itself, but not their latents."""
        size = self.runner.room_for(len(self.task))
        if size == len(self.task):
            return self.layout.unflatten(z), self.task.rows
        chosen = torch.arange(size) % len(self.task)
        return self.layout.unflatten(z[:, chosen]), self.task[chosen].rows
