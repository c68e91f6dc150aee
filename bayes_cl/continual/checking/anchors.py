"""Where the earlier rows' likelihood was replaced by a Gaussian."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from bayes_cl.engines.target import Target
from bayes_cl.posteriors import Sites


class Anchors(NamedTuple):
    """The earlier rows, which are gone, as each entry of θ has met them. Both are (size,).

    Attributes:
        rows: the rows of the tasks that involved the entry, with their weights, less any forgotten.
        anchor: the entry's mean just after each of those rows was learnt, averaged over them.
    """

    rows: Tensor
    anchor: Tensor

    @classmethod
    def read(cls, target: Target, kept: Sites, forgetting: float) -> Anchors:
        """From what `by_site` gave at the latest check. Sites that it did not cover have none."""
        layout = target.layout
        parts = torch.zeros(2, layout.size, dtype=torch.float64, device=target.model.device)
        for name, values in kept.items():
            if layout.get(name) == values.shape[1:]:
                parts[:, layout.positions([name])] = values.reshape(2, -1).to(parts)
        return cls(forgetting * parts[0], parts[1])

    def by_site(self, target: Target) -> Sites:
        """{site: (2, *shape)}, for the past to keep."""
        return target.model.growth.join(target.layout.unflatten(torch.stack(self)))

    def lag(self, loc: Tensor, precision: Tensor) -> Tensor:
        """From `loc` to where the average earlier row was learnt.

        Entries that have no past, such as a new group's, follow the others as `precision` has it.
        """
        lag = (self.anchor - loc) * (self.rows / self.rows.max()).nan_to_num()
        new = self.rows == 0
        if lag.any() and new.any():
            lag[new] = -torch.linalg.solve(precision[new][:, new], precision[new] @ lag)
        return lag

    def joined(self, rows: Tensor, loc: Tensor) -> Anchors:
        """With more rows, which were learnt at `loc`."""
        total = self.rows + rows
        return Anchors(total, self.anchor + (loc - self.anchor) * (rows / total).nan_to_num())
