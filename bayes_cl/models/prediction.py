"""Posterior predictions, computed a chunk of rows at a time."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayes_cl.errors import InputError, require_count, unknown
from bayes_cl.memory import require_memory
from bayes_cl.models.base import Model, Moments
from bayes_cl.models.mixtures import MIXTURES, information_share
from bayes_cl.models.schema import RowSite
from bayes_cl.posteriors import Gaussian, Posterior
from bayes_cl.posteriors.particles import systematic_resample
from bayes_cl.randomness import derive_seed, seeded
from bayes_cl.task import Label, Task

_QUANTILE_DRAWS = 4000


class Importance(NamedTuple):
    """An average of importance weights w, one for each draw of the sites and of a row's latents.

    Attributes:
        log_prob: (N,), log mean w. It errs low, and the more so the smaller `ess` is.
        ess: (N,), the effective sample size (Σ w)² / Σ w², from 1 to the number of draws.
    """

    log_prob: Tensor
    ess: Tensor


@dataclass(frozen=True, eq=False)
class Prediction:
    """The predictive distribution of each row. `prediction["site"]` is that of a site by name.

    The name is needed if the model observes several sites, or a transform of its data. A
    deterministic site with a value for each row is predicted by name too.

    Attributes:
        mean: (N, …), shaped like y. For a categorical likelihood, the class probabilities.
        model_variance: the part of the variance that comes from not knowing the parameters.
        noise_variance: the part that would remain if they were known.
        probs: (N, classes) for classifiers, else None.
        method: "sampled", "linearised", "moderated", "plug-in" or "mean".
        classes: the label of each column of `probs`, or None. `sample` gives places in this list.
    """

    mean: Tensor
    model_variance: Tensor
    noise_variance: Tensor
    probs: Tensor | None
    method: str
    _log_prob: Callable[[Any], Tensor] = field(repr=False)
    _draws: Callable[[int], Iterator[Tensor]] = field(default=lambda count: iter(()), repr=False)
    _sites: Mapping[str, Callable[[], Prediction]] = field(default_factory=dict, repr=False)
    classes: list[Label] | None = field(default=None, repr=False)
    _importance: Callable[[Any], Importance] | None = field(default=None, repr=False, kw_only=True)
    _share: Callable[[], Tensor] | None = field(default=None, repr=False, kw_only=True)
    _joint: Callable[[int, bool], Iterator[Tensor]] | None = field(
        default=None, repr=False, kw_only=True
    )

    def __getitem__(self, site: str) -> Prediction:
        if site not in self._sites:
            raise unknown("site", site, self._sites)
        return drawing_from(self._sites[site](), self._seeds)

    @cached_property
    def _seeds(self) -> Iterator[int]:
        return itertools.count()

    @property
    def sites(self) -> list[str]:
        """The names by which a site can be asked for."""
        return list(self._sites)

    @property
    def std(self) -> Tensor:
        """The sd of a new observation: model and noise together."""
        return (self.model_variance + self.noise_variance).sqrt()

    @property
    def entropy(self) -> Tensor:
        """(N, …), in nats: that of each label, or else of a Gaussian with each outcome's `std`."""
        if self.probs is None:
            return (self.std * math.sqrt(2 * math.pi * math.e)).log()
        return torch.special.entr(self.probs).sum(-1)

    @cached_property
    def mutual_information(self) -> Tensor:
        """(N, …), in nats: what each outcome would tell about the sites (Houlsby et al., 2011).

        It is `entropy` less the entropy that would remain if they were known. Except for labels
        that is ½ log(1 + model_variance / noise_variance), as for Gaussians.
        """
        if self.probs is None or self._share is None:
            return (self.model_variance / self.noise_variance).log1p() / 2
        with seeded(0), torch.no_grad():
            return self._share() * self.entropy

    def log_prob(self, y: Any) -> Tensor:
        """(N,): the log predictive density of these values, with a row's latents integrated out."""
        with seeded(0):  # outcomes that come before the site may be drawn
            return self._log_prob(y)

    def importance(self, y: Any) -> Importance:
        """`log_prob` of these values, with the effective sample size of each row's estimate."""
        if self._importance is None:
            raise InputError("this prediction is not an average over draws")
        with seeded(0):
            return self._importance(y)

    def sample(self, count: int, *, seed: int | None = None, noise: bool = True) -> Tensor:
        """(count, N, …): new observations, and others on each call unless it has the same `seed`.

        The rows of a draw share their parameters. Without `noise` it is a draw of the function:
        each row's mean under those parameters, shaped like `mean`.
        """
        require_count(count=count)
        size = count * self.mean.numel() * self.mean.element_size()
        require_memory(f"{count:,} draws of these rows", size, "take fewer", copies=2)
        key = (next(self._seeds), "next") if seed is None else (seed or None,)
        with seeded(derive_seed("draws", *key)), torch.no_grad():
            if self._joint:
                return torch.cat(list(self._joint(count, noise)), 1)
            if not noise:
                raise InputError("these draws are whole paths, with noise; ask for a state by name")
            return torch.cat(list(self._draws(count)), 1)

    def quantile(self, q: Any) -> Tensor:
        """(N, …) for one level q, or (len(q), N, …) for several; from 4,000 draws."""
        levels = torch.as_tensor(q, dtype=torch.float64)
        if levels.dim() > 1 or not ((levels >= 0) & (levels <= 1)).all():
            raise InputError(f"q must be a level from 0 to 1, or a list of them, not {q!r}")
        ranks = ((levels * _QUANTILE_DRAWS).ceil().long() - 1).clamp_min(0)
        with seeded(derive_seed("draws", None)), torch.no_grad():
            parts = [_sorted(draws)[ranks] for draws in self._draws(_QUANTILE_DRAWS)]
        return torch.cat(parts, levels.dim())


