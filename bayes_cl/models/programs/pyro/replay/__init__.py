"""Small evaluations of a Pyro program that recur, without its handlers, `vmap` and autograd.

`tape` records the arithmetic of one, and `surroundings` watches what else the program may read.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.utils._pytree import tree_leaves

from bayes_cl.models.programs.call import Call
from bayes_cl.models.programs.pyro.replay.surroundings import Surroundings
from bayes_cl.models.programs.pyro.replay.tape import Tape, recorded
from bayes_cl.randomness import exclusive

_RUNS_BEFORE = 12  # a recording costs about as much as these
_REPLAYS_A_TRIAL = 256
_MOST_NUMBERS = 2**15  # in the inputs. With more, the arithmetic outweighs the rest.
_MOST_KINDS = 24


@dataclass
class _Kind:
    """Evaluations that differ only in the values of their tensors."""

    runs: int = 0
    due: int = _RUNS_BEFORE  # the run that is to be recorded
    replays: int = 0
    tape: Tape | None = None
    surroundings: Surroundings | None = None

    def drop(self) -> None:
        """Each recording that was of no use makes the next wait longer."""
        self.tape, self.replays, self.due = None, 0, 4 * self.runs


class Replays:
    """One model's tapes. They go when it goes, and a copy of it starts without any."""

    def __init__(self) -> None:
        self._kinds: OrderedDict[Hashable, _Kind] = OrderedDict()

    def __reduce__(self) -> tuple[type, tuple]:
        return Replays, ()

    @exclusive
    def run(
        self,
        name: Hashable,
        calls: Sequence[Call],
        function: Callable[..., Any],
        inputs: Sequence[Tensor],
    ) -> Any:
        """`function(*inputs)`, to the last bit. It makes these `calls`, and `name` tells it apart.

        The first replay is tried against a real run, and so are some later ones.
        """
        if not _are_plain(inputs) or any(call.local or call.whole.rows for call in calls):
            return function(*inputs)
        inputs = [one.contiguous() for one in inputs]  # sums over a view can round differently
        kind = self._kind((name, *((one.shape, one.dtype) for one in inputs)))
        if kind.tape and kind.surroundings and kind.surroundings.are_unchanged():
            with suppress(Exception):  # a real run will say what is wrong
                found = kind.tape.replay(inputs)
                is_tried = kind.replays % _REPLAYS_A_TRIAL == 0
                if not is_tried or _are_equal(found, function(*inputs)):
                    kind.replays += 1
                    return found
        if kind.tape:
            kind.drop()
        kind.runs += 1
        if kind.runs < kind.due:
            return function(*inputs)
        kind.drop()
        kind.surroundings = Surroundings.of([(one.signature.fn, one.constants) for one in calls])
        if kind.surroundings is None:
            return function(*inputs)
        found, kind.tape = recorded(function, inputs)
        return found

    def _kind(self, key: Hashable) -> _Kind:
        if (kind := self._kinds.get(key)) is None:
            kind = self._kinds[key] = _Kind()
        self._kinds.move_to_end(key)
        if len(self._kinds) > _MOST_KINDS:
            self._kinds.popitem(last=False)
        return kind


def _are_plain(inputs: Sequence[Tensor]) -> bool:
    """Whether they are small, and nothing is following what is done with them."""
    if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack():
        return False
    for one in inputs:
        is_followed = one.requires_grad or is_functorch_wrapped_tensor(one)
        if is_followed or type(one) is not Tensor or not one.is_cpu:
            return False
    return sum(map(Tensor.numel, inputs)) <= _MOST_NUMBERS


def _are_equal(found: Any, expected: Any) -> bool:
    return all(
        torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)
        for one, other in zip(tree_leaves(found), tree_leaves(expected), strict=True)
    )
