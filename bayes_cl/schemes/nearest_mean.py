"""The nearest class mean, as the weights of a linear layer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from bayes_cl.errors import InputError
from bayes_cl.models import Model
from bayes_cl.models.networks.curvature import Sensitivity
from bayes_cl.pasts.carried import discounted
from bayes_cl.posteriors import Gaussian, Posterior
from bayes_cl.schemes.base import Info, Traits
from bayes_cl.task import Task

_NEVER = -1e9  # the logit of a class that has had no row


@dataclass(frozen=True)
class NearestMean:
    """Predict the class whose mean features μₖ are nearest (Mensink et al., 2013).

        logitₖ = μₖ·a − ½‖μₖ‖²

    It takes a last layer alone, stores no rows, and does not depend on their order. The logits
    assume features of unit variance, so they rank the classes but are not calibrated.
    """

    traits = Traits(takes_weights=False, aims_at_posterior=False, row_latents=None)

    @torch.no_grad()
    def update(
        self, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int
    ) -> tuple[Gaussian, Info]:
        network = model.require_network("NearestMean")
        posterior = discounted(network, prior, tasks, 1.0)
        loc, precision = dict(posterior.loc), posterior.precision_diagonal()
        for task in tasks:
            anatomy = network.anatomy([task])
            bias = anatomy.layers[0].bias if anatomy.lone_readout else None
            if bias is None or not network.likelihood.softmax or task.peek(1).y.dim() > 1:
                raise InputError(
                    "NearestMean needs Categorical() with one label a row, and one Bayesian layer "
                    'that has a bias; use select="last" on fixed features'
                )
            [layer] = anatomy.layers
            # As in a mean's posterior, the bias's precision is the prior's plus the class's rows.
            declared = network.gaussian_prior([task]).precision_diagonal()[bias]
            counts = (precision[bias].double() - declared).round()
            sums = counts[:, None] * loc[layer.weight]
            for rows in task.batches(network.chunk_size(1)):
                features = Sensitivity(network, loc, rows).inputs[layer][:, 0, :-1]
                sums.index_add_(0, rows.y, features.double())
                counts += rows.y.bincount(minlength=len(counts))
            means = (sums / counts.clamp_min(1)[:, None]).to(declared)
            loc |= {
                layer.weight: means,
                bias: (-means.square().sum(1) / 2).where(counts > 0, _NEVER),
            }
            precision |= {bias: (declared + counts).to(declared)}
        return Gaussian.from_diagonal(loc, precision), Info("each class's mean features", "mean")
