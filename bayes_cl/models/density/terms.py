"""The model's own part of a density, and its derivatives by torch's autograd."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from bayes_cl.errors import InputError
from bayes_cl.models.base import Model, one_draw, require_dense
from bayes_cl.models.density import differences
from bayes_cl.models.density.engine import TORCH, Expansion
from bayes_cl.models.density.quadratic import Quadratic
from bayes_cl.models.programs.call import PLACES
from bayes_cl.posteriors import Block, Diagonal, Full, Layout, Sites
from bayes_cl.task import Step, Task, count_rows

SAMPLED = "latents of the rows"  # a last site for all of them, if a sampler holds them

Term = Callable[[Sites], Tensor]  # θ → (S,)


@dataclass(frozen=True, eq=False)
class Terms:
    """Σ shareₛ · log p(site s | its parents) + Σ wₙ · log p(rowₙ | θ), over flat vectors.

    A program has a subclass for its engine, which it names in `Model.terms`.

    Attributes:
        shares: the power of each declared prior that counts.
        with_rows: False leaves the second sum out.
    """

    model: Model
    layout: Layout
    tasks: Sequence[Task]
    shares: Mapping[str, float]
    with_rows: bool = True

    @staticmethod
    def of(
        model: Model, layout: Layout, tasks: Sequence[Task], shares: Mapping[str, float]
    ) -> Terms:
        return (model.terms or Terms)(model, layout, tasks, shares)

    @cached_property
    def priors(self) -> Terms:
        if not self.shares:  # nothing is left, and no engine need be entered
            return Terms(self.model, self.layout, self.tasks, {}, with_rows=False)
        return replace(self, with_rows=False)

    @cached_property
    def likelihood(self) -> Terms:
        return replace(self, shares={}) if self.shares else self

    @cached_property
    def counted(self) -> list[Task]:
        """The rows that have weight. The others may be impossible, and 0 · −∞ is no number."""
        tasks = (
            task if task.weights is None or task.weights.all() else task[task.weights != 0]
            for task in (self.tasks if self.with_rows else ())
        )
        return [task for task in tasks if len(task)]

    @cached_property
    def integrates(self) -> bool:
        """Whether some rows' own latents are integrated out by quadrature."""
        left_to_others = self.model.has_guide or SAMPLED in self.layout
        return not left_to_others and bool(self.model.schema(self.counted).local)

    @property
    def compiles(self) -> bool:
        """Whether `run` can take a whole loop into the model's engine. Torch needs none."""
        return False

    def run(
        self, loop: Callable[..., Any], known: Quadratic | None, *arguments: Any, width: int | None
    ) -> Any:
        """`loop(log_density, *arguments)`, compiled, for the sum of these terms and `known`.

        Args:
            width: the draws or directions of each evaluation. None if these go on for long.
        """
        raise NotImplementedError

    def value(self, flat: Tensor) -> Tensor:
        """(S, size) → (S,)."""
        theta = self.layout.unflatten(flat)
        return sum((term(theta) for term in self._each(len(flat))), flat.new_zeros(len(flat)))

    @torch.enable_grad()
    def value_and_grad(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """(S,) and (S, size), in memory that does not grow with the rows."""
        flat = flat.detach().requires_grad_()
        value = flat.new_zeros(len(flat))
        gradient = torch.zeros_like(flat)
        for term in self._each(len(flat)):
            part = term(self.layout.unflatten(flat))
            value += part.detach()
            if part.requires_grad:
                gradient += torch.autograd.grad(part.sum(), flat)[0]
        return value, gradient

    def on_minibatch(self, step: Step, at: Tensor) -> Tensor:
        """An unbiased estimate of the value at a point (size,)."""
        theta = one_draw(self.layout.unflatten(at))
        terms = [weight * self.model.total_log_likelihood(theta, batch) for batch, weight in step]
        terms += [term(theta) for term in self._priors()]
        return sum(terms[1:], terms[0]).sum()

    @torch.enable_grad()
    def descent(self, step: Step, at: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """Minus `on_minibatch`, and its gradients in the point and in the model's `free_points`."""
        at = at.detach().requires_grad_()
        loss = -self.on_minibatch(step, at)
        moved = [at, *self.model.free_points]
        return loss.detach(), torch.autograd.grad(loss, moved, materialize_grads=True)

    def expand(self, at: Tensor) -> Expansion:
        if (stand_in := self._full_stand_in(at)) is None:
            return self._expanded(at)
        value, gradient = (part[0] for part in self.value_and_grad(at[None]))
        return Expansion(value.double(), gradient.double(), stand_in)

    def precision(self, at: Tensor) -> Tensor:
        """Minus the Hessian at a point (size,), or the model's stand-in for it, in float64."""
        stand_in = self._full_stand_in(at)
        return self._expanded(at).precision if stand_in is None else stand_in

    def row_curvature(self, at: Tensor, structure: str) -> list[Block]:
        """The rows' part of `precision`, in this structure."""
        if blocks := self._stand_in(self.layout.unflatten(at), structure):
            return blocks
        if structure == "kronecker":
            raise InputError(
                'covariance="kronecker" needs the layers of a module; use "diagonal" or "full"'
            )
        matrix = self.likelihood.precision(at)
        precision = Full(matrix) if structure == "full" else Diagonal(matrix.diagonal())
        return [Block(tuple(self.layout), precision)]

    @torch.enable_grad()
    def curvature_slope(self, at: Tensor, directions: Tensor) -> Tensor:
        """As in `LogDensity`. Each direction has a copy of the point, so three passes serve all."""
        if self.integrates:
            return differences.curvature_slope(TORCH, self._gradient, at, directions).double()
        directions = directions.to(at)
        points = at.detach().expand_as(directions).clone().requires_grad_()
        slope = torch.zeros_like(at, dtype=torch.float64)
        for term in self._each(4 * len(points)):
            along = term(self.layout.unflatten(points))
            for order in range(3):
                if not along.requires_grad:
                    break
                [gradients] = torch.autograd.grad(
                    along.sum(), points, create_graph=order < 2, materialize_grads=True
                )
                along = gradients * directions
            else:
                slope += gradients.detach().double().sum(0)
        return slope

    def _expanded(self, at: Tensor) -> Expansion:
        zeros = torch.zeros_like(at, dtype=torch.float64)
        total = Expansion(zeros[0], zeros, torch.diag(zeros))
        for term in self._each(64):
            total = Expansion(*map(torch.add, total, expansion(term, self.layout.unflatten(at))))
        return total

    def _full_stand_in(self, at: Tensor) -> Tensor | None:
        """`precision`, unless it is the Hessian that automatic differentiation gives."""
        require_dense(len(at))
        if blocks := self._stand_in(self.layout.unflatten(at), "full"):
            by_rows = blocks[0].precision.dense()
        elif self.integrates:
            rows = count_rows(self.counted)
            by_rows = differences.minus_hessian(self.likelihood._gradient, at, rows)
        else:
            return None
        return self.priors.precision(at) + by_rows

    def _gradient(self, flat: Tensor) -> Tensor:
        return self.value_and_grad(flat)[1]

    def _each(self, draws: int) -> Iterator[Term]:
        yield from self._priors()
        yield from self._rows(draws)

    def _priors(self) -> Iterator[Term]:
        def term(share: float, theta: Sites) -> Tensor:
            sites = [name for name in self.shares if self.shares[name] == share]
            return share * self.model.log_prior(theta, self.tasks, sites)

        return (partial(term, share) for share in dict.fromkeys(self.shares.values()) if share)

    def _rows(self, draws: int) -> Iterator[Term]:
        for task in self.counted:
            for batch in task.batches(self.model.chunk_size(draws)):
                sampled = SAMPLED in self.layout and self.model.schema([batch]).local
                yield partial(
                    self._joint if sampled else self.model.total_log_likelihood, task=batch
                )

    def _joint(self, theta: Sites, task: Task) -> Tensor:
        z = theta[SAMPLED][:, task.rows[PLACES]]
        return self.model.row_joint(theta, task)(z[None])[0].sum(1)

    def _stand_in(self, point: Sites, structure: str) -> list[Block] | None:
        if not self.counted:
            return None
        growth = self.model.growth
        blocks = self.model.curvature(growth.join(point), self.counted, structure)
        return blocks and [growth.split_block(block, self.layout) for block in blocks]


@torch.enable_grad()
def expansion(log_density: Term, point: Sites) -> Expansion:
    """From one run of the function. `torch.func` would be slower, and take seconds to load."""
    layout = Layout({name: value.shape for name, value in point.items()})
    require_dense(layout.size)
    flat = layout.flatten(point).detach().requires_grad_()

    def slope(of: Tensor, along: Tensor | None = None) -> Tensor:
        """Only the first derivative has a graph, through which each row of the second goes."""
        if not of.requires_grad:
            return torch.zeros_like(flat)
        graph = {"retain_graph": True, "create_graph": along is None}
        [found] = torch.autograd.grad(of, flat, along, allow_unused=True, **graph)
        return torch.zeros_like(flat) if found is None else found

    value = log_density(layout.unflatten(flat[None])).sum()
    gradient = slope(value)
    row, identity = partial(slope, gradient), TORCH.identity(flat)
    try:
        hessian = torch.vmap(row, chunk_size=64)(identity)
    except RuntimeError:  # some operation's derivative cannot be batched
        hessian = torch.stack([row(one) for one in identity])
    return Expansion(value.detach().double(), gradient.detach().double(), -hessian.double())
