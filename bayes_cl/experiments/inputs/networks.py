"""The usual network for a stream."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from bayes_cl.data import Stream
from bayes_cl.errors import InputError, require_count
from bayes_cl.memory import require_memory
from bayes_cl.models.networks import likelihoods
from bayes_cl.models.networks.heads import MultiHead
from bayes_cl.models.networks.module import ModuleModel, from_module
from bayes_cl.models.networks.priors import Scale, require_scale
from bayes_cl.randomness import derive_seed, seeded


@dataclass(frozen=True)
class Network:
    """A ReLU network sized to a stream, with a head for each task if the scenario reveals it.

    Attributes:
        hidden: the hidden layers' widths; none makes a linear model. By default 200 for split
            MNIST, Fashion-MNIST and notMNIST, 100 and 100 for permuted ones, and else 50.
        prior_scale: as in `from_module`.
    """

    hidden: Sequence[int] | None = None
    prior_scale: Scale = None

    def __post_init__(self) -> None:
        for width in self.hidden or ():
            require_count(hidden=width)
        require_scale(self.prior_scale)

    def widths(self, stream: Stream) -> list[int]:
        if self.hidden is not None:
            return list(self.hidden)
        if stream.name.endswith(("-mnist", "-fashion", "-notmnist")):
            return [100, 100] if stream.name.startswith("permuted") else [200]
        return [50]

    def build(self, stream: Stream, seed: int = 0, device: str = "cpu") -> ModuleModel:
        """The model, with first weights that depend on `seed` alone."""
        sizes = [math.prod(stream.input_shape), *self.widths(stream)]
        outputs = {task.head: task.outputs for task in stream}

        shapes = itertools.pairwise([*sizes, sum(outputs.values())])
        weights = sum(before * after for before, after in shapes)
        require_memory(f"a network of {weights:,} weights", 4 * weights, "use narrower layers")

        def make_head(head: int | str | None) -> nn.Module:
            with seeded(derive_seed(seed, "head", head)):
                return nn.Linear(sizes[-1], outputs[head]).to(device)

        with seeded(derive_seed(seed, "body")):
            layers = [
                part for pair in itertools.pairwise(sizes) for part in (nn.Linear(*pair), nn.ReLU())
            ]
        body = nn.Sequential(*[nn.Flatten()] * (len(stream.input_shape) > 1), *layers)
        module = body.append(make_head(None)) if None in outputs else MultiHead(body, make_head)
        return as_model(module, stream, self.prior_scale, device)


def as_model(module: nn.Module, stream: Stream, prior_scale: Scale, device: str) -> ModuleModel:
    """The module under the usual likelihood: categorical, or Gaussian with inferred noise."""
    likelihood = (
        likelihoods.Categorical() if stream.kind == "classification" else likelihoods.Gaussian()
    )
    return from_module(module.to(device), likelihood, prior_scale)


def require_device(device: str) -> None:
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"device {device!r} cannot be used here: {str(error).splitlines()[0]}"
        ) from None
