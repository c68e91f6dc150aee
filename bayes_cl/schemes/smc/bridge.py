"""The densities along which SMC tempers, from one that can be sampled to the posterior.

    π_β(θ) ∝ past(θ) · p(D_t | θ)^β · g(θ_flat)^(1−β) · p(θ_flat)^β

θ_flat are new sites whose priors p cannot be sampled, such as flat ones. They start from g, a
widened Laplace approximation, which leaves no trace at β = 1. Where new rows may change any term
and any prior, all the sites start from such a g, which is fitted to the last particles.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.engines.target import Target
from bayes_cl.errors import DivergenceError
from bayes_cl.models import Model
from bayes_cl.models.base import in_parts
from bayes_cl.models.density.quadratic import Quadratic
from bayes_cl.posteriors import Full, Gaussian, Particles, Sites
from bayes_cl.task import Task

_WIDENING = 3.0  # of g's sds
_SEARCHES = 8  # for the highest mode


class Term(NamedTuple):
    """A task, and the power of its likelihood at β = 0 and at β = 1."""

    task: Task
    before: float
    after: float


class Bridge:
    """Each term's power moves linearly with β. Particles cover `known`, or begin `near` others."""

    def __init__(
        self,
        model: Model,
        first: Gaussian,
        terms: Sequence[Term],
        known: Collection[str],
        near: Particles | None = None,
    ) -> None:
        self.model = model
        self.first = first
        self.terms = terms
        self.tasks = tasks = [term.task for term in terms]
        changes = [task.weighted(after - before) for task, before, after in terms]
        self.step = Target(model, first, changes)
        improper = model.schema(tasks).improper
        flat = [name for name in self.step.declared if name in improper and name not in known]
        if near is not None:
            self.proposal = _around(near)
        else:
            self.proposal = _proposal(self._plain(1.0), flat) if flat else Gaussian()

    def start(self, values: Sites, count: int) -> Tensor:
        """(count, size): draws of π₀, which has the sites of `values` as they are."""
        given = (values or self.step.prior.sample(count)) | self.proposal.sample(count)
        return self.step.layout.flatten(self.model.sample_prior(given, self.tasks, count))

    def at(self, power: float) -> Target:
        target = self._plain(power)
        if not self.proposal.loc:
            return target
        proposal = Quadratic.of(self.proposal, target.layout, self.model.device)
        return target.tilted(proposal.scaled(1 - power), dict.fromkeys(self.proposal.loc, power))

    @torch.no_grad()
    def log_ratios(self, particles: Tensor) -> Tensor:
        """(S,): log π₁ − log π₀, up to their constants."""
        log_ratios = self.step.log_likelihood(particles).double()
        if self.proposal.loc:
            log_ratios = log_ratios + self.log_prior_ratio(particles)
        log_ratios = log_ratios.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        if log_ratios.max() == -torch.inf:
            raise DivergenceError(
                "SMC: the data have zero likelihood under every particle; "
                "check the priors and the data"
            )
        return log_ratios

    def log_prior_ratio(self, particles: Tensor) -> Tensor:
        """(S,): log p(θ_flat) − log g(θ_flat)."""
        theta = self.step.layout.unflatten(particles)
        log_prior = partial(self.model.log_prior, tasks=self.tasks, sites=self.proposal.loc)
        declared = in_parts(log_prior, theta, self.model.draws_at_once(self.tasks))
        return declared - self.proposal.log_prob(theta)

    def _plain(self, power: float) -> Target:
        tasks = [
            task.weighted(before + power * (after - before)) for task, before, after in self.terms
        ]
        return Target(self.model, self.first, tasks)


def _around(particles: Particles) -> Gaussian:
    """Wider than they are, but in many dimensions only a little, or the weights would collapse."""
    widening = 1 + 2 / particles.layout.size**0.5
    mean = particles.mean
    spread = {
        name: mean[name] + widening * (one - mean[name]) for name, one in particles.values.items()
    }
    return Particles(spread, particles.log_weights).gaussian(full=particles.suffice)


def _proposal(target: Target, sites: list[str]) -> Gaussian:
    """These sites' marginal under the Laplace approximation at the best mode found, widened."""
    centre = target.initial()
    starts = [centre, *(centre + torch.randn_like(centre) for _ in range(_SEARCHES - 1))]
    searches = [target.mode(start) for start in starts if target.log_prob(start[None]).isfinite()]
    modes = [mode for mode, converged in searches if converged]
    if not modes:
        raise DivergenceError(
            f"SMC starts {', '.join(sites)} near a mode, since their priors cannot be sampled, but "
            "found none: the posterior may be improper too; give more rows, or proper priors"
        )
    mode = max(modes, key=lambda mode: float(target.log_prob(mode[None])))
    root = Full(target.precision(mode)).repaired()[0].root[target.layout.positions(sites)]
    layout = target.layout.only(sites)
    loc = layout.flatten(target.layout.unflatten(mode))
    return Gaussian.from_flat(layout, loc, Full.from_covariance(_WIDENING**2 * root @ root.T))
