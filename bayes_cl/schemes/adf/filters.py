"""Moment matching for one row after another, by numerical integration.

Write θ = μ + Rε. A row's likelihood depends on ε only through z = Uᵀε, for r orthonormal
directions U: one in a generalised linear model. If the tilted z has mean m and covariance S, then

    μ ← μ + RU·m,    Σ ← Σ + RU (S − I) UᵀRᵀ.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from scipy.linalg.lapack import dgeqrf, dgesvd, dorgqr, dpotrf
from torch import Tensor

from bayes_cl.models import Model, NetworkModel
from bayes_cl.models.density.terms import Terms
from bayes_cl.models.networks.curvature import Sensitivity, rows_at_once
from bayes_cl.models.networks.likelihoods import Likelihood
from bayes_cl.posteriors import Diagonal, Full, Gaussian, Kronecker
from bayes_cl.schemes.adf.tilted import Array, Tilted, tilted_moments
from bayes_cl.task import Task

# Small ones too: far out, a sigmoid has no gradient.
_PROBE_SCALES = np.array([1.0, 1.0, 1.0, 1.0, 0.3, 0.1, 0.01, 0.001])


class GaussianFilter:
    """A full or diagonal Gaussian, held by its root R in float64 so that it stays proper."""

    method = "numerical integration"

    def __init__(self, model: Model, prior: Gaussian, full: bool) -> None:
        self.model = model
        self.layout = prior.layout
        self.full = full
        self.like = prior.layout.flatten(prior.loc)
        self.loc = _as_array(self.like)
        root = prior.full_precision().root if full else prior.layout.flatten(prior.variance).sqrt()
        self.root = _as_array(root)
        self.rank = 0  # the most dimensions that any integral had

    def absorb(self, task: Task) -> Iterator[float | None]:
        """Each row's log predictive density, or None if the row had to be skipped."""
        if self.model.network and self.model.anatomy([task]).linear:
            return self._linear_rows(self.model.network, task)
        return map(self._any_row, task.batches(1))

    def details(self) -> dict[str, int]:
        return {"dimensions": self.rank}

    def posterior(self) -> Gaussian:
        if self.full:
            inverse = np.linalg.inv(self.root)
            matrix = torch.from_numpy(inverse.T @ inverse).to(self.like.device)
            precision: Full | Diagonal = Full(matrix).repaired()[0]
        else:
            precision = Diagonal(self._as_tensor(self.root**-2))
        return Gaussian.from_flat(self.layout, self._as_tensor(self.loc), precision)

    def _linear_rows(self, model: NetworkModel, task: Task) -> Iterator[float | None]:
        """The outputs are offset + Jθ, so the module need not run again."""
        likelihood = model.likelihood
        zero = self.layout.unflatten(torch.zeros_like(self.like))
        # Each of the likelihood's sites is taken as one more output.
        site_rows = torch.zeros(len(likelihood.sites), len(self.loc), dtype=torch.float64)
        for row, name in zip(site_rows, likelihood.sites, strict=True):
            row[self.layout.positions([name])] = 1
        for batch in task.batches(rows_at_once(model, task, "full")):
            at_zero = Sensitivity(model, zero, batch)
            directions = torch.diag_embed(torch.ones_like(at_zero.outputs))
            jacobians = at_zero.jacobian(directions, self.layout).double().cpu()
            if likelihood.softmax:  # which ignores the mean logit
                jacobians = jacobians - jacobians.mean(1, keepdim=True)
            jacobians = torch.cat([jacobians, site_rows.expand(len(batch), -1, -1)], 1)
            offsets = torch.nn.functional.pad(at_zero.outputs.double().cpu(), (0, len(site_rows)))
            for jacobian, offset, y in zip(jacobians, offsets, batch.y.cpu(), strict=True):
                whitened = torch.from_numpy(self._whiten(jacobian.numpy()))
                left, values, right = torch.linalg.svd(whitened, full_matrices=False)
                rank = max(1, int((values > 1e-12 * values[0]).sum()))
                mean = offset + jacobian @ torch.from_numpy(self.loc)
                tilted = _tilt_outputs(likelihood, mean, (left * values)[:, :rank], y)
                yield self._match(right[:rank].T.numpy(), tilted)

    def _any_row(self, row: Task) -> float | None:
        directions = self._directions(row)
        steps = self._colour(directions)

        def log_factor(z: Tensor) -> Tensor:
            theta = self.layout.unflatten(self._as_tensor(self.loc + np.dot(z.numpy(), steps.T)))
            return self.model.log_likelihood(theta, row)[:, 0].double()

        return self._match(directions, tilted_moments(log_factor, directions.shape[1]))

    def _directions(self, row: Task) -> Array:
        """The span of the row's gradients at a few draws, or all, if they are independent."""
        noise = torch.randn(len(self.loc), len(_PROBE_SCALES), dtype=torch.float64).numpy()
        points = self._as_tensor(self.loc + self._colour(_PROBE_SCALES * noise).T)
        terms = Terms.of(self.model, self.layout, [row], {})
        gradients = _as_array(terms.value_and_grad(points)[1])
        with np.errstate(all="ignore"):
            directions = self._span(gradients)
            if directions.shape[1] == 2:  # the steepest first: nearby gradients differ most on it
                change = np.nan_to_num(self._whiten(gradients[-1] - gradients[-2]) @ directions)
                directions = directions @ np.linalg.svd(change[:, None]).U
        return directions

    def _span(self, gradients: Array) -> Array:
        sizes = np.abs(gradients).max(1)
        gradients = (gradients / sizes[:, None])[(sizes > 1e-25) & (sizes < np.inf)]
        if len(gradients):
            units = np.abs(gradients).max(0, initial=1e-300)  # no site hides behind its units
            _, values, right, _ = dgesvd(gradients / units, full_matrices=False)
            rank = np.count_nonzero(values > 100 * torch.finfo(self.like.dtype).eps * values[0])
            if rank < len(gradients) - 1:
                return dorgqr(*dgeqrf(self._whiten(right[:rank] * units).T)[:2])[0]
        return np.eye(len(self.loc))

    def _match(self, directions: Array, tilted: Tilted | None) -> float | None:
        if tilted is None:
            return None
        self.rank = max(self.rank, len(tilted.mean))
        steps = self._colour(directions)
        identity = np.eye(len(tilted.mean))
        self.loc = self.loc + steps @ tilted.mean
        if self.full:
            change = steps @ (dpotrf(tilted.covariance, lower=True)[0] - identity)
            self.root = self.root + np.dot(change, directions.T)
        else:
            shrink = 1 + (directions @ (tilted.covariance - identity) * directions).sum(1)
            self.root = self.root * np.sqrt(np.maximum(shrink, 1e-16))
        return tilted.log_mass

    def _colour(self, columns: Array) -> Array:
        return self.root @ columns if self.full else self.root[:, None] * columns

    def _whiten(self, rows: Array) -> Array:
        return rows @ self.root if self.full else rows * self.root

    def _as_tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.like)


