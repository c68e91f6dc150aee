"""The network at the posterior mean, rebuilt without its pruned units."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from bayes_cl.diagnostics.pruning.ablation import Cut, without_units
from bayes_cl.errors import InputError
from bayes_cl.export.wiring import Hidden
from bayes_cl.models.base import NetworkModel
from bayes_cl.models.networks.calling import Caller
from bayes_cl.posteriors import Sites
from bayes_cl.task import Task

_PER_UNIT = (nn.modules.batchnorm._NormBase, nn.PReLU)


@torch.no_grad()
def shrink(model: NetworkModel, mean: Sites, cut: Cut, templates: Sequence[Task]) -> nn.Module:
    module = model.module_at(without_units(mean, cut)).requires_grad_(False)
    runs = [_run_order(module, template) for template in templates]
    expected = [_outputs(module, template) for template in templates]
    try:
        for hidden, units in cut.items():
            # torch has no empty convolution, so a layer that is all pruned keeps one unit, which
            # nothing reads.
            kept = np.setdiff1d(
                np.arange(hidden.size), units[1:] if len(units) == hidden.size else units
            )
            _narrow(module, hidden, torch.as_tensor(kept), runs)
        for template, outputs in zip(templates, expected, strict=True):
            if (_outputs(module, template) - outputs).abs().max() > 1e-3 * outputs.abs().max():
                raise ValueError("its outputs change")
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(
            f"this module cannot be made narrower, since its code assumes a width: {error}"
        ) from None
    return module.requires_grad_()


def _narrow(
    module: nn.Module, hidden: Hidden, kept: torch.Tensor, runs: Sequence[list[nn.Module]]
) -> None:
    for site in hidden.layer.sites:
        _take(*_owner(module, site), 0, kept)
    producer = _owner(module, hidden.layer.weight)[0]
    readers = [_owner(module, reader.weight) for reader in hidden.readers]
    # A frozen bias.
    if "bias" in dict(producer.named_parameters(recurse=False)) and hidden.layer.bias is None:
        _take(producer, "bias", 0, kept)
    for owner, name in readers:
        _take(
            owner,
            name,
            1,
            torch.arange(getattr(owner, name).shape[1]).view(hidden.size, -1)[kept].flatten(),
        )
    between: list[nn.Module] = []
    for order in runs:
        ends = [order.index(owner) for owner, _ in readers if owner in order]
        between += (
            order[order.index(producer) + 1 : max(ends)] if ends and producer in order else []
        )
    for part in dict.fromkeys(between):
        for name, value in part.state_dict().items():
            if isinstance(part, _PER_UNIT) and value.shape == (hidden.size,):
                _take(part, name, 0, kept)


def _owner(module: nn.Module, site: str) -> tuple[nn.Module, str]:
    path, _, name = site.rpartition(".")
    return module.get_submodule(path), name


def _take(owner: nn.Module, name: str, axis: int, kept: torch.Tensor) -> None:
    old = getattr(owner, name)
    new = old.index_select(axis, kept.to(old.device))
    setattr(owner, name, nn.Parameter(new) if isinstance(old, nn.Parameter) else new)
    widths = (
        ("in_features", "in_channels")
        if axis
        else ("out_features", "out_channels", "num_features", "num_parameters")
    )
    for width in widths:
        if hasattr(owner, width):
            setattr(owner, width, len(kept))


def _outputs(module: nn.Module, task: Task) -> torch.Tensor:
    return Caller(module, task.head)(task.inputs)


def _run_order(module: nn.Module, task: Task) -> list[nn.Module]:
    order: list[nn.Module] = []
    handles = [
        part.register_forward_pre_hook(lambda part, _: order.append(part))
        for part in module.modules()
    ]
    _outputs(module, task)
    for handle in handles:
        handle.remove()
    return order
