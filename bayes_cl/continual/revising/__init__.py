"""Changing what a learner has seen: `retraction` and `merging`.

Kept rows are fitted again. A carried Gaussian is multiplied by the updates' `factors`.
"""
