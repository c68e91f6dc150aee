"""What one run on the kept rows and some new ones says of the new ones. Arrays are the engine's.

A multivariate normal over the rows is loc + L·z, and the kept rows fix the first n entries of z:

    y_new | y_kept ~ N(loc_new + L[n:, :n]·z[:n],  L[n:, n:]·L[n:, n:]ᵀ)
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import fields, replace
from typing import NamedTuple

from bayes_cl.errors import InputError
from bayes_cl.models.programs.call import SITE_VALUE
from bayes_cl.models.programs.evaluation import Evaluation
from bayes_cl.models.programs.run import Array, Arrays, Run
from bayes_cl.models.programs.whole.terms import entry_terms, is_joint_normal, item_terms, whitened

PLACE = f"{SITE_VALUE}place among the new rows"  # the one row of a prediction's task
GIVEN = f"{SITE_VALUE}value of the site in focus"  # and the other, for its density


class Look(NamedTuple):
    """By site, what is compared to see whether a prediction is sound. Each is stacked by run."""

    latents: Arrays
    priors: Arrays
    terms: Arrays
    values: Arrays
    derived: Arrays
    coming: dict[str, list[Array]]


class Coming(Evaluation):
    """Of the site in focus, with the new rows first, and their discrete latents summed out."""

    @classmethod
    def of(cls, evaluation: Evaluation) -> Coming:
        return cls(*(getattr(evaluation, one.name) for one in fields(evaluation)))

    def draws(self) -> Array:
        each = [self._draw(run) for run in self.runs]
        if len(each) == 1:
            return each[0]
        choice = self.kind.dist.choice(self._log_weights().T)
        picks = self.runs[0].sample(choice, choice.batch_shape)[(..., *[None] * (each[0].ndim - 1))]
        return sum(self.kind.xp.where(picks == index, one, 0) for index, one in enumerate(each))

    def densities(self) -> Array:
        """Each new row's own, at the values that the task's rows hold."""
        terms = self.kind.xp.stack([self._density(run) for run in self.runs])
        return terms[0] if len(terms) == 1 else self._log_sum(terms + self._log_weights())

    def _log_weights(self) -> Array:
        terms = item_terms(self.runs)
        terms = terms[:, self._where[1] :] if self.call.whole.items else terms
        return terms - self._log_sum(terms)

    @property
    def _where(self) -> tuple[int, int]:
        """The axis along which the rows lie, and how many entries the kept ones have there."""
        return dict(self.call.whole.coming)[str(self.call.focus)]

    def _new(self, run: Run, values: Array) -> Array:
        return run.rows_first(values, self._where[0])[self._where[1] :]

    def _moments(self, run: Run) -> tuple[Array, ...]:
        if self.call.focus in run.derived:
            values = self._new(run, run.derived[self.call.focus])
            return run.zeros(values.shape) + values, run.zeros(values.shape)
        if conditional := self._conditional(run):
            mean, root = conditional
            return run.rows_first(mean, -1), run.rows_first((root**2).sum(-1), -1)
        return tuple(self._new(run, one) for one in run.moments(run.observed[str(self.call.focus)]))

    def _draw(self, run: Run) -> Array:
        if self.call.focus in run.derived:
            return self._new(run, run.derived[self.call.focus])
        if conditional := self._conditional(run):
            mean, root = conditional
            normals = run.sample(run.dist.Normal(run.zeros(()), run.zeros(()) + 1), mean.shape)
            return run.rows_first(mean + (root @ normals[..., None])[..., 0], -1)
        return self._new(run, run.draw(run.observed[str(self.call.focus)]))

    def _density(self, run: Run) -> Array:
        xp = run.xp
        site = run.observed[str(self.call.focus)]
        axis, kept = self._where
        whole = run.rows_first(xp.broadcast_to(site.value, site.value_shape), axis)
        given = self.rows[GIVEN]
        # The task may be a slice of the new rows; whatever stands for the others is not read.
        places = xp.clip(xp.arange(len(whole) - kept) - self.rows[PLACE][0], 0, len(given) - 1)
        values = given[places].reshape(whole[kept:].shape)
        if self._conditional(run):
            mean, variance = self._moments(run)
            terms = -((values - mean) ** 2 / variance + xp.log(2 * math.pi * variance)) / 2
        else:
            joined = xp.moveaxis(xp.concatenate([run.cast(whole[:kept], values), values]), 0, axis)
            terms = self._new(run, run.log_prob(replace(site, value=joined, mask=None, scale=1)))
        return terms.reshape(len(terms), -1).sum(1)

    def _conditional(self, run: Run) -> tuple[Array, Array] | None:
        """The mean (…, M) and the root (…, M, M), if the rows lie along a normal's event."""
        site = run.observed[str(self.call.focus)]
        axis, kept = self._where
        if not is_joint_normal(run, site) or axis < len(site.shape):
            return None
        root, normals = whitened(run, site)
        shift = (root[..., kept:, :kept] @ normals[..., :kept, None])[..., 0]
        return (site.fn.loc + run.zeros(site.value_shape))[..., kept:] + shift, root[
            ..., kept:, kept:
        ]


def moments(evaluation: Evaluation) -> tuple[Array, ...]:
    return tuple(part[evaluation.rows[PLACE]] for part in Coming.of(evaluation).moments())


def draws(evaluation: Evaluation) -> Array:
    return Coming.of(evaluation).draws()[evaluation.rows[PLACE]]


def densities(evaluation: Evaluation) -> Array:
    return Coming.of(evaluation).densities()[evaluation.rows[PLACE]]


def look(evaluation: Evaluation) -> Look:
    runs = evaluation.runs
    first = runs[0]
    xp = first.xp
    coming: dict[str, list[Array]] = {}
    for name, _ in evaluation.call.whole.coming:
        focused = Coming.of(replace(evaluation, call=replace(evaluation.call, focus=name)))
        vars(focused)["runs"] = runs
        with suppress(InputError):  # it has no sampler
            coming[name] = [*focused.moments()]
            coming[name].append(focused.draws())
    return Look(
        {name: site.value for name, site in first.latent.items()},
        {name: first.log_prior(site) for name, site in first.latent.items()},
        {
            name: xp.stack([entry_terms(run, run.observed[name]) for run in runs])
            for name in first.observed
        },
        {
            name: xp.broadcast_to(site.value, site.value_shape)
            for name, site in first.observed.items()
            if not first.is_factor(site)
        },
        first.derived,
        coming,
    )
