"""What kind of function a module is, read from the operations of a forward pass on real rows.

`probe` picks the rows and records the operations; `survey` learns all else, and refuses a misfit.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from bayes_cl.models.networks.anatomy.probe import Call, Forward, Probe, agree, record
from bayes_cl.models.networks.chain import RELU, TANH, Activation, Link
from bayes_cl.models.networks.layers import OPERATIONS, Layer
from bayes_cl.posteriors import Sites
from bayes_cl.task import Head, Rows

Chain = tuple[Link, ...]

_IDENTITY = Activation(lambda z: z, torch.ones_like)
_PROBE_VALUES = (1e4, -1e4, 1.0, -1.0, 1e-3, -1e-3)


@dataclass(frozen=True)
class Anatomy:
    """The structure that some tasks' rows meet. A program's is empty.

    Attributes:
        layers: the Bayesian dense and convolutional layers, in the order of the forward pass.
        other_sites: the Bayesian parameters outside them: tied, embedding, normalisation and so on.
        heads: the tasks' heads, if the module has heads.
        linear: whether this is a module whose outputs are affine in its Bayesian parameters.
        hidden_layers: whether this is any other module.
        stochastic: whether two forward passes differ, as with a dropout that is always on.
        tails: for each task, the Bayesian dense layers that lead straight to the outputs, with
            no more than a ReLU or a tanh after each. Their biases may be frozen.
        chains: the same if they are the whole module, biases included, for every task; else empty.
    """

    layers: tuple[Layer, ...] = ()
    other_sites: tuple[str, ...] = ()
    heads: tuple[Head, ...] = ()
    linear: bool = False
    hidden_layers: bool = False
    stochastic: bool = False
    tails: tuple[Chain, ...] = ()
    chains: tuple[Chain, ...] = ()

    @property
    def readouts(self) -> list[Link]:
        """The last layer of each task in which it is dense and its outputs are the module's."""
        return [tail[-1] for tail in self.tails if tail and tail[-1].activation is None]

    @property
    def lone_readout(self) -> bool:
        """Whether all that is Bayesian is one readout, so that it is linear on any rows at all."""
        return len(self.layers) == 1 and self.relu_network

    @property
    def relu_network(self) -> bool:
        """Whether all that is Bayesian is dense layers with ReLUs between, up to the outputs."""
        dense = {link.layer for tail in self.tails for link in tail if not link.layer.convolution}
        return (
            len(self.readouts) == len(self.tails) > 0
            and dense == set(self.layers)
            and not self.other_sites
            and all(link.activation is RELU for tail in self.tails for link in tail[:-1])
        )

    @classmethod
    def join(cls, parts: Sequence[Anatomy]) -> Anatomy:
        """The anatomy of several tasks, from that of each."""
        chains = tuple(chain for part in parts for chain in part.chains)
        return cls(
            layers=tuple(dict.fromkeys(layer for part in parts for layer in part.layers)),
            other_sites=tuple(dict.fromkeys(site for part in parts for site in part.other_sites)),
            heads=tuple(dict.fromkeys(head for part in parts for head in part.heads)),
            linear=all(part.linear for part in parts),
            hidden_layers=any(part.hidden_layers for part in parts),
            stochastic=any(part.stochastic for part in parts),
            tails=tuple(tail for part in parts for tail in part.tails),
            chains=chains if len(chains) == len(parts) else (),
        )


def examine(forward: Forward, weights: Sites, probe: Probe, head: Head) -> Anatomy:
    """The anatomy of one head, from a few rows. `weights` are the Bayesian parameters."""
    linear = _is_affine(forward, weights, probe.rows)
    calls, outputs = record(forward, weights, probe.rows)
    stochastic = not _same(forward(weights, probe.rows), outputs)
    layers = find_layers(calls, weights, probe.count)
    # A layer sees the rows along its first axis if its inputs follow them when they are reordered.
    again = record(forward, weights, probe.reordered)[0]
    moved = {
        layer: again[place].args[0]
        for place, layer in find_layers(again, weights, len(probe.order)).items()
    }
    layers = {
        place: layer
        for place, layer in layers.items()
        if layer in moved and (stochastic or agree(calls[place].args[0][probe.order], moved[layer]))
    }
    tail, source = _find_tail(calls, layers, outputs)
    layered = {site for layer in layers.values() for site in layer.sites}
    whole = source is probe.rows.get("x") and len(probe.rows) == 1 and 2 * len(tail) == len(weights)
    plain = all(link.layer.bias and not link.layer.convolution for link in tail)
    return Anatomy(
        layers=tuple(layers.values()),
        other_sites=tuple(site for site in weights if site not in layered),
        heads=() if head is None else (head,),
        linear=linear,
        hidden_layers=not linear,
        stochastic=stochastic,
        tails=(tail,),
        chains=(tail,) if source is not None and whole and plain else (),
    )


