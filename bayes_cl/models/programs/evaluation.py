"""What can be read off a program at one point, with each row's discrete latents summed out.

    log p(row | θ) = log Σ_z p(z | θ) · p(row | z, θ)

Rows are independent, so one run for each value of z, which all the rows take at once, gives every
term. A scale on z is a power on the whole sum, as under the engines' `TraceEnum_ELBO`. A row's
continuous latents are set like any other site; `latents` integrates them out.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from bayes_cl.errors import InputError
from bayes_cl.models.programs.call import Call, Shape
from bayes_cl.models.programs.run import Array, Arrays, Run, Site
from bayes_cl.models.programs.whole.terms import likelihood_terms


class Sketch(NamedTuple):
    """A program's sites on some rows, with no numbers.

    Attributes:
        latent: the unconstrained shapes.
        local: the shapes of the terms, for the sites that the call says are local.
        discrete: the shapes, and how many values an entry can take; 0 if there is no end to them.
        observed: the shapes of the terms, factors included.
        outcomes: the supports of the observed sites that are not factors.
        improper: the latent sites whose priors cannot be sampled.
        plates: for each site, the names of its axes that lie along plates.
        wide: whether a density is in float64.
    """

    latent: dict[str, Shape]
    local: dict[str, Shape]
    discrete: dict[str, tuple[Shape, int]]
    observed: dict[str, Shape]
    derived: dict[str, Shape]
    outcomes: dict[str, Any]
    improper: list[str]
    imputed: list[str]
    order: list[str]
    plates: dict[str, dict[int, str]]
    wide: bool


class Report(NamedTuple):
    """The numbers that the checks compare, by site.

    Attributes:
        priors: each latent site's log prior, entry by entry, penalties included.
        normals: the loc and scale of each latent site whose prior is Gaussian once unconstrained.
        terms: (runs, …), of the observed, the local and the discrete sites.
        valid: whether each observed value is in its support.
        parameters: for each observed site, those of its distribution with a value for each row.
    """

    priors: Arrays
    normals: dict[str, tuple[Array, Array]]
    terms: Arrays
    valid: Arrays
    values: Arrays
    derived: Arrays
    latents: Arrays
    parameters: dict[str, Arrays]


@dataclass
class Evaluation:
    """A program at `point`, which has one value of each site, on some `rows`."""

    kind: type[Run]
    call: Call
    point: Arrays
    rows: Arrays
    seed: Array = 0

    @cached_property
    def runs(self) -> list[Run]:
        """One for each value of a row's discrete latents."""
        return [
            self.kind(self.call, self.point, self.rows, self.seed, one) for one in self._choices()
        ]

    @cached_property
    def first(self) -> Run:
        """Enough for all that does not depend on a discrete latent."""
        return self.kind(self.call, self.point, self.rows, self.seed, next(self._choices()))

    def log_priors(self) -> Array:
        """(size,): each unconstrained entry's share of the log prior."""
        priors = self._priors(self.first)
        return self.kind.xp.concatenate([priors[name].reshape(-1) for name, _ in self.call.shapes])

    def log_likelihood(self) -> Array:
        """(N,): of all the observed sites, or of the one in focus.

        With local sites it is the joint density of their values and the `given` sites.
        """
        if self.call.whole.rows:  # each made-up row stands for all the real ones
            made_up = len(next(iter(self.rows.values())))
            return likelihood_terms(self.runs).sum() + self.runs[0].zeros((made_up,))
        if self.call.local:
            assert all(name in self.point for name, _ in self.call.local), "integrate them out"
            return self._summed_out(self._log_joints(), self.power())
        if self.call.pooled and self.call.focus is None:
            alone = replace(self.call, pooled=False)
            return self.kind.each_row(
                lambda row: replace(self, call=alone, rows=row).log_likelihood()[0], self.rows
            )
        if len(self.runs) == 1:
            run = self.runs[0]
            return self._by_row(run, [*self._explained(run), *run.discrete.values()])
        terms = self.kind.xp.stack([self._by_row(run, self._explained(run)) for run in self.runs])
        if self.call.focus is None:
            priors = self.kind.xp.stack([self._log_choice(run) for run in self.runs])
            return self._summed_out(terms + priors, self.power())
        power = self._row_scale(self.runs[0], self.runs[0].observed[self.call.focus])
        return self._summed_out(terms + power * self._log_weights(), power)

    def total_log_likelihood(self) -> Array:
        """The sum of `log_likelihood`, which needs no run for each row even if terms are pooled."""
        if self.call.discrete or self.call.local:
            return self.log_likelihood().sum()
        return sum(self.first.log_prob(site).sum() for site in self._explained(self.first))

    def values(self) -> Arrays:
        """The latent sites in the model's own space, and the deterministic ones."""
        sites = self.first.latent | self.first.local
        return {name: site.value for name, site in sites.items()} | self.first.derived

    def unconstrained(self) -> Arrays:
        """`point`, joined by draws of the other sites from their priors."""
        return self.first.point

    def inverse(self) -> Arrays:
        """The unconstrained values, if `point` is in the model's own space.

        Site by site, since a support may depend on earlier sites.
        """
        like = next(iter(self.point.values())).sum()
        point = {
            name: self.kind.xp.broadcast_to(self.kind.xp.zeros_like(like), shape)
            for name, shape in self.call.shapes
        }
        for name in point:
            site = replace(self, point=point).first.latent[name]
            point[name] = site.transform.inv(self.point[name])
        return point

    def replicate(self) -> Arrays:
        """The observed and the deterministic sites, with each row's discrete latents drawn."""
        each = [
            {name: run.outcome(site) for name, site in run.observed.items()} | run.derived
            for run in self.runs
        ]
        if len(each) == 1:
            return each[0]
        choice = self.kind.dist.choice(self._log_weights().T)
        picks = self.runs[0].sample(choice, choice.batch_shape)
        drawn = each[0]
        for index, values in enumerate(each[1:], 1):
            for name in (name for name in drawn if drawn[name].shape[:1] == picks.shape):
                picked = (picks == index)[(..., *[None] * (drawn[name].ndim - 1))]
                drawn[name] = self.kind.xp.where(picked, values[name], drawn[name])
        return drawn

    def moments(self) -> tuple[Array, ...]:
        """(N, …): the mean and variance of the site in focus, and any probabilities of classes."""
        each = [self._moments(run) for run in self.runs]
        if len(each) == 1:
            return each[0]
        weights = self.kind.xp.exp(self._log_weights())

        def average(parts: Any) -> Array:
            stacked = self.kind.xp.stack(list(parts))
            return (weights[(..., *[None] * (stacked.ndim - 2))] * stacked).sum(0)

        means, variances, *probs = zip(*each, strict=True)
        mean = average(means)
        variance = average(variances) + average((one - mean) ** 2 for one in means)
        return mean, variance, *map(average, probs)

    def report(self) -> Report:
        run = self.runs[0]
        xp = self.kind.xp
        normal = (run.dist.Normal, run.dist.LogNormal)
        each = [(one, one.discrete | one.local | one.observed) for one in self.runs]
        return Report(
            self._priors(run),
            {
                name: (run.zeros(()) + site.fn.loc, run.zeros(()) + site.fn.scale)
                for name, site in run.latent.items()
                if isinstance(site.fn, normal) and site.is_plain
            },
            {name: xp.stack([one.log_prob(own[name]) for one, own in each]) for name in each[0][1]},
            {
                name: run.rows_first(
                    xp.stack([one.in_support(own[name]) for one, own in each]).any(0), site.row_axis
                )
                for name, site in run.observed.items()
            },
            {
                name: run.outcome(site)
                for name, site in run.observed.items()
                if not run.is_factor(site)
            },
            run.derived,
            {name: site.value for name, site in run.latent.items()},
            {name: run.row_parameters(site) for name, site in run.observed.items()},
        )

    def is_finite(self) -> Array:
        """Whether each observed site has finite terms, and they lie along all the rows."""
        run = self.first
        total = sum(run.log_prob(site).sum() for site in run.observed.values()) + run.zeros(())
        return self.kind.xp.isfinite(total) & self.has_rows()

    def has_rows(self) -> Array:
        """Whether each observed site's terms lie along all the rows. No value decides that."""
        run = self.first
        lengths = [site.shape[site.row_axis :][:1] for site in run.observed.values()]
        return (run.zeros(()) == 0) & all(length == (run.count,) for length in lengths)

    def rerun(self, constrained: Arrays) -> None:
        """The program's own code again, at these `values`, with no transform and no density."""
        for choice in self._choices():
            self.kind(self.call, {}, self.rows, self.seed, choice, constrained=constrained)

    def sketch(self) -> Sketch:
        run = self.kind(self.call, {}, self.rows, sketching=True)
        densities = [run.log_prior(site) for site in run.latent.values()]
        densities += [run.log_prob(site) for site in (run.local | run.observed).values()]
        sites = run.latent | run.observed
        return Sketch(
            {name: tuple(site.point.shape) for name, site in run.latent.items()},
            {name: site.shape for name, site in run.local.items()},
            {name: (site.shape, _count_values(site)) for name, site in run.discrete.items()},
            {name: site.shape for name, site in run.observed.items()},
            {name: tuple(value.shape) for name, value in run.derived.items()},
            {
                name: run.support(site.fn)
                for name, site in run.observed.items()
                if not run.is_factor(site)
            },
            [
                name
                for name, site in run.latent.items()
                if not (run.has_sampler(site.fn) and site.is_plain)
            ],
            run.imputed,
            run.order,
            {name: site.plates for name, site in sites.items()} | run.derived_plates,
            any(density.dtype == run.xp.float64 for density in densities),
        )

    def _choices(self) -> Iterator[dict[str, Any]]:
        each = [
            [np.reshape(entries, shape).tolist() for entries in _tuples(values, math.prod(shape))]
            for _, shape, values in self.call.discrete
        ]
        names = [name for name, _, _ in self.call.discrete]
        for choice in product(*each):
            yield {
                name: one if isinstance(one, int) else np.array(one)
                for name, one in zip(names, choice, strict=True)
            }

    def _explained(self, run: Run) -> list[Site]:
        if self.call.focus is not None:
            return [run.observed[self.call.focus]]
        penalties = dict(self.call.penalties)
        return [site for name, site in run.observed.items() if name not in penalties]

    def _priors(self, run: Run) -> Arrays:
        priors = {name: run.log_prior(site) for name, site in run.latent.items()}
        for name, owner in self.call.penalties:
            if owner is not None:
                terms = run.log_prob(run.observed[name])
                shape = priors[owner].shape
                terms = terms if terms.shape == shape[: terms.ndim] else terms.sum()
                priors[owner] = priors[owner] + run.spread(terms, shape)
        return priors

    def _moments(self, run: Run) -> tuple[Array, ...]:
        if self.call.focus in run.derived:
            zeros = run.zeros(run.derived[self.call.focus].shape)
            return zeros + run.derived[self.call.focus], zeros
        site = run.observed[str(self.call.focus)]
        return tuple(run.rows_first(part, site.row_axis) for part in run.moments(site))

    @staticmethod
    def _by_row(run: Run, sites: list[Site]) -> Array:
        terms = [run.log_prob(site) for site in sites]
        if run.count == 1 or not terms:  # a site may have selected no row
            return sum(term.sum() for term in terms) + run.zeros((run.count,))
        terms = [term if term.ndim == 1 else term.reshape(run.count, -1).sum(1) for term in terms]
        return sum(terms[1:], terms[0])

    def _log_weights(self) -> Array:
        """(runs, N): the probability of each run's discrete latents, given the `given` sites."""
        terms = self._untempered(self._log_joints(), self.power())
        return terms - self._log_sum(terms)

    def _log_joints(self) -> Array:
        """(runs, N): the density of a row's latents that were not drawn, and the `given` sites."""
        each = []
        for run in self.runs:
            given = [run.observed[name] for name in self.call.given]
            local = [site for name, site in run.local.items() if name not in self.call.drawn]
            terms = self._log_choice(run) + self._by_row(run, given)
            each.append(sum(map(run.log_local, local), terms))
        return self.kind.xp.stack(each)

    def _log_choice(self, run: Run) -> Array:
        """(N,): log p(z | θ). Where z is masked its values share a probability of one."""
        sites = list(run.discrete.values())
        total = self._by_row(run, sites)
        for site in (site for site in sites if site.mask is not None):
            masked = self.kind.xp.where(site.mask + run.zeros(site.shape) == 0, site.scale, 0.0)
            total = total - math.log(_count_values(site)) * masked.reshape(run.count, -1).sum(1)
        return total

    def power(self) -> Array:
        """The scale that a row's discrete latents share: a number, or (N,)."""
        run = self.runs[0]
        scales = [self._row_scale(run, site) for site in run.discrete.values()] or [1]
        if len({scale for scale in scales if isinstance(scale, int | float)}) > 1:
            raise InputError(
                f"the discrete latents {list(run.discrete)} are summed out together, so they "
                "must have the same scale"
            )
        return scales[0]

    @staticmethod
    def _row_scale(run: Run, site: Site) -> Array:
        if isinstance(site.scale, int | float):
            return site.scale
        scales = run.rows_first(site.scale + run.zeros(site.shape), site.row_axis)
        return scales.reshape(run.count, -1)[:, 0]

    def _summed_out(self, terms: Array, power: Array) -> Array:
        """s · log Σ_z exp(terms / s), for terms (runs, N) that hold the scale s already."""
        if isinstance(power, int | float) and power == 1:
            return self._log_sum(terms)
        tempered = power * self._log_sum(self._untempered(terms, power))
        return self.kind.xp.where(self.runs[0].zeros(()) + power == 0, terms[0], tempered)

    @staticmethod
    def _untempered(terms: Array, power: Array) -> Array:
        return terms / (power + (power == 0))

    def _log_sum(self, terms: Array) -> Array:
        return terms[0] if len(terms) == 1 else self.kind.dist.logsumexp(terms, 0)


def _tuples(values: int, length: int) -> Iterator[tuple[int, ...]]:
    return product(range(values), repeat=length)


def _count_values(site: Site) -> int:
    return len(site.fn.enumerate_support(expand=False)) if site.fn.has_enumerate_support else 0
