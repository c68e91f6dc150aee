"""Gauss–Newton curvature of a module, and the predictive covariance of its linearisation.

Both come from the Jacobian J of the outputs. For a layer it is never formed: the derivative of one
output in [W | b] is Σₚ gₚ aₚᵀ, with a the layer's input and g the gradient at its output, at each
position p.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.func import jacrev, vmap

from bayes_cl.models.base import NetworkModel, require_dense
from bayes_cl.models.networks.calling import quiet_vmap
from bayes_cl.models.networks.layers import Layer, Operation, join_matrix, split_matrix
from bayes_cl.posteriors import Block, Diagonal, Full, Gaussian, Kronecker, Layout, Sites
from bayes_cl.task import Rows, Task, count_rows


class Sensitivity:
    """One forward pass over a batch, which gives the derivatives of its outputs row by row."""

    def __init__(self, model: NetworkModel, point: Sites, batch: Task) -> None:
        self.model = model
        self.point = point
        self.batch = batch
        anatomy = model.anatomy([batch])
        self.layers = anatomy.layers
        self.others = anatomy.other_sites
        self.lone_readout = anatomy.lone_readout
        self.inputs: dict[Layer, Tensor] = {}  # (N, positions, D)
        self.layer_outputs: dict[Layer, Tensor] = {}
        hooks = {layer.weight: partial(self._record, layer) for layer in self.layers}
        with torch.enable_grad():
            self._outputs = model.forward(point, batch.inputs, batch.head, hooks)
        self.outputs = self._outputs.detach()

    def gradients(self, directions: Tensor) -> dict[Layer, Tensor]:
        """For directions (N, K, C) in output space, each layer's g as (N, C, positions, units)."""
        if not self.layers:
            return {}
        if self.lone_readout:  # its outputs are the module's
            return {self.layers[0]: directions.mT[:, :, None]}
        targets = [self.layer_outputs[layer] for layer in self.layers]
        columns = [
            torch.autograd.grad(
                self._outputs, targets, direction, retain_graph=True, materialize_grads=True
            )
            for direction in directions.unbind(-1)
        ]
        return {
            layer: torch.stack([layer.by_position(gradient) for gradient in gradients], 1)
            for layer, gradients in zip(self.layers, zip(*columns, strict=True), strict=True)
        }

    def layer_jacobians(self, layer: Layer, gradients: Tensor) -> Sites:
        """{site: (N, C, *shape)}."""
        matrix = torch.einsum("ncpk,npd->nckd", gradients, self.inputs[layer])
        return split_matrix(layer, matrix, self.point)

    def other_jacobians(self, directions: Tensor) -> Sites:
        """{site: (N, C, *shape)} for the sites outside layers."""

        def project(values: Sites, row: Rows, direction: Tensor) -> Tensor:
            inputs = {name: value[None] for name, value in row.items()}
            return self.model.forward(self.point | values, inputs, self.batch.head)[0] @ direction

        values = {site: self.point[site] for site in self.others}
        if not values:
            return {}
        try:
            with quiet_vmap():
                return vmap(jacrev(project), (None, 0, 0))(values, self.batch.inputs, directions)
        except (RuntimeError, ValueError):  # recurrent layers, for one, have no batching rule
            pairs = zip(self.batch.batches(1), directions, strict=True)
            rows = [self._row_jacobians(row, direction) for row, direction in pairs]
            return {site: torch.stack([row[site] for row in rows]) for site in values}

    @torch.enable_grad()
    def _row_jacobians(self, row: Task, directions: Tensor) -> Sites:
        """The same for one row and its directions (K, C), by a backward pass for each."""
        values = {site: self.point[site].detach().requires_grad_() for site in self.others}
        outputs = self.model.forward(self.point | values, row.inputs, row.head)[0]
        columns = [
            torch.autograd.grad(outputs, values, column, retain_graph=True, materialize_grads=True)
            for column in directions.T
        ]
        return {site: torch.stack([column[site] for column in columns]) for site in values}

    def jacobian(self, directions: Tensor, layout: Layout) -> Tensor:
        """(N, C, layout.size), with zeros for the sites that this batch does not involve."""
        parts = self.other_jacobians(directions)
        for layer, gradients in self.gradients(directions).items():
            parts |= self.layer_jacobians(layer, gradients)
        rows, _, columns = directions.shape
        zeros = {
            name: directions.new_zeros(rows, columns, *layout[name])
            for name in layout
            if name not in parts
        }
        return layout.flatten(zeros | parts)

    def jacobian_gram(self, directions: Tensor, layout: Layout) -> Tensor:
        """Σₙ JₙᵀJₙ in float64. For a lone dense layer, Σₙ gₙᵀgₙ ⊗ aₙaₙᵀ takes C times less work."""
        if self.others or len(self.layers) != 1 or self.layers[0].shared:
            return gram(self.jacobian(directions, layout).double())
        [(layer, gradients)] = self.gradients(directions).items()
        g = gradients[:, :, 0].double()
        a = self.inputs[layer][:, 0].double()
        columns = [
            (weights[:, :, None] * a[:, None]).flatten(1).T @ a for weights in (g.mT @ g).unbind(1)
        ]
        block = torch.cat(columns, 1)  # in the order of [W | b], row by row
        places = join_matrix(
            layer, layout.unflatten(torch.arange(layout.size, device=a.device))
        ).flatten()
        return a.new_zeros(layout.size, layout.size).index_put_(
            (places[:, None], places), (block + block.T) / 2
        )

    def _record(
        self, layer: Layer, operation: Operation, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        self.inputs[layer] = layer.patches(operation, x.detach(), weight)
        outputs = self.layer_outputs[layer] = operation(x, weight, bias).requires_grad_()
        return outputs.clone()  # an in-place activation must not overwrite what is differentiated


def gram(rows: Tensor) -> Tensor:
    """rowsᵀrows over all leading dimensions, in float64. Symmetry saves a quarter if it is wide."""
    rows = rows.flatten(0, -2)
    half = rows.shape[1] // 2
    if half < 128:
        return (rows.T @ rows).double()
    top = rows[:, :half].T @ rows
    corner = rows[:, half:].T @ rows[:, half:]
    return torch.cat([top, torch.cat([top[:, half:].T, corner], 1)]).double()


def gauss_newton(
    model: NetworkModel, point: Sites, tasks: Sequence[Task], structure: str
) -> list[Block]:
    """Σₙ wₙJₙᵀHₙJₙ, with H the likelihood's Hessian in the outputs: the Fisher information.

    "kronecker" takes (Σ ggᵀ) ⊗ (mean aaᵀ) for each layer, and the diagonal for the other sites.
    """
    layout = Layout({name: value.shape for name, value in point.items()})
    diagonals = {name: torch.zeros_like(value) for name, value in point.items()}
    factors: dict[Layer, list[Tensor]] = {}
    if structure == "full":
        require_dense(layout.size)
        matrix = torch.zeros(
            layout.size, layout.size, dtype=torch.float64, device=layout.flatten(point).device
        )
    for batch in (
        batch for task in tasks for batch in task.batches(rows_at_once(model, task, structure))
    ):
        sensitivity = Sensitivity(model, point, batch)
        roots = model.likelihood.over(batch.y).hessian_root(sensitivity.outputs, point)
        if batch.weights is not None:
            roots = roots * batch.weights.to(roots).sqrt()[:, None, None]
        for site, information in _site_information(model, sensitivity).items():
            diagonals[site] += information
        if structure == "full":
            matrix += sensitivity.jacobian_gram(roots, layout)
            continue
        squares = {
            site: part.square().sum((0, 1))
            for site, part in sensitivity.other_jacobians(roots).items()
        }
        for layer, gradients in sensitivity.gradients(roots).items():
            inputs = sensitivity.inputs[layer]
            if structure == "kronecker":
                terms = _kronecker_terms(gradients, inputs, batch)
                sums = factors.setdefault(layer, [torch.zeros_like(term) for term in terms])
                factors[layer] = list(map(torch.add, sums, terms))
            elif layer.shared:
                squares |= {
                    s: j.square().sum((0, 1))
                    for s, j in sensitivity.layer_jacobians(layer, gradients).items()
                }
            else:
                squares |= split_matrix(
                    layer, gradients.square().sum((1, 2)).T @ inputs[:, 0].square(), point
                )
        for site, square in squares.items():
            diagonals[site] += square
    if structure == "full":
        return [Block(tuple(layout), Full(matrix + torch.diag(layout.flatten(diagonals))))]
    blocks = [
        Block(layer.sites, Kronecker(outputs, inputs / (count or 1), bias=layer.bias is not None))
        for layer, (outputs, inputs, count) in factors.items()
    ]
    layered = {site for block in blocks for site in block.sites}
    return blocks + [
        Block((site,), Diagonal(diagonals[site].flatten()))
        for site in layout
        if site not in layered
    ]


def _site_information(model: NetworkModel, sensitivity: Sensitivity) -> Sites:
    """The information in each of the likelihood's own sites, summed over the weighted rows."""
    information = partial(model.likelihood.site_information, point=sensitivity.point)
    weights = sensitivity.batch.weights
    if weights is None or not model.likelihood.sites:
        return information(sensitivity.outputs)
    rows = [information(row) for row in sensitivity.outputs.split(1)]
    return {
        site: torch.stack([row[site] for row in rows]) @ weights.to(sensitivity.outputs)
        for site in rows[0]
    }


def _kronecker_terms(gradients: Tensor, inputs: Tensor, batch: Task) -> list[Tensor]:
    """Σ ggᵀ, Σ w·aaᵀ and Σ w over the rows and positions. The gradients hold √w already."""
    weights = inputs.new_ones(inputs.shape[:2])
    if batch.roles.padding and inputs.shape[1] > 1:  # padding has no gradient, and must not count
        weights = gradients.any(-1).any(1).to(inputs)
    if batch.weights is not None:
        weights = weights * batch.weights.to(inputs)[:, None]
    if not (weights == 1).all():
        inputs = inputs * weights.sqrt()[..., None]
    return [gram(gradients), gram(inputs), weights.double().sum()]


def rows_at_once(model: NetworkModel, task: Task, structure: str) -> int:
    """A batch size that keeps the Jacobians and the rows' K × K matrices near 2²⁵ numbers."""
    layout = model.layout([task])
    layers = model.anatomy([task]).layers
    implicit = [layer for layer in layers if not layer.shared and structure != "full"]
    explicit = layout.size - layout.only(site for layer in implicit for site in layer.sites).size
    outputs = model.count_outputs(task)
    units = sum(layout[layer.weight][0] for layer in layers)
    each = outputs * (explicit + units + 32 * outputs)
    return max(1, min(model.chunk_size(1), count_rows([task]), 2**25 // each))


def linearise(model: NetworkModel, posterior: Gaussian, batch: Task) -> tuple[Tensor, Tensor]:
    """The outputs' mean (N, K) and covariance JΣJᵀ (N, K, K), linearised at the posterior mean."""
    sensitivity = Sensitivity(model, posterior.loc, batch)
    directions = torch.diag_embed(torch.ones_like(sensitivity.outputs))
    posterior = posterior.split(model.weights(batch.head))[0]
    if posterior.structure == "full":
        jacobian = sensitivity.jacobian(directions, posterior.layout)
        parts = [
            (jacobian[..., posterior.layout.positions(sites)], precision)
            for sites, precision in posterior.blocks
        ]
        return sensitivity.outputs, sum(
            (part @ precision.solve(part).mT for part, precision in parts), 0 * directions
        )
    precisions = dict(posterior.blocks)
    jacobians = sensitivity.other_jacobians(directions)
    covariance = torch.zeros_like(directions)
    for layer, gradients in sensitivity.gradients(directions).items():
        inputs = sensitivity.inputs[layer]
        precision = precisions.get(layer.sites)
        if isinstance(precision, Kronecker):  # Σ is diagonal in the factors' eigenvectors
            left, right, values = precision.eigen(inputs.dtype)
            gradients, inputs = gradients @ left, inputs @ right
        else:
            columns = [
                precisions[(site,)].diagonal().view(gradients.shape[-1], -1) for site in layer.sites
            ]
            values = torch.cat(columns, 1)
        if layer.shared:
            scaled = (torch.einsum("ncpk,npd->nckd", gradients, inputs) * values.rsqrt()).flatten(2)
        else:
            scaled = gradients[:, :, 0] * (inputs.square() @ values.reciprocal().T).sqrt()
        covariance += scaled @ scaled.mT
    for site, jacobian in jacobians.items():
        jacobian = jacobian.reshape(*jacobian.shape[:2], -1)
        covariance += jacobian @ precisions[(site,)].solve(jacobian).mT
    return sensitivity.outputs, covariance
