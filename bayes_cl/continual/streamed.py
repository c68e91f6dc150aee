"""A task that is read from a torch `Dataset` or `DataLoader`, a batch at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from bayes_cl.errors import InputError
from bayes_cl.task import Head, Task, as_task, merge_by_head

_LOADER_OPTIONS = (
    "collate_fn",
    "num_workers",
    "worker_init_fn",
    "multiprocessing_context",
    "timeout",
)


class StreamedTask(Task):
    """Items are (x, y) pairs. Only `x`, `y` and indexing load the whole of it."""

    def __init__(self, source: Dataset | DataLoader, head: Head) -> None:
        if isinstance(source, DataLoader) and _resamples(source.sampler):
            raise InputError(
                "the DataLoader's sampler picks other rows on each pass, but each must count exactly once"
            )
        self.source, self.head = source, head
        self.convert: Callable[[Task], Task] = lambda batch: batch
        self.rows: int | None = None

    @property
    def x(self) -> Tensor:
        return self._whole().x

    @property
    def y(self) -> Tensor:
        return self._whole().y

    def __len__(self) -> int:
        if self.rows is None:
            self.rows = sum(len(batch) for batch in self.batches(1024))
        return self.rows

    def __getitem__(self, rows: slice | Tensor) -> Task:
        return self._whole()[rows]

    def map(self, convert: Callable[[Task], Task]) -> Task:
        """Converts as it reads, after one pass now, so that bad rows are found before any training."""
        task = copy.copy(self)
        task.convert, task.rows = lambda batch: convert(self.convert(batch)), None
        if len(task) == 0:
            raise InputError("the data set is empty: a task needs at least one row")
        if next(task.batches(1), None) is None:
            raise InputError("the data set can be read only once, but a task is read several times")
        return task

    def batches(self, size: int, shuffle: bool = False) -> Iterator[Task]:
        waiting: list[Task] = []
        seen = 0
        for item in self._loader(size, shuffle):
            if not isinstance(item, tuple | list) or len(item) != 2:
                raise InputError("each item of a Dataset or DataLoader must be a pair (x, y)")
            try:
                waiting.append(self.convert(as_task(item[0], item[1], self.head)))
            except InputError as error:  # it counts rows from the start of the batch
                raise (
                    InputError(f"in the batch that starts at row {seen}: {error}")
                    if seen
                    else error
                ) from None
            seen += len(waiting[-1])
            if sum(map(len, waiting)) >= size:
                waiting = list(merge_by_head(waiting)[0].batches(size))
                while waiting and len(waiting[0]) == size:
                    yield waiting.pop(0)
        yield from merge_by_head(waiting)

    def _loader(self, size: int, shuffle: bool) -> DataLoader:
        """Draws from the global generator exactly as `Task.batches` does, so that the two give the same fit."""
        source, options = self.source, {}
        if isinstance(source, DataLoader):
            if (
                type(source.sampler) not in (SequentialSampler, RandomSampler)
                or source.batch_size is None
            ):
                return source  # its own sampler decides which rows the task has
            options = {name: getattr(source, name) for name in _LOADER_OPTIONS}
            source = source.dataset
        order = None
        if shuffle and not isinstance(source, IterableDataset) and size < len(self):
            order = torch.randperm(len(self)).tolist()
        # A loader draws a seed for its workers on every pass, so it gets a copy of the generator.
        generator = torch.Generator().set_state(torch.get_rng_state())
        return DataLoader(source, size, sampler=order, generator=generator, **options)

    def _whole(self) -> Task:
        return merge_by_head(list(self.batches(4096)))[0]


def _resamples(sampler: Any) -> bool:
    if isinstance(sampler, RandomSampler):
        return sampler.replacement or len(sampler) != len(sampler.data_source)
    return isinstance(sampler, WeightedRandomSampler) and (
        sampler.replacement or len(sampler) != len(sampler.weights)
    )
