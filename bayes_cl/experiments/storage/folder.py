"""The one way to stop an experiment and go on: a locked folder, its header, and work kept in it.

A change to a header means a new `FORMAT`, a migration and a fixture.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from filelock import FileLock, Timeout

from bayes_cl.continual import Learner, checkpoints
from bayes_cl.errors import InputError
from bayes_cl.experiments.storage.configuration import ModelOnData, versions
from bayes_cl.files import write_atomically

FORMAT = 2
Header = dict[str, Any]

# What any kind of experiment writes, and so what none may find without its own header.
_OUTPUTS = (
    *("results.csv", "summary.csv", "runs", "experiment.json"),
    *("audit.csv", "references.csv", "audit.json", "report.html"),
)


@dataclass(frozen=True)
class Folder(ABC):
    HEADER: ClassVar[str]
    path: Path

    def holds_experiment(self) -> bool:
        return (self.path / self.HEADER).is_file()

    def header(self) -> Header:
        """As it was written, in any format so far."""
        path = self.path / self.HEADER
        if not self.holds_experiment():
            raise InputError(f"{self.path} holds no results: it has no {self.HEADER}")
        try:
            header = json.loads(path.read_bytes())
            newer = header["format"] > FORMAT
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged, or was not written by bayes_cl") from None
        if newer:
            raise InputError(
                f"{self.path} has format {header['format']}; upgrade bayes_cl to read it"
            )
        return header

    def write_header(self, header: Header) -> None:
        write_atomically(self.path / self.HEADER, json.dumps(header, indent=1, ensure_ascii=False))

    @contextmanager
    def claimed(
        self, config: dict[str, Any], models: Mapping[str, ModelOnData], command: str | None
    ) -> Iterator[None]:
        """Begin this experiment here or go on with it, as the only writer. Refuse any other."""
        if self.path.is_file():
            raise InputError(f"{self.path} is a file; the output goes in a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        self._require_own()  # before the lock's file is left among a user's own
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"another command is writing to {self.path}; wait, or choose another folder"
            ) from None
        with lock:
            self._require_own()
            header: Header = {"config": config, "versions": versions(), "fingerprints": {}}
            # After a mistake in the model, say, no work has begun, and there is nothing to lose.
            if old := self.begun():
                header = old | {
                    "config": self.joined(old, config),
                    "versions": _joined_versions(old["versions"], header["versions"]),
                }
                self._require_same_models(old["fingerprints"], models)
            fingerprints = header["fingerprints"] | {
                name: model.fingerprint for name, model in models.items()
            }
            self.write_header(
                header | {"format": FORMAT, "command": command, "fingerprints": fingerprints}
            )
            yield

    @abstractmethod
    def begun(self) -> Header | None:
        """The header in the present format, less whatever has no stored work; None if none has."""

    @abstractmethod
    def joined(self, old: Header, config: dict[str, Any]) -> dict[str, Any]:
        """The configuration that covers the stored work and the new; or raise `refusal`."""

    def refusal(self, difference: str, remedy: str = "") -> InputError:
        advice = f"{remedy}choose another folder"
        return InputError(f"{self.path} holds a different experiment ({difference}); {advice}")

    def _require_own(self) -> None:
        taken = [name for name in _OUTPUTS if (self.path / name).exists()]
        if taken and not self.holds_experiment():
            raise self.refusal(f"it already holds a {taken[0]} of something else")

    def _require_same_models(
        self, fingerprints: Mapping[str, Any], models: Mapping[str, ModelOnData]
    ) -> None:
        checked = []
        for name in filter(models.__contains__, fingerprints):
            if (pair := (models[name], fingerprints[name])) not in checked:
                checked.append(pair)
                if difference := models[name].difference(fingerprints[name]):
                    raise self.refusal(f"it was begun with another model: {difference}")


def store(path: Path, value: Any) -> None:
    """Keep a learner, or any value that a checkpoint can hold. Any other is made again."""
    with suppress(InputError):
        if isinstance(value, Learner):
            value.save(path)
        else:
            checkpoints.save_value(path, value)


def recall(path: Path, like: Learner | None = None) -> Any:
    """What `store` kept, or None if it is absent or damaged. A learner needs another `like` it."""
    with suppress(InputError):
        if like is None:
            return checkpoints.load_value(path)
        return Learner.load(path, like.model, like.scheme, like.coreset)
    return None


def _joined_versions(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    earlier = {name: old.get(name, now) for name, now in new.items()}
    return {
        name: was if new[name] in was.split(", ") else f"{was}, {new[name]}"
        for name, was in earlier.items()
    }
