"""Whether a variational fit has converged."""

import math

import torch
from torch import Tensor

from bayes_cl.engines.target import Target
from bayes_cl.errors import Doubt
from bayes_cl.posteriors import Diagonal, Full, Gaussian
from bayes_cl.schemes.base import NOT_CONVERGED

LEAST_JUDGED = 100  # with fewer, annealing levels the ELBO however far from its peak it is


def estimate_elbo(target: Target, guide: Gaussian, draws: int = 64) -> float:
    theta = guide.sample(draws)
    value = float((target.log_prob(target.layout.flatten(theta)) - guide.log_prob(theta)).mean())
    return value if math.isfinite(value) else -math.inf


def unsettled_sites(target: Target, guide: Gaussian, pairs: int = 256) -> list[str]:
    """The sites at which the ELBO's gradient is clearly not zero, the worst first.

    With θ = μ + Rε and r = Rᵀ∇log target(θ) + ε, the optimum has E r = 0 and E εᵢrᵢ = 0. These are
    about the mean's error in sds and the variance's relative error. Each may exceed its limit by
    4 standard errors.
    """
    layout = target.layout
    loc = layout.flatten(guide.loc)
    if guide.structure == "full":
        root = Full(guide.dense_precision(layout)).root
    else:
        root = Diagonal(layout.flatten(guide.variance).sqrt().double()).dense()
    half = torch.randn(pairs, layout.size).to(root)
    noise = torch.cat([half, -half])
    gradients = target.value_and_grad(loc + (noise @ root.T).to(loc))[1]
    plus, minus = (gradients.double() @ root + noise).chunk(2)

    def beyond(terms: Tensor, limit: float) -> Tensor:
        excess = terms.mean(0).abs() - limit - 4 * terms.std(0) / math.sqrt(pairs)
        return excess.nan_to_num(nan=math.inf)

    excess = beyond((plus + minus) / 2, 0.05).maximum(beyond(half * (plus - minus) / 2, 0.1))
    worst = {name: float(values.max()) for name, values in layout.unflatten(excess).items()}
    return sorted((name for name in worst if worst[name] > 0), key=lambda name: -worst[name])


def not_converged(unsettled: list[str]) -> tuple[Doubt, ...]:
    if not unsettled:
        return ()
    text = f"VCL has not converged: the ELBO's gradient is not zero in {', '.join(unsettled)}"
    return (Doubt(text, NOT_CONVERGED, unsettled[0]),)


def still_rising(losses: Tensor, by: float = 0.5) -> tuple[Doubt, ...]:
    """A warning if the ELBO was not level `by` that share of the steps. Annealing comes later."""
    if len(losses) < LEAST_JUDGED:
        return (Doubt(f"VCL took only {len(losses)} steps, too few to converge", NOT_CONVERGED),)
    before, after = losses[int((by - 0.25) * len(losses)) : int(by * len(losses))].tensor_split(2)
    gain = float(before.mean() - after.mean())
    error = math.sqrt(before.var() / len(before) + after.var() / len(after))
    whole_gain = float(losses[: 1 + len(losses) // 50].mean() - after.mean())
    steep = gain > 0.25 * abs(float(after.mean())) + 4 * error + 1
    # At a steady pace the gain would be a tenth of the whole or more, even while annealing.
    steady = gain > max(0.3 * (1 - by) * whole_gain, 4 * error + 1)
    if steep or steady:
        text = f"VCL has not converged: the ELBO was still rising after {by:.0%} of the steps"
        return (Doubt(text, NOT_CONVERGED),)
    return ()
