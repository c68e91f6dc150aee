"""What each tensor of a Pyro program is made from, by Pyro's provenance tracking."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pyro.ops.provenance import detach_provenance, get_provenance, track_provenance
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from bayes_cl.models.programs.call import SITE_VALUE, Call
from bayes_cl.posteriors import Sites
from bayes_cl.task import Rows

Sources = frozenset[str]
Evaluate = Callable[[Call, Sites, Rows], Any]

_TO_PYTHON = {
    "item",
    "tolist",
    "numpy",
    "__array__",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}
_SECOND_IS_A_PATTERN = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_WRITING = {"__setitem__", "index_put", "index_put_"}  # their last argument is no index
_WRAPPING = {"__getitem__", "take", "take_along_dim", *_WRITING}
_LOGICAL = {"__invert__", "__and__", "__or__", "__xor__", "bitwise_not", "where", "masked_fill"}


def provenance(evaluate: Evaluate, call: Call, point: Sites, rows: Rows) -> Any:
    """The result, with each tensor replaced by the rows and the "=sites" that it is made from."""
    with _Tracking() as tracking:
        result = evaluate(call, _tracked(point, SITE_VALUE), _tracked(rows))
    # A branch on a latent site may have decided anything.
    unseen = {name for name in tracking.in_python if name.startswith(SITE_VALUE)}
    return tree_map(lambda leaf: tracking.sources(leaf) | unseen, result)


def without_wrapping(evaluate: Evaluate, call: Call, point: Sites, rows: Rows) -> Any:
    """The result. Raises `IndexError` if an index that is made from the data is negative.

    Following the data is slow, so it waits until some index has been seen to be negative.
    """
    with suppress(IndexError), _Negatives() as negatives:  # the slow way names the data
        result = evaluate(call, point, rows)
        if not negatives.seen:
            return result
    call = replace(call, constants=_tracked(call.constants))
    with _NoWrapping(rows):
        return tree_map(_plain, evaluate(call, point, _tracked(rows)))


def whole_dtypes(
    evaluate: Evaluate, call: Call, rows: Rows, dtype: torch.dtype
) -> dict[str, torch.dtype]:
    """The rows that cannot be floats, as far as the program runs: long indices and bool masks."""
    whole = {
        name: values.clone() for name, values in rows.items() if not values.is_floating_point()
    }
    with suppress(Exception), _WholeUses(dtype) as uses:
        evaluate(call, {}, rows | _tracked(whole))
    return uses.dtypes


class Largest(TorchFunctionMode):
    """Notes the most numbers in any one tensor that is made."""

    size = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **kwargs or {})
        self.size = max(self.size, made.numel() if isinstance(made, Tensor) else 1)
        return made


class _Tracking(TorchFunctionMode):
    """Mends where `ProvenanceTensor` sees too much, in shapes, or too little, in writes.

    Attributes:
        in_python: the sources of all values that have left torch, as in `if slope > 0`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.in_python: Sources = frozenset()
        self._written: dict[int, tuple[Tensor, Sources]] = {}  # holding it keeps its id unique

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves, tree = tree_flatten((args, kwargs or {}), _is_shape)
        sources = list(map(self.sources, leaves))
        if not any(sources):
            return func(*args, **kwargs or {})

        def apply(values: list[Any]) -> Any:
            plain_args, plain_kwargs = tree_unflatten(values, tree)
            return func(*plain_args, **plain_kwargs)

        name = getattr(func, "__name__", "")
        plain = list(map(_plain, leaves))
        result = self.run(name, apply, plain, sources)
        if name == "broadcast_tensors":
            return tuple(map(track_provenance, result, sources))
        sources = _read(name, plain, sources)
        if name in _TO_PYTHON:
            self.in_python = self.in_python.union(*sources)
            return result
        if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
            target = _storage(plain[0])
            self._written[id(target)] = target, frozenset().union(*sources)
        return tree_map(lambda part: self._track(part, plain, sources), result, is_leaf=_is_shape)

    def sources(self, leaf: Any) -> Sources:
        if not isinstance(leaf, Tensor):
            return frozenset()
        written = self._written and self._written.get(id(_storage(_plain(leaf))))
        return get_provenance(leaf) | (written[1] if written else frozenset())

    def run(self, name: str, apply: Any, leaves: list[Any], sources: list[Sources]) -> Any:
        return apply(leaves)

    def _track(self, result: Any, leaves: list[Any], sources: list[Sources]) -> Any:
        if not isinstance(result, Tensor):
            return result
        return track_provenance(result, frozenset().union(*sources))


