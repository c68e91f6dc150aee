"""`bayes_cl.audit`: checking what a user gives, and keeping what comes out."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from bayes_cl.arguments import Arguments
from bayes_cl.continual import Learner
from bayes_cl.continual.prior_scale import choose_scale, with_scale
from bayes_cl.data.stream import StreamTask
from bayes_cl.diagnostics.auditing import Audit, Auditor
from bayes_cl.diagnostics.auditing.result import EXACT
from bayes_cl.errors import InputError, require_count, warn
from bayes_cl.experiments.inputs.arms import name_arms
from bayes_cl.experiments.inputs.named_data import as_learnt
from bayes_cl.experiments.report.audit import audit_page
from bayes_cl.experiments.storage import configuration
from bayes_cl.experiments.storage.audit_folder import AuditFolder
from bayes_cl.experiments.storage.migration import audit_identities
from bayes_cl.experiments.storage.spreadsheets import write_csv
from bayes_cl.frames import is_frame
from bayes_cl.memory import require_memory
from bayes_cl.models import Model
from bayes_cl.models.base import SMALL
from bayes_cl.models.tasks import read_batches, widened
from bayes_cl.randomness import seeded
from bayes_cl.task import Task, as_task, count_rows, groupings_of

USUAL_SCHEMES = ("vcl", "vcl:covariance=full", "laplace", "adf", "smc")
REFITS = ("nuts", "nuts+weighted")  # usual too, unless the model is a network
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

    The truth is the closed form, or else NUTS. A series is judged by its parameters and evidence,
    in the given order alone.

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
        warn(message)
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
        self.batches: list[Any] = []
        try:
            read = read_batches(model, [*(task for task, _ in pairs), *tests])
            self.tasks = read[: len(pairs)]
            self.probes = read[len(pairs) :] or self.tasks
        except InputError:
            self.batches = [task for task, _ in pairs]
            if isinstance(self.batches[0], Task) or (found := _series(model, self.batches)) is None:
                raise
            if predictions_only:
                raise InputError("the audit of a series judges its parameters alone") from None
            (model, self.tasks), self.probes, orders = found, [], 1
        if points := list(model.initial_points(self.tasks[0])):
            raise InputError(
                f"there is no exact posterior with a point estimate, as {points[0]!r} is"
            )
        # The schemes and the truth must share one prior, and BatchNorm's statistics.
        if model.network:
            with seeded(seed):
                measured = model.network.with_statistics(self.tasks[0], None)
            if measured.points:
                model = measured.restricted(
                    list(model.layout(self.tasks).keys() - measured.likelihood.sites.keys()), {}
                )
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
        if schemes is None and not predictions_only and not model.anatomy(self.tasks).hidden_layers:
            self.arms |= name_arms(REFITS, coreset, None)
        self.settings: dict[str, Any] = {
            "orders": orders,
            "chains": chains,
            "draws": draws,
            "seed": seed,
        }
        self.settings["parameters"] = not predictions_only

    @cached_property
    def config(self) -> dict[str, Any]:
        """All but the model, which its fingerprint stands for."""
        data: list[Any] = [
            [task.head, task.rows, task.constants, task.weights]
            for task in (*self.tasks, *self.probes)
        ]
        data += [[one.labels] for one in groupings_of(self.tasks) if one.labels]
        arms = {
            name: [configuration.as_run(arm.scheme, self.model, self.tasks, 0), arm.coreset]
            for name, arm in self.arms.items()
        }
        return {
            "data": configuration.digest(configuration.describe(data)),
            "arms": configuration.describe(arms),
            "settings": self.settings,
        }

    def usual_folder(self) -> Path:
        """One for each audit. An edit that changes the model's densities clearly gets another."""
        found = self._own_model.fingerprint
        sums = [[sum(map(sum, one["sums"]))] for one in found["surveys"] if one]
        rounded = [f"{value:.3g}" for row in found["log_densities"] + sums for value in row]
        digest = configuration.digest([self.config, found["shapes"], rounded])
        return Path("results", f"audit-{self.name}-{digest[:6]}")

    def run(
        self,
        out: str | os.PathLike[str] | None,
        progress: bool = False,
        notes: Sequence[str] = (),
        command: str | None = None,
    ) -> Audit:
        schemes = {name: (arm.scheme, arm.coreset) for name, arm in self.arms.items()}
        auditor = Auditor(
            self.model,
            self.tasks,
            self.probes,
            self.held_out,
            show_progress=progress,
            batches=self.batches,
            **self.settings,
        )
        if out is None:
            return auditor.run(schemes)
        identities = partial(audit_identities, self.model, self.tasks, self.probes, self.config)
        folder = AuditFolder(Path(out).expanduser(), identities)
        with folder.claimed(self.config, {"model": self._own_model}, command):
            result = replace(auditor, keep=folder.keep).run(schemes)
            write_csv(result.frame, folder.path / "audit.csv")
            write_csv(result.references, folder.path / "references.csv")
            audit_page(result, self.name, notes, command).write(folder.path / "report.html")
            folder.finish(result.findings)
        return result

    @cached_property
    def _own_model(self) -> configuration.ModelOnData:
        return configuration.ModelOnData(self.model, lambda: self.tasks)


def _series(model: Any, batches: Sequence[Any]) -> tuple[Model, list[Task]] | None:
    """If the model is one, its view through a filter, and all the rows after each batch."""
    series, first = as_learnt(model, batches[0])
    if not series.series:
        return None
    tasks = [series.finer(first) or first]
    for batch in batches[1:]:
        tasks.append(series.read(Arguments.of(batch, None, None, {}), tasks[-1]))
    return series, tasks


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
