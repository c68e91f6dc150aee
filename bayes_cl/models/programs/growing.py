"""A program in which groups have arrived, seen with each grown site's new entries as a new site."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from bayes_cl.models.base import Model, Moments, count_draws
from bayes_cl.models.programs.priors import entries, jittered_start
from bayes_cl.posteriors import Block, Diagonal, Full, Gaussian, Layout, Sites
from bayes_cl.posteriors.growth import Growth
from bayes_cl.task import Task


class EntrywisePrior(Protocol):
    def log_prior_of(self, theta: Sites, tasks: Sequence[Task], chosen: Sites) -> Tensor: ...

    def prior_curvature_of(self, point: Sites, tasks: Sequence[Task], chosen: Sites) -> Tensor: ...


class Growing(Model):
    """Old entries keep their posterior. New ones have their declared prior given its parents."""

    def __init__(self, program: Any, growth: Growth) -> None:
        self.whole: Model = program
        self.prior: EntrywisePrior = program
        self.growth = growth
        self.device = program.device
        self.is_neural = program.is_neural
        self.free_points = program.free_points
        self.jax = program.jax and program.jax._replace(join=growth.join, split=growth.split_layout)

    def prepare(self, task: Task) -> Task:
        return self.whole.prepare(task)

    def describe(self) -> dict[str, Any]:
        return self.whole.describe()

    def layout(self, tasks: Sequence[Task]) -> Layout:
        return self.growth.split_layout(self.whole.layout(tasks))

    def local_sites(self, tasks: Sequence[Task]) -> Layout:
        return self.whole.local_sites(tasks)

    def row_joint(self, theta: Sites, task: Task) -> Any:
        return self.whole.row_joint(self._completed(theta, [task]), task)

    def is_small(self, tasks: Sequence[Task]) -> bool:
        return self.whole.is_small(tasks)

    def chunk_size(self, draws: int) -> int:
        return self.whole.chunk_size(draws)

    def gaussian_prior(self, tasks: Sequence[Task]) -> Gaussian:
        declared = self.whole.gaussian_prior(tasks)
        precision = self.growth.split(declared.precision_diagonal())
        return Gaussian.from_diagonal(self.growth.split(declared.loc), precision)

    def hyperparameters(self, tasks: Sequence[Task]) -> dict[str, list[str]]:
        return self.whole.hyperparameters(tasks)

    def plates(self, tasks: Sequence[Task]) -> dict[str, dict[int, str]]:
        return self.whole.plates(tasks)

    def improper_sites(self, tasks: Sequence[Task]) -> list[str]:
        return [
            part for name in self.whole.improper_sites(tasks) for part in self.growth.parts(name)
        ]

    def log_prior(self, theta: Sites, tasks: Sequence[Task], sites: Collection[str]) -> Tensor:
        return self.prior.log_prior_of(self.growth.join(theta), tasks, self._chosen(tasks, sites))

    def prior_curvature(
        self, point: Sites, tasks: Sequence[Task], sites: Collection[str]
    ) -> Tensor:
        whole = self.growth.join(point)
        matrix = self.prior.prior_curvature_of(whole, tasks, self._chosen(tasks, sites))
        places = self._places(point)
        return matrix[places][:, places]

    def sample_prior(self, given: Sites, tasks: Sequence[Task], count: int) -> Sites:
        """Site by site, so that a later one is drawn given the old entries of an earlier one."""
        theta = dict(given)
        drawn: Sites = {}
        for name in self.whole.layout(tasks):
            if missing := [part for part in self.growth.parts(name) if part not in theta]:
                if not drawn:
                    known = self.growth.join(theta)
                    drawn = self.growth.split(self.whole.sample_prior(known, tasks, count))
                theta |= {part: drawn[part] for part in missing}
                if name not in missing:
                    drawn = {}
        return theta

    def log_likelihood(self, theta: Sites, task: Task) -> Tensor:
        return self.whole.log_likelihood(self._completed(theta, [task]), task)

    def total_log_likelihood(self, theta: Sites, task: Task) -> Tensor:
        return self.whole.total_log_likelihood(self._completed(theta, [task]), task)

    def moments(self, theta: Sites, task: Task) -> Moments:
        return self.whole.moments(self._completed(theta, [task]), task)

    def simulate(self, theta: Sites, task: Task) -> Tensor:
        return self.whole.simulate(self._completed(theta, [task]), task)

    def constrain(self, theta: Sites, tasks: Sequence[Task]) -> Sites:
        return self.whole.constrain(self._completed(theta, tasks), tasks)

    def initial(self, prior: Gaussian, tasks: Sequence[Task]) -> Sites:
        like = next(iter(self.whole.initial(Gaussian(), tasks).values()))
        return jittered_start(self, prior, tasks, like)

    def curvature(self, point: Sites, tasks: Sequence[Task], structure: str) -> list[Block]:
        [(_, precision)] = self.whole.curvature(self.growth.join(point), tasks, structure)
        places = self._places(point)
        if structure == "diagonal":
            return [Block(tuple(point), Diagonal(precision.diagonal()[places]))]
        return [Block(tuple(point), Full(precision.dense()[places][:, places]))]

    def _chosen(self, tasks: Sequence[Task], sites: Collection[str]) -> Sites:
        return self.growth.join(entries(self.layout(tasks), sites))

    def _completed(self, theta: Sites, tasks: Sequence[Task]) -> Sites:
        return self.growth.join(self.sample_prior(theta, tasks, count_draws(theta)))

    def _places(self, point: Sites) -> Tensor:
        """Where each entry of the point lies in the flat vector of the joined one."""
        layout = Layout({name: value.shape for name, value in point.items()})
        return torch.argsort(self.growth.order(layout)[1])
