"""Adam and its annealing, for steps so short that an optimiser's overhead shows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim.adam import adam


def decay(step: int, steps: float) -> float:
    """1 for the first half of the steps, then linearly down to 0."""
    return min(1.0, 2 * (1 - step / steps))


class Adam:
    """torch's functional fused Adam. Its `Optimizer` costs seconds to import and 0.3 ms a step."""

    def __init__(
        self, params: Sequence[Tensor], lr: float, steps: float, beta2: float = 0.99
    ) -> None:
        self.params = list(params)
        self.lr, self.steps, self.beta2 = lr, steps, beta2
        self.taken = 0
        self.values = [param.detach() for param in params]
        self.means = [torch.zeros_like(param) for param in params]
        self.squares = [torch.zeros_like(param) for param in params]
        self.counts = [param.new_zeros((), dtype=torch.float32) for param in params]

    def step(self, gradients: Sequence[Tensor]) -> None:
        adam(
            self.values,
            [gradient.contiguous() for gradient in gradients],
            self.means,
            self.squares,
            max_exp_avg_sqs=[],
            state_steps=self.counts,
            fused=True,
            lr=self.lr * decay(self.taken, self.steps),
            beta1=0.9,
            beta2=self.beta2,
            eps=1e-8,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )
        self.taken += 1


@contextmanager
def without_denormals() -> Iterator[None]:
    """A dead unit's gradients decay into denormal numbers, which slow many processors down."""
    flushed = bool(torch.tensor(1e-30, dtype=torch.float32) * 1e-10 == 0)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushed)
