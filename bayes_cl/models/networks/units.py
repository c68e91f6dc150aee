"""The units of a network's data, where they are far from the 1 that its prior and its steps assume.

The first layer reads (x − centre) / spread, so its sites are per standard unit; `fold` gives the
same function of x itself. The last layer's sites stay in the targets' units, and its prior, its
start and its steps are stretched to them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_cl.models.networks.anatomy.probe import MOVES, Call
from bayes_cl.models.networks.layers import OPERATIONS
from bayes_cl.posteriors import Sites

FEW_ROWS = 8  # fewer show no spread
REACH = 5  # numbers within this factor of 1 are left as they are
_SIGNAL = 32  # this many columns of like size are one signal, as pixels are
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@dataclass(frozen=True, eq=False)
class Units:
    """What the first task showed. By default, that nothing is far from 1.

    Attributes:
        entry: the weights that read x in standard units, each with its bias if it has one.
        centre: of x; () or one for each entry of its last axis.
        spread: the same.
        target_centre: of y.
        target_spread: of y, and so the unit of a noise.
        stretch: the last layer's unit.
        widths: in a small linear model, what multiplies a site's prior sd along its last axis.
    """

    entry: dict[str, str | None] = field(default_factory=dict)
    centre: Tensor = field(default_factory=lambda: torch.zeros(()))
    spread: Tensor = field(default_factory=lambda: torch.ones(()))
    target_centre: float = 0.0
    target_spread: float = 1.0
    stretch: float = 1.0
    widths: Sites = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.entry or self.widths) or (self.target_centre, self.stretch) != (0, 1)

    def standardise(self, x: Tensor) -> Tensor:
        return ((x - self.centre.to(x.device)) / self.spread.to(x.device)).to(x.dtype)

    def fold(self, parameters: Sites) -> Sites:
        """The first layer for x itself: W / spread, and b − W · centre / spread."""
        folded = {}
        for name, bias in self.entry.items():
            folded[name] = weight = parameters[name] / self.spread.to(parameters[name])
            if bias:
                shift = (weight * self.centre.to(weight)).flatten(1).sum(1)
                folded[bias] = parameters[bias] - shift
        return folded

    def describe(self) -> dict[str, Any]:
        if self.widths:
            return {name: width.tolist() for name, width in self.widths.items()}
        inputs = {"x_centre": self.centre.tolist(), "x_spread": self.spread.tolist()}
        targets = {"y_centre": self.target_centre, "last_layer": self.stretch}
        return (inputs if self.entry else {}) | targets


class Entry(NamedTuple):
    """The one layer that reads x.

    Attributes:
        weights: as `Units.entry`.
        shifts: whether its bias can take up a centre. A convolution's cannot, if it pads.
        by_column: whether its inputs are x's last axis.
    """

    weights: dict[str, str | None]
    shifts: bool
    by_column: bool


def find_entry(calls: list[Call], x: Tensor, weights: Sites) -> Entry | None:
    """None if the module does more than move x about first: then it has its own idea of x."""
    names = {id(value): name for name, value in weights.items()}
    aliases, readers = {id(x)}, []
    for call in calls:
        if call.results and not aliases.isdisjoint(map(id, call.operands)):
            if call.name in (*MOVES, "dropout", "unflatten"):
                aliases.add(id(call.result))
            else:
                readers.append(call)
    if len(readers) != 1:
        return None
    [reader] = readers
    used = [names[id(one)] for one in reader.operands if id(one) in names]
    found: dict[str, str | None] = {}
    if reader.func in OPERATIONS and id(reader.args[1]) in names:
        found = {names[id(reader.args[1])]: names.get(id(reader.bias))}
    elif reader.name in _RECURRENT:
        pairs = ((name, name.replace("weight_ih", "bias_ih")) for name in used)
        found = {w: b if b in used else None for w, b in pairs if "weight_ih_l0" in w}
    others = (one for call in calls if call is not reader and call.results for one in call.operands)
    if not found or any(names.get(id(one)) in found for one in others):
        return None
    is_dense = not reader.name.startswith("conv")
    by_column = is_dense and reader.args[0].shape == x.shape and reader.args[0].equal(x)
    return Entry(found, is_dense and all(found.values()), by_column)


def input_units(x: Tensor, entry: Entry) -> tuple[Tensor, Tensor]:
    """The centre and the spread: 0 and 1 for whatever is of ordinary size."""
    if found := table_units(x, entry):
        return found
    x = x.double()
    zero, size = x.new_zeros(()), x.square().mean().sqrt()
    length = size * x[0].numel() ** 0.5
    if not size or (size <= REACH and (length >= REACH / 10 or x.numel() < _SIGNAL)):
        return zero, zero + 1
    if entry.shifts and 0 < x.std() < size / REACH:
        return x.mean(), x.std()
    magnitudes = x[x != 0].abs()  # pixels come to lie between 0 and 1
    return zero, magnitudes.kthvalue(max(1, int(0.99 * len(magnitudes)))).values


def table_units(x: Tensor, entry: Entry) -> tuple[Tensor, Tensor] | None:
    """Each column's; or None if the columns are one signal, or the layer does not read them so."""
    if not entry.by_column:
        return None
    columns = x.double().reshape(-1, x.shape[-1])
    peaks = columns.abs().amax(0)
    is_signal = len(peaks) >= _SIGNAL and peaks[peaks > 0].nanmedian() >= peaks.max() / 10
    return None if is_signal else column_units(columns, entry.shifts)


def column_units(columns: Tensor, shifts: bool, small: float = 1 / REACH) -> tuple[Tensor, Tensor]:
    """(D,) each, for (N, D).

    A column of ordinary size is left alone however little it varies: a later task may show more.
    """
    size, peak = columns.square().mean(0).sqrt(), columns.abs().amax(0)
    is_enough = len(columns) >= FEW_ROWS  # fewer may all lie near zero by chance
    is_odd = (size > REACH) | ((peak > 0) & (peak < small) & is_enough)
    sd = columns.std(0, correction=0)
    varies = is_odd & (sd > 1e-6 * size) & (shifts and is_enough)
    return columns.mean(0).where(varies, 0.0), sd.where(varies, size.where(is_odd, 1.0))
