"""`bayes_cl.audit`: checking what a user gives, and keeping what comes out."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bayes_cl.continual import Learner
from bayes_cl.continual.checkpoints import fingerprint
from bayes_cl.continual.prior_scale import choose_scale, with_scale
from bayes_cl.data.stream import StreamTask
from bayes_cl.diagnostics.auditing import Audit, Auditor
from bayes_cl.diagnostics.auditing.journal import Journal
from bayes_cl.diagnostics.auditing.result import EXACT
from bayes_cl.errors import InferenceWarning, InputError, require_count
from bayes_cl.experiments.inputs.arms import Arm, name_arms
from bayes_cl.experiments.report.audit import audit_page
from bayes_cl.experiments.storage import configuration
from bayes_cl.experiments.storage.spreadsheets import write_csv
from bayes_cl.files import write_atomically
from bayes_cl.frames import is_frame
from bayes_cl.memory import require_memory
from bayes_cl.models import Model
from bayes_cl.models.base import SMALL
from bayes_cl.models.tasks import read_batches, widened
from bayes_cl.task import Task, as_task, count_rows

FORMAT = 1
USUAL_SCHEMES = ("vcl", "vcl:covariance=full", "laplace", "adf", "smc")
REFITS = ("nuts", "nuts+weighted")  # usual too, unless the model is a network
_HEADER = "audit.json"
_UNFINISHED = "unfinished-"  # and the identity: the folder of the journal
_OUTPUTS = ("audit.csv", "references.csv", "report.html")
# Rows × values; a gradient takes about that many operations, and NUTS some 50,000 of them.
_MOST_WORK = 20_000_000


def audit(
    model: Model,
    schemes: Any,
    tasks: Iterable[Any],
    *,
    coreset: Any = None,
    predictions_only: bool | None = None,
    orders: int = 3,
    chains: int = 4,
    draws: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Audit:
    """After each task, set each scheme's posterior against the truth on all the data so far.

    The truth is the closed form, or else NUTS.

    Args:
        model: from `from_numpyro`, `from_pyro` or `from_module`, with at most 1,000 values.
        schemes: a list of schemes or of specs such as "vcl:covariance=full", or a dict that names
            them. None means VCL, Laplace, ADF, SMC, and NUTS with all rows and with weighted ones.
        tasks: a stream, or a list of (x, y), of (x, y, head), or of dicts or data frames.
        coreset: a coreset or its spec, for each scheme.
        predictions_only: ignore the parameters, as symmetric weights require. By default, only for
            a non-linear module; set it for a network that is written as a program.
        orders: how many task orders to try: the given one, its reverse, and then random ones.
        chains: of NUTS.
        draws: kept from each chain. By default 1,000 for NumPyro, and 400 for torch.
        seed: decides every random choice.
        out: a folder for audit.csv, references.csv and report.html. An audit that was stopped
            goes on from what it left there.
        progress: whether to show it.
    """
    plan = AuditPlan(model, schemes, tasks, coreset, predictions_only, orders, chains, draws, seed)
    result = plan.run(out, progress)
    for message in result.flags:
        warnings.warn(message, InferenceWarning, stacklevel=2)
    return result


class AuditPlan:
    """A checked audit: everything that decides its figures."""

    def __init__(
        self,
        model: Model,
        schemes: Any,
        tasks: Iterable[Any],
        coreset: Any,
        predictions_only: bool | None,
        orders: int,
        chains: int,
        draws: int | None,
        seed: int,
    ) -> None:
        require_count(orders=orders, chains=chains, draws=draws)
        if chains < 2 or (draws or 20) < 20:
            raise InputError("R-hat needs 2 or more chains of 20 or more draws")
        self.model = model
        self.arms = name_arms(USUAL_SCHEMES if schemes is None else schemes, coreset, None)
        for name, arm in self.arms.items():
            # Refuses what is not a model, a scheme or a coreset.
            Learner(model, arm.scheme, arm.coreset)
            if name == EXACT or arm.model is not None:
                raise InputError(
                    f"{name}: an audit has one model, and keeps the name {EXACT!r} for the truth"
                )
        self.name = Path(getattr(tasks, "name", "tasks")).stem
        pairs = [_read(index, task) for index, task in enumerate(tasks)]
        if not pairs:
            raise InputError("there is no task to audit")
        self.held_out = all(test is not None for _, test in pairs)
        tests = [test for _, test in pairs] if self.held_out else []
        read = read_batches(model, [*(task for task, _ in pairs), *tests])
        self.tasks = read[: len(pairs)]
        self.probes = read[len(pairs) :] or self.tasks
        if points := list(model.initial_points(self.tasks[0])):
            raise InputError(
                f"there is no exact posterior with a point estimate, as {points[0]!r} is"
            )
        # The schemes and the truth must share one prior.
        self.model = with_scale(model, choose_scale(model, self.tasks[:1], seed))
        size = model.layout(widened(model, self.tasks)).size
        rows = count_rows(self.tasks)
        if size > SMALL or size * rows > _MOST_WORK:
            raise InputError(
                f"{size:,} values and {rows:,} rows are too many for a reference by NUTS: the "
                f"limits are {SMALL:,} values and {_MOST_WORK:,} values × rows; audit a smaller "
                "model, fewer rows, or a layer with select="
            )
        kept = chains * (draws or 1000)
        require_memory(f"a reference of {kept:,} draws", 8 * kept * size, "use fewer draws")
        if predictions_only is None:
            predictions_only = model.anatomy(self.tasks).hidden_layers
        self.named_arms = dict(self.arms)
        if schemes is None and not predictions_only and not model.anatomy(self.tasks).hidden_layers:
            self.arms |= name_arms(REFITS, coreset, None)
        self.settings: dict[str, Any] = {
            "orders": orders,
            "chains": chains,
            "draws": draws,
            "seed": seed,
        }
        self.settings["parameters"] = not predictions_only

    def identity(self, arms: Mapping[str, Arm] | None = None) -> str:
        """The same for the same audit, and another for any other. By default, of all the arms."""
        data = hashlib.sha256()
        for task in (*self.tasks, *self.probes):
            data.update(
                repr(task).encode()
                + task.x.numpy(force=True).tobytes()
                + task.y.numpy(force=True).tobytes()
                + (repr(task.constants.key).encode() if task.constants else b"")
                + (b"" if task.weights is None else task.weights.numpy(force=True).tobytes())
            )
        model = fingerprint.take(self.model, [task.template() for task in self.tasks])
        model["log_densities"] = [f"{value:.3g}" for row in model["log_densities"] for value in row]
        described = configuration.describe(
            {name: [arm.scheme, arm.coreset] for name, arm in (arms or self.arms).items()}
        )
        return configuration.digest([data.hexdigest(), model, described, self.settings])

    def run(
        self,
        out: str | os.PathLike[str] | None,
        progress: bool = False,
        notes: Sequence[str] = (),
        command: str | None = None,
    ) -> Audit:
        folder = None if out is None else Path(out).expanduser()
        if folder:
            self._require_free(folder)
        journal = Journal(folder and folder / f"{_UNFINISHED}{self.identity()}")
        auditor = Auditor(
            self.model,
            self.tasks,
            self.probes,
            self.held_out,
            show_progress=progress,
            journal=journal,
            **self.settings,
        )
        result = auditor.run({name: (arm.scheme, arm.coreset) for name, arm in self.arms.items()})
        if folder:
            header = {
                "format": FORMAT,
                "identity": self.identity(),
                "command": command,
                "settings": self.settings,
            }
            header |= {"versions": configuration.versions(), "findings": result.findings}
            write_atomically(folder / _HEADER, json.dumps(header, indent=1, ensure_ascii=False))
            write_csv(result.frame, folder / "audit.csv")
            write_csv(result.references, folder / "references.csv")
            audit_page(result, self.name, notes, command).write(folder / "report.html")
        if journal.folder and journal.folder.exists():
            shutil.rmtree(journal.folder)
        return result

    def _require_free(self, folder: Path) -> None:
        """Only the same audit may write over earlier results."""
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file; the output goes in a folder")
        # An earlier release had no refits among its usual schemes, and its audit gains them.
        own = {self.identity(), self.identity(self.named_arms)}
        found = {path.name.removeprefix(_UNFINISHED) for path in folder.glob(f"{_UNFINISHED}*")}
        if any((folder / name).exists() for name in (_HEADER, "experiment.json", *_OUTPUTS)):
            try:
                header = json.loads((folder / _HEADER).read_bytes())
                found.add(header["identity"] if header["format"] <= FORMAT else "a later format")
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                found.add("no audit")
        if found - own:
            raise InputError(f"{folder} holds a different experiment; choose another folder")
        # A path that cannot be written fails before the work.
        folder.mkdir(parents=True, exist_ok=True)


def _read(index: int, task: Any) -> tuple[Any, Task | None]:
    """Its training rows, and its test rows if it has any."""
    if isinstance(task, tuple | list) and len(task) in (2, 3):
        return as_task(*task), None
    if isinstance(task, Task | Mapping) or is_frame(task):
        return task, None
    if isinstance(task, StreamTask):
        return task.data, task.test_data if len(task.test) else None
    if not (hasattr(task, "x") and hasattr(task, "y")):
        raise InputError(
            f"task {index} must be (x, y), (x, y, head), a dict or a data frame, or have x and y, "
            f"not {type(task).__name__}"
        )
    head = getattr(task, "head", None)
    if len(getattr(task, "test_y", ())) == 0:
        return as_task(task.x, task.y, head), None
    return as_task(task.x, task.y, head), as_task(task.test_x, task.test_y, head)
