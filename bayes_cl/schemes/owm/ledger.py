"""OWM's posterior while one update rewrites it, layer by layer."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bayes_cl.errors import InputError
from bayes_cl.models.networks.layers import Layer, join_matrix, split_matrix
from bayes_cl.models.networks.likelihoods import NOISE
from bayes_cl.posteriors import Block, Gaussian, Kronecker


class Ledger:
    """A Gaussian, and the numbers in its `state`: each layer's α and gain, and the residuals so far."""

    def __init__(self, prior: Gaussian, forgetting: float = 1.0) -> None:
        self.posterior, self.forgetting = prior, forgetting
        self._discounted: set[str] = set()

    def read(self, owner: str, name: str) -> float | None:
        return self.posterior.state.get(f"{owner}/{name}")

    def write(self, owner: str, **numbers: float) -> None:
        state = {f"{owner}/{name}": value for name, value in numbers.items()}
        self.posterior = replace(self.posterior, state={**self.posterior.state, **state})

    def weights(self, layer: Layer) -> Tensor:
        """[W | b] in double precision, without the gain that turns a classifier's outputs into logits."""
        return join_matrix(layer, self.posterior.loc).double() / (
            self.read(layer.weight, "gain") or 1.0
        )

    def moment(self, layer: Layer) -> Tensor:
        """Σ aaᵀ over the layer's past inputs: Φ − αI."""
        phi = self.posterior.layer_precision(layer.sites).inputs
        return phi - (self.read(layer.weight, "alpha") or 0.0) * torch.eye(len(phi)).to(phi)

    def set_layer(
        self, layer: Layer, matrix: Tensor, phi: Tensor, variance: float, alpha: float
    ) -> None:
        """N([W | b] = matrix, variance · I ⊗ Φ⁻¹)."""
        loc = self.posterior.loc
        parts = split_matrix(layer, matrix.to(loc[layer.weight]), loc)
        precision = Kronecker(
            torch.eye(len(matrix)).to(phi) / variance, phi, bias=layer.bias is not None
        )
        self._put(
            Gaussian(
                {name: part.contiguous() for name, part in parts.items()},
                (Block(layer.sites, precision),),
            )
        )
        self.write(layer.weight, alpha=alpha)

    def pool(self, owner: str, squares: float, values: float) -> float:
        """The residual variance of all tasks so far. If the noise is inferred, its site follows."""
        kept = 1.0 if owner in self._discounted else self.forgetting
        self._discounted.add(owner)
        squares += kept * (self.read(owner, "squares") or 0.0)
        values += kept * (self.read(owner, "values") or 0.0)
        self.write(owner, squares=squares, values=values)
        variance = max(squares / values, 1e-12)
        if owner == NOISE:
            number = self.posterior.loc[NOISE].new_tensor
            self._put(
                Gaussian.from_diagonal(
                    {NOISE: number(math.log(variance) / 2)}, {NOISE: number(2 * values)}
                )
            )
        return variance

    def _put(self, part: Gaussian) -> None:
        self.posterior = self.posterior.split(part.loc)[1] | part


def for_each(
    layers: Sequence[Layer], setting: float | Sequence[float] | None
) -> dict[Layer, float | None]:
    """A setting that is given once, or once for each layer."""
    values = setting if isinstance(setting, Sequence) else [setting] * len(layers)
    if len(values) != len(layers):
        raise InputError(
            f"OWM was given {len(values)} values of alpha or alpha_decay, for {len(layers)} layers"
        )
    return dict(zip(layers, values, strict=True))
