"""Assumed density filtering (Opper, 1998; Minka, 2001).

    q ← the Gaussian with the moments of  q(θ) · p(yₙ | xₙ, θ),    for one row after another

This file picks the way to get those moments: a closed form, integration (`filters`), or propagation through
a ReLU network (`propagation`).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from bayes_cl.errors import InputError, require_choice, require_count
from bayes_cl.models import Model, Target
from bayes_cl.models.base import SMALL, require_dense
from bayes_cl.models.networks.curvature import Sensitivity
from bayes_cl.models.networks.module import ModuleModel
from bayes_cl.posteriors import Full, Gaussian, Particles, Posterior
from bayes_cl.schemes.adf.filters import Filter, MatrixFilter
from bayes_cl.schemes.base import Info, reproducible, require_forgetting
from bayes_cl.schemes.shared.gaussians import (
    COVARIANCES,
    discounted,
    hierarchy_warnings,
    sharpened,
    usual_structure,
)
from bayes_cl.task import Task, count_rows

_PRIOR_DRAWS = 2**15
_RELIABLE_DIMENSIONS = 50


@dataclass(frozen=True, kw_only=True)
class ADF:
    """Match the moments of the tilted distribution, row by row.

    Attributes:
        covariance: "full" (the default for small programs and linear modules), "diagonal" (for the rest),
            or "kronecker" (for a single dense layer).
        passes: more than 1 counts every row that many times, so the posterior is too narrow.
        shuffle: take each task's rows in a random order. The result of a filter depends on the order.
        forgetting: γ in (0, 1]; each update starts from q^γ · p₀^(1−γ).
    """

    covariance: str | None = None
    passes: int = 1
    shuffle: bool = True
    forgetting: float = 1.0

    def __post_init__(self) -> None:
        require_choice("covariance", self.covariance, None, *COVARIANCES)
        require_count(passes=self.passes)
        require_forgetting(self.forgetting)

    @reproducible
    def update(
        self, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int
    ) -> tuple[Gaussian, Info]:
        target = Target(
            model,
            discounted(model, prior, tasks, self.forgetting),
            tasks,
            [self.passes] * len(tasks),
        )
        structure = self.covariance or usual_structure(target, "diagonal")
        details: dict[str, Any] = {
            "covariance": structure,
            "passes": self.passes,
            "forgetting": self.forgetting,
        }
        warnings = hierarchy_warnings(model, tasks, structure)
        if structure == "full":
            require_dense(target.layout.size)
        if structure == "full" and target.is_gaussian():
            mode = target.mode()[0]
            posterior, method = (
                sharpened(target, target.layout.unflatten(mode), "full")[0],
                "the exact closed form",
            )
            evidence, details["skipped"] = (
                float(target.log_prob(mode[None])) - posterior.log_normaliser,
                0,
            )
        else:
            sieve, method = _choose_filter(target, structure)
            with torch.no_grad():
                log_masses = [
                    value
                    for _ in range(self.passes)
                    for task in tasks
                    for value in sieve.absorb(self._ordered(task))
                ]
            posterior, evidence = sieve.posterior(), sum(filter(None, log_masses))
            details["skipped"] = log_masses.count(None)
            details |= sieve.details()
        if details["skipped"] > 0.01 * self.passes * count_rows(tasks):
            warnings += (
                f"ADF skipped {details['skipped']} rows whose moments it could not resolve",
            )
        if details.get("dimensions", 0) > _RELIABLE_DIMENSIONS:
            warnings += (
                f"ADF integrated over {details['dimensions']} dimensions, where its moments are noisy",
            )
        linear = isinstance(model, ModuleModel) and model.is_linear(tasks)
        return posterior, Info(
            f"{structure} Gaussian with each row's tilted moments, by {method}",
            prediction="linearised" if linear else "sampled",
            evidence=evidence if self.passes == 1 else None,
            evidence_kind="sum of one-step predictive densities" if self.passes == 1 else None,
            details=details,
            warnings=warnings,
            note=f"data counted {self.passes} times" if self.passes > 1 else "",
        )

    def _ordered(self, task: Task) -> Task:
        streamed = type(task) is not Task  # shuffling would load it whole
        return task[torch.randperm(len(task))] if self.shuffle and not streamed else task


class Sieve(Protocol):
    """One way to filter rows."""

    def absorb(self, task: Task) -> Iterator[float | None]:
        """Each row's log predictive density, or None if it was skipped."""

    def posterior(self) -> Gaussian: ...

    def details(self) -> dict[str, int]: ...


