"""Stochastic variational inference: a Gaussian guide fitted to a prior and some rows."""

from collections.abc import Sequence

from torch import Tensor

from bayes_cl.engines.svi import problems
from bayes_cl.engines.svi.plan import Plan
from bayes_cl.models import Model
from bayes_cl.posteriors import Gaussian
from bayes_cl.task import Task


def fit_guide(
    model: Model, prior: Gaussian, tasks: Sequence[Task], start: Gaussian, plan: Plan
) -> tuple[Gaussian, Tensor]:
    """SVI from `start`, in its structure. Returns the guide and each step's negative ELBO."""
    if model.jax is not None:
        from bayes_cl.engines.svi import compiled  # loads JAX

        return compiled.fit(model.jax, prior, tasks, start, plan)
    if not plan.local:
        return problems.Problem(model, prior, tasks, start, plan).fit()
    diagonal = all(gaussian.structure == "diagonal" for gaussian in (prior, start, plan.metric))
    plain = diagonal and not model.infers_noise and all(map(model.chain, tasks))  # type: ignore[attr-defined]
    kind = problems.ChainProblem if plain else problems.LocalProblem
    return kind(model, prior, tasks, start, plan).fit()
