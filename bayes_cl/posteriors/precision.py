"""Four structures for a precision matrix Λ, with one algebra. Vectors have shape (…, size)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from bayes_cl.errors import DivergenceError
from bayes_cl.memory import require_memory
from bayes_cl.posteriors.cholesky import inverse_transposed, is_small, log_determinant, lower_factor
from bayes_cl.posteriors.elimination import Factor, Plan
from bayes_cl.posteriors.storable import Storable

_JITTERS = (0.0, *(10.0**power for power in range(-12, 13)))


@dataclass(frozen=True, eq=False)
class Diagonal(Storable):
    """Λ = diag(values)."""

    values: Tensor

    def matvec(self, vector: Tensor) -> Tensor:
        return self.values * vector

    def solve(self, vector: Tensor) -> Tensor:
        return vector / self.values

    def colour(self, noise: Tensor) -> Tensor:
        """R·noise, where RRᵀ = Λ⁻¹."""
        return noise * self._scale

    def logdet(self) -> Tensor:
        return self.values.log().sum()

    def diagonal(self) -> Tensor:
        return self.values

    def variance(self) -> Tensor:
        return 1 / self.values

    def dense(self) -> Tensor:
        return torch.diag(self.values)

    def scaled(self, factor: float) -> Diagonal:
        return Diagonal(self.values * factor)

    @cached_property
    def _scale(self) -> Tensor:
        return self.values.rsqrt()


@dataclass(frozen=True, eq=False)
class Full(Storable):
    """Λ = matrix, held in float64 because it squares the data's condition number."""

    matrix: Tensor

    def __post_init__(self) -> None:
        if self.matrix.dtype != torch.float64:
            object.__setattr__(self, "matrix", self.matrix.double())

    def matvec(self, vector: Tensor) -> Tensor:
        return (vector.double() @ self.matrix).to(vector.dtype)

    def solve(self, vector: Tensor) -> Tensor:
        return (vector.double() @ self.root @ self.root.T).to(vector.dtype)

    def colour(self, noise: Tensor) -> Tensor:
        return (noise.double() @ self.root.T).to(noise.dtype)

    def logdet(self) -> Tensor:
        return log_determinant(self.lower)

    def diagonal(self) -> Tensor:
        return self.matrix.diagonal()

    def variance(self) -> Tensor:
        return self.root.square().sum(1)

    def dense(self) -> Tensor:
        return self.matrix

    def scaled(self, factor: float) -> Full:
        return Full(self.matrix * factor)

    @cached_property
    def root(self) -> Tensor:
        """The upper triangular R with RRᵀ = Λ⁻¹."""
        return inverse_transposed(self.lower)

    @cached_property
    def lower(self) -> Tensor:
        """Cholesky's L, with LLᵀ = Λ."""
        lower = lower_factor(self.matrix)
        return torch.linalg.cholesky(self.matrix) if lower is None else lower  # torch raises

    @classmethod
    def from_covariance(cls, covariance: Tensor) -> Full:
        return cls(torch.cholesky_inverse(torch.linalg.cholesky(covariance.double())))

    def repaired(self) -> tuple[Full, float]:
        """A positive definite Λ + jitter·diag|Λ|, and the jitter: 0, or the least power of ten."""
        matrix = (self.matrix + self.matrix.T).mul_(0.5)
        scale = np.array([abs(one) or 1.0 for one in _diagonal(matrix).tolist()])
        for jitter in _JITTERS:
            raised = matrix + matrix.new_tensor(jitter * scale).diag() if jitter else matrix
            lower = lower_factor(raised)
            if lower is not None and (_diagonal(lower) ** 2 > 1e-14 * scale).all():
                repaired = Full(raised)
                vars(repaired)["lower"] = lower
                return repaired, jitter
        raise DivergenceError(
            "the fit diverged: the curvature is not finite; "
            "check the scale of the data and the priors"
        )


