"""Gauss–Newton curvature of a module, and the predictive covariance of its linearisation.

Both come from the Jacobian J of the outputs. For a layer it is never formed: the derivative of one
output in [W | b] is Σₚ gₚ aₚᵀ, with a the layer's input and g the gradient at its output, at each
position p.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.func import jacrev, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from bayes_cl.models.base import NetworkModel, require_dense
from bayes_cl.models.networks.calling import quiet_vmap
from bayes_cl.models.networks.layers import Layer, Taps, join_matrix, split_matrix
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
        self._taps = Taps(self.layers)
        self.inputs = self._taps.inputs
        with torch.enable_grad():
            self._outputs = model.forward(point, batch.inputs, batch.head, self._taps.hooks())
        self.outputs = self._outputs.detach()

    def gradients(self, directions: Tensor) -> dict[Layer, Tensor]:
        """For directions (N, K, C) in output space, each layer's g as (N, C, positions, units)."""
        if not self.layers:
            return {}
        if self.lone_readout:  # its outputs are the module's
            return {self.layers[0]: directions.mT[:, :, None]}
        return self._taps.gradients(self._outputs, directions)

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


class LayerSums:
    """Layers' Fisher information, batch by batch: its diagonal, or (Σ ggᵀ) ⊗ (mean aaᵀ)."""

    def __init__(self, structure: str) -> None:
        self.kronecker = structure == "kronecker"
        self.sums: dict[Layer, list[Tensor]] = {}

    def add(self, gradients: dict[Layer, Tensor], inputs: dict[Layer, Tensor], batch: Task) -> None:
        """g and a as `Taps` gives them. The gradients hold the roots of the rows' weights."""
        for layer, g in gradients.items():
            a = inputs[layer]
            new = _kronecker_terms(g, a, batch) if self.kronecker else [_squares(g, a)]
            old = self.sums.get(layer)
            self.sums[layer] = list(map(torch.add, old, new)) if old else new

    def blocks(self, point: Sites) -> list[Block]:
        if self.kronecker:
            return [
                Block(layer.sites, Kronecker(g, a / (count or 1), bias=layer.bias is not None))
                for layer, (g, a, count) in self.sums.items()
            ]
        return [
            Block((site,), Diagonal(values.flatten()))
            for layer, (squares,) in self.sums.items()
            for site, values in split_matrix(layer, squares, point).items()
        ]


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
    sums = LayerSums(structure)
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
        for site, part in sensitivity.other_jacobians(roots).items():
            diagonals[site] += part.square().sum((0, 1))
        sums.add(sensitivity.gradients(roots), sensitivity.inputs, batch)
    if structure == "full":
        return [Block(tuple(layout), Full(matrix + torch.diag(layout.flatten(diagonals))))]
    layered = {block.sites[0]: block for block in sums.blocks(point)}
    covered = {site for block in layered.values() for site in block.sites}
    others = {
        site: Block((site,), Diagonal(diagonals[site].flatten()))
        for site in layout
        if site not in covered
    }
    blocks = layered | others
    return [blocks[site] for site in (blocks if sums.kronecker else layout)]


def _site_information(model: NetworkModel, sensitivity: Sensitivity) -> Sites:
    """The information in each of the likelihood's own sites, summed over the weighted rows."""
    batch, weights = sensitivity.batch, sensitivity.batch.weights

    def information(outputs: Tensor, y: Tensor) -> Sites:
        return model.likelihood.over(y).site_information(outputs, sensitivity.point)

    if weights is None or not model.likelihood.sites:
        return information(sensitivity.outputs, batch.y)
    rows = list(map(information, sensitivity.outputs.split(1), batch.y.split(1)))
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


def _squares(gradients: Tensor, inputs: Tensor) -> Tensor:
    """(K, D): the sum of each row's squared derivatives in [W | b]."""
    if inputs.shape[1] == 1:
        return gradients.square().sum((1, 2)).T @ inputs[:, 0].square()
    return torch.einsum("ncpk,npd->nckd", gradients, inputs).square().sum((0, 1))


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


def linearised_outputs(model: NetworkModel, mode: Sites, theta: Sites, batch: Task) -> Tensor:
    """(S, N, K): f(μ) + J·(θ − μ), for each draw θ of the head's weights."""
    names = list(model.weights(batch.head))
    # Jᵀu is linear in u, so its derivative gives J·v. Fused attention has no second derivative.
    with torch.inference_mode(False), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        point = {name: mode[name].clone().requires_grad_() for name in names}
        with torch.backends.cudnn.flags(enabled=False):  # nor have cuDNN's recurrent layers
            outputs = model.forward(point, batch.inputs, batch.head)
        u = torch.zeros_like(outputs, requires_grad=True)
        pulled = torch.autograd.grad(
            outputs, [*point.values()], u, create_graph=True, allow_unused=True
        )
        pairs = zip(names, pulled, strict=True)
        used = {name: one for name, one in pairs if one is not None and one.requires_grad}
        steps = zip(*(theta[name] - mode[name] for name in used), strict=True)
        changes = [torch.autograd.grad([*used.values()], u, v, retain_graph=True)[0] for v in steps]
    return outputs.detach() + torch.stack(changes)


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
