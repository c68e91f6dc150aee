"""Exact OWM: a last dense layer, as a ridge regression on its inputs."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from bayes_cl.models import NetworkModel
from bayes_cl.models.networks.curvature import Sensitivity
from bayes_cl.models.networks.layers import Layer, join_matrix
from bayes_cl.posteriors import Gaussian, Sites
from bayes_cl.schemes.owm.gain import Offset, filtered, first_guess, left_out
from bayes_cl.schemes.owm.least_squares import by_blocks, by_rows
from bayes_cl.schemes.owm.settings import Settings, by_layer
from bayes_cl.schemes.owm.state import LayerState, estimate_noise, pool_residuals
from bayes_cl.task import Task

_CALIBRATION_ROWS = 2000  # of a task; more would hardly change the gain
_UNDECIDED_ROW = 0.25  # its squared residual is counted once, so that a perfect fit is not certain


def solvable_readouts(model: NetworkModel, tasks: Sequence[Task]) -> list[Layer]:
    """The last layer of each task in which least squares can fit it."""
    readouts = model.anatomy(tasks).readouts
    if model.likelihood.gaussian_noise:
        return [link.layer for link in readouts]
    if not model.likelihood.offers("class_codes"):
        return []
    # A classifier's gain cannot scale a frozen bias, nor the logits on which a prior is centred.
    centre = model.gaussian_prior(tasks).loc
    return [
        link.layer
        for link in readouts
        if (link.frozen_bias is None or not link.frozen_bias.any())
        and not join_matrix(link.layer, centre).any()
    ]


def regress(
    settings: Settings, model: NetworkModel, posterior: Gaussian, tasks: Sequence[Task]
) -> tuple[Gaussian, float]:
    """Absorb each task into its last layer. A known noise also gives the log evidence."""
    noise = model.likelihood.gaussian_noise
    absorb = by_blocks if settings.recursion == "blocks" else by_rows
    evidence = 0.0
    for task in tasks:
        layer = model.anatomy([task]).layers[-1]
        before = prior_state(settings, model, posterior, task)
        blocks = _blocks(model, layer, posterior.loc, task)
        weights, phi, squares = absorb(before.weights, before.phi, blocks)
        state = before._replace(weights=weights, phi=phi)
        values = len(weights) * len(task)
        if noise is None:
            one_hot = model.likelihood.softmax
            squares += 0.0 if before.gain else _UNDECIDED_ROW
            values -= one_hot * len(task)  # one-hot residuals sum to zero in each row
            posterior, variance = pool_residuals(posterior, layer.weight, squares, values)
            guess = first_guess(variance, one_hot)
            state = _calibrated(model, posterior, task, state, guess)
        elif noise.scale is None:
            posterior, variance = estimate_noise(posterior, noise.site, squares, values)
        else:
            variance = noise.scale**2
            log_volume = len(weights) * float(phi.logdet() - before.phi.logdet())
            misfit = values * math.log(2 * math.pi * variance) + log_volume + squares / variance
            evidence -= misfit / 2
        posterior = state.write(posterior, layer, variance)
    return posterior, evidence


def prior_state(
    settings: Settings, model: NetworkModel, posterior: Gaussian, task: Task
) -> LayerState:
    """The last layer with its α chosen, and its past discounted."""
    layers = model.anatomy([task]).layers
    layer = layers[-1]
    past = LayerState.read(posterior, layer)
    declared = join_matrix(layer, model.gaussian_prior([task]).precision_diagonal())[0].double()
    given = by_layer(layers, settings.alpha)[layer]
    alpha = past.alpha or given or known_variance(model) * float(declared.min())
    ridge = alpha * torch.diag(declared / declared.min())
    moment = past.phi - ridge if past.alpha else past.phi
    phi = settings.forgetting * moment + ridge
    weights = past.weights
    if settings.forgetting != 1:
        centre = join_matrix(layer, model.gaussian_prior([task]).loc).double()
        kept = settings.forgetting * (moment + ridge) @ (weights - centre).T
        weights = centre + torch.linalg.solve(phi, kept).T
    return past._replace(weights=weights, phi=phi, alpha=alpha)


def _calibrated(
    model: NetworkModel, posterior: Gaussian, task: Task, state: LayerState, guess: float
) -> LayerState:
    """`state`, which has absorbed the task, with the gain that suits its rows when left out."""
    if state.gain and not state.offset:  # a checkpoint of format 1 goes on as it began
        return state._replace(gain=guess)
    layer = model.anatomy([task]).layers[-1]
    sample = next(task.batches(_CALIBRATION_ROWS, shuffle=True))
    inputs, targets = map(
        torch.cat, zip(*_blocks(model, layer, posterior.loc, sample), strict=True)
    )
    logits = guess * left_out(state.weights, state.phi, inputs, targets)
    offset = filtered(state.offset or Offset(), len(task), model.likelihood, logits, sample.y)
    return state._replace(gain=guess * math.exp(offset.mean), offset=offset)


def known_variance(model: NetworkModel) -> float:
    """σ² if the likelihood gives it, and otherwise 1 in the targets' units."""
    noise = model.likelihood.gaussian_noise
    return ((noise and noise.scale) or model.prior.units.target_spread) ** 2


def _blocks(
    model: NetworkModel, layer: Layer, point: Sites, task: Task
) -> Iterator[tuple[Tensor, Tensor]]:
    """The layer's inputs (N, D) and its targets (N, K), a batch at a time."""
    likelihood = model.likelihood
    zero = point | {name: torch.zeros_like(point[name]) for name in layer.sites}
    for batch in task.batches(model.chunk_size(1)):
        at_zero = Sensitivity(model, zero, batch)
        if likelihood.gaussian_noise:  # a frozen bias is an offset
            targets = likelihood.observed(batch.y).double() - at_zero.outputs
        else:
            targets = likelihood.class_codes(at_zero.outputs, batch.y).double()
        yield at_zero.inputs[layer][:, 0].double(), targets
