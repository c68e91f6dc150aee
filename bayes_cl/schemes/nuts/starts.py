"""Where the chains of an update start."""

import torch

from bayes_cl.engines.nuts import Launch, plan_launch
from bayes_cl.engines.target import Target
from bayes_cl.models.base import count_draws
from bayes_cl.posteriors import Chains, Full, Particles

_SEARCHES = 4  # for modes


def cold_start(target: Target, chains: int) -> Launch:
    """Around the modes that can be found. A network has too many to be worth a search."""
    return plan_launch(target, chains, _SEARCHES if target.model.is_small(target.tasks) else 0)


def warm_start(target: Target, last: Particles, chains: int) -> Launch:
    """Where the last chains stopped, or at some particles. New sites start near their prior."""
    layout = target.layout
    centre = target.initial()
    known = layout.positions(last.values)
    if isinstance(last, Chains) and len(last.diverging) == chains:
        ends = last.take(torch.arange(1, chains + 1) * last.diverging.shape[1] - 1)
    else:
        ends = last.sample(chains)
    variance = layout.unflatten(torch.ones_like(centre)) | target.prior.variance
    scales = layout.flatten(variance).sqrt().clamp_max(1)
    points = centre + scales * torch.randn(chains, layout.size).to(centre)
    points[:, known] = layout.only(last.values).flatten(ends)
    root = torch.diag(scales)
    if isinstance(last, Chains) and count_draws(last.root) == len(known):  # no class has arrived
        root[known[:, None], known] = layout.only(last.values).flatten(last.root).T
        return Launch.at(points, root, last.step_size)
    fitted = last.gaussian(full=last.suffice)
    root[known[:, None], known] = Full(fitted.dense_precision()).root.to(root)
    return Launch.at(points, root)