def find_layers(calls: Sequence[Call], weights: Sites, rows: int) -> dict[int, Layer]:
    """The layers, by their places among the calls. Tied weights form no layer."""
    names = {id(value): name for name, value in weights.items()}
    uses = Counter(
        names.get(id(argument)) for call in calls if call.results for argument in call.operands
    )
    layers = {}
    for place, call in enumerate(calls):
        if call.func not in OPERATIONS or len(call.args) < 2 or id(call.args[1]) not in names:
            continue
        x, weight = call.args[:2]
        convolution = call.func is not F.linear
        grouped = convolution and x.shape[1] != weight.shape[1]
        if weight.dim() > 1 and x.dim() > 1 and len(x) == rows and not grouped:
            shared = call.result[0].numel() > len(weight)
            layer = Layer(names[id(weight)], names.get(id(call.bias)), convolution, shared)
            if all(uses[site] == 1 for site in layer.sites):
                layers[place] = layer
    return layers


def _find_tail(
    calls: Sequence[Call], layers: dict[int, Layer], outputs: Tensor
) -> tuple[Chain, Tensor | None]:
    """Walk back from the outputs, while each call takes the result of the one before.

    Returns the dense layers on the way, and what enters them if no other operation came first.
    """
    tail: list[Link] = []
    activation = None
    source = outputs
    start = len(calls)
    for place, call in reversed(list(enumerate(calls))):
        if call.result is not source:
            break
        if place in layers and not layers[place].shared:
            if call.bias is not None and call.bias.shape != call.args[1].shape[:1]:
                break
            frozen_bias = None if layers[place].bias else call.bias
            tail.insert(0, Link(layers[place], activation, frozen_bias))
            activation = None
        elif (found := _activation(call)) is not _IDENTITY:
            if found is None or activation is not None:
                break
            activation = found
        source = call.args[0]
        start = place
    replayed = source.clone()
    for call in calls[start:]:  # compiled code runs unseen, so the outputs are checked as well
        replayed = call.on(replayed)
    if not _same(replayed, outputs):
        return (), None
    return tuple(tail), source if start == 0 and activation is None else None


def _activation(call: Call) -> Activation | None:
    """What a call does to each element of its only tensor, however it is spelt or reshapes it."""
    tensors = call.operands
    if len(tensors) != 1 or not call.args or call.args[0] is not tensors[0]:
        return None
    x = tensors[0]
    if not x.is_floating_point() or call.result.shape[:1] != x.shape[:1]:
        return None
    with torch.inference_mode(False), torch.enable_grad():  # so that `detach` is no identity
        scales = x.new_tensor(_PROBE_VALUES)
        probes = [scale * (1 + torch.rand_like(x, requires_grad=True)) for scale in scales]
        try:
            results = torch.stack([call.on(probe.clone()) for probe in probes]).flatten()
        except (RuntimeError, IndexError):
            return None
    for known in (_IDENTITY, RELU, TANH):
        expected = known.apply(torch.stack(probes).detach()).flatten()
        if results.requires_grad and results.equal(expected):
            return known
    return None


def _is_affine(forward: Forward, weights: Sites, rows: Rows) -> bool:
    """An affine f has f(θ) + f(−θ) = 2f(0) and f(2θ) + f(0) = 2f(θ)."""
    far = {name: 3 * torch.randn_like(value) for name, value in weights.items()}
    minus, zero, one, two = (
        forward({name: factor * value for name, value in far.items()}, rows)
        for factor in (-1, 0, 1, 2)
    )
    second_difference = (one + minus - 2 * zero).abs().max() + (two + zero - 2 * one).abs().max()
    rounding = 16 * torch.finfo(zero.dtype).eps * zero.abs().max()
    return bool(second_difference <= 1e-4 * (two - zero).abs().max() + rounding)


def _same(first: Tensor, second: Tensor) -> bool:
    return first.nan_to_num().equal(second.nan_to_num())
