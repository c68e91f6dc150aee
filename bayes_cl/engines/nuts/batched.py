"""NUTS for a torch model. A gradient costs little more for all the chains than for one."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule

from bayes_cl.engines.nuts.kernel import Kernel, Launch, Pace, Path
from bayes_cl.engines.nuts.trees import Array, Asking, Chain
from bayes_cl.models import Density

Evaluate = Callable[[Tensor], tuple[Tensor, ...]]


def batched_kernel(target: Density, launch: Launch) -> Kernel:
    density = recorded(target.value_and_grad, launch.place(launch.starts))

    def kernel(launch: Launch, pace: Pace) -> Path:
        centre = launch.centre.numpy(force=True)
        root = launch.root.double().numpy(force=True)

        def evaluate(z: Array) -> tuple[list[float], Array]:
            theta = torch.from_numpy(centre + z @ root.T).to(launch.centre)
            values, gradients = _where_defined(density, theta)
            return values.tolist(), gradients.numpy(force=True) @ root

        random = np.random.default_rng(int(torch.randint(2**31, ())))
        starts = launch.starts.double().numpy(force=True)
        with np.errstate(all="ignore"), torch.jit.optimized_execution(False):
            chains = _together([Chain(random).run(start, pace) for start in starts], evaluate)
        fields = zip(*(zip(*entries, strict=True) for entries in chains), strict=True)
        return Path(*(torch.from_numpy(np.array(field)) for field in fields))

    return kernel


def _together(
    chains: Sequence[Asking[Any]], evaluate: Callable[[Array], tuple[list[float], Array]]
) -> list[Any]:
    """What each chain returns, once all that they ask has been answered, a batch at a time."""
    asked = np.array([next(chain) for chain in chains])
    results: dict[int, Any] = {}
    while len(results) < len(chains):
        for index, answer in enumerate(zip(*evaluate(asked), strict=True)):
            if index not in results:
                try:
                    asked[index] = chains[index].send(answer)
                except StopIteration as finished:
                    results[index] = finished.value
    return [results[index] for index in range(len(chains))]


def _where_defined(density: Evaluate, theta: Tensor) -> tuple[Tensor, ...]:
    """NaN, and so a divergence, for a chain at which some matrix has no Cholesky factor."""
    try:
        return density(theta)
    except RuntimeError as error:
        if "positive-definite" not in str(error):
            raise
    if (theta == theta[0]).all():
        return torch.full_like(theta[:, 0], torch.nan), torch.full_like(theta, torch.nan)
    alone = [_where_defined(density, point.nan_to_num().repeat(len(theta), 1)) for point in theta]
    return tuple(torch.stack([part[0] for part in parts]) for parts in zip(*alone, strict=True))


def recorded(function: Evaluate, example: Tensor) -> Evaluate:
    """The function's tensor operations alone, which run ten times as fast without Python and Pyro.

    `make_fx` comes first because it refuses a program that branches on a value, which `jit.trace`
    would get wrong.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    other = example.roll(1, 0)
    expected = function(other)  # also fills caches, which must not be made of traced tensors
    try:
        with warnings.catch_warnings(), torch.jit.optimized_execution(False):
            warnings.simplefilter("ignore")
            graph = _without_idle_views(make_fx(lambda point: function(point))(example))
            script = torch.jit.freeze(torch.jit.trace(graph, example, check_trace=False).eval())
            same = all(map(partial(torch.allclose, rtol=1e-4, atol=1e-4), script(other), expected))
    except RuntimeError:
        return function
    return torch.inference_mode()(script) if same else function


def _without_idle_views(module: GraphModule) -> GraphModule:
    """Autograd makes many views that change no shape. Each costs as much as a small product."""
    views = (
        torch.ops.aten.view.default,
        torch.ops.aten.expand.default,
        torch.ops.aten.alias.default,
    )
    for node in [node for node in module.graph.nodes if node.target in views]:
        source = node.all_input_nodes[0]
        if "val" in source.meta and source.meta["val"].shape == node.meta["val"].shape:
            node.replace_all_uses_with(source)
            module.graph.erase_node(node)
    module.recompile()
    return module
