"""One step of the recursion, on a whole posterior."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from bayes_cl.errors import DivergenceError, InferenceWarning
from bayes_cl.models import Model
from bayes_cl.posteriors import Gaussian, Particles, Posterior
from bayes_cl.randomness import derive_seed, seeded
from bayes_cl.schemes import Info, Scheme
from bayes_cl.task import Task


def advance(
    model: Model,
    scheme: Scheme,
    prior: Posterior,
    tasks: Sequence[Task],
    seed: int,
    *,
    check: bool = False,
    history: Sequence[Info] = (),
) -> tuple[Posterior, Info]:
    """Blocks that the tasks do not touch, such as other heads, pass through.

    `history` holds the updates that led to `prior`. What they warned of is not raised again.
    """
    with seeded(derive_seed(seed, "growth")):
        prior = model.grow(prior, tasks)
    model = model.growing(prior.layout, tasks)
    untouched = Gaussian()
    if isinstance(prior, Gaussian):
        touched, untouched = prior.split(model.layout(tasks))
        prior = model.extend(touched, tasks)
    with seeded(seed):
        posterior, info = scheme.update(model, prior, tasks, seed)
    values = [*posterior.mean.values()]
    if isinstance(posterior, Gaussian):
        values += [block.precision.diagonal().log() for block in posterior.blocks]
        posterior = untouched | replace(posterior, new=frozenset())
    if not all(value.isfinite().all() for value in values):
        raise DivergenceError(
            "the fit diverged: the posterior is not finite; lower lr or rescale the data"
        )
    if not (isinstance(posterior, Particles) and len(posterior) == 1):  # a point heeds no prior
        info = replace(info, warnings=(*info.warnings, *model.warnings(prior, tasks)))
    for message in info.warnings:
        if not any(message in earlier.warnings for earlier in history):
            warnings.warn(message, InferenceWarning, stacklevel=5)
    return model.growth.join_belief(posterior), info
