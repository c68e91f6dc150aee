"""Split and permuted streams over any labelled data set.

The scenarios are those of van de Ven and Tolias (2019).
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, default_collate

from bayes_cl.data.stream import Stream, StreamTask, View
from bayes_cl.errors import InputError, require_choice, require_count, warn
from bayes_cl.memory import require_memory
from bayes_cl.randomness import derive_seed, seeded
from bayes_cl.task import as_task

SCENARIOS = ("task", "domain", "class")

Labelled = tuple[Any, Any] | Dataset


def split(
    train: Labelled,
    test: Labelled,
    classes: int | Sequence[Sequence[int]] = 2,
    scenario: str = "task",
    name: str = "split",
) -> Stream:
    """Each task holds some of the classes.

    Args:
        train: (x, y), with whole-number labels from 0; or a torch Dataset of such pairs, which is
            read once, through its transforms.
        test: the same.
        classes: how many classes a task has, taken in order; or the classes of each task.
        scenario: "task", "domain" or "class". In the first two, each task's labels are renumbered
            from 0.
        name: for results.
    """
    require_choice("scenario", scenario, *SCENARIOS)
    parts, count = _labelled(train, test)
    present = parts[0][1].unique().tolist()
    if isinstance(classes, int):
        require_count(classes=classes)
        classes = [present[start : start + classes] for start in range(0, len(present), classes)]
    tasks = []
    for index, group in enumerate(classes):
        if missing := sorted(set(group) - set(present)) or not len(group):
            raise InputError(
                f"task {index} has no training rows for classes "
                f"{missing if len(group) else '(none given)'}"
            )
        members = torch.tensor(list(group))
        labels = (
            None
            if scenario == "class"
            else torch.zeros(count, dtype=torch.long).scatter(0, members, torch.arange(len(group)))
        )
        train_view, test_view = (
            View(x, y, torch.isin(y, members).nonzero()[:, 0], labels=labels) for x, y in parts
        )
        outputs = {"task": len(group), "domain": max(map(len, classes)), "class": count}[scenario]
        head = index if scenario == "task" else None
        tasks.append(
            StreamTask("/".join(map(str, group)), train_view, test_view, max(2, outputs), head)
        )
    return Stream(name, tuple(tasks), scenario)


def permuted(
    train: Labelled,
    test: Labelled,
    tasks: int = 10,
    scenario: str = "domain",
    seed: int = 0,
    name: str = "permuted",
) -> Stream:
    """Each task, the first too, is the whole data set under its own permutation of the features."""
    require_choice("scenario", scenario, *SCENARIOS)
    require_count(tasks=tasks)
    parts, count = _labelled(train, test)
    each = 8 * (parts[0][0][0].numel() + count)  # a permutation, and new labels
    require_memory(f"a stream of {tasks:,} permutations", tasks * each, "use fewer tasks", copies=2)
    generator = torch.Generator().manual_seed(derive_seed(seed, "permutations"))
    rows = [torch.arange(len(y)) for _, y in parts]
    result = []
    for index in range(tasks):
        permutation = torch.randperm(parts[0][0][0].numel(), generator=generator)
        labels = torch.arange(count) + index * count if scenario == "class" else None
        train_view, test_view = (
            View(x, y, every, permutation, labels)
            for (x, y), every in zip(parts, rows, strict=True)
        )
        outputs = count * tasks if scenario == "class" else count
        result.append(
            StreamTask(
                f"permutation {index}",
                train_view,
                test_view,
                outputs,
                index if scenario == "task" else None,
            )
        )
    return Stream(name, tuple(result), scenario)


def _in_memory(data: Any) -> tuple[Tensor, Tensor]:
    """A data set's (x, y). An item's third part, such as Avalanche's task, is not used."""
    items = (
        iter(data) if isinstance(data, IterableDataset) else map(data.__getitem__, range(len(data)))
    )
    if (first := next(items, None)) is None:
        raise InputError("the data set is empty")
    if not isinstance(first, tuple | list) or [*map(np.ndim, first[1:])] not in ([0], [0, 0]):
        raise InputError("each item of a Dataset must be (x, y) or (x, y, task), with one label y")
    try:
        x = default_collate([first[0]])
        if not isinstance(data, IterableDataset):
            require_memory("this data set", len(data) * x.nbytes, "take a Subset", copies=2)
            if not x.equal(default_collate([data[0][0]])):
                warn(
                    "the data set's transforms are random, but a stream reads each item once; for "
                    "fresh augmentations, give each task's DataLoader to Learner.update"
                )
        x, y = default_collate([item[:2] for item in chain([first], items)])
    except (TypeError, RuntimeError, AttributeError) as error:
        raise InputError(
            f"each x of a Dataset must be an array of one shape, as ToTensor() gives: {error}"
        ) from error
    return x, y


def _labelled(*sources: Labelled) -> tuple[list[tuple[Tensor, Tensor]], int]:
    with seeded(0):
        pairs = [_in_memory(one) if isinstance(one, Dataset) else one for one in sources]
    if not all(isinstance(one, tuple | list) and len(one) == 2 for one in pairs):
        raise InputError("give the training and the test rows as two pairs (x, y), or two Datasets")
    tasks = [as_task(x, y) for x, y in pairs]
    if any(
        task.y.dim() != 1 or (task.y != task.y.long()).any() or (task.y < 0).any() for task in tasks
    ):
        raise InputError("labels must be whole numbers from 0, one for each row")
    if tasks[0].x.shape[1:] != tasks[1].x.shape[1:]:
        raise InputError("the training and test inputs differ in shape")
    return [(task.x, task.y.long()) for task in tasks], int(max(task.y.max() for task in tasks)) + 1
