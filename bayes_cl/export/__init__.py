"""A learner, or a run's history, as the installed ArviZ's own data type.

It reads any `snapshots.LearnerLike`, and so `Learner.to_arviz` can be built on it.
"""

from bayes_cl.export.groups import to_arviz

__all__ = ["to_arviz"]
