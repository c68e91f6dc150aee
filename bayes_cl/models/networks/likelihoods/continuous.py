"""Likelihoods of real targets."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from bayes_cl.arguments import long_axes, same_axes
from bayes_cl.errors import InputError, require_positive
from bayes_cl.models.moments import Moments
from bayes_cl.models.networks.likelihoods.base import (
    NOISE,
    GaussianNoise,
    Likelihood,
    Shape,
    logsumexp,
    noise_scale,
    require_one_each,
    shaped_like,
)
from bayes_cl.posteriors import Sites

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(32)


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """y ~ Normal(outputs, scale).

    With `scale=None` all outputs share the site `noise_scale ~ LogNormal(0, log_scale_sd)`.
    """

    scale: float | None = None
    log_scale_sd: float = 3.0

    def __post_init__(self) -> None:
        require_positive(scale=self.scale, log_scale_sd=self.log_scale_sd)

    def targets(self, y: Tensor, outputs: Tensor) -> Tensor:
        require_one_each(y, outputs)
        return y.to(outputs.dtype)

    def noise(self, outputs: Tensor, theta: Sites) -> Tensor:
        """The noise sd, shaped to broadcast against `outputs`."""
        return noise_scale(self.scale, outputs, theta)

    @property
    def sites(self) -> dict[str, float]:
        return {NOISE: self.log_scale_sd} if self.scale is None else {}

    def initial(self, y: Tensor) -> Sites:
        return {NOISE: y.std(correction=0).log().nan_to_num(neginf=0.0)}

    def distribution(self, outputs: Tensor, theta: Sites) -> dist.Distribution:
        return dist.Normal(outputs, self.noise(outputs, theta), validate_args=False).to_event(1)

    def hessian_root(self, outputs: Tensor, point: Sites) -> Tensor:
        return torch.diag_embed(torch.ones_like(outputs) / self.noise(outputs, point))

    def moments(self, outputs: Tensor, theta: Sites, y: Tensor) -> Moments:
        mean, noise = torch.broadcast_tensors(outputs, self.noise(outputs, theta).square())
        return Moments(shaped_like(mean, y), shaped_like(noise, y))

    def site_information(self, outputs: Tensor, point: Sites) -> Sites:
        return dict.fromkeys(self.sites, outputs.new_tensor(2 * outputs.numel()))

    def loss_gradient(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Of half the squared error, so that a learning rate does not depend on the noise."""
        return outputs - self.observed(y)

    @property
    def gaussian_noise(self) -> GaussianNoise:
        return GaussianNoise(self.scale)

    def log_mass(self, xp: Any, mean: Any, variance: Any, theta: dict[str, Any], y: Any) -> Any:
        scale = _scale(xp, self.scale, theta)
        return _normal_log_pdf(xp, y, mean, variance + scale**2).sum()


