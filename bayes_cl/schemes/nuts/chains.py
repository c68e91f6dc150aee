"""From an update's rows to a sampler's target, and from its draws to a posterior."""

from collections.abc import Sequence

from bayes_cl.engines import nuts
from bayes_cl.engines.target import Target
from bayes_cl.errors import DivergenceError, InputError
from bayes_cl.models import Model
from bayes_cl.models.base import SMALL
from bayes_cl.pasts.carried import as_gaussian, discounted
from bayes_cl.posteriors import Chains, Posterior
from bayes_cl.schemes.nuts.latents import MOST_VALUES, JointTarget, require_few_latents
from bayes_cl.task import Task, merge_by_head

STUCK_R_HAT = 1.05  # new rows can leave a warm chain in a mode that has died


def sampler_target(
    model: Model, prior: Posterior, tasks: Sequence[Task], forgetting: float
) -> Target:
    tasks = merge_by_head(tasks)
    target = Target(model, discounted(model, as_gaussian(prior), tasks, forgetting), tasks)
    if model.schema(tasks).dependence:
        if target.layout.size > MOST_VALUES:
            raise InputError(
                f"NUTS takes at most {MOST_VALUES:,} values where rows depend on each other, and "
                f"on these rows the model has {target.layout.size:,}"
            )
    elif target.layout.size > SMALL:
        raise InputError(
            f"NUTS takes at most {SMALL:,} values, and this model has {target.layout.size:,}; "
            "infer fewer with select=, or use VCL or Laplace"
        )
    require_few_latents(target)
    return target


def run_chains(target: Target, launch: nuts.Launch, effort: nuts.Effort) -> nuts.Sampled:
    """Of the global sites. The rows' own latents are sampled too, and dropped."""
    if not target.model.schema(target.tasks).local:
        return nuts.sample(target, launch, effort)
    joint = JointTarget(target)
    return joint.dropped(nuts.sample(joint, joint.joined(launch), effort))


def as_chains(target: Target, sampled: nuts.Sampled) -> Chains:
    if (sampled.divergences > 0).all():
        raise DivergenceError(
            "NUTS: every transition diverged; check the scale of the data and the priors"
        )
    flat = sampled.draws.flatten(0, 1)
    return Chains(
        target.layout.unflatten(flat),
        flat.new_zeros(len(flat)),
        diverging=sampled.divergences > 0,
        root=target.model.growth.join(target.layout.unflatten(sampled.root.T.contiguous())),
        step_size=sampled.step_size,
    )
