"""The task of a series: that of `whole.data`, with some notes among its constants."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.models.programs.whole.data import Data, placeholders
from bayes_cl.task import Rows, Task

_NOTE = "=series "
_MARGIN = 64  # rows of padding at least, on which checks look past the end


class Notes(NamedTuple):
    """What a series' task holds beside its rows. Rows are counted from the series' start.

    Attributes:
        nodes: of a filter that uses quadrature.
        weights: of the first rows' terms, if they have faded. The others have 1.
        first: the rows before it have been learnt, and a belief stands for them.
        head, dropped: after the first `head` rows, this many are no longer in the arrays.
        anchor, belief, slope: that belief is `belief + slope·(θ − anchor)`.
    """

    nodes: int = 20
    weights: Tensor | None = None
    first: int = 0
    head: int = 0
    dropped: int = 0
    anchor: Tensor | None = None
    belief: Tensor | None = None
    slope: Tensor | None = None


class Held(NamedTuple):
    data: Data
    notes: Notes

    @classmethod
    def of(cls, task: Task) -> Held:
        data = Data.of(task)
        own = {name: one for name, one in data.constants.items() if not name.startswith(_NOTE)}
        notes = {name[len(_NOTE) :]: data.constants[name] for name in data.constants.keys() - own}
        return cls(data._replace(constants=own), Notes(**notes))

    def task(self) -> Task:
        notes = {_NOTE + name: one for name, one in self.notes._asdict().items() if one is not None}
        return self.data.with_constants(notes).task()

    def noting(self, **changes: object) -> Held:
        return self._replace(notes=self.notes._replace(**changes))  # type: ignore[arg-type]

    @property
    def length(self) -> int:
        return max(self.data.sets) + self.notes.dropped

    def capacity(self, ahead: int = 0) -> int:
        capacity = 256
        while capacity < self.length + ahead + _MARGIN:
            capacity *= 4
        return capacity

    def padded(self, capacity: int, junk: bool = False) -> Rows:
        """Each array at full length. Copies of a real row keep every gradient finite."""
        head, dropped = self.notes.head, self.notes.dropped
        rows = {}
        for place, (name, values) in enumerate(self.data.arrays.items()):
            count = capacity - len(values)
            fill = junk_like(values, count, place) if junk else placeholders(values, count)
            rows[name] = torch.cat([values[:head], fill[:dropped], values[head:], fill[dropped:]])
        return rows

    def weights(self, capacity: int) -> Tensor:
        faded = torch.zeros(0) if self.notes.weights is None else self.notes.weights
        return torch.cat([faded, torch.ones(capacity - len(faded), dtype=torch.float64)])

    def keeping(self, count: int) -> Held:
        """With only this many of the first rows and of the last; or with one made-up row."""
        stored, length = max(self.data.sets), self.length
        head = min(count, self.notes.head) if self.notes.dropped else count
        if stored <= head + count:
            return self
        arrays = {
            name: torch.cat([values[:head], values[-count:]]) if count else _made_up(values)
            for name, values in self.data.arrays.items()
        }
        left = head + count or 1
        data = self.data.with_arrays(arrays).with_constants(
            dict.fromkeys(self.data.roles.counts, left)
        )
        return Held(data, self.notes._replace(head=head, dropped=length - left))


def is_series(task: Task | None) -> bool:
    return task is not None and f"{_NOTE}nodes" in task.constants


def _made_up(values: Tensor) -> Tensor:
    """0 is always an index, and 1 is in most supports."""
    return torch.full_like(values[:1], values.is_floating_point())


def junk_like(values: Tensor, count: int, place: int) -> Tensor:
    """In turn above and below every real value."""
    turns = (torch.arange(count) + place) % 2 == 0
    if values.dtype != torch.bool:
        reach = 2 * values.nan_to_num(0, 0, 0).abs().max() + 1 + place
        turns = torch.where(turns, reach, -reach)
    return turns.view(count, *[1] * (values.dim() - 1)).expand(count, *values.shape[1:])
