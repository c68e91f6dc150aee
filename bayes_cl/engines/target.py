"""A density that can find its own mode: what a scheme makes of a model, a prior and some tasks."""

from torch import Tensor

from bayes_cl.engines.newton import find_mode
from bayes_cl.models import Density


class Target(Density):
    """prior × likelihood, over flat vectors in the order of `layout`."""

    def mode(self, start: Tensor | None = None) -> tuple[Tensor, bool]:
        """A local maximum (size,) by damped Newton steps, and whether they converged."""
        return find_mode(self, self.initial() if start is None else start)

    def precision(self, at: Tensor) -> Tensor:
        """`curvature` as a dense matrix, in float64."""
        return self.curvature(at).dense()
