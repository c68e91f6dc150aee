"""The fast paths in torch: the reference's ELBO over few, flat sites, by `pyro.infer.SVI`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any, ClassVar, cast

import pyro
import torch
from pyro import poutine
from pyro.distributions import TorchDistribution, constraints
from pyro.infer import SVI
from torch import Tensor

from bayes_cl.engines.svi import guides
from bayes_cl.engines.svi.loop import FusedAdam, isolated, run
from bayes_cl.engines.svi.plan import Fit, Plan
from bayes_cl.models.base import Model, NetworkModel, one_draw
from bayes_cl.models.networks.chain import NoisyChain
from bayes_cl.models.networks.layers import Hook
from bayes_cl.posteriors import Gaussian, Sites
from bayes_cl.task import Step, Task, minibatches


class Problem:
    """The ELBO  Σₙ E_q log p(yₙ | θ) − kl_weight · KL(q ‖ prior),  by `plan.samples` draws a step.

    `model` and `guide` are ordinary Pyro programs, which Pyro's own ELBOs also take;
    they then give `samples` times the loss.
    """

    path = "weight draws"

    def __init__(
        self, source: Model, prior: Gaussian, tasks: Sequence[Task], start: Gaussian, plan: Plan
    ) -> None:
        self.source = source
        self.tasks = tasks
        self.plan = plan
        self.factors = guides.factors(prior, start, plan.metric, 1 if plan.local else plan.samples)
        self.declared = [site for site in start.loc if site not in prior.loc]

    def guide(self, step: Step) -> None:
        for factor in self.factors:
            pyro.sample(factor.name, factor.refresh())
        for index, point in enumerate(self.source.free_points):
            pyro.param(f"point estimate {index}", point)

    def model(self, step: Step) -> None:
        theta: Sites = {}
        for factor in self.factors:
            theta |= factor.layout.unflatten(pyro.sample(factor.name, factor.prior))
        self.declared_prior(theta)
        for index, (batch, weight) in enumerate(step):
            log_prob = partial(self.log_likelihood, theta, batch)
            _observe(index, log_prob, batch.y, self.plan.samples, weight)

    def declared_prior(self, theta: Sites) -> None:
        if self.declared:  # only their joint density is known here
            log_prior = self.source.log_prior(theta, self.tasks, self.declared)
            pyro.factor("declared prior", self.plan.kl_weight * log_prior)

    def log_likelihood(self, theta: Sites, batch: Task, y: Tensor) -> Tensor:
        """(S, 1). Several outcomes stand side by side in `y`, and are read from the batch."""
        if len(batch.roles.outcomes) == 1:
            batch = batch.replace(rows=batch.rows | {batch.roles.outcomes[0]: y})
        return self.source.total_log_likelihood(theta, batch)[:, None]

    def loss(
        self, model: Callable[[Step], None], guide: Callable[[Step], None], step: Step
    ) -> Tensor:
        """`TraceMeanField_ELBO`, without the latent sites' densities, which it would discard."""
        with _ElboTerms(self.plan.kl_weight, self.plan.local) as elbo:
            guide(step)
            model(step)
        return sum(elbo.terms[1:], elbo.terms[0])

    def loss_and_grads(
        self, model: Callable[[Step], None], guide: Callable[[Step], None], step: Step
    ) -> Tensor:
        loss = self.loss(model, guide, step)
        loss.backward()
        return loss.detach()

    def fit(self) -> Fit:
        rates = {
            offset: self.plan.lr if name == "loc" else self.plan.scale_lr
            for factor in self.factors
            for name, offset in factor.offsets.items()
        }
        rates |= dict.fromkeys(self.source.free_points, self.plan.lr)
        adam = FusedAdam(rates.__getitem__, self.plan)
        svi = SVI(self.model, self.guide, adam, self.loss, self.loss_and_grads)
        batches = minibatches(self.tasks, self.plan.batch_size)
        with isolated():
            losses = run(lambda: svi.step(next(batches)), self.plan.steps)
            result = Gaussian()
            for factor in self.factors:
                result |= factor.refresh().gaussian()
        return Fit(result, losses, self.plan, self.path)


class _Likelihood(TorchDistribution):
    """A batch's targets under each draw, given a model's own, quicker log density of each row."""

    arg_constraints: ClassVar[dict] = {}
    support = constraints.dependent

    def __init__(self, log_prob: Callable[[Tensor], Tensor], y: Tensor, draws: int) -> None:
        super().__init__(torch.Size([draws]), y.shape, validate_args=False)
        self.log_prob_of_rows = log_prob

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log_prob_of_rows(value).sum(-1)


def _observe(
    index: int, log_prob: Callable[[Tensor], Tensor], y: Tensor, draws: int, weight: float
) -> None:
    with poutine.scale(scale=weight):
        pyro.sample(f"y {index}", _Likelihood(log_prob, y, draws), obs=y)


