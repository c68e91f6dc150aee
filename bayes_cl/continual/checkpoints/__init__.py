"""A learner in one safetensors file: its encoding, and the fingerprint of its model."""

from bayes_cl.continual.checkpoints.file import VERSION, load, load_value, save, save_value

__all__ = ["VERSION", "load", "load_value", "save", "save_value"]
