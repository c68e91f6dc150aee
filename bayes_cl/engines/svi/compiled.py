"""One variational update as a NumPyro model and guide, fitted by jitted `numpyro.infer.SVI`.

The guide is a `Geometry`. The prior, the data, the rates and the number of steps are all arguments,
so that tasks share a compilation. Noise and minibatches come from torch, hundreds of steps at once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, repeat
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import torch
from jax import Array
from numpyro.infer import SVI, Trace_ELBO
from torch import Tensor

from bayes_cl.engines.svi.guides.geometry import Geometry, geometry, triangle
from bayes_cl.engines.svi.loop import diverged
from bayes_cl.engines.svi.plan import Fit, Plan
from bayes_cl.models.programs.call import Call
from bayes_cl.models.programs.numpyro.bridge import padded, padded_rows, room_for
from bayes_cl.models.programs.numpyro.density import JaxTerms, Part, log_density, parted
from bayes_cl.models.programs.numpyro.run import validating
from bayes_cl.posteriors import Gaussian
from bayes_cl.progress import metered
from bayes_cl.task import Task, count_rows, minibatches

# With so few values, one compilation for every structure of prior beats sparing the products.
_ALWAYS_DENSE = 64


def fit(model: Any, prior: Gaussian, tasks: Sequence[Task], start: Gaussian, plan: Plan) -> Fit:
    layout = start.layout
    size = layout.size
    dtype = layout.flatten(start.loc).dtype
    structures = [model.structure(task) for task in tasks]
    calls = tuple(parted(structure)[0] for structure in structures)
    shares = {name: plan.kl_weight for name in layout if name not in prior.loc}
    parts = JaxTerms(model, layout, tasks, shares).unfilled(structures)
    units, constant = geometry(prior, start, plan.metric, dense=size <= _ALWAYS_DENSE)
    rates = torch.full((2 * size + (start.structure == "full") * size**2,), plan.scale_lr)
    rates[:size] = plan.lr
    state = torch.zeros(3, len(rates))  # the offsets, and Adam's two averages
    whole = plan.batch_size >= count_rows(tasks)
    at_once = _steps_at_once(tasks, plan, size, whole)
    batches = _rows(tasks, plan, whole, at_once)
    settings = (float(plan.horizon), float(plan.beta2), float(plan.kl_weight))
    losses = []
    with metered(plan.steps) as tick:
        for first in range(0, plan.steps, at_once):
            count = min(at_once, plan.steps - first)
            rows = next(batches)
            noise = padded(_noise(count, plan.samples, size), at_once)
            arguments = (state, units, rates, noise, rows, parts, first, count, *settings)
            state, trace = model.compiler.call(_advance, (calls,), dtype, *arguments)
            losses.append(trace[:count].double() + plan.kl_weight * constant)
            if not losses[-1].isfinite().all():
                raise diverged(first + int((~losses[-1].isfinite()).nonzero()[0]))
            for loss in losses[-1].numpy():
                tick(loss.item)
    shift, factor, _ = _unpack(state[0].double(), size, torch)
    posterior = Gaussian.from_flat(layout, units.loc(shift).to(dtype), units.precision(factor))
    return Fit(posterior, torch.cat(losses), plan, "compiled")


def _unpack(offsets: Any, size: int, library: ModuleType) -> tuple[Any, Any, Any]:
    """The shift, the factor L and the logarithm of its diagonal."""
    shift, log_scale, below = offsets[:size], offsets[size : 2 * size], offsets[2 * size :]
    if len(below):
        return shift, triangle(log_scale, below.reshape(size, size), library), log_scale
    return shift, library.exp(log_scale / 2), log_scale / 2  # a mean field learns log-variances


def _noise(steps: int, samples: int, size: int) -> Tensor:
    if samples % 2:
        return torch.randn(steps, samples, size)
    half = torch.randn(steps, samples // 2, size)
    return torch.cat([half, -half], 1)  # antithetic pairs cancel the odd terms of the estimate


def _steps_at_once(tasks: Sequence[Task], plan: Plan, size: int, whole: bool) -> int:
    """As many steps as keep their noise and their batches within four million numbers."""
    numbers = plan.samples * size
    if not whole:
        row = jax.tree.leaves([padded_rows([task.peek(1)]) for task in tasks])
        numbers += room_for(plan.batch_size) * sum(part.numel() for part in row)
    return max(1, min(512, 2**22 // numbers))


def _rows(tasks: Sequence[Task], plan: Plan, whole: bool, steps: int) -> Iterator[list[Any]]:
    """Endlessly, each task's rows for `steps` steps, stacked; or once for all, if `whole`."""
    if whole:
        yield from repeat(
            jax.tree.map(lambda part: part[None], [padded_rows([task]) for task in tasks])
        )
    batches = islice(minibatches(tasks, plan.batch_size), plan.steps)
    sizes = [
        room_for(max(1, round(plan.batch_size * len(task) / count_rows(tasks)))) for task in tasks
    ]
    while chunk := list(islice(batches, steps)):
        trees = [
            [
                padded_rows([batch.weighted(weight)], size)
                for (batch, weight), size in zip(step, sizes, strict=True)
            ]
            for step in chunk
        ]
        yield jax.tree.map(lambda *parts: padded(torch.stack(parts), steps), *trees)


@jax.custom_vjp
def _own(part: Part, whole: Array) -> Array:
    return part.own(whole)


_own.defvjp(lambda part, whole: (part.own(whole), part), lambda part, own: (None, part.whole(own)))


def _advance(
    calls: tuple[Call, ...],
    state: Array,
    units: Geometry,
    rates: Array,
    noise: Array,
    rows: list[Any],
    parts: list[Part],
    first: Array,
    count: Array,
    horizon: Array,
    beta2: Array,
    kl_weight: Array,
) -> tuple[Array, Array]:
    """Steps `first` to `first + count`: the new state, and their losses less the KL's constant."""

    def guide(index: Array) -> None:
        offsets = numpyro.param("offsets", state[0])
        shift, factor, log_scale = _unpack(offsets, len(units.origin), jnp)
        draws = units.loc(shift) + units.colour(factor, noise[index])
        divergence = units.divergence(shift, factor, log_scale)  # analytic, in place of log q
        numpyro.sample("theta", dist.Delta(draws, kl_weight * divergence, event_dim=2))

    def model(index: Array) -> None:
        batch = jax.tree.map(lambda part: part[index if len(part) > 1 else 0], rows)
        theta = numpyro.sample(
            "theta", dist.ImproperUniform(dist.constraints.real, (), noise.shape[1:])
        )
        densities = sum(
            jax.vmap(partial(log_density, call, part=part._replace(rows=own, weights=weights)))(
                _own(part, theta)
            )
            for call, part, (own, weights) in zip(calls, parts, batch, strict=True)
        )
        numpyro.factor("data and declared priors", jnp.mean(densities))

    adam = numpyro.optim.Adam(
        lambda step: rates * jnp.minimum(1, 2 * (1 - step / horizon)), b2=beta2
    )
    svi = SVI(model, guide, adam, Trace_ELBO())

    def step(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        current = blank._replace(optim_state=jax.tree.unflatten(tree, [first + index, *carry[0]]))
        current, loss = svi.update(current, index)
        return jnp.stack(jax.tree.leaves(current.optim_state)[1:]), carry[1].at[index].set(loss)

    with validating(False), numpyro.handlers.block():
        blank = svi.init(jax.random.key(0), 0)  # the key is never drawn from
        tree = jax.tree.structure(blank.optim_state)
        return jax.lax.fori_loop(0, count, step, (state, jnp.zeros(len(noise))))
