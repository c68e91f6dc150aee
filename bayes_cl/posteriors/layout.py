"""How named sites lie in one flat vector."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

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

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self._shapes.values()]

    @cached_property
    def size(self) -> int:
        return sum(self.sizes)

    def __getitem__(self, name: str) -> tuple[int, ...]:
        return self._shapes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)

    def __repr__(self) -> str:
        return f"Layout({self._shapes})"

    def __or__(self, other: Mapping[str, Iterable[int]]) -> Layout:
        return Layout({**self, **other})

    def only(self, names: Iterable[str]) -> Layout:
        return Layout({name: self[name] for name in names})

    def flatten(self, values: Mapping[str, Tensor]) -> Tensor:
        """{name: (…, *shape)} → (…, size)."""
        parts = [
            values[name].reshape(*values[name].shape[: values[name].dim() - len(shape)], size)
            for (name, shape), size in zip(self.items(), self.sizes, strict=True)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def unflatten(self, flat: Tensor) -> Sites:
        """(…, size) → {name: (…, *shape)}."""
        parts = flat.split(self.sizes, -1)
        return {
            name: part.reshape(flat.shape[:-1] + shape)
            for (name, shape), part in zip(self.items(), parts, strict=True)
        }

    def positions(self, names: Iterable[str]) -> Tensor:
        """Where the elements of these sites lie in the flat vector."""
        return self.only(names).flatten(self.unflatten(torch.arange(self.size)))
