"""NUTS on a target: NumPyro's trees for a JAX model, and chains in one batch for a torch one.

Chains run in z, where θ = centre + root·z. The warm-up adapts `root` until z is about standard
normal, so root·rootᵀ is the inverse mass matrix.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.engines.nuts.batched import batched_kernel
from bayes_cl.engines.nuts.kernel import Kernel, Launch, Pace
from bayes_cl.engines.nuts.launch import made_possible, plan_launch
from bayes_cl.engines.nuts.warm_up import warm_up
from bayes_cl.models import Density

__all__ = ["Effort", "Launch", "Sampled", "is_compiled", "plan_launch", "sample"]


class Effort(NamedTuple):
    draws: int  # kept from each chain, after a warm-up
    thinning: int = 1
    acceptance: float = 0.8
    more: Callable[[Tensor], int] = lambda draws: 0  # transitions to add to these, until it says 0


class Sampled(NamedTuple):
    draws: Tensor  # (chains, draws, size)
    divergences: Tensor  # (chains, draws), among the transitions that led to each draw
    root: Tensor  # (size, size)
    step_size: float
    warm_up: int  # transitions of each chain

    def thinned(self, thinning: int) -> Sampled:
        count = self.draws.shape[1] // thinning
        divergences = self.divergences[:, : count * thinning].unflatten(1, (count, thinning))
        draws = self.draws[:, thinning - 1 :: thinning]
        return self._replace(draws=draws, divergences=divergences.sum(2))


def is_compiled(density: Density) -> bool:
    """A row's latents are in compiled code only if the sampler itself holds them."""
    return density.model.is_compiled and not density.terms.integrates


def sample(density: Density, launch: Launch, effort: Effort) -> Sampled:
    kernel = _kernel(density, launch)
    launch, spent = warm_up(kernel, launch, effort.acceptance, partial(made_possible, density))
    assert launch.step_size is not None
    step_size = launch.step_size
    count = effort.draws * effort.thinning
    paths = []
    while count > 0:
        paths.append(kernel(launch, Pace.steady(count, step_size)))
        launch = launch._replace(starts=paths[-1].positions[:, -1].to(launch.starts))
        draws = launch.place(torch.cat([path.positions for path in paths], 1))
        count = effort.more(draws)
    divergences = torch.cat([path.diverged for path in paths], 1)
    return Sampled(draws, divergences, launch.root, step_size, spent).thinned(effort.thinning)


def _kernel(density: Density, launch: Launch) -> Kernel:
    if not is_compiled(density):
        return batched_kernel(density, launch)
    from bayes_cl.engines.nuts.compiled import compiled_kernel  # loads JAX

    return compiled_kernel(density)
