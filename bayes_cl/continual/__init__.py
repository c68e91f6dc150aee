"""The loop over tasks: the learner, its coreset and its checkpoints."""

from bayes_cl.continual.learner import Learner
from bayes_cl.continual.step import advance

__all__ = ["Learner", "advance"]
