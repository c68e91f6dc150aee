"""The prior of a module's parameters: independent Gaussians, around zero or around their values."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from bayes_cl.errors import Doubt, InputError, require_choice, require_positive, unknown
from bayes_cl.models.networks.heads import GrowingLinear
from bayes_cl.models.networks.likelihoods import Likelihood
from bayes_cl.models.networks.units import Units

_RELATIVE_SD = 0.1  # of a pretrained layer, as a share of the rms of its weights
_LEAST_WEIGHTS = 30  # fewer may fit by chance, and the data soon outweigh their prior
FEW_INPUTS = 64  # a layer with no more than these keeps an sd of 1 under "inverse_fan_in"
CURVE_INPUTS = 3  # a regression on no more than these needs a wide prior for its bends
_BY_SHAPE = ("fan_in", "inverse_fan_in")
RULES = (*_BY_SHAPE, "evidence", "evidence_by_layer")
AROUND_WEIGHTS = "around the trained weights"  # what an open prior may get in place of a scale

Scale = float | str | Mapping[str, float | str] | None


@dataclass(frozen=True)
class Prior:
    """`from_module` says what `prior_mean` and `prior_scale` mean."""

    mean: str | None = None
    scale: Scale = None
    units: Units = field(default_factory=Units, compare=False)

    def __post_init__(self) -> None:
        require_choice("prior_mean", self.mean, None, "zero", "weights")
        require_scale(self.scale)

    @property
    def keeps_weights(self) -> bool:
        return self.mean == "weights"

    @property
    def is_open(self) -> bool:
        """Whether the user has left it to the first update. Until then it is N(0, 1)."""
        return self.mean is None and self.scale is None

    def loc(self, value: Tensor) -> Tensor:
        return value if self.keeps_weights else torch.zeros_like(value)

    def sd(self, module: nn.Module, site: str, last: Collection[str]) -> float:
        """One sd for a layer's weight and bias. `last` are the sites that compute the outputs."""
        scale = self.scale
        if isinstance(scale, Mapping):  # the pattern that spells out the most wins
            patterns = [pattern for pattern in scale if falls_under(site, pattern)]
            best = max(patterns, key=lambda pattern: len(pattern.replace("*", "")), default="")
            scale = scale.get(best)
        if isinstance(scale, int | float):
            return scale
        owner = module.get_submodule(site.rpartition(".")[0])
        parameter = module.get_parameter(site)
        weight = getattr(owner, "weight", None)
        weight = parameter if parameter.dim() > 1 or weight is None else weight
        inputs = weight.shape[1:].numel() if weight.dim() > 1 else 0
        if scale == "inverse_fan_in":  # many inputs are correlated, and so add up as n, not √n
            return FEW_INPUTS / max(inputs, FEW_INPUTS)
        fan_in = 1 / math.sqrt(inputs + 1)
        if scale is not None:  # the search by the evidence starts here too
            return fan_in
        if not self.keeps_weights or isinstance(owner, GrowingLinear):
            return 1.0
        if site in last or not weight.any():  # it may be untrained, and so needs room to learn
            return fan_in
        return _RELATIVE_SD * float(weight.square().mean().sqrt())

    def require_sites(self, sites: Collection[str]) -> None:
        """Refuse a pattern that matches nothing. Heads are made later, and are taken on trust."""
        for pattern in self.scale if isinstance(self.scale, Mapping) else ():
            if not pattern.startswith(("heads", "*")) and not any(
                falls_under(s, pattern) for s in sites
            ):
                raise InputError(
                    f"prior_scale matches nothing: {unknown('parameter', pattern, sites)}"
                )

    def describe(self) -> dict[str, Any]:
        if self.keeps_weights:
            return {"prior_scale": self.scale, "prior_mean": self.mean}
        return {"prior_scale": self.scale or 1.0}


def require_scale(scale: Scale, rules: Collection[str] = RULES) -> None:
    if isinstance(scale, Mapping):
        for value in scale.values():
            require_scale(value, rules=_BY_SHAPE)
    elif isinstance(scale, str):
        require_choice("prior_scale", scale, *rules)
    else:
        require_positive(prior_scale=scale)


def group_of(site: str) -> str:
    """A pattern for the site's layer. The same layer of every head is one group."""
    parts = site.split(".")
    if parts[0] == "heads":
        parts[1] = "*"
    return ".".join([*parts[:-1], "*"])


def falls_under(site: str, pattern: str) -> bool:
    """Whether a site's name fits a glob, or lies in the submodule that `pattern` names."""
    return fnmatchcase(site, pattern) or site.startswith(f"{pattern}.")


def erasure_warning(evidence: str) -> Doubt:
    return Doubt(
        f"{evidence}, but the prior is centred on zero, and pulls those weights towards it; "
        'to keep them, use from_module(…, prior_mean="weights")',
        "erased weights",
    )


def predicts_well(likelihood: Likelihood, outputs: Tensor, y: Tensor, weights: int) -> bool:
    """Whether the outputs halve the log loss of zero logits, or leave a quarter of y's variance."""
    if weights < _LEAST_WEIGHTS or len(y) < 8:
        return False
    theta = dict.fromkeys(likelihood.sites, outputs.new_zeros(()))
    moments = likelihood.moments(outputs, theta, y)
    if moments.probs is None:
        return bool((moments.mean - y).square().mean() < y.var(0).mean() / 4)
    own, blank = (likelihood.log_prob(one, theta, y).sum() for one in (outputs, 0 * outputs))
    return bool(own > blank / 2)


def looks_trained(weights: Iterable[Tensor]) -> bool:
    """Whether a matrix has structure that no initialisation with independent entries gives.

    Such an m × n matrix has a largest singular value near sd · (√m + √n). Training raises it.
    """
    matrices = (weight.flatten(1) for weight in weights if weight.dim() > 1)
    for matrix in islice((one[:256, :1024].float() for one in matrices if min(one.shape) >= 8), 8):
        edge = matrix.std() * sum(map(math.sqrt, matrix.shape))
        if torch.linalg.matrix_norm(matrix - matrix.mean(), 2) > 1.25 * edge > 0:
            return True
    return False
