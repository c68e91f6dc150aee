"""The prior of a module that is given none: it suits the weights, the layers and the first task."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from bayes_cl.models.base import NetworkModel
from bayes_cl.models.networks import likelihoods
from bayes_cl.models.networks.anatomy.probe import Probe, record
from bayes_cl.models.networks.priors import AROUND_WEIGHTS, FEW_INPUTS, Prior, Scale, looks_trained
from bayes_cl.models.networks.units import (
    FEW_ROWS,
    REACH,
    Entry,
    Units,
    column_units,
    find_entry,
    input_units,
    table_units,
)
from bayes_cl.randomness import seeded
from bayes_cl.task import Task

_MANY_ROWS = 500  # for one hidden layer
_FOR_EACH_LAYER = 8  # more; the sds of the layers multiply
_SMALL_TARGETS = 0.02  # larger ones may be the noise on a curve that rises later


@torch.no_grad()
def suitable(network: NetworkModel, task: Task) -> Scale | Prior:
    if is_trained(network, task):
        return AROUND_WEIGHTS
    with seeded(0):
        rows = next(task.batches(network.chunk_size(1), shuffle=True))
        if network.is_small([task]):
            return _wide_enough(network, rows)
        units = _units(network, rows)
    scale = _by_layers(network, task)
    return Prior(scale=scale, units=units) if units else scale


def is_trained(network: NetworkModel, task: Task) -> bool:
    network.layout([task])  # which shows the layer that is last
    return looks_trained(network.weights(task.head).values())


def _by_layers(network: NetworkModel, task: Task) -> Scale:
    """Wide layers must be narrow in their prior, for tasks to keep each other's work.

    But a few rows cannot repay a narrow prior's cost: its mode would be a network of zeros.
    """
    anatomy, layout = network.anatomy([task]), network.layout([task])
    is_wide = any(math.prod(shape[1:]) > FEW_INPUTS for shape in layout.values())
    enough = _MANY_ROWS * _FOR_EACH_LAYER ** max(len(anatomy.layers) - 2, 0)
    is_narrowed = is_wide and anatomy.hidden_layers and len(task) >= enough
    return "inverse_fan_in" if is_narrowed else 1.0


def _units(network: NetworkModel, rows: Task) -> Units:
    anatomy = network.anatomy([rows])
    last = [link.layer for link in anatomy.readouts]
    centre, spread = 0.0, 1.0
    is_located = (
        network.likelihood.gaussian_noise or type(network.likelihood) is likelihoods.StudentT
    )
    if last and is_located and len(y := rows.y[rows.y.isfinite()]):
        found = column_units(y.double()[:, None], last[0].bias is not None, _SMALL_TARGETS)
        centre, spread = map(float, found)
    units = Units(target_centre=centre, target_spread=spread, stretch=spread)
    if (entry := _entry(network, rows)) is None:
        return units
    centres, spreads = input_units(rows.x, entry)
    if not anatomy.hidden_layers:  # its weights mean something, and so stay in the data's units
        return replace(units, stretch=spread / min(1.0, float(spreads.max()))) if last else units
    if centres.any() or (spreads != 1).any():
        units = replace(units, entry=entry.weights, centre=centres, spread=spreads)
    return units


def _entry(network: NetworkModel, rows: Task) -> Entry | None:
    x = rows.inputs.get("x")
    if x is None or not x.is_floating_point() or rows.roles.padding:
        return None
    weights, inputs = network.weights(rows.head), Probe.of(rows).rows
    calls = record(partial(network.forward, head=rows.head), weights, inputs)[0]
    return find_entry(calls, inputs["x"], weights)


def _wide_enough(network: NetworkModel, rows: Task) -> Scale | Prior:
    """A small linear model's sd: 1, unless its outputs could then not reach the targets.

    They grow with the sd. They must reach the targets' size, and their spread over the rows or a
    spread of 1 as logits. So must each column alone, with a bias that takes back its centre.
    """
    is_gaussian = network.likelihood.gaussian_noise is not None
    outputs = network.outputs(network.gaussian_prior([rows]).sample(64), rows)
    size, spread = _size_and_spread(outputs, 1)
    needs = _size_and_spread(rows.y, 0) if is_gaussian else (0.0, 1.0)
    sd = needs[0] / size if size else 0.0
    if len(rows) < FEW_ROWS or spread <= 100 * torch.finfo(outputs.dtype).eps * size:
        return _rounded(sd)
    sd = max(sd, needs[1] / spread)
    entry = _entry(network, rows)
    if entry is None or (found := table_units(rows.x, entry)) is None:
        return _rounded(sd)
    centres, spreads = found
    [(weight, bias)] = entry.weights.items()
    sds = {weight: needs[1] / spreads, bias: needs[1] * (centres / spreads).abs().max()}
    if is_gaussian:  # a prior that is too wide does least squares no harm, but it does a classifier
        return _rounded(max(sd, *(float(one.max()) for one in sds.values())))
    scale = _rounded(sd)
    wider = {name: (one / scale / REACH).cpu().apply_(_rounded) for name, one in sds.items()}
    widths = {name: one for name, one in wider.items() if name and (one > 1).any()}
    return Prior(scale=scale, units=Units(widths=widths)) if widths else scale


def _rounded(sd: float) -> float:
    """1, or a power of ten, so that shards agree."""
    return 10.0 ** math.ceil(math.log10(sd)) if sd > REACH else 1.0


def _size_and_spread(values: Tensor, axis: int) -> tuple[float, float]:
    """Their root mean square, and that about their means along the rows' axis."""
    values = values.double()
    parts = values, values - values.nanmean(axis, keepdim=True)
    size, spread = (float(part.square().nanmean().sqrt().nan_to_num()) for part in parts)
    return size, spread
