"""Reading Φ out of an OWM posterior."""

from collections.abc import Sequence
from numbers import Integral

from torch import Tensor

from bayes_cl.errors import InputError, unknown
from bayes_cl.models import Model
from bayes_cl.models.networks.layers import Layer
from bayes_cl.posteriors import Gaussian, Posterior
from bayes_cl.schemes.owm.state import LayerState
from bayes_cl.task import Task


def read_phi(
    model: Model, posterior: Posterior, tasks: Sequence[Task], layer: int | str | None
) -> Tensor:
    """A copy of a layer's Φ = αI + Σ aaᵀ: (D, D), in float64.

    A layer is given by its name or its weight's, or by its place in the last task's forward pass.
    """
    if not isinstance(posterior, Gaussian) or not any("/alpha" in key for key in posterior.state):
        raise InputError("phi needs a learner whose scheme is OWM; no other scheme carries Φ")
    chosen = _find(model, tasks, -1 if layer is None else layer)
    state = LayerState.read(posterior, chosen) if chosen.weight in posterior.loc else None
    if state is None or state.alpha is None:
        raise InputError(
            f"{chosen.weight} has no Φ yet: all the rows of its head are in the coreset"
        )
    return state.phi.clone()


def _find(model: Model, tasks: Sequence[Task], layer: int | str) -> Layer:
    if isinstance(layer, str):
        layers = model.anatomy(tasks).layers
        names = [found.weight.removesuffix(".weight") for found in layers]
        for name, found in zip(names, layers, strict=True):
            if layer in (name, found.weight):
                return found
        raise unknown("layer", layer, names)
    layers = model.anatomy(tasks[-1:]).layers
    if not isinstance(layer, Integral) or not -len(layers) <= layer < len(layers):
        raise InputError(
            f"unknown layer {layer!r}: give a name, or a place from 0 to {len(layers) - 1} "
            "among the Bayesian layers"
        )
    return layers[layer]
