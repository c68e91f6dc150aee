"""Cholesky's factor and its inverse. A small matrix goes straight to LAPACK, which is quicker."""

import numpy as np
import torch
from scipy.linalg.lapack import dpotrf, dtrtri
from torch import Tensor

_SMALL = 64


def lower_factor(matrix: Tensor) -> Tensor | None:
    """L, with LLᵀ = matrix, which is in float64. None if it is not positive definite."""
    if is_small(matrix):
        lower, failed = dpotrf(matrix.numpy(), lower=True)
        return None if failed or np.isnan(lower[-1, -1]) else torch.from_numpy(lower)
    lower, failed = torch.linalg.cholesky_ex(matrix)
    return None if failed else lower


def inverse_transposed(lower: Tensor) -> Tensor:
    if is_small(lower):
        return torch.from_numpy(dtrtri(lower.numpy(), lower=True)[0].T)
    identity = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(lower.T, identity, upper=True)


def log_determinant(lower: Tensor) -> Tensor:
    """That of LLᵀ."""
    if is_small(lower):
        return torch.from_numpy(np.array(2 * np.log(lower.numpy().diagonal()).sum()))
    return 2 * lower.diagonal().log().sum()


def is_small(matrix: Tensor) -> bool:
    return matrix.is_cpu and not matrix.requires_grad and 0 < matrix.shape[0] <= _SMALL
