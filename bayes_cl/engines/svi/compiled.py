"""One variational update as a NumPyro model and guide, fitted by jitted `numpyro.infer.SVI`.

The guide is that of `guides`: N(start + M·a, RRᵀ), with R = R₀L for a learnt triangle or diagonal L.
The prior, the data, the rates and the number of steps are all arguments, so that tasks share a compilation.
Noise and minibatches come from torch, a few hundred steps' worth at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import islice, repeat
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import torch
from jax import Array
from numpyro.infer import SVI, Trace_ELBO
from torch import Tensor

from bayes_cl.engines.svi.plan import Plan
from bayes_cl.errors import DivergenceError
from bayes_cl.models.programs.numpyro.bridge import padded, room_for
from bayes_cl.models.programs.numpyro.density import JaxDensity, LogDensity
from bayes_cl.posteriors import Diagonal, Full, Gaussian, Layout
from bayes_cl.task import Task, count_rows, minibatches

_ALWAYS_DENSE = (
    64  # so few values that one compilation for every structure of prior beats sparing the products
)


class Geometry(NamedTuple):
    """The guide's units, and the prior Λ, m in those units. A vector stands for a diagonal matrix.

    KL = pull·a + ½ aᵀ·bend·a + ½ tr(Lᵀ·width·L) − log det L + constant. These are worked out in float64,
    so that an ill-conditioned prior loses nothing in float32.
    """

    origin: Any
    steps: Any  # M
    root: Any  # R₀
    pull: Any  # MᵀΛ(start − m)
    bend: Any  # MᵀΛM
    width: Any  # R₀ᵀΛR₀


def fit(
    source: JaxDensity,
    prior: Gaussian,
    tasks: Sequence[Task],
    start: Gaussian,
    plan: Plan,
) -> tuple[Gaussian, Tensor]:
    """The guide and each step's negative ELBO."""
    density = source.function(tasks, start.layout)
    declared = source.declared(tasks, set(start.loc) - set(prior.loc))
    layout, size, full = start.layout, start.layout.size, start.structure == "full"
    dtype = layout.flatten(start.loc).dtype
    geometry, constant = _geometry(prior, start, plan.metric)
    rates = torch.full((2 * size + full * size**2,), plan.scale_lr).index_fill(
        0, torch.arange(size), plan.lr
    )
    state = torch.zeros(3, len(rates))  # the offsets, and Adam's two averages
    row_size = sum(
        part.numel() for part in jax.tree.leaves([source.rows(task.peek(1)) for task in tasks])
    )
    whole = plan.batch_size >= count_rows(tasks)
    at_once = max(
        1,
        min(
            512, 2**22 // (plan.samples * size + (not whole) * room_for(plan.batch_size) * row_size)
        ),
    )
    losses = []
    for first, rows in zip(
        range(0, plan.steps, at_once), _rows(source, tasks, plan, whole, at_once), strict=False
    ):
        count = min(at_once, plan.steps - first)
        noise = torch.randn(
            count, plan.samples // 2 if plan.samples % 2 == 0 else plan.samples, size
        )
        if plan.samples % 2 == 0:  # antithetic pairs cancel the odd terms of the estimate
            noise = torch.cat([noise, -noise], 1)
        numbers = (first, count, float(plan.horizon), float(plan.beta2), float(plan.kl_weight))
        arguments = (state, geometry, rates, padded(noise, at_once), rows, declared, *numbers)
        state, trace = source.compiler.call(_advance, (density,), dtype, *arguments)
        losses.append(trace[:count].double() + plan.kl_weight * constant)
        if not losses[-1].isfinite().all():
            step = first + int((~losses[-1].isfinite()).nonzero()[0])
            raise DivergenceError(
                f"the fit diverged: the ELBO is not finite at step {step}; lower lr or rescale the data"
            )
    shift, log_scale, below = state[0].double().tensor_split([size, 2 * size])
    loc = (geometry.origin + _times(geometry.steps, shift)).to(dtype)
    if not full:
        precision = Diagonal(((-log_scale).exp() / geometry.root.square()).to(dtype))
        return Gaussian.from_flat(layout, loc, precision), torch.cat(losses)
    triangle = (
        torch.eye(size) + below.view(size, size).tril(-1) / math.sqrt(size)
    ) * log_scale.exp()
    inverse = torch.linalg.inv(geometry.root @ triangle)
    return Gaussian.from_flat(layout, loc, Full(inverse.T @ inverse)), torch.cat(losses)


def _times(matrix: Any, vector: Any) -> Any:
    """Of tensors or of arrays, over the vector's last dimension."""
    return vector * matrix if matrix.ndim == 1 else vector @ matrix.T


