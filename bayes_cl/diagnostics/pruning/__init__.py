"""Which hidden units a Gaussian posterior has switched off, and which task uses the others.

`analysis` measures `units` and their `ablation`; `plots` and `report` show its `result`.
"""

from bayes_cl.diagnostics.pruning.analysis import Pruning, pruning

__all__ = ["Pruning", "pruning"]