@dataclass(frozen=True)
class StudentT(Likelihood):
    """y ~ StudentT(df, outputs, scale), which outliers move little. `df` must be above 2.

    With `scale=None` all outputs share the site `noise_scale ~ LogNormal(0, log_scale_sd)`.
    """

    df: float = 4.0
    scale: float | None = None
    log_scale_sd: float = 3.0

    def __post_init__(self) -> None:
        require_positive(df=self.df, scale=self.scale, log_scale_sd=self.log_scale_sd)
        if self.df is None or self.df <= 2:
            raise InputError(f"df must be above 2 for y to have a variance, not {self.df!r}")

    @property
    def sites(self) -> dict[str, float]:
        return {NOISE: self.log_scale_sd} if self.scale is None else {}

    def initial(self, y: Tensor) -> Sites:
        return {NOISE: (y - y.median()).abs().median().log().nan_to_num(neginf=0.0)}

    def distribution(self, outputs: Tensor, theta: Sites) -> dist.Distribution:
        scale = noise_scale(self.scale, outputs, theta)
        return dist.StudentT(self.df, outputs, scale, validate_args=False).to_event(1)

    def hessian_root(self, outputs: Tensor, point: Sites) -> Tensor:
        root = math.sqrt((self.df + 1) / (self.df + 3))
        scale = noise_scale(self.scale, outputs, point)
        return torch.diag_embed(torch.full_like(outputs, root) / scale)

    def site_information(self, outputs: Tensor, point: Sites) -> Sites:
        information = outputs.numel() * 2 * self.df / (self.df + 3)
        return dict.fromkeys(self.sites, outputs.new_tensor(information))

    def log_mass(self, xp: Any, mean: Any, variance: Any, theta: dict[str, Any], y: Any) -> Any:
        """As Normal(f, scale²/λ) with λ ~ Gamma(df/2, df/2), by the trapezoid rule in log λ."""
        log_lambda = math.sqrt(2 / self.df) * np.linspace(-30, 6, 73)[:, None]
        log_weights = self.df / 2 * (log_lambda - np.exp(log_lambda))
        log_weights -= logsumexp(np, log_weights)
        noise = _scale(xp, self.scale, theta) ** 2 * np.exp(-log_lambda).astype(mean.dtype)
        terms = _normal_log_pdf(xp, y, mean, variance + noise)
        return logsumexp(xp, terms + log_weights.astype(mean.dtype)).sum()


@dataclass(frozen=True)
class HeteroscedasticGaussian(Likelihood):
    """yₖ ~ Normal(mₖ, exp(sₖ)), where the outputs are the means m and then the log sds s."""

    def fits_axes(self, y: Shape, outputs: Shape) -> bool:
        """The means and the log sds must be the two halves of the outputs' first axis."""
        first, *rest = long_axes(outputs) or (1,)
        return not rest or same_axes(y, (first // 2, *rest))

    def targets(self, y: Tensor, outputs: Tensor) -> Tensor:
        if 2 * y[0].numel() != outputs.shape[-1]:
            raise InputError(
                "HeteroscedasticGaussian needs a mean and a log sd for each target, but y has "
                f"shape {tuple(y.shape)} and the module gives {outputs.shape[-1]} outputs a row"
            )
        return y.to(outputs.dtype)

    def distribution(self, outputs: Tensor, theta: Sites) -> dist.Distribution:
        mean, log_sd = outputs.chunk(2, -1)
        return dist.Normal(mean, log_sd.exp(), validate_args=False).to_event(1)

    def hessian_root(self, outputs: Tensor, point: Sites) -> Tensor:
        log_sd = outputs.chunk(2, -1)[1]
        roots = [(-log_sd).exp(), torch.full_like(log_sd, math.sqrt(2))]
        return torch.diag_embed(torch.cat(roots, -1))

    def log_mass(self, xp: Any, mean: Any, variance: Any, theta: dict[str, Any], y: Any) -> Any:
        """Exact in the means, and by Gauss–Hermite quadrature in the log sds."""
        count = len(y)
        nodes = _NODES[:, None].astype(mean.dtype)
        log_weights = np.log(_WEIGHTS / _WEIGHTS.sum())[:, None].astype(mean.dtype)
        log_sd = xp.clip(mean[count:] + xp.sqrt(variance[count:]) * nodes, -20, 20)
        terms = _normal_log_pdf(xp, y, mean[:count], variance[:count] + xp.exp(2 * log_sd))
        return logsumexp(xp, terms + log_weights).sum()


def _scale(xp: Any, scale: float | None, theta: dict[str, Any]) -> Any:
    return scale or xp.exp(xp.clip(theta[NOISE], -20, 20))


def _normal_log_pdf(xp: Any, y: Any, mean: Any, variance: Any) -> Any:
    """Zero where y is NaN."""
    squares = ((xp.nan_to_num(y) - mean) / xp.sqrt(variance)) ** 2
    return xp.where(y == y, -(squares + xp.log(2 * math.pi * variance)) / 2, 0)
