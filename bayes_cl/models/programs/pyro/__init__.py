"""A Pyro program as a model."""
