"""The costly results of an unfinished audit, on disk, so that it can go on after it is stopped.

Each result is made under a seed of its own, so an audit that goes on gives the same figures.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from bayes_cl.continual import Learner, checkpoints
from bayes_cl.errors import InputError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Journal:
    """Without a folder it keeps nothing. What cannot be stored, or read back, is made again."""

    folder: Path | None = None
    key: tuple[Any, ...] = ()

    def at(self, *key: Any) -> Journal:
        """The entry for one result, or for several under further keys."""
        return Journal(self.folder, (*self.key, *key))

    def value(self, make: Callable[[], Value]) -> Value:
        return self._kept(make, checkpoints.load_value, checkpoints.save_value)

    def learner(self, make: Callable[[], Learner], like: Learner) -> Learner:
        def read(path: Path) -> Learner:
            return Learner.load(path, like.model, like.scheme, like.coreset)

        return self._kept(make, read, lambda path, learner: learner.save(path))

    def _kept(
        self,
        make: Callable[[], Value],
        read: Callable[[Path], Value],
        write: Callable[[Path, Value], None],
    ) -> Value:
        if self.folder is None:
            return make()
        name = hashlib.sha256(repr(self.key).encode()).hexdigest()[:16]
        path = self.folder / f"{name}.safetensors"
        with contextlib.suppress(InputError):
            return read(path)
        value = make()
        with contextlib.suppress(InputError):
            write(path, value)
        return value
