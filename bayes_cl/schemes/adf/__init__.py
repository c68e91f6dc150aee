"""Assumed density filtering (Opper, 1998; Minka, 2001).

    q ← the Gaussian with the moments of  q(θ) · p(yₙ | xₙ, θ),    for one row after another

This file picks the way to get those moments: a closed form, integration (`filters`), or
propagation through a ReLU network (`network`).
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch

from bayes_cl.engines.target import Target
from bayes_cl.errors import Doubt, InputError, require_choice, require_count
from bayes_cl.models import Model
from bayes_cl.models.base import SMALL, require_dense
from bayes_cl.pasts.carried import discounted
from bayes_cl.posteriors import Full, Gaussian, Particles, Posterior
from bayes_cl.schemes.adf.filters import GaussianFilter, MatrixFilter
from bayes_cl.schemes.base import Info, Traits, reproducible, require_forgetting, require_unweighted
from bayes_cl.schemes.shared.gaussians import (
    COVARIANCES,
    default_structure,
    hierarchy_warnings,
    sharpened,
)
from bayes_cl.task import Task, count_rows

_PRIOR_DRAWS = 2**15
_RELIABLE_DIMENSIONS = 50
_MOST_SKIPPED = 0.01  # of the rows
_STREAMED_ROWS = 1024
_DRAWN = 0.75  # more learns sooner, and less ends better


@dataclass(frozen=True, kw_only=True)
class ADF:
    """Match the moments of the tilted distribution, row by row.

    Attributes:
        covariance: "full" (the default for small programs and linear modules), "diagonal" (for the
            rest), or "kronecker" (for a single dense layer).
        passes: more than 1 counts every row that many times, so the posterior is too narrow.
        shuffle: take each task's rows in a random order. A filter's result depends on the order.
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

    @cached_property
    def traits(self) -> Traits:
        return Traits(
            forgetting=self.forgetting,
            takes_weights=False,
            aims_at_posterior=self.passes == 1,
            row_latents=None,
        )

    @reproducible
    def update(
        self, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int
    ) -> tuple[Gaussian, Info]:
        require_unweighted("ADF", tasks)
        prior = discounted(model, prior, tasks, self.forgetting)
        target = Target(model, prior, tasks).weighted(self.passes)
        structure = self.covariance or default_structure(target, "diagonal")
        details: dict[str, Any] = {
            "covariance": structure,
            "passes": self.passes,
            "forgetting": self.forgetting,
        }
        warnings = hierarchy_warnings(model, tasks, structure)
        if structure == "full":
            require_dense(target.layout.size)
        counts = any(site.discrete for site in model.schema(tasks).row_sites.values())
        if structure == "full" and not counts and target.is_gaussian():
            mode = target.mode()[0]
            posterior = sharpened(target, target.layout.unflatten(mode), "full")[0]
            method = "the exact closed form"
            evidence = float(target.log_prob(mode[None])) - posterior.log_normaliser
            details["skipped"] = 0
        else:
            row_filter = _choose_filter(target, structure, self.passes)
            method = row_filter.method
            with torch.no_grad():
                log_masses = [
                    value
                    for _ in range(self.passes)
                    for task in tasks
                    for part in self._ordered(task)
                    for value in row_filter.absorb(part)
                ]
            posterior = row_filter.posterior()
            evidence = sum(filter(None, log_masses))
            details["skipped"] = log_masses.count(None)
            details |= row_filter.details()
        if (share := details["skipped"] / (self.passes * count_rows(tasks))) > _MOST_SKIPPED:
            text = f"ADF skipped {details['skipped']} rows whose moments it could not resolve"
            warnings += (Doubt(text, "skipped rows", size=share / _MOST_SKIPPED),)
        if (dimensions := details.get("dimensions", 0)) > _RELIABLE_DIMENSIONS:
            text = f"ADF integrated over {dimensions} dimensions, where its moments are noisy"
            warnings += (Doubt(text, "noisy moments", size=dimensions / _RELIABLE_DIMENSIONS),)
        return posterior, Info(
            f"{structure} Gaussian with each row's tilted moments, by {method}",
            prediction="linearised" if model.anatomy(tasks).linear else "sampled",
            evidence=evidence if self.passes == 1 else None,
            evidence_kind="sum of one-step predictive densities" if self.passes == 1 else None,
            details=details,
            warnings=warnings,
            note=f"data counted {self.passes} times" if self.passes > 1 else "",
        )

    def _ordered(self, task: Task) -> Iterable[Task]:
        """The task's rows in the order of filtering. A streamed task is never loaded whole."""
        if not self.shuffle or len(task) == 1:
            return [task]
        parts = [task] if type(task) is Task else task.batches(_STREAMED_ROWS, shuffle=True)
        return (part[torch.randperm(len(part))] for part in parts)


