"""Fixed random feature maps, for an exact readout. They hold only buffers, so none is Bayesian."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bayes_cl.errors import require_count, require_positive

__all__ = ["RandomContext", "RandomConvolutions", "RandomFourier"]


class RandomFourier(nn.Module):
    """φ(x) = √(2/D) cos(Wx + b), so that φ(x)ᵀφ(x′) ≈ exp(−‖x − x′‖² / 2ℓ²).

    These are the random Fourier features of Rahimi and Recht (2007).

    Args:
        in_features: the size of a flattened row.
        out_features: D.
        length_scale: ℓ, in the units of x.
        seed: decides W and b. By default torch's global generator does, as for any layer.
    """

    frequencies: Tensor
    phases: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        length_scale: float = 1.0,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        require_count(in_features=in_features, out_features=out_features)
        require_positive(length_scale=length_scale)
        generator = _generator(seed)
        self.out_features = out_features
        self.register_buffer(
            "frequencies",
            torch.randn(out_features, in_features, generator=generator) / length_scale,
        )
        self.register_buffer("phases", 2 * math.pi * torch.rand(out_features, generator=generator))

    def forward(self, x: Tensor) -> Tensor:
        return (
            math.sqrt(2 / self.out_features)
            * F.linear(x.flatten(1), self.frequencies, self.phases).cos()
        )


class RandomConvolutions(nn.Module):
    """Random zero-mean filters, a ReLU, overlapping average pooling to a grid, and a square root.

    Args:
        shape: (channels, height, width) of an image; rows may come flattened.
        filters: how many.
        size: the side of a filter.
        grid: the side of the pooled grid, so that `out_features` = filters · grid².
        seed: decides the filters. By default torch's global generator does.
    """

    kernels: Tensor

    def __init__(
        self,
        shape: tuple[int, int, int],
        filters: int = 128,
        size: int = 5,
        grid: int = 5,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        require_count(filters=filters, size=size, grid=grid)
        self.shape = shape
        self.grid = grid
        self.out_features = filters * grid**2
        kernels = torch.randn(filters, shape[0], size, size, generator=_generator(seed))
        kernels = kernels - kernels.mean((1, 2, 3), keepdim=True)
        self.register_buffer("kernels", F.normalize(kernels.flatten(1), dim=1).view_as(kernels))

    def forward(self, x: Tensor) -> Tensor:
        # A few images at a time, so that their maps stay in the cache.
        return torch.cat(
            [self._features(images) for images in x.reshape(-1, *self.shape).split(16)]
        )

    def _features(self, images: Tensor) -> Tensor:
        maps = F.conv2d(images, self.kernels).relu_()
        rows, columns = (self._windows(length).to(maps) for length in maps.shape[-2:])
        return ((maps @ columns).mT @ rows).flatten(1).sqrt()

    def _windows(self, length: int) -> Tensor:
        """(length, grid): triangular windows, each reaching to its neighbours' centres."""
        spacing = length / (self.grid + 1)
        centres = spacing * torch.arange(1, self.grid + 1) - 0.5
        return (1 - (torch.arange(length)[:, None] - centres).abs() / spacing).clamp_min(
            0
        ) / spacing


class RandomContext(nn.Module):
    """h = ReLU(xW) ⊙ ReLU(cV), rescaled to the length of x (Zeng et al., 2019).

    Each context c turns the features into another subspace, so one readout can give one x a
    different answer in each.

    Args:
        in_features: the size of a flattened x.
        context_features: the size of c.
        out_features: the units.
        seed: decides W and V. By default torch's global generator does.
    """

    input_weights: Tensor
    context_weights: Tensor

    def __init__(
        self,
        in_features: int,
        context_features: int,
        out_features: int = 4000,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        require_count(
            in_features=in_features, context_features=context_features, out_features=out_features
        )
        generator = _generator(seed)
        self.out_features = out_features
        for name, size in (("input_weights", in_features), ("context_weights", context_features)):
            self.register_buffer(name, torch.randn(size, out_features, generator=generator))

    def forward(self, x: Tensor, c: Tensor) -> Tensor:
        x = x.flatten(1)
        h = (x @ self.input_weights).relu() * (c @ self.context_weights).relu()
        return F.normalize(h, dim=1) * x.norm(dim=1, keepdim=True)


def _generator(seed: int | None) -> torch.Generator | None:
    return None if seed is None else torch.Generator().manual_seed(seed)
