"""One step of the recursion, on a whole posterior."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace

from bayes_cl.continual.checking import checked
from bayes_cl.continual.latents import with_latents_told
from bayes_cl.errors import DivergenceError, InferenceWarning
from bayes_cl.models import Model
from bayes_cl.posteriors import Gaussian, Particles, Posterior
from bayes_cl.randomness import derive_seed, seeded
from bayes_cl.schemes import Info, Scheme
from bayes_cl.schemes.base import idle_warnings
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
    raised: Sequence[str] = (),
) -> tuple[Posterior, Info]:
    """Blocks that the tasks do not touch, such as other heads, pass through.

    With `check`, a Gaussian result is compared with the density that it should approximate.
    `history` holds the updates that led to `prior`. A kind of warning that is in it, or in
    `raised`, is not raised again.
    """
    with seeded(derive_seed(seed, "growth")):
        prior = model.grow(prior, tasks)
    whole = model
    model = whole.growing(prior.layout, tasks)
    untouched = Gaussian()
    if isinstance(prior, Gaussian):
        touched, untouched = prior.split(model.layout(tasks))
        prior = model.extend(touched, tasks)
    with seeded(seed):
        posterior, info = scheme.update(model, prior, tasks, seed)
    mean = posterior.mean
    values = [*mean.values()]
    if isinstance(posterior, Gaussian):
        values += [block.precision.diagonal().log() for block in posterior.blocks]
    if not all(value.isfinite().all() for value in values):
        raise DivergenceError(
            "the fit diverged: the posterior is not finite; lower lr or rescale the data"
        )
    info = replace(info, warnings=(*info.warnings, *idle_warnings(scheme, model, tasks)))
    if not (isinstance(posterior, Particles) and len(posterior) == 1):  # a point heeds no prior
        info = replace(info, warnings=(*info.warnings, *model.warnings(prior, tasks)))
    with seeded(derive_seed(seed, "latents")):
        info = with_latents_told(info, whole, model.growth.join(mean), scheme, tasks)
    if isinstance(posterior, Gaussian):
        if check and isinstance(prior, Gaussian) and not model.is_neural:
            with seeded(derive_seed(seed, "check")):
                info = checked(model, scheme, prior, tasks, posterior, info, history)
        posterior = untouched | replace(posterior, new=frozenset())
    earlier = [*raised, *(old for update in history for old in update.warnings)]
    for message in info.warnings:
        if _kind(message) not in map(_kind, earlier):
            warnings.warn(message, InferenceWarning, stacklevel=5)
    return model.growth.join_belief(posterior), info


def _kind(message: str) -> str:
    """A warning's words before any colon, without their figures."""
    return re.sub(r"\d[\d.,e+-]*", "", message.partition(":")[0])
