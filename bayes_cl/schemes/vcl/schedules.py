"""VCL's default settings: one schedule for each kind of fit, with its reason."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from bayes_cl.schemes.shared.descent import BATCH_SIZE


class Rate(NamedTuple):
    """Adam's rate: `travel` / steps, so that a short fit gets as far, within `low` and `high`."""

    low: float
    high: float = math.inf
    travel: float = 0.0

    def at(self, steps: int) -> float:
        return min(self.high, max(self.low, self.travel / steps))


@dataclass(frozen=True)
class Schedule:
    lr: Rate
    scale_lr: Rate
    epochs: int = 30
    least_steps: int = 400
    batch_size: int = BATCH_SIZE
    samples: int = 1
    level_by: float = 0.5  # the share of the steps after which the ELBO should have levelled off


SCHEDULES = {
    # Log-variances start at −6 and may need to reach 0.
    "diagonal": Schedule(Rate(0.03), Rate(0.02, 0.1, travel=25)),
    # In a classifier they take half of the fit to do so: a hidden unit that turns to noise before
    # its mean has found a use is switched off for good.
    "hidden units": Schedule(Rate(0.01, 0.03, travel=40), Rate(0, 0.1, travel=12), level_by=0.85),
    # A triangle has many entries to shake, and gets no local reparameterisation.
    "full": Schedule(Rate(0.03), Rate(0.005), samples=4),
    # It starts at the Laplace approximation, with little left to learn.
    "kronecker": Schedule(Rate(0.03), Rate(0.005), epochs=4),
    # A small model affords large batches and many draws. These settings are for one round.
    "small diagonal": Schedule(Rate(0.05), Rate(0.04), 10, 200, 16 * BATCH_SIZE, samples=64),
    "small full": Schedule(Rate(0.05), Rate(0.02), 10, 200, 16 * BATCH_SIZE, samples=64),
    # It starts near its optimum. Adam would shrink an effect that most minibatches do not read.
    "groups": Schedule(Rate(0.05), Rate(0.04), 10, 300, 2**20, samples=4),
    # An encoder and a decoder learn each other's code, which takes many small steps. The variances
    # stop short, as in Nguyen et al. (2018): at their optimum the noise switches most units off.
    "autoencoder": Schedule(Rate(0.001), Rate(0, 0.1, travel=1), 30, 1000, 128, level_by=0.85),
    "small autoencoder": Schedule(Rate(0.02), Rate(0.02, 0.1, travel=25), 30, 1000, samples=4),
    # Pyro's own ELBOs step in the parameters' own units, with noisier gradients.
    "own guide": Schedule(Rate(0.02), Rate(0.02), least_steps=1500),
    "reference": Schedule(Rate(0.02), Rate(0.04), least_steps=1500),
}


def adjusted(schedule: Schedule, *, regression: bool, fresh: bool, scaled: bool) -> Schedule:
    """A large model's schedule, amended for its data and its start."""
    if regression:  # fitting a curve takes more steps than separating classes
        schedule = replace(schedule, least_steps=2000)
    if fresh:  # fresh means must travel all the way to the prior's
        return replace(schedule, epochs=100, lr=Rate(0.02, 0.05, travel=20))
    if not scaled:  # steps in the parameters' own units must not shake the settled ones
        return replace(schedule, lr=Rate(0.005))
    return schedule
