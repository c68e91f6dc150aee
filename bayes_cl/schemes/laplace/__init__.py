"""Laplace propagation (Smola et al., 2004; Ritter et al., 2018).

    μ_t = argmax  log q_{t-1}(θ) + log p(D_t | θ)
    Λ_t = Λ_{t-1} + weight · H_t(μ_t)

H is the Gauss–Newton matrix for a module, and the exact Hessian for a small program.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from bayes_cl.errors import InputError, require_choice, require_positive
from bayes_cl.models import Model, Target
from bayes_cl.models.base import require_dense
from bayes_cl.models.networks.module import ModuleModel
from bayes_cl.posteriors import Gaussian, Posterior
from bayes_cl.schemes.base import Info, reproducible, require_forgetting
from bayes_cl.schemes.laplace.noise_level import with_marginal_noise
from bayes_cl.schemes.shared.descent import Descent
from bayes_cl.schemes.shared.gaussians import (
    COVARIANCES,
    discounted,
    hierarchy_warnings,
    sharpened,
    usual_structure,
)
from bayes_cl.task import Task


@dataclass(frozen=True, kw_only=True)
class Laplace(Descent):
    """The target's mode and curvature.

    Attributes:
        covariance: "diagonal", "kronecker" or "full". By default full for small programs and linear modules,
            Kronecker for other modules, and diagonal for large programs.
        curvature_weight: multiplies each task's curvature. Above 1 it resists forgetting, and is no longer Bayes.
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
        module = isinstance(model, ModuleModel)
        target = Target(model, discounted(model, prior, tasks, self.forgetting), tasks)
        structure = self.covariance or usual_structure(
            target, "kronecker" if module else "diagonal"
        )
        if not module and (structure == "kronecker" or self.prediction == "linearised"):
            raise InputError(
                "Laplace: Kronecker covariances and linearised predictions need a model from from_module"
            )
        if structure == "full":
            require_dense(target.layout.size)
        noisy = isinstance(model, ModuleModel) and model.infers_noise
        if noisy and model.is_small(tasks):  # no joint mode is needed, and there may be none
            mode, warnings = target.layout.unflatten(target.initial()), tuple[str, ...]()
        else:
            mode, warnings = self.find_mode(target)
        posterior, jitter = sharpened(target, mode, structure, self.curvature_weight)
        if noisy:
            posterior = with_marginal_noise(
                target, mode, lambda at: sharpened(target, at, structure, self.curvature_weight)[0]
            )
        if jitter > 1e-6:
            warnings += (
                f"the curvature was not positive definite; its diagonal was raised by {jitter:g} of itself",
            )
        curvature = (
            "Gauss–Newton"
            if module
            else "Hessian"
            if model.is_small(tasks) or structure == "full"
            else "Fisher"
        )
        return posterior, Info(
            f"Gaussian at the mode, with {structure} {curvature} curvature",
            prediction=self.prediction or ("linearised" if module else "sampled"),
            evidence=float(target.log_prob(target.layout.flatten(posterior.loc)[None]))
            - posterior.log_normaliser,
            evidence_kind="Laplace"
            if self.curvature_weight == 1
            else "Laplace, with weighted curvature",
            details={
                "covariance": structure,
                "curvature_weight": self.curvature_weight,
                "jitter": jitter,
                "forgetting": self.forgetting,
            },
            warnings=warnings + hierarchy_warnings(model, tasks, structure),
        )