def _precision(gaussian: Gaussian, layout: Layout, dense: bool) -> Tensor:
    if dense:
        return gaussian.dense_precision(layout)
    return layout.flatten(
        layout.unflatten(torch.zeros(layout.size)) | gaussian.precision_diagonal()
    ).double()


def _geometry(prior: Gaussian, start: Gaussian, metric: Gaussian) -> tuple[Geometry, float]:
    layout, full = start.layout, start.structure == "full"
    dense = layout.size <= _ALWAYS_DENSE or "full" in (
        prior.structure,
        start.structure,
        metric.structure,
    )
    precision, steps = (_precision(gaussian, layout, dense) for gaussian in (prior, metric))
    steps = Full(steps).root if dense else steps.rsqrt()
    origin = layout.flatten(start.loc).double()
    gap = origin - layout.flatten(start.loc | prior.loc)
    force = _times(precision, gap)
    pull, bend = (
        (force @ steps, steps.T @ precision @ steps)
        if dense
        else (force * steps, precision * steps**2)
    )
    if full:
        root = Full(start.dense_precision()).root
        width = root.T @ precision @ root
    else:
        root = _precision(start, layout, dense=False).rsqrt()
        width = (precision.diagonal() if dense else precision) * root**2
    constant = (float(gap @ force) - layout.size) / 2 + start.log_normaliser - prior.log_normaliser
    return Geometry(origin, steps, root, pull, bend, width), constant


def _rows(
    source: JaxDensity, tasks: Sequence[Task], plan: Plan, whole: bool, steps: int
) -> Iterator[list[Any]]:
    """Endlessly, each task's rows for `steps` steps, stacked; or once for all, if `whole`."""
    if whole:
        yield from repeat(jax.tree.map(lambda part: part[None], list(map(source.rows, tasks))))
    batches = islice(minibatches(tasks, plan.batch_size), plan.steps)
    sizes = [
        room_for(max(1, round(plan.batch_size * len(task) / count_rows(tasks)))) for task in tasks
    ]
    while chunk := list(islice(batches, steps)):
        trees = [
            [source.rows(*batch, size) for batch, size in zip(step, sizes, strict=True)]
            for step in chunk
        ]
        yield jax.tree.map(lambda *parts: padded(torch.stack(parts), steps), *trees)


def _advance(
    density: LogDensity,
    state: Array,
    geometry: Geometry,
    rates: Array,
    noise: Array,
    rows: list[Any],
    declared: list[Array],
    first: Array,
    count: Array,
    horizon: Array,
    beta2: Array,
    kl_weight: Array,
) -> tuple[Array, Array]:
    """Steps `first` to `first + count`: the new state, and their losses less the KL's constant."""
    size = len(geometry.origin)

    def guide(index: Array) -> None:
        shift, log_scale, below = jnp.split(numpyro.param("offsets", state[0]), [size, 2 * size])
        if geometry.root.ndim == 1:
            log_scale = log_scale / 2  # Adam moves log-variances here
            triangle = jnp.exp(log_scale)
            trace = geometry.width @ triangle**2
        else:
            triangle = (
                jnp.eye(size) + jnp.tril(below.reshape(size, size), -1) / math.sqrt(size)
            ) * jnp.exp(log_scale)
            trace = (geometry.width @ triangle * triangle).sum()
        divergence = (
            shift @ (geometry.pull + _times(geometry.bend, shift) / 2) + trace / 2 - log_scale.sum()
        )
        draws = (
            geometry.origin
            + _times(geometry.steps, shift)
            + _times(geometry.root, _times(triangle, noise[index]))
        )
        numpyro.sample(
            "theta", dist.Delta(draws, kl_weight * divergence, event_dim=2)
        )  # the KL is analytic

    def model(index: Array) -> None:
        batch = jax.tree.map(lambda part: part[index if len(part) > 1 else 0], rows)
        theta = numpyro.sample(
            "theta", dist.ImproperUniform(dist.constraints.real, (), noise.shape[1:])
        )
        densities = jax.vmap(lambda flat: density(flat, batch, declared, kl_weight))(theta)
        numpyro.factor("data and declared priors", densities.mean())

    adam = numpyro.optim.Adam(
        lambda step: rates * jnp.minimum(1, 2 * (1 - step / horizon)), b2=beta2
    )
    svi = SVI(model, guide, adam, Trace_ELBO())

    def step(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        current = blank._replace(optim_state=jax.tree.unflatten(tree, [first + index, *carry[0]]))
        current, loss = svi.update(current, index)
        return jnp.stack(jax.tree.leaves(current.optim_state)[1:]), carry[1].at[index].set(loss)

    with numpyro.validation_enabled(False), numpyro.handlers.block():
        blank = svi.init(jax.random.key(0), 0)  # the key is never drawn from
        tree = jax.tree.structure(blank.optim_state)
        return jax.lax.fori_loop(0, count, step, (state, jnp.zeros(len(noise))))
