"""Sampling each row's own latents beside the global sites. Only the global draws are kept."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from bayes_cl.engines.nuts import Launch, Sampled
from bayes_cl.engines.target import Target
from bayes_cl.errors import InputError
from bayes_cl.models.density.terms import SAMPLED
from bayes_cl.models.programs.call import PLACES
from bayes_cl.models.programs.latents.factors import Factors

MOST_VALUES = 2000  # local ones: the mass matrix is dense


def require_few_latents(target: Target) -> None:
    model = target.model
    count = sum(len(task) * model.schema([task]).local_size for task in target.tasks)
    if count > MOST_VALUES:
        raise InputError(
            f"NUTS samples at most {MOST_VALUES:,} latents of rows, and the rows that it holds "
            f"have {count:,} in {', '.join(model.schema(target.tasks).local)}; use VCL or Laplace, "
            "or smaller tasks with keep_data=False"
        )


class JointTarget(Target):
    """p(θ, z | rows). The latents z of all the rows come last in the flat vector, row by row.

    Attributes:
        marginal: the same target with z integrated out, which tells where to start.
    """

    def __init__(self, marginal: Target) -> None:
        self.marginal = marginal
        model = marginal.model
        shapes = [(len(task), model.schema([task]).local_size) for task in marginal.tasks]
        sizes = [rows * each for rows, each in shapes]
        places = torch.arange(-sum(sizes), 0, device=model.device).split(sizes)
        tasks = [
            task.replace(rows=task[:].rows | {PLACES: own.view(shape)})
            for task, own, shape in zip(marginal.tasks, places, shapes, strict=True)
        ]
        super().__init__(model, marginal.prior, tasks)
        self.layout |= {SAMPLED: (sum(sizes),)}
        self.terms = replace(self.terms, layout=self.layout)

    def joined(self, launch: Launch) -> Launch:
        """A launch for θ, with z drawn from its factors, and a mass matrix in which z follows θ."""
        points = launch.place(launch.starts)
        drawn = [
            factors.at(torch.randn_like(factors.loc)).flatten(1)
            for factors in self._factors(points)
        ]
        step = 0.1  # in sds of θ
        centre = points.mean(0, keepdim=True)
        near = self._factors(torch.cat([centre, centre + step * launch.root.T.to(centre)]))
        loc = torch.cat([factors.loc.flatten(1) for factors in near], 1)
        blocks = [block for factors in near for block in factors.root[0]]
        root = torch.block_diag(launch.root.to(loc), *blocks)
        size = len(launch.root)
        root[size:, :size] = (loc[1:] - loc[0]).T / step
        return Launch.at(torch.cat([points, *drawn], 1), root)

    def dropped(self, sampled: Sampled) -> Sampled:
        """The draws and the mass matrix of θ alone."""
        size = self.marginal.layout.size
        rows = sampled.root[:size].double()
        root = torch.linalg.cholesky(rows @ rows.T).to(sampled.root)
        return sampled._replace(draws=sampled.draws[..., :size], root=root)

    def _factors(self, points: Tensor) -> list[Factors]:
        theta = self.marginal.layout.unflatten(points)
        tasks = (task[:] for task in self.marginal.tasks if self.model.schema([task]).local)
        return [self.model.row_joint(theta, task).factors() for task in tasks]
