"""Names for the axes of each site, and the choice of a few sites and units."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayes_cl.arguments import given_as_pair
from bayes_cl.errors import InputError, unknown
from bayes_cl.export.wiring import hidden_layers
from bayes_cl.labels import Label, by_axis
from bayes_cl.models import Model
from bayes_cl.models.base import NetworkModel
from bayes_cl.posteriors import Layout, Sites
from bayes_cl.posteriors.layout import exported_name
from bayes_cl.task import Task, groupings_of

RESERVED = ("chain", "draw", "task", "row")


@dataclass(frozen=True)
class Selection:
    """What is exported: the names of each site's axes, and each axis's size and kept indices.

    Attributes:
        named: the labels of each dimension that has them.
    """

    dims: dict[str, list[str]]
    sizes: dict[str, int]
    indices: dict[str, np.ndarray]
    named: dict[str, list[Label]]

    @property
    def layout(self) -> Layout:
        return Layout(
            {site: [len(self.indices[dim]) for dim in dims] for site, dims in self.dims.items()}
        )

    def labels(self, coords: Mapping[str, Any], outer: Mapping[str, list[int]]) -> dict[str, Any]:
        """The user's `coords` of what is kept, or else its own. `outer` axes are no site's."""
        usual = {dim: range(size) for dim, size in self.sizes.items()} | self.named | dict(outer)
        if strange := [dim for dim in coords if dim not in usual]:
            raise unknown("dimension", strange[0], usual)
        labels = {dim: np.asarray(coords.get(dim, numbers)) for dim, numbers in usual.items()}
        for dim, own in labels.items():
            if own.shape != (size := len(usual[dim]),):
                raise InputError(
                    f"dimension {dim!r} has size {size}, but coords gives it {own.size} labels"
                )
        return labels | {dim: labels[dim][kept] for dim, kept in self.indices.items()}

    def pick(self, draws: Sites) -> Sites:
        return {site: self._pick(draws[site], dims) for site, dims in self.dims.items()}

    def _pick(self, values: Tensor, dims: list[str]) -> Tensor:
        for axis, dim in enumerate(dims, 1):
            if not np.array_equal(self.indices[dim], np.arange(values.shape[axis])):
                values = values.index_select(
                    axis, torch.as_tensor(self.indices[dim], device=values.device)
                )
        return values


def select(
    model: Model,
    templates: Sequence[Task],
    shapes: Layout,
    sites: str | Sequence[str] | None,
    units: Mapping[str, Any],
    dims: Mapping[str, Sequence[str]],
) -> Selection:
    """Check the options of `to_arviz` against the sites' constrained `shapes`."""
    names = {
        site: [f"{site}_dim_{axis}" for axis in range(len(shape))] for site, shape in shapes.items()
    }
    if templates[0].roles.groupings or not given_as_pair(templates[0]):
        _name_plates(names, shapes, model.schema(templates).plates, model.layout(templates))
    layer_dims = _network_dims(model.network, templates) if model.network else {}
    for site, leading in layer_dims.items():
        if site in names:
            names[site][: len(leading)] = leading
    for site, own in dims.items():
        if site not in shapes:
            raise unknown("site", site, shapes)
        names[site] = [own] if isinstance(own, str) else list(own)
        if len(set(names[site])) != len(names[site]) or len(names[site]) != len(shapes[site]):
            raise InputError(
                f"{site} has shape {shapes[site]}, so dims must give it "
                f"{len(shapes[site])} distinct names"
            )
    sizes: dict[str, int] = {}
    for site, shape in shapes.items():
        for dim, size in zip(names[site], shape, strict=True):
            if sizes.setdefault(dim, size) != size:
                raise InputError(f"dimension {dim!r} has size {sizes[dim]}, but {size} in {site}")
    if clash := [dim for dim in sizes if dim in RESERVED or dim in shapes]:
        raise InputError(
            f"{clash[0]!r} cannot name a dimension, since it names something "
            "else; rename it with dims="
        )
    for dim in units:
        if dim not in sizes:
            raise unknown("dimension", dim, sizes)
    named = {
        names[site][axis]: grouping.names(shapes[site][axis])
        for (site, axis), grouping in by_axis(groupings_of(templates)).items()
        if site in shapes and 0 <= axis < len(shapes[site])
    }
    indices = {dim: _indices(dim, size, units.get(dim, slice(None))) for dim, size in sizes.items()}
    chosen = {site: names[site] for site in _matching(sites, list(shapes))}
    return Selection(chosen, sizes, indices, named)


