"""Whether the steps, on padded rows, are the program itself on the real ones.

They are not if it reads a later row, all the rows together, or their number. The padding is junk
here, so that any such reading shows.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bayes_cl.models.programs.evaluation import Evaluation
from bayes_cl.models.programs.numpyro.run import Message
from bayes_cl.models.programs.run import Arrays, Site
from bayes_cl.models.programs.series.filters.grid import Grid
from bayes_cl.models.programs.series.passes import pass_of
from bayes_cl.models.programs.series.steps import Record, Steps

_BEYOND = 4  # steps into the junk, which differs from column to column
_TRIES = 64


class Trial(NamedTuple):
    """Truths.

    Attributes:
        sites: whether each has the program's own terms and values.
        columns: whether each observed site equals each array.
        apart: whether the form's entries are independent.
        settled: whether an outcome that comes after the step's noise reads the new state alone.
    """

    sites: Arrays
    columns: dict[str, Arrays]
    apart: Array
    settled: Array


class _Unaltered(Record):
    """The engine's own loop, with its latent sites set."""

    def __init__(self, steps: Steps, rows: int, values: Arrays) -> None:
        self.given = values
        call = steps.form.on({name: array[:rows] for name, array in steps.arrays.items()})
        super().__init__(call, lambda name, site: values.get(name, site.value))

    def _enter_flow(self, msg: Message) -> None:
        msg["kwargs"]["rng_key"] = self._key()
        msg["kwargs"]["substitute_stack"].append(("substitute", self.given))


def tried(evaluation: Evaluation) -> Trial:
    """On the first `span` rows, along an arbitrary path."""
    own = pass_of(evaluation)
    steps, form, rows = own.steps, own.call.form, own.call.span
    count = rows - form.lag
    begun = steps
    if form.first:  # which nothing but the first carry may read
        site = steps.run.latent[form.first]
        last = jnp.broadcast_to(site.fn.enumerate_support(False).ravel()[-1], site.value_shape)
        begun = steps.on({}, **{form.first: last})
    known, random = own.filter.parted(steps.init)[0], own.filter.parted(begun.init)[1]

    def advance(carry: list[Array], number: Array) -> tuple[list[Array], Any]:
        step = steps(carry, number, partial(_arbitrary, number))
        sampled = step.latent | step.observed
        terms = {name: steps.terms({name: site})[0] for name, site in sampled.items()}
        return step.carry, (terms, steps.sites(step))

    numbers = jnp.arange(count + _BEYOND)
    terms, values = jax.lax.scan(advance, own.filter.joined(known, random), numbers)[1]
    paths = {name: values[name][:count] for name in form.latents}
    if form.walk:
        paths[form.walk] = jnp.moveaxis(paths[form.walk], 0, -1)
    whole = _Unaltered(steps, rows, begun.values | paths)

    outer = evaluation.first.latent | steps.run.latent | steps.run.observed
    sites = {}
    for name, site in (whole.latent | whole.observed).items():
        expected = whole.log_prob(site)
        if name in terms and name != form.walk:
            sites[name] = _same(terms[name][:count], expected.reshape(count, -1).sum(1))
        elif name not in (form.walk, form.first):
            sites[name] = _same(whole.log_prob(outer[name]), expected)
    for name, expected in whole.derived.items():
        if name in values:
            sites[name] = _same(values[name][:count], expected)
        elif name in form.shared:
            sites[name] = _same(evaluation.first.derived[name], expected)
    seen = {name: steps.arrays[name][numbers + form.lag] for name in form.outcomes}
    columns = {
        site: {name: _same(values[site], array) for name, array in seen.items()}
        for site in form.observed
        if site in values
    }
    keys, numbers = jnp.arange(_TRIES), jnp.arange(_TRIES) % count
    apart = settled = jnp.array(True)
    if form.entries > 1:
        apart = jax.vmap(partial(_are_apart, own.filter))(keys, numbers).all()
    if isinstance(own.filter, Grid) and not form.observes_first:
        settled = jax.vmap(partial(_reads_new_state, own.filter))(keys, numbers).all()
    return Trial(sites, columns, apart, settled)


def _arbitrary(seed: Array, name: str, site: Site) -> Array:
    if site.value is not None:
        return site.value
    phase = 7.3 * seed + 1.7 * sum(name.encode()) + jnp.arange(jnp.zeros(site.value_shape).size)
    wave = jnp.sin(phase**2).reshape(site.value_shape)
    if not site.fn.has_enumerate_support:
        return wave / 2
    support = site.fn.enumerate_support(False).ravel()
    return support[(1e6 * abs(wave)).astype(int) % len(support)]


def _are_apart(filter: Any, seed: Array, number: Array) -> Array:
    """Whether other states and latents in some entries leave the rest as they were."""
    steps, entries = filter.steps, filter.entries
    altered = jnp.sin((3.1 * seed + jnp.arange(entries)) ** 2) > 0

    def mixed(one: Any, other: Any) -> Array:
        return jnp.where(jnp.repeat(altered, one.size // entries).reshape(one.shape), other, one)

    def results(shift: int) -> list[Array]:
        def choose(seed: Array, name: str, site: Site) -> Array:
            both = (_arbitrary(own, name, site) for own in (seed, seed + shift))
            return mixed(*both) if site.value is None else site.value

        earlier = (steps(steps.init, number, partial(_arbitrary, seed + own)) for own in (0, shift))
        one, other = (filter.parted(step.carry)[1] for step in earlier)
        carry = filter.joined(filter.parted(steps.init)[0], [*map(mixed, one, other)])
        step = steps(carry, number, partial(choose, -1 - seed))
        return [*filter.parted(step.carry)[1], steps.terms(step.latent | step.observed, entries)]

    pairs = zip(results(0), results(_TRIES), strict=True)
    return jnp.array([_same(mixed(other, one), one) for one, other in pairs]).all()


def _reads_new_state(filter: Grid, seed: Array, number: Array) -> Array:
    belief = filter.start()
    _, _, slope, loadings = filter.linear(belief, number)
    way = jnp.concatenate([slope, loadings], 1)
    z = jnp.sin((seed + 1.3 * jnp.arange(way.size)) ** 2).reshape(way.shape)
    along = way * (way * z).sum(1, keepdims=True) / (way**2).sum(1, keepdims=True)
    both = (filter.step(belief, number, one).observed for one in (z, along))
    return _same(*map(filter.steps.terms, both))


def _same(one: Array, other: Array) -> Array:
    if one.size != other.size:
        return jnp.array(False)
    # A distribution that was made outside the program rounds in float32.
    return jnp.allclose(1.0 * one.ravel(), 1.0 * other.ravel(), 1e-6, 1e-4, equal_nan=True)


def with_columns(form: Any, trial: Trial) -> Any:
    """In the order of the sites, in which a forecast writes its draws."""
    found = {site: trial.columns[site] for site in form.observed if site in trial.columns}
    columns = {site: next((n for n in own if own[n]), None) for site, own in found.items()}
    return replace(form, columns=columns)