@dataclass(frozen=True, eq=False)
class Kronecker(Storable):
    """Λ = outputs ⊗ inputs + damping·I over a layer's matrix [W | b], with both factors in float64.

    The flat vector is W, row by row, and then b if `bias`.
    """

    outputs: Tensor  # (K, K)
    inputs: Tensor  # (D, D), where D counts the bias
    damping: float = 0.0
    bias: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "outputs", self.outputs.double())
        object.__setattr__(self, "inputs", self.inputs.double())

    def to_matrix(self, vector: Tensor) -> Tensor:
        rows = len(self.outputs)
        if not self.bias:
            return vector.unflatten(-1, (rows, -1))
        return torch.cat(
            [vector[..., :-rows].unflatten(-1, (rows, -1)), vector[..., -rows:, None]], -1
        )

    def to_vector(self, matrix: Tensor) -> Tensor:
        return (
            torch.cat([matrix[..., :-1].flatten(-2), matrix[..., -1]], -1)
            if self.bias
            else matrix.flatten(-2)
        )

    def matvec(self, vector: Tensor) -> Tensor:
        outputs, inputs = self.factors(vector.dtype)
        return self.to_vector(outputs @ self.to_matrix(vector) @ inputs) + self.damping * vector

    def solve(self, vector: Tensor) -> Tensor:
        left, right, values = self.eigen(vector.dtype)
        return self.to_vector(left @ (left.T @ self.to_matrix(vector) @ right / values) @ right.T)

    def colour(self, noise: Tensor) -> Tensor:
        left, right, values = self.eigen(noise.dtype)
        return self.to_vector(left @ (self.to_matrix(noise) * values.rsqrt()) @ right.T)

    def logdet(self) -> Tensor:
        return self.eigen(torch.float64)[2].log().sum()

    def diagonal(self) -> Tensor:
        return self.to_vector(
            torch.outer(self.outputs.diagonal(), self.inputs.diagonal()) + self.damping
        )

    def variance(self) -> Tensor:
        if (
            not self.damping
        ):  # a tenth of the work of an eigendecomposition, which matters for wide factors
            rows, columns = (
                Full(factor).repaired()[0].variance() for factor in (self.outputs, self.inputs)
            )
            return self.to_vector(torch.outer(rows, columns))
        left, right, values = self.eigen(torch.float64)
        return self.to_vector(left.square() @ (1 / values) @ right.square().T)

    def dense(self) -> Tensor:
        matrix = torch.kron(self.outputs.contiguous(), self.inputs.contiguous())
        order = self.to_vector(torch.arange(len(matrix)).view(len(self.outputs), -1))
        return matrix[order][:, order] + self.damping * torch.eye(len(matrix)).to(matrix)

    def scaled(self, factor: float) -> Kronecker:
        return Kronecker(self.outputs, self.inputs * factor, self.damping * factor, self.bias)

    def merged(self, other: Kronecker) -> Kronecker:
        """One product in place of a sum of two, so that the state does not grow with the tasks.

            Σ Gₜ ⊗ Aₜ  ≈  (Σ tr(Aₜ) Gₜ) ⊗ (Σ tr(Gₜ) Aₜ) / Σ tr(Gₜ) tr(Aₜ)

        This keeps both partial traces of the sum, does not depend on the order of its terms,
        and is exact when they share either factor up to scale.
        """
        outputs = self.inputs.trace() * self.outputs + other.inputs.trace() * other.outputs
        inputs = self.outputs.trace() * self.inputs + other.outputs.trace() * other.inputs
        total = outputs.trace().clamp_min(torch.finfo(torch.float64).tiny)
        return Kronecker(outputs / total, inputs, self.damping + other.damping, self.bias)

    def undamped(self) -> Kronecker:
        """The damping merged into the factors: exact when either is a multiple of the identity."""
        if not self.damping:
            return self
        outputs, inputs = (
            torch.eye(len(factor)).to(factor) for factor in (self.outputs, self.inputs)
        )
        product = Kronecker(self.outputs, self.inputs, 0.0, self.bias)
        return product.merged(Kronecker(outputs, self.damping * inputs, 0.0, self.bias))

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return (self.outputs, self.inputs) if dtype == torch.float64 else self._single_factors

    def eigen(self, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """Eigenvectors of outputs (K, K) and of inputs (D, D), and the eigenvalues of Λ (K, D)."""
        return self._eigen if dtype == torch.float64 else self._single_eigen

    @cached_property
    def _eigen(self) -> tuple[Tensor, ...]:
        rows, left = torch.linalg.eigh(self.outputs)
        columns, right = torch.linalg.eigh(self.inputs)
        # Below ε·largest an eigenvalue is rounding error, and may even be negative.
        rows, columns = (values.clamp_min(1e-16 * values[-1].abs()) for values in (rows, columns))
        return left, right, torch.outer(rows, columns) + self.damping

    @cached_property
    def _single_eigen(self) -> tuple[Tensor, ...]:
        return tuple(part.float() for part in self._eigen)

    @cached_property
    def _single_factors(self) -> tuple[Tensor, Tensor]:
        return self.outputs.float(), self.inputs.float()


@dataclass(frozen=True, eq=False)
class Sparse(Storable):
    """Λ by the entries of its upper triangle that are not zero, in float64 and on the CPU."""

    size: int
    places: Tensor  # (2, entries): the rows and the columns
    values: Tensor

    @classmethod
    def of(cls, matrix: sparse.sparray, **others: Any) -> Self:
        """From a symmetric matrix."""
        upper = sparse.triu(matrix.tocsr(), format="coo")
        places = torch.from_numpy(np.array(upper.coords, np.int32))
        return cls(matrix.shape[0], places, torch.from_numpy(upper.data), **others)

    def matvec(self, vector: Tensor) -> Tensor:
        return _Symmetric.apply(vector, self.matrix.dot)

    def solve(self, vector: Tensor) -> Tensor:
        return _by_columns(self._factor.solve, vector)

    def colour(self, noise: Tensor) -> Tensor:
        return _by_columns(self._factor.colour, noise)

    def logdet(self) -> Tensor:
        return self.values.new_tensor(self._factor.logdet)

    def diagonal(self) -> Tensor:
        return torch.from_numpy(self.matrix.diagonal())

    def variance(self) -> Tensor:
        entries = np.arange(self.size)
        return torch.from_numpy(self._factor.inverse[self._factor.plan.places(entries, entries)])

    def dense(self) -> Tensor:
        advice = "go on with Laplace(), or with no scheme, which keep it sparse"
        require_memory(f"a dense precision over {self.size:,} values", 8 * self.size**2, advice)
        return torch.from_numpy(self.matrix.toarray())

    def scaled(self, factor: float) -> Sparse:
        return Sparse(self.size, self.places, self.values * factor)

    @cached_property
    def matrix(self) -> sparse.csr_array:
        return symmetric(self.size, self.places.numpy(force=True), self.values.numpy(force=True))

    @cached_property
    def _factor(self) -> Factor:
        rows, columns = self.places.numpy(force=True)
        plan = Plan(self.size, rows, columns)
        values = self.values.numpy(force=True)
        factor = plan.factor(np.bincount(plan.places(rows, columns), values, plan.count))
        if factor is None:
            raise DivergenceError("the precision is not positive definite")
        return factor


def symmetric(size: int, ends: Any, values: np.ndarray) -> sparse.csr_array:
    """The sum of the values at (rows, columns), and of their mirror images off the diagonal."""
    rows, columns = ends
    half = sparse.csr_array((values / (1 + (rows == columns)), (rows, columns)), (size, size))
    return half + half.T


def _diagonal(matrix: Tensor) -> np.ndarray:
    return matrix.numpy().diagonal() if is_small(matrix) else matrix.diagonal().numpy(force=True)


def _by_columns(function: Callable[[np.ndarray], np.ndarray], vector: Tensor) -> Tensor:
    columns = vector.reshape(-1, vector.shape[-1]).double().numpy(force=True).T
    return torch.from_numpy(function(columns).T).to(vector).reshape(vector.shape)


class _Symmetric(torch.autograd.Function):
    """A product with a symmetric matrix of SciPy's, through which a prior can be differentiated."""

    @staticmethod
    def forward(context: Any, vector: Tensor, product: Any) -> Tensor:
        context.product = product
        return _by_columns(product, vector)

    @staticmethod
    def backward(context: Any, weights: Tensor) -> tuple[Tensor, None]:
        return _Symmetric.apply(weights, context.product), None


Precision = Diagonal | Kronecker | Full | Sparse
