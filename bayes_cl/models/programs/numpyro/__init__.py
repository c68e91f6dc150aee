"""A NumPyro program as a model. Importing this loads JAX."""
