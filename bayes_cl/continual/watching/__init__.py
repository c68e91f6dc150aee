"""What a learner notes of each batch: its `score`, a `surprise`, and `repeats` of earlier ones."""

from collections.abc import Sequence
from contextlib import suppress

from bayes_cl.continual.watching.repeats import REPEAT
from bayes_cl.continual.watching.score import score
from bayes_cl.continual.watching.surprise import SURPRISE, surprise
from bayes_cl.errors import InputError
from bayes_cl.frozen import replace
from bayes_cl.models import Model
from bayes_cl.models.base import SMALL
from bayes_cl.pasts import Lesson
from bayes_cl.posteriors import Particles, Posterior
from bayes_cl.randomness import derive_seed, seeded
from bayes_cl.schemes import Info, Scheme, traits_of
from bayes_cl.task import Task

EVENTS = (SURPRISE, REPEAT)  # kinds of doubt that are about one batch, and so are always raised
_FEW_ROWS = 8  # with fewer, draws would cost as much as the update


def is_plain(model: Model, tasks: Sequence[Task]) -> bool:
    """Whether it is a program without networks, or a linear module, and has few values."""
    is_deep = model.is_neural or model.anatomy(tasks).hidden_layers
    return not is_deep and model.layout(tasks).size <= SMALL


def watched(
    model: Model,
    scheme: Scheme,
    before: Posterior,
    lesson: Lesson,
    after: Posterior,
    info: Info,
    history: Sequence[Info],
    seed: int,
    check: bool,
) -> Info:
    """`info` with the batch's score, and with a warning if it is checked and is a surprise."""
    if lesson.held or lesson.stands_in:  # the fit has not seen the batch as it came
        return info
    info = replace(info, score=info.evidence)
    [task] = lesson.new
    has_own = info.evidence is not None and info.evidence_kind != "ELBO"
    is_slight = bool(before.layout) and len(task) < _FEW_ROWS and not task.roles.dependence
    is_sparse = info.details.get("covariance") == "sparse"  # its past is more than `before` shows
    suffices = info.evidence_kind == "exact" or (
        has_own and (is_slight or is_sparse or model.series)
    )
    is_point = isinstance(after, Particles) and len(after) == 1
    # Some priors and likelihoods cannot be drawn from.
    with suppress(InputError, NotImplementedError):
        has_spread = traits_of(scheme).aims_at_posterior and not is_point
        if has_spread and not suffices and is_plain(model, [task]):
            with seeded(derive_seed(seed, "score")):
                found = score(model, scheme, before, lesson, after, history)
            if found is None:
                return replace(info, score=None)
            info = replace(info, score=round(found.value, 6), score_error=round(found.error, 3))
        if check and (doubt := surprise(model, before, task, info.score, history, seed)):
            info = replace(info, warnings=(*info.warnings, doubt))
    return info