def _choose_filter(target: Target, structure: str) -> tuple[Sieve, str]:
    model, tasks = target.model, target.tasks
    chain = isinstance(model, ModuleModel) and all(_is_relu_chain(model, task) for task in tasks)
    if structure == "kronecker":
        if not (
            isinstance(model, ModuleModel)
            and chain
            and model.is_linear(tasks)
            and not model.infers_noise
        ):
            raise InputError(
                'ADF: covariance="kronecker" needs a single dense layer with a known noise; use "diagonal"'
            )
        return MatrixFilter(model, target.prior), "numerical integration"
    start = (
        Gaussian(target.layout.unflatten(target.initial()), target.prior.blocks)
        if not target.declared
        else None
    )
    if isinstance(model, ModuleModel) and start is not None:
        if model.is_linear(tasks) and (structure == "full" or model.is_small(tasks) or not chain):
            return Filter(model, target.prior, structure == "full"), "numerical integration"
        if chain and structure == "diagonal":
            from bayes_cl.engines.propagation import NetworkFilter  # loads JAX

            # Hidden units with equal means would stay equal for ever, so new sites start from the module's weights.
            loc = target.prior.loc | {
                name: start.loc[name] for name in start.loc if start.loc[name].dim()
            }
            prior = target.prior if model.is_linear(tasks) else Gaussian(loc, start.blocks)
            return NetworkFilter(model, prior), "propagation through the layers"
    if target.layout.size > SMALL:
        raise InputError(
            f"ADF cannot integrate over {target.layout.size:,} values. Beyond {SMALL:,} it needs a module "
            'of dense layers and ReLUs, with covariance="diagonal"; freeze any other layers with select='
        )
    return Filter(
        model, _matched_prior(target, structure == "full"), structure == "full"
    ), "numerical integration"


def _is_relu_chain(model: ModuleModel, task: Task) -> bool:
    """Whether the Bayesian part is dense layers, each feeding the next through a ReLU, up to the outputs."""
    point = {name: torch.randn_like(value) for name, value in model.weights(task.head).items()}
    view = Sensitivity(model, point, task.peek(16))
    if view.others or any(layer.shared or layer.convolution for layer in view.layers):
        return False
    outputs = [view.layer_outputs[layer].detach().flatten(1) for layer in view.layers]
    inputs = [view.inputs[layer][:, 0, : point[layer.weight].shape[1]] for layer in view.layers[1:]]
    expected = [*(output.relu() for output in outputs[:-1]), outputs[-1]]
    return all(map(torch.equal, expected, [*inputs, view.outputs]))


def _matched_prior(target: Target, full: bool) -> Gaussian:
    """The carried Gaussian as it is, times a Gaussian fitted to the declared priors given it."""
    if not target.declared:
        return target.prior
    layout, prior, old = target.layout, target.prior, target.prior.layout.size
    draws = target.sample_prior(_PRIOR_DRAWS)
    draws = draws[draws.isfinite().all(1)]
    fitted = Particles(layout.unflatten(draws), draws.new_zeros(len(draws))).gaussian(full)
    if not full:
        return prior | fitted.split(target.declared)[0]
    precision, loc = fitted.dense_precision().clone(), layout.flatten(fitted.loc)
    slope = -torch.linalg.solve(precision[old:, old:], precision[old:, :old])
    precision[:old, :old] = (
        prior.dense_precision().to(precision) + slope.T @ precision[old:, old:] @ slope
    )
    shift = (layout.flatten(fitted.loc | prior.loc) - loc)[:old]
    return Gaussian.from_flat(
        layout, loc + torch.cat([shift, slope.to(loc) @ shift]), Full(precision)
    )
