"""An experiment's output folder, as docs/compare.md describes it.

A change means a new `FORMAT` and a new fixture.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bayes_cl.errors import InputError
from bayes_cl.experiments.storage.configuration import describe
from bayes_cl.experiments.storage.records import Run
from bayes_cl.files import write_atomically
from bayes_cl.schemes import BUILT_IN

FORMAT = 1
HEADER = "experiment.json"
_OUTPUTS = ("results.csv", "summary.csv", "report.html", "runs")


_DEFAULTS = {kind.__name__: describe(kind()) for kind in BUILT_IN.values()}


def planned(config: dict[str, Any]) -> list[Run]:
    """Every run of the experiment, not yet begun."""
    return [
        Run(*key)
        for key in itertools.product(config["arms"], config["seeds"], range(len(config["orders"])))
    ]


@dataclass(frozen=True)
class Folder:
    path: Path
    keeps_checkpoints: bool = False  # that of every task, and not only the one to resume from

    def holds_experiment(self) -> bool:
        return (self.path / HEADER).is_file()

    def header(self) -> dict[str, Any]:
        if not self.holds_experiment():
            raise InputError(f"{self.path} holds no results: it has no {HEADER}")
        try:
            header = json.loads((self.path / HEADER).read_bytes())
            newer = header["format"] > FORMAT
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{self.path / HEADER} is damaged, or was not written by bayes_cl"
            ) from None
        if newer:
            raise InputError(
                f"{self.path} has format {header['format']}; upgrade bayes_cl to read it"
            )
        return header

    @contextmanager
    def claimed(
        self, config: dict[str, Any], versions: dict[str, str], command: str | None
    ) -> Iterator[None]:
        """Begin this experiment here, or go on with it, perhaps with more seeds or arms.

        Refuse any other.
        """
        if self.path.is_file():
            raise InputError(f"{self.path} is a file; the output goes in a folder")
        if not self.holds_experiment() and (
            taken := [name for name in _OUTPUTS if (self.path / name).exists()]
        ):
            raise InputError(
                f"{self.path} already holds a {taken[0]} of something else; choose another folder"
            )
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"another command is writing to {self.path}; wait, or choose another folder"
            ) from None
        with lock:
            old = self.header() if self.holds_experiment() else None
            # After a mistake in the model, say, no run has begun, and there is nothing to lose.
            if old and (begun := {run.scheme for run in self.runs(old["config"]) if run.steps}):
                config = self._joined(old["config"], config, begun)
                versions = {
                    name: _also(old["versions"].get(name, now), now)
                    for name, now in versions.items()
                }
            header = {"format": FORMAT, "command": command, "versions": versions, "config": config}
            write_atomically(self.path / HEADER, json.dumps(header, indent=1, ensure_ascii=False))
            yield

    def runs(self, config: dict[str, Any]) -> tuple[Run, ...]:
        return tuple(map(self.read, planned(config)))

    def read(self, run: Run) -> Run:
        """The run as far as it has come."""
        path = self._file(run, "json")
        try:
            return Run.from_json(path.read_bytes())
        except FileNotFoundError:
            return run
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{path} is damaged; delete it, and that run will be made again"
            ) from None

    def write(self, run: Run) -> None:
        """Record the run, and only then drop the checkpoints that it no longer needs."""
        record = self._file(run, "json")
        write_atomically(record, run.to_json())
        if self.keeps_checkpoints:
            return
        needed = {record} if run.finished else {record, self.checkpoint(run)}
        for path in {
            *record.parent.glob(f"{record.stem}.*"),
            *record.parent.glob(f".{record.stem}.*"),
        } - needed:
            path.unlink(missing_ok=True)

    def checkpoint(self, run: Run) -> Path:
        """Where the learner is kept that has made exactly `run.steps`."""
        return self._file(run, f"{len(run.steps)}.safetensors")

    def tasks_done(self, runs: list[Run]) -> dict[tuple[str, int, int], int]:
        """How far the runs that are under way have come, from the names of their checkpoints."""
        names = (path.name.split(".")[:2] for path in (self.path / "runs").glob("*.*.safetensors"))
        done = dict(sorted(names, key=lambda name: int(name[1])))
        return {
            run.key: int(done[stem])
            for run in runs
            if (stem := self._file(run, "json").stem) in done
        }

    def _file(self, run: Run, ending: str) -> Path:
        # The digest keeps apart names that differ only in case or punctuation.
        words = re.sub(r"[^A-Za-z0-9]+", "-", run.scheme).strip("-")[:60]
        digest = hashlib.sha256(run.scheme.encode()).hexdigest()[:8]
        return self.path / "runs" / f"{words}-{digest}-seed{run.seed}-order{run.order}.{ending}"

    def _joined(self, old: dict[str, Any], new: dict[str, Any], begun: set[str]) -> dict[str, Any]:
        arms = {name: arm for name, arm in old["arms"].items() if name in begun}
        may_grow = {"arms": None, "seeds": None}
        # The notes only describe the data, which have a digest, and a release may reword them.
        old = old | {"data": old["data"] | {"notes": new["data"]["notes"]}}
        change = _difference(old | may_grow, new | may_grow)
        if not (arms.keys() <= new["arms"].keys() or new["arms"].keys() <= old["arms"].keys()):
            change = change or f"its schemes are {' '.join(arms)}; name them too, to add to them"
        shared = [name for name in arms if name in new["arms"]]
        change = change or _difference(arms, arms | {name: new["arms"][name] for name in shared})
        if change:
            raise InputError(
                f"{self.path} holds a different experiment ({change}); choose another folder"
            )
        arms = new["arms"] if arms.keys() <= new["arms"].keys() else arms | new["arms"]
        return new | {"arms": arms, "seeds": sorted({*old["seeds"], *new["seeds"]})}


def _also(earlier: str, now: str) -> str:
    return earlier if now in earlier.split(", ") else f"{earlier}, {now}"


def _difference(old: Any, new: Any, place: str = "") -> str | None:
    """The first setting that differs, in words."""
    if isinstance(old, dict) and isinstance(new, dict):
        # A later release may have added a setting.
        old = _DEFAULTS.get(old.get("class", ""), {}) | old
        found = (_difference(old.get(key), new.get(key), f"{place} {key}") for key in old | new)
        return next(filter(None, found), None)
    return None if old == new else f"{place.strip()} was {old!s:.60}, and is now {new!s:.60}"
