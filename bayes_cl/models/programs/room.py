"""Plates that grow, padded to a few sizes so that a new group needs no tracing and no compiling."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from bayes_cl.models.schema import Shape
from bayes_cl.posteriors import Layout, Sites


def padded_sizes(sizes: dict[str, int]) -> dict[str, int]:
    """17, 33, 65, …, and 2 more for each further plate, so that an axis shows whose it is."""
    return {
        name: (1 << max(4, (size - 1).bit_length())) + 1 + 2 * place
        for place, (name, size) in enumerate(sizes.items())
    }


@dataclass(frozen=True, eq=False)
class Room:
    """How a program's sites lie in those of the same program with larger plates.

    Attributes:
        sizes: the arguments that size those plates, with their real values.
        layout: of the padded sites.
    """

    sizes: dict[str, int]
    layout: Layout

    @cached_property
    def _real(self) -> dict[int, int]:
        return dict(zip(padded_sizes(self.sizes).values(), self.sizes.values(), strict=True))

    def real_shape(self, shape: Shape) -> Shape:
        return tuple(self._real.get(length, length) for length in shape)

    def cropped(self, tree: Any) -> Any:
        """Each tensor without its padding. Rows and draws are padded to even numbers, or to 1."""
        return tree_map_only(
            Tensor, lambda one: one[tuple(map(slice, self.real_shape(one.shape)))], tree
        )

    def padded(self, theta: Sites, fill: float | None = None) -> Sites:
        """{site: (…, *shape)}. With no `fill` the last entries repeat, and so are possible."""

        def lengthened(values: Tensor, shape: Shape) -> Tensor:
            for axis, length in enumerate(shape, values.dim() - len(shape)):
                if (real := values.shape[axis]) != length:
                    values = values.index_select(axis, torch.arange(length).clamp_max(real - 1))
                    if fill is not None:
                        values.narrow(axis, real, length - real).fill_(fill)
            return values

        return {name: lengthened(one, self.layout.get(name, ())) for name, one in theta.items()}

    @cached_property
    def places(self) -> Tensor:
        """(size,): where each real entry lies in a padded flat vector."""
        places = self.cropped(self.layout.unflatten(torch.arange(self.layout.size)))
        return torch.cat([one.flatten() for one in places.values()])

    @cached_property
    def sources(self) -> Tensor:
        """(padded size,): the real entry that each entry of a padded flat vector repeats."""
        real = Layout({name: self.real_shape(shape) for name, shape in self.layout.items()})
        return self.layout.flatten(self.padded(real.unflatten(torch.arange(real.size))))
