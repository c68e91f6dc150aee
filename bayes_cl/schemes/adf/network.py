"""ADF for dense layers with ReLUs between them, by moment propagation."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayes_cl.engines import propagation
from bayes_cl.models import NetworkModel
from bayes_cl.models.networks.curvature import Sensitivity
from bayes_cl.models.networks.layers import Layer, join_matrix, split_matrix
from bayes_cl.posteriors import Gaussian, Sites
from bayes_cl.task import Task


class NetworkFilter:
    """A diagonal Gaussian over the weights and the likelihood's sites."""

    method = "propagation through the layers"

    def __init__(self, model: NetworkModel, prior: Gaussian) -> None:
        self.model = model
        self.loc = dict(prior.loc)
        self.variance = prior.variance
        self.skipped_weights = 0

    def absorb(self, task: Task) -> Iterator[float | None]:
        likelihood = self.model.likelihood
        [links] = self.model.anatomy([task]).tails
        layers = [link.layer for link in links]
        biases = [0.0 if link.frozen_bias is None else _array(link.frozen_bias) for link in links]
        means, variances = (self._pack(layers, sites) for sites in (self.loc, self.variance))
        for batch in task.batches(8 * propagation.CHUNK):
            inputs = Sensitivity(self.model, self.loc, batch).inputs[layers[0]][:, 0]
            chunks = (
                part.split(propagation.CHUNK) for part in (inputs, likelihood.observed(batch.y))
            )
            for x, y in zip(*chunks, strict=True):
                means, variances, log_masses, skipped = propagation.sweep(
                    likelihood, biases, means, variances, _array(x), _array(y)
                )
                self.skipped_weights += skipped
                yield from (value if math.isfinite(value) else None for value in log_masses)
        self.loc |= self._unpack(layers, means)
        self.variance |= self._unpack(layers, variances)

    def details(self) -> dict[str, int]:
        return {"skipped_weights": self.skipped_weights}

    def posterior(self) -> Gaussian:
        precision = {name: 1 / value for name, value in self.variance.items()}
        return Gaussian.from_diagonal(self.loc, precision)

    def _pack(self, layers: list[Layer], sites: Sites) -> propagation.Values:
        return propagation.Values(
            [_array(join_matrix(layer, sites)) for layer in layers],
            {name: _array(sites[name]) for name in self.model.likelihood.sites},
        )

    def _unpack(self, layers: list[Layer], values: propagation.Values) -> Sites:
        def tensor(array: Any) -> Tensor:
            return torch.from_numpy(np.array(array)).to(self.loc[layers[0].weight])

        sites = {name: tensor(value) for name, value in values.sites.items()}
        for layer, matrix in zip(layers, values.layers, strict=True):
            sites |= split_matrix(layer, tensor(matrix), self.loc)
        return {name: value.contiguous() for name, value in sites.items()}


def _array(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()
