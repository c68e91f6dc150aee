"""The density that one update approximates: the carried prior times the new likelihood."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from bayes_cl.errors import DivergenceError, InferenceWarning, InputError
from bayes_cl.models.base import Model
from bayes_cl.models.networks.likelihoods import NOISE
from bayes_cl.posteriors import Full, Gaussian
from bayes_cl.task import Task


class Target:
    """q(θ_old) · p(θ_new | θ_old) · Π p(D | θ)^power, over flat vectors of shape (S, size).

    q is `prior`, and θ_new are the sites that it does not cover, under their declared priors.
    `new` lists all the sites that have met no data, whether or not `prior` covers them.
    """

    def __init__(
        self,
        model: Model,
        prior: Gaussian,
        tasks: Sequence[Task],
        powers: Sequence[float] | None = None,
    ) -> None:
        self.model = model
        self.tasks = tasks
        self.prior = model.extend(prior, tasks)
        self.powers = [1.0] * len(tasks) if powers is None else powers
        self.layout = self.prior.layout | model.layout(tasks)
        self.declared = [name for name in self.layout if name not in self.prior.loc]
        self.new = [name for name in self.layout if name in self.prior.new or name in self.declared]

    def log_prior(self, flat: Tensor) -> Tensor:
        theta = self.layout.unflatten(flat)
        carried = self.prior.log_prob(theta)
        return (
            carried + self.model.log_prior(theta, self.tasks, self.declared)
            if self.declared
            else carried
        )

    def log_likelihood(self, flat: Tensor) -> Tensor:
        return sum(self._likelihood_terms(flat), flat.new_zeros(len(flat)))

    def log_prob(self, flat: Tensor) -> Tensor:
        return self.log_prior(flat) + self.log_likelihood(flat)

    def value_and_grad(self, flat: Tensor, with_prior: bool = True) -> tuple[Tensor, Tensor]:
        """(S,) and (S, size), in memory that does not grow with the rows."""
        flat = flat.detach().requires_grad_()
        value = flat.new_zeros(len(flat))
        gradient = torch.zeros_like(flat)
        with torch.enable_grad():
            for terms in (
                [self.log_prior(flat)] if with_prior else [],
                self._likelihood_terms(flat),
            ):
                for term in terms:
                    value += term.detach()
                    if term.requires_grad:
                        gradient += torch.autograd.grad(term.sum(), flat)[0]
        return value, gradient

    def sample_prior(self, count: int) -> Tensor:
        return self.layout.flatten(
            self.model.sample_prior(self.prior.sample(count), self.tasks, count)
        )

    def initial(self) -> Tensor:
        network = self.model.network
        if network and NOISE in self.new and all(map(_has_constant_target, self.tasks)):
            # The noise tends to 0, and the weights' precision, which is carried on, to infinity.
            cause = (
                "the target is constant in this task, so the inferred noise falls towards 0 and "
                "later tasks cannot be learnt; give the likelihood a scale, or join tasks"
            )
            if network.is_small(self.tasks):
                raise InputError(cause)
            warnings.warn(cause, InferenceWarning, stacklevel=1)  # minibatches may stop short
        return self.layout.flatten(self.model.initial(self.prior, self.tasks))

    def prior_precision(self, at: Tensor) -> Tensor:
        """Minus the Hessian of the log prior at a point (size,), in float64."""
        matrix = self.prior.dense_precision(self.layout).to(at.device)
        if self.declared:
            matrix = matrix + self.model.prior_curvature(
                self.layout.unflatten(at), self.tasks, self.declared
            )
        return matrix

    def prior_diagonal(self, at: Tensor) -> Tensor:
        """The diagonal of `prior_precision`; beyond a small model, estimated by 32 random signs."""
        if not self.declared:
            return self.layout.flatten(self.prior.precision_diagonal())
        if self.model.is_small(self.tasks):
            return self.prior_precision(at).diagonal().to(at)
        signs = torch.randint(2, (32, len(at))).to(at) * 2 - 1
        step = torch.finfo(at.dtype).eps ** (1 / 3)
        with torch.enable_grad():
            points = torch.cat([at - step * signs, at + step * signs]).requires_grad_()
            below, above = torch.autograd.grad(self.log_prior(points).sum(), points)[0].chunk(2)
        return (signs * (below - above)).mean(0) / (2 * step)

    def precision(self, at: Tensor) -> Tensor:
        """The prior's precision plus the likelihood's curvature at a point (size,), in float64."""
        point = self.layout.unflatten(at)
        matrix = self.prior_precision(at)
        for task, power in zip(self.tasks, self.powers, strict=True):
            if power:
                [(_, curvature)] = self.model.curvature(point, [task], "full")
                matrix = matrix + power * curvature.dense()
        return matrix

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
        precision = self.precision(centre)
        error = (gradients[1:] - gradients[0] + moves @ precision).abs()
        return bool(
            (error <= tolerance * (gradients[0].abs() + moves.abs() @ precision.abs())).all()
        )

    def mode(self, start: Tensor | None = None) -> tuple[Tensor, bool]:
        """A local maximum (size,) by damped Newton steps, and whether they converged."""
        point = self.initial() if start is None else start
        if not self.log_prob(point[None]).isfinite():
            raise DivergenceError(
                "the log density is not finite at the starting point; check the scale of the data"
            )
        few = self.layout.size <= 30
        point = point if few else self._quasi_newton(point)
        tolerance = torch.finfo(point.dtype).eps ** 1.25
        last = point
        for _ in range(100 if few else 15):
            value, gradient = (part[0] for part in self.value_and_grad(point[None]))
            precision = self.precision(point)
            if not (precision.isfinite().all() and gradient.isfinite().all()):
                return last, False
            last = point
            repaired, jitter = Full(precision).repaired()
            step = repaired.solve(gradient)
            gain = float(step @ gradient)  # twice the rise that the quadratic model expects
            if gain < 1e-4 and jitter < 1e-6:  # too small a rise for a line search to see
                point = point + step
                if gain < max(tolerance, tolerance * abs(float(value))):
                    break
                continue
            higher = self.line_search(point, step, value)
            if higher is None:
                break
            point = higher
        converged = gain < 1e-2 and jitter < 1e-2
        return point if converged else last, converged

    def line_search(self, point: Tensor, step: Tensor, value: Tensor) -> Tensor | None:
        """The best of point + step / 2ᵏ, or None if the log density is above `value` at none."""
        trials = point + 0.5 ** torch.arange(30).to(point)[:, None] * step
        values = self.log_prob(trials).nan_to_num(nan=-torch.inf, posinf=-torch.inf)
        return trials[values.argmax()] if values.max() > value else None

    def _quasi_newton(self, start: Tensor) -> Tensor:
        from scipy.optimize import minimize

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self.value_and_grad(torch.tensor(point).to(start)[None])
            slope = gradient[0].double().nan_to_num().cpu().numpy()
            return -float(value.nan_to_num(-torch.inf)), -slope

        found = minimize(
            objective,
            start.double().cpu().numpy(),
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": 300},
        )
        return torch.tensor(found.x).to(start)

    def _likelihood_terms(self, flat: Tensor) -> Iterator[Tensor]:
        for task, power in zip(self.tasks, self.powers, strict=True):
            for batch in task.batches(self.model.chunk_size(len(flat))) if power else ():
                yield power * self.model.total_log_likelihood(self.layout.unflatten(flat), batch)


def _has_constant_target(task: Task) -> bool:
    """Whether all rows have one target, and are too many for that to be chance."""
    first = task.peek(1).y
    return len(task) >= 10 and all((batch.y == first).all() for batch in task.batches(1000))
