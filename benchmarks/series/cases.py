"""Five series: each as a user writes it, and with its state integrated out by hand."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax.scipy import stats
from numpyro import sample
from numpyro.contrib.control_flow import scan

AHEAD = 8


class Case(NamedTuple):
    """`exact(y, **parameters)` gives the log-likelihood, and the means and the variances of the
    last state (if `state` names one) and of the next outcomes."""

    parameters: Callable
    steps: Callable
    exact: Callable
    state: str | None
    batch: int

    def program(self, y):
        self.steps(y, **self.parameters())


def returns(folder):
    """Less their mean. With returns of exactly zero the volatility's posterior is improper."""
    values = pd.read_csv(Path(folder, "gbp-usd.csv")).return_pct.to_numpy()
    return values - values.mean()


def load(name, folder):
    if name == "nile":
        return pd.read_csv(Path(folder, "nile.csv")).volume.to_numpy(float)
    if name == "earthquakes":
        return pd.read_csv(Path(folder, "earthquakes.csv"))["count"].to_numpy()
    if name == "volatility":
        return returns(folder)[-2500:]
    period = 12 if name == "holt-winters" else 4  # the folder has no seasonal series
    noise = np.random.default_rng(0).normal(size=(4, 120))
    trend = 10 + (0.1 + 0.02 * noise[0].cumsum() + 0.2 * noise[1]).cumsum()
    size = 2 + 0.1 * noise[2].cumsum()
    return trend + size * np.sin(2 * np.pi * np.arange(120) / period + 1) + 0.4 * noise[3]


def kalman(y, first, move, variances, read, noise):
    def step(belief, seen):
        mean, covariance = move @ belief[0], move @ belief[1] @ move.T + jnp.diag(variances)
        predicted, spread = read @ mean, read @ covariance @ read + noise**2
        gain = covariance @ read / spread * ~jnp.isnan(seen)
        mean += gain * (jnp.nan_to_num(seen) - predicted)
        covariance -= spread * jnp.outer(gain, gain)
        return (mean, covariance), (predicted, spread, mean[0], covariance[0, 0])

    start, longer = (first, jnp.zeros_like(move)), jnp.append(y, jnp.full(AHEAD, jnp.nan))
    means, spreads, levels, doubts = jax.lax.scan(step, start, longer)[1]
    n = len(y)
    total = stats.norm.logpdf(y, means[:n], spreads[:n] ** 0.5).sum()
    return total, jnp.append(levels[n - 1], means[n:]), jnp.append(doubts[n - 1], spreads[n:])


def forward(first, moves, likelihoods, values, means, variances):
    def step(probs, likelihood):
        joint = probs * likelihood
        return joint @ moves / joint.sum(), (jnp.log(joint.sum()), joint / joint.sum())

    probs, (terms, filtered) = jax.lax.scan(step, first, likelihoods)
    ahead = jax.lax.scan(lambda probs, _: (probs @ moves, probs), probs, length=AHEAD)[1]
    mean = jnp.append(filtered[-1] @ values, ahead @ means)
    square = jnp.append(filtered[-1] @ values**2, ahead @ (means**2 + variances))
    return terms.sum(), mean, square - mean**2


def draw(**priors):
    return lambda: {name: sample(name, prior) for name, prior in priors.items()}


def level_steps(y, noise, drift, first):
    def year(level, seen):
        level = sample("level", dist.Normal(level, drift))
        sample("y", dist.Normal(level, noise), obs=seen)
        return level, None

    scan(year, first, y)


def level_exact(y, noise, drift, first):
    return kalman(y, first[None], jnp.eye(1), drift[None] ** 2, jnp.ones(1), noise)


def regime_steps(y, calm, more, moves):
    def year(regime, seen):
        regime = sample("regime", dist.Categorical(moves[regime]))
        sample("y", dist.Poisson(calm + more * regime), obs=seen)
        return regime, None

    scan(year, 0, y)


def regime_exact(y, calm, more, moves):
    rates = calm + more * jnp.arange(2)
    likelihoods = stats.poisson.pmf(y[:, None], rates)
    return forward(moves[0], moves, likelihoods, jnp.arange(2), rates, rates)


def volatility_steps(y, mu, keep, size):
    def day(h, seen):
        h = sample("h", dist.Normal(mu + keep * (h - mu), size))
        sample("y", dist.Normal(0, jnp.exp(h / 2)), obs=seen)
        return h, None

    scan(day, mu, y)


