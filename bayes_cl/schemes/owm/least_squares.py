"""Recursive least squares: ridge regression on all the rows so far, in constant memory."""

from collections.abc import Iterable

import torch
from torch import Tensor

from bayes_cl.models.networks.curvature import gram
from bayes_cl.posteriors import Full


def by_blocks(
    weights: Tensor, phi: Tensor, blocks: Iterable[tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor, float]:
    """Absorb inputs A (N, D) and targets T (N, K) into weights W (K, D) and Φ (D, D), in float64.

        Φ ← Φ + AᵀA,    W ← W + (T − AWᵀ)ᵀA Φ⁻¹

    Returns W, Φ and the rise in the penalised sum of squares. Φ only ever gains positive terms.
    """
    phi = phi.clone()
    cross = torch.zeros_like(weights)  # (T − AWᵀ)ᵀA
    squares = 0.0
    for inputs, targets in blocks:
        residuals = targets - inputs @ weights.T
        phi += gram(inputs)
        cross += residuals.T @ inputs
        squares += float(residuals.square().sum())
    factor, singular = torch.linalg.cholesky_ex(phi)
    if singular:  # α is below the rounding error of collinear inputs
        phi = Full(phi).repaired()[0].matrix
        factor = torch.linalg.cholesky(phi)
    move = torch.cholesky_solve(cross.T, factor).T
    return weights + move, phi, max(0.0, squares - float((move * cross).sum()))


def by_rows(
    weights: Tensor, phi: Tensor, blocks: Iterable[tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor, float]:
    """The same, by Sherman–Morrison on P = Φ⁻¹:

        P ← P − Paaᵀ P / (1 + aᵀPa),    W ← W + (t − Wa)(Pa)ᵀ

    P is held as RRᵀ (Potter's form), which rounding cannot make indefinite.
    """
    root = Full(phi).root.contiguous()
    weights = weights.clone()
    phi = phi.clone()
    squares = 0.0
    for inputs, targets in blocks:
        phi += gram(inputs)
        for a, target in zip(inputs, targets, strict=True):
            whitened = a @ root
            gain = root @ whitened
            innovation = 1 + float(whitened @ whitened)
            residual = torch.addmv(target, weights, a, alpha=-1)
            weights.addr_(residual, gain, alpha=1 / innovation)
            root.addr_(gain, whitened, alpha=-1 / (innovation + innovation**0.5))
            squares += float(residual @ residual) / innovation
    return weights, Full(phi).repaired()[0].matrix, squares
