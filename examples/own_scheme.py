"""Does it matter how far each weight may move, or is any anchor to the last weights enough?

`Anchor` pulls every weight back equally hard. Laplace pulls each by its curvature. On the command
line:

    bayes-cl compare --scenario domain --schemes finetune examples/own_scheme.py:Anchor:precision=30
    laplace
"""

from dataclasses import dataclass

import torch

import bayes_cl as bcl


@dataclass(frozen=True)
class Anchor:
    """q_t = N(the target's mode, I / precision), whatever the data say about each weight."""

    precision: float = 10.0

    def update(self, model, prior, tasks, seed):
        mode = bcl.Laplace(covariance="diagonal").update(model, prior, tasks, seed)[0].mean
        precision = {name: torch.tensor(self.precision) for name in mode}
        info = bcl.Info("the mode, with a fixed precision", prediction="mean", note="not Bayes")
        return bcl.posteriors.Gaussian.from_diagonal(mode, precision), info


if __name__ == "__main__":
    stream = bcl.data.split_digits(scenario="domain")
    print(bcl.compare(stream, ["finetune", Anchor(10), Anchor(100), "laplace"], seeds=1))
