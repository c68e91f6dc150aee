"""What the Bayesian schemes are compared with. All but `CoresetOnly` predict from one point."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from bayes_cl.engines.target import Target
from bayes_cl.errors import require_positive
from bayes_cl.models import Model
from bayes_cl.pasts import Earlier
from bayes_cl.pasts.carried import discounted
from bayes_cl.posteriors import Gaussian, Particles, Posterior, Sites
from bayes_cl.schemes.base import (
    Info,
    Scheme,
    Traits,
    reproducible,
    require_forgetting,
    traits_of,
    unkept_warnings,
)
from bayes_cl.schemes.shared.descent import Descent, ModeSearch
from bayes_cl.schemes.shared.gaussians import sharpened
from bayes_cl.task import Task, merge_by_head

_POINT = Traits(takes_weights=False, aims_at_posterior=False, trains_points=True)


def _point_fit(
    settings: Descent, model: Model, tasks: Sequence[Task], previous: Sites
) -> tuple[Sites, tuple[str, ...]]:
    """A network's maximum-likelihood point, or a small model's mode under its declared prior."""
    target = Target(model, Gaussian(), tasks)
    start = target.layout.unflatten(target.initial()) | previous
    if model.is_small(tasks):
        point, warnings = settings.find_mode(target, start)
    else:
        point, warnings, _ = settings.search(target, start, with_prior=False, drops_out=True)
    return previous | point, warnings


@dataclass(frozen=True, kw_only=True)
class FineTune(ModeSearch):
    """Train on each task from the last weights, with no protection: the lower reference."""

    @property
    def traits(self) -> Traits:
        return replace(_POINT, idle_options=self.idle_options)

    @reproducible
    def update(
        self, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int
    ) -> tuple[Particles, Info]:
        point, warnings = _point_fit(
            self, model, tasks, prior.mean if isinstance(prior, Particles) else {}
        )
        return Particles.point(point), Info(
            "a point fitted to this task alone", "mean", warnings=warnings
        )


@dataclass(frozen=True, kw_only=True)
class Joint(ModeSearch):
    """Keep all the data, and train on all of it after each task: the upper reference."""

    @property
    def traits(self) -> Traits:
        return replace(_POINT, keeps_rows=True, trains_points=False, idle_options=self.idle_options)

    @reproducible
    def update(
        self,
        model: Model,
        prior: Posterior,
        tasks: Sequence[Task],
        seed: int,
        earlier: Earlier | None = None,
    ) -> tuple[Particles, Info]:
        previous = earlier.draws.mean if earlier else {}
        point, warnings = _point_fit(self, model, merge_by_head(tasks), previous)
        return Particles.point(point), Info(
            "a point fitted to all the data so far",
            "mean",
            warnings=warnings + unkept_warnings(self, prior),
            note="keeps all data",
        )


@dataclass(frozen=True, kw_only=True)
class EWC(ModeSearch):
    """Elastic weight consolidation (Kirkpatrick et al., 2017), in its online form (Huszár, 2018).

        loss = −log p(D_t | θ) + ½ Σᵢ Λᵢ (θᵢ − θ*ᵢ)²,    Λ += strength · diag Fisher(D_t)

    The Fisher is summed over rows, as the loss is, so `strength` is λ for means of both.
    """

    strength: float = 10.0
    forgetting: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(strength=self.strength)
        require_forgetting(self.forgetting)

    @property
    def traits(self) -> Traits:
        return replace(_POINT, forgetting=self.forgetting, idle_options=self.idle_options)

    @reproducible
    def update(
        self, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int
    ) -> tuple[Gaussian, Info]:
        target = Target(model, discounted(model, prior, tasks, self.forgetting), tasks)
        point, warnings = self.find_mode(target, drops_out=True)
        posterior, jitter = sharpened(target, point, "diagonal", self.strength)
        details = {"strength": self.strength, "jitter": jitter, "forgetting": self.forgetting}
        return posterior, Info(
            "a point under a diagonal Fisher penalty", "mean", details=details, warnings=warnings
        )


@dataclass(frozen=True, kw_only=True)
class SI(Descent):
    """Synaptic intelligence (Zenke et al., 2017).

        loss = −log p(D_t | θ) + strength · Σᵢ Ωᵢ (θᵢ − θ*ᵢ)²,    Ωᵢ += ωᵢ / (Δᵢ² + damping)

    ωᵢ = −Σ gᵢ·δθᵢ is the fall in the loss due to weight i along the path, and Δᵢ its total move.
    """

    strength: float = 0.1
    damping: float = 0.1
    forgetting: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(strength=self.strength, damping=self.damping)
        require_forgetting(self.forgetting)

    @property
    def traits(self) -> Traits:
        return replace(_POINT, forgetting=self.forgetting)

    @reproducible
    def update(
        self, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int
    ) -> tuple[Gaussian, Info]:
        target = Target(model, discounted(model, prior, tasks, self.forgetting), tasks)
        layout = target.layout
        start = target.initial()
        point, warnings, path_integral = self.search(
            target, layout.unflatten(start), tracks_path=True, drops_out=True
        )
        importance = path_integral.clamp_min(0) / (
            (layout.flatten(point) - start).square()
            + self.damping * layout.flatten(target.units()) ** 2
        )
        precision = (
            target.prior_diagonal(layout.flatten(point)).clamp_min(1e-12)
            + 2 * self.strength * importance
        )
        details = {
            "strength": self.strength,
            "damping": self.damping,
            "forgetting": self.forgetting,
        }
        posterior = Gaussian.from_diagonal(point, layout.unflatten(precision))
        return posterior, Info(
            "a point under a path-integral penalty", "mean", details=details, warnings=warnings
        )


@dataclass(frozen=True)
class CoresetOnly:
    """Learn from the learner's coreset alone, from the declared prior, with `scheme`."""

    scheme: Scheme = field(default_factory=FineTune)

    @property
    def traits(self) -> Traits:
        own = traits_of(self.scheme)
        return replace(
            own,
            carries=False,
            takes_weights=False,
            trains_points=False,
            idle_options=None,
            choose=None,
        )

    def update(
        self, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int
    ) -> tuple[Posterior, Info]:
        return self.scheme.update(model, prior, tasks, seed)
