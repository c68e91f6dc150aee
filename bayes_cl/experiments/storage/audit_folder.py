"""An audit's output folder, as docs/audit.md describes it."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bayes_cl.continual import Learner
from bayes_cl.diagnostics.auditing.result import EXACT
from bayes_cl.experiments.storage.changes import Change, changes, remedy
from bayes_cl.experiments.storage.configuration import digest
from bayes_cl.experiments.storage.folder import Folder, Header, recall, store

_UNFINISHED = "unfinished"


@dataclass(frozen=True)
class AuditFolder(Folder):
    HEADER = "audit.json"
    identities: Callable[[], set[str]]  # by which a folder of format 1 would know the new audit

    def keep(self, key: tuple, make: Callable[[], Any], like: Learner | None = None) -> Any:
        """What `make` gives, from the folder if it has been made before."""
        path = self.path / _UNFINISHED / f"{digest(key)}.safetensors"
        if (value := recall(path, like)) is None:
            store(path, value := make())
        return value

    def finish(self, findings: dict[str, str]) -> None:
        """Record the findings, and only then drop the work that led to them."""
        header = self.header()
        self.write_header(header | {"settings": header["config"]["settings"], "findings": findings})
        for name in (_UNFINISHED, *(f"{_UNFINISHED}-{one}" for one in self._stopped())):
            shutil.rmtree(self.path / name, ignore_errors=True)

    def begun(self) -> Header | None:
        header = self.header() if self.holds_experiment() else {}
        if "config" in header:
            worked = any(self.path.glob(f"{_UNFINISHED}/*.safetensors")) or "findings" in header
            return header if worked else None
        if header or self._stopped():
            return {"versions": {}, "fingerprints": {}} | header
        return None

    def joined(self, old: Header, config: dict[str, Any]) -> dict[str, Any]:
        if "config" in old:
            was = old["config"]
        elif {old.get("identity"), *self._stopped()} <= {None, *self.identities()}:
            return config
        else:  # format 1 shows the settings and the schemes' names, once it has finished
            names = [name for name in old.get("findings", config["arms"]) if name != EXACT]
            was = config | {
                "arms": {name: config["arms"].get(name) for name in names},
                "settings": old.get("settings", config["settings"]),
            }
            if was == config:
                raise self.refusal("its data, its model or its schemes' settings are others")
        found = list(changes(was, config))
        if was["arms"].keys() != config["arms"].keys():
            schemes = Change(("schemes",), list(was["arms"]), list(config["arms"]))
            found = [schemes, *(change for change in found if change.place[0] != "arms")]
        if found:
            raise self.refusal(str(found[0]), remedy(found, old.get("command")))
        return config

    def _stopped(self) -> list[str]:
        """The identities of unfinished audits of format 1. Their fits are made again."""
        return [
            path.name.partition("-")[2]
            for path in self.path.glob(f"{_UNFINISHED}-{'[0-9a-f]' * 12}")
        ]
