"""Adding and taking away updates of exact OWM. These three sums over its rows are all that it is:

Φ,    B = WΦ,    T = the residuals' squares + tr(WΦWᵀ)
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bayes_cl.models import NetworkModel
from bayes_cl.pasts.carried import Step, as_gaussian, discounted
from bayes_cl.posteriors import Gaussian
from bayes_cl.schemes.owm.readout import known_variance, prior_state
from bayes_cl.schemes.owm.settings import Settings
from bayes_cl.schemes.owm.state import LayerState, estimate_noise, pool_residuals
from bayes_cl.task import Task


def revised(
    settings: Settings,
    model: NetworkModel,
    belief: Gaussian,
    shares: Sequence[tuple[Step, float]],
    templates: Sequence[Task],
) -> Gaussian:
    """The belief, with each step's rows added that many times. A classifier keeps its gain."""
    noise = model.likelihood.gaussian_noise
    timeless = replace(settings, forgetting=1.0)

    def whole(own: Gaussian) -> Gaussian:
        return discounted(model, model.grow(own, templates), templates, 1.0)

    belief = whole(belief)
    for template in templates:
        layer = model.anatomy([template]).layers[-1]
        owner = layer.weight if noise is None else noise.site
        state = prior_state(timeless, model, belief, template)
        phi, cross, fitted = _sums(state)
        squares, values = fitted, 0.0
        for step, power in shares:
            assert step.after is not None
            if template.head not in [one.head for one in step.templates]:
                continue
            sides = (timeless, step.after, power), (settings, step.before, -power)
            for fading, side, sign in sides:
                own = whole(as_gaussian(side))
                own_state = prior_state(fading, model, own, template)
                own_phi, own_cross, own_fitted = _sums(own_state)
                phi, cross = phi + sign * own_phi, cross + sign * own_cross
                squares += sign * own_fitted
                # Heads may share their residuals, which then count with the last of them.
                if noise is None or template.head == step.templates[-1].head:
                    squares += sign * fading.forgetting * own.state.get(f"{owner}/squares", 0.0)
                    values += sign * fading.forgetting * own.state.get(f"{owner}/values", 0.0)
                if state.gain is None and own_state.gain:
                    state = state._replace(gain=own_state.gain, offset=own_state.offset)
        state = state._replace(weights=torch.linalg.solve(phi, cross.T).T, phi=phi)
        squares -= _sums(state)[2]
        variance = known_variance(model)
        if noise is None:
            belief, variance = pool_residuals(belief, owner, squares, values)
        elif noise.scale is None:
            belief, variance = estimate_noise(belief, owner, squares, values)
        belief = state.write(belief, layer, variance)
    return replace(belief, new=frozenset())


def _sums(state: LayerState) -> tuple[Tensor, Tensor, float]:
    cross = state.weights @ state.phi
    return state.phi, cross, float((cross * state.weights).sum())
