"""Exact OWM: a last dense layer, as a ridge regression on its inputs."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bayes_cl.models.networks import likelihoods
from bayes_cl.models.networks.curvature import Sensitivity
from bayes_cl.models.networks.layers import Layer
from bayes_cl.models.networks.module import ModuleModel
from bayes_cl.posteriors import Sites
from bayes_cl.schemes.owm import least_squares
from bayes_cl.schemes.owm.ledger import Ledger, for_each
from bayes_cl.task import Task

_PROBIT_TO_LOGIT = 1.702  # sigmoid(1.702 z) is the closest to the normal distribution function


def ends_in_readout(model: ModuleModel, task: Task) -> bool:
    """Whether the last Bayesian layer is dense, and its outputs are the module's."""
    weights = model.weights(task.head)
    view = Sensitivity(
        model, {name: torch.randn_like(value) for name, value in weights.items()}, task.peek()
    )
    last = view.layers[-1]
    if last.shared or not view.layer_outputs[last].flatten(1).equal(view.outputs):
        return False
    offsets = model.forward(
        {name: 0 * value for name, value in weights.items()}, view.batch.x, task.head
    )
    return (
        isinstance(model.likelihood, likelihoods.Gaussian) or not offsets.any()
    )  # a gain cannot scale a frozen bias


def regress(
    model: ModuleModel,
    ledger: Ledger,
    task: Task,
    given: float | Sequence[float] | None,
    recursion: str,
) -> float | None:
    """Absorb a task into the last layer, on the others' features. Returns its log evidence if the noise is known."""
    layers = model.layers([task])
    layer = layers[-1]
    noise = getattr(model.likelihood, "scale", None)
    prior_precision = float(
        model.gaussian_prior([task]).precision_diagonal()[layer.weight].flatten()[0]
    )
    alpha = ledger.read(layer.weight, "alpha") or for_each(layers, given)[layer]
    alpha = alpha or (noise or 1.0) ** 2 * prior_precision
    weights = ledger.weights(layer)
    moment, ridge = ledger.moment(layer), alpha * torch.eye(weights.shape[1]).to(weights)
    before = ledger.forgetting * moment + ridge
    if ledger.forgetting != 1:
        weights = torch.linalg.solve(before, ledger.forgetting * (moment + ridge) @ weights.T).T
    absorb = least_squares.by_blocks if recursion == "blocks" else least_squares.by_rows
    weights, phi, squares = absorb(
        weights, before, _blocks(model, layer, ledger.posterior.loc, task)
    )
    outputs, values = len(weights), len(weights) * len(task)
    if noise:
        ledger.set_layer(layer, weights, phi, noise**2, alpha)
        log_volume = outputs * float(phi.logdet() - before.logdet())
        return -(values * math.log(2 * math.pi * noise**2) + log_volume + squares / noise**2) / 2
    if model.infers_noise:
        ledger.set_layer(
            layer, weights, phi, ledger.pool(likelihoods.NOISE, squares, values), alpha
        )
        return None
    # A logit is the margin between two classes over its residual sd. One-hot residuals sum to zero in each row.
    one_hot = isinstance(model.likelihood, likelihoods.Categorical)
    doubt = (
        0.0 if ledger.read(layer.weight, "gain") else 0.25
    )  # one undecided row, so a perfect fit is not certain
    variance = ledger.pool(layer.weight, squares + doubt, values - one_hot * len(task))
    gain = _PROBIT_TO_LOGIT / math.sqrt(2 * variance if one_hot else variance)
    ledger.set_layer(layer, gain * weights, phi, gain**2 * variance, alpha)
    ledger.write(layer.weight, gain=gain)
    return None


def _blocks(
    model: ModuleModel, layer: Layer, point: Sites, task: Task
) -> Iterator[tuple[Tensor, Tensor]]:
    zero = point | {name: torch.zeros_like(point[name]) for name in layer.sites}
    for batch in task.batches(max(1024, model.chunk_size(1))):
        view = Sensitivity(model, zero, batch)
        if isinstance(model.likelihood, likelihoods.Categorical):
            targets = F.one_hot(batch.y, view.outputs.shape[1]).double()
        elif isinstance(model.likelihood, likelihoods.Bernoulli):
            targets = 2 * model.likelihood.observed(batch.y).double() - 1
        else:  # a frozen bias is an offset
            targets = model.likelihood.observed(batch.y).double() - view.outputs
        yield view.inputs[layer][:, 0].double(), targets
