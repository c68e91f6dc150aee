"""Laplace propagation (Smola et al., 2004; Ritter et al., 2018).

    μ_t = argmax  log q_{t-1}(θ) + log p(D_t | θ)
    Λ_t = Λ_{t-1} + weight · H_t(μ_t)

H is the Gauss–Newton matrix for a module, and the exact Hessian for a small program. Group
effects are integrated out first, so that μ holds the mode of the other sites' marginal.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from bayes_cl.engines.hierarchy import has_many, precision_of, read
from bayes_cl.engines.hierarchy.effects import NotSparse
from bayes_cl.engines.target import Target
from bayes_cl.errors import Doubt, InputError, require_choice, require_positive
from bayes_cl.models import Model
from bayes_cl.models.base import require_dense
from bayes_cl.models.mixtures import MIXTURES, with_usual_variance
from bayes_cl.pasts.carried import discounted
from bayes_cl.posteriors import Gaussian, Posterior, Sites
from bayes_cl.schemes.base import NOT_CONVERGED, Info, Traits, reproducible, require_forgetting
from bayes_cl.schemes.laplace import sparse
from bayes_cl.schemes.laplace.hierarchy import group_effects, linked
from bayes_cl.schemes.laplace.marginal import marginal_mode
from bayes_cl.schemes.laplace.noise_level import with_marginal_noise
from bayes_cl.schemes.shared.descent import OPTIONS, ModeSearch, is_regression
from bayes_cl.schemes.shared.gaussians import (
    COVARIANCES,
    default_structure,
    hierarchy_warnings,
    sharpened,
)
from bayes_cl.task import Task


@dataclass(frozen=True, kw_only=True)
class Laplace(ModeSearch):
    """The target's mode and curvature.

    Attributes:
        covariance: "diagonal", "kronecker" or "full". By default full for small programs and
            linear modules, Kronecker for other modules, and diagonal for large programs.
        curvature_weight: multiplies each task's curvature. Above 1 it resists forgetting, and is
            no longer Bayes.
        prediction: "moderated" (the default for classifiers with hidden layers), "linearised" (for
            other modules), "sampled" (for programs), "plug-in" or "mean".
        forgetting: γ in (0, 1]; each update starts from q^γ · p₀^(1−γ).
        integrate: the sites to integrate out before the mode of the others is found. By default,
            those in a plate and those whose prior has parents. `()` asks for the joint mode.
    """

    covariance: str | None = None
    curvature_weight: float = 1.0
    prediction: str | None = None
    forgetting: float = 1.0
    integrate: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("covariance", self.covariance, None, *COVARIANCES)
        require_choice("prediction", self.prediction, None, *MIXTURES)
        require_positive(curvature_weight=self.curvature_weight)
        require_forgetting(self.forgetting)
        if not isinstance(self.integrate, list | tuple | None):
            raise InputError(f"integrate must be a list of sites, not {self.integrate!r}")

    @cached_property
    def traits(self) -> Traits:
        return Traits(
            forgetting=self.forgetting,
            aims_at_posterior=self.curvature_weight == 1,
            trains_points=True,
            target=self.target,
            idle_options=self.idle_options,
        )

    def target(self, model: Model, prior: Posterior, tasks: Sequence[Task]) -> Target:
        """The density that an update approximates."""
        target = Target(model, discounted(model, prior, tasks, self.forgetting), tasks)
        if self.forgetting != 1 or self.covariance == "diagonal" or model.is_neural:
            return target
        return linked(target, self._effects(target))

    @reproducible
    def update(
        self, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int
    ) -> tuple[Gaussian, Info]:
        if self.prediction in ("linearised", "plug-in", "moderated"):
            model.require_network(f'Laplace(prediction="{self.prediction}")')
        if found := self._sparse(model, prior, tasks):
            return found
        network = model.network
        target = self.target(model, prior, tasks)
        structure = self.covariance or default_structure(
            target, "kronecker" if network else "diagonal"
        )
        if structure == "kronecker":
            model.require_layers('Laplace(covariance="kronecker")', tasks)
        if self.prediction in ("plug-in", "moderated") and is_regression(target):
            raise InputError(f'Laplace(prediction="{self.prediction}") is for classifiers')
        if structure == "full":
            require_dense(target.layout.size)
        noise = network.likelihood.gaussian_noise if network else None
        unknown_noise = noise.site if noise and noise.scale is None else None
        warnings: tuple[str, ...] = ()
        effects = self._effects(target)
        volume_curvature = None
        if unknown_noise and model.is_small(tasks):
            # No joint mode is needed, and there may be none.
            mode = target.layout.unflatten(target.initial())
        elif effects:
            mode, volume_curvature, warnings = self._marginal_mode(target, effects, structure)
        else:
            mode, warnings = self.find_mode(target)
        posterior, jitter = sharpened(
            target, mode, structure, self.curvature_weight, volume_curvature
        )
        if unknown_noise:
            posterior = with_marginal_noise(
                target,
                unknown_noise,
                mode,
                lambda at: sharpened(target, at, structure, self.curvature_weight)[0],
            )
        if jitter > 1e-6:
            text = (
                "the curvature was not positive definite; "
                f"its diagonal was raised by {jitter:g} of itself"
            )
            warnings += (Doubt(text, "jitter", size=jitter / 1e-6),)
        prediction = self.prediction or _usual_prediction(target)
        if network and prediction == "moderated":
            posterior = with_usual_variance(network, posterior, target.prior, tasks)
        log_peak = float(target.log_prob(target.layout.flatten(posterior.loc)[None]).detach())
        curvature = _curvature_name(target, structure)
        weighted = "" if self.curvature_weight == 1 else ", with weighted curvature"
        integrated = [] if volume_curvature is None else effects
        how = f", with {', '.join(integrated)} integrated out" if integrated else ""
        return posterior, Info(
            f"Gaussian at the mode{how}, with {structure} {curvature} curvature",
            prediction=prediction,
            evidence=log_peak - posterior.log_normaliser,
            evidence_kind=f"Laplace{weighted}",
            details={
                "covariance": structure,
                "curvature_weight": self.curvature_weight,
                "jitter": jitter,
                "forgetting": self.forgetting,
                "integrated": integrated,
            },
            warnings=warnings + hierarchy_warnings(model, tasks, structure),
        )

    def _sparse(
        self, model: Model, prior: Posterior, tasks: Sequence[Task]
    ) -> tuple[Gaussian, Info] | None:
        """The update of a program with many groups; or None if dense matrices or Adam serve."""
        joint = self.integrate is not None and not self.integrate
        if joint or self.covariance == "full" or not has_many(model, tasks):
            return None
        if not isinstance(prior, Gaussian):  # `target` says what is wrong
            return None
        reading = read(model, tasks)
        small = model.is_small(tasks)
        advice = 'bcl.Laplace(covariance="full")'
        try:
            if self.covariance or self.curvature_weight != 1:
                advice = "bcl.Laplace()"
                raise NotSparse("a sparse precision takes no covariance= and no curvature_weight=")
            if small and not (precision_of(prior) or reading.hierarchical):
                return None
            posterior, info = sparse.update(reading, prior, self.integrate, self.forgetting)
        except NotSparse as reason:
            if small or not (effects := self.integrate or reading.hierarchical):
                return None
            raise _not_integrated(effects, str(reason), advice) from None
        idle = [name for name in OPTIONS if getattr(self, name) is not None and not small]
        text = "Laplace({}=…) has no effect here: a hierarchy is solved by Newton's method"
        doubts = tuple(Doubt(text.format(name), f"idle {name}") for name in idle)
        prediction = self.prediction or info.prediction
        return posterior, replace(info, prediction=prediction, warnings=info.warnings + doubts)

    def _effects(self, target: Target) -> list[str]:
        """The sites to integrate out. None, if no other site would be left."""
        model = target.model
        if self.integrate and model.network:
            raise InputError("integrate is for a program's group effects; a module has none")
        chosen = group_effects(model, target.tasks) if self.integrate is None else self.integrate
        for name in chosen:
            require_choice("site", name, *target.layout)
        parts = [part for name in chosen for part in model.growth.parts(name)]
        return list(dict.fromkeys(chosen)) if set(parts) != set(target.layout) else []

    def _marginal_mode(
        self, target: Target, effects: Sequence[str], structure: str
    ) -> tuple[Sites, Tensor | None, tuple[str, ...]]:
        """The mode, what the integral adds to the precision, and any warning."""
        parts = [part for name in effects for part in target.model.growth.parts(name)]
        sites = ", ".join(effects)
        model = target.model
        if model.is_neural or not (structure == "full" or model.is_small(target.tasks)):
            mode, warnings = self.find_mode(target)  # `_sparse` has refused any plain hierarchy
            if not model.is_neural:
                return mode, None, warnings
            warning = (
                f"Laplace cannot integrate out {sites} beside a network; if they are group "
                "effects, their scale is wrong at the joint mode. Try bcl.VCL()"
            )
            return mode, None, (*warnings, Doubt(warning, "joint mode", effects[0]))
        if (found := marginal_mode(target, parts)) is None:
            raise _not_integrated(effects, "they have no conditional mode", "bcl.Learner(model)")
        point, volume_curvature, converged = found
        warning = (
            f"the search for a mode has not converged, with {sites} integrated out; "
            "there may be none. Try bcl.Learner(model)"
        )
        doubts = () if converged else (Doubt(warning, NOT_CONVERGED),)
        return target.layout.unflatten(point), volume_curvature, doubts


def _not_integrated(effects: Sequence[str], cause: str, advice: str) -> InputError:
    return InputError(
        f"Laplace cannot integrate out {', '.join(effects)}, because {cause}. Try {advice}; or "
        "integrate=() for the joint mode, at which the groups' scale is wrong"
    )


def _usual_prediction(target: Target) -> str:
    hidden_layers = target.model.anatomy(target.tasks).hidden_layers
    if not target.model.network:  # a decoder's draws stray where the data leave its weights free
        return "mean" if hidden_layers else "sampled"
    separates = hidden_layers and not is_regression(target)
    return "moderated" if separates else "linearised"


def _curvature_name(target: Target, structure: str) -> str:
    if target.model.network:
        return "Gauss–Newton"
    return "Hessian" if target.model.is_small(target.tasks) or structure == "full" else "Fisher"
