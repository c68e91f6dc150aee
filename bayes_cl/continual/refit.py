"""An update under a weighted coreset: fit its rows and the new ones, and then reduce them.

Nothing passes into the carried posterior. The rows that go live on in the weights of the others.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from bayes_cl.continual.coresets.weighted import Summary, Weighted
from bayes_cl.continual.state import State
from bayes_cl.errors import InferenceWarning, InputError
from bayes_cl.models import Model
from bayes_cl.posteriors import Gaussian, Particles, Posterior
from bayes_cl.schemes import ADF, EWC, OWM, SI, CoresetOnly, FineTune, Info, Joint, Scheme
from bayes_cl.schemes.shared.gaussians import discounted
from bayes_cl.task import Task

# The first two take no weights, and the others have no spread from which to draw probes.
_UNSUITABLE = (ADF, OWM, FineTune, Joint, EWC, SI, CoresetOnly)

Advance = Callable[[Scheme, Posterior, Sequence[Task]], tuple[Posterior, Info]]


def require_suitable(scheme: Scheme) -> None:
    if isinstance(scheme, _UNSUITABLE):
        raise InputError(
            f"coresets.Weighted works under NUTS, SMC, Laplace or VCL, not {type(scheme).__name__}"
        )


def without_forgetting(scheme: Any) -> Scheme:
    if dataclasses.is_dataclass(scheme) and getattr(scheme, "forgetting", 1) != 1:
        return replace(scheme, forgetting=1.0)  # type: ignore[type-var,return-value]
    return scheme


def refit(
    model: Model, scheme: Scheme, coreset: Weighted, state: State, task: Task, advance: Advance
) -> tuple[State, Info]:
    """Forgetting is exact here: it multiplies the old rows' weights by γ."""
    coreset.require_suitable(model, [*state.memory, task])
    if len(state.errors) != len(state.memory):
        raise InputError("the rows in memory were not chosen by coresets.Weighted; start anew")
    forgetting = getattr(scheme, "forgetting", 1)
    summary = Summary(state.memory, state.errors).scaled(forgetting)
    last = state.fitted
    carried = state.carried
    if getattr(scheme, "keep_data", False) and isinstance(last, Particles) and not carried.layout:
        # A sampler that keeps rows goes on from its draws, with these rows in place of its own.
        last = replace(last, data=tuple((rows, 1.0) for rows in state.memory))
        posterior, info = advance(scheme, last, [task])
    else:
        if isinstance(carried, Gaussian) and carried.loc:
            carried = _faded(model, carried, state.templates, forgetting)
        posterior, info = advance(without_forgetting(scheme), carried, summary.joined(task).tasks)
        if state.memory:  # it is the evidence of the old rows too
            info = replace(info, evidence=None, evidence_kind=None)
    return compress(model, coreset, replace(state, carried=carried), summary, task, posterior, info)


def compress(
    model: Model,
    coreset: Weighted,
    state: State,
    summary: Summary,
    task: Task,
    posterior: Posterior,
    info: Info,
) -> tuple[State, Info]:
    """The state once `posterior` has seen the summary and the task, and how well its rows agree."""
    summary, accuracy = coreset.reduce(model, posterior, summary, task)
    found = accuracy.warnings(state.history[-1].details if state.history else {})
    for message in found:
        if not any(message in earlier.warnings for earlier in state.history):
            warnings.warn(message, InferenceWarning, stacklevel=5)
    if isinstance(posterior, Particles):
        posterior = replace(posterior, data=(), base=None)
    info = replace(
        info,
        approximation=f"{info.approximation}; the past is weighted rows",
        details=info.details | accuracy.details(),
        warnings=info.warnings + found,
        note="weighted rows",
    )
    return replace(state, memory=summary.tasks, errors=summary.errors, fitted=posterior), info


def _faded(model: Model, carried: Gaussian, tasks: Sequence[Task], forgetting: float) -> Gaussian:
    """The Gaussian of an earlier fit, over the entries that it had."""
    model = model.growing(carried.layout, tasks)
    return discounted(model, carried, tasks, forgetting).split(carried.loc)[0]
