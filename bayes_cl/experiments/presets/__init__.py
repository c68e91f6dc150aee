"""The experiments of `bayes-cl reproduce`, a file for each family.

No setting was chosen on test rows. For each experiment with tuned rows, `searches/` keeps the
summary.csv of `bayes-cl reproduce NAME --search`.
"""

from bayes_cl.experiments.presets import banking, context, generative, owm, pruning, scenarios, vcl
from bayes_cl.experiments.presets.preset import Claim, Preset

PRESETS = vcl.PRESETS | scenarios.PRESETS | owm.PRESETS | context.PRESETS | banking.PRESETS
PRESETS |= generative.PRESETS | pruning.PRESETS

__all__ = ["PRESETS", "Claim", "Preset"]
