"""Local reparameterisation (Kingma et al., 2015): draw a layer's outputs instead of its weights.

For a dense layer each row's output has exactly the distribution that random weights would give it.
A convolution's positions get independent noise, which drops the correlation from shared weights.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from bayes_cl.models.networks.layers import Layer, Operation

_FLOOR = 1e-16  # an all-zero input has variance 0, where the square root's derivative is infinite


def independent_noise(
    weight_variance: Tensor,
    bias_variance: Tensor | None,
    operation: Operation,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """z ~ N(Wx + b, var(W)·x² + var(b))."""
    mean, variance = operation(x, weight, bias), operation(x * x, weight_variance, bias_variance)
    sd = (variance if bias_variance is not None else variance + _FLOOR).sqrt()
    return torch.addcmul(mean, sd, torch.randn_like(mean))


def matrix_noise(
    layer: Layer,
    row_root: Tensor,
    basis: Tensor,
    scales: Tensor,
    operation: Operation,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """z ~ N(Wx + b, (aᵀVa)·U) with a = [x, 1].

    U = row_root·row_rootᵀ, and V = basis·diag(scales²)·basisᵀ.
    """
    mean = operation(x, weight, bias)
    sd = ((layer.patches(operation, x, weight) @ basis).square() @ scales.square() + _FLOOR).sqrt()
    noise = sd[..., None] * F.linear(torch.randn_like(layer.by_position(mean)), row_root)
    return mean + (noise.mT if layer.convolution else noise).reshape(mean.shape)
