"""The reports of comparisons and audits: one HTML file each, which opens offline.

They are made of the blocks in `diagnostics.display.page`.
"""

from bayes_cl.experiments.report.comparison import write_comparison

__all__ = ["write_comparison"]
