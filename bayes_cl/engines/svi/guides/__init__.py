"""Gaussian guides in three structures. Each is one Pyro distribution over a block of sites, flattened.

Few large sites keep Pyro's overhead small. Every parameter is an offset from a starting Gaussian, in units
in which the problem is well scaled, so all begin at zero.
"""

from bayes_cl.engines.svi.guides.correlated import FullRank, MatrixNormal
from bayes_cl.engines.svi.guides.factor import Factor
from bayes_cl.engines.svi.guides.mean_field import MeanField
from bayes_cl.posteriors import Diagonal, Full, Gaussian


def factors(prior: Gaussian, start: Gaussian, metric: Gaussian, draws: int) -> list[Factor]:
    """A factor for each of the start's Kronecker or full blocks, and one for all its diagonal blocks."""
    diagonal = [
        site
        for sites, precision in start.blocks
        if isinstance(precision, Diagonal)
        for site in sites
    ]
    result: list[Factor] = (
        [MeanField(prior, start.split(diagonal)[0], metric, draws)] if diagonal else []
    )
    for layout, loc, precision in start.parts():
        if not isinstance(precision, Diagonal):
            kind = FullRank if isinstance(precision, Full) else MatrixNormal
            result.append(kind(prior, Gaussian.from_flat(layout, loc, precision), metric, draws))
    return result
