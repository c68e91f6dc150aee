"""How a sampler holds the past: as rows, or as a Gaussian."""

from collections.abc import Sequence

from bayes_cl.errors import InputError
from bayes_cl.models import Model
from bayes_cl.posteriors import Gaussian, Particles, Posterior
from bayes_cl.schemes.shared.gaussians import discounted
from bayes_cl.task import Task, merge_by_head

_NEGLIGIBLE = 1e-3  # a past task whose power has decayed below this is dropped

Past = tuple[tuple[Task, float], ...]  # tasks, each with the power of its likelihood


def remembered(past: Past, tasks: Sequence[Task], forgetting: float) -> Past:
    """The past, faded by `forgetting`, and then copies of the tasks."""
    fresh = [task.copy() for task in tasks]
    if forgetting == 1 and all(power == 1 for _, power in past):
        return tuple((task, 1.0) for task in merge_by_head([*(task for task, _ in past), *fresh]))
    faded = [(task, power * forgetting) for task, power in past]
    return (*(entry for entry in faded if entry[1] > _NEGLIGIBLE), *((task, 1.0) for task in fresh))


def fitted_past(
    model: Model, prior: Posterior, tasks: Sequence[Task], forgetting: float
) -> Gaussian:
    """The Gaussian with the prior's moments. Too few particles give only its diagonal."""
    if isinstance(prior, Particles):
        prior = prior.gaussian(full=prior.suffice)
    return discounted(model, prior, tasks, forgetting)


def unkept_past(
    model: Model, prior: Posterior, tasks: Sequence[Task], forgetting: float
) -> Gaussian:
    """The Gaussian that stands for rows from before any were kept. Mostly it covers no site."""
    base = (prior.base or Gaussian()) if isinstance(prior, Particles) else prior
    base = base.split(base.new)[1]
    for site, shape in base.layout.items():
        if prior.layout[site] != shape:
            raise InputError(
                f"site {site!r} has grown since the Gaussian that stands for the first rows was "
                "fitted; go on with coresets.Weighted(), or with keep_data=False"
            )
    return discounted(model, base, tasks, forgetting).split(base.loc)[0]
