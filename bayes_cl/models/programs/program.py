"""What Pyro and NumPyro programs share as models."""

from __future__ import annotations

import inspect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bayes_cl.errors import InputError
from bayes_cl.models.base import Model, one_draw
from bayes_cl.models.programs.structure import Structure
from bayes_cl.posteriors import Block, Diagonal, Gaussian, Layout, Sites
from bayes_cl.task import Head, Task


class Program(Model):
    """A function `fn(x, y=None)` or `fn(x, y=None, head=…)`, which an engine runs."""

    duties = "take any number of rows"  # what to remind the user of when the function fails

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise InputError(
                f"from_{self.describe()['kind']} needs a function fn(x, y=None), not {type(fn).__name__}"
            )
        self.fn = fn
        self.has_heads = "head" in inspect.signature(getattr(fn, "forward", fn)).parameters
        self._structures: dict[tuple, Structure] = {}

    @abstractmethod
    def _survey(self, template: Task) -> Structure:
        """What the program is like on such rows. Refuses a program that cannot be carried from task to task."""

    @abstractmethod
    def _check(self, task: Task) -> None:
        """Refuse data that the program cannot explain, or on which its prior depends."""

    @abstractmethod
    def _complete(self, given: Sites, template: Task, count: int) -> Sites:
        """Draws of all the sites of one head: those in `given`, and the others from their priors."""

    @abstractmethod
    def _squared_scores(self, point: Sites, batch: Task) -> Sites:
        """Σₙ (∂ log p(yₙ | θ) / ∂θ)², for at least the sites that the batch involves."""

    def run(self, x: Any, y: Any = None, head: Head = None) -> Any:
        if head is not None and not self.has_heads:
            raise InputError(f"unknown head {head!r}: this program has no argument named head")
        return self.fn(x, y) if head is None else self.fn(x, y, head=head)

    def prepare(self, task: Task) -> Task:
        own = task.x.dtype if task.x.is_floating_point() else task.y.dtype
        floats = (
            [torch.float64, torch.float32]
            if own == torch.float64
            else [torch.float32, torch.float64]
        )
        failure = None
        for dtype, indices in [(dtype, kept) for kept in (False, True) for dtype in floats]:
            if indices and task.x.is_floating_point():
                break
            cast = Task(
                task.x.to(self.device, torch.long if indices else dtype),
                task.y.to(self.device, dtype),
                task.head,
            )
            try:
                if self.structure(cast).dtype != dtype:
                    continue
                self._check(cast)
                return cast
            except InputError:
                raise
            except (RuntimeError, IndexError, TypeError, ValueError) as error:
                failure = failure or error
        raise InputError(
            f"the program fails on x of shape {tuple(task.x.shape)} and y of shape {tuple(task.y.shape)} "
            f"(it must {self.duties}): {failure}"
        ) from failure

    def structure(self, task: Task) -> Structure:
        first = task if type(task) is Task else task.peek(1)
        key = (
            task.head,
            first.x.shape[1:],
            first.x.dtype,
            first.y.shape[1:],
            first.y.dtype,
            first.x.device,
        )
        if key not in self._structures:
            self._structures[key] = self._survey(task.template())
        return self._structures[key]

    def templates(self, tasks: Sequence[Task]) -> list[Task]:
        """Made-up rows for each head: enough for what does not depend on the data."""
        return [
            self.structure(task).template for task in {task.head: task for task in tasks}.values()
        ]

    def layout(self, tasks: Sequence[Task]) -> Layout:
        return Layout(
            {name: shape for task in tasks for name, shape in self.structure(task).layout.items()}
        )

    def gaussian_prior(self, tasks: Sequence[Task]) -> Gaussian:
        prior = Gaussian()
        for task in tasks:
            prior |= self.structure(task).gaussian.split(prior.loc)[1]
        return prior

    def hyperparameters(self, tasks: Sequence[Task]) -> dict[str, list[str]]:
        return {
            name: parents
            for task in tasks
            for name, parents in self.structure(task).parents.items()
        }

    def sample_prior(self, given: Sites, tasks: Sequence[Task], count: int) -> Sites:
        theta = dict(given)
        for template in self.templates(tasks):
            if set(self.layout([template])) - set(theta):
                theta |= self._complete(theta, template, count)
        return theta

    def initial(self, prior: Gaussian, tasks: Sequence[Task]) -> Sites:
        declared = self.gaussian_prior(tasks)
        like = self.structure(tasks[0]).template.y
        point = {
            name: like.new_zeros(shape) for name, shape in self.layout(tasks).items()
        } | declared.loc
        for name, value in point.items():
            if name not in prior.loc or name in prior.new:
                sd = declared.variance[name].sqrt().clamp_max(1) if name in declared.loc else 1.0
                point[name] = value + 0.1 * sd * torch.randn_like(value)
            else:
                point[name] = prior.loc[name]
        return prior.loc | point

    def curvature(self, point: Sites, tasks: Sequence[Task], structure: str) -> list[Block]:
        if structure != "diagonal" or self.is_small(tasks):
            return super().curvature(point, tasks, structure)
        # Too large for a Hessian: the Fisher's diagonal, from one simulated observation for each row.
        layout = Layout({name: value.shape for name, value in point.items()})
        squares: dict[str, Tensor] = {
            name: torch.zeros_like(value) for name, value in point.items()
        }
        for batch in (
            batch for task in tasks for batch in task.batches(max(1, 2**23 // layout.size))
        ):
            y = self.simulate(one_draw(point), batch)[0].to(batch.y)
            for name, square in self._squared_scores(point, Task(batch.x, y, batch.head)).items():
                squares[name] += square
        return [Block(tuple(layout), Diagonal(layout.flatten(squares)))]
