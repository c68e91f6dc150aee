"""Continuous latents of single rows, which are inferred with their task and then dropped.

`rows` has their density, `factors` fits a Gaussian to each, and `integration` integrates them out.
"""
