"""Whether chains have mixed, by the rank-normalised diagnostics of Vehtari et al. (2021)."""

from typing import NamedTuple

import torch
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from torch import Tensor

from bayes_cl.engines.nuts import Sampled
from bayes_cl.engines.target import Target
from bayes_cl.errors import Doubt

MOST_R_HAT = 1.01
LEAST_ESS = 400
_JUDGED_ROWS = 32


class Mixing(NamedTuple):
    r_hat: float  # the worst
    ess: float  # the least, in the bulk
    divergences: int

    def faults(self, least_ess: int) -> tuple[Doubt, ...]:
        found = []
        size = max((self.r_hat - 1) / (MOST_R_HAT - 1), least_ess / max(self.ess, 1))
        if size > 1:
            text = (
                f"the chains have not mixed: R-hat is {self.r_hat:.3f} and ESS is {self.ess:.0f}, "
                f"where {MOST_R_HAT} and {least_ess} are needed"
            )
            found.append(Doubt(text, "not mixed", size=size))
        if self.divergences:
            text = (
                f"NUTS diverged in {self.divergences} transitions, so it may miss a narrow region"
            )
            found.append(Doubt(text, "divergences", size=self.divergences))
        return tuple(found)


@torch.no_grad()
def judge_mixing(target: Target, sampled: Sampled) -> Mixing:
    """A network's chains need only agree on some rows: its weights have many equivalent modes."""
    draws = sampled.draws
    if target.model.anatomy(target.tasks).hidden_layers:
        terms = target.row_terms(draws.flatten(0, 1), target.tasks[-1].peek(_JUDGED_ROWS))
        draws = terms.unflatten(0, draws.shape[:2])
    return Mixing(r_hat(draws), bulk_ess(draws), int(sampled.divergences.sum()))


def r_hat(draws: Tensor) -> float:
    """The worst split R-hat of (chains, draws, size), in the bulk or folded about the median."""
    parts = draws, _folded(draws)
    return max(float(split_gelman_rubin(_normal_scores(part)).max()) for part in parts)


def ess(draws: Tensor) -> float:
    """The least effective sample size for a mean of (chains, draws, size); 0 if one is constant."""
    return float(_sizes(draws).min())


def _sizes(draws: Tensor) -> Tensor:
    half = draws.shape[1] // 2
    halves = torch.cat([draws[:, :half], draws[:, -half:]]).double()
    count = halves[..., 0].numel()
    shares = (count / effective_sample_size(halves)).nan_to_num(torch.inf, torch.inf)
    # Draws that alternate can have a huge or even a negative estimate.
    return count / shares.clamp_min(0.25)


def bulk_ess(draws: Tensor) -> float:
    return ess(_normal_scores(draws))


def folded_ess(draws: Tensor) -> float:
    """For the spread."""
    return ess(_folded(draws))


def sd_error(draws: Tensor) -> float:
    """The worst Monte Carlo error of an sd, as a share of it: half that of the mean square."""
    draws = draws[..., draws.flatten(0, 1).std(0) > 1e-6 * draws.flatten(0, 1).abs().mean(0)]
    squares = (draws - draws.mean((0, 1))).square()
    variation = squares.flatten(0, 1).std(0) / squares.mean((0, 1))
    return float((variation / _sizes(squares).sqrt()).nan_to_num().max()) / 2


def tail_ess(draws: Tensor) -> float:
    """For the 5% and 95% quantiles."""
    ordered = draws.flatten(0, 1).sort(0).values
    low, high = (ordered[round(level * (len(ordered) - 1))] for level in (0.05, 0.95))
    return ess(torch.cat([draws <= low, draws >= high], 2))


def _folded(draws: Tensor) -> Tensor:
    return (draws - draws.flatten(0, 1).median(0).values).abs()


def _normal_scores(draws: Tensor) -> Tensor:
    """(chains, draws, size), with each value replaced by the normal quantile of its rank."""
    flat = draws.flatten(0, 1).T.contiguous()
    count = flat.shape[1]
    levels = (torch.arange(count, dtype=torch.float64, device=flat.device) + 5 / 8) / (
        count + 1 / 4
    )
    quantiles = torch.special.ndtri(levels).expand(flat.shape)
    scores = torch.empty_like(quantiles).scatter(1, flat.argsort(stable=True), quantiles)
    return scores.T.reshape(draws.shape)
