"""One step of the recursion: a scheme's fit to a lesson, and its check."""

import dataclasses
import math
from contextlib import nullcontext
from typing import Any, NamedTuple

from bayes_cl.continual.checking import checked
from bayes_cl.continual.checking.guessing import guessing
from bayes_cl.continual.suitability import with_latents_told
from bayes_cl.errors import DivergenceError
from bayes_cl.frozen import replace
from bayes_cl.models import Model
from bayes_cl.pasts import Lesson
from bayes_cl.posteriors import Gaussian, Particles, Posterior, Sites
from bayes_cl.randomness import derive_seed, seeded
from bayes_cl.schemes import Info, Scheme, traits_of
from bayes_cl.schemes.base import idle_warnings, seeded_update
from bayes_cl.task import merge_by_head


class Outcome(NamedTuple):
    posterior: Posterior
    info: Info
    anchors: Sites  # the lesson's, with what the check adds


def advance(
    model: Model, scheme: Scheme, lesson: Lesson, seed: int, check: bool = False
) -> Outcome:
    """Blocks that the tasks do not touch, such as other heads, pass through.

    With `check`, a Gaussian result is compared with the density that it should approximate.
    """
    scheme = scheme if lesson.faded == 1 else without_forgetting(scheme)
    traits = traits_of(scheme)
    earlier = lesson.earlier if traits.keeps_rows and not traits.resumes else None
    tasks = lesson.tasks if earlier or not lesson.old else merge_by_head(lesson.tasks)
    with seeded(derive_seed(seed, "growth")) if model.grows_at_random else nullcontext():
        prior = model.grow(lesson.prior, tasks)
        earlier = earlier and earlier._replace(draws=model.grow(earlier.draws, tasks))
    whole = model
    model = whole.growing((earlier.draws if earlier else prior).layout, tasks)
    untouched = Gaussian()
    if isinstance(prior, Gaussian):
        touched, untouched = prior.split(model.layout(tasks))
        prior = model.extend(touched, tasks)
    start: dict[str, Any] = {"earlier": earlier} if earlier else {}
    start |= {"last": lesson.last} if traits.resumes else {}
    start |= {"replayed": lesson.replayed} if traits.replays else {}
    posterior, info = seeded_update(scheme, model, prior, tasks, seed, **start)
    _require_finite(posterior)

    doubts = [*info.warnings, *idle_warnings(scheme, model, tasks)]
    if not (isinstance(posterior, Particles) and len(posterior) == 1):  # a point heeds no prior
        doubts += model.warnings(earlier.draws if earlier else prior, tasks)
    if check and model.network and model.anatomy(tasks).hidden_layers:
        with seeded(derive_seed(seed, "guess")):
            doubts += guessing(model.network, posterior, lesson.new if lesson.stands_in else tasks)
    info = replace(info, warnings=tuple(doubts))
    if lesson.faded != 1:
        info = replace(info, details=info.details | {"forgetting": lesson.faded})
    if lesson.old and not (any(start.values()) and lesson.faded == 1):  # it is the old rows' too
        info = replace(info, evidence=None, evidence_kind=None)
    if whole.schema(tasks).local:
        with seeded(derive_seed(seed, "latents")):
            info = with_latents_told(info, whole, model.growth.join(posterior.mean), scheme, tasks)

    anchors = lesson.anchors
    if isinstance(posterior, Gaussian):
        if check and isinstance(prior, Gaussian) and not model.is_neural:
            info, anchors = checked(model, scheme, prior, tasks, posterior, info, anchors, seed)
        elif info.check:  # the scheme made its own
            info = replace(info, check=None)
        posterior = untouched | (
            dataclasses.replace(posterior, new=frozenset()) if posterior.new else posterior
        )
    return Outcome(model.growth.join_belief(posterior), info, anchors)


def without_forgetting(scheme: Any) -> Scheme:
    """For a fit in which no time passes, or whose past has faded already."""
    fields = dataclasses.fields(scheme) if dataclasses.is_dataclass(scheme) else ()
    has_setting = any(field.name == "forgetting" for field in fields)
    return dataclasses.replace(scheme, forgetting=1.0) if has_setting else scheme


def _require_finite(posterior: Posterior) -> None:
    values = [*posterior.mean.values()]
    if isinstance(posterior, Gaussian):
        values += [block.precision.diagonal().log() for block in posterior.blocks]
    if not all(math.isfinite(value.sum()) or value.isfinite().all() for value in values):
        raise DivergenceError(
            "the fit diverged: the posterior is not finite; lower lr or rescale the data"
        )
