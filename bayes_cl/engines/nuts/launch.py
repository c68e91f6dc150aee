"""Where chains start when nothing is known yet.

Each mode of note that a search finds gets chains of its own, so that R-hat can see a failure to mix
between them.
"""

import contextlib

import torch
from torch import Tensor

from bayes_cl.engines.nuts.kernel import Launch
from bayes_cl.engines.target import Target
from bayes_cl.errors import DivergenceError, InputError
from bayes_cl.models import Density
from bayes_cl.posteriors import Full

NEGLIGIBLE = 8.0  # a mode with this many nats less mass than the best would only trap a chain
_SPREADS = [0.1 * 2**power for power in range(24)]  # of a search for the support
_CANDIDATES = 32  # at each spread, for each chain


def plan_launch(target: Target, chains: int, searches: int) -> Launch:
    """Dispersed starts: around any modes that `searches` climbs find, or else the prior's mean."""
    centre = target.initial()
    size = target.layout.size
    precision = target.prior.dense_precision(target.layout).to(centre.device)
    capped = Full(precision + torch.eye(size).to(precision))  # the prior's sds, but at most 1
    root = capped.root.to(centre)
    noise = torch.randn(chains + searches, size).to(centre)
    mirrored = torch.stack([noise, -noise], 1).flatten(0, 1)  # as modes often are
    starts = mirrored[:chains]
    seeds = centre + 1.5 * mirrored[:searches] @ root.T
    if searches > 4:
        with contextlib.suppress(InputError):  # a flat prior has no draws
            seeds[4:] = target.sample_prior(searches - 4)
    if not (modes := distinct_modes(target, seeds)):
        return Launch(centre, root, starts)
    own = [modes[index % len(modes)] for index in range(chains)]
    points = torch.stack(
        [
            mode + 1.5 * curvature.colour(start)
            for (mode, curvature), start in zip(own, starts, strict=True)
        ]
    )
    peaks = torch.stack([mode for mode, _ in own])
    possible = target.log_prob(points).isfinite()  # a support may end near a mode
    return Launch.at(torch.where(possible[:, None], points, peaks), modes[0][1].root)


def made_possible(density: Density, launch: Launch) -> Launch:
    """With each chain that starts where the density is zero moved to where it is not.

    New rows can rule out all of the last posterior, as one beyond a latent bound does. So the
    search widens around the starts until it meets the support, and takes the best points there.
    """
    starts = launch.starts
    possible = density.log_prob(launch.place(starts)).isfinite()
    if possible.all():
        return launch
    for spread in _SPREADS:
        noise = torch.randn(_CANDIDATES, *starts.shape).to(starts)
        noise[::2] = noise[::2].abs() * noise[::2, :, :1].sign()  # for many bounds at once
        candidates = launch.place(starts) + spread * noise
        values = density.log_prob(candidates.flatten(0, 1)).view(noise.shape[:2])
        values = values.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        best = values.flatten().topk(len(starts))
        if best.values.isfinite().all():
            found = candidates.flatten(0, 1)[best.indices]
            return Launch.at(
                torch.where(possible[:, None], launch.place(starts), found), launch.root
            )
    raise DivergenceError(
        "NUTS found no point at which all the rows are possible; check the priors and the data"
    )


def distinct_modes(target: Target, seeds: Tensor) -> list[tuple[Tensor, Full]]:
    """The distinct modes that the seeds lead to, with their curvatures, the heaviest first."""
    found: list[tuple[float, Tensor, Full]] = []
    for seed in seeds:
        if not target.log_prob(seed[None]).isfinite():
            continue
        mode, converged = target.mode(seed)
        if converged and all(
            (mode - other) @ curvature.matvec(mode - other) > 1 for _, other, curvature in found
        ):
            curvature = Full(target.precision(mode)).repaired()[0]
            found.append(
                (float(target.log_prob(mode[None]) - curvature.logdet() / 2), mode, curvature)
            )
    found.sort(key=lambda entry: -entry[0])
    return [(mode, curvature) for mass, mode, curvature in found if mass > found[0][0] - NEGLIGIBLE]
