"""Orthogonal weights modification (Zeng et al., 2019), as a Gaussian with precision I ⊗ Φ / σ².

    Φ = αI + Σ aaᵀ over a layer's past inputs a,    ΔW = −κ · ∇W · αΦ⁻¹

For one linear layer this is recursive least squares, and exact. docs/owm.md derives it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from bayes_cl.errors import InputError
from bayes_cl.models import Model, NetworkModel
from bayes_cl.models.base import require_dense
from bayes_cl.pasts.carried import Step, discounted
from bayes_cl.posteriors import Gaussian, Posterior
from bayes_cl.schemes.base import Info, Traits, reproducible, require_unweighted
from bayes_cl.schemes.owm.deep import Training
from bayes_cl.schemes.owm.readout import regress, solvable_readouts
from bayes_cl.schemes.owm.revision import revised
from bayes_cl.schemes.owm.settings import Settings
from bayes_cl.schemes.owm.state import forget_residuals
from bayes_cl.task import Task


@dataclass(frozen=True, kw_only=True)
class OWM(Settings):
    """Exact recursive least squares for a linear readout, and projected SGD for a deeper network.

    A lone layer takes projected steps too if any setting but `alpha`, `recursion` and `forgetting`
    is given, unless that setting could have no effect; then it stays exact, and a warning says so.

    Attributes:
        alpha: α, or one α for each layer. By default a readout takes it from the model, as
            σ²/prior_scale², and a deep layer as `relative_alpha` times the mean eigenvalue of its
            first task's Σ aaᵀ.
        relative_alpha: smaller protects old tasks more, and leaves less room for new ones.
        exact_readout: after training a deep network, solve its last layer by least squares.
        recursion: for a readout, "blocks" or "rows" (Sherman–Morrison). They give the same result.
        inputs: what enters a deep layer's Φ: "examples", "batch-means" or "task-means".
        when: "task" updates Φ after each task; "step" at every step, and needs `alpha`.
        alpha_decay: with when="step", α falls to this share of itself over each task; or one
            share for each layer.
        momentum: of the SGD.
        anneal: let its `lr` fall to zero over the second half of the steps.
        weight_decay: λ of a penalty ½λ‖[W | b]‖² on the SGD's mean loss. It is projected too.
        clip: the largest norm of a step's projected gradient.
        forgetting: γ in (0, 1]; each update starts from γΦ + (1 − γ)αI.
    """

    @property
    def traits(self) -> Traits:
        return Traits(
            forgetting=self.forgetting,
            takes_weights=False,
            aims_at_posterior=False,
            row_latents=None,
            idle_options=self.idle_options,
            revise=self._revise,
        )

    @reproducible
    @torch.no_grad()
    def update(
        self, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int
    ) -> tuple[Gaussian, Info]:
        network = model.require_network("OWM")
        require_unweighted("OWM", tasks)
        _require_protectable(network, tasks)
        posterior = discounted(network, prior, tasks, 1.0)
        posterior = forget_residuals(posterior, network.layout(tasks), self.forgetting)
        descends, exact = self._stages(network, tasks)
        tasks = [task for task in map(_without_gaps, tasks) if len(task)]
        if not descends:
            posterior, evidence = regress(self, network, posterior, tasks)
            return posterior, self._readout_info(network, evidence)
        training = Training(self, network, posterior, tasks)
        if exact:
            training.soften(posterior)
        warnings = training.descend()
        posterior = training.record(posterior, solvable_readouts(network, tasks) if exact else [])
        if exact:
            posterior = regress(self, network, posterior, tasks)[0]
        return posterior, Info(
            "a point from projected gradients; Φ protects it, but is not a calibrated precision",
            "mean",
            details={
                "forgetting": self.forgetting,
                "inputs": self.inputs,
                "when": self.when,
                "exact_readout": exact,
            },
            warnings=warnings,
        )

    def idle_options(self, model: Model, tasks: Sequence[Task]) -> dict[str, str]:
        _, exact = self._stages(model.require_network("OWM"), tasks)
        return self.idle | ({} if exact else {"recursion": "no layer is solved by least squares"})

    def _revise(
        self,
        model: Model,
        belief: Gaussian,
        shares: Sequence[tuple[Step, float]],
        tasks: Sequence[Task],
    ) -> Gaussian:
        network = model.require_network("OWM")
        if self._stages(network, tasks)[0]:
            raise InputError("only exact OWM can add and take away updates, and this one descends")
        return revised(self, network, belief, shares, tasks)

    def _stages(self, network: NetworkModel, tasks: Sequence[Task]) -> tuple[bool, bool]:
        """Whether an update takes projected steps, and whether it solves the last layer."""
        readouts = solvable_readouts(network, tasks)
        if len(readouts) >= len(network.anatomy(tasks).layers):
            return self.asks_for_descent, not self.asks_for_descent
        return True, self.exact_readout and len(readouts) == len(tasks)

    def _readout_info(self, model: NetworkModel, evidence: float) -> Info:
        details = {"forgetting": self.forgetting}
        noise = model.likelihood.gaussian_noise
        if noise is None:
            words = "ridge regression on one-hot targets, scaled into logits"
            return Info(words, "mean", details=details)
        if noise.scale is None:
            words = "ridge regression, with the noise from its residuals"
            return Info(words, "linearised", details=details)
        words = "the exact conjugate posterior"
        if self.alpha:
            words += ", under the prior that alpha sets"
        return Info(words, "linearised", evidence, "exact", details)


def _without_gaps(task: Task) -> Task:
    if not task.peek(1).y.is_floating_point():
        return task
    gaps = torch.cat([rows.y.reshape(len(rows), -1).isnan() for rows in task.batches(4096)])
    if (gaps.any(1) != gaps.all(1)).any():
        raise InputError(
            "some of a row's targets are NaN, but OWM's outputs share one Φ, so a row must count "
            "for all of them or for none; use Laplace"
        )
    return task[(~gaps[:, 0]).nonzero()[:, 0]] if gaps.any() else task


def _require_protectable(model: NetworkModel, tasks: Sequence[Task]) -> None:
    anatomy = model.anatomy(tasks)
    if anatomy.other_sites:
        raise InputError(
            "OWM protects only untied linear and convolutional layers; "
            f"freeze {sorted(anatomy.other_sites)} with select="
        )
    likelihood = model.likelihood
    if likelihood.sites and likelihood.gaussian_noise is None:
        raise InputError(
            f"OWM cannot infer {', '.join(likelihood.sites)} of a {type(likelihood).__name__} "
            "likelihood; fix its value, or use another scheme"
        )
    layout = model.layout(tasks)
    for layer in anatomy.layers:
        require_dense(layout.only(layer.sites).size // layout[layer.weight][0])
