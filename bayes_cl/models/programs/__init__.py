"""Probabilistic programs as models.

What Pyro and NumPyro share is here; `pyro` and `numpyro` hold only what differs.
"""
