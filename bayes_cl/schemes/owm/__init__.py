"""Orthogonal weights modification (Zeng et al., 2019), as a Gaussian with precision I ⊗ Φ / σ².

    Φ = αI + Σ aaᵀ over a layer's past inputs a,    ΔW = −κ · ∇W · αΦ⁻¹

For one linear layer this is recursive least squares, and exact. docs/owm.md derives it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from bayes_cl.errors import InputError, require_below_one, require_choice, require_positive
from bayes_cl.models import Model
from bayes_cl.models.base import require_dense
from bayes_cl.models.networks import likelihoods
from bayes_cl.models.networks.module import ModuleModel
from bayes_cl.posteriors import Gaussian, Posterior
from bayes_cl.schemes.base import Info, reproducible, require_forgetting
from bayes_cl.schemes.owm.deep import Training
from bayes_cl.schemes.owm.ledger import Ledger
from bayes_cl.schemes.owm.readout import ends_in_readout, regress
from bayes_cl.schemes.shared.descent import Descent
from bayes_cl.schemes.shared.gaussians import discounted
from bayes_cl.task import Task


@dataclass(frozen=True, kw_only=True)
class OWM(Descent):
    """Exact recursive least squares for a linear readout, and projected SGD for a deeper network.

    Attributes:
        alpha: α, or one α for each layer. By default a readout takes it from the model, as σ²/prior_scale²,
            and a deep layer as `relative_alpha` times the mean eigenvalue of its first task's Σ aaᵀ.
        relative_alpha: smaller protects old tasks more, and leaves less room for new ones.
        exact_readout: after training a deep network, solve its last layer by recursive least squares.
        recursion: for a readout, "blocks" or "rows" (Sherman–Morrison). They give the same result.
        inputs: what enters a deep layer's Φ: "examples", "batch-means" or "task-means".
        when: "task" updates Φ after each task; "step" at every step, and needs `alpha`.
        alpha_decay: with when="step", α falls to this share of itself over each task; or one for each layer.
        momentum: of the SGD.
        anneal: let its `lr` fall to zero over the second half of the steps.
        weight_decay: λ of a penalty ½λ‖[W | b]‖² on the SGD's mean loss. Its gradient is projected too.
        clip: the largest norm of a step's projected gradient.
        forgetting: γ in (0, 1]; each update starts from γΦ + (1 − γ)αI.
    """

    alpha: float | tuple[float, ...] | None = None
    relative_alpha: float = 0.01
    exact_readout: bool = True
    recursion: str = "blocks"
    inputs: str = "examples"
    when: str = "task"
    alpha_decay: float | tuple[float, ...] = 1.0
    momentum: float = 0.9
    anneal: bool = True
    weight_decay: float = 0.0
    clip: float = 10.0
    forgetting: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("alpha", "alpha_decay"):
            setting = getattr(self, name)
            for value in setting if isinstance(setting, tuple | list) else [setting]:
                require_positive(**{name: value})
        require_positive(relative_alpha=self.relative_alpha, clip=self.clip)
        require_choice("recursion", self.recursion, "blocks", "rows")
        require_choice("inputs", self.inputs, "examples", "batch-means", "task-means")
        require_choice("when", self.when, "task", "step")
        require_forgetting(self.forgetting)
        require_below_one(momentum=self.momentum)
        if not (isinstance(self.weight_decay, int | float) and 0 <= self.weight_decay < math.inf):
            raise InputError(f"weight_decay must be a number from 0, not {self.weight_decay!r}")
        if self.when == "step" and (self.alpha is None or self.inputs == "task-means"):
            raise InputError('when="step" needs an alpha, and inputs "examples" or "batch-means"')

    @reproducible
    @torch.no_grad()
    def update(
        self, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int
    ) -> tuple[Gaussian, Info]:
        if not isinstance(model, ModuleModel):
            raise InputError("OWM needs the layers of a model from from_module; a program has none")
        layout, layers = model.layout(tasks), model.layers(tasks)
        if loose := sorted(
            set(layout) - {site for layer in layers for site in layer.sites} - {likelihoods.NOISE}
        ):
            raise InputError(
                f"OWM protects only untied linear and convolutional layers; freeze {loose} with select="
            )
        for layer in layers:
            require_dense(layout.only(layer.sites).size // layout[layer.weight][0])
        ledger = Ledger(discounted(model, prior, tasks, 1.0), self.forgetting)
        details = {"forgetting": self.forgetting}
        readouts = [model.layers([task])[-1] for task in tasks if ends_in_readout(model, task)]
        if len(readouts) < len(layers):
            exact = self.exact_readout and len(readouts) == len(tasks)
            training = Training(self, model, ledger, tasks)
            training.descend()
            training.record(readouts if exact else [])
            for task in tasks if exact else ():
                regress(model, ledger, task, self.alpha, self.recursion)
            settings = {"inputs": self.inputs, "when": self.when, "exact_readout": exact}
            words = (
                "a point from projected gradients; Φ protects it, but is not a calibrated precision"
            )
            return ledger.posterior, Info(words, "mean", details={**details, **settings})
        evidences = [regress(model, ledger, task, self.alpha, self.recursion) for task in tasks]
        if not isinstance(model.likelihood, likelihoods.Gaussian):
            info = Info(
                "ridge regression on one-hot targets, scaled into logits", "mean", details=details
            )
        elif model.infers_noise:
            info = Info(
                "ridge regression, with the noise from its residuals", "linearised", details=details
            )
        else:
            words = "the exact conjugate posterior" + (
                ", under the prior that alpha sets" if self.alpha else ""
            )
            info = Info(words, "linearised", sum(filter(None, evidences)), "exact", details)
        return ledger.posterior, info
