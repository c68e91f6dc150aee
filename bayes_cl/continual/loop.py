"""The one loop: the past sets the lesson, the scheme fits it, and the past absorbs that."""

from dataclasses import replace

from bayes_cl.continual.refit import with_own_evidence
from bayes_cl.continual.state import State
from bayes_cl.continual.step import advance
from bayes_cl.continual.suitability import as_needed, with_account
from bayes_cl.continual.watching import is_plain, watched
from bayes_cl.continual.watching.surprise import is_surprise
from bayes_cl.errors import InputError
from bayes_cl.models import Model
from bayes_cl.pasts import Past, WeightedRows
from bayes_cl.pasts.base import Turn
from bayes_cl.pasts.coresets import Coreset, Weighted
from bayes_cl.schemes import Info, traits_of
from bayes_cl.schemes.base import Choice
from bayes_cl.task import Task

RETRACTABLE = 12  # updates, by default


def learn(
    model: Model, choice: Choice, state: State, task: Task, turn: Turn, seed: int, check: bool
) -> tuple[Past, Info]:
    scheme, _, coreset = choice
    traits = traits_of(scheme)
    past = as_needed(state.past.settled(model, [task]), choice)
    if model.network and all(rows.y.isnan().all() for rows in task.batches(1024)):
        if not any(template.head == task.head for template in state.templates):
            raise InputError("every target is NaN, so this first task has nothing to learn from")
        return past, Info("nothing: every target is NaN", state.method)
    if traits.replays and coreset:
        lesson = past.rehearsal(model, task, coreset)
    else:
        lesson = past.target(model, task, traits.forgetting, coreset)
    if not (traits.carries and lesson.new):
        info = Info("nothing: only the coreset has changed", state.method)
        return replace(past, held=lesson.held), info
    posterior, info, anchors = advance(model, scheme, lesson, seed, check)
    if traits.replays and len(kept := lesson.held[-1]):
        lesson = lesson._replace(held=(*lesson.held[:-1], traits.replays(model, posterior, kept)))
    if task.roles.dependence and not model.series:
        info = with_own_evidence(info, state.history)
    info = watched(
        model, scheme, past.posterior, lesson, posterior, info, state.history, seed, check
    )
    turn = turn._replace(is_wary=turn.is_wary or is_surprise(info))
    if model.series and not traits.keeps_rows:  # its state has seen the batch for good
        turn = turn._replace(window=0)
    lesson = lesson._replace(anchors=anchors, turn=turn)
    absorbed, account = past.absorb(model, lesson, posterior, coreset)
    if account.again:
        return learn(model, choice, replace(state, past=absorbed), task, turn, seed, check)
    return absorbed, with_account(info, account)


def next_turn(
    model: Model, state: State, task: Task, coreset: Coreset | None, retractable: int | None
) -> Turn:
    """Of an update on rows like these, under the learner's own settings."""
    past, window = state.past, retractable
    if window is None:
        has_budget = coreset is not None and coreset.budget
        is_cheap = isinstance(past, WeightedRows) or is_plain(model, [task])
        window = RETRACTABLE if is_cheap and not has_budget else 0
    apart = sorted(past.apart)[-window:] if window and isinstance(past, WeightedRows) else ()
    is_wary = any(is_surprise(state.history[at]) for at in apart)
    # Whoever names Weighted() asks for few rows.
    is_thrifty = retractable is None and isinstance(coreset, Weighted)
    return Turn(
        len(state.history), window, task, state.templates, is_wary, is_thrifty, retractable is None
    )
