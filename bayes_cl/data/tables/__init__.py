"""A user's table as tasks: its file, what its cells mean, its columns, tasks and scaling."""

from bayes_cl.data.tables.stream import TableStream, table

__all__ = ["TableStream", "table"]
