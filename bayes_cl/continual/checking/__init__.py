"""How an update checks itself: `signs` estimates its errors, `anchors` notes where the earlier
fits lay, and `advice` puts it all in words."""

from collections.abc import Sequence

import torch

from bayes_cl.continual.checking import signs
from bayes_cl.continual.checking.advice import advise
from bayes_cl.continual.checking.anchors import Anchors
from bayes_cl.engines.target import Target
from bayes_cl.errors import Doubt
from bayes_cl.frozen import replace
from bayes_cl.labels import by_axis, entry_name
from bayes_cl.models import Model
from bayes_cl.models.base import SMALL
from bayes_cl.pasts.carried import discounted
from bayes_cl.posteriors import Gaussian, Sites
from bayes_cl.randomness import derive_seed, seeded
from bayes_cl.schemes import Info, Scheme, traits_of
from bayes_cl.schemes.base import NOT_CONVERGED, Check, worst_site
from bayes_cl.task import Task, count_rows, groupings_of

_FEW_ROWS = 8
_SPREAD = 32  # of the slight updates, one in so many is checked
_SLIGHT = 0.25  # nats. No mean has then moved by 0.71 sd, and no sd has changed by 30%.


def checked(
    model: Model,
    scheme: Scheme,
    prior: Gaussian,
    tasks: Sequence[Task],
    posterior: Gaussian,
    info: Info,
    anchors: Sites,
    seed: int,
) -> tuple[Info, Sites]:
    """`info` with the figures of its check and a warning if they are bad, and the new anchors."""
    traits = traits_of(scheme)
    if info.check:  # the scheme has made its own, as it does of many groups
        return _advised(info, info.check, scheme, "sparse"), anchors
    symmetric = model.anatomy(tasks).hidden_layers  # no Gaussian is near such a posterior
    if not traits.aims_at_posterior or symmetric or posterior.layout.size > SMALL:
        return info, anchors
    seed = derive_seed(seed, "check")
    updates = _stood_for(prior, tasks, posterior, anchors, seed)
    if not updates:
        return info, anchors
    try:
        with seeded(seed):
            if traits.target:
                target = traits.target(model, prior, tasks)
            else:
                target = Target(model, discounted(model, prior, tasks, traits.forgetting), tasks)
            earlier = Anchors.read(target, anchors, traits.forgetting**updates)
            errors, joined = signs.estimate(target, posterior, earlier, updates)
    except Exception as error:  # the update itself is sound, and must not be lost
        failure = f"the update could not be checked: {error!r}. Try bcl.Learner(..., check=False)"
        return replace(info, warnings=(*info.warnings, Doubt(failure, "unchecked"))), anchors
    check = _worst(target, errors)
    return _advised(info, check, scheme, posterior.structure), joined.by_site(target)


def _advised(info: Info, check: Check, scheme: Scheme, structure: str) -> Info:
    explained = any(doubt.kind == NOT_CONVERGED for doubt in info.doubts)
    doubts = () if explained else advise(check, scheme, structure)
    return replace(info, check=check, warnings=info.warnings + doubts)


def _stood_for(
    prior: Gaussian, tasks: Sequence[Task], posterior: Gaussian, anchors: Sites, seed: int
) -> int:
    """How many updates this one's check stands for; 0 if it is left to another.

    A few rows among many, which have hardly moved the posterior, cannot have added much error.
    """
    rows = count_rows(tasks)
    if rows >= _FEW_ROWS or any(task.weights is not None for task in tasks):
        return 1
    if (
        not anchors
        or posterior.structure != prior.structure
        or prior.new
        or prior.layout != posterior.layout
    ):
        return 1
    if max(own.numpy(force=True)[0].max() for own in anchors.values()) < _SPREAD * rows:
        return 1
    change = abs(posterior.log_normaliser - prior.log_normaliser)
    for layout, loc, precision in posterior.parts():
        move = loc - layout.flatten(prior.loc)
        change += float(move @ precision.matvec(move)) / 2
    return _SPREAD * (seed % _SPREAD == 0) if change < _SLIGHT else 1


def _worst(target: Target, errors: signs.Errors) -> Check:
    layout = target.layout
    distortion = errors.sd_ratio.log().abs()
    groupings = groupings_of(target.tasks)
    whole_site = {added: name for name, added in target.model.growth.added.items()}

    def site(scores: torch.Tensor) -> str:
        """With the entry, if that has a label."""
        name = worst_site(layout, scores)
        name = whole_site.get(name, name)
        if not any(name == own for own, _ in by_axis(groupings)):
            return name
        own = target.model.growth.join(layout.unflatten(scores))[name]
        index = torch.unravel_index(own.argmax(), own.shape)
        return entry_name(groupings, name, list(map(int, index)))

    return Check(
        shift=_rounded(errors.shift.max()),
        sd_ratio=_rounded(errors.sd_ratio[distortion.argmax()]),
        inherited=_rounded(errors.inherited.max()),
        sites={
            "shift": site(errors.shift),
            "sd_ratio": site(distortion),
            "inherited": site(errors.inherited),
        },
    )


def _rounded(figure: torch.Tensor) -> float:
    """Further digits say nothing, and would fill the history."""
    return float(f"{float(figure):.7g}")
