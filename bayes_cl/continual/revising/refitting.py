"""What a retraction and a merge share."""

from collections.abc import Sequence
from dataclasses import replace

from bayes_cl.continual.step import advance, without_forgetting
from bayes_cl.continual.suitability import with_account
from bayes_cl.continual.watching import is_plain
from bayes_cl.errors import InputError
from bayes_cl.models import Model
from bayes_cl.pasts import Kept, Lesson, Past
from bayes_cl.pasts.base import Turn
from bayes_cl.posteriors import Gaussian, Posterior
from bayes_cl.schemes import Info, Scheme, traits_of
from bayes_cl.schemes.base import Choice
from bayes_cl.task import Task


def refitted(
    model: Model, choice: Choice, past: Kept, turn: Turn, seed: int, check: bool
) -> tuple[Past, Info]:
    """From a fresh start, since the last draws may lie anywhere."""
    lesson = Lesson(past.base, (), past.rows, held=past.held, turn=turn)
    if past.rows[0].roles.dependence:
        lesson = lesson._replace(new=past.rows, old=())
    posterior, info, _ = advance(model, without_forgetting(choice.scheme), lesson, seed, check)
    absorbed, account = past.absorb(model, lesson, posterior, choice.coreset)
    return absorbed, with_account(replace(info, evidence=None, evidence_kind=None), account)


def require_factors(
    model: Model, scheme: Scheme, belief: Posterior, templates: Sequence[Task], purpose: str
) -> None:
    """Refuse unless the scheme's updates are Gaussian factors that can be multiplied."""
    traits = traits_of(scheme)
    if model.is_neural or model.anatomy(templates).hidden_layers:
        cause = "a network's hidden layers mean something else after each fit"
    elif traits.revise:
        return
    elif not traits.aims_at_posterior:
        cause = f"this {type(scheme).__name__} does not aim at the posterior"
    elif not is_plain(model, templates):
        cause = "the model has too many values for a dense Gaussian"
    elif isinstance(belief, Gaussian) and belief.structure == "kronecker":
        cause = "Kronecker factors do not add up"
    else:
        return
    raise InputError(f"cannot {purpose}: {cause}")


def retractions(history: Sequence[Info]) -> set[int]:
    """The updates that these entries have retracted."""
    return {info.details["retracted"] for info in history if "retracted" in info.details}
