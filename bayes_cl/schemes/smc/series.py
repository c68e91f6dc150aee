"""Iterated batch importance sampling (Chopin, 2002), with a filter for each particle.

A batch multiplies each weight by p(batch | θ, the past), which that particle's filter gives at the
cost of the batch alone. Only when the ESS has fallen are the particles moved, and a move replays
the series. That happens ever more seldom, so a row's cost does not grow with their number.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_cl.errors import DivergenceError
from bayes_cl.posteriors import Filtered, Gaussian, Posterior
from bayes_cl.posteriors.particles import systematic_resample
from bayes_cl.schemes.shared.tempering import ess_fraction, largest_power
from bayes_cl.schemes.smc.bridge import Bridge, Term
from bayes_cl.schemes.smc.mixture import Mixture
from bayes_cl.task import Task

Stage = dict[str, float]

SERIES_PARTICLES = 2048
_MOST_STAGES = 500
_FORGOTTEN = 0.25  # the correlation with the starting points at which moving stops
_ACCEPTANCE = 0.25  # below it, proposals come nearer
_REPLAYS_A_MOVE = 32  # about the cost of one of the Hamiltonian transitions that `moves` counts
_SHORT = 125  # rows. Up to so many, a replay is cheap and the posterior far from normal, so:
_MOST_SPARE = 8  # a move takes at least so many replays,
_MOST_WIDE = 0.15  # and this share of its proposals is wide. Both fall as the rows grow.
_REFIT = 4  # replays


class _Cloud(NamedTuple):
    flat: Tensor  # (S, size)
    before: Tensor  # (S,): the log density at β = 0
    ratio: Tensor  # and what β = 1 adds to it
    log_likelihoods: Tensor
    beliefs: Tensor

    def at(self, power: float) -> Tensor:
        return (self.before + power * self.ratio).nan_to_num(-math.inf, -math.inf, -math.inf)


class Follower:
    """One update of a series, from the last particles if they have filters, or from the prior."""

    def __init__(self, series: Any, task: Task, last: Posterior, forgetting: float) -> None:
        self.series, self.task, self.forgetting = series, task, forgetting
        self.layout = series.layout([task])
        self.name, self.rows = series.filter_of(task), series.length(task)
        self.last = last if isinstance(last, Filtered) else None
        is_first = not (last.layout or series.schema([task]).improper)
        self.earlier = self.last.evidence if self.last else 0.0 if is_first else None
        if self.last and self.last.layout != self.layout:
            self.last = None
        if self.last and self.last.filter != self.name:
            self.last = self._refiltered(self.last)
        self.start = None if self.last else Bridge(series, Gaussian(), [Term(task, 0.0, 1.0)], ())

    def follow(
        self, count: int, ess: float, moves: int
    ) -> tuple[Filtered, float | None, list[Stage]]:
        """The particles, log p(the new rows | the earlier ones), and each stage that moved them."""
        cloud, log_weights = self._begin(count)
        evidence = self.last.evidence if self.last else 0.0
        stages: list[Stage] = []
        power = 0.0
        while power < 1:
            if len(stages) == _MOST_STAGES or not (cloud.ratio + log_weights).isfinite().any():
                raise DivergenceError(
                    "SMC: the rows have no likelihood under any particle, or next to none; check "
                    "the priors and the data"
                )
            rise = largest_power(cloud.ratio, log_weights, ess, 1 - power)
            power = 1.0 if rise == 1 - power else power + rise
            log_weights = log_weights + rise * cloud.ratio
            evidence += float(log_weights.logsumexp(0))
            log_weights = log_weights.log_softmax(0)
            uniform = torch.full_like(log_weights, -math.log(len(log_weights)))
            share = ess_fraction(log_weights, uniform)
            if power < 1 or share < ess:
                chosen = systematic_resample(log_weights.exp(), len(uniform))
                cloud, stage = self._move(_Cloud(*(one[chosen] for one in cloud)), power, moves)
                stages.append({"power": power, "ess": share * len(uniform), **stage})
                log_weights = uniform
        posterior = Filtered(
            self.layout.unflatten(cloud.flat),
            log_weights,
            filter=self.name,
            rows=self.rows,
            beliefs=cloud.beliefs,
            log_likelihoods=cloud.log_likelihoods,
            evidence=evidence,
        )
        known = self.earlier is not None and self.forgetting == 1
        return posterior, evidence - (self.earlier or 0) if known else None, stages

    def _refiltered(self, last: Filtered) -> Filtered:
        """Under a finer filter, by importance weights."""
        _, faded, beliefs = self.series.advance(last.values, self.task, (0, last.rows))
        terms = faded / self.forgetting
        logs = (last.log_weights + terms - last.log_likelihoods).nan_to_num(*[-math.inf] * 3)
        return replace(
            last,
            log_weights=logs.log_softmax(0),
            beliefs=beliefs,
            log_likelihoods=terms,
            evidence=last.evidence + float(logs.logsumexp(0)),
        )

    def _begin(self, count: int) -> tuple[_Cloud, Tensor]:
        if (last := self.last) is None:
            assert self.start is not None
            cloud = self._replayed(self.start.start({}, count))
            return cloud, torch.zeros_like(cloud.ratio).log_softmax(0)
        flat = self.layout.flatten(last.values)
        return self._onward(flat, last.log_likelihoods, last.beliefs), last.log_weights

    def _replayed(self, flat: Tensor) -> _Cloud:
        theta = self.layout.unflatten(flat)
        if self.last:
            _, faded, beliefs = self.series.advance(theta, self.task, (0, self.last.rows))
            return self._onward(flat, faded / self.forgetting, beliefs)
        prior, terms, beliefs = self.series.advance(theta, self.task)
        swap = self.start.log_prior_ratio(flat) if self.start and self.start.proposal.loc else 0
        return _Cloud(flat, prior - swap, terms + swap, terms, beliefs)

    def _onward(self, flat: Tensor, old: Tensor, beliefs: Tensor) -> _Cloud:
        """Given the log-likelihood of the earlier rows, before this update has faded it."""
        assert self.last is not None
        theta, rows = self.layout.unflatten(flat), (self.last.rows, self.rows)
        prior, terms, beliefs = self.series.advance(theta, self.task, rows, beliefs)
        new = self.forgetting * old + terms
        return _Cloud(flat, prior + old, (new - old).where(old.isfinite(), -math.inf), new, beliefs)

    def _move(self, cloud: _Cloud, power: float, moves: int) -> tuple[_Cloud, Stage]:
        """Independent proposals, or nearer ones if too few are accepted. None needs a gradient.

        Each half's mixture is fitted to the other half, since a proposal that has seen a particle
        drives it away too readily. Resampling leaves copies side by side, and so in one half.
        """
        start = cloud.flat
        reach, is_local, spare = 1.0, False, min(_SHORT / self.rows, 1)
        for replay in range(_REPLAYS_A_MOVE * moves):
            halves = cloud.flat.chunk(2)
            if replay % _REFIT == 0:
                mixtures = [Mixture.fitted(half, _MOST_WIDE * spare) for half in halves[::-1]]
            offers = [q.proposed(half, reach) for q, half in zip(mixtures, halves, strict=True)]
            proposed, correction = map(torch.cat, zip(*offers, strict=True))
            offer = self._replayed(proposed)
            gain = offer.at(power) - cloud.at(power) + correction
            accepted = torch.rand_like(gain).log() < gain
            both = zip(offer, cloud, strict=True)
            cloud = _Cloud(*(a.where(accepted.view(-1, *[1] * (a.dim() - 1)), b) for a, b in both))
            rate = float(accepted.double().mean())
            correlation = float((cloud.flat == start).all(1).double().mean())
            if is_local:  # the slowest value's, which an average would hide
                travel = (cloud.flat - start).square().mean(0) / (start.var(0) + cloud.flat.var(0))
                correlation = max(correlation, 1 - float(travel.nan_to_num().min()))
            if correlation < _FORGOTTEN and replay + 1 >= int(_MOST_SPARE * spare):
                break
            reach = min(reach * math.exp(2 * (rate - _ACCEPTANCE)), 1.0)
            is_local |= reach < 1
        return cloud, {"acceptance": rate, "correlation": correlation, "replays": replay + 1}
