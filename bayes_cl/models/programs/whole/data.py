"""All the rows so far as one task, and a batch appended to them.

Such a task has one made-up row, whose log-likelihood is that of all the real ones. Those are among
its constants, so its template holds them too: nothing less shows the shapes of its sites.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_cl.arguments import same_axes
from bayes_cl.errors import InputError
from bayes_cl.models.programs.call import ALL
from bayes_cl.task import Constants, Roles, Rows, Task


class Data(NamedTuple):
    """A program's arguments. `arrays` grow along their first axes, and may differ in length."""

    arrays: Rows
    constants: dict[str, Any]
    roles: Roles

    @classmethod
    def of(cls, task: Task) -> Data:
        arrays = {name: task.constants[ALL + name] for name in task.rows}
        others = {name: one for name, one in task.constants.items() if not name.startswith(ALL)}
        return cls(arrays, others, task.roles)

    def task(self) -> Task:
        rows = {name: one.new_zeros(1, *one.shape[1:]) for name, one in self.arrays.items()}
        whole = {ALL + name: values for name, values in self.arrays.items()}
        roles = replace(self.roles, seen=sum(self.sets))
        return Task(rows=rows, roles=roles, constants=self.constants | whole)

    @property
    def sets(self) -> dict[int, list[str]]:
        """The arrays of each length."""
        lengths = {name: len(values) for name, values in self.arrays.items()}
        return {
            size: [name for name in lengths if lengths[name] == size] for size in lengths.values()
        }

    def with_arrays(self, arrays: Rows) -> Data:
        return self._replace(arrays=self.arrays | arrays)

    def with_constants(self, constants: Mapping[str, Any]) -> Data:
        return self._replace(constants={**self.constants, **constants})

    def with_roles(self, **changes: Any) -> Data:
        return self._replace(roles=replace(self.roles, **changes))

    def followed_by(self, batch: Rows) -> Data:
        """With the counts of rows in step."""
        arrays = {name: _joined(name, values, batch[name]) for name, values in self.arrays.items()}
        counts = {
            name: self.constants[name] + self.added(name, batch) for name in self.roles.counts
        }
        return self._replace(arrays=arrays).with_constants(counts)

    def added(self, count: str, batch: Rows) -> int:
        """How many rows the batch has, of those that this argument counts."""
        found = {len(batch[name]) for name in self.sets[self.constants[count]]}
        if len(found) > 1:
            raise InputError(f"{count} counts the rows, but those of this batch differ in length")
        return found.pop()


def placeholders(values: Tensor, count: int, other: bool = False) -> Tensor:
    """Rows for outcomes that are yet to come: the least one so far, or else the greatest."""
    sums = values.reshape(len(values), -1).double().sum(1)
    if not sums.isfinite().any():
        return values.new_full((count, *values.shape[1:]), other)
    least, greatest = (values[(sign * sums).nan_to_num(torch.inf).argmin()] for sign in (1, -1))
    if least.equal(greatest):
        greatest = (least == 0).to(least)
    return (greatest if other else least).expand(count, *least.shape)


def changed(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """The constants that differ. An array that has been cast since is the same."""

    def same(old: Any, new: Any) -> bool:
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            return old.equal(new.to(old) if old.is_floating_point() else new.to(old.device))
        numbers = isinstance(old, int | float) and isinstance(new, int | float)
        return old == new if numbers else Constants({"": old}).key == Constants({"": new}).key

    return [name for name in given if name not in earlier or not same(earlier[name], given[name])]


def has_grown(old: Any, new: Any) -> bool:
    """As the size of a plate does, or data about its groups."""
    if isinstance(old, Tensor) and isinstance(new, Tensor) and old.dim() == new.dim():
        return not changed({"": old}, {"": new[tuple(map(slice, old.shape))]})
    return type(old) is int and type(new) is int and new > old


def require_unambiguous(
    earlier: Data, batch: Rows, constants: Mapping[str, Any], declared: Collection[str]
) -> None:
    """Refuse a batch that might as well hold constants where rows were taken, or the reverse."""
    for size, names in earlier.sets.items():
        fresh = changed(earlier.arrays, {name: batch[name] for name in names})
        same = [name for name in names if size and name not in (*fresh, *declared)]
        # A design may come again with new outcomes, but then those are as many as before.
        alone = any(len(batch[name]) != size for name in fresh) if fresh else len(earlier.sets) > 1
        if same and alone:
            raise InputError(
                f"cannot tell whether {', '.join(same)} are new rows or constants, since they are "
                f"the same as before; give the model constants={same}, or rows={[*batch]}"
            )
        for name, value in constants.items():
            as_long = type(value) is int and value in [len(batch[one]) for one in names]
            old = earlier.constants.get(name)
            if as_long and type(old) is int and old == size and name not in declared:
                raise InputError(
                    f"cannot tell whether {name} counts the rows, as it has equalled their number "
                    f"in each batch; give the model constants={[name]}, or rows={[*batch, name]}"
                )


def _joined(name: str, earlier: Tensor, values: Tensor) -> Tensor:
    shape = tuple(earlier.shape[1:])
    if len(values) and not same_axes(values.shape[1:], shape):
        raise InputError(
            f"each row of {name} has shape {tuple(values.shape[1:])}, but in earlier tasks it had "
            f"shape {shape}; rows lie along an array's first axis"
        )
    values = values.reshape(len(values), *shape).to(earlier.device)
    if (values.to(earlier).to(values) == values).all():
        values = values.to(earlier)
    elif not (earlier.is_floating_point() and values.is_floating_point()):
        return torch.cat([earlier.double(), values.double()])
    return torch.cat([earlier, values])