def _as_array(values: Tensor) -> Array:
    return values.double().numpy(force=True)


class MatrixFilter:
    """One dense layer with covariance U ⊗ V. U stays as it is, and V is the best match given U."""

    method = "numerical integration"

    def __init__(self, model: NetworkModel, prior: Gaussian) -> None:
        self.model = model
        self.current = prior
        self.rank = 0

    def absorb(self, task: Task) -> Iterator[float | None]:
        (layer,) = self.model.anatomy([task]).layers
        own, others = self.current.split(layer.sites)
        precision = own.layer_precision(layer.sites).undamped()
        layout = own.layout.only(layer.sites)
        like = layout.flatten(own.loc)
        row_root, column_root = (
            Full(factor.cpu()).root for factor in (precision.outputs, precision.inputs)
        )
        matrix = precision.to_matrix(like).double().cpu().clone()
        self.rank = len(matrix)
        zero = layout.unflatten(torch.zeros_like(like))
        for batch in task.batches(self.model.chunk_size(1)):
            at_zero = Sensitivity(self.model, zero, batch)
            inputs = at_zero.inputs[layer][:, 0].double().cpu()
            offsets = at_zero.outputs.double().cpu()
            for a, offset, y in zip(inputs, offsets, batch.y.cpu(), strict=True):
                sd = (a @ column_root).norm().clamp_min(1e-300)
                tilted = _tilt_outputs(self.model.likelihood, offset + matrix @ a, sd * row_root, y)
                if tilted is not None:
                    direction = a @ column_root / sd
                    step = column_root @ direction
                    matrix.addr_(row_root @ torch.from_numpy(tilted.mean), step)
                    column_root.addr_(
                        step, direction, alpha=math.sqrt(tilted.covariance.diagonal().mean()) - 1
                    )
                yield None if tilted is None else tilted.log_mass
        inverse = torch.linalg.inv(column_root).to(like.device)
        precision = Kronecker(precision.outputs, inverse.T @ inverse, bias=precision.bias)
        self.current = others | Gaussian.from_flat(
            layout, precision.to_vector(matrix).to(like), precision
        )

    def details(self) -> dict[str, int]:
        return {"dimensions": self.rank}

    def posterior(self) -> Gaussian:
        return self.current


def _tilt_outputs(likelihood: Likelihood, mean: Tensor, root: Tensor, y: Tensor) -> Tilted | None:
    """The tilted z when the outputs, and then the likelihood's sites, are mean + root·z."""
    noise = likelihood.gaussian_noise
    if noise is None or noise.scale is None:
        return tilted_moments(partial(_log_factor, likelihood, mean, root, y), root.shape[1])
    counted = ~y.flatten().isnan()
    root = root[counted] / noise.scale
    residual = (y.flatten() - mean)[counted] / noise.scale
    covariance = torch.linalg.inv(torch.eye(root.shape[1]).to(root) + root.T @ root)
    centre = covariance @ root.T @ residual
    misfit = (residual - root @ centre).square().sum() + centre.square().sum()
    constant = len(residual) * math.log(2 * math.pi * noise.scale**2)
    return Tilted(
        float(covariance.logdet() - misfit - constant) / 2, centre.numpy(), covariance.numpy()
    )


def _log_factor(likelihood: Likelihood, mean: Tensor, root: Tensor, y: Tensor, z: Tensor) -> Tensor:
    values = torch.addmm(mean, z, root.T)
    y = y if y.dtype == torch.long else y.to(z.dtype)
    if not likelihood.sites:  # the points can pass as rows, which is quicker
        y = y.expand(len(z), *y.shape)
        return likelihood.over(y).log_prob(values, {}, y)
    width = len(mean) - len(likelihood.sites)
    theta = dict(zip(likelihood.sites, values[:, width:].T, strict=True))
    return likelihood.over(y[None]).log_prob(values[:, None, :width], theta, y[None])[:, 0]
