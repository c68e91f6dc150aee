"""What an engine must do for a program. Tensors go in and come out, whichever engine it is."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from bayes_cl.models.programs.call import Call
from bayes_cl.models.programs.evaluation import Evaluation, Report, Sketch
from bayes_cl.models.programs.termwise import Termwise
from bayes_cl.posteriors import Sites
from bayes_cl.task import Rows, Task

Read = Callable[[Evaluation], Any]


class Runner(Protocol):
    """Runs programs in one dtype."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def compiles(self) -> bool:
        """Whether each new shape costs a compilation, so that plates that grow are padded."""

    def room_for(self, rows: int) -> int:
        """A number of rows, at least this many, that costs the least to run on."""

    def sketch(self, call: Call, rows: Rows) -> Sketch: ...

    def report(self, call: Call, point: Sites, rows: Rows, strict: bool = False) -> Report:
        """On exactly these rows.

        If `strict`, it raises `IndexError` for any index that is out of range, as a negative one
        is that is made from the data.
        """

    def admits(self, read: Read, call: Call, point: Sites, rows: Rows) -> bool:
        """Whether `read` is true, and a strict `report` would not raise. It may raise too."""

    def provenance(self, read: Read, call: Call, point: Sites, rows: Rows) -> Any:
        """`read`, with each array replaced by the rows and the "=sites" that it is made from."""

    def whole_dtypes(self, read: Read, call: Call, rows: Rows) -> dict[str, torch.dtype]:
        """The rows that `read` cannot take as floats: long as indices, and bool as masks."""

    def largest(self, read: Read, call: Call, point: Sites, rows: Rows) -> int:
        """The most numbers in any one array on the way to `read`."""

    def each(self, read: Read, call: Call, theta: Sites, rows: Rows, count: int) -> Any:
        """`read` for each of `count` draws, stacked. It may have run on more rows, after these."""

    def densities(self, read: Read, call: Call, theta: Sites, rows: Rows) -> Tensor:
        """(S, terms): as `each`, but drawing nothing. Torch's are differentiable in `theta`."""

    def termwise(self, call: Call, rows: Rows) -> Termwise: ...


def at_point(runner: Runner, read: Read, call: Call, point: Sites, task: Task) -> Any:
    """`read` of one run, on the task's first row."""
    theta = {name: value[None] for name, value in point.items()}
    with torch.no_grad():
        found = runner.each(read, call, theta, task[:1].rows, 1)
    return tree_map(lambda values: values[0], found)
