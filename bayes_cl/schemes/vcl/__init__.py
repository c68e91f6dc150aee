"""Variational continual learning (Nguyen et al., 2018).

    q_t = argmax_q  Σₙ E_q log p(yₙ | xₙ, θ) − kl_weight · KL(q ‖ q_{t-1})

The engine runs SVI. This file decides where it starts, in which units it steps, and when it has converged.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bayes_cl.engines.svi import Plan, fit_guide
from bayes_cl.engines.svi.own_guide import fit_own_guide
from bayes_cl.errors import (
    InputError,
    require_below_one,
    require_choice,
    require_count,
    require_positive,
)
from bayes_cl.models import Model, Target
from bayes_cl.models.base import require_dense
from bayes_cl.models.networks.module import ModuleModel
from bayes_cl.posteriors import Block, Full, Gaussian, Posterior, Sites
from bayes_cl.schemes.base import Info, reproducible, require_forgetting
from bayes_cl.schemes.shared.descent import BATCH_SIZE, Descent, count_steps, is_regression
from bayes_cl.schemes.shared.gaussians import COVARIANCES, discounted, hierarchy_warnings, sharpened
from bayes_cl.schemes.vcl.convergence import estimate_elbo, still_rising, unsettled_sites
from bayes_cl.task import Task, count_rows

_MOST_ROUNDS = 5


@dataclass(frozen=True, kw_only=True)
class VCL:
    """Minimise KL(q ‖ target) by SVI. Settings that are left out suit the model and the data.

    Attributes:
        covariance: "diagonal" (mean field), "kronecker" (a matrix normal for each layer) or "full".
        epochs: passes over each task.
        batch_size: rows in a step.
        lr: Adam's rate for the means, in sds of the prior (see `precondition`).
        scale_lr: Adam's rate for the log-variances.
        anneal: let both rates fall to zero over the second half of the steps.
        beta2: Adam's memory of squared gradients.
        samples: draws in a step.
        kl_weight: tempering. Below 1 the data count for more than Bayes' rule gives them.
        start: "previous" (the last posterior), "previous-means" (with its wide variances made small again),
            "maximum-likelihood" (as "previous", but new sites start from a plain fit), "fresh" (small random means)
            or "mode" (the Laplace approximation).
        initial_variance: the variance at which new or fresh sites start.
        precondition: scale each mean's steps by its prior sd, so that noise cannot shake a settled weight.
        local: local reparameterisation in linear and convolutional layers.
        guide: your own Pyro guide `guide(x, y)`, or a function of `model` that makes one, such as an
            autoguide class. Its moments, with the structure of `covariance`, become the posterior.
        forgetting: γ in (0, 1]; each update starts from q^γ · p₀^(1−γ).
    """

    covariance: str = "diagonal"
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    scale_lr: float | None = None
    anneal: bool = True
    beta2: float = 0.99
    samples: int | None = None
    kl_weight: float = 1.0
    start: str | None = None
    initial_variance: float = 2.5e-3
    precondition: bool = True
    local: bool = True
    guide: Callable[..., Any] | None = None
    forgetting: float = 1.0

    def __post_init__(self) -> None:
        require_choice("covariance", self.covariance, *COVARIANCES)
        require_choice(
            "start",
            self.start,
            None,
            "previous",
            "previous-means",
            "maximum-likelihood",
            "fresh",
            "mode",
        )
        require_count(epochs=self.epochs, batch_size=self.batch_size, samples=self.samples)
        require_positive(lr=self.lr, scale_lr=self.scale_lr, kl_weight=self.kl_weight)
        require_positive(initial_variance=self.initial_variance)
        require_forgetting(self.forgetting)
        require_below_one(beta2=self.beta2)
        if self.covariance == "kronecker" and (self.guide or self.start not in (None, "mode")):
            raise InputError('covariance="kronecker" has its own guide, which starts at the mode')

    @reproducible
    def update(
        self, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int
    ) -> tuple[Gaussian, Info]:
        prior = discounted(model, prior, tasks, self.forgetting)
        target = Target(model, prior, tasks, [1 / self.kl_weight] * len(tasks))
        if self.covariance == "full":
            require_dense(target.layout.size)
        if self.covariance == "kronecker" and not isinstance(model, ModuleModel):
            raise InputError(
                'VCL: covariance="kronecker" needs the layers of a model from from_module'
            )
        small = model.is_small(tasks) and self.covariance != "kronecker"
        fit = self._fit_own_guide if self.guide else self._fit_small if small else self._fit_large
        posterior, plan, losses, warnings = fit(target)
        tail = losses[-max(1, len(losses) // 20) :]
        return posterior, Info(
            f"{self.covariance} Gaussian "
            + ("with the moments of your guide" if self.guide else "that maximises the ELBO"),
            evidence=-float(tail.mean()),
            evidence_kind="ELBO" if self.kl_weight == 1 else "tempered ELBO",
            details={
                "covariance": self.covariance,
                "kl_weight": self.kl_weight,
                "forgetting": self.forgetting,
                "steps": len(losses),
                **{
                    name: getattr(plan, name)
                    for name in ("batch_size", "lr", "scale_lr", "anneal", "samples", "local")
                },
                "elbo_trace": [-float(part.mean()) for part in losses.chunk(20)],
            },
            warnings=warnings + hierarchy_warnings(model, tasks, self.covariance),
        )

    def _fit_large(self, target: Target) -> tuple[Gaussian, Plan, Tensor, tuple[str, ...]]:
        model, tasks = target.model, target.tasks
        kind = self.start or self._usual_start(target)
        start, batch_size = self._start(target, kind), self.batch_size or BATCH_SIZE
        diagonal = self.covariance == "diagonal"
        scaled = self.precondition and kind != "fresh"  # fresh means must travel to the prior's
        usual = 4 if self.covariance == "kronecker" else 100 if kind == "fresh" else 30
        regression = is_regression(target)
        steps = count_steps(
            tasks, batch_size, self.epochs, usual, least=2000 if regression else 400
        )
        # A log-variance may have 6 to climb. In a classifier's hidden units it should take half of the steps over it:
        # a unit that turns to noise before its mean has found a use is switched off for good.
        slow = (
            diagonal
            and isinstance(model, ModuleModel)
            and not model.is_linear(tasks)
            and not regression
        )
        scale_lr = min(0.1, 12 / steps if slow else max(0.02, 25 / steps))
        if kind == "fresh":
            lr = min(0.05, max(0.02, 20 / steps))
        else:
            lr = 0.005 if not scaled else min(0.03, max(0.01, 40 / steps)) if slow else 0.03
        plan = self._plan(
            steps=steps,
            batch_size=batch_size,
            lr=self.lr or lr,
            scale_lr=self.scale_lr or (scale_lr if diagonal else 0.005),
            samples=self.samples or (4 if self.covariance == "full" else 1),
            metric=_metric(target, start, scaled),
            local=self.local and self.covariance != "full" and isinstance(model, ModuleModel),
        )
        posterior, losses = fit_guide(model, target.prior, tasks, start, plan)
        return posterior, plan, losses, still_rising(losses, by=0.85 if slow else 0.5)

    def _fit_small(self, target: Target) -> tuple[Gaussian, Plan, Tensor, tuple[str, ...]]:
        """Steps are in the Laplace approximation's sds, which makes them blind to the units of the data."""
        mode, found = target.mode()
        laplace = sharpened(target, target.layout.unflatten(mode), "full")[0] if found else None
        starts = [
            self._start(target, self.start if self.start and self.start != "mode" else "previous")
        ]
        if laplace and self.start in (None, "mode"):
            at_mode = (
                laplace
                if self.covariance == "full"
                else Gaussian.from_diagonal(laplace.loc, laplace.precision_diagonal())
            )
            starts = [at_mode] if self.start else [at_mode, *starts]
        posterior = max(
            starts, key=lambda start: estimate_elbo(target, start)
        )  # a funnel's mode is a poor start
        from_mode = self.start in (None, "mode") and posterior is starts[0]
        batch_size = self.batch_size or 16 * BATCH_SIZE
        plan = self._plan(
            steps=count_steps(target.tasks, batch_size, self.epochs, usual=10, least=200),
            batch_size=batch_size,
            lr=self.lr or 0.05,
            scale_lr=self.scale_lr or (0.04 if self.covariance == "diagonal" else 0.02),
            samples=self.samples or 64,
            metric=laplace if laplace and from_mode else _metric(target, posterior, scaled=True),
        )
        losses = []
        for _ in range(1 if self.epochs else _MOST_ROUNDS):
            posterior, trace = fit_guide(target.model, target.prior, target.tasks, posterior, plan)
            losses.append(trace)
            polished = (
                from_mode or self.epochs or len(losses) > 1
            )  # from afar, the first round only gets near
            if not (unsettled := unsettled_sites(target, posterior)) and polished:
                return posterior, plan, torch.cat(losses), ()
            # Only a full covariance knows the correlations along which the mean has to move.
            knows = self.covariance == "diagonal" and (from_mode or self.start is not None)
            plan = replace(plan, metric=laplace if laplace and knows else posterior)
        warning = f"VCL has not converged: the ELBO's gradient is not zero in {', '.join(unsettled)}; raise epochs"
        return posterior, plan, torch.cat(losses), (warning,)

    def _fit_own_guide(self, target: Target) -> tuple[Gaussian, Plan, Tensor, tuple[str, ...]]:
        assert self.guide is not None
        if len(target.tasks) > 1:
            raise InputError(
                'an own guide takes one head at a time; give the coreset a size and refine="head"'
            )
        batch_size, lr = self.batch_size or BATCH_SIZE, self.lr or 0.02
        steps = count_steps(target.tasks, batch_size, self.epochs, usual=30, least=1500)
        plan = self._plan(steps, batch_size, lr, lr, self.samples or 1, target.prior)
        full = self.covariance == "full"
        posterior, losses = fit_own_guide(
            target.model, target.prior, target.tasks[0], self.guide, plan, full
        )
        return posterior, plan, losses, still_rising(losses)

    def _plan(self, *settings: Any, **named: Any) -> Plan:
        return replace(
            Plan(*settings, **named), kl_weight=self.kl_weight, anneal=self.anneal, beta2=self.beta2
        )

    def _usual_start(self, target: Target) -> str:
        """A new head needs spare units, which the last posterior has switched off; fresh means revive them."""
        if self.covariance == "kronecker":
            return "mode"
        grows = (
            isinstance(target.model, ModuleModel)
            and target.model.has_heads
            and target.new
            and len(target.tasks) == 1
        )
        return "fresh" if grows and self.covariance == "diagonal" else "previous"

    def _start(self, target: Target, kind: str) -> Gaussian:
        layout, prior = target.layout, target.prior
        if kind == "mode":
            size, steps = self.batch_size or BATCH_SIZE, 500  # a rough mode will do
            rough = Descent(
                batch_size=size,
                epochs=math.ceil(steps / math.ceil(count_rows(target.tasks) / size)),
            )
            return sharpened(target, rough.find_mode(target)[0], self.covariance)[0]
        point = layout.unflatten(target.initial())
        new = target.new
        if kind == "fresh":
            point, new = (
                {name: 0.1 * torch.randn_like(value) for name, value in point.items()},
                list(layout),
            )
        elif kind == "previous-means":
            new = list(layout)
        elif kind == "maximum-likelihood" and new:
            fitted = Descent(batch_size=self.batch_size).descend(target, with_prior=False)
            point |= {name: fitted[name] for name in new}
        carried = _diagonals(target)
        raised = {
            name: (1 / self.initial_variance - carried[name]).clamp_min(0) * (name in new)
            for name in layout
        }
        if self.covariance == "diagonal":
            return Gaussian.from_diagonal(
                point, {name: carried[name] + raised[name] for name in layout}
            )
        extra = torch.diag(layout.flatten(raised))
        return Gaussian(
            point,
            (Block(tuple(layout), Full(prior.dense_precision(layout).to(extra.device) + extra)),),
        )


def _diagonals(target: Target) -> Sites:
    """The carried precision's diagonal, and zeros for the sites under declared priors."""
    zeros = target.layout.unflatten(torch.zeros_like(target.initial()))
    return zeros | target.prior.precision_diagonal()


def _metric(target: Target, start: Gaussian, scaled: bool) -> Gaussian:
    """Steps in the prior's sds, though never wider than 1; or else in the parameters' own units."""
    precision = {name: (value * scaled).clamp_min(1) for name, value in _diagonals(target).items()}
    return Gaussian.from_diagonal(start.loc, precision)
