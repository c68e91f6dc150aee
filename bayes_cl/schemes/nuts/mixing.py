"""Whether chains have mixed, by the rank-normalised diagnostics of Vehtari et al. (2021)."""

from typing import NamedTuple

import torch
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from torch import Tensor

from bayes_cl.engines.nuts import Sampled
from bayes_cl.errors import Doubt
from bayes_cl.models import Target

MOST_R_HAT = 1.01
LEAST_ESS = 400
_JUDGED_ROWS = 32


class Mixing(NamedTuple):
    r_hat: float  # the worst
    ess: float  # the least, in the bulk
    divergences: int

    def warnings(self) -> tuple[Doubt, ...]:
        found = []
        size = max((self.r_hat - 1) / (MOST_R_HAT - 1), LEAST_ESS / max(self.ess, 1))
        if size > 1:
            text = (
                f"the chains have not mixed: R-hat is {self.r_hat:.3f} and ESS is {self.ess:.0f}, "
                f"where {MOST_R_HAT} and {LEAST_ESS} are needed; raise draws, or reparameterise"
            )
            found.append(Doubt(text, "not mixed", size=size))
        if self.divergences:
            text = (
                f"NUTS diverged in {self.divergences} transitions, so it may miss a narrow region; "
                "raise acceptance towards 1, or reparameterise"
            )
            found.append(Doubt(text, "divergences", size=self.divergences))
        return tuple(found)


def judge_mixing(target: Target, sampled: Sampled) -> Mixing:
    """A network's chains need only agree on some rows: its weights have many equivalent modes."""
    draws = sampled.draws
    if target.model.anatomy(target.tasks).hidden_layers:
        theta = target.layout.unflatten(draws.flatten(0, 1))
        terms = target.model.log_likelihood(theta, target.tasks[-1].peek(_JUDGED_ROWS))
        draws = terms.unflatten(0, draws.shape[:2])
    bulk = _normal_scores(draws)
    tails = _normal_scores((draws - draws.flatten(0, 1).median(0).values).abs())
    r_hat = max(float(split_gelman_rubin(scores).max()) for scores in (bulk, tails))
    # Draws that alternate can have a huge or even a negative estimate.
    shares = (bulk[..., 0].numel() / effective_sample_size(bulk)).clamp_min(0.25)
    ess = float(bulk[..., 0].numel() / shares.max())
    return Mixing(r_hat, ess, int(sampled.divergences.sum()))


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
