"""Which rows to keep: some of each task, or a few weighted ones that stand for them all."""

from bayes_cl.pasts.coresets.selection import Coreset, Custom, KCenter, Random, Reservoir
from bayes_cl.pasts.coresets.weighted import Weighted

__all__ = ["Coreset", "Custom", "KCenter", "Random", "Reservoir", "Weighted"]
