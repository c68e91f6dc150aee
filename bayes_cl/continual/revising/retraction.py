"""A learner's state, as if one batch had been empty. Time has passed all the same."""

from dataclasses import replace

from bayes_cl.continual.revising.factors import Share, error_of, revised
from bayes_cl.continual.revising.refitting import refitted, require_factors, retractions
from bayes_cl.continual.state import State
from bayes_cl.continual.suitability import as_needed
from bayes_cl.errors import InputError
from bayes_cl.models import Model
from bayes_cl.models.programs.whole.program import Whole
from bayes_cl.pasts import Carried, Kept, Past, Summarised
from bayes_cl.pasts.base import Turn
from bayes_cl.pasts.carried import Step
from bayes_cl.pasts.kept import MIXED
from bayes_cl.schemes import Info, traits_of
from bayes_cl.schemes.base import Choice
from bayes_cl.task import Task


def without(
    model: Model, choice: Choice, state: State, update: int, turn: Turn, seed: int, check: bool
) -> tuple[State, Info]:
    state = replace(state, past=as_needed(state.past, choice))
    past, is_all_held = _without_held(state, choice, update)
    info = Info("nothing: only the coreset has changed", state.method)
    if update not in past.apart and not is_all_held:
        raise InputError(_why_not(state, update))
    if state.points:
        raise InputError(f"cannot retract update {update}: it has trained point estimates")
    templates = state.templates
    if len(templates) == 1 and not isinstance(model, Whole):
        templates = (_with_fewer_seen(templates[0], state.history[update].rows),)
    if is_all_held:
        pass
    elif isinstance(past, Carried):
        past, templates, info = _divided(model, choice, replace(state, past=past), update)
    elif isinstance(past, Kept):
        if isinstance(model, Whole):
            past = past.without_dependent(model.without, update)
            templates = tuple(rows.template() for rows in past.rows)
        else:
            past = past.chosen({one: one for one in {*past.apart, MIXED} - {update}})
        if past.rows:
            past, info = refitted(model, choice, past, turn, seed, check)
        else:
            past, info = Carried(past.base, past.held), Info("nothing: no rows are left")
    known = past.posterior.layout.keys()
    heads = {rows.head for rows in past.held if len(rows)}
    templates = tuple(
        one for one in templates if one.head in heads or model.layout([one]).keys() <= known
    )
    state = replace(state, past=past, digests=state.digests[state.digests[:, 0] != update])
    return state.with_templates(model, templates), replace(
        info,
        approximation=f"update {update} retracted: {info.approximation}",
        details={"retracted": update} | info.details,
    )


def _without_held(state: State, choice: Choice, update: int) -> tuple[Past, bool]:
    """The past less the batch's rows in a coreset, and whether those were all its rows."""
    past = state.past
    if not past.held:
        return past, False
    if choice.coreset and choice.coreset.budget:
        raise InputError(
            f"cannot retract update {update}: a coreset with a budget passes a batch's rows on in "
            "later updates; give it a size for each task"
        )
    place = len(past.held) - sum(info.rows > 0 for info in state.history[update:])
    if place < 0 or not state.history[update].rows:
        return past, False
    own = past.held[place]
    held = (*past.held[:place], own[:0].copy(), *past.held[place + 1 :])
    is_all = len(own) == state.history[update].rows or (len(own) and not past.posterior.layout)
    return replace(past, held=held), bool(is_all)


def _divided(
    model: Model, choice: Choice, state: State, update: int
) -> tuple[Past, tuple[Task, ...], Info]:
    past, templates = state.past, state.templates
    assert isinstance(past, Carried)
    forgetting = traits_of(choice.scheme).forgetting
    latest = past.trail[-1]
    if latest.update == update and latest.after is None and forgetting == 1:
        restored = Carried(latest.before, past.held, trail=past.trail[:-1])
        templates = templates if latest.earlier is None else latest.earlier
        return restored, templates, Info("the belief from before it", state.method)
    purpose = f"retract update {update}, which is not the latest"
    require_factors(model, choice.scheme, past.posterior, templates, purpose)
    if forgetting != 1 and len(templates) > 1:
        raise InputError(f"cannot {purpose}: each head has faded by its own amount")

    def share(step: Step, sign: int = 1) -> Share:
        ages = sum(info.rows > 0 for info in state.history[step.update + 1 :])
        return Share(step, sign * forgetting**ages)

    gone = [share(step, -1) for step in past.steps if step.update == update]
    belief = revised(model, choice.scheme, past.posterior, gone, templates)
    trail = tuple(step for step in past.steps if step.update != update)
    info = Info("its Gaussian factor divided out", state.method)
    later = [(share(one), state.history[one.update].rows) for one in trail if one.update > update]
    if later and not traits_of(choice.scheme).revise:
        error, doubts = error_of(model, belief, later, templates, state.spans)
        info = replace(info, details={"revision_error": error}, warnings=doubts)
    return replace(past, posterior=belief, trail=trail), templates, info


def _with_fewer_seen(template: Task, rows: int) -> Task:
    return template.replace(roles=replace(template.roles, seen=max(template.roles.seen - rows, 0)))


def _why_not(state: State, update: int) -> str:
    if update in retractions(state.history[update : update + 1000]):
        return f"update {update} has been retracted already"
    if not state.history[update].rows:
        return (
            f"history[{update}] cannot be retracted: it is a retraction, a merge, an earlier fit's "
            "draws, or an update that an earlier release made"
        )
    if isinstance(state.past, Summarised):
        return f"cannot retract update {update}: each class's moments have mixed it with the others"
    apart = sorted(state.past.apart)
    return (
        f"update {update} can no longer be told from the others; "
        + (f"the earliest that can is {apart[0]}. " if apart else "none can. ")
        + "Learner(..., retractable=n) keeps the last n apart, whatever their size"
    )
