"""Which schemes and coresets can be right with a row's own latents, and what they do with them."""

from collections.abc import Sequence
from dataclasses import replace

from bayes_cl.continual.coresets import Coreset, Weighted
from bayes_cl.errors import InputError
from bayes_cl.models import Model
from bayes_cl.posteriors import Sites
from bayes_cl.schemes import (
    BUILT_IN,
    EWC,
    NUTS,
    SI,
    VCL,
    CoresetOnly,
    FineTune,
    Info,
    Joint,
    Laplace,
    Scheme,
)
from bayes_cl.task import Task

_BY_GRADIENTS = (VCL, Laplace, FineTune, EWC, SI)


def require_latents_suit(model: Model, scheme: Scheme, coreset: Coreset | None, task: Task) -> None:
    """A scheme of the user's own may have local sites: to it they are integrated out."""
    name = type(scheme).__name__
    if points := list(model.initial_points(task)):
        if not isinstance(scheme, _BY_GRADIENTS):
            raise InputError(
                f"{name} cannot train each head's point estimates, such as {points[0]!r}; "
                "use VCL, Laplace, EWC, SI or FineTune"
            )
        if isinstance(coreset, Weighted):
            raise InputError(
                f"coresets.Weighted cannot refit point estimates such as {points[0]!r}"
            )
    if not (local := list(model.local_sites([task]))):
        return
    cause = f"latent site {local[0]!r} has a value for each row"
    inner = scheme.scheme if isinstance(scheme, CoresetOnly) else scheme
    suitable = (*_BY_GRADIENTS, Joint) if model.is_neural else (*_BY_GRADIENTS, Joint, NUTS)
    if isinstance(inner, tuple(BUILT_IN.values())) and not isinstance(inner, suitable):
        others = "VCL or Laplace" if model.is_neural else "VCL, Laplace or NUTS"
        raise InputError(f"{cause}, which {type(inner).__name__} does not infer; use {others}")
    if isinstance(coreset, Weighted):
        raise InputError(
            f"{cause}, and coresets.Weighted would weigh that one value, not the row; "
            "use Random or KCenter, or no coreset"
        )
    if isinstance(inner, NUTS) and inner.keep_data and inner.forgetting != 1:
        raise InputError(
            f"{cause}, so NUTS cannot fade the rows that it keeps; leave forgetting out, "
            "or give keep_data=False"
        )


def with_latents_told(
    info: Info, model: Model, point: Sites, scheme: Scheme, tasks: Sequence[Task]
) -> Info:
    """`info`, with how the local sites were inferred and any doubt of that at this point."""
    if not (local := model.local_sites(tasks)):
        return info
    doubts: tuple[str, ...] = ()
    if model.has_guide:
        how = "left to the guide's ELBO"
    elif isinstance(getattr(scheme, "scheme", scheme), NUTS):
        how = "sampled, and then dropped"
    else:
        how = "integrated out around a Gaussian factor"
        doubts = model.doubts(point, tasks)
    approximation = f"{info.approximation}; each row's {', '.join(local)} {how}"
    return replace(info, approximation=approximation, warnings=info.warnings + doubts)
