"""Each hidden unit's statistics, from the marginals of its weights.

    kl = mean over the unit's incoming weights and bias of  KL[ N(μ, σ²) ‖ N(μ₀, σ₀²) ]

Against an independent prior, their sum is the joint KL of a mean-field posterior, and a lower bound
on any other's.

A unit is active if kl > threshold and some outgoing weight has |μ|/σ ≥ snr. The first test alone is
not enough: a fit can also be rid of a ReLU by moving its incoming means just far enough down that
it never fires.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from bayes_cl.continual import Learner
from bayes_cl.errors import InputError
from bayes_cl.export.wiring import Hidden
from bayes_cl.models.base import NetworkModel
from bayes_cl.models.networks.layers import Layer, Operation
from bayes_cl.posteriors import Gaussian, Sites
from bayes_cl.task import Head, Task

# A task uses an active unit that contributes at least this share of what the layer's largest does.
USED = 0.1


class Marginals(NamedTuple):
    mean: Sites
    variance: Sites

    @classmethod
    def of(cls, gaussian: Gaussian) -> Marginals:
        return cls(gaussian.mean, gaussian.variance)

    def incoming(self, hidden: Hidden) -> tuple[Tensor, Tensor]:
        """Means and variances as (units, weights and bias)."""
        mean, variance = (
            torch.cat([part[s].reshape(hidden.size, -1) for s in hidden.layer.sites], 1)
            for part in self
        )
        return mean.double().cpu(), variance.double().cpu()

    def outgoing(self, hidden: Hidden, readers: Sequence[Layer]) -> tuple[Tensor, Tensor]:
        """Means and variances as (units, weights into these readers)."""
        mean, variance = (
            torch.cat(
                [torch.zeros(hidden.size, 0)]
                + [
                    hidden.by_unit(part[reader.weight]).transpose(0, 1).flatten(1).cpu()
                    for reader in readers
                ],
                1,
            )
            for part in self
        )
        return mean.double(), variance.double()


def gaussian_of(learner: Learner, head: Head) -> Gaussian:
    posterior = learner.posterior_for(head)
    if not isinstance(posterior, Gaussian):
        raise InputError(
            "pruning needs a Gaussian posterior, and "
            f"{type(learner.scheme).__name__} does not give one"
        )
    return posterior


def unit_table(
    model: NetworkModel,
    layers: Sequence[Hidden],
    snapshots: Mapping[int, Learner],
    held_out: Sequence[Task],
    threshold: float,
    snr: float,
) -> pd.DataFrame:
    """A row for each snapshot, layer and unit; `UnitUsage` describes the columns."""
    last = snapshots[max(snapshots)]
    prior = previous = Marginals.of(
        model.gaussian_prior([last.template(head) for head in last.heads])
    )
    recruiters = {hidden: np.full(hidden.size, -1) for hidden in layers}
    frames = []
    for task, learner in snapshots.items():
        head = learner.heads[-1]
        known = Marginals.of(gaussian_of(learner, head))
        now = Marginals(prior.mean | known.mean, prior.variance | known.variance)
        for hidden in layers:
            mean, variance = now.incoming(hidden)
            kl = _divergence(mean, variance, *prior.incoming(hidden))
            out_mean, out_variance = now.outgoing(
                hidden, [r for r in hidden.readers if r.weight in known.mean]
            )
            own = [reader for reader in hidden.readers if reader.weight in model.weights(head)]
            if held_out and own:
                effects = _effects(model, hidden, now.mean, held_out[task])
            else:
                effects = now.outgoing(hidden, own)[0].norm(dim=1)
            contribution = (effects / effects.max().clamp_min(1e-300)).numpy()
            # The padding makes it 0 before any reader exists.
            signal = F.pad(out_mean.abs() / out_variance.sqrt(), (0, 1)).amax(1)
            active = ((kl > threshold) & (signal >= snr)).numpy()
            recruiters[hidden] = np.where(
                active, np.where(recruiters[hidden] < 0, task, recruiters[hidden]), -1
            )
            follows = task == 0 or task - 1 in snapshots
            columns = {
                "layer": hidden.name,
                "after_task": task,
                "unit": np.arange(hidden.size),
                "kl": kl.numpy(),
                "kl_previous": _divergence(mean, variance, *previous.incoming(hidden)).numpy()
                if follows
                else np.nan,
                "snr": (mean.square().sum(1) / variance.sum(1)).sqrt().numpy(),
                "outgoing_mass": (out_mean.square() + out_variance).sum(1).numpy(),
                "outgoing_snr": signal.numpy(),
                "contribution": contribution,
                "active": active,
                "used": active & (contribution >= USED),
                "recruited_by": pd.Series(recruiters[hidden], dtype="Int64").where(active),
            }
            frames.append(pd.DataFrame(columns))
        previous = now
    return pd.concat(frames, ignore_index=True)


def _divergence(
    mean: Tensor, variance: Tensor, other_mean: Tensor, other_variance: Tensor
) -> Tensor:
    ratio = variance / other_variance
    return (ratio - 1 - ratio.log() + (mean - other_mean).square() / other_variance).mean(1) / 2


def _effects(model: NetworkModel, hidden: Hidden, mean: Sites, task: Task) -> Tensor:
    """√(Σₖ Var over rows of ∂fₖ/∂g), for the network f at its mean and a gate g = 1 on the unit.

    In the last hidden layer this is the sd of the unit's output times the norm of its outgoing
    weights.
    """

    def gated(
        gate: Tensor,
        reader: Layer,
        operation: Operation,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        shape = [len(x)] + [1] * (x.dim() - 1)
        shape[1 if reader.convolution else -1] = weight.shape[1]
        return operation(
            x * gate.repeat_interleave(weight.shape[1] // hidden.size, 1).view(shape), weight, bias
        )

    sums: Tensor = torch.zeros(())
    for batch in task.batches(model.chunk_size(1)):
        gate = mean[hidden.layer.weight].new_ones(len(batch), hidden.size, requires_grad=True)
        hooks = {reader.weight: partial(gated, gate, reader) for reader in hidden.readers}
        with torch.enable_grad():
            totals = model.forward(mean, batch.inputs, batch.head, hooks).sum(0)
            slopes = torch.stack(
                [torch.autograd.grad(total, gate, retain_graph=True)[0] for total in totals]
            ).double()
        sums = sums + torch.stack([slopes.mean(1), slopes.square().mean(1)]).cpu() * len(
            batch
        ) / len(task)
    return (sums[1] - sums[0].square()).clamp_min(0).sum(0).sqrt()
