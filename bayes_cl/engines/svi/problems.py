"""One variational update as a Pyro model and guide, fitted by `pyro.infer.SVI`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any, cast

import pyro
import torch
from pyro import poutine
from pyro.infer import SVI
from torch import Tensor

from bayes_cl.engines.svi import guides
from bayes_cl.engines.svi.loop import FusedAdam, isolated, run
from bayes_cl.engines.svi.plan import Plan
from bayes_cl.models.base import Model
from bayes_cl.models.networks.chain import NoisyChain
from bayes_cl.models.networks.layers import Hook
from bayes_cl.posteriors import Gaussian, Sites
from bayes_cl.task import Step, Task, minibatches

if TYPE_CHECKING:
    from bayes_cl.models.networks.module import ModuleModel


class Problem:
    """The ELBO  Σₙ E_q log p(yₙ | θ) − kl_weight · KL(q ‖ prior),  with `plan.samples` draws a step.

    `model` and `guide` are ordinary Pyro programs, which `TraceMeanField_ELBO` also takes;
    it then gives `samples` times the loss.
    """

    def __init__(
        self, source: Model, prior: Gaussian, tasks: Sequence[Task], start: Gaussian, plan: Plan
    ) -> None:
        self.source, self.tasks, self.plan = source, tasks, plan
        self.factors = guides.factors(prior, start, plan.metric, 1 if plan.local else plan.samples)
        self.declared = [site for site in start.loc if site not in prior.loc]

    def guide(self, step: Step) -> None:
        for factor in self.factors:
            pyro.sample(factor.name, factor.refresh())

    def model(self, step: Step) -> None:
        theta: Sites = {}
        for factor in self.factors:
            theta |= factor.layout.unflatten(pyro.sample(factor.name, factor.prior))
        if self.declared:
            pyro.factor(
                "declared prior",
                self.plan.kl_weight * self.source.log_prior(theta, self.tasks, self.declared),
            )
        for index, (batch, weight) in enumerate(step):
            pyro.factor(f"task {index}", weight * self.source.log_likelihood(theta, batch).sum(-1))

    def loss(
        self, model: Callable[[Step], None], guide: Callable[[Step], None], step: Step
    ) -> Tensor:
        """`TraceMeanField_ELBO`, less the log densities of the latent sites, which it computes and discards."""
        with _Tally(self.plan.kl_weight, self.plan.local) as tally:
            guide(step)
            model(step)
        return sum(tally.terms[1:], tally.terms[0])

    def loss_and_grads(
        self, model: Callable[[Step], None], guide: Callable[[Step], None], step: Step
    ) -> Tensor:
        loss = self.loss(model, guide, step)
        loss.backward()
        return loss.detach()

    def fit(self) -> tuple[Gaussian, Tensor]:
        """The fitted guide, and each step's loss."""
        rates = {
            offset: self.plan.lr if name == "loc" else self.plan.scale_lr
            for factor in self.factors
            for name, offset in factor.offsets.items()
        }
        svi = SVI(
            self.model,
            self.guide,
            FusedAdam(rates.__getitem__, self.plan),
            self.loss,
            self.loss_and_grads,
        )
        with isolated():
            losses = run(svi, minibatches(self.tasks, self.plan.batch_size), self.plan.steps)
            result = Gaussian()
            for factor in self.factors:
                result |= factor.refresh().gaussian()
        return result, losses


class _Tally(poutine.messenger.Messenger):
    """Replays the guide's draws in the model, and gathers the terms of the loss, without building traces."""

    def __init__(self, kl_weight: float, local: bool) -> None:
        self.kl_weight, self.local = kl_weight, local
        self.drawn: dict[str, Any] = {}
        self.terms: list[Tensor] = []

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        msg["stop"] = True
        if msg["is_observed"]:
            self.terms.append(-msg["fn"].log_factor.mean())
        elif guide := self.drawn.get(msg["name"]):
            msg["value"] = guide["value"]
            self.terms.append(self.kl_weight * guide["fn"].divergence())
        else:
            self.drawn[msg["name"]] = msg
            if self.local:  # the layers draw for themselves
                msg["value"] = msg["fn"].loc


