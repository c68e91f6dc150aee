"""Paths that go on from the last row: a draw of the parameters, of the state, and of each step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bayes_cl.arrays import as_rows, require_finite
from bayes_cl.errors import InputError
from bayes_cl.models.base import Moments, in_parts
from bayes_cl.models.prediction import Importance, Prediction, by_site, mix
from bayes_cl.models.programs.series import passes
from bayes_cl.models.programs.series.data import Held
from bayes_cl.posteriors import Filtered, Particles, Posterior
from bayes_cl.randomness import seeded
from bayes_cl.task import Task

_DRAWS = 4096
_BLOCK = 512  # draws in a call. With one shape, any number of them shares a compilation.


def forecast(
    model: Any, posterior: Posterior, kept: Task, joined: Task, draws: int | None, seed: int
) -> Prediction:
    """Of the rows that `joined` has after the kept ones."""
    held, first = Held.of(joined), model.length(kept)
    steps, roles = held.length - first, held.data.roles
    if lacking := [name for name in roles.blank if name not in roles.outcomes]:
        raise InputError(f"a forecast needs {', '.join(lacking)} for each step ahead")
    if given := [name for name in roles.outcomes if name not in roles.blank]:
        raise InputError(f"a series is forecast from its last update, so leave {given[0]} out")
    if model.layout([joined]) != model.layout([kept]):
        raise InputError("a forecast cannot add groups to a series' parameters")
    structure = model.structure(joined)
    own, form = structure.surveyed, structure.surveyed.form
    if first < form.lag:
        raise InputError(f"the program starts from {form.lag} rows, and has had only {first}")
    if form.feeds_back and None in form.columns.values() and steps * len(form.columns) > 1:
        raise InputError(
            "the step reads earlier outcomes from the data, but observes a transform of them, so "
            "only one step can be forecast; give the model the transformed values"
        )
    for name in held.data.arrays.keys() - roles.outcomes:
        require_finite(held.data.arrays[name][-steps:], name)
    model.whole_reader.screen(own, structure.whole_call, first)
    ends = torch.tensor(first)
    call = replace(structure.whole_call, span=steps).having(first=ends, stop=ends)
    with seeded(seed):
        states = _states(model, posterior, kept, draws or _DRAWS)

    @cache
    def of(shown: str) -> Prediction:
        site = own.schema.row_sites[shown]
        shape = (steps, *form.shapes[site.name])

        def simulate(count: int, outcome: Tensor | None = None) -> Any:
            focused = replace(call, focus=site.name)
            focused = focused.having(outcome=torch.ones(shape) if outcome is None else outcome)
            theta = states.sample(-(-count // _BLOCK) * _BLOCK)
            found = in_parts(
                lambda part: own.runner.passes(passes.ahead, focused, part), theta, _BLOCK
            )
            return found[0][:count], *found[1:]

        def importance(y: Any) -> Importance:
            if site.name not in (*form.observed, *form.latents):
                raise InputError(f"site {shown!r} is deterministic, and has no density")
            values = as_rows(y, shown).double()
            if (len(values), values.numel()) != (steps, torch.Size(shape).numel()):
                raise InputError(f"the values of {shown!r} must have shape {shape}")
            terms = simulate(draws or _DRAWS, values.reshape(shape))[1]
            log_prob = terms.logsumexp(0) - torch.tensor(len(terms)).log()
            return Importance(log_prob, 1 / terms.softmax(0).square().sum(0))

        def paths(count: int) -> Iterator[Tensor]:
            yield simulate(count)[0]

        with seeded(seed):
            moments = Moments(*simulate(draws or _DRAWS)[2])
        weights = torch.full((len(moments.mean),), 1 / len(moments.mean), dtype=torch.float64)
        mean, spread, noise, *probs = mix(moments, weights)
        return Prediction(
            mean,
            spread,
            noise,
            probs[0] if probs else None,
            "sampled",
            lambda y: importance(y).log_prob,
            paths,
            classes=list(range(probs[0].shape[-1])) if probs else None,
            _importance=importance,
        )

    return by_site(own.schema.row_sites, of, "sampled")


def _states(model: Any, posterior: Posterior, kept: Task, count: int) -> Particles:
    """Draws of the parameters, each with its filter's last belief."""
    if isinstance(posterior, Filtered) and posterior.filter == model.filter_of(kept):
        return Particles(
            posterior.values | {passes.BELIEF: posterior.beliefs}, posterior.log_weights
        )
    if not isinstance(posterior, Particles):
        posterior = Particles(posterior.sample(count), torch.zeros(count))
    beliefs = model.advance(posterior.values, kept).beliefs
    return Particles(posterior.values | {passes.BELIEF: beliefs}, posterior.log_weights)
