"""NUTS on a target: NumPyro's for a JAX model, Pyro's for a torch one.

Chains run in z, where θ = centre + root·z, which is about standard normal if the Laplace approximation is any good.
Each mode of note that a search finds gets chains of its own, so that R-hat can see a failure to mix between them.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from pyro.infer import MCMC, NUTS
from torch import Tensor

from bayes_cl.engines.svi.loop import isolated
from bayes_cl.errors import InputError
from bayes_cl.models.target import Target
from bayes_cl.posteriors import Full, Sites

_NEGLIGIBLE = (
    8.0  # nats of Laplace mass below the best mode, at which another would only trap a chain
)


class Launch(NamedTuple):
    centre: Tensor  # (size,)
    root: Tensor  # (size, size)
    starts: Tensor  # (chains, size), in z


class Effort(NamedTuple):
    draws: int  # kept from each chain, after a warm-up
    thinning: int = 1
    acceptance: float = 0.8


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


def plan_launch(target: Target, chains: int, searches: int) -> Launch:
    """Dispersed starts: around the modes if `searches` climbs find any, and else around the prior's mean."""
    centre, size = target.initial(), target.layout.size
    precision = target.prior.dense_precision(target.layout).to(centre.device)
    root = Full(precision + torch.eye(size).to(precision)).root.to(
        centre
    )  # the prior's sds, but at most 1
    noise = torch.randn(chains + searches, size).to(centre)
    mirrored = torch.stack([noise, -noise], 1).flatten(0, 1)  # as modes often are
    starts, seeds = mirrored[:chains], centre + 1.5 * mirrored[:searches] @ root.T
    if searches > 4:
        with contextlib.suppress(InputError):  # a flat prior has no draws
            seeds[4:] = target.sample_prior(searches - 4)
    if not (modes := _modes(target, seeds)):
        return Launch(centre, root, starts)
    centre, root = modes[0][0], modes[0][1].root.to(centre)
    own = [modes[index % len(modes)] for index in range(chains)]
    points = torch.stack(
        [mode + 1.5 * bend.colour(start) for (mode, bend), start in zip(own, starts, strict=True)]
    )
    return Launch(
        centre, root, torch.linalg.solve_triangular(root, (points - centre).T, upper=True).T
    )


def _modes(target: Target, seeds: Tensor) -> list[tuple[Tensor, Full]]:
    """The distinct modes that the seeds lead to, with their curvatures, the heaviest first."""
    found: list[tuple[float, Tensor, Full]] = []
    for seed in seeds:
        if not target.log_prob(seed[None]).isfinite():
            continue
        mode, converged = target.mode(seed)
        if converged and all(
            (mode - other) @ bend.matvec(mode - other) > 1 for _, other, bend in found
        ):
            bend = Full(target.precision(mode)).repaired()[0]
            found.append((float(target.log_prob(mode[None]) - bend.logdet() / 2), mode, bend))
    found.sort(key=lambda entry: -entry[0])
    return [(mode, bend) for mass, mode, bend in found if mass > found[0][0] - _NEGLIGIBLE]


def _pyro_chain(
    target: Target, launch: Launch, effort: Effort
) -> Callable[[Tensor], tuple[Tensor, int]]:
    def evaluate(z: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = target.value_and_grad((launch.centre + launch.root @ z)[None])
        return -value[0], -gradient[0] @ launch.root

    def potential(point: Sites) -> Tensor:
        value, gradient = quick(z := point["z"].detach())
        return value + gradient @ (
            point["z"] - z
        )  # Pyro differentiates this, and finds that gradient

    def chain(start: Tensor) -> tuple[Tensor, int]:
        kernel = NUTS(potential_fn=potential, target_accept_prob=effort.acceptance)
        count, warm_up = (
            effort.draws * effort.thinning,
            max(100, effort.draws // 4) * effort.thinning,
        )
        mcmc = MCMC(
            kernel, count, warm_up, initial_params={"z": start.clone()}, disable_progbar=True
        )
        with isolated(), torch.jit.optimized_execution(False):
            mcmc.run()
        return mcmc.get_samples()["z"][:: effort.thinning], len(
            mcmc.diagnostics()["divergences"]["chain 0"]
        )

    quick = _recorded(evaluate, launch.starts[0])
    return chain


def _recorded(
    function: Callable[[Tensor], tuple[Tensor, ...]], example: Tensor
) -> Callable[[Tensor], Any]:
    """The function's tensor operations alone, which without Python and Pyro's handlers run ten times as fast.

    `make_fx` comes first because it refuses a program that branches on a value, which `jit.trace` would get wrong.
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
