"""Steps that the Gaussian schemes share."""

from collections.abc import Sequence

from torch import Tensor

from bayes_cl.engines.target import Target
from bayes_cl.errors import Doubt
from bayes_cl.models import Model
from bayes_cl.posteriors import Block, Diagonal, Full, Gaussian, Kronecker, Sites
from bayes_cl.task import Task

COVARIANCES = ("diagonal", "kronecker", "full")


def sharpened(
    target: Target, point: Sites, structure: str, weight: float = 1.0, added: Tensor | None = None
) -> tuple[Gaussian, float]:
    """N(point, (prior precision + weight · curvature + added)⁻¹), and its relative jitter."""
    prior = target.prior
    layout = target.layout
    point = {name: point[name] for name in layout}
    flat = layout.flatten(point)
    if structure == "full":
        matrix = target.weighted(weight).precision(flat)
        precision, jitter = Full(matrix if added is None else matrix + added).repaired()
        return Gaussian.from_flat(layout, flat, precision), jitter
    curvature = target.terms.row_curvature(flat, structure)
    diagonal = target.prior_diagonal(flat)
    diagonals = layout.unflatten(
        diagonal if added is None else diagonal + added.diagonal().to(flat)
    )
    blocks = []
    jitter = 0.0
    for sites, term in curvature:
        if isinstance(term, Kronecker):
            blocks.append(Block(sites, prior.layer_precision(sites).merged(term.scaled(weight))))
            continue
        for site, values in layout.only(sites).unflatten(weight * term.diagonal().to(flat)).items():
            total = (diagonals[site] + values).flatten()
            if (total <= 0).any():  # not at a maximum: keep the curvature's size, and report it
                total = total.abs().clamp_min(1e-12)
                jitter = 2.0
            blocks.append(Block((site,), Diagonal(total)))
    return Gaussian(point, tuple(blocks)), jitter


def hierarchy_warnings(model: Model, tasks: Sequence[Task], structure: str) -> tuple[str, ...]:
    """A diagonal posterior has no link through which later data could reach a hyperparameter."""
    return tuple(
        Doubt(
            f"a diagonal covariance cuts {site!r} loose from its hyperparameter "
            f"{', '.join(parents)}: what later tasks teach about the first cannot reach the "
            'second; use covariance="full", or SMC',
            "diagonal hierarchy",
            site,
        )
        for site, parents in model.schema(tasks).parents.items()
        if structure == "diagonal"
    )


def default_structure(target: Target, otherwise: str) -> str:
    """Full for a small model, or what an earlier task chose, so that it never changes midway."""
    if target.prior.structure != "diagonal":
        return target.prior.structure
    return "full" if target.model.is_small(target.tasks) else otherwise
