"""The structure of a program whose plates have grown, from one survey for many sizes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from torch.utils._pytree import tree_flatten

from bayes_cl.models.programs.call import Call
from bayes_cl.models.programs.reading.structure import Structure
from bayes_cl.models.programs.reading.trials import TRIAL, agree, repeated
from bayes_cl.models.programs.room import Room, padded_sizes
from bayes_cl.task import Task


class Padding:
    """Remembers which padded programs stand for the real ones. Any other is surveyed as it is.

    Args:
        survey: a task's structure.
        key: equal for tasks of one structure.
    """

    def __init__(self, survey: Callable[[Task], Structure], key: Callable[[Task], tuple]) -> None:
        self.survey = survey
        self.key = key
        self._is_size: dict[tuple, bool] = {}
        self._padded: dict[tuple, Structure | None] = {}

    def structure(self, task: Task, latent: Callable[[Task], object]) -> Structure | None:
        """`latent` gives the shapes of a task's sites. It and `survey` raise what programs do."""
        grown = {name: task.constants[name] for name in task.roles.grown}
        for name, size in grown.items():
            if (task.head, name) not in self._is_size:
                larger = task.replace(constants=task.constants | {name: size + 1})
                self._is_size[task.head, name] = latent(larger) != latent(task)
        if not (sizes := {name: grown[name] for name in grown if self._is_size[task.head, name]}):
            return None
        roles = replace(task.roles, grown=())
        larger = task.replace(constants=task.constants | padded_sizes(sizes), roles=roles)
        if (key := self.key(larger)) not in self._padded:
            padded = self.survey(larger)
            serves = not padded.schema.local and _agrees(_cropped(padded, sizes, task), task)
            self._padded[key] = padded if serves else None
        found = self._padded[key]
        return found and _cropped(found, sizes, task)


def _cropped(padded: Structure, sizes: dict[str, int], task: Task) -> Structure:
    room = Room(sizes, padded.layout)
    shapes: dict = {
        part: {name: room.real_shape(one) for name, one in getattr(padded.schema, part).items()}
        for part in ("latent", "observed", "derived")
    }
    roles = replace(padded.template.roles, grown=task.roles.grown)
    template = padded.template.replace(constants=task.constants, roles=roles)
    schema = replace(padded.schema, template=template, **shapes)
    normals = room.cropped(padded.normals)
    return replace(padded, schema=schema, normals=normals, room=room, padded=padded)


def _agrees(structure: Structure, task: Task) -> bool:
    """Whether all that is real is as in the unpadded program, though the padding is NaN."""
    room, point, rows = structure.room, structure.trial_point(), repeated(task, TRIAL)
    assert room is not None and structure.padded is not None
    exact: Call = replace(structure.call, room=None)
    if structure.runner.sketch(exact, rows).latent != structure.schema.latent:
        return False
    expected, tree = tree_flatten(structure.runner.report(exact, point, rows, strict=True))
    found = room.cropped(structure.padded.report(room.padded(point, float("nan")), rows))
    return all(map(agree, expected, tree.flatten_up_to(found)))
