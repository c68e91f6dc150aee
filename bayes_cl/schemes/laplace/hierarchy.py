"""Which sites are group effects, and how their prior stays whole from task to task."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from bayes_cl.engines.target import Target
from bayes_cl.models import Model
from bayes_cl.models.density.quadratic import Quadratic
from bayes_cl.schemes.laplace.marginal import volume
from bayes_cl.task import Task


def group_effects(model: Model, tasks: Sequence[Task]) -> list[str]:
    """The sites that lie along a plate, or whose prior depends on other sites."""
    plates = {} if model.is_neural else model.schema(tasks).plates
    parents = model.schema(tasks).parents
    return [name for name in model.layout(tasks) if plates.get(name) or name in parents]


def linked(target: Target, effects: Sequence[str]) -> Target:
    """The target in which the carried Gaussian has p(u | φ) itself back, in place of its expansion.

        q(φ, u) · p(u | φ) / exp(the quadratic that stands for log p(u | φ) + V(φ) in q)

    In a Gaussian the spread of u cannot depend on φ, so later rows about an old group would teach
    nothing about the groups' scale. The quotient leaves the mode and curvature of φ's marginal as
    they are in q, until there are new rows. u is the carried `effects` that have parents.
    """
    parents = target.model.schema(target.tasks).parents
    children = [name for name in effects if name in parents and name not in target.new]
    if not children or target.prior.structure != "full":
        return target
    centre = target.initial()
    shares = dict.fromkeys(children, 1.0)
    priors = replace(target.terms, shares=shares, with_rows=False)
    link = Quadratic(centre.double(), *priors.expand(centre))
    whole = target.tilted(link.scaled(-1), shares)
    slope, curvature = volume(whole.without_rows(), children, centre)
    log_volume = Quadratic(link.centre, 0 * link.level, slope, curvature)
    # What is left of q must be concave in u, as it is after Laplace's own updates.
    places = target.layout.positions(children)
    carried = target.prior.dense_precision(target.layout).to(curvature)
    left = (1.001 * carried - link.curvature)[places][:, places]  # zero for an unseen group
    if torch.linalg.cholesky_ex(left).info:
        return target
    return whole.tilted(log_volume.scaled(-1), {})
