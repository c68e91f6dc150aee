"""Recognising the model that stored work belongs to, without storing its code or any row.

A fingerprint is plain JSON. For each head it has the log densities of the template's two rows, and
a survey: those of many made-up rows that cover the `Span` of each column.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bayes_cl.continual.spans import Span, Spans, holds_indices, rows_for_every_index
from bayes_cl.models import Model
from bayes_cl.posteriors import Gaussian, Sites
from bayes_cl.randomness import seeded
from bayes_cl.task import Task

Fingerprint = dict[str, Any]

# What a model may raise on rows that it was not written for.
MISFITS = (ValueError, RuntimeError, LookupError, TypeError, AssertionError, ArithmeticError)
_USUAL_ROWS = 1024
_SUMS = 16
_TOLERANCE = 1e-3
_NOT_FINITE = -100.0  # in place of asinh(log p)
PRIOR = "the prior differs"
_LIKELIHOOD = "the likelihood, or a frozen weight, differs"


@torch.no_grad()
def take(model: Model, templates: Sequence[Task], spans: Spans, learnt: Sites) -> Fingerprint:
    """The model's fingerprint.

    Args:
        templates: one for each head.
        spans: of the rows that were learnt. Only coarse ones are kept.
        learnt: the posterior's mean, for the sites that have one.
    """
    surveys = [_survey(model, one, spans.get(one.head, {}), learnt) for one in templates]
    return outline(model, templates) | {"surveys": surveys}


@torch.no_grad()
def outline(model: Model, templates: Sequence[Task]) -> Fingerprint:
    """The sites' shapes, and the log prior and the templates' log densities at made-up values."""
    shapes: dict[str, list[int]] = {}
    densities = []
    for template in templates:
        layout = model.layout([template])
        shapes |= {name: list(shape) for name, shape in layout.items()}
        theta = _made_up(model, template)
        with seeded(0):
            shapes |= {name: [*one.shape] for name, one in model.initial_points(template).items()}
            prior = float(model.log_prior(theta, [template], layout))
            densities.append([prior, *model.probe(theta, template)[0].tolist()])
    return {"kind": model.describe()["kind"], "shapes": shapes, "log_densities": densities}


@torch.no_grad()
def difference(
    saved: Fingerprint, model: Model, templates: Sequence[Task], learnt: Sites
) -> str | None:
    """In words, how the model differs from the saved fingerprint, if it does."""
    if saved["kind"] != model.describe()["kind"]:
        return f"that was a {saved['kind']} model, and this is a {model.describe()['kind']} one"
    try:
        if found := _outlines_differ(saved, outline(model, templates)):
            return found
        for template, survey in _surveys(saved, templates):
            rows = cover(template, _read_spans(survey), survey["rows"])
            for index, (theta, task) in enumerate(_trials(model, template, rows, learnt)):
                sums = _sums(_squashed(model, theta, task, survey["batch"], survey["moments"]))
                if (abs(sums - survey["sums"][index]) > survey["slack"][index]).any():
                    return f"{_LIKELIHOOD} within the range of the rows that were learnt"
    except MISFITS as error:
        return f"this one does not take the same data ({error})"
    return None


def spans_of(saved: Fingerprint, templates: Sequence[Task]) -> Spans:
    """The coarse spans that the fingerprint was taken at."""
    return {template.head: _read_spans(survey) for template, survey in _surveys(saved, templates)}


def _outlines_differ(saved: Fingerprint, found: Fingerprint) -> str | None:
    for site in saved["shapes"] | found["shapes"]:
        was, now = (fingerprint["shapes"].get(site, "absent") for fingerprint in (saved, found))
        if was != now:
            return f"site {site!r} was {was}, and is {now}"
    for before, after in zip(saved["log_densities"], found["log_densities"], strict=True):
        for index, (was, now) in enumerate(zip(before, after, strict=True)):
            # A template's row may lie outside a support, where its value tells nothing.
            if index and not math.isfinite(was + now):
                continue
            both_nan = math.isnan(was) and math.isnan(now)
            if not (math.isclose(was, now, rel_tol=_TOLERANCE, abs_tol=1e-4) or both_nan):
                return _LIKELIHOOD if index else PRIOR
    return None


def _survey(
    model: Model, template: Task, spans: Mapping[str, Span], learnt: Sites
) -> dict[str, Any] | None:
    """Over every column that the model lets vary; the others keep the template's values."""
    coarse = {
        name: span.coarse(exact_wholes=holds_indices(template, name, span))
        for name, span in spans.items()
        if name in template.rows
    }
    if not coarse:
        return None
    if whole := _measured(model, template, coarse, learnt):
        return whole
    found = None
    kept: dict[str, Span] = {}
    for name in coarse:
        # Floats may serve as indices too.
        for span in (coarse[name], spans[name].coarse(exact_wholes=True)):
            if survey := _measured(model, template, kept | {name: span}, learnt):
                found, kept = survey, kept | {name: span}
                break
    return found


