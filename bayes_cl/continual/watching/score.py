"""A batch's score, log ∫ p(batch | θ) q(θ) dθ, where q is the belief before it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bayes_cl.engines.evidence import Estimate, bridge, normaliser
from bayes_cl.models import Model
from bayes_cl.pasts import Lesson
from bayes_cl.pasts.carried import as_gaussian, density_after
from bayes_cl.pasts.coresets.probes import log_likelihoods
from bayes_cl.posteriors import Gaussian, Particles, Posterior, Sites
from bayes_cl.schemes import Info, Scheme, traits_of
from bayes_cl.task import Task, merge_by_head

_DRAWS = 256
_GOOD = 0.25  # nats; past this error, a dearer estimate is tried


@torch.no_grad()
def score(
    model: Model,
    scheme: Scheme,
    before: Posterior,
    lesson: Lesson,
    after: Posterior,
    history: Sequence[Info],
) -> Estimate | None:
    """None for a first batch under a prior that has no normalising constant."""
    forgetting = traits_of(scheme).forgetting
    [task] = lesson.new
    schema = model.schema([task])
    if not before.layout and (schema.improper or schema.penalties):
        return None
    if schema.dependence and not lesson.prior.layout:  # the task is all the rows
        earlier = [Estimate(one.score, one.score_error or 0) for one in history if one.score]
        if len(earlier) < len(history) or (history and forgetting != 1):
            return None
        found = normaliser(density_after(model, Gaussian(), [task]), after)
        return Estimate(found.value - sum(one.value for one in earlier), found.error)
    if not (lesson.old and isinstance(before, Particles)):
        prior = as_gaussian(before if lesson.old or not lesson.prior.layout else lesson.prior)
        return normaliser(density_after(model, prior, [task], forgetting), after)

    before = model.grow(before, [task])
    found = Estimate(0.0, torch.inf)
    if forgetting == 1 and not task.roles.classes:  # only the batch lies between the two beliefs
        draws = model.sample_prior(before.sample(_DRAWS), [task], _DRAWS)
        found = bridge(*(_total(model, one, task) for one in (draws, after.sample(_DRAWS))))
    if found.error <= _GOOD:
        return found
    tasks = merge_by_head(lesson.tasks)
    draws = model.sample_prior(before.take(torch.arange(len(before))), tasks, len(before))
    without = merge_by_head([*lesson.old, task.weighted(0)])
    prior = as_gaussian(lesson.prior)
    ratio = normaliser(density_after(model, prior, tasks), after) - normaliser(
        density_after(model, prior, without), Particles(draws, before.log_weights), 1 / forgetting
    )
    return min(found, ratio, key=lambda one: one.error)


def _total(model: Model, theta: Sites, task: Task) -> Tensor:
    """(S,), a few rows at a time."""
    total = torch.zeros((), dtype=torch.float64)
    for part in task.batches(4096):
        terms = log_likelihoods(model, theta, [part]).double()
        total = total + (terms if part.weights is None else terms * part.weights.cpu()).sum(1)
    return total