def volatility_exact(y, mu, keep, size):
    """On a fixed grid, whose spacing is under the steps' sd."""
    h = jnp.linspace(-5, 4, 128)
    moves = jax.nn.softmax(stats.norm.logpdf(h, mu + keep * (h[:, None] - mu), size))
    likelihoods = stats.norm.pdf(y[:, None], 0, jnp.exp(h / 2))
    first = jax.nn.softmax(stats.norm.logpdf(h, mu, size))
    return forward(first, moves, likelihoods, h, 0 * h, jnp.exp(h))


def smoothed(carry, error, gains):
    level, slope, seasons = carry
    shares = gains[0] * error, gains[0] * gains[1] * error, (1 - gains[0]) * gains[2] * error
    seasons = jnp.append(seasons[1:], seasons[0] + shares[2])
    return level + slope + shares[0], slope + shares[1], seasons


def smoothing_steps(y, gains, noise, level, slope, seasons):
    def month(carry, seen):
        mean = carry[0] + carry[1] + carry[2][0]
        sample("y", dist.Normal(mean, noise), obs=seen)
        return smoothed(carry, seen - mean, gains), None

    scan(month, (level, slope, seasons), y)


def smoothing_exact(y, gains, noise, level, slope, seasons):
    def month(carry, seen):
        error = seen - (carry[0] + carry[1] + carry[2][0])
        return smoothed(carry, error, gains), error

    (level, slope, seasons), errors = jax.lax.scan(month, (level, slope, seasons), y)
    ahead = jnp.arange(1, AHEAD + 1)
    effects = jnp.append(1, gains[0] * (1 + gains[1] * ahead[:-1]))  # within one period
    means = level + slope * ahead + seasons[:AHEAD]
    return stats.norm.logpdf(errors, 0, noise).sum(), means, noise**2 * (effects**2).cumsum()


def trend_steps(y, sizes, noise, first):
    def quarter(carry, seen):
        level, slope, seasons = carry
        level = sample("level", dist.Normal(level + slope, sizes[0]))
        slope = sample("slope", dist.Normal(slope, sizes[1]))
        season = sample("season", dist.Normal(-seasons.sum(), sizes[2]))
        sample("y", dist.Normal(level + season, noise), obs=seen)
        return (level, slope, jnp.append(season, seasons[:-1])), None

    scan(quarter, (first[0], first[1], first[2:]), y)


def trend_exact(y, sizes, noise, first):
    move = np.diag([0.0, 0, 1, 1], -1)
    move[0, :2], move[1, 1], move[2, 2:] = 1, 1, -1
    return kalman(y, first, move, jnp.append(sizes**2, jnp.zeros(2)), np.r_[1, 0, 1, 0, 0], noise)


CASES = {
    "nile": Case(
        draw(noise=dist.HalfNormal(300), drift=dist.HalfNormal(100), first=dist.Normal(1000, 500)),
        level_steps,
        level_exact,
        "level",
        5,
    ),
    "earthquakes": Case(
        draw(
            calm=dist.LogNormal(2.7, 0.5),
            more=dist.LogNormal(2, 1),
            moves=dist.Dirichlet(np.ones((2, 2))).to_event(1),
        ),
        regime_steps,
        regime_exact,
        "regime",
        5,
    ),
    "volatility": Case(
        draw(mu=dist.Normal(0, 2), keep=dist.Beta(20, 1.5), size=dist.HalfNormal(0.5)),
        volatility_steps,
        volatility_exact,
        "h",
        5,
    ),
    "holt-winters": Case(
        draw(
            gains=dist.Beta(1, 1).expand([3]),
            noise=dist.HalfNormal(1),
            level=dist.Normal(10, 2),
            slope=dist.Normal(0, 1),
            seasons=dist.Normal(0, 2).expand([12]),
        ),
        smoothing_steps,
        smoothing_exact,
        None,
        6,
    ),
    "trend": Case(
        draw(
            sizes=dist.HalfNormal(np.array([0.5, 0.1, 0.5])),
            noise=dist.HalfNormal(1),
            first=dist.Normal(np.array([10.0, 0, 0, 0, 0]), 2),
        ),
        trend_steps,
        trend_exact,
        "level",
        4,
    ),
}
