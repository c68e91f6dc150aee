"""An amortised guide q(z | row): its draws, its ELBO, and what it must be like."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributions import Normal, kl_divergence

from bayes_cl.errors import InputError
from bayes_cl.models.programs.call import Signature
from bayes_cl.models.programs.evaluation import Evaluation
from bayes_cl.models.programs.neural.run import GuideRun
from bayes_cl.models.programs.run import Run
from bayes_cl.posteriors import Sites


@dataclass(frozen=True)
class Guide:
    """Each method reads the model's `Evaluation`, and runs the guide on the same rows."""

    signature: Signature
    kind: type[GuideRun]

    def run(self, model: Evaluation) -> GuideRun:
        return self.kind(replace(model.call, signature=self.signature), model.point, model.rows)

    def propose(self, model: Evaluation) -> tuple[Sites, Tensor]:
        """A draw of the local sites, and log q (N,) there."""
        run = self.run(model)
        return _values(run), _log_density(run)

    def elbo(self, model: Evaluation) -> Tensor:
        """(N,): E_q log p(row, z | θ) − E_q log q(z | row), by one draw of z."""
        run = self.run(model)
        guided = at_draw(model, run)
        (name, own), *others = run.local.items()
        prior = guided.first.local[name]
        both_normal = isinstance(own.fn, Normal) and isinstance(prior.fn, Normal)
        if others or model.call.discrete or not both_normal:
            return guided.log_likelihood() - _log_density(run)
        # A lone Normal has its KL in closed form, which spares the gradient that noise.
        divergence = kl_divergence(own.fn, prior.fn).expand(own.shape)
        observed = (guided.first.observed[site] for site in model.call.given)
        terms = [-divergence, *map(guided.first.log_prob, observed)]
        return torch.stack([term.reshape(run.count, -1).sum(1) for term in terms]).sum(0)

    def require_suitable(self, model: Evaluation) -> None:
        run = self.run(model)
        if not model.call.local:
            raise InputError("guide= is for the latents of each row, and the model has none")
        for name, _ in model.call.local:
            if name not in run.local:
                raise InputError(f"the guide does not sample {name!r}, a latent for each row")
            expected = model.first.local[name]
            value = run.local[name].value
            if value.shape != expected.value_shape:
                raise InputError(
                    f"site {name!r} has shape {tuple(value.shape)} in the guide, "
                    f"and {expected.value_shape} in the model"
                )
            if not expected.fn.support.check(value).all():
                raise InputError(
                    f"the guide draws {name!r} outside its support in the model, "
                    f"{expected.fn.support}"
                )


def at_draw(model: Evaluation, guide: Run) -> Evaluation:
    """The model with its local sites at the guide's draw."""
    call = replace(model.call, guided=True)
    return replace(model, call=call, point=model.point | _values(guide))


def _values(run: Run) -> Sites:
    return {name: site.value for name, site in run.local.items()}


def _log_density(run: Run) -> Tensor:
    return torch.stack([run.log_local(site) for site in run.local.values()]).sum(0)