class _Negatives(TorchFunctionMode):
    """Notes whether any array that `_NoWrapping` would look at has a negative entry."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _WRAPPING or name in _TO_PYTHON:
            leaves = tree_flatten((args, kwargs or {}), _is_shape)[0]
            indices = (leaves[place] for place in _index_places(name, leaves))
            arrays = (one for one in indices if isinstance(one, Tensor | np.ndarray))
            self.seen = self.seen or any((one < 0).any() for one in arrays)
        return func(*args, **kwargs or {})


class _NoWrapping(_Tracking):
    """Torch counts a negative index from the end, and −1 is pandas' code for a missing category."""

    def __init__(self, rows: Rows) -> None:
        super().__init__()
        self.rows = rows

    def sources(self, leaf: Any) -> Sources:
        return self.in_python if isinstance(leaf, np.ndarray) else super().sources(leaf)

    def run(self, name: str, apply: Any, leaves: list[Any], sources: list[Sources]) -> Any:
        leaves_torch = name in _TO_PYTHON  # and cannot be followed further
        if leaves_torch and not sources[0] & self.rows.keys():
            return apply(leaves)
        for place in _index_places(name, leaves):
            if sources[place] and (leaves[place] < 0).any():
                names = ", ".join(sorted(sources[place]))
                least = int(leaves[place].min())
                raise IndexError(f"index {least}, made from {names}, is out of bounds")
        return apply(leaves)


class _WholeUses(_Tracking):
    """Follows whole numbers while they keep their dtype, to the operations that refuse floats."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.dtypes: dict[str, torch.dtype] = {}

    def run(self, name: str, apply: Any, leaves: list[Any], sources: list[Sources]) -> Any:
        def as_floats(places: list[int]) -> list[Any]:
            return [one.to(self.dtype) if at in places else one for at, one in enumerate(leaves)]

        tracked = [place for place, own in enumerate(sources) if own]
        for place in tracked:
            try:
                apply(as_floats([place]))
            except (IndexError, RuntimeError, TypeError):
                try:  # it may be another argument that must be a float
                    apply(as_floats(tracked))
                except (IndexError, RuntimeError, TypeError):
                    kind = torch.bool if name in _LOGICAL else leaves[place].dtype
                    for source in sources[place]:  # an index stays one, whatever else it is
                        if self.dtypes.get(source) != torch.long:
                            self.dtypes[source] = kind
        try:
            return apply(leaves)
        except RuntimeError:  # as in a matrix product, or `1 - flag`
            return apply(as_floats(tracked))

    def _track(self, result: Any, leaves: list[Any], sources: list[Sources]) -> Any:
        alike = [
            own
            for leaf, own in zip(leaves, sources, strict=True)
            if own and leaf.dtype == getattr(result, "dtype", None)
        ]
        return super()._track(result, leaves, alike)


def _index_places(name: str, leaves: list[Any]) -> range:
    """Which of an operation's arguments are indices, or may become so in Python."""
    if name in _WRAPPING:
        return range(1, len(leaves) - (name in _WRITING))
    return range(name in _TO_PYTHON and (name == "__int__" or not leaves[0].is_floating_point()))


def _read(name: str, leaves: list[Any], sources: list[Sources]) -> list[Sources]:
    """`sources`, less those of the arguments whose values make no difference to the result."""
    none: list[Sources] = [frozenset()] * len(sources)
    if name.startswith("new_") or name.endswith("_like"):
        return none[:1] + sources[1:]
    if name in _SECOND_IS_A_PATTERN:
        return sources[:1] + none[1:]
    scaled = name in ("mul", "__mul__", "__rmul__", "pow", "__pow__") and len(leaves) == 2
    if scaled and not sources[1] and not torch.as_tensor(leaves[1]).any():
        return none  # `LocScaleReparam(0.0)` has a Normal(0 · loc, scale⁰)
    return sources


def _tracked(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    return {
        name: track_provenance(one, frozenset([prefix + name])) if isinstance(one, Tensor) else one
        for name, one in values.items()
    }


def _plain(leaf: Any) -> Any:
    return detach_provenance(leaf) if isinstance(leaf, Tensor) else leaf


def _is_shape(value: Any) -> bool:
    """It would come back from a tree as a plain tuple."""
    return isinstance(value, torch.Size)


def _storage(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base
