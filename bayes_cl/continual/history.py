"""What each update did, in a few dozen bytes an update."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import overload

import safetensors.torch
import torch
from torch import Tensor

from bayes_cl.continual.encoding import decode, encode
from bayes_cl.errors import InputError
from bayes_cl.schemes import Info

_PAGE = 256  # updates that are compressed together
_LATEST = 4
Page = tuple[Info, ...] | bytes


@dataclass(frozen=True, eq=False, repr=False)
class History(Sequence[Info]):
    """An immutable sequence of `Info`. All its pages but the last are full, and compressed."""

    pages: tuple[Page, ...] = ((),)
    latest: tuple[Info, ...] = ()  # a few, which each update reads, and so must not be compressed

    @classmethod
    def of(cls, infos: Sequence[Info]) -> History:
        history = cls()
        for info in infos:
            history = history.then(info)
        return history

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor]) -> History:
        *full, last = (page.numpy(force=True).tobytes() for page in tensors)
        return cls((*full, _opened(last)))

    def to_tensors(self) -> list[Tensor]:
        return [_as_tensor(_compressed(page)) for page in self.pages]

    def then(self, info: Info) -> History:
        last = _opened(self.pages[-1])
        latest = (*self.latest, info)[-_LATEST:]
        if len(last) < _PAGE:
            return History((*self.pages[:-1], (*last, info)), latest)
        full: Page = last
        with suppress(InputError):  # details that cannot be stored are refused only by `save`
            full = _compressed(last)
        return History((*self.pages[:-1], full, (info,)), latest)

    def __len__(self) -> int:
        return _PAGE * (len(self.pages) - 1) + len(self.pages[-1])

    def __iter__(self) -> Iterator[Info]:
        return (info for page in self.pages for info in _opened(page))

    @overload
    def __getitem__(self, index: int) -> Info: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Info, ...]: ...
    def __getitem__(self, index: int | slice) -> Info | tuple[Info, ...]:
        count = len(self)
        chosen = range(count)[index]
        if (
            isinstance(chosen, range)
            and chosen
            and chosen.start >= count - len(self.latest)
            and chosen.step > 0
        ):
            return tuple([self.latest[one - count] for one in chosen])
        if isinstance(chosen, int):
            return _opened(self.pages[chosen // _PAGE])[chosen % _PAGE]
        pages = {page: _opened(self.pages[page]) for page in {one // _PAGE for one in chosen}}
        return tuple(pages[one // _PAGE][one % _PAGE] for one in chosen)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, History | tuple) and tuple(self) == tuple(other)

    def __repr__(self) -> str:
        return repr(self[:]) if len(self.pages) == 1 else f"History({len(self):,} updates)"


def _compressed(page: Page) -> bytes:
    if isinstance(page, bytes):
        return page
    tensors: dict[str, Tensor] = {}
    text = json.dumps(encode(page, tensors)).encode()
    return zlib.compress(safetensors.torch.save(tensors | {"json": _as_tensor(text)}), 9)


def _opened(page: Page) -> tuple[Info, ...]:
    if isinstance(page, tuple):
        return page
    tensors = safetensors.torch.load(zlib.decompress(page))
    return decode(json.loads(tensors["json"].numpy().tobytes()), tensors)


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