def _measured(
    model: Model, template: Task, spans: Mapping[str, Span], learnt: Sites
) -> dict[str, Any] | None:
    """None if the model fails on these spans.

    Another machine rounds otherwise. The slack allows for several times what a change in the last
    bits of θ and of the seed does, which is large wherever the model magnifies rounding, or draws.
    """
    model.layout([template])  # which shows a module how large its rows are
    chunk = model.chunk_size(1)
    batch = max(2, min(_USUAL_ROWS, chunk // 4))
    # The costlier a row is, the smaller the chunk, and the fewer chunks are affordable.
    count = max(batch, min(rows_for_every_index(template, spans), chunk**2 // 64, 2**20))
    if count > batch:
        batch = min(count, max(batch, chunk // 4))
    sums, slack = [], []
    try:
        trials = _trials(model, template, cover(template, spans, count), learnt)
        moments = _needs_moments(model, *trials[-1], batch)
        for theta, task in trials:
            eps = max(torch.finfo(value.dtype).eps for value in theta.values())
            nudge, wobble = min(256 * eps, 0.1), trials[0][0]
            nudged = {name: value * (1 + nudge * wobble[name]) for name, value in theta.items()}
            values = _squashed(model, theta, task, batch, moments)
            others = _squashed(model, nudged, task, batch, moments, seed=1)
            sums.append(_sums(values).round(6).tolist())
            noise = 4 * np.sqrt(_sums((values - others) ** 2))
            slack.append((max(_TOLERANCE, 8 * eps) + noise).round(6).tolist())
    except MISFITS:
        return None
    plain = {name: span.plain() for name, span in spans.items()}
    how = {"spans": plain, "rows": count, "batch": batch, "moments": moments}
    return how | {"sums": sums, "slack": slack}


def _needs_moments(model: Model, theta: Sites, rows: Task, batch: int) -> bool:
    """Whether made-up outcomes are all but never possible, as counts with a given total are."""
    few = rows.peek(batch)
    if not model.network and (_squashed(model, theta, few, batch) == _NOT_FINITE).mean() > 0.75:
        with suppress(*MISFITS):
            _squashed(model, theta, few, batch, moments=True)
            return True
    return False


def _surveys(saved: Fingerprint, templates: Sequence[Task]) -> list[tuple[Task, dict[str, Any]]]:
    pairs = zip(templates, saved.get("surveys", ()), strict=False)
    return [(template, survey) for template, survey in pairs if survey]


def _read_spans(survey: Mapping[str, Any]) -> dict[str, Span]:
    return {name: Span.from_plain(fields) for name, fields in survey["spans"].items()}


def cover(template: Task, spans: Mapping[str, Span], count: int) -> Task:
    """So many made-up rows, which lie evenly over the spans."""
    generator = np.random.RandomState(0)  # whose stream is the same in every version of NumPy
    rows = template[torch.arange(count) % len(template)]
    covered = {
        name: span.cover(template.rows[name], count, generator) for name, span in spans.items()
    }
    return rows.replace(rows=rows.rows | covered)


def _trials(model: Model, template: Task, rows: Task, learnt: Sites) -> list[tuple[Sites, Task]]:
    """Made-up values with the template's small outcomes, and learnt values with real-sized ones.

    Mixed otherwise, the residuals could be so large as to hide a change.
    """
    made_up = _made_up(model, template)
    fitted = {
        name: learnt[name][None].to(value)
        for name, value in made_up.items()
        if name in learnt and learnt[name].shape == value.shape[1:]
    }
    small = template[torch.arange(len(rows)) % len(template)].outcomes
    return [(made_up, rows.replace(rows=rows.rows | small)), (made_up | fitted, rows)]


def _made_up(model: Model, template: Task) -> Sites:
    layout = model.layout([template])
    with seeded(0):
        like = next(iter(model.initial(Gaussian(), [template]).values()))
    places = torch.arange(1, layout.size + 1, dtype=torch.float64)
    return layout.unflatten((0.3 * places.square().sin()).to(like)[None])


def _squashed(
    model: Model, theta: Sites, rows: Task, batch: int, moments: bool = False, seed: int = 0
) -> NDArray[np.float64]:
    """(N,): asinh of the log densities, so that changes in large ones are relative.

    With `moments`, a weighted sum of the same for each row's predicted means and variances.
    """

    def read(part: Task) -> Tensor:
        if not moments:
            return model.probe(theta, part)[0, :, None]
        found = model.moments(theta, part)
        return torch.cat([one[0].reshape(len(part), -1) for one in (found.mean, found.noise)], 1)

    with seeded(seed), warnings.catch_warnings(action="ignore"):  # some rows are impossible
        values = torch.cat([read(part) for part in rows.batches(batch)]).cpu().double()
    squashed = values.asinh().nan_to_num(_NOT_FINITE, _NOT_FINITE, _NOT_FINITE).numpy()
    return squashed @ np.cos(np.arange(squashed.shape[1]))


def _sums(values: NDArray[np.float64]) -> NDArray[Any]:
    """(_SUMS,): each adds up its share of the rows, so that the size of a survey is fixed."""
    return np.bincount(np.arange(len(values)) % _SUMS, values, _SUMS)
