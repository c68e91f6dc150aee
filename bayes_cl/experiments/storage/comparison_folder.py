"""A comparison's output folder, as docs/compare.md describes it."""

from __future__ import annotations

import hashlib
import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bayes_cl.errors import InputError
from bayes_cl.experiments.storage import migration
from bayes_cl.experiments.storage.changes import changes, remedy
from bayes_cl.experiments.storage.folder import Folder, Header
from bayes_cl.experiments.storage.records import Run
from bayes_cl.files import write_atomically


def planned(config: dict[str, Any]) -> list[Run]:
    """Every run of the experiment, not yet begun."""
    return [
        Run(*key)
        for key in itertools.product(config["arms"], config["seeds"], range(len(config["orders"])))
    ]


@dataclass(frozen=True)
class ComparisonFolder(Folder):
    HEADER = "experiment.json"
    keeps_checkpoints: bool = False  # that of every task, and not only the one to resume from
    of_preset: bool = False  # whose settings no flag changes

    def begun(self) -> Header | None:
        if not self.holds_experiment():
            return None
        header = migration.comparison_header(self.header())
        begun = {run.scheme for run in self.runs(header["config"]) if run.steps}
        fingerprints = {name: one for name, one in header["fingerprints"].items() if name in begun}
        return header | {"fingerprints": fingerprints} if begun else None

    def joined(self, old: Header, config: dict[str, Any]) -> dict[str, Any]:
        """More seeds and more arms may join."""
        was, named = old["config"], config["arms"]
        begun = {run.scheme for run in self.runs(was) if run.steps}
        arms = {name: arm for name, arm in was["arms"].items() if name in begun}
        # The notes only describe the data, which have a digest, and a release may reword them.
        data = was["data"] | {"notes": config["data"]["notes"]}
        shared = {name: arm for name, arm in named.items() if name in arms}
        found = list(
            changes(
                was | {"data": data, "arms": arms},
                config | {"arms": arms | shared, "seeds": was["seeds"]},
            )
        )
        if found:
            raise self.refusal(
                str(found[0]), "" if self.of_preset else remedy(found, old["command"])
            )
        if not (arms.keys() <= named.keys() or named.keys() <= was["arms"].keys()):
            raise self.refusal(f"its schemes are {' '.join(arms)}", "name them too, or ")
        arms = named if arms.keys() <= named.keys() else arms | named
        return config | {"arms": arms, "seeds": sorted({*was["seeds"], *config["seeds"]})}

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
