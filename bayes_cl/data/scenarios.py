"""Split and permuted streams over any labelled data set.

The scenarios are those of van de Ven and Tolias (2019).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bayes_cl.data.stream import Stream, StreamTask, View
from bayes_cl.errors import InputError, require_choice, require_count
from bayes_cl.memory import require_memory
from bayes_cl.randomness import derive_seed
from bayes_cl.task import as_task

SCENARIOS = ("task", "domain", "class")


def split(
    train: tuple[Any, Any],
    test: tuple[Any, Any],
    classes: int | Sequence[Sequence[int]] = 2,
    scenario: str = "task",
    name: str = "split",
) -> Stream:
    """Each task holds some of the classes.

    Args:
        train: (x, y), with whole-number labels from 0.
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
    train: tuple[Any, Any],
    test: tuple[Any, Any],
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


def _labelled(*pairs: tuple[Any, Any]) -> tuple[list[tuple[Tensor, Tensor]], int]:
    tasks = [as_task(x, y) for x, y in pairs]
    if any(
        task.y.dim() != 1 or (task.y != task.y.long()).any() or (task.y < 0).any() for task in tasks
    ):
        raise InputError("labels must be whole numbers from 0, one for each row")
    if tasks[0].x.shape[1:] != tasks[1].x.shape[1:]:
        raise InputError("the training and test inputs differ in shape")
    return [(task.x, task.y.long()) for task in tasks], int(max(task.y.max() for task in tasks)) + 1
