"""The log density that one update approximates, in the model's own engine.

`terms` has the model's part, `quadratic` the part in closed form, and `engine` and `in_numpy` what
loops use.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from bayes_cl.errors import InputError, warn
from bayes_cl.models.base import SMALL, Model, in_parts
from bayes_cl.models.density.engine import TORCH, Expansion
from bayes_cl.models.density.in_numpy import InNumPy
from bayes_cl.models.density.quadratic import Quadratic
from bayes_cl.models.density.terms import Terms
from bayes_cl.models.networks.likelihoods import NOISE
from bayes_cl.posteriors import Full, Gaussian
from bayes_cl.posteriors.precision import Precision
from bayes_cl.task import Task

_FEW_VALUES = 64  # beyond these, the arithmetic of a loop outweighs the cost of its calls


class Density:
    """q(θ_old) · p(θ_new | θ_old) · Π p(rowₙ | θ)^wₙ, over flat vectors of shape (S, size).

    Its methods take and return tensors, and each enters the model's engine once. A loop over many
    evaluations goes there whole, through `run`.

    Attributes:
        prior: q.
        declared: θ_new, the sites that q does not cover, which have their declared priors.
        new: all the sites that have met no data, whether or not q covers them.
        terms: the declared priors and the rows.
        tilt: a quadratic that `tilted` has added to the logarithm.
    """

    engine = TORCH

    def __init__(self, model: Model, prior: Gaussian, tasks: Sequence[Task]) -> None:
        self.model = model
        self.tasks = tasks
        self.prior = model.extend(prior, tasks)
        self.layout = self.prior.layout | model.layout(tasks)
        self.declared = [name for name in self.layout if name not in self.prior.loc]
        self.new = [name for name in self.layout if name in self.prior.new or name in self.declared]
        self.terms = Terms.of(model, self.layout, tasks, dict.fromkeys(self.declared, 1.0))
        self.tilt: Quadratic | None = None

    def weighted(self, factor: float) -> Self:
        """With the likelihood to this power."""
        if factor == 1:
            return self
        tasks = [task.weighted(factor) for task in self.tasks]
        return self._with(tasks=tasks, terms=replace(self.terms, tasks=tasks))

    def without_rows(self) -> Self:
        return self._with(terms=self.terms.priors)

    def tilted(self, tilt: Quadratic, shares: Mapping[str, float]) -> Self:
        """Times exp(tilt), and with these sites' declared priors to these powers."""
        terms = replace(self.terms, shares={**self.terms.shares, **shares})
        return self._with(terms=terms, tilt=tilt.plus(self.tilt) if self.tilt else tilt)

    def compiles(self, long: bool = False) -> bool:
        """Whether `run` compiles a loop whole, or only the evaluations in it.

        Sites that have grown may grow again, and then a short loop would not repay it.
        """
        worth_it = long or not (self.model.growth or any(task.roles.grown for task in self.tasks))
        roomy = (self.model.draws_at_once(self.tasks) or SMALL) >= SMALL
        return worth_it and roomy and self.layout.size <= SMALL and self.terms.compiles

    def run(self, loop: Callable[..., Any], *arguments: Any, long: bool = False) -> Any:
        """`loop(log_density, *arguments)` in the model's engine; see `LogDensity`.

        Tensors go in and come out. The loop must be a plain function, as it names a compilation.
        One that is `long`, as a sampler's is, repays a slower compilation.
        """
        if self.compiles(long):
            width = None if long else self.layout.size
            return self.terms.run(loop, self.quadratic(), *arguments, width=width)
        if not long and self.layout.size <= _FEW_VALUES and self.model.device.type == "cpu":
            return InNumPy(self).run(loop, *arguments)
        return loop(self, *arguments)

    def quadratic(self) -> Quadratic:
        """All but `terms`, with a dense matrix."""
        return self.tilt.plus(self._carried) if self.tilt else self._carried

    @cached_property
    def _carried(self) -> Quadratic:
        return Quadratic.of(self.prior, self.layout, self.model.device)

    def log_prob(self, flat: Tensor) -> Tensor:
        return self._known(flat)[0] + self._in_parts(self.terms.value, flat)

    def log_likelihood(self, flat: Tensor) -> Tensor:
        return self._in_parts(self.terms.likelihood.value, flat)

    def row_terms(self, flat: Tensor, task: Task) -> Tensor:
        """(S, N): the log-likelihood of each of these rows, whatever its weight."""
        return self.model.log_likelihood(self.layout.unflatten(flat), task)

    def value_and_grad(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """(S,) and (S, size), in memory that does not grow with the rows."""
        value, gradient = self._in_parts(self.terms.value_and_grad, flat)
        level, slope = self._known(flat.detach())
        return value + level, gradient + slope

    def expand(self, at: Tensor) -> Expansion:
        value, gradient, precision = self.terms.expand(at)
        centre, level, slope, curvature = self.quadratic()
        gap = at - centre
        there = slope.addmv(curvature.T, gap, alpha=-1)  # a quadratic rises by its mean slope
        value = (value + level).add(gap.dot(slope + there), alpha=0.5)
        return Expansion(value, gradient + there, precision + curvature)

    def curvature(self, at: Tensor) -> Precision:
        """Minus the Hessian at a point (size,). A module's rows have Gauss–Newton's matrix."""
        return Full(self.terms.precision(at) + self.quadratic().curvature)

    def curvature_slope(self, at: Tensor, directions: Tensor) -> Tensor:
        return self.terms.curvature_slope(at, directions)

    def prior_diagonal(self, at: Tensor) -> Tensor:
        """That of the curvature without rows; beyond a small model, from 32 random signs."""
        if not self.terms.shares:
            return self.layout.flatten(self.prior.precision_diagonal())
        prior = self.without_rows()
        if self.model.is_small(self.tasks):
            return prior.curvature(at).diagonal().to(at)
        signs = torch.randint(2, (32, len(at))).to(at) * 2 - 1
        step = torch.finfo(at.dtype).eps ** (1 / 3)
        points = torch.cat([at - step * signs, at + step * signs])
        below, above = prior.value_and_grad(points)[1].chunk(2)
        return (signs * (below - above)).mean(0) / (2 * step)

    def sample_prior(self, count: int) -> Tensor:
        return self.layout.flatten(
            self.model.sample_prior(self.prior.sample(count), self.tasks, count)
        )

    def initial(self) -> Tensor:
        network = self.model.network
        if not (self.new or network or self.model.is_neural):
            return self.layout.flatten(self.prior.loc)
        if network and NOISE in self.new and all(map(_has_constant_target, self.tasks)):
            # The noise tends to 0, and the weights' precision, which is carried on, to infinity.
            cause = (
                "the target is constant in this task, so the inferred noise falls towards 0 and "
                "later tasks cannot be learnt; give the likelihood a scale, or join tasks"
            )
            if network.is_small(self.tasks):
                raise InputError(cause)
            warn(cause)  # minibatches may stop short
        return self.layout.flatten(self.model.initial(self.prior, self.tasks))

    def is_gaussian(self) -> bool:
        """Whether the gradient is affine, near the start and far from it."""
        centre = self.initial()
        distances = torch.logspace(-1, 3, 9).to(centre)
        moves = distances[:, None] * torch.randn(9, len(centre)).to(centre)
        points = torch.cat([centre[None], centre + moves, centre - moves])
        gradients = self.value_and_grad(points)[1].double()
        moves = (points[1:] - centre).double()
        second_difference = (gradients[1:10] + gradients[10:] - 2 * gradients[0]).abs().amax(1)
        tolerance = 1e3 * torch.finfo(centre.dtype).eps
        # The cheap half of the test comes first.
        if not (second_difference <= tolerance * gradients[1:10].abs().amax(1)).all():
            return False
        precision = self.curvature(centre).dense()
        error = (gradients[1:] - gradients[0] + moves @ precision).abs()
        return bool(
            (error <= tolerance * (gradients[0].abs() + moves.abs() @ precision.abs())).all()
        )

    def _known(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """The value and the gradient of `quadratic`, block by block."""
        theta = self.layout.unflatten(flat)
        value = flat.new_full((len(flat),), self.prior.log_normaliser)
        slopes = {name: torch.zeros_like(theta[name]) for name in theta.keys() - self.prior.loc}
        for layout, loc, precision in self.prior.parts():
            gap = loc - layout.flatten(theta)
            pull = precision.matvec(gap)
            value = value - (gap * pull).sum(-1) / 2
            slopes |= layout.unflatten(pull)
        gradient = self.layout.flatten(slopes)
        if self.tilt is None:
            return value, gradient
        level, slope = self.tilt.value_and_grad(flat.double())
        return value + level.to(value), gradient + slope.to(gradient)

    def _in_parts(self, read: Callable[[Tensor], Any], flat: Tensor) -> Any:
        return in_parts(read, flat, self.model.draws_at_once(self.tasks))

    def _with(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed


def _has_constant_target(task: Task) -> bool:
    """Whether all rows have one target, and are too many for that to be chance."""
    first = task.peek(1).y
    return len(task) >= 10 and all((batch.y == first).all() for batch in task.batches(1000))
