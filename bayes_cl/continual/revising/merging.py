"""One state from those of learners that saw different rows. What they share counts once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from bayes_cl.continual.checkpoints import fingerprint
from bayes_cl.continual.history import History
from bayes_cl.continual.revising.factors import Share, error_of, revised
from bayes_cl.continual.revising.refitting import refitted, require_factors, retractions
from bayes_cl.continual.revising.vocabulary import Vocabulary
from bayes_cl.continual.state import State
from bayes_cl.continual.suitability import as_needed
from bayes_cl.continual.watching import repeats
from bayes_cl.errors import Doubt, InputError
from bayes_cl.models import Model
from bayes_cl.models.base import one_draw
from bayes_cl.models.tasks import widened
from bayes_cl.pasts import Carried, Kept, Past, Summarised
from bayes_cl.pasts.base import Turn, grown
from bayes_cl.pasts.carried import Step
from bayes_cl.pasts.kept import MIXED
from bayes_cl.posteriors import Gaussian
from bayes_cl.schemes import Info, Scheme, traits_of
from bayes_cl.schemes.base import Choice
from bayes_cl.task import Head, Task


class Shard(NamedTuple):
    """What a learner adds to those before it.

    Attributes:
        numbers: those of its own batches that it has not retracted, and their new ones.
        is_whole: whether it shares no update with them.
    """

    state: State
    numbers: Mapping[int, int]
    is_whole: bool


def require_mergeable(model: Model, other: Model, scheme: Scheme, state: State) -> None:
    """Refuse unless a learner of `other`, in this state, can join one of `model`."""
    templates, mean = state.templates, state.past.posterior.mean
    if reason := other.schema(templates).dependence:
        cause = f"their rows are not independent, as in shards of one series: {reason}"
    elif other.is_neural or other.anatomy(templates).hidden_layers:
        cause = "their networks' hidden layers were trained apart"
    elif other is not model and (other.points or model.points):
        cause = "their BatchNorm layers took their statistics apart"
    elif traits_of(scheme).forgetting != 1:
        cause = "with forgetting, their batches would need one order"
    elif isinstance(state.past, Summarised):
        cause = "they keep each class's moments; use coresets.Weighted, or no coreset"
    elif state.past.held:
        cause = "their coresets hold rows back; use coresets.Weighted, or none"
    elif other is not model and (
        found := fingerprint.difference(
            fingerprint.take(other, templates, state.spans, mean), model, templates, mean
        )
    ):
        cause = f"they have different models: {found}"
    else:
        return
    raise InputError(f"cannot merge these learners, since {cause}")


def templates_of(model: Model, states: Sequence[State]) -> tuple[Vocabulary, list[Task]]:
    """One template for each head, with all the groups of all the learners."""
    vocabulary = Vocabulary([state.templates for state in states])
    by_head: dict[Head, Task] = {}
    adopted = [vocabulary.adopted(one) for state in states for one in state.templates]
    for template in widened(model, adopted):
        first = by_head.setdefault(template.head, template)
        if _outline(first) != _outline(template):
            raise InputError(
                "cannot merge learners whose data differ in their columns, dtypes or classes: "
                f"{_outline(first)} and {_outline(template)}"
            )
        ranges = {
            name: (min(low, other[0]), max(high, other[1]))
            for name, (low, high) in first.roles.ranges.items()
            for other in [template.roles.ranges.get(name, (low, high))]
        }
        by_head[template.head] = first.replace(roles=replace(first.roles, ranges=ranges))
    # A template's indices are all 0, wherever that entry has gone.
    return vocabulary, [one.template() for one in by_head.values()]


def merged(
    model: Model,
    choice: Choice,
    states: Sequence[State],
    vocabulary: Vocabulary,
    templates: Sequence[Task],
    turn: Turn,
    seed: int,
    check: bool,
) -> tuple[State, Info]:
    states = [replace(state, past=as_needed(state.past, choice)) for state in states]
    first = states[0]
    history, shards = _histories(states)
    if isinstance(first.past, Kept):
        pooled = _pooled(model, first.past, shards, vocabulary, templates)
        past, info = refitted(model, choice, pooled, turn, seed, check)
    spans, digests = dict(first.spans), first.digests
    doubts: tuple[Doubt, ...] = ()
    for state, numbers, _ in shards:
        for head, own in state.spans.items():
            known = spans.get(head, {})
            spans[head] = known | {name: known.get(name, own[name]) | own[name] for name in own}
        own_digests = [[numbers[at], one] for at, one in state.digests.tolist() if at in numbers]
        digests, again = repeats.joined(digests, torch.tensor(own_digests).long().view(-1, 2))
        doubts += again
    state = replace(first, history=history, spans=spans, digests=digests)
    if not isinstance(first.past, Kept):
        past, info = _multiplied(model, choice, state, first, shards, vocabulary, templates)
    if len(templates) == 1:
        gone = retractions(history)
        seen = sum(info.rows for at, info in enumerate(history) if at not in gone)
        templates = [templates[0].replace(roles=replace(templates[0].roles, seen=seen))]
    return replace(state, past=past).with_templates(model, templates), replace(
        info,
        approximation=f"{len(states)} learners merged: {info.approximation}",
        details={"merged": len(states)} | info.details,
        warnings=info.warnings + doubts,
    )


def _outline(template: Task) -> tuple[object, ...]:
    rows = {name: (*one.shape[1:], one.dtype) for name, one in sorted(template.rows.items())}
    return rows, template.roles.columns, template.roles.classes


def _histories(states: Sequence[State]) -> tuple[History, list[Shard]]:
    """The first learner's history, and then the entries that each next one has of its own."""
    history = states[0].history
    places = {info.mark: at for at, info in enumerate(history)}
    shards = []
    for state in states[1:]:
        infos = list(state.history)
        known = {at: places[info.mark] for at, info in enumerate(infos) if info.mark in places}
        gone, gone_before = retractions(infos), retractions(history)
        if odd := [at for at in known if (at in gone) != (known[at] in gone_before)]:
            raise InputError(
                f"the learners share update {known[odd[0]]}, and only some have retracted it; "
                "retract it in each"
            )
        numbers = {}
        for at, info in enumerate(infos):
            if at in known:
                continue
            places[info.mark] = len(history)
            if "retracted" in info.details:
                target = places[infos[info.details["retracted"]].mark]
                info = replace(info, details=info.details | {"retracted": target})
            elif at not in gone and "merged" not in info.details:
                numbers[at] = len(history)
            history = history.then(info)
        if known and not numbers.keys() <= state.past.apart:
            raise InputError(
                "a learner has gone too far from the updates that it shares with the others to "
                "tell them from its own; give that learner first, or begin from a learner with a "
                "larger retractable="
            )
        shards.append(Shard(state, numbers, not known))
    return history, shards


