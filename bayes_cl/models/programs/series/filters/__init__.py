"""The filters: each has a belief about the carry, given the parameters and the rows so far.

`base` has the carry itself, `forward` a discrete state, and `kalman` and `grid` Gaussian steps.
"""
