"""Moment matching for one row after another, by numerical integration.

Write θ = μ + Rε. A row's likelihood depends on ε only through z = Uᵀε, for r orthonormal directions U:
one in a generalised linear model. If the tilted z has mean m and covariance S, then

    μ ← μ + RU·m,    Σ ← Σ + RU (S − I) UᵀRᵀ.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from bayes_cl.models import Model
from bayes_cl.models.networks import likelihoods
from bayes_cl.models.networks.curvature import Sensitivity, rows_at_once
from bayes_cl.models.networks.module import ModuleModel
from bayes_cl.posteriors import Diagonal, Full, Gaussian, Kronecker
from bayes_cl.schemes.adf.tilted import Tilted, tilted_moments
from bayes_cl.task import Task

_PROBE_SCALES = (
    1.0,
    1.0,
    1.0,
    1.0,
    0.3,
    0.1,
    0.01,
    0.001,
)  # small ones too: far out, a sigmoid has no gradient


class Filter:
    """A full or diagonal Gaussian, held by its root R in float64 so that it stays positive definite."""

    def __init__(self, model: Model, prior: Gaussian, full: bool) -> None:
        self.model, self.layout, self.full = model, prior.layout, full
        self.like = prior.layout.flatten(prior.loc)
        self.loc = self.like.double().cpu().clone()
        root = (
            Full(prior.dense_precision()).root
            if full
            else prior.layout.flatten(prior.variance).sqrt()
        )
        self.root = root.double().cpu()
        self.rank = 0  # the most dimensions that any integral had

    def absorb(self, task: Task) -> Iterator[float | None]:
        """Each row's log predictive density, or None if the row had to be skipped."""
        if isinstance(self.model, ModuleModel) and self.model.is_linear([task]):
            return self._linear_rows(self.model, task)
        return map(self._any_row, task.batches(1))

    def details(self) -> dict[str, int]:
        return {"dimensions": self.rank}

    def posterior(self) -> Gaussian:
        if self.full:
            inverse = torch.linalg.inv(self.root).to(self.like.device)
            precision: Full | Diagonal = Full(inverse.T @ inverse).repaired()[0]
        else:
            precision = Diagonal((self.root**-2).to(self.like))
        return Gaussian.from_flat(self.layout, self.loc.to(self.like), precision)

    def _linear_rows(self, model: ModuleModel, task: Task) -> Iterator[float | None]:
        """The outputs are offset + Jθ, so the module need not run again."""
        zero = self.layout.unflatten(torch.zeros_like(self.like))
        for batch in task.batches(rows_at_once(model, task, "full")):
            view = Sensitivity(model, zero, batch)
            jacobians = (
                view.jacobian(torch.diag_embed(torch.ones_like(view.outputs)), self.layout)
                .double()
                .cpu()
            )
            if isinstance(
                model.likelihood, likelihoods.Categorical
            ):  # a softmax ignores the mean logit
                jacobians = jacobians - jacobians.mean(1, keepdim=True)
            offsets = view.outputs.double().cpu()
            if model.infers_noise:  # as one more output
                unit = torch.zeros_like(self.loc).index_fill(
                    0, self.layout.positions([likelihoods.NOISE]), 1
                )
                jacobians = torch.cat([jacobians, unit.expand(len(batch), 1, -1)], 1)
                offsets = torch.nn.functional.pad(offsets, (0, 1))
            for jacobian, offset, y in zip(jacobians, offsets, batch.y.cpu(), strict=True):
                left, values, right = torch.linalg.svd(self._whiten(jacobian), full_matrices=False)
                rank = max(1, int((values > 1e-12 * values[0]).sum()))
                tilted = _tilt_outputs(
                    model, offset + jacobian @ self.loc, (left * values)[:, :rank], y
                )
                yield self._match(right[:rank].T, tilted)

    def _any_row(self, row: Task) -> float | None:
        directions = self._directions(row)
        steps = self._colour(directions)

        def log_factor(z: Tensor) -> Tensor:
            theta = self.layout.unflatten((self.loc + z @ steps.T).to(self.like))
            return self.model.log_likelihood(theta, row)[:, 0].double().cpu()

        return self._match(directions, tilted_moments(log_factor, directions.shape[1]))

    def _directions(self, row: Task) -> Tensor:
        """The span of the row's gradients at a few draws; or every direction, if they are all independent."""
        noise = torch.randn(len(self.loc), len(_PROBE_SCALES), dtype=torch.float64) * torch.tensor(
            _PROBE_SCALES
        )
        with torch.enable_grad():
            points = (self.loc + self._colour(noise).T).to(self.like).requires_grad_()
            total = self.model.log_likelihood(self.layout.unflatten(points), row).sum()
            gradients = torch.autograd.grad(total, points)[0].double().cpu()
        directions = self._span(gradients)
        if directions.shape[1] == 2:  # the steepest first: nearby gradients differ most along it
            change = (self._whiten(gradients[-1] - gradients[-2]) @ directions).nan_to_num()
            directions = directions @ torch.linalg.svd(change[:, None]).U
        return directions

    def _span(self, gradients: Tensor) -> Tensor:
        sizes = gradients.abs().amax(1, keepdim=True)
        gradients = (gradients / sizes)[(sizes[:, 0] > 1e-25) & sizes[:, 0].isfinite()]
        if len(gradients):
            units = (
                gradients.abs().amax(0).clamp_min(1e-300)
            )  # so that no site hides behind its units
            _, values, right = torch.linalg.svd(gradients / units, full_matrices=False)
            rank = int((values > 100 * torch.finfo(self.like.dtype).eps * values[0]).sum())
            if rank < len(gradients) - 1:
                return torch.linalg.qr(self._whiten(right[:rank] * units).T).Q
        return torch.eye(len(self.loc), dtype=torch.float64)

    def _match(self, directions: Tensor, tilted: Tilted | None) -> float | None:
        if tilted is None:
            return None
        self.rank = max(self.rank, len(tilted.mean))
        steps, identity = self._colour(directions), torch.eye(len(tilted.mean), dtype=torch.float64)
        self.loc = self.loc + steps @ tilted.mean
        if self.full:
            self.root = torch.addmm(
                self.root,
                steps @ (torch.linalg.cholesky(tilted.covariance) - identity),
                directions.T,
            )
        else:
            shrink = 1 + (directions @ (tilted.covariance - identity) * directions).sum(1)
            self.root = self.root * shrink.clamp_min(1e-16).sqrt()
        return tilted.log_mass

    def _colour(self, columns: Tensor) -> Tensor:
        return self.root @ columns if self.full else self.root[:, None] * columns

    def _whiten(self, rows: Tensor) -> Tensor:
        return rows @ self.root if self.full else rows * self.root


