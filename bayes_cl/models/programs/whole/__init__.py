"""A program on all its rows at once, for when they depend on each other.

The arrays are constants of one task, so nothing is padded, cut or permuted, and no site is local.
"""