def _pooled(
    model: Model,
    first: Kept,
    shards: Sequence[Shard],
    vocabulary: Vocabulary,
    templates: Sequence[Task],
) -> Kept:
    def adopted(past: Kept) -> Kept:
        rows = grown(model, [*map(vocabulary.adopted, past.rows)], templates)
        roles = {one.head: one.roles for one in templates}
        return replace(past, rows=tuple(one.replace(roles=roles[one.head]) for one in rows))

    pooled = adopted(first.chosen({one: one for one in {*first.apart, MIXED}}))
    for state, numbers, is_whole in shards:
        assert isinstance(state.past, Kept)
        if is_whole and state.past.base.loc:
            raise InputError("only the first learner may have a Gaussian in place of some rows")
        own = state.past.chosen({**numbers, MIXED: MIXED} if is_whole else numbers)
        pooled = pooled.joined(adopted(own))
    return pooled


def _multiplied(
    model: Model,
    choice: Choice,
    state: State,
    first: State,
    shards: Sequence[Shard],
    vocabulary: Vocabulary,
    templates: Sequence[Task],
) -> tuple[Past, Info]:
    def whole(own: State) -> tuple[Step, int]:
        step = Step(MIXED, own.templates, Gaussian(), own.past.posterior)
        return step, sum(template.roles.seen for template in own.templates)

    assert isinstance(first.past, Carried)
    require_factors(model, choice.scheme, first.past.posterior, templates, "merge")
    trail, fitted = list(first.past.steps), []
    for own, numbers, is_whole in shards:
        assert isinstance(own.past, Carried)
        orders = vocabulary.orders(own.templates)
        _require_plain_axes(model, own, {site for site, _ in orders})
        steps = [step for step in own.past.steps if step.update in numbers]
        parts = [whole(own)] if is_whole else [(s, own.history[s.update].rows) for s in steps]
        fitted += [(Share(step, 1.0, orders), rows) for step, rows in parts]
        if not orders:
            trail += [replace(step, update=numbers[step.update]) for step in steps]
    shares = [share for share, _ in fitted]
    belief = revised(model, choice.scheme, first.past.posterior, shares, templates)
    info = Info("their Gaussian factors multiplied", first.method)
    if shares and not traits_of(choice.scheme).revise:
        step, rows = whole(first)
        error, doubts = error_of(
            model, belief, [(Share(step), rows), *fitted], templates, state.spans
        )
        info = replace(info, details={"revision_error": error}, warnings=doubts)
    return Carried(belief, trail=tuple(trail)), info


def _require_plain_axes(model: Model, state: State, sites: set[str]) -> None:
    """A simplex's entries, say, are not those of its unconstrained value."""
    mean = state.past.posterior.mean
    values = model.constrain(one_draw(mean), state.templates) if sites else {}
    for name in sites & mean.keys():
        if values[name].shape[1:] != mean[name].shape:
            raise InputError(
                f"cannot merge: the learners met the labels of {name!r} in different orders, and "
                "its entries are constrained together; use bcl.Learner(model), which keeps rows"
            )
