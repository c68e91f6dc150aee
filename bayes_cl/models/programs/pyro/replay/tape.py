"""The kernels that one call of a function runs, to be run again on other values.

They are recorded beneath autograd and `vmap`. Each writes again into the tensor that it made the
first time, so a view costs nothing, and nor does what reads no input or leads to no result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tag, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

_MOST_BYTES = 2**21
_UNSEEN_READS = {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "untyped_storage"}
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}

# What these make depends on no values. The first is that of `torch.tensor(1.0)`.
_LITERALS = {
    *(aten.lift_fresh, aten.scalar_tensor, aten.zeros, aten.ones, aten.full),
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones),
}
# NumPy starts these in a fifth of the time, and they have only one way to round.
_IN_NUMPY = {
    aten.add: np.add,
    aten.add_: np.add,
    aten.sub: np.subtract,
    aten.sub_: np.subtract,
    aten.mul: np.multiply,
    aten.mul_: np.multiply,
    aten.neg: np.negative,
    aten.abs: np.absolute,
    aten.eq: np.equal,
    aten.ne: np.not_equal,
    aten.lt: np.less,
    aten.le: np.less_equal,
    aten.gt: np.greater,
    aten.ge: np.greater_equal,
    aten.isnan: np.isnan,
    aten.bitwise_and: np.bitwise_and,
    aten.bitwise_or: np.bitwise_or,
    aten.bitwise_not: np.invert,
}


class OtherBranch(Exception):
    """A value that Python has read is not the one that was recorded."""


class Kernel(NamedTuple):
    """One operation as it ran. `reads` and `writes` name storages."""

    operation: Any
    args: tuple
    kwargs: dict[str, Any]
    result: Any
    reads: set[int]
    writes: set[int]

    @property
    def may_refuse(self) -> bool:
        """Whether it matters even if no result needs it: as a branch, a check or an index."""
        tensors = _tensors((self.args, self.kwargs))
        indexes = any(one.dtype in (torch.int32, torch.long) for one in tensors)
        return not self.writes or (indexes and Tag.pointwise not in self.operation.tags)


@dataclass(frozen=True)
class Tape:
    inputs: list[np.ndarray]
    steps: list[Callable[[], Any]]
    results: list[np.ndarray]
    kind: type  # of the result: a tensor, or a tuple of them

    def replay(self, inputs: Sequence[Tensor]) -> Any:
        for own, given in zip(self.inputs, inputs, strict=True):
            own[...] = given.numpy()
        with np.errstate(all="ignore"):
            for step in self.steps:
                step()
        results = [torch.from_numpy(one.copy()) for one in self.results]
        return results[0] if self.kind is Tensor else getattr(self.kind, "_make", tuple)(results)


def recorded(function: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[Any, Tape | None]:
    """`function(*inputs)`, a tensor or a tuple of them; and its tape, if it can have one."""
    inputs = [one.clone() for one in inputs]
    with _Reads() as reads, _Recorder() as recorder:
        result = function(*inputs)
    results = result if isinstance(result, tuple) else [result]
    is_plain = all(type(one) is Tensor and not one.requires_grad for one in results)
    if reads.unseen or recorder.has_failed or not is_plain:
        return result, None
    try:
        steps = [*map(_step, _needed(recorder, results))]
        tape = Tape(
            [*map(Tensor.numpy, inputs)], steps, [*map(Tensor.numpy, results)], type(result)
        )
    except (TypeError, RuntimeError):  # NumPy lacks the dtype
        return result, None
    return tree_map_only(Tensor, Tensor.clone, result), tape


class _Reads(TorchFunctionMode):
    """Notes values that leave torch without a kernel."""

    unseen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _FROM_LISTS:
            given = (*args, *(kwargs or {}).values())
            self.unseen |= any(_tensors(one) for one in given if not isinstance(one, Tensor))
        self.unseen |= name in _UNSEEN_READS
        return func(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    """Notes each kernel.

    Attributes:
        made: the storages that the kernels have made. Any other may have changed by the next call.
        rewritten: those of them that were then changed in place.
    """

    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[Kernel] = []
        self.made: set[int] = set()
        self.rewritten: set[int] = set()
        self.has_failed = False
        self._bytes = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        had_failed, self.has_failed = self.has_failed, True  # the program may catch an error
        result = func(*args, **kwargs or {})
        if not had_failed:
            try:
                with torch._C.DisableTorchFunction():
                    self.has_failed = not self._note(func, args, kwargs or {}, result)
            except (RuntimeError, NotImplementedError):  # a sparse tensor has no one storage
                return result
        return result

    def _note(self, operation: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> bool:
        """False if a replay could be wrong."""
        given, tags = _tensors((args, kwargs)), operation.tags
        if operation.overloadpacket in _LITERALS:
            operation, args, kwargs, given = aten.clone.default, (result.clone(),), {}, []
        selects = operation is not aten.index.Tensor or any(
            one.dtype in (torch.bool, torch.uint8) for one in given[1:]
        )
        if Tag.nondeterministic_seeded in tags or (Tag.dynamic_output_shape in tags and selects):
            return False
        reads, writes = {*map(_storage, given)}, {*map(_storage, _tensors(result))}
        if operation._schema.is_mutable and Tag.inplace_view not in tags:
            self.rewritten |= writes
            if not (writes and writes <= self.made and _written(operation) == 1):
                return False
        elif writes & reads:  # a view
            return writes <= reads
        self.made |= writes
        self._bytes += sum(one.nbytes for one in _tensors(result))
        # Their shapes may yet be changed in place.
        args, kwargs, result = tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))
        self.kernels.append(Kernel(operation, args, kwargs, result, reads, writes))
        return self._bytes <= _MOST_BYTES


def _needed(recorder: _Recorder, results: Sequence[Tensor]) -> list[Kernel]:
    """The kernels between what may change and the results."""
    fixed = recorder.made - recorder.rewritten
    changing = []
    for kernel in recorder.kernels:
        if not kernel.reads | kernel.writes <= fixed:
            fixed -= kernel.writes
            changing.append(kernel)
    wanted = {*map(_storage, results)}
    needed = []
    for kernel in reversed(changing):
        if kernel.writes & wanted or kernel.may_refuse:
            wanted |= kernel.reads
            needed.append(kernel)
    return needed[::-1]


def _step(kernel: Kernel) -> Callable[[], Any]:
    operation, args, kwargs, result = kernel[:4]
    if isinstance(result, Tensor) and (step := _in_numpy(kernel)):
        return step
    run = partial(operation.op, *args, **kwargs)
    if operation._schema.is_mutable:
        return run
    if not kernel.writes:
        return partial(_require_same, run, result)
    if isinstance(result, Tensor) and (writing := _with_out(operation)):
        return partial(writing.op, *args, **kwargs, out=result)
    return partial(_copy_results, run, _tensors(result))


def _in_numpy(kernel: Kernel) -> Callable[[], Any] | None:
    kind, out = kernel.operation.overloadpacket, kernel.result.numpy()
    arrays = [one.numpy() if isinstance(one, Tensor) else one for one in kernel.args]
    if kind in (aten.clone, aten._to_copy) and np.can_cast(arrays[0].dtype, out.dtype):
        return partial(np.copyto, out, arrays[0])
    if kind is aten.where:
        return partial(_select, out, *arrays)
    dtypes = {one.dtype for one in _tensors(kernel.args)}
    is_float = dtypes in ({torch.float32}, {torch.float64})
    is_logic = dtypes == {torch.bool} and kind.__name__.startswith("bitwise")
    if kind not in _IN_NUMPY or kernel.kwargs or not (is_float or is_logic):
        return None
    function = _IN_NUMPY[kind]
    like = next(one for one in arrays if isinstance(one, np.ndarray))
    arrays = [np.asarray(one, like.dtype) for one in arrays]
    return partial(function, *arrays, out) if len(arrays) == function.nin else None


def _select(out: np.ndarray, chosen: np.ndarray, one: np.ndarray, other: np.ndarray) -> None:
    out[...] = np.where(chosen, one, other)


def _require_same(run: Callable[[], Any], recorded: Any) -> None:
    if run() != recorded:
        raise OtherBranch


def _copy_results(run: Callable[[], Any], results: list[Tensor]) -> None:
    found = run()
    for own, new in zip(
        results, [found] if type(found) is Tensor else _tensors(found), strict=True
    ):
        own.copy_(new)


@cache
def _with_out(operation: Any) -> Any:
    """Its overload that takes the same arguments and `out`, or None."""
    wanted = [(one.name, str(one.type)) for one in operation._schema.arguments]
    for name in operation.overloadpacket.overloads():
        other = getattr(operation.overloadpacket, name)
        own = [(one.name, str(one.type)) for one in other._schema.arguments]
        if own == [*wanted, ("out", "Tensor")]:
            return other
    return None


def _written(operation: Any) -> int:
    """How many of its arguments it changes."""
    return sum(one.is_write for one in operation._schema.arguments)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
