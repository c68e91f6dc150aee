"""What a scheme is, and what it says about each update."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

from torch import Tensor

from bayes_cl.errors import InputError, require_positive
from bayes_cl.models import Model
from bayes_cl.posteriors import Layout, Posterior
from bayes_cl.randomness import seeded
from bayes_cl.task import Task


@dataclass(frozen=True)
class Check:
    """How wrong an update estimates its posterior to be, at the worst entry, once unconstrained.

    Attributes:
        shift: the error of a mean that this update added, in true sds.
        sd_ratio: an sd over the true one, as far as this update is the cause.
        inherited: the error of a mean that comes from earlier updates, in true sds.
        sites: the site that each of those three figures is about.
        past: for the next check, how many rows each entry has met, and where it was on average.
    """

    shift: float
    sd_ratio: float
    inherited: float
    sites: dict[str, str]
    past: dict[str, list[list[float]]] = field(repr=False)


@dataclass(frozen=True)
class Info:
    """What one update did.

    Attributes:
        approximation: what was approximated, and how.
        prediction: how to predict from the posterior; a `method` of `Learner.predict`.
        evidence: an estimate of log p(this data | earlier data), if the scheme has one.
        evidence_kind: which estimate that is.
        details: plain numbers and words: settings, tempering, jitter, diagnostics.
        warnings: reasons to distrust the posterior. Each kind is raised as an `InferenceWarning`
            once for a learner.
        note: a few words that every table must show beside the scheme's name.
        stored: the rows of data held after the update. Set by the learner.
        seconds: the time taken. Set by the learner.
        check: how wrong the posterior is estimated to be, or None if it was not checked. Set by
            the learner.
    """

    approximation: str
    prediction: str = "sampled"
    evidence: float | None = None
    evidence_kind: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    note: str = ""
    stored: int = 0
    seconds: float = field(default=0.0, compare=False)
    check: Check | None = None


class Scheme(Protocol):
    """A frozen configuration with one method, the projection  q_t = proj[q_{t-1} · p(D_t | θ)].

    `prior` is what the scheme last returned, less any Gaussian blocks that `tasks` do not touch,
    and with new sites under their declared Gaussian priors. Sites that it lacks have their
    declared priors.
    `tasks` holds one task for each head; there are several only with a coreset.
    """

    def update(
        self, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int
    ) -> tuple[Posterior, Info]: ...


def reproducible(update: Callable[..., tuple[Any, Info]]) -> Callable[..., tuple[Any, Info]]:
    """Run an `update` method under its seed, leaving the global generators as they were."""

    @functools.wraps(update)
    def seeded_update(
        self: Any, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int
    ) -> tuple[Any, Info]:
        with seeded(seed):
            return update(self, model, prior, tasks, seed)

    return seeded_update


def idle_warnings(scheme: Any, model: Model, tasks: Sequence[Task]) -> tuple[str, ...]:
    """A warning for each option that was given, and that the scheme's `idle_options` lists.

    It is no error, since one scheme may serve several models, as it does in a comparison.
    """
    idle = scheme.idle_options(model, tasks) if hasattr(scheme, "idle_options") else {}
    return tuple(
        f"{type(scheme).__name__}({option.name}=…) has no effect here: {idle[option.name]}"
        for option in (fields(scheme) if idle else ())
        if option.name in idle and getattr(scheme, option.name) != option.default
    )


def require_unweighted(scheme: str, tasks: Sequence[Task]) -> None:
    if any(task.weights is not None for task in tasks):
        raise InputError(
            f"{scheme} cannot weigh rows, as coresets.Weighted needs; "
            "use NUTS, SMC, Laplace, or VCL with its own guides on a small model"
        )


def worst_site(layout: Layout, scores: Tensor) -> str:
    """The site that holds the highest of `scores` (size,), for a warning to name."""
    by_site = layout.unflatten(scores.nan_to_num(nan=math.inf))
    return max(by_site, key=lambda name: float(by_site[name].max()))


def require_forgetting(factor: float) -> None:
    require_positive(forgetting=factor)
    if factor is None or factor > 1:
        raise InputError(f"forgetting must lie in (0, 1], where 1 forgets nothing, not {factor!r}")
