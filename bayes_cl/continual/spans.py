"""The range of values that each column has had, and made-up rows that cover it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bayes_cl.task import Head, Task

_MOST_ENTRIES = 256  # of a row, for each to have a range of its own
_FEW_ROWS = 8  # with fewer, a range for each entry would outline the rows
_CELLS = 4
_MOST_LABELS = 1024  # a greater outcome is a count


@dataclass(frozen=True, eq=False)
class Span:
    """The finite values of one column. The arrays are (entries of a row,), or (1,) for them all.

    Attributes:
        whole: whether the values are whole numbers.
        rows: how many rows have been seen.
    """

    low: NDArray[np.float64]
    high: NDArray[np.float64]
    whole: NDArray[np.bool_]
    rows: int

    @classmethod
    def of(cls, values: Tensor, fixed_length: bool = True) -> Span:
        apart = fixed_length and values.dim() == 2 and values.shape[1] <= _MOST_ENTRIES
        table = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
        table = table if apart else table.reshape(-1, 1)
        if len(table) == 1 and math.isfinite(sum(table[0].tolist())):
            row = table[0].astype(float)
            return cls(row, row, row == np.rint(row), 1)
        low, high = table.min(0).astype(float), table.max(0).astype(float)
        if not np.isfinite([low, high]).all():
            low = table.min(0, where=np.isfinite(table), initial=np.inf).astype(float)
            high = table.max(0, where=np.isfinite(table), initial=-np.inf).astype(float)
        sample = table[:: 1 + table.size // 2**14].astype(float)
        whole = ((sample == sample.round()) | np.isnan(sample)).all(0)
        return cls(low, high, whole & (low == low.round()) & (high == high.round()), len(values))

    @classmethod
    def from_plain(cls, fields: Mapping[str, Any]) -> Span:
        low, high, whole = (np.array(fields[name]) for name in ("low", "high", "whole"))
        return cls(low, high, whole, fields["rows"])

    def plain(self) -> dict[str, Any]:
        return {name: np.asarray(value).tolist() for name, value in vars(self).items()}

    def __or__(self, other: Span) -> Span:
        if len(self.low) != len(other.low) and min(len(self.low), len(other.low)) > 1:
            return self._pooled() | other._pooled()
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Span(low, high, self.whole & other.whole, self.rows + other.rows)

    def coarse(self, exact_wholes: bool = False) -> Span:
        """Rounded outwards to a few cells, whose width is a power of two.

        A cell is at least 1/rows of the values' size, so one row gives away only a sign and a
        power of two. Rounding again changes nothing.

        Args:
            exact_wholes: keep the ends of whole numbers, as indices must.
        """
        span = self._pooled() if self.rows < _FEW_ROWS else self
        seen = span.low <= span.high
        low, high = np.where(seen, span.low, 0.0), np.where(seen, span.high, 0.0)
        least = np.maximum((high - low) / _CELLS, np.maximum(-low, high) / span.rows)
        cell = np.exp2(np.ceil(np.log2(np.where(least > 0, least, 1.0))))
        cell = np.where(span.whole, np.maximum(cell, 1.0), cell)
        cell = np.where(np.ceil(high / cell) - np.floor(low / cell) > _CELLS, 2 * cell, cell)
        first, last = np.floor(low / cell), np.ceil(high / cell)
        flat = first == last  # one value, on the grid
        first, last = first - (flat & (last > 0)), last + (flat & (last <= 0))
        exact = span.whole & exact_wholes
        return replace(
            span, low=np.where(exact, low, first * cell), high=np.where(exact, high, last * cell)
        )

    def cover(self, like: Tensor, count: int, generator: np.random.RandomState) -> Tensor:
        """`count` rows like these, whose values lie evenly over the span, in a random order.

        Indices each get a turn. Of other values every second one is drawn towards zero, by up to
        six powers of ten, since that is where skewed data lie.
        """
        size = count * like[0].numel() // len(self.low)
        places = np.stack([generator.permutation(size) for _ in self.low], 1)
        values = self.low + (self.high - self.low) * (places / (size - 1))
        if like.is_floating_point():
            least = np.clip(0.0, self.low, self.high)
            shrunk = least + (values - least) * np.exp(-0.11 * (places % 127))
            values = np.where((places % 2 == 1) & (places < size - 1), shrunk, values)
        values = np.where(self.whole, values.round(), values)
        return torch.from_numpy(values).to(like).reshape(count, *like.shape[1:])

    def _pooled(self) -> Span:
        low, high = self.low.min(keepdims=True), self.high.max(keepdims=True)
        return Span(low, high, np.array([self.whole.all()]), self.rows)


Spans = dict[Head, dict[str, Span]]


def spanning(spans: Spans, tasks: Iterable[Task]) -> Spans:
    """`spans`, widened to these tasks' rows."""
    spans = dict(spans)
    for task in tasks:
        own = spans[task.head] = dict(spans.get(task.head, {}))
        for batch in [task] if type(task) is Task and len(task) <= 4096 else task.batches(4096):
            for name, values in batch.rows.items():
                if values.numel():
                    span = Span.of(values, name not in batch.roles.padding)
                    own[name] = own[name] | span if name in own else span
    return spans


def holds_indices(template: Task, name: str, span: Span) -> bool:
    """Whether a value beyond the span might pick an entry that does not exist."""
    is_count = name in template.roles.outcomes and span.high.max() >= _MOST_LABELS
    return not (template.rows[name].is_floating_point() or is_count)


def rows_for_every_index(template: Task, spans: Mapping[str, Span]) -> int:
    """How many rows `cover` needs to give each whole number of each input a turn."""
    needed = [0]
    for name in spans.keys() & template.inputs.keys():
        span, like = spans[name], template.rows[name]
        values = int(np.max(span.high - span.low + 1, where=span.whole, initial=0))
        if like.is_floating_point():  # only half lie evenly, and a wide span is of amounts
            values = 2 * min(values, _MOST_LABELS) + 1
        needed.append(math.ceil(values * len(span.low) / like[0].numel()))
    return max(needed)
