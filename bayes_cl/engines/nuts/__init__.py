"""NUTS on a target: NumPyro's for a JAX model, Pyro's for a torch one.

Chains run in z, where θ = centre + root·z, which is about standard normal if the Laplace
approximation is any good. Each mode of note that a search finds gets chains of its own, so that
R-hat can see a failure to mix between them.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pyro.infer import MCMC, NUTS
from torch import Tensor

from bayes_cl.engines.nuts.launch import Effort, Launch, plan_launch
from bayes_cl.engines.svi.loop import isolated
from bayes_cl.models.target import Target
from bayes_cl.posteriors import Sites

__all__ = ["Effort", "Launch", "is_compiled", "plan_launch", "sample"]


def is_compiled(target: Target) -> bool:
    return target.model.jax is not None


def sample(target: Target, launch: Launch, effort: Effort) -> tuple[Tensor, int]:
    """Draws (chains, draws, size), and the number of divergent transitions after warm-up."""
    if is_compiled(target):
        from bayes_cl.engines.nuts.compiled import numpyro_chain  # loads JAX

        chain = numpyro_chain(target, launch, effort)
    else:
        chain = _pyro_chain(target, launch, effort)
    draws, divergences = zip(*map(chain, launch.starts), strict=True)
    return launch.centre + torch.stack(draws) @ launch.root.T, sum(divergences)


def _pyro_chain(
    target: Target, launch: Launch, effort: Effort
) -> Callable[[Tensor], tuple[Tensor, int]]:
    def evaluate(z: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = target.value_and_grad((launch.centre + launch.root @ z)[None])
        return -value[0], -gradient[0] @ launch.root

    def potential(point: Sites) -> Tensor:
        value, gradient = quick(z := point["z"].detach())
        return value + gradient @ (point["z"] - z)  # whose derivative, for Pyro, is that gradient

    def chain(start: Tensor) -> tuple[Tensor, int]:
        kernel = NUTS(potential_fn=potential, target_accept_prob=effort.acceptance)
        count = effort.draws * effort.thinning
        warm_up = max(100, effort.draws // 4) * effort.thinning
        mcmc = MCMC(
            kernel, count, warm_up, initial_params={"z": start.clone()}, disable_progbar=True
        )
        with isolated(), torch.jit.optimized_execution(False):
            mcmc.run()
        divergences = mcmc.diagnostics()["divergences"]["chain 0"]
        return mcmc.get_samples()["z"][:: effort.thinning], len(divergences)

    quick = _recorded(evaluate, launch.starts[0])
    return chain


def _recorded(
    function: Callable[[Tensor], tuple[Tensor, ...]], example: Tensor
) -> Callable[[Tensor], Any]:
    """The function's tensor operations alone, which run ten times as fast without Python and Pyro.

    `make_fx` comes first because it refuses a program that branches on a value, which `jit.trace`
    would get wrong.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    expected = function(example / 2)  # also fills caches, which must not be made of traced tensors
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            script = torch.jit.freeze(
                torch.jit.trace(make_fx(function)(example), example, check_trace=False).eval()
            )
        same = all(
            map(partial(torch.allclose, rtol=1e-4, atol=1e-4), script(example / 2), expected)
        )
    except RuntimeError:
        return function
    return script if same else function
