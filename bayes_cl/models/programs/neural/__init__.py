"""Pyro programs with an amortised guide, or with modules that are Bayesian or point estimates.

The user's modules are never changed: torch's functions are handed other values in their place.
"""
