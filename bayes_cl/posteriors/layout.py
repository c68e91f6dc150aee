"""How named sites lie in one flat vector."""

from __future__ import annotations

import math
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping

import torch
from torch import Tensor

Sites = dict[str, Tensor]


def settled(values: Sites) -> Sites:
    """Detached, and laid out as in a loaded checkpoint: sums over a view can round differently."""
    return {
        name: value.detach()
        if value.is_contiguous() and not value.storage_offset()
        else value.detach().clone(memory_format=torch.contiguous_format)
        for name, value in values.items()
    }


def exported_name(name: object) -> str:
    """A slash, as from `scope` or a dict's item, separates groups in netCDF and in a DataTree."""
    return str(name).replace("/", ".")


class Layout(Mapping[str, tuple[int, ...]]):
    """An ordered map from site name to shape."""

    def __init__(self, shapes: Mapping[str, Iterable[int]]) -> None:
        self._shapes = {name: tuple(shape) for name, shape in shapes.items()}
        self.sizes = [*map(math.prod, self._shapes.values())]
        self.size = sum(self.sizes)

    def __getitem__(self, name: str) -> tuple[int, ...]:
        return self._shapes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)

    # The dict's own are many times quicker than those that a Mapping makes from the three above.
    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __eq__(self, other: object) -> bool:
        return self._shapes == (other._shapes if isinstance(other, Layout) else other)

    def keys(self) -> KeysView[str]:
        return self._shapes.keys()

    def items(self) -> ItemsView[str, tuple[int, ...]]:
        return self._shapes.items()

    def __repr__(self) -> str:
        return f"Layout({self._shapes})"

    def __or__(self, other: Mapping[str, Iterable[int]]) -> Layout:
        return self if self == other else Layout({**self, **other})

    def only(self, names: Iterable[str]) -> Layout:
        names = [*names]
        return self if names == [*self._shapes] else Layout({name: self[name] for name in names})

    def flatten(self, values: Mapping[str, Tensor]) -> Tensor:
        """{name: (…, *shape)} → (…, size)."""
        parts = []
        for (name, shape), size in zip(self._shapes.items(), self.sizes, strict=True):
            value = values[name]
            parts.append(value.reshape(*value.shape[: value.ndim - len(shape)], size))
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def unflatten(self, flat: Tensor) -> Sites:
        """(…, size) → {name: (…, *shape)}."""
        parts = flat.split_with_sizes(self.sizes, -1) if len(self.sizes) != 1 else [flat]
        return {
            name: part.reshape((*flat.shape[:-1], *shape))
            for (name, shape), part in zip(self.items(), parts, strict=True)
        }

    def positions(self, names: Iterable[str]) -> Tensor:
        """Where the elements of these sites lie in the flat vector."""
        return self.only(names).flatten(self.unflatten(torch.arange(self.size)))