class _ElboTerms(poutine.messenger.Messenger):
    """Replays the guide's draws in the model and gathers the terms of the loss, with no traces."""

    def __init__(self, kl_weight: float, local: bool) -> None:
        self.kl_weight = kl_weight
        self.local = local
        self.drawn: dict[str, Any] = {}
        self.terms: list[Tensor] = []

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        msg["stop"] = True
        if msg["is_observed"]:
            self.terms.append(-msg["scale"] * msg["fn"].log_prob(msg["value"]).mean())
        elif guide := self.drawn.get(msg["name"]):
            msg["value"] = guide["value"]
            self.terms.append(self.kl_weight * guide["fn"].divergence())
        else:
            self.drawn[msg["name"]] = msg
            if self.local:  # the layers draw for themselves
                msg["value"] = msg["fn"].loc


class LocalProblem(Problem):
    """The same ELBO for a module, with layers' noise drawn for each row at their outputs."""

    path = "local reparameterisation"
    source: NetworkModel

    def __init__(
        self, source: Model, prior: Gaussian, tasks: Sequence[Task], start: Gaussian, plan: Plan
    ) -> None:
        super().__init__(source, prior, tasks, start, plan)
        self.layers = source.anatomy(tasks).layers

    def model(self, step: Step) -> None:
        point: Sites = {}
        hooks: dict[str, Hook] = {}
        for factor in self.factors:
            pyro.sample(factor.name, factor.prior)
            values, noises = factor.localise(self.layers)
            point |= values
            hooks |= noises
        self.declared_prior(one_draw(point) if self.declared else {})
        for index, (batch, weight) in enumerate(step):
            if self.plan.samples > 1:
                batch = batch[torch.arange(len(batch)).repeat(self.plan.samples)]
            log_prob = self.noisy_log_prob(point, hooks, batch)
            _observe(index, log_prob, batch.y, 1, weight / self.plan.samples)

    def noisy_log_prob(
        self, point: Sites, hooks: dict[str, Hook], batch: Task
    ) -> Callable[[Tensor], Tensor]:
        outputs = self.source.forward(point, batch.inputs, batch.head, hooks)
        return partial(self.source.likelihood.over(batch.y).log_prob, outputs, point)


class ProgramProblem(LocalProblem):
    """The same for the Bayesian modules in a program, which observes its batch itself."""

    def noisy_log_prob(
        self, point: Sites, hooks: dict[str, Hook], batch: Task
    ) -> Callable[[Tensor], Tensor]:
        return lambda y: self.source.noisy_log_likelihood(point, hooks, batch)


class ChainProblem(LocalProblem):
    """The same model, guide and loss for a mean field over dense layers, differentiated by hand.

    A step is then little more than its matrix products, in buffers that stay in the cache.
    """

    path = "dense chain"

    def __init__(
        self, source: Model, prior: Gaussian, tasks: Sequence[Task], start: Gaussian, plan: Plan
    ) -> None:
        super().__init__(source, prior, tasks, start, plan)
        self.field = cast(guides.MeanField, self.factors[0])
        self.moments = self.field.origin.new_zeros(2, self.field.layout.size)
        self.gradients = torch.zeros_like(self.moments)
        self.loc, self.variance = self.moments
        self.by_loc, self.by_variance = self.gradients
        self.kl_slope = torch.zeros_like(self.loc)
        self.kl_weight = self.loc.new_tensor(plan.kl_weight)
        # The KL's value only goes into the trace, so it is renewed about a hundred times in a fit.
        self.kl_is_due = cycle([True] + [False] * (plan.steps // 100))
        # A chain that covers every site may overwrite the gradients; others must add to them.
        self.accumulate = len(tasks) > 1 or source.layout(tasks).size < self.field.layout.size
        self.chains = [
            NoisyChain(chain, self.field.layout, self.moments, self.gradients, plan.samples)
            for chain in source.anatomy(tasks).chains
        ]

    def loss_and_grads(
        self, model: Callable[[Step], None], guide: Callable[[Step], None], step: Step
    ) -> Tensor:
        field = self.field
        shift, log_ratio = field.param("loc"), field.param("log_variance")
        with torch.inference_mode():
            field.write_moments(shift, log_ratio, self.loc, self.variance, self.kl_slope)
            if next(self.kl_is_due):
                self.weighted_kl = self.kl_weight * field.divergence_at(
                    shift, log_ratio, self.variance, self.kl_slope
                )
            loss = self.weighted_kl - self.differentiate(step)
            gradients = field.to_offsets(
                self.by_loc, self.by_variance, self.variance, self.kl_slope, self.kl_weight
            )
        shift.grad, log_ratio.grad = gradients
        return loss

    def differentiate(self, step: Step) -> Tensor:
        """The expected log-likelihood. The loss's gradient in `moments` goes to `gradients`."""
        if self.accumulate:
            self.gradients.zero_()
        terms, units = [], self.source.prior.units
        for chain, (batch, weight) in zip(self.chains, step, strict=True):
            likelihood = self.source.likelihood.over(batch.y)
            x = units.standardise(batch.x) if units.entry else batch.x
            log_likelihood, score = likelihood.score(chain.forward(x), batch.y)
            terms.append(log_likelihood * (weight / self.plan.samples))
            chain.backward(score.mul_(-weight / self.plan.samples), self.accumulate)
        return sum(terms[1:], terms[0])
