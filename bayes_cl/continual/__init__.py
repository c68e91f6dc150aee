"""The loop over tasks: the learner, its checks, its history and its checkpoints."""

from bayes_cl.continual.learner import Learner, merge

__all__ = ["Learner", "merge"]
