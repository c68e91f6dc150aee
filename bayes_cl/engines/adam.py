"""Adam and its annealing, for fits whose steps are so short that an optimiser's overhead shows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_SETTINGS: dict[str, Any] = {
    "beta1": 0.9,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


def decay(step: int, steps: float) -> float:
    """1 for the first half of the steps, then linearly down to 0."""
    return min(1.0, 2 * (1 - step / steps))


class Adam:
    """torch's fused kernel without its `Optimizer`, which costs seconds to import and 0.3 ms a step."""

    def __init__(
        self, params: Sequence[Tensor], lr: float, steps: float, beta2: float = 0.99
    ) -> None:
        self.params, self.lr, self.steps, self.beta2, self.taken = list(params), lr, steps, beta2, 0
        self.means, self.squares = ([torch.zeros_like(param) for param in params] for _ in range(2))
        self.values = [param.detach() for param in params]
        self.count = torch.zeros((), dtype=torch.float32, device=params[0].device)

    def step(self, gradients: Sequence[Tensor]) -> None:
        lr = self.lr * decay(self.taken, self.steps)
        self.count.add_(1)
        self.taken += 1
        state = (
            self.values,
            [gradient.contiguous() for gradient in gradients],
            self.means,
            self.squares,
        )
        torch._fused_adam_(
            *state, [], [self.count] * len(self.params), lr=lr, beta2=self.beta2, **_SETTINGS
        )


@contextmanager
def without_denormals() -> Iterator[None]:
    """A dead unit's gradients decay into denormal numbers, on which many processors are very slow."""
    flushed = bool(torch.tensor(1e-30, dtype=torch.float32) * 1e-10 == 0)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushed)
