"""Laplace propagation (Smola et al., 2004; Ritter et al., 2018).

    μ_t = argmax  log q_{t-1}(θ) + log p(D_t | θ)
    Λ_t = Λ_{t-1} + weight · H_t(μ_t)

H is the Gauss–Newton matrix for a module, and the exact Hessian for a small program.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from bayes_cl.errors import require_choice, require_positive
from bayes_cl.models import Model, Target
from bayes_cl.models.base import require_dense
from bayes_cl.posteriors import Gaussian, Posterior
from bayes_cl.schemes.base import Info, reproducible, require_forgetting
from bayes_cl.schemes.laplace.noise_level import with_marginal_noise
from bayes_cl.schemes.shared.descent import Descent
from bayes_cl.schemes.shared.gaussians import (
    COVARIANCES,
    default_structure,
    discounted,
    hierarchy_warnings,
    sharpened,
)
from bayes_cl.task import Task


@dataclass(frozen=True, kw_only=True)
class Laplace(Descent):
    """The target's mode and curvature.

    Attributes:
        covariance: "diagonal", "kronecker" or "full". By default full for small programs and
            linear modules, Kronecker for other modules, and diagonal for large programs.
        curvature_weight: multiplies each task's curvature. Above 1 it resists forgetting, and is
            no longer Bayes.
        prediction: "linearised" (the default for modules), "sampled" (for programs) or "mean".
        forgetting: γ in (0, 1]; each update starts from q^γ · p₀^(1−γ).
    """

    covariance: str | None = None
    curvature_weight: float = 1.0
    prediction: str | None = None
    forgetting: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("covariance", self.covariance, None, *COVARIANCES)
        require_choice("prediction", self.prediction, None, "linearised", "sampled", "mean")
        require_positive(curvature_weight=self.curvature_weight)
        require_forgetting(self.forgetting)

    @reproducible
    def update(
        self, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int
    ) -> tuple[Gaussian, Info]:
        network = model.network
        target = Target(model, discounted(model, prior, tasks, self.forgetting), tasks)
        structure = self.covariance or default_structure(
            target, "kronecker" if network else "diagonal"
        )
        if structure == "kronecker":
            model.require_network('Laplace(covariance="kronecker")')
        if self.prediction == "linearised":
            model.require_network('Laplace(prediction="linearised")')
        if structure == "full":
            require_dense(target.layout.size)
        noise = network.likelihood.gaussian_noise if network else None
        unknown_noise = noise.site if noise and noise.scale is None else None
        warnings: tuple[str, ...] = ()
        if unknown_noise and model.is_small(
            tasks
        ):  # no joint mode is needed, and there may be none
            mode = target.layout.unflatten(target.initial())
        else:
            mode, warnings = self.find_mode(target)
        posterior, jitter = sharpened(target, mode, structure, self.curvature_weight)
        if unknown_noise:
            posterior = with_marginal_noise(
                target,
                unknown_noise,
                mode,
                lambda at: sharpened(target, at, structure, self.curvature_weight)[0],
            )
        if jitter > 1e-6:
            warnings += (
                "the curvature was not positive definite; "
                f"its diagonal was raised by {jitter:g} of itself",
            )
        log_peak = float(target.log_prob(target.layout.flatten(posterior.loc)[None]))
        curvature = _curvature_name(target, structure)
        weighted = "" if self.curvature_weight == 1 else ", with weighted curvature"
        return posterior, Info(
            f"Gaussian at the mode, with {structure} {curvature} curvature",
            prediction=self.prediction or ("linearised" if network else "sampled"),
            evidence=log_peak - posterior.log_normaliser,
            evidence_kind=f"Laplace{weighted}",
            details={
                "covariance": structure,
                "curvature_weight": self.curvature_weight,
                "jitter": jitter,
                "forgetting": self.forgetting,
            },
            warnings=warnings + hierarchy_warnings(model, tasks, structure),
        )


def _curvature_name(target: Target, structure: str) -> str:
    if target.model.network:
        return "Gauss–Newton"
    return "Hessian" if target.model.is_small(target.tasks) or structure == "full" else "Fisher"
