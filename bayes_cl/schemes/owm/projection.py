"""Deep OWM's state for one layer, and its projected step."""

import torch
from torch import Tensor

from bayes_cl.models.networks.curvature import gram
from bayes_cl.posteriors import Full


class Projector:
    """A layer's [W | b], the second moment of its past inputs Φ − αI, and the projector αP = αΦ⁻¹.

    `alpha` may be None until the layer has past inputs, as the projector is then the identity.
    """

    def __init__(self, matrix: Tensor, moment: Tensor, alpha: float | None) -> None:
        self.start = matrix
        self.matrix = matrix.clone()
        self._moment = moment.clone()
        self.alpha = alpha
        self._waiting: list[Tensor] = []  # rows enter the moment in blocks, which is far cheaper
        self._waiting_rows = 0
        self.velocity = torch.zeros_like(matrix)
        self.projector: Tensor | None = None
        if alpha is not None and moment.any():
            root = Full(self.phi()).repaired()[0].root
            self.projector = (alpha * root @ root.T).to(matrix)

    @property
    def moment(self) -> Tensor:
        return self._gather()

    def _gather(self) -> Tensor:
        if self._waiting:
            self._moment += gram(torch.cat(self._waiting).double())
            self._waiting = []
            self._waiting_rows = 0
        return self._moment

    def phi(self) -> Tensor:
        return self.moment + (self.alpha or 0.0) * torch.eye(len(self.moment)).to(self.moment)

    def direction(self, gradients: Tensor, inputs: Tensor, weight_decay: float = 0.0) -> Tensor:
        """∇W·αP, with ∇W = gᵀa + weight_decay·W for g (N, K) and a (N, D)."""
        factors = [gradients.T, inputs]
        if weight_decay:
            factors = [torch.addmm(self.matrix, gradients.T, inputs, beta=weight_decay)]
        if self.projector is not None:
            factors.append(self.projector)
        return torch.linalg.multi_dot(factors) if len(factors) > 1 else factors[0]

    def step(self, direction: Tensor, lr: float, momentum: float) -> None:
        """Momentum sums projected directions, so it cannot leak out of the projection."""
        self.matrix.sub_(self.velocity.mul_(momentum).add_(direction), alpha=lr)

    def pull_back(self, rate: float) -> None:
        """An implicit step on ½ · rate · ‖W − start‖², which is stable at any rate."""
        self.matrix.lerp_(self.start, rate / (1 + rate))

    def absorb(self, rows: Tensor, now: bool = False) -> None:
        """Φ += rowsᵀrows. With `now` the projector follows at once, by Woodbury's identity."""
        self._waiting.append(rows)
        self._waiting_rows += len(rows)
        if self._waiting_rows >= 256:
            self._gather()
        if now:
            assert self.alpha is not None
            if self.projector is None:
                self.projector = torch.eye(len(self.moment)).to(rows)
            gains = rows @ self.projector
            inner = gains @ rows.T + self.alpha * torch.eye(len(rows)).to(rows)
            self.projector.addmm_(gains.T, torch.linalg.solve(inner, gains), alpha=-1)
