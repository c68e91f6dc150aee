"""What a scheme is, and what it says about each update."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, Protocol
from weakref import WeakSet

from torch import Tensor

from bayes_cl.engines.target import Target
from bayes_cl.errors import Doubt, InputError, require_positive
from bayes_cl.models import Model
from bayes_cl.pasts.coresets import Coreset
from bayes_cl.posteriors import Gaussian, Layout, Particles, Posterior
from bayes_cl.randomness import seeded
from bayes_cl.task import Task

NOT_CONVERGED = "not converged"  # a kind of doubt, which explains any error that a check then finds
_REPRODUCIBLE: WeakSet[Any] = WeakSet()


@dataclass(frozen=True)
class Check:
    """How wrong an update estimates its posterior to be, at the worst entry, once unconstrained.

    Attributes:
        shift: the error of a mean that this update added, in true sds.
        sd_ratio: an sd over the true one, as far as this update is the cause.
        inherited: the error of a mean that comes from earlier updates, in true sds.
        sites: the site that each of those three figures is about.
    """

    shift: float
    sd_ratio: float
    inherited: float
    sites: dict[str, str]


@dataclass(frozen=True)
class Info:
    """What one update did.

    Attributes:
        approximation: what was approximated, and how.
        prediction: how to predict from the posterior; a `method` of `Learner.predict`.
        evidence: an estimate of log p(this data | earlier data), if the scheme has one.
        evidence_kind: which estimate that is.
        details: plain numbers and words: settings, tempering, jitter, diagnostics.
        warnings: reasons to distrust the posterior: sentences, which each become a `Doubt`. A
            learner raises each kind as an `InferenceWarning` once, and again if it is much worse.
        note: a few words that every table must show beside the scheme's name.
        stored: the rows of data held after the update. Set by the learner.
        seconds: the time taken. Set by the learner.
        check: how wrong the posterior is estimated to be, or None if it was not checked. Set by
            the learner.
        rows: how many the batch had; 0 for a retraction or a merge. Set by the learner, as are:
        score: log p(this batch | the earlier ones), jointly, or None for a point estimate.
        score_error: its Monte Carlo standard error, or None if it is the scheme's `evidence`.
        mark: a random number, by which a merge knows the updates that learners share.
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
    rows: int = 0
    score: float | None = None
    score_error: float | None = None
    mark: int = field(default=0, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.warnings != ():
            object.__setattr__(self, "warnings", self.doubts)

    @property
    def doubts(self) -> tuple[Doubt, ...]:
        return tuple(one if isinstance(one, Doubt) else Doubt(one) for one in self.warnings)


class Choice(NamedTuple):
    """How a learner takes a batch, and why, if that was not the user's choice."""

    scheme: Scheme
    reason: str = ""
    coreset: Coreset | None = None


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a learner must know of a scheme. The defaults suit one that carries a Gaussian.

    Attributes:
        forgetting: γ, the power to which an update raises the past.
        keeps_rows: whether it fits all the rows again, which the learner then keeps for it.
        resumes: whether it then takes the last posterior, of any kind, as `last`, not `earlier`.
        carries: False if it learns from a coreset alone.
        takes_weights: whether it fits weighted rows, and has a spread by which to choose them.
        aims_at_posterior: False if it is a penalty or is tempered, so that nothing checks it.
        row_latents: what it does with the latents of each row, or None if it cannot infer them.
        trains_points: whether it trains a program's point estimates.
        particles: how many it holds, if that is fixed.
        target: (model, prior, tasks) → the density that it approximates, if not the usual one.
        idle_options: (model, tasks) → the settings that have no effect there, each with the reason.
        choose: (model, tasks) → the `Choice` that the learner takes in this scheme's place.
        revise: (model, belief, steps and their powers, tasks) → the belief with those updates added
            or taken away, if the scheme has a way of its own.
        replays: (model, posterior, rows) → the rows as they are to be kept. With it the scheme
            learns each task whole, and takes the coreset's earlier rows as `replayed`.
    """

    forgetting: float = 1.0
    keeps_rows: bool = False
    resumes: bool = False
    carries: bool = True
    takes_weights: bool = True
    aims_at_posterior: bool = True
    row_latents: Literal["integrated", "sampled"] | None = "integrated"
    trains_points: bool = False
    particles: int | None = None
    target: Callable[[Model, Posterior, Sequence[Task]], Target] | None = None
    idle_options: Callable[[Model, Sequence[Task]], dict[str, str]] | None = None
    choose: Callable[[Model, Sequence[Task]], Choice] | None = None
    revise: Callable[..., Gaussian] | None = None
    replays: Callable[[Model, Posterior, Task], Task] | None = None


class Scheme(Protocol):
    """A frozen configuration with one method, the projection  q_t = proj[q_{t-1} · p(D_t | θ)].

    `prior` is what the scheme last returned, less any Gaussian blocks that `tasks` do not touch,
    and with new sites under their declared Gaussian priors. Sites that it lacks have their
    declared priors.
    `tasks` holds one task for each head; there are several only with a coreset.
    It may declare its `Traits` as an attribute `traits`. If it keeps rows, `tasks` has the old ones
    too, `prior` leaves them out, and a keyword `earlier` may offer an `Earlier` to start from.
    """

    def update(
        self, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int
    ) -> tuple[Posterior, Info]: ...


def traits_of(scheme: Any) -> Traits:
    """A scheme that declares none has the defaults, with its own `forgetting` and `target`."""
    if (traits := getattr(scheme, "traits", None)) is not None:
        return traits
    own = (name for name in ("forgetting", "target") if hasattr(scheme, name))
    return Traits(**{name: getattr(scheme, name) for name in own})


def reproducible(update: Callable[..., tuple[Any, Info]]) -> Callable[..., tuple[Any, Info]]:
    """Run an `update` method under its seed, leaving the global generators as they were."""

    @functools.wraps(update)
    def under_seed(
        self: Any, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int, **start: Any
    ) -> tuple[Any, Info]:
        with seeded(seed):
            return update(self, model, prior, tasks, seed, **start)

    _REPRODUCIBLE.add(under_seed)
    return under_seed


def seeded_update(
    scheme: Scheme, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int, **start: Any
) -> tuple[Posterior, Info]:
    """`scheme.update` under its seed, whether or not it sees to that itself."""
    with (
        nullcontext() if getattr(scheme.update, "__func__", type) in _REPRODUCIBLE else seeded(seed)
    ):
        return scheme.update(model, prior, tasks, seed, **start)


def idle_warnings(scheme: Any, model: Model, tasks: Sequence[Task]) -> tuple[Doubt, ...]:
    """A warning for each option that was given, and that is among the scheme's `idle_options`.

    It is no error, since one scheme may serve several models, as it does in a comparison.
    """
    idle_options = traits_of(scheme).idle_options
    idle = idle_options(model, tasks) if idle_options else {}
    return tuple(
        Doubt(
            f"{type(scheme).__name__}({option.name}=…) has no effect here: {idle[option.name]}",
            f"idle {option.name}",
        )
        for option in (fields(scheme) if idle else ())
        if option.name in idle and getattr(scheme, option.name) != option.default
    )


def unkept_warnings(scheme: Any, prior: Posterior) -> tuple[Doubt, ...]:
    """For a scheme that keeps rows, inside one of the user's own that does not say so."""
    if not (traits_of(scheme).keeps_rows and isinstance(prior, Particles)):
        return ()
    text = (
        f"{type(scheme).__name__} was not given the earlier rows, and has only the last posterior; "
        "a scheme that wraps it must have its traits, and pass the keyword earlier on"
    )
    return (Doubt(text, "rows not kept"),)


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
