"""Finding how a program's discrete latents can be summed out, by trying whether they are apart."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bayes_cl.errors import InputError
from bayes_cl.models.programs.call import Call, Shape, WholeCall
from bayes_cl.models.programs.evaluation import Evaluation, Sketch
from bayes_cl.models.programs.reading.survey import MOST_COMBINATIONS, endless
from bayes_cl.models.programs.reading.trials import agree
from bayes_cl.models.programs.run import Arrays
from bayes_cl.models.programs.runner import Runner, at_point
from bayes_cl.posteriors import Sites
from bayes_cl.task import Task

_MIXED_RUNS = 2  # in which the items, and their entries, take different values


def with_discrete(
    runner: Runner, call: Call, sketch: Sketch, point: Sites, task: Task
) -> tuple[Call, list[str]]:
    """The call that sums them out in the fewest runs; and the sites whose values they move."""
    sites = sketch.discrete
    for name in (name for name, (_, values) in sites.items() if not values):
        raise endless(name)
    for summing in _ways(call, sites):
        runs = math.prod(values ** math.prod(shape) for _, shape, values in summing.discrete)
        if runs > MOST_COMBINATIONS:
            continue
        whole = summing.whole
        terms, values = at_point(runner, _in_each_run, summing, point, task)
        apart = not whole.items or all(_keeps_apart(one, whole) for one in terms.values())
        if apart and all(_stays(values[name]) for name in sketch.latent):
            mixed = tuple(name for name in sketch.latent if not _stays(terms[name]))
            moved = [name for name in values if not _stays(values[name])]
            return replace(summing, whole=whole._replace(mixed=mixed)), moved
    names = ", ".join(map(repr, [*sites][:3])) + ", …" * (len(sites) > 3)
    raise InputError(
        f"the discrete latents {names} cannot be summed out: they have over {MOST_COMBINATIONS} "
        "combinations for one row, or tie rows together, as a hidden Markov model's do. Sum them "
        "out in the program, with a factor"
    )


def _ways(call: Call, sites: dict[str, tuple[Shape, int]]) -> Iterator[Call]:
    """Entry by entry within each item; item by item; and all together."""
    leading = {shape[:1] for shape, _ in sites.values()}
    if len(leading) == 1 and (items := sum(leading.pop())):
        by_item = {name: (name, shape[1:], values) for name, (shape, values) in sites.items()}
        entries = max((shape for shape, _ in sites.values()), key=math.prod)
        if math.prod(entries) > items:
            inner = {name: values for name, (shape, values) in sites.items() if shape == entries}
            outer = [by_item[name] for name in sites if name not in inner]
            whole = call.whole._replace(
                items=items, entries=entries, inner=math.prod(inner.values())
            )
            last = [(name, (), values) for name, values in inner.items()]  # these vary the fastest
            yield replace(call, discrete=(*outer, *last), whole=whole)
        yield replace(call, discrete=(*by_item.values(),), whole=call.whole._replace(items=items))
    yield replace(call, discrete=tuple((name, *own) for name, own in sites.items()))


def _picks(runs: int, whole: WholeCall) -> tuple[np.ndarray, np.ndarray]:
    """For each mixed run, the plain one whose values each item takes, and each of its entries."""
    random = np.random.default_rng(0)
    outer = whole.inner * random.integers(runs // whole.inner, size=(_MIXED_RUNS, whole.items))
    inner = random.integers(whole.inner, size=(_MIXED_RUNS, *(whole.entries or [whole.items])))
    return outer, inner + np.expand_dims(outer, (*range(2, inner.ndim),))


def _in_each_run(evaluation: Evaluation) -> tuple[Arrays, Arrays]:
    """The sites' terms and values, stacked, with the mixed runs last."""
    call = evaluation.call
    runs = list(evaluation.runs)
    sizes = {name: site.shape for name, site in runs[0].discrete.items()}
    plain = {name: np.array([(run.choice or {})[name] for run in runs]) for name in sizes}
    for outer, inner in (
        zip(*_picks(len(runs), call.whole), strict=True) if call.whole.items else ()
    ):
        picks = {name: inner if sizes[name] == call.whole.entries else outer for name in sizes}
        choice = {name: plain[name][picks[name]] for name in sizes}
        runs.append(evaluation.kind(call, evaluation.point, evaluation.rows, choice=choice))
    sites = [run.latent | run.discrete | run.observed for run in runs]
    values = [{name: one.value for name, one in run.latent.items()} | run.derived for run in runs]
    stack = evaluation.kind.xp.stack
    return (
        {name: stack([runs[0].log_prob(own[name]) for own in sites]) for name in sites[0]},
        {name: stack([own[name] for own in values]) for name in values[0]},
    )


def _stays(stacked: Tensor) -> bool:
    return agree(stacked[:1].expand_as(stacked), stacked)


def _keeps_apart(terms: Tensor, whole: WholeCall) -> bool:
    """Whether each term is that of the plain run whose values its own item or entry has."""
    shape = terms.shape[1:]
    if whole.items not in shape:
        return _stays(terms)
    outer, inner = map(torch.from_numpy, _picks(len(terms) - _MIXED_RUNS, whole))
    if shape == whole.entries:
        return agree(terms.gather(0, inner.to(terms.device)), terms[-_MIXED_RUNS:])
    terms = terms.movedim(1 + shape.index(whole.items), 1)
    return agree(terms[outer, torch.arange(whole.items)], terms[-_MIXED_RUNS:])
