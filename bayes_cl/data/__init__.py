"""Streams of tasks, each with its test rows.

`scenarios` splits or permutes a data set, such as those of `images`; `tables` reads a user's own.
"""

from bayes_cl.data.named import (
    load,
    permuted_digits,
    permuted_fashion,
    permuted_mnist,
    split_digits,
    split_fashion,
    split_mnist,
)
from bayes_cl.data.scenarios import permuted, split
from bayes_cl.data.stream import Stream
from bayes_cl.data.tables import TableStream, table

__all__ = [
    "Stream",
    "TableStream",
    "load",
    "permuted",
    "permuted_digits",
    "permuted_fashion",
    "permuted_mnist",
    "split",
    "split_digits",
    "split_fashion",
    "split_mnist",
    "table",
]
