"""A learner in one safetensors file: its encoding, and the fingerprint of its model."""

from bayes_cl.continual.checkpoints.file import VERSION, load, save

__all__ = ["VERSION", "load", "save"]
