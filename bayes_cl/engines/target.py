"""A density that can find its own mode: what a scheme makes of a model, a prior and some tasks."""

from typing import Any, Self

import torch
from torch import Tensor

from bayes_cl.engines.newton import Mode, find_mode
from bayes_cl.models import Density
from bayes_cl.models.density.engine import Expansion
from bayes_cl.posteriors import Sites


class Target(Density):
    """prior × likelihood, over flat vectors in the order of `layout`."""

    _last: Mode | None = None  # a scheme goes on to ask for what the search has just seen

    def mode(self, start: Tensor | None = None) -> tuple[Tensor, bool]:
        """A local maximum (size,) by damped Newton steps, and whether they converged."""
        self._last = found = find_mode(self, self.initial() if start is None else start)
        return found.point.clone(), found.converged

    def precision(self, at: Tensor) -> Tensor:
        """`curvature` as a dense matrix, in float64."""
        seen = self._seen(at[None])
        return seen.precision.clone() if seen else self.curvature(at).dense()

    def log_prob(self, flat: Tensor) -> Tensor:
        seen = self._seen(flat)
        return seen.value[None].to(flat, copy=True) if seen else super().log_prob(flat)

    def units(self) -> Sites:
        """What stands for 1 in each entry's start and steps."""
        stretches = self.model.network.stretches(self.tasks) if self.model.network else {}
        point = self.layout.unflatten(self.initial())
        return {name: torch.full_like(one, stretches.get(name, 1.0)) for name, one in point.items()}

    def _seen(self, flat: Tensor) -> Expansion | None:
        last = self._last
        is_there = last and not flat.requires_grad and flat.equal(last.point[None].to(flat))
        return last.expansion if last and is_there else None

    def _with(self, **changes: Any) -> Self:
        return super()._with(_last=None, **changes)
