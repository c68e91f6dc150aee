"""Where the earlier rows' likelihood was replaced by a Gaussian."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.models import Target
from bayes_cl.schemes import Info


class Past(NamedTuple):
    """The earlier rows, which are gone, as each entry of θ has met them. Both are (size,).

    Attributes:
        rows: the rows of the tasks that involved the entry, with their weights, less any forgotten.
        anchor: the entry's mean just after each of those rows was learnt, averaged over them.
    """

    rows: Tensor
    anchor: Tensor

    @classmethod
    def read(cls, target: Target, history: Sequence[Info], forgetting: float) -> Past:
        """From the latest check. Sites that it did not cover have no past."""
        layout = target.layout
        device = target.model.device
        parts = torch.zeros(2, layout.size, dtype=torch.float64, device=device)
        kept = next((info.check.past for info in reversed(history) if info.check), {})
        for name, values in kept.items():
            if name in layout and len(places := layout.positions([name])) == len(values[0]):
                parts[:, places] = parts.new_tensor(values)
        return cls(forgetting * parts[0], parts[1])

    def plain(self, target: Target) -> dict[str, list[list[float]]]:
        """By whole sites and in plain numbers, for a `Check` to keep."""
        sites = target.model.growth.join(target.layout.unflatten(torch.stack(self)))
        return {name: values.reshape(2, -1).tolist() for name, values in sites.items()}

    def lag(self, loc: Tensor, precision: Tensor) -> Tensor:
        """From `loc` to where the average earlier row was learnt.

        Entries that have no past, such as a new group's, follow the others as `precision` has it.
        """
        lag = (self.anchor - loc) * (self.rows / self.rows.max()).nan_to_num()
        new = self.rows == 0
        if lag.any() and new.any():
            lag[new] = -torch.linalg.solve(precision[new][:, new], precision[new] @ lag)
        return lag

    def joined(self, rows: Tensor, loc: Tensor) -> Past:
        """With more rows, which were learnt at `loc`."""
        total = self.rows + rows
        return Past(total, self.anchor + (loc - self.anchor) * (rows / total).nan_to_num())
