"""Variational continual learning (Nguyen et al., 2018).

    q_t = argmax_q  Σₙ E_q log p(yₙ | xₙ, θ) − kl_weight · KL(q ‖ q_{t-1})

`engines.svi.reference` is that definition in Pyro. This folder decides where a fit starts, in which
units it steps, and when it has converged.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from bayes_cl.engines.svi import Fit, Plan, fit_guide
from bayes_cl.engines.svi.sites import INITIAL_VARIANCE
from bayes_cl.engines.svi.stock import fit_own_guide, fit_reference
from bayes_cl.engines.target import Target
from bayes_cl.errors import (
    InputError,
    require_below_one,
    require_choice,
    require_count,
    require_positive,
)
from bayes_cl.models import Model
from bayes_cl.models.base import SMALL, require_dense
from bayes_cl.pasts.carried import discounted
from bayes_cl.posteriors import Gaussian, Posterior
from bayes_cl.schemes.base import Info, Traits, reproducible, require_forgetting, require_unweighted
from bayes_cl.schemes.shared.descent import (
    count_steps,
    is_regression,
    more_epochs,
    rows_a_step,
    share_of_work,
)
from bayes_cl.schemes.shared.gaussians import COVARIANCES, hierarchy_warnings, sharpened
from bayes_cl.schemes.vcl.convergence import (
    LEAST_JUDGED,
    estimate_elbo,
    not_converged,
    still_rising,
    unsettled_sites,
)
from bayes_cl.schemes.vcl.groups import marginals
from bayes_cl.schemes.vcl.schedules import SCHEDULES, Schedule, adjusted
from bayes_cl.schemes.vcl.starts import STARTS, prior_metric, starting_guide
from bayes_cl.schemes.vcl.underfitting import TEMPERED, ignores_rows
from bayes_cl.task import Task

_MOST_ROUNDS = 5
_REPORTED = ("batch_size", "lr", "scale_lr", "anneal", "samples", "local")


@dataclass(frozen=True, kw_only=True)
class VCL:
    """Minimise KL(q ‖ target) by SVI. Settings that are left out suit the model and the data.

    Attributes:
        covariance: "diagonal" (mean field), "kronecker" (a matrix normal a layer) or "full".
        epochs: passes over each task.
        batch_size: rows in a step.
        lr: Adam's rate for the means, in sds of the prior (see `precondition`); and for a
            program's point estimates, in their own units.
        scale_lr: Adam's rate for the log-variances.
        anneal: let both rates fall to zero over the second half of the steps.
        beta2: Adam's memory of squared gradients.
        samples: draws in a step.
        kl_weight: tempering. Below 1 the data count for more than Bayes' rule gives them. Left
            out, it is 1, unless a network's mean field would then ignore a task of few rows.
        start: "previous" (the last posterior), "previous-means" (with its wide variances made
            small again), "maximum-likelihood" (as "previous", but new sites start from a plain
            fit), "fresh" (small random means) or "mode" (the Laplace approximation).
        initial_variance: the variance at which new or fresh sites start.
        precondition: scale each mean's steps by its prior sd, so that noise cannot shake a
            settled weight.
        local: local reparameterisation in linear and convolutional layers.
        guide: your own Pyro guide `guide(x, y)`, or a function of `model` that makes one, such as
            an autoguide class. Its moments, in the structure of `covariance`, are the posterior.
        forgetting: γ in (0, 1]; each update starts from q^γ · p₀^(1−γ).
        reference: train the textbook model and mean-field guide with `TraceMeanField_ELBO`, and
            take no fast path: no preconditioning and no local reparameterisation.
    """

    covariance: str = "diagonal"
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    scale_lr: float | None = None
    anneal: bool = True
    beta2: float = 0.99
    samples: int | None = None
    kl_weight: float | None = None
    start: str | None = None
    initial_variance: float = INITIAL_VARIANCE
    precondition: bool = True
    local: bool = True
    guide: Callable[..., Any] | None = None
    forgetting: float = 1.0
    reference: bool = False

    def __post_init__(self) -> None:
        require_choice("covariance", self.covariance, *COVARIANCES)
        require_choice("start", self.start, None, *STARTS)
        require_count(epochs=self.epochs, batch_size=self.batch_size, samples=self.samples)
        require_positive(lr=self.lr, scale_lr=self.scale_lr, kl_weight=self.kl_weight)
        require_positive(initial_variance=self.initial_variance)
        require_forgetting(self.forgetting)
        require_below_one(beta2=self.beta2)
        if self.covariance == "kronecker" and (self.guide or self.start not in (None, "mode")):
            raise InputError('covariance="kronecker" has its own guide, which starts at the mode')
        if self.reference and (self.guide or self.covariance != "diagonal"):
            raise InputError(
                "reference=True has a mean-field guide: leave out guide and covariance"
            )

    @property
    def traits(self) -> Traits:
        return Traits(
            forgetting=self.forgetting,
            takes_weights=not (self.reference or self.guide or self.covariance == "kronecker"),
            aims_at_posterior=self.kl_weight in (None, 1),
            trains_points=True,
            idle_options=self.idle_options,
        )

    @reproducible
    def update(
        self, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int
    ) -> tuple[Gaussian, Info]:
        prior = discounted(model, prior, tasks, self.forgetting)
        target = Target(model, prior, tasks)
        if self.covariance == "full":
            require_dense(target.layout.size)
        if self.covariance == "kronecker":
            model.require_layers('VCL: covariance="kronecker"', tasks)
        if self.start == "fresh" and _keeps_weights(model):
            raise InputError('start="fresh" would throw away what prior_mean="weights" keeps')
        plain = self.covariance == "diagonal" and not (self.guide or self.reference)
        groups = marginals(self._tempered(target)) if plain else None
        if groups and self.start in (None, "mode"):
            fit = self._fit_groups(target, groups.start)
        else:
            fit = self._fit(target)
        may_temper = plain and self.kl_weight is None and _has_hidden_layers(target)
        is_cut_short = self.epochs and fit.warnings  # then the steps are at fault, and not the KL
        if may_temper and not is_cut_short and ignores_rows(target, fit.posterior):
            fit = replace(self, kl_weight=TEMPERED)._fit(target)
        kl_weight = fit.plan.kl_weight
        advice = more_epochs("VCL", tasks, fit.plan.batch_size, len(fit.losses))
        unfinished = tuple(fault.advising(advice) for fault in fit.warnings)
        tail = fit.losses[-max(1, len(fit.losses) // 20) :]
        how = "with the moments of your guide" if self.guide else "that maximises the ELBO"
        return fit.posterior, Info(
            f"{self.covariance} Gaussian {how}",
            evidence=-float(tail.mean()),
            evidence_kind="ELBO" if kl_weight == 1 else "tempered ELBO",
            details={
                "covariance": self.covariance,
                "path": fit.path,
                "kl_weight": kl_weight,
                "forgetting": self.forgetting,
                "steps": len(fit.losses),
                **{name: getattr(fit.plan, name) for name in _REPORTED},
                "elbo_trace": [-float(part.mean()) for part in fit.losses.chunk(20)],
            },
            warnings=unfinished + hierarchy_warnings(model, tasks, self.covariance),
            check=groups.check(fit.posterior) if groups else None,
        )

    def idle_options(self, model: Model, tasks: Sequence[Task]) -> dict[str, str]:
        if self.guide:
            options = ("start", "initial_variance", "scale_lr")
            return dict.fromkeys(options, "your guide starts itself, and has one rate")
        idle = {}
        if self.start == "mode" or self.covariance == "kronecker":
            idle["initial_variance"] = "the variances start at the Laplace approximation's"
        if model.is_small(tasks) and self.covariance != "kronecker" and not self.reference:
            idle["precondition"] = "a model this small always steps in its own sds"
        return idle

    def _fit(self, target: Target) -> Fit:
        if self.reference or self.guide:
            require_unweighted("VCL with reference= or guide=", target.tasks)
        if self.reference:
            return self._fit_reference(target)
        if self.guide:
            return self._fit_own_guide(target, self.guide)
        if target.model.is_small(target.tasks) and self.covariance != "kronecker":
            return self._fit_small(target)
        return self._fit_large(target)

    def _fit_reference(self, target: Target) -> Fit:
        start = self._start(target, self.start or self._default_start(target))
        plan = self._plan(target, SCHEDULES["reference"], start)
        fit = fit_reference(target.model, target.prior, target.tasks, start, plan)
        return replace(fit, warnings=still_rising(fit.losses))

    def _fit_own_guide(self, target: Target, guide: Callable[..., Any]) -> Fit:
        plan = self._plan(target, SCHEDULES["own guide"], target.prior)
        plan = replace(plan, scale_lr=plan.lr)  # its parameters cannot be told apart
        full = self.covariance == "full"
        fit = fit_own_guide(target.model, target.prior, target.tasks, guide, plan, full)
        return replace(fit, warnings=still_rising(fit.losses))

    def _fit_groups(self, target: Target, start: Gaussian) -> Fit:
        plan = self._plan(target, SCHEDULES["groups"], start)
        return fit_guide(target.model, target.prior, target.tasks, start, plan)

    def _fit_large(self, target: Target) -> Fit:
        model, tasks = target.model, target.tasks
        kind = self.start or self._default_start(target)
        start = self._start(target, kind)
        fresh = kind == "fresh"
        scaled = self.precondition and not fresh
        regression = is_regression(target)
        has_hidden_units = model.anatomy(tasks).hidden_layers
        delay_variances = self.covariance == "diagonal" and has_hidden_units and not regression
        schedule = SCHEDULES["hidden units" if delay_variances else self.covariance]
        schedule = adjusted(schedule, regression=regression, fresh=fresh, scaled=scaled)
        layers = model.anatomy(tasks).layers
        if model.is_neural and model.schema(tasks).local:
            size = target.layout.size + sum(point.numel() for point in model.free_points)
            schedule = SCHEDULES["autoencoder" if size > SMALL else "small autoencoder"]
        share = 1.0 if fresh or self.epochs else share_of_work(target)
        schedule = replace(schedule, least_steps=round(share * schedule.least_steps))
        plan = self._plan(target, schedule, prior_metric(target, start, scaled))
        if (model.network or layers) and self.covariance != "full":
            plan = replace(plan, local=self.local)
        if plan.local:
            require_unweighted("VCL with local reparameterisation", tasks)
        fit = fit_guide(model, target.prior, tasks, start, plan)
        if share < 1 and plan.steps < LEAST_JUDGED:  # brief on purpose
            return fit
        return replace(fit, warnings=still_rising(fit.losses, schedule.level_by))

    def _fit_small(self, target: Target) -> Fit:
        """Rounds of SVI until the ELBO's gradient is zero.

        Steps are in the sds of the Laplace approximation, if there is one, and so do not depend on
        the units of the data.
        """
        tempered = self._tempered(target)
        mode, found = tempered.mode()
        laplace = sharpened(tempered, target.layout.unflatten(mode), "full")[0] if found else None
        guide, at_mode = self._small_start(target, laplace)
        metric = laplace if laplace and at_mode else prior_metric(target, guide)
        schedule = SCHEDULES[f"small {self.covariance}"]
        if target.model.schema(target.tasks).local:  # each draw and row costs a quadrature
            schedule = replace(schedule, samples=32)
        plan = self._plan(target, schedule, metric)
        # Later rounds step in the guide's own sds, but a mean field lacks the correlations along
        # which its mean must move. It takes the mode's, unless the mode was a worse start.
        mode_was_worse = self.start is None and not at_mode
        later_metric = laplace if self.covariance == "diagonal" and not mode_was_worse else None
        most_rounds = 1 if self.epochs else _MOST_ROUNDS
        least_rounds = 1 if at_mode else 2  # from afar, the first round only gets near
        losses = []
        for rounds in range(1, most_rounds + 1):
            fit = fit_guide(target.model, target.prior, target.tasks, guide, plan)
            guide = fit.posterior
            losses.append(fit.losses)
            unsettled = unsettled_sites(tempered, guide)
            if not unsettled and rounds >= least_rounds:
                break
            plan = replace(plan, metric=later_metric or guide)
        return replace(fit, losses=torch.cat(losses), warnings=not_converged(unsettled))

    def _small_start(self, target: Target, laplace: Gaussian | None) -> tuple[Gaussian, bool]:
        """The guide to start from, and whether it is at the mode."""
        if self.start not in (None, "mode"):
            return self._start(target, str(self.start)), False
        previous = self._start(target, "previous")
        if laplace is None:
            return previous, False
        if self.covariance == "diagonal":
            laplace = Gaussian.from_diagonal(laplace.loc, laplace.precision_diagonal())
        elbo = partial(estimate_elbo, self._tempered(target))
        if self.start or elbo(laplace) >= elbo(previous):
            return laplace, True
        return previous, False  # as in a funnel, whose mode is a poor start

    def _plan(self, target: Target, schedule: Schedule, metric: Gaussian) -> Plan:
        """The settings that were given, and the schedule's for the others."""
        batch_size = rows_a_step(self.batch_size, target.tasks, schedule.batch_size)
        steps = count_steps(
            target.tasks, batch_size, self.epochs, schedule.epochs, schedule.least_steps
        )
        return Plan(
            steps=steps,
            batch_size=batch_size,
            lr=self.lr or schedule.lr.at(steps),
            scale_lr=self.scale_lr or schedule.scale_lr.at(steps),
            samples=self.samples or schedule.samples,
            metric=metric,
            kl_weight=self.kl_weight or 1.0,
            anneal=self.anneal,
            beta2=self.beta2,
        )

    def _default_start(self, target: Target) -> str:
        """Fresh means revive the units that the last posterior switched off, for a new head."""
        if self.covariance == "kronecker":
            return "mode"
        if _keeps_weights(target.model):
            return "previous"
        has_heads = target.model.anatomy(target.tasks).heads
        new_head = has_heads and target.new and len(target.tasks) == 1
        return "fresh" if new_head and self.covariance == "diagonal" else "previous"

    def _start(self, target: Target, kind: str) -> Gaussian:
        target = self._tempered(target) if kind == "mode" else target
        return starting_guide(target, kind, self.covariance, self.initial_variance, self.batch_size)

    def _tempered(self, target: Target) -> Target:
        """What the guide approximates. SVI itself weights the KL, not the rows."""
        return target.weighted(1 / (self.kl_weight or 1))


def _has_hidden_layers(target: Target) -> bool:
    return target.model.network is not None and target.model.anatomy(target.tasks).hidden_layers


def _keeps_weights(model: Model) -> bool:
    return model.network is not None and model.network.keeps_weights
