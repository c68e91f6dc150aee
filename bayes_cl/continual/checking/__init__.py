"""How an update checks itself: `signs` estimates its errors, `past` remembers where the earlier
fits lay, and `advice` puts it all in words."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from bayes_cl.continual.checking import signs
from bayes_cl.continual.checking.advice import advise
from bayes_cl.continual.checking.past import Past
from bayes_cl.models import Model, Target
from bayes_cl.models.base import SMALL
from bayes_cl.posteriors import Gaussian
from bayes_cl.schemes import EWC, OWM, SI, Info, Scheme
from bayes_cl.schemes.base import Check, worst_site
from bayes_cl.schemes.shared.gaussians import discounted
from bayes_cl.task import Task

# Their Gaussians guard weights, and make no claim to be the model's posterior.
_PENALTIES = (EWC, SI, OWM)
# Nor does a scheme in which one of these details is not 1.
_TEMPERING = ("kl_weight", "curvature_weight", "passes")


def checked(
    model: Model,
    scheme: Scheme,
    prior: Gaussian,
    tasks: Sequence[Task],
    posterior: Gaussian,
    info: Info,
    history: Sequence[Info],
) -> Info:
    """`info` with the figures of its check, and a warning if they are bad."""
    scheme = getattr(scheme, "scheme", scheme)  # one may wrap another, as CoresetOnly does
    tempered = any(info.details.get(name, 1) != 1 for name in _TEMPERING)
    symmetric = model.anatomy(tasks).hidden_layers  # no Gaussian is near such a posterior
    if isinstance(scheme, _PENALTIES) or tempered or symmetric or posterior.layout.size > SMALL:
        return info
    try:
        forgetting = getattr(scheme, "forgetting", 1)
        if hasattr(scheme, "target"):
            target = scheme.target(model, prior, tasks)
        else:
            target = Target(model, discounted(model, prior, tasks, forgetting), tasks)
        check = _measure(target, posterior, Past.read(target, history, forgetting))
    except Exception as error:  # the update itself is sound, and must not be lost
        failure = f"the update could not be checked: {error!r}. Try bcl.Learner(..., check=False)"
        return replace(info, warnings=(*info.warnings, failure))
    unconverged = any("converge" in message for message in info.warnings)  # the cause, if so
    warnings = () if unconverged else advise(check, scheme, posterior.structure)
    return replace(info, check=check, warnings=info.warnings + warnings)


def _measure(target: Target, posterior: Gaussian, past: Past) -> Check:
    layout = target.layout
    errors, past = signs.estimate(target, posterior, past)
    distortion = errors.sd_ratio.log().abs()
    whole_site = {added: name for name, added in target.model.growth.added.items()}

    def site(scores: torch.Tensor) -> str:
        name = worst_site(layout, scores)
        return whole_site.get(name, name)

    return Check(
        shift=float(errors.shift.max()),
        sd_ratio=float(errors.sd_ratio[distortion.argmax()]),
        inherited=float(errors.inherited.max()),
        sites={
            "shift": site(errors.shift),
            "sd_ratio": site(distortion),
            "inherited": site(errors.inherited),
        },
        past=past.plain(target),
    )
