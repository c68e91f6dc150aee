"""A NumPyro program whose `scan` passes a state from row to row, which a filter integrates out.

`steps` takes the step out of the program, `survey` chooses among `filters`, and `passes` runs one.
"""
