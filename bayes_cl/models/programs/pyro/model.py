"""A user's unmodified Pyro program as a model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.func import grad, vmap

from bayes_cl.models.base import Moments, count_draws, one_draw
from bayes_cl.models.programs.program import Program
from bayes_cl.models.programs.pyro.trace import Run, check, survey, unwrapped
from bayes_cl.models.programs.structure import Structure
from bayes_cl.posteriors import Sites
from bayes_cl.task import Head, Task


def from_pyro(fn: Callable[..., Any], device: str | torch.device = "cpu") -> PyroProgram:
    """A model from `fn(x, y=None)`, in which the site given `obs=y` is the likelihood.

    If `fn` has an argument `head`, it receives the task's head and may declare new sites for it.
    The work is done in the wider of the data's dtype and the priors', where the program allows.
    The data go to `device`, where the program must make its own tensors.
    """
    return PyroProgram(fn, device)


class PyroProgram(Program):
    def __init__(self, fn: Callable[..., Any], device: str | torch.device) -> None:
        super().__init__(fn)
        self.device = torch.device(device)

    def __call__(self, x: Tensor, y: Tensor | None = None, head: Head = None) -> Any:
        return self.run(x, y, head)

    def log_prior(self, theta: Sites, tasks: Sequence[Task], sites: Collection[str]) -> Tensor:
        densities = self._for_sites(Run.log_priors, theta, tasks)
        return sum((densities[name] for name in sites), torch.zeros(()))

    def log_likelihood(self, theta: Sites, task: Task) -> Tensor:
        return self._map(Run.log_likelihood, theta, task)

    def moments(self, theta: Sites, task: Task) -> Moments:
        return Moments(*self._map(lambda run: _moments(run.observation()), theta, task))

    def simulate(self, theta: Sites, task: Task) -> Tensor:
        return self._map(lambda run: run.observation().sample(), theta, task)

    def constrain(self, theta: Sites, tasks: Sequence[Task]) -> Sites:
        return self._for_sites(Run.values, theta, tasks)

    def describe(self) -> dict[str, Any]:
        return {"kind": "pyro"}

    def _survey(self, template: Task) -> Structure:
        return survey(self, template)

    def _check(self, task: Task) -> None:
        check(self, self.structure(task), task)

    def _complete(self, given: Sites, template: Task, count: int) -> Sites:
        # Sites without parents are drawn all at once, since vmap cannot run samplers such as the Cauchy's.
        structure = self.structure(template)
        run = Run({name: value[0] for name, value in given.items()}, structure.dtype).of(
            self, template
        )
        roots = [name for name in run.latent if name not in given and name not in structure.parents]
        drawn = {name: run.draw(run.latent[name], count) for name in roots}
        return self._map(lambda run: run.point, given | drawn, template, count)

    def _squared_scores(self, point: Sites, batch: Task) -> Sites:
        def score(point: Sites, x: Tensor, y: Tensor) -> Tensor:
            return self.log_likelihood(one_draw(point), Task(x[None], y[None], batch.head)).sum()

        scores = vmap(grad(score), (None, 0, 0))(point, batch.x, batch.y)
        return {name: value.square().sum(0) for name, value in scores.items()}

    def _for_sites(
        self, read: Callable[[Run], Sites], theta: Sites, tasks: Sequence[Task]
    ) -> Sites:
        """What does not depend on the data, from one run for each head."""
        result: Sites = {}
        for template in self.templates(tasks):
            result |= self._map(read, theta, template)
        return result

    def _map(
        self, read: Callable[[Run], Any], theta: Sites, task: Task, count: int | None = None
    ) -> Any:
        """`read` of one run for each draw, stacked. Sites missing from `theta` are drawn from their priors."""
        structure = self.structure(task)
        count = count or count_draws(theta)
        theta = {name: value for name, value in theta.items() if name in structure.layout}

        def once(point: Sites, _: Tensor | None = None) -> Any:
            return read(Run(point, structure.dtype).of(self, task))

        if count > 1:
            try:
                return vmap(once, randomness="different")(theta, torch.empty(count))
            except RuntimeError:
                pass  # the program branches on a latent value, or uses an operation with no batching rule
        results = [
            once({name: value[index] for name, value in theta.items()}) for index in range(count)
        ]
        return torch.utils._pytree.tree_map(lambda *parts: torch.stack(parts), *results)


def _moments(observation: dist.Distribution) -> tuple[Tensor, ...]:
    base = unwrapped(observation)
    shape = observation.batch_shape + observation.event_shape
    if isinstance(base, torch.distributions.Categorical):
        probs = base.probs.expand(*shape, -1)
        return probs, probs * (1 - probs), probs
    if isinstance(base, torch.distributions.Bernoulli):
        yes, no = base.logits.sigmoid().expand(shape), (-base.logits).sigmoid().expand(shape)
        return yes, yes * no, torch.stack([no, yes], -1)
    try:
        return observation.mean.expand(shape), observation.variance.expand(shape)
    except NotImplementedError:
        draws = observation.sample((32,))
        return draws.mean(0), draws.var(0)