class RowFilter(Protocol):
    """One way to filter rows."""

    method: str  # how it finds the moments

    def absorb(self, task: Task) -> Iterator[float | None]:
        """Each row's log predictive density, or None if it was skipped."""

    def posterior(self) -> Gaussian: ...

    def details(self) -> dict[str, int]: ...


def _choose_filter(target: Target, structure: str, passes: int) -> RowFilter:
    model = target.model
    anatomy = model.anatomy(target.tasks)
    dense = model.network if anatomy.relu_network else None
    full = structure == "full"
    drawn = _DRAWN if passes == 1 else 0.0  # further passes tell the units apart, and end better
    if structure == "kronecker":
        if not dense or anatomy.hidden_layers or dense.likelihood.sites:
            raise InputError(
                'ADF: covariance="kronecker" needs a single dense layer with a known noise; '
                'use "diagonal"'
            )
        return MatrixFilter(dense, target.prior)
    if dense and not full and not model.is_small(target.tasks):
        if dense.likelihood.offers("log_mass"):
            from bayes_cl.schemes.adf.network import NetworkFilter  # loads JAX

            return NetworkFilter(
                dense, _asymmetric(target, drawn) if anatomy.hidden_layers else target.prior
            )
        if anatomy.hidden_layers:
            raise InputError(
                f"ADF cannot propagate a {type(dense.likelihood).__name__} likelihood through "
                'hidden layers, since it has no `log_mass`; use select="last", or another scheme'
            )
    if not anatomy.linear and target.layout.size > SMALL:
        raise InputError(
            f"ADF cannot integrate over {target.layout.size:,} values. Beyond {SMALL:,} it needs a "
            'module of dense layers and ReLUs, with covariance="diagonal"; '
            "freeze any other layers with select="
        )
    prior = _asymmetric(target, drawn) if anatomy.hidden_layers else _matched_prior(target, full)
    return GaussianFilter(model, prior, full)


def _asymmetric(target: Target, share: float) -> Gaussian:
    """The prior with new weights centred on the module's own: equal units would stay equal.

    Those are lost in the noise of a wide prior. So in a hidden layer, a share of the variance
    beyond 1 / inputs is drawn at the start: N(m, v) is the mixture of N(m + √d·ε, v − d) over ε.
    """
    start = target.layout.unflatten(target.initial())
    weights = {name: value for name, value in start.items() if value.dim()}
    prior = Gaussian(target.prior.loc | weights, target.prior.blocks)
    anatomy = target.model.anatomy(target.tasks)
    last = [link.layer for link in anatomy.readouts]
    for layer in anatomy.layers:
        if layer not in last and layer.weight in target.new:
            own, rest = prior.split(layer.sites)
            least = 1 / weights[layer.weight][0].numel()
            drawn = {name: share * (v - least).clamp_min(0) for name, v in own.variance.items()}
            if any(one.any() for one in drawn.values()):
                prior = rest | Gaussian.from_diagonal(
                    {name: torch.normal(own.loc[name], d.sqrt()) for name, d in drawn.items()},
                    {name: 1 / (own.variance[name] - d) for name, d in drawn.items()},
                )
    return prior


def _matched_prior(target: Target, full: bool) -> Gaussian:
    """The carried Gaussian as it is, times a Gaussian fitted to the declared priors given it."""
    if not target.declared:
        return target.prior
    layout = target.layout
    prior = target.prior
    old = prior.layout.size
    draws = target.sample_prior(_PRIOR_DRAWS)
    draws = draws[draws.isfinite().all(1)]
    fitted = Particles(layout.unflatten(draws), draws.new_zeros(len(draws))).gaussian(full)
    if not full:
        return prior | fitted.split(target.declared)[0]
    precision = fitted.dense_precision().clone()
    loc = layout.flatten(fitted.loc)
    slope = -torch.linalg.solve(precision[old:, old:], precision[old:, :old])
    precision[:old, :old] = (
        prior.dense_precision().to(precision) + slope.T @ precision[old:, old:] @ slope
    )
    shift = (layout.flatten(fitted.loc | prior.loc) - loc)[:old]
    return Gaussian.from_flat(
        layout, loc + torch.cat([shift, slope.to(loc) @ shift]), Full(precision)
    )