class _ByName(Prediction):
    """A prediction in which no one site stands for the data, so that each is asked for by name."""

    def __init__(
        self, method: str, sites: Mapping[str, Callable[[], Prediction]], why: str
    ) -> None:
        vars(self).update(method=method, _sites=sites, _why=why)

    def __getattr__(self, name: str) -> Any:
        if name in ("mean", "model_variance", "noise_variance", "probs", "_log_prob"):
            raise InputError(self._why)
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"Prediction(sites={self.sites})"

    def quantile(self, q: Any) -> Tensor:
        raise InputError(self._why)

    def importance(self, y: Any) -> Importance:
        raise InputError(self._why)


class _Deferred(Prediction):
    """A prediction whose moments wait until they are read, since they cost a decoder much."""

    def __init__(self, moments: Callable[[], dict[str, Any]], **others: Any) -> None:
        vars(self).update(others, _compute=moments, _sites={})

    @cached_property
    def _moments(self) -> dict[str, Any]:
        return self._compute()

    def __getattr__(self, name: str) -> Any:
        if name in ("mean", "model_variance", "noise_variance", "probs"):
            return self._moments[name]
        raise AttributeError(name)

    @property
    def classes(self) -> list[Label] | None:  # type: ignore[override]
        return self._moments["classes"]


def _sorted(draws: Tensor) -> Tensor:
    """Along the first axis. NumPy's sort finds no indices, and is several times quicker."""
    if draws.is_cpu and draws.dtype != torch.bfloat16:
        return torch.from_numpy(np.sort(draws.numpy(force=True), axis=0))
    return draws.sort(0).values


def drawing_from(prediction: Prediction, seeds: Iterator[int]) -> Prediction:
    """The prediction, whose `sample` now takes the next of these seeds unless it is given one."""
    vars(prediction)["_seeds"] = seeds
    return prediction


def predict_sites(
    model: Model, posterior: Posterior, task: Task, method: str, draws: int | None, seed: int
) -> Prediction:
    """All of a model's observables. Each is computed when it is first asked for."""
    found: dict[str, Prediction] = {}

    def of(name: str) -> Prediction:
        if name not in found:
            with seeded(seed):  # every site meets the same draws
                found[name] = predict(model.focus(name, task), posterior, task, method, draws)
        return found[name]

    return by_site(model.schema([task]).row_sites, of, method)


def by_site(
    observables: Mapping[str, RowSite], of: Callable[[str], Prediction], method: str
) -> Prediction:
    """That of the one observed site, if there is one, with all the others by name."""
    sites = {name: partial(of, name) for name in observables}
    observed = [name for name, site in observables.items() if site.observed]
    if len(observed) == 1 and observables[observed[0]].column:
        prediction = copy.copy(of(observed[0]))
        vars(prediction)["_sites"] = sites
        return prediction
    if not sites:
        raise InputError(
            "the program has no site with a value for each row, so there is nothing to predict; "
            "factors and sequential plates have none"
        )
    first = next(iter(observed or sites))
    if len(observed) == 1:
        why = f"site {first!r} observes a transform of the data, and is predicted as that"
    else:
        why = f"the program observes {', '.join(map(repr, observed)) or 'only factors'}"
    return _ByName(method, sites, f"{why}; ask for a site by name, as in prediction[{first!r}]")


