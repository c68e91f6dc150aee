"""A step before the program is run: labels become indices, and plates get their sizes.

`plates` finds what each column indexes, by the experiments of `probe`. `entries` then numbers the
labels of each batch.
"""
