"""Gaussian guides in three structures, each one Pyro distribution over a flattened block of sites.

Few large sites keep Pyro's overhead small. Every parameter is an offset from a starting Gaussian,
in units in which the problem is well scaled, so all begin at zero.
"""

from bayes_cl.engines.svi.guides.correlated import FullRank, MatrixNormal
from bayes_cl.engines.svi.guides.factor import Factor
from bayes_cl.engines.svi.guides.mean_field import MeanField
from bayes_cl.posteriors import Diagonal, Full, Gaussian


def factors(prior: Gaussian, start: Gaussian, metric: Gaussian, draws: int) -> list[Factor]:
    """A factor for each Kronecker or full block of the start, and one for all its diagonal ones."""
    diagonal = [
        site
        for sites, precision in start.blocks
        if isinstance(precision, Diagonal)
        for site in sites
    ]
    result: list[Factor] = []
    if diagonal:
        result.append(MeanField(prior, start.split(diagonal)[0], metric, draws))
    for layout, loc, precision in start.parts():
        if not isinstance(precision, Diagonal):
            kind = FullRank if isinstance(precision, Full) else MatrixNormal
            result.append(kind(prior, Gaussian.from_flat(layout, loc, precision), metric, draws))
    return result
