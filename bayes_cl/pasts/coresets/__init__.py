"""Which rows to keep: some of each task, weighted ones that stand for all, or only moments."""

from bayes_cl.pasts.coresets.moments import Moments
from bayes_cl.pasts.coresets.selection import Coreset, Custom, KCenter, Random, Reservoir
from bayes_cl.pasts.coresets.weighted import Weighted

__all__ = ["Coreset", "Custom", "KCenter", "Moments", "Random", "Reservoir", "Weighted"]
