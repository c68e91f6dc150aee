"""Finding out what a NumPyro program contains, and whether data suit it, in few compilations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
import torch
from jax import Array
from jax.experimental import checkify
from torch import Tensor

from bayes_cl.errors import InputError
from bayes_cl.models.programs import structure as rules
from bayes_cl.models.programs.numpyro.bridge import Compiler, padded
from bayes_cl.models.programs.numpyro.trace import Bound, Prototype, Run, log_prob, unwrapped
from bayes_cl.models.programs.structure import Structure
from bayes_cl.posteriors import Gaussian, Layout
from bayes_cl.task import Task


def survey(compiler: Compiler, program: Callable[..., Any], template: Task) -> Structure:
    dtype, trials = template.y.dtype, rules.trial_rows(template)
    if (
        dtype != torch.float64 and jax.config.jax_enable_x64
    ):  # the user has asked JAX for double precision
        return Structure(template, torch.float64, Layout({}), Gaussian(), {})
    runs = [_sketch(Bound(program, template.head), rows) for rows in trials]
    rules.check_shapes([latent for latent, _, _ in runs], [terms for _, terms, _ in runs])
    layout = Layout(runs[0][0])
    bound, rows = (
        Bound(program, template.head, tuple(layout.items())),
        [(part.x, part.y) for part in trials],
    )
    flat = _some_values(layout.size)
    priors, likelihoods, normals = compiler.call(_probe, (bound,), dtype, flat, rows)
    rules.check_same_prior(*(dict(zip(layout, densities, strict=True)) for densities in priors))
    rules.check_rows_apart(*likelihoods)

    parents: dict[str, list[str]] = {}
    for moved in layout:  # a site's parents are those that move its density
        elsewhere = flat.index_add(
            0, layout.positions([moved]), 0.5 + flat[layout.positions([moved])].abs()
        )
        changed = ~compiler.call(_probe, (bound,), dtype, elsewhere, rows)[0][0].isclose(
            priors[0], rtol=0, atol=0
        )
        for name, differs in zip(layout, changed, strict=True):
            if differs and name != moved:
                parents.setdefault(name, []).append(moved)
    plain = [name for name in layout if name in normals and name not in parents]
    loc = {name: normals[name][0].to(dtype).expand(layout[name]).clone() for name in plain}
    gaussian = Gaussian.from_diagonal(
        loc, {name: normals[name][1].to(dtype) ** -2 for name in plain}
    )
    return Structure(template, dtype, layout, gaussian, parents)


def check(
    compiler: Compiler, bound: Bound, structure: Structure, task: Task, targets: bool = True
) -> None:
    """Refuse x that indexes out of range, which JAX would clamp in silence; and, with `targets`, all else."""
    blank, layout = structure.template, structure.layout
    rows = [(padded(task.x), padded(task.y)), (blank.x, blank.y)]
    error, priors, valid = compiler.call(
        _examine, (bound,), structure.dtype, _some_values(layout.size), rows
    )
    if message := jax.tree.map(Tensor.numpy, error).get():
        raise InputError(f"x holds an index that is out of range for the program: {message}")
    if targets:
        rules.check_same_prior(*(dict(zip(layout, densities, strict=True)) for densities in priors))
        for name, flags in valid.items():
            if not flags.all():
                rules.check_support(name, flags[: len(task)], _sketch(bound, blank)[2][name], task)


def _some_values(size: int) -> Tensor:
    return 0.1 * torch.randn(size, generator=torch.Generator().manual_seed(0))


def _sketch(bound: Bound, rows: Task) -> tuple[dict[str, Any], ...]:
    """The shapes of the latent sites and of the observed ones' terms, and their supports. Nothing is computed."""
    found: list[dict[str, Any]] = []

    def look(x: Array, y: Array) -> None:
        run = Prototype({}).of(bound, x, y)
        found.append({name: value.shape for name, value in run.point.items()})
        found.append({name: log_prob(site).shape for name, site in run.observed.items()})
        found.append({name: site["fn"].support for name, site in run.observed.items()})

    with jax.enable_x64(rows.y.dtype == torch.float64):
        jax.eval_shape(look, rows.x.numpy(), rows.y.numpy())
    return tuple(found)


def _probe(bound: Bound, flat: Array, rows: list[tuple[Array, Array]]) -> tuple[Any, ...]:
    runs = [bound.at(flat, x, y) for x, y in rows]
    normals = {
        name: (jnp.asarray(base.loc), jnp.asarray(base.scale))
        for name, site in runs[0].latent.items()
        if isinstance(base := unwrapped(site["fn"]), dist.Normal | dist.LogNormal)
        and site["scale"] is None
    }
    return [run.log_priors() for run in runs], [run.log_likelihood() for run in runs], normals


def _examine(bound: Bound, flat: Array, rows: list[tuple[Array, Array]]) -> tuple[Any, ...]:
    def read(run: Run) -> tuple[Array, dict[str, Array]]:
        return run.log_priors(), {
            name: site["fn"].support(site["given"]) for name, site in run.observed.items()
        }

    error, (prior, valid) = checkify.checkify(
        lambda: read(bound.at(flat, *rows[0])), checkify.index_checks
    )()
    return error, [prior, bound.at(flat, *rows[1]).log_priors()], valid
