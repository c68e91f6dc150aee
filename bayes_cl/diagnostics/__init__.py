"""How good belief is: metrics, the audit, pruning and OWM's subspaces.

`plots` gathers their figures, and `display` holds what figures and pages are made of.
"""
