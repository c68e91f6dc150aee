"""The statistics of BatchNorm layers that have never been trained.

They are taken once, from real rows at the first weights, and then stay. The module is then a fixed
function of each row and of its parameters, as Bayes' rule needs, and no later task can move them.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bayes_cl.posteriors import Sites

_LEAST_VALUES = 8  # of a channel; the variance of fewer could be far too small
_CONSTANT = 1e-5  # a channel with less variance keeps 1, or later rows would be magnified


def untrained_statistics(module: nn.Module) -> Sites:
    """The running means and variances that are still as torch made them, by name."""
    found: Sites = {}
    for prefix, part in module.named_modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm):
            own = dict(part.named_buffers(prefix))
            mean, variance, batches = own.values()
            if not (batches or mean.any() or (variance != 1).any()):
                found |= {name: value for name, value in own.items() if value is not batches}
    return found


class Measuring(TorchFunctionMode):
    """Sets these buffers to the moments of their layers' inputs, just before each is used."""

    def __init__(self, buffers: Sites) -> None:
        super().__init__()
        self.waiting = set(map(id, buffers.values()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and id(args[1]) in self.waiting:
            self.waiting.remove(id(args[1]))
            _measure(*args[:3])
        return func(*args, **kwargs or {})


def _measure(x: Tensor, mean: Tensor, variance: Tensor) -> None:
    channels = x.transpose(0, 1).flatten(1)
    if channels.shape[1] >= _LEAST_VALUES:
        found = channels.var(1)
        mean.copy_(channels.mean(1))
        variance.copy_(found.where(found > _CONSTANT, 1.0))
