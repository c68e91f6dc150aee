"""One set of labels and of plates' sizes for learners that have met their groups apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from bayes_cl.errors import InputError
from bayes_cl.labels import Axis, Grouping, as_entries, extended, joined
from bayes_cl.task import Task, groupings_of


class Vocabulary:
    """The first learner's labels, and then each next one's new labels.

    Args:
        shards: each learner's templates.
    """

    def __init__(self, shards: Sequence[Sequence[Task]]) -> None:
        each = [groupings_of(templates) for templates in shards]
        unnamed = ([replace(one, labels=one.labels and ()) for one in own] for own in each)
        self.groupings = tuple(_with_all_labels(one, each) for one in joined(*unnamed))
        templates = [template for own in shards for template in own]
        self.constants: dict[str, int | Tensor] = {}
        for grouping in self.groupings:
            for name in grouping.sizes:
                sizes = (one.constants.get(name, 0) for one in templates)
                self.constants[name] = max(len(grouping.labels or ()), *sizes)
        for grouping in self.groupings:
            for name in grouping.tables:
                self.constants[name] = self._table(name, grouping, templates)

    def orders(self, templates: Sequence[Task]) -> dict[Axis, Tensor]:
        """For each axis along which a learner's entries move, where they go."""
        orders = ((one, self._order(one, templates)) for one in self.groupings)
        return {
            axis: order
            for one, order in orders
            if not order.equal(torch.arange(len(order)))
            for axis in one.axes
        }

    def adopted(self, task: Task) -> Task:
        """A learner's rows, with the entries that their labels have here."""
        rows, ranges = dict(task.rows), dict(task.roles.ranges)
        for grouping in (one for one in self.groupings if one.labels):
            order = self._order(grouping, [task])
            for column in grouping.columns:
                if column in rows:
                    rows[column] = order.to(rows[column])[rows[column].long()]
                    if column in ranges:
                        ranges[column] = 0, len(grouping.labels or ()) - 1
                elif column in task.constants and column not in self.constants:
                    raise InputError(
                        f"cannot merge learners whose {column} is a list of labels; give it as a "
                        "dict from each group to its label"
                    )
        constants = {name: self.constants.get(name, own) for name, own in task.constants.items()}
        roles = replace(task.roles, groupings=self.groupings, ranges=ranges)
        return task.replace(rows=rows, roles=roles, constants=constants)

    def _order(self, grouping: Grouping, tasks: Sequence[Task]) -> Tensor:
        """Entries that no label has taken yet go to the places that are left."""
        labels = grouping.labels or ()
        own = [one.labels or () for one in groupings_of(tasks) if one.meets(grouping)]
        cells = np.array(own[0] if own else (), object)
        taken = torch.from_numpy(as_entries(cells, labels, grouping.columns[0]))
        sizes = [int(self.constants[name]) for name in grouping.sizes]
        places = torch.arange(max([len(labels), grouping.room or 0, *sizes]))
        return torch.cat([taken, places[~torch.isin(places, taken)]])

    def _table(self, name: str, grouping: Grouping, templates: Sequence[Task]) -> Tensor:
        """A constant with a value for each label, which may itself be a label's entry."""
        table: dict[int, Tensor] = {}
        for template in (one for one in templates if name in one.constants):
            values = template.constants[name]
            for other in (one for one in self.groupings if name in one.columns and one.labels):
                values = self._order(other, [template]).to(values)[values.long()]
            for place, value in zip(self._order(grouping, [template]), values, strict=False):
                if not table.setdefault(int(place), value).equal(value):
                    label = grouping.name(int(place))
                    raise InputError(f"cannot merge learners whose {name} differs for {label!r}")
        return torch.stack([table[place] for place in sorted(table)])


def _with_all_labels(grouping: Grouping, each: Sequence[Sequence[Grouping]]) -> Grouping:
    if grouping.labels is None:
        return grouping
    name = grouping.columns[0]
    parts = [one.labels or () for own in each for one in own if one.meets(grouping)]
    labels = reduce(lambda known, more: extended(known, more, name), parts)
    if len(labels) > (grouping.room or len(labels)):
        raise InputError(
            f"together the learners have {len(labels)} labels of {name}, but the program has room "
            f"for {grouping.room}"
        )
    return replace(grouping, labels=labels)
