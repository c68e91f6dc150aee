"""Stochastic variational inference: a Gaussian guide fitted to a prior and some rows.

`reference` defines the fit, and `fit_guide` picks the quickest path to the same optimum.
"""

from collections.abc import Sequence

from bayes_cl.engines.svi.plan import Fit, Plan
from bayes_cl.engines.svi.problems import ChainProblem, LocalProblem, Problem, ProgramProblem
from bayes_cl.models import Model
from bayes_cl.posteriors import Gaussian
from bayes_cl.task import Task


def fit_guide(
    model: Model, prior: Gaussian, tasks: Sequence[Task], start: Gaussian, plan: Plan
) -> Fit:
    """SVI from `start`, in its structure."""
    if model.is_compiled:
        from bayes_cl.engines.svi import compiled  # loads JAX

        return compiled.fit(model, prior, tasks, start, plan)
    network = model.network
    if not plan.local:
        return Problem(model, prior, tasks, start, plan).fit()
    if not network:
        return ProgramProblem(model, prior, tasks, start, plan).fit()
    diagonal = all(gaussian.structure == "diagonal" for gaussian in (prior, start, plan.metric))
    plain = diagonal and model.anatomy(tasks).chains and not network.likelihood.sites
    kind = ChainProblem if plain else LocalProblem
    return kind(network, prior, tasks, start, plan).fit()