@torch.no_grad()
def predict(
    model: Model, posterior: Posterior, task: Task, method: str, draws: int | None = None
) -> Prediction:
    """Of the site in focus, drawing from torch's global generator."""
    if draws is None:
        is_sparse = isinstance(posterior, Gaussian) and posterior.structure == "sparse"
        size = model.layout([task]).size
        draws = max(quick_draws(size, method), 200 * is_sparse)  # a row reads few of its values
    mixture = MIXTURES[method](model, posterior, task, method, draws)
    weights = mixture.log_weights.exp()

    def moments() -> dict[str, Any]:
        chunks = [mix(mixture.moments(batch), weights) for batch in task.batches(mixture.rows)]
        mean, spread, noise, *probs = (
            map(torch.cat, zip(*chunks, strict=True)) if chunks[1:] else chunks[0]
        )
        found = {"mean": mean, "model_variance": spread, "noise_variance": noise}
        if not probs:
            return found | {"probs": None, "classes": None}
        columns = probs[0].shape[-1]
        classes = list(task.roles.classes[:columns] or range(columns))
        if grouping := model.outcome_labels(task):
            classes = grouping.names(columns)
        return found | {"probs": probs[0], "classes": classes}

    def average(labelled: Task) -> Importance:
        parts = []
        with torch.no_grad():
            for terms in map(mixture.log_likelihood, labelled.batches(mixture.density_rows)):
                terms = terms + mixture.log_weights[:, None].to(terms)
                parts.append((terms.logsumexp(0), 1 / terms.softmax(0).square().sum(0)))
        return Importance(*map(torch.cat, zip(*parts, strict=True)))

    def importance(y: Any) -> Importance:
        return average(model.with_outcome(task, y))

    def drawn(count: int, draw: Callable[[Task, Tensor], Tensor]) -> Iterator[Tensor]:
        indices = systematic_resample(weights, count)[torch.randperm(count)]
        rows = min(mixture.rows, model.chunk_size(count))
        return (draw(batch, indices) for batch in task.batches(rows))

    def jointly(count: int, noise: bool) -> Iterator[Tensor]:
        seed = int(torch.randint(2**31, ()))
        return drawn(count, partial(mixture.jointly, seed=seed, noise=noise))

    def share() -> Tensor:
        return torch.cat([information_share(mixture, rows) for rows in task.batches(mixture.rows)])

    shared: dict[str, Any] = {"method": method, "_importance": importance, "_share": share}
    shared |= {"_draws": partial(drawn, draw=mixture.simulate), "_joint": jointly}
    if model.schema([task]).local:
        later = seeded(int(torch.randint(2**31, ())))(torch.no_grad()(moments))
        return _Deferred(later, _log_prob=lambda y: importance(y).log_prob, **shared)
    found = moments()
    probs = found["probs"]

    def log_prob(y: Any) -> Tensor:
        labelled = model.with_outcome(task, y)
        if probs is not None and probs.dim() == 2 and model.network:
            chosen = probs.gather(1, labelled.y.long().reshape(-1, 1))[:, 0]
            if chosen.min() > 1e-30:  # no second pass, unless a probability has underflowed
                return chosen.log()
        return average(labelled).log_prob

    return Prediction(**found, _log_prob=log_prob, **shared)


def quick_draws(size: int, method: str) -> int:
    """As many draws as stay quick for a model of this size."""
    if size <= 1000:
        return 1000
    return 200 if size <= 20_000 or method != "sampled" else 40


def mix(moments: Moments, weights: Tensor) -> list[Tensor]:
    """Mean, model variance, noise variance and any probabilities: the law of total variance."""

    def average(values: Tensor) -> Tensor:
        return (weights.to(values) @ values.reshape(values.shape[0], -1)).view(values.shape[1:])

    mean = average(moments.mean)
    model_variance = average((moments.mean - mean).square_())
    if isinstance(moments.spread, Tensor) or moments.spread:
        model_variance = (model_variance + moments.spread).clamp_min(0)
    parts = [mean, model_variance, average(moments.noise)]
    return parts if moments.probs is None else [*parts, average(moments.probs)]
