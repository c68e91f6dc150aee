"""A few real rows to try a module on, and a record of the operations that it applies to them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bayes_cl.posteriors import Sites
from bayes_cl.task import Rows, Task

Forward = Callable[[Sites, Rows], Tensor]  # (weights, inputs) → (N, …)

MOVES = {  # the operations that change no value
    *("__getitem__", "clone", "contiguous", "flatten", "float", "movedim", "permute", "reshape"),
    *("squeeze", "to", "transpose", "unsqueeze", "view"),
}


@dataclass(frozen=True)
class Probe:
    """Five rows, and the same as seven in another order: no other axis can have both lengths."""

    count: ClassVar[int] = 5
    order: ClassVar[list[int]] = [4, 3, 1, 2, 0, 3, 3]

    rows: Rows

    @classmethod
    def of(cls, task: Task) -> Probe:
        """Rows from all over the task. The numbers of a lone row are scaled, to have several."""
        places = torch.linspace(0, len(task) - 1, cls.count, dtype=torch.float64).round().long()
        probe = cls(task[places].inputs)
        if probe.varies:
            return probe
        scales = torch.linspace(1, 0.5, cls.count)
        scaled = {
            name: (values.movedim(0, -1) * scales.to(values)).movedim(-1, 0).contiguous()
            for name, values in probe.rows.items()
            if values.is_floating_point()
        }
        return cls(probe.rows | scaled)

    @property
    def varies(self) -> bool:
        return any(bool((values != values[0]).any()) for values in self.rows.values())

    @property
    def reordered(self) -> Rows:
        return self.take(self.order)

    def take(self, places: list[int]) -> Rows:
        return {name: values[places] for name, values in self.rows.items()}


class Call(NamedTuple):
    func: Any
    args: Any
    kwargs: dict[str, Any]
    result: Any

    @property
    def name(self) -> str:
        return getattr(self.func, "__name__", "")

    @property
    def bias(self) -> Tensor | None:
        return self.args[2] if len(self.args) > 2 else self.kwargs.get("bias")

    @property
    def operands(self) -> list[Tensor]:
        return _tensors((self.args, self.kwargs))

    @property
    def results(self) -> list[Tensor]:
        return _tensors(self.args[0] if self.name == "__setitem__" else self.result)

    def on(self, x: Tensor) -> Tensor:
        """The same operation on another first argument."""
        return self.func(x, *self.args[1:], **self.kwargs)


def record(forward: Forward, weights: Sites, rows: Rows) -> tuple[list[Call], Tensor]:
    """The operations of one forward pass, and its outputs."""
    with Recorder() as recorder:
        outputs = forward(weights, rows)
    return recorder.calls, outputs


def agree(first: Tensor, second: Tensor, tolerance: float = 10.0) -> bool:
    """Equal to within `tolerance` · √ε of the largest, since batches of other sizes round apart."""
    if first.shape != second.shape:
        return False
    epsilon = max(torch.finfo(first.dtype).eps, torch.finfo(torch.float32).eps)
    first, second = (values.nan_to_num(0, 0, 0) for values in (first, second))
    gap = (first - second).abs().max()
    return bool(gap <= min(0.1, tolerance * epsilon**0.5) * first.abs().max())


class Recorder(TorchFunctionMode):
    """Records each operation that does more than read a tensor's shape, dtype or device."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if type(result) not in (int, torch.Size, torch.dtype, torch.device):
            self.calls.append(Call(func, args, kwargs or {}, result))
        return result


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
