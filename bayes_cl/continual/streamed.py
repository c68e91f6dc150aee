"""A task that is read from a torch `Dataset` or `DataLoader`, a batch at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, count, repeat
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
from bayes_cl.randomness import derive_seed
from bayes_cl.task import Head, Rows, Task, count_rows, even_sizes, merge_by_head

_LOADER_OPTIONS = (
    "collate_fn",
    "num_workers",
    "worker_init_fn",
    "multiprocessing_context",
    "timeout",
)


class StreamedTask(Task):
    """Items are (x, y) pairs or dicts. Only `rows`, `x`, `y` and indexing load the whole of it.

    Args:
        read: makes a task of a batch's `x` and `y`, or of its dict and None.
        labelled: False if an item may also be x alone, as in a prediction.
    """

    def __init__(
        self,
        source: Dataset | DataLoader,
        head: Head,
        read: Callable[[Any, Any], Task],
        labelled: bool = True,
    ) -> None:
        if isinstance(source, DataLoader) and _resamples(source.sampler):
            raise InputError(
                "the DataLoader's sampler picks other rows on each pass, "
                "but each must count exactly once"
            )
        self.source = source
        self.head = head
        self.read = read
        self.labelled = labelled
        self.weights = None
        self._passes = count()  # which its copies share
        self._survey()

    @property
    def rows(self) -> Rows:  # type: ignore[override]
        return self._whole().rows

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, chosen: slice | Tensor) -> Task:
        return self._whole()[chosen]

    def map(self, convert: Callable[[Task], Task]) -> Task:
        task = copy.copy(self)
        task.read = lambda x, y: convert(self.read(x, y))
        task._survey()
        return task

    def weighted(self, factor: float) -> Task:
        task = copy.copy(self)
        task.read = lambda x, y: self.read(x, y).weighted(factor)
        return task

    def batches(self, size: int, shuffle: bool = False) -> Iterator[Task]:
        sizes = chain(even_sizes(len(self), size) if shuffle else [], repeat(size))
        wanted = next(sizes)
        waiting: list[Task] = []
        for batch in self._read_batches(size, shuffle):
            waiting.append(batch)
            while count_rows(waiting) >= wanted:
                rows = _merged(waiting)
                yield rows[:wanted]
                waiting = [rows[wanted:]]
                wanted = next(sizes)
        if count_rows(waiting):
            yield _merged(waiting)

    def _survey(self) -> None:
        """One pass now, so that bad rows are found before any training."""
        self._count = sum(len(batch) for batch in self._read_batches(1024, shuffle=False))
        if self._count == 0:
            raise InputError("the data set is empty: a task needs at least one row")
        first = next(self.batches(1), None)
        if first is None:
            raise InputError("the data set can be read only once, but a task is read several times")
        self.roles = first.roles
        self.constants = first.constants

    def _read_batches(self, size: int, shuffle: bool) -> Iterator[Task]:
        seen = 0
        own_size = getattr(getattr(self.source, "batch_sampler", None), "batch_size", None)
        for item in self._loader(size, shuffle):
            if not self.labelled and isinstance(item, tuple | list) and len(item) == 1:
                [item] = item
            if isinstance(item, Mapping) or not (self.labelled or isinstance(item, tuple | list)):
                item = (item, None)
            if not isinstance(item, tuple | list) or len(item) != 2:
                raise InputError(
                    "each item of a Dataset or DataLoader must be a pair (x, y), or a dict"
                )
            try:
                batch = self.read(*item)
            except InputError as error:  # it counts rows from the start of the batch
                place = f"in the batch that starts at row {seen}: " if seen else ""
                raise InputError(f"{place}{error}") from None
            seen += len(batch)
            yield batch.replace(roles=replace(batch.roles, batch_size=own_size))

    def _loader(self, size: int, shuffle: bool) -> DataLoader:
        """Draws from the global generator as `Task.batches` does, so that both give one fit."""
        source = self.source
        options = {}
        if isinstance(source, DataLoader):
            plain = type(source.sampler) in (SequentialSampler, RandomSampler)
            if not plain or source.batch_size is None:
                return source  # its own sampler decides which rows the task has
            options = {name: getattr(source, name) for name in _LOADER_OPTIONS}
            source = source.dataset
        order = None
        if shuffle and not isinstance(source, IterableDataset) and size < len(self):
            order = torch.randperm(len(self)).tolist()
        # A loader draws its workers' seeds, which must be new on every pass, from this generator.
        seed = derive_seed(torch.initial_seed(), next(self._passes))
        generator = torch.Generator().manual_seed(seed)
        return DataLoader(source, size, sampler=order, generator=generator, **options)

    def _whole(self) -> Task:
        return _merged(list(self.batches(4096)))


def _merged(batches: list[Task]) -> Task:
    merged, *others = merge_by_head(batches)
    if others:
        raise InputError("the batches of one data set must have the same constants")
    return merged


def _resamples(sampler: Any) -> bool:
    if isinstance(sampler, RandomSampler):
        return sampler.replacement or len(sampler) != len(sampler.data_source)
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.replacement or len(sampler) != len(sampler.weights)
    return False
