"""What one draw of the sites predicts."""

from typing import NamedTuple

from torch import Tensor


class Moments(NamedTuple):
    """The observation's distribution for each draw and row: tensors of shape (S, N, …)."""

    mean: Tensor
    noise: Tensor  # its variance, given the draw
    probs: Tensor | None = None  # (S, N, classes), for classifiers
    spread: Tensor | float = 0.0  # model variance that was integrated out rather than drawn