class LocalProblem(Problem):
    """The same ELBO for a module, with layers' noise drawn for each row at their outputs."""

    source: ModuleModel

    def __init__(
        self, source: Model, prior: Gaussian, tasks: Sequence[Task], start: Gaussian, plan: Plan
    ) -> None:
        super().__init__(source, prior, tasks, start, plan)
        self.layers = self.source.layers(tasks)

    def model(self, step: Step) -> None:
        point: Sites = {}
        hooks: dict[str, Hook] = {}
        for factor in self.factors:
            pyro.sample(factor.name, factor.prior)
            values, noises = factor.localise(self.layers)
            point, hooks = point | values, hooks | noises
        for index, (batch, weight) in enumerate(step):
            if self.plan.samples > 1:
                batch = batch[torch.arange(len(batch)).repeat(self.plan.samples)]
            outputs = self.source.forward(point, batch.x, batch.head, hooks)
            log_likelihood = self.source.likelihood.log_prob(outputs, point, batch.y).sum()
            pyro.factor(f"task {index}", weight / self.plan.samples * log_likelihood)


class ChainProblem(LocalProblem):
    """The same model, guide and loss for a mean field over a chain of dense layers, with the gradient by hand.

    A step is then little more than its matrix products, in buffers that stay in the processor's cache.
    """

    def __init__(
        self, source: Model, prior: Gaussian, tasks: Sequence[Task], start: Gaussian, plan: Plan
    ) -> None:
        super().__init__(source, prior, tasks, start, plan)
        self.field = cast(guides.MeanField, self.factors[0])
        self.moments, self.gradients = (
            self.field.origin.new_zeros(2, self.field.layout.size) for _ in range(2)
        )
        self.loc, self.variance, self.by_loc, self.by_variance = *self.moments, *self.gradients
        self.pull, self.kl_weight = torch.zeros_like(self.loc), self.loc.new_tensor(plan.kl_weight)
        # The KL's value, unlike its gradient, only goes into the trace, and is renewed about a hundred times in a fit.
        self.due = cycle([True] + [False] * (plan.steps // 100))
        self.adds = (
            len(tasks) > 1 or source.layout(tasks).size < self.field.layout.size
        )  # or one chain fills all
        self.chains = [
            NoisyChain(
                self.source.chain(task) or (),
                self.field.layout,
                self.moments,
                self.gradients,
                plan.samples,
            )
            for task in tasks
        ]

    def loss_and_grads(
        self, model: Callable[[Step], None], guide: Callable[[Step], None], step: Step
    ) -> Tensor:
        field = self.field
        shift, log_ratio = field.param("loc"), field.param("log_variance")
        with torch.inference_mode():
            field.write_moments(shift, log_ratio, self.loc, self.variance, self.pull)
            if next(self.due):
                self.penalty = self.kl_weight * field.divergence_at(
                    shift, log_ratio, self.variance, self.pull
                )
            loss = self.penalty - self.differentiate(step)
            gradients = field.to_offsets(
                self.by_loc, self.by_variance, self.variance, self.pull, self.kl_weight
            )
        shift.grad, log_ratio.grad = gradients
        return loss

    def differentiate(self, step: Step) -> Tensor:
        """The expected log-likelihood. Its negative's gradient in `moments` is written to `gradients`."""
        if self.adds:
            self.gradients.zero_()
        terms = []
        for chain, (batch, weight) in zip(self.chains, step, strict=True):
            log_likelihood, score = self.source.likelihood.score(chain.forward(batch.x), batch.y)
            terms.append(log_likelihood * (weight / self.plan.samples))
            chain.backward(score.mul_(-weight / self.plan.samples), self.adds)
        return sum(terms[1:], terms[0])