class MatrixFilter:
    """One dense layer with covariance U ⊗ V. U stays as it is, and V is the best match given U."""

    def __init__(self, model: ModuleModel, prior: Gaussian) -> None:
        self.model, self.current, self.rank = model, prior, 0

    def absorb(self, task: Task) -> Iterator[float | None]:
        (layer,) = self.model.layers([task])
        own, others = self.current.split(layer.sites)
        precision, layout = (
            own.layer_precision(layer.sites).undamped(),
            own.layout.only(layer.sites),
        )
        like = layout.flatten(own.loc)
        row_root, column_root = (
            Full(factor.cpu()).root for factor in (precision.outputs, precision.inputs)
        )
        matrix = precision.to_matrix(like).double().cpu().clone()
        self.rank, zero = len(matrix), layout.unflatten(torch.zeros_like(like))
        for batch in task.batches(self.model.chunk_size(1)):
            view = Sensitivity(self.model, zero, batch)
            inputs, offsets = view.inputs[layer][:, 0].double().cpu(), view.outputs.double().cpu()
            for a, offset, y in zip(inputs, offsets, batch.y.cpu(), strict=True):
                sd = (a @ column_root).norm().clamp_min(1e-300)
                tilted = _tilt_outputs(self.model, offset + matrix @ a, sd * row_root, y)
                if tilted is not None:
                    direction = a @ column_root / sd
                    step = column_root @ direction
                    matrix.addr_(row_root @ tilted.mean, step)
                    column_root.addr_(
                        step, direction, alpha=float(tilted.covariance.diagonal().mean().sqrt()) - 1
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


def _tilt_outputs(model: ModuleModel, mean: Tensor, root: Tensor, y: Tensor) -> Tilted | None:
    """The tilted z when the outputs, and then any log noise, are mean + root·z."""
    likelihood = model.likelihood
    if not isinstance(likelihood, likelihoods.Gaussian) or likelihood.scale is None:
        return tilted_moments(partial(_log_factor, model, mean, root, y), root.shape[1])
    root, residual = root / likelihood.scale, (y.flatten() - mean) / likelihood.scale
    covariance = torch.linalg.inv(torch.eye(root.shape[1]).to(root) + root.T @ root)
    centre = covariance @ root.T @ residual
    misfit = (residual - root @ centre).square().sum() + centre.square().sum()
    log_mass = (
        covariance.logdet() - misfit - len(mean) * math.log(2 * math.pi * likelihood.scale**2)
    ) / 2
    return Tilted(float(log_mass), centre, covariance)


def _log_factor(model: ModuleModel, mean: Tensor, root: Tensor, y: Tensor, z: Tensor) -> Tensor:
    outputs = torch.addmm(mean, z, root.T)
    if model.infers_noise:
        return model.likelihood.log_prob(
            outputs[:, None, :-1], {likelihoods.NOISE: outputs[:, -1]}, y[None]
        )[:, 0]
    return model.likelihood.log_prob(
        outputs, {}, y.expand(len(z), *y.shape).to(y.dtype if y.dtype == torch.long else z.dtype)
    )