def _name_plates(
    names: dict[str, list[str]], shapes: Layout, plates: dict[str, dict[int, str]], sampled: Layout
) -> None:
    """Axes take their plates' names. A deterministic site outside a plate is matched by size."""
    axes = [(site, axis, plate) for site in shapes for axis, plate in plates.get(site, {}).items()]
    axes = [(site, axis, plate) for site, axis, plate in axes if 0 <= axis < len(shapes[site])]
    sizes: dict[str, set[int]] = {}
    for site, axis, plate in axes:
        sizes.setdefault(plate, set()).add(shapes[site][axis])
    usable = [
        plate for plate in sizes if len(sizes[plate]) == 1 and plate not in (*RESERVED, *shapes)
    ]
    for site in (site for site in shapes if site not in sampled and not plates.get(site)):
        for axis, size in enumerate(shapes[site]):
            fitting = [plate for plate in usable if sizes[plate] == {size}]
            if len(fitting) == shapes[site].count(size) == 1:
                axes.append((site, axis, fitting[0]))
    for site, axis, plate in axes:
        if plate in usable:
            names[site][axis] = plate


def _network_dims(model: NetworkModel, templates: Sequence[Task]) -> dict[str, list[str]]:
    """A hidden layer's rows and its readers' columns share a name, so a unit selects both."""
    weights = {
        site: value
        for template in templates
        for site, value in model.weights(template.head).items()
    }
    layers = model.anatomy(templates).layers
    rows = {layer: f"{layer.weight.removesuffix('.weight')}_unit" for layer in layers}
    columns = {layer: f"{layer.weight.removesuffix('.weight')}_input" for layer in layers}
    chains = [chain for template in templates if (chain := model.anatomy([template]).layers)]
    output = "class" if model.likelihood.softmax else "output"
    for end, axis, table, name in ((0, 1, columns, "input"), (-1, 0, rows, output)):
        if len({weights[chain[end].weight].shape[axis] for chain in chains}) == 1:
            table |= {chain[end]: name for chain in chains}
    for depth, hidden in enumerate(hidden_layers(model, templates)):
        rows[hidden.layer] = f"{'channel' if hidden.layer.convolution else 'unit'}_{depth}"
        whole = [
            reader for reader in hidden.readers if weights[reader.weight].shape[1] == hidden.size
        ]
        columns |= dict.fromkeys(whole, rows[hidden.layer])
    dims = {layer.weight: [rows[layer], columns[layer]] for layer in layers}
    return dims | {layer.bias: [rows[layer]] for layer in layers if layer.bias}


def _indices(dim: str, size: int, chosen: Any) -> np.ndarray:
    try:
        indices = np.atleast_1d(
            np.arange(size)[chosen if isinstance(chosen, slice) else np.asarray(chosen)]
        )
    except IndexError:
        indices = np.empty(0, int)
    if indices.ndim != 1 or not 0 < len(indices) == len(set(indices)):
        raise InputError(f"units[{dim!r}] must hold one or more distinct indices below {size}")
    return indices


def _matching(patterns: str | Sequence[str] | None, sites: list[str]) -> list[str]:
    matched: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns or ["*"]:
        prefix = f"{exported_name(pattern)}."
        found = {
            site
            for site in sites
            if fnmatchcase(site, pattern) or f"{exported_name(site)}.".startswith(prefix)
        }
        if not found:
            raise unknown("site", pattern, sites)
        matched |= found
    return [site for site in sites if site in matched]
