"""Which sites are group effects, and how their prior stays whole from task to task."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bayes_cl.models import Model, Target
from bayes_cl.schemes.laplace.marginal import Marginal
from bayes_cl.task import Task


def group_effects(model: Model, tasks: Sequence[Task]) -> list[str]:
    """The sites that lie along a plate, or whose prior depends on other sites."""
    plates = {} if model.is_neural else model.plates(tasks)
    parents = model.hyperparameters(tasks)
    return [name for name in model.layout(tasks) if plates.get(name) or name in parents]


class LinkedTarget(Target):
    """A target whose carried Gaussian has p(u | φ) itself back, in place of its expansion.

        q(φ, u) · p(u | φ) / exp(the quadratic that stands for log p(u | φ) + V(φ) in q)

    In a Gaussian the spread of u cannot depend on φ, so later rows about an old group would teach
    nothing about the groups' scale. The quotient leaves the mode and curvature of φ's marginal as
    they are in q, until there are new rows.
    """

    def __init__(self, target: Target, children: Sequence[str]) -> None:
        super().__init__(target.model, target.prior, target.tasks, [0.0] * len(target.tasks))
        self.children = children
        self.centre = self.initial()
        with torch.enable_grad():
            at = self.centre.clone().requires_grad_()
            value = self._log_link(at[None]).sum()
            self.slope = torch.autograd.grad(value, at)[0].double()
        self.level = value.detach()
        self.curvature = self._link_curvature(self.centre)
        volume = Marginal(self, children).volume(self.centre, self.precision(self.centre))
        self.slope = self.slope + volume[0]
        self.curvature = self.curvature + volume[1]
        self.powers = target.powers

    def log_prior(self, flat: Tensor) -> Tensor:
        gap = (flat - self.centre).double()
        expansion = gap @ self.slope - (gap @ self.curvature * gap).sum(-1) / 2
        return super().log_prior(flat) + self._log_link(flat) - self.level - expansion.to(flat)

    def prior_precision(self, at: Tensor) -> Tensor:
        return super().prior_precision(at) + self._link_curvature(at) - self.curvature

    def leaves_a_likelihood(self) -> bool:
        """Whether what is left of q is concave in u, as it is after Laplace's own updates."""
        places = self.layout.positions(self.children)
        carried = self.prior.dense_precision(self.layout).to(self.curvature)
        left = (1.001 * carried - self.curvature)[places][:, places]  # zero for an unseen group
        return not torch.linalg.cholesky_ex(left).info

    def _log_link(self, flat: Tensor) -> Tensor:
        return self.model.log_prior(self.layout.unflatten(flat), self.tasks, self.children)

    def _link_curvature(self, at: Tensor) -> Tensor:
        return self.model.prior_curvature(self.layout.unflatten(at), self.tasks, self.children)


def linked(target: Target, effects: Sequence[str]) -> Target:
    """The target with the priors of the carried `effects` whole, where they have parents."""
    parents = target.model.hyperparameters(target.tasks)
    children = [name for name in effects if name in parents and name not in target.new]
    if not children or target.prior.structure != "full":
        return target
    whole = LinkedTarget(target, children)
    return whole if whole.leaves_a_likelihood() else target
