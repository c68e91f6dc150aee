"""Plates cover all that they are given, unscaled: the scheme makes the minibatches."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.subsample_messenger import SubsampleMessenger
from pyro.poutine.util import site_is_subsample


class TooFewIndices(Exception):
    """A plate would choose among the rows. It must run under `all_indices`."""


class WholePlates(Messenger):
    """Undoes the scale of a plate that takes the rows for a subsample of a larger set."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows

    def _pyro_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg):
            for frame in msg["cond_indep_stack"]:
                if frame.full_size not in (None, frame.size):
                    msg["scale"] = _rounded(msg["scale"] * frame.size / frame.full_size)
        elif msg["value"] is None and (asked := msg["fn"].subsample_size) is not None:
            if asked not in (self.rows, msg["fn"].size):
                raise TooFewIndices
            msg["value"] = torch.arange(asked, device=msg["fn"].device)


@contextmanager
def all_indices(rows: int) -> Iterator[None]:
    """A plate forgets a `subsample_size` that is not the number of rows.

    No handler can do this, since a plate raises unless it gets as many indices as it asked for.
    """
    own = SubsampleMessenger._subsample

    def whole(name: str, size: Any, asked: Any, subsample: Any, *device: Any) -> Any:
        return own(name, size, asked if asked == rows else None, subsample, *device)

    try:
        SubsampleMessenger._subsample = staticmethod(whole)
        yield
    finally:
        SubsampleMessenger._subsample = staticmethod(own)


def _rounded(scale: Any) -> Any:
    """(N / n) · n / N may miss 1 by a digit, and the site would then count as scaled."""
    return 1.0 if isinstance(scale, float) and abs(scale - 1) < 1e-12 else scale
