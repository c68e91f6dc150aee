"""Several schemes or models on one stream, under the same seeds."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from bayes_cl.continual import Learner
from bayes_cl.data import Stream
from bayes_cl.errors import LIMITS, InputError, require_choice, require_count, warn
from bayes_cl.experiments import report
from bayes_cl.experiments.inputs import own_code
from bayes_cl.experiments.inputs.arms import ArmLike, is_several, name_arms
from bayes_cl.experiments.inputs.candidates import alike
from bayes_cl.experiments.inputs.named_data import as_learnt, named_stream
from bayes_cl.experiments.inputs.networks import Network, require_device
from bayes_cl.experiments.inputs.own_models import as_program, build_model
from bayes_cl.experiments.inputs.sources import open_stream
from bayes_cl.experiments.results import Results
from bayes_cl.experiments.runs import pools
from bayes_cl.experiments.runs.progress import Bars
from bayes_cl.experiments.runs.running import Job, perform
from bayes_cl.experiments.storage import configuration
from bayes_cl.experiments.storage.comparison_folder import ComparisonFolder, planned
from bayes_cl.experiments.storage.records import Run
from bayes_cl.experiments.storage.spreadsheets import write_csv
from bayes_cl.models import Model
from bayes_cl.models.programs.program import Program
from bayes_cl.models.tasks import prepare_like
from bayes_cl.task import Task

USUAL_SCHEMES = ("finetune", "joint", "vcl", "laplace", "adf", "smc", "owm")

Schemes = ArmLike | Iterable[ArmLike] | Mapping[str, ArmLike]
Orders = int | Sequence[Sequence[int]]


def compare(
    data: Stream | str | Sequence[Any] = "split-digits",
    schemes: Schemes | None = None,
    *,
    model: Any = None,
    coreset: Any = None,
    seeds: int | Iterable[int] = 3,
    orders: Orders = 1,
    validation: float | None = None,
    evaluate: str = "each",
    ood: Any = None,
    device: str = "cpu",
    out: str | os.PathLike[str] | None = None,
    workers: int | None = 1,
    threads: int = 1,
    scheduler: str | None = None,
    progress: bool = True,
    command: str | None = None,
) -> Results:
    """Run each scheme on the stream under each seed.

    A run that fails is recorded, and the others finish.

    Args:
        data: a stream from `bayes_cl.data`, or the name of a standard one. For a program, also a
            list of dicts or data frames of named data, of which a quarter of each is held out
            unless `evaluate` is "prequential". Each program reads its own columns.
        schemes: schemes, specs such as "laplace:covariance=kronecker", or `Arm`s; or a dict that
            names them. By default finetune, joint, vcl, laplace, adf, smc and owm; or for several
            models, auto.
        model: a `Network` (the default), a model, a module, a
            Pyro or NumPyro program, a factory, or "file.py:name"; or a list or a dict of these,
            which each meet every scheme.
        coreset: a coreset or its spec, for each arm that has none of its own.
        seeds: how many, from 0; or which. A seed decides the first weights, and all that the
            learner draws.
        orders: how many task orders, the stream's own and then random ones; or the orders
            themselves.
        validation: score on this fraction of the training rows, held out, and leave the test rows
            unread.
        evaluate: the test rows after "each" task, or only after the "last", which is cheaper but
            measures no forgetting; or "prequential": hold nothing out, and score each task before
            it is learnt.
        ood: inputs from another distribution, or a stream whose test inputs they are. After the
            last task, `auroc` is how well the predictions' entropy tells them from the test rows.
        device: a torch device.
        out: a folder for results.csv, report.html and checkpoints. The same call goes on where it
            stopped, and more seeds or schemes can be added.
        workers: runs at a time, each in its own process; None for as many as the cores allow.
        threads: for each run.
        scheduler: the address of a Dask scheduler, to use in place of local workers.
        progress: whether to show it.
        command: the command line to record with the results.
    """
    require_count(workers=workers, threads=threads)
    schemes = usual_schemes(model) if schemes is None else schemes
    comparison = Comparison(
        data, schemes, model, coreset, seeds, orders, validation, evaluate, device, ood=ood
    )
    results = comparison.run(out, workers, threads, scheduler, progress, command)
    for remark in results.remarks:
        warn(remark)
    return results


class Comparison:
    """A checked experiment: all that decides the figures, but not where they are computed.

    Its `data` may also be a list with a stream of named data for each of several models.
    """

    def __init__(
        self,
        data: Stream | str | Sequence[Any],
        schemes: Schemes,
        model: Any = None,
        coreset: Any = None,
        seeds: int | Iterable[int] = 3,
        orders: Orders = 1,
        validation: float | None = None,
        evaluate: str = "each",
        device: str = "cpu",
        of_preset: bool = False,
        ood: Any = None,
    ) -> None:
        require_choice("evaluate", evaluate, "each", "last", "prequential")
        require_device(device := str(device))
        self.of_preset = of_preset
        self.own_models: dict[str, configuration.ModelOnData] = {}
        self.arms = name_arms(schemes, coreset, model)
        self.seeds = list_seeds(seeds)
        require_runs(len(self.arms), self.seeds, orders)
        prequential = evaluate == "prequential"
        if prequential and (validation is not None or orders != 1):
            raise InputError(
                'evaluate="prequential" takes all the rows as they come, so it has no validation '
                "and no other orders"
            )
        stream, own = self._streams(data, model, prequential, device)
        if ood is not None:
            if prequential:
                raise InputError('evaluate="prequential" has no test rows to tell ood rows from')
            stream = stream.with_ood(ood)
        if validation is not None:
            stream = stream.validation(validation)
            own = {name: one.validation(validation) for name, one in own.items()}
        self.stream = stream
        self.streams = dict.fromkeys(self.arms, stream) | own
        if not prequential and (empty := [task.name for task in stream if not len(task.test)]):
            raise InputError(f"task {empty[0]!r} has no test rows to score")
        orders = _orders(orders, stream)
        self.config: dict[str, Any] = {
            "validation": validation,
            "data": (described := configuration.describe_stream(stream)),
            "arms": self._describe_arms(described["digest"], device),
            "seeds": self.seeds,
            "orders": orders,
            "evaluate": evaluate,
            "device": device,
        }

    def usual_folder(self) -> Path:
        """A folder that only this experiment with these libraries has, whatever the seeds."""
        digest = configuration.digest([self.config | {"seeds": None}, configuration.versions()])
        return Path("results", f"{Path(self.stream.name).stem}-{digest[:6]}")

    def run(
        self,
        out: str | os.PathLike[str] | None = None,
        workers: int | None = 1,
        threads: int = 1,
        scheduler: str | None = None,
        progress: bool = True,
        command: str | None = None,
        keep_checkpoints: bool = False,
    ) -> Results:
        require_count(workers=workers, threads=threads)
        place = (workers, threads, scheduler, progress)
        if out is None:
            runs = self._finish(None, *place)
            return Results(self.config, runs, configuration.versions(), command)
        folder = ComparisonFolder(
            Path(out).expanduser().resolve(), keep_checkpoints, self.of_preset
        )
        with folder.claimed(self.config, self.own_models, command):
            self._finish(folder, *place)
            results = Results.load(folder.path)
            write_csv(results.frame, folder.path / "results.csv")
            write_csv(results.summary().reset_index(), folder.path / "summary.csv")
            report.write_comparison(results, folder.path / "report.html")
        return results

    def _finish(
        self,
        folder: ComparisonFolder | None,
        workers: int | None,
        threads: int,
        scheduler: str | None,
        progress: bool,
    ) -> tuple[Run, ...]:
        """Make the runs that the folder lacks. It is an error only if none at all succeeds."""
        config = self.config
        runs = list(folder.runs(config)) if folder else planned(config)
        settings = config["evaluate"], config["device"], threads, folder
        jobs = [
            Job(Run(*run.key), self.arms[run.scheme], config["orders"][run.order], *settings)
            # Whatever ends first is already paired.
            for run in sorted(runs, key=lambda run: (run.seed, run.order))
            if not run.finished
        ]
        latest = {run.key: run for run in runs}
        bars = Bars(runs, len(self.stream), progress)
        with bars.display, closing(self._perform(jobs, workers, scheduler, bars)) as ticks:
            for ended in ticks:
                for run in ended:
                    latest[run.key] = run
                    if folder:
                        folder.write(run)
                    bars.end(run)
                if folder:
                    bars.update(folder.tasks_done(runs))
        if not any(run.finished for run in latest.values()):
            first = next(iter(latest.values()))
            error = InputError(
                f"{first.scheme} "
                f"failed{', as did all the others' * (len(self.arms) > 1)}: {first.error}"
            )
            error.add_note(first.traceback or "")
            raise error
        return tuple(latest.values())

    def _perform(
        self, jobs: list[Job], workers: int | None, scheduler: str | None, bars: Bars
    ) -> Generator[list[Run], None, None]:
        if not jobs:
            return
        workers = min(
            len(jobs), workers or pools.usual_workers(self.stream, jobs[0].threads, jobs[0].device)
        )
        if scheduler is not None:
            yield from pools.on_cluster(jobs, self.streams, scheduler, bars.say)
        elif workers > 1:
            yield from pools.on_processes(jobs, self.streams, workers)
        else:
            for job in jobs:
                stream = self.streams[job.run.scheme]
                yield [perform(job, stream, lambda run: bars.update({run.key: len(run.steps)}))]

    def _streams(
        self, data: Any, model: Any, prequential: bool, device: str
    ) -> tuple[Stream, dict[str, Stream]]:
        """The comparison's stream, and that of each arm whose program reads the batches itself."""
        data = open_stream(data) if isinstance(data, str) else data
        if isinstance(data, Stream) and len(data):
            is_ready = not prequential or getattr(data[0], "prequential", False)
            return data if is_ready else data.prequential(), {}
        # The comparison's own model comes first, since it decides which rows are held out.
        shared = own_code.load(model) if isinstance(model, str) else model
        sources = {id(shared): ("the model", None if is_several(model) else shared)}
        for name, arm in self.arms.items():
            sources.setdefault(id(arm.model), (name, arm.model))
        programs = {
            name: one for name, source in sources.values() if (one := as_program(source, device))
        }
        if not (isinstance(data, list) and data and programs):
            raise InputError(
                "data must be a stream of one task or more, such as bayes_cl.data.table(…) returns"
            )
        if not isinstance(data[0], Stream):
            data = [named_stream(one, data, prequential=prequential) for one in programs.values()]
        streams = alike(dict(zip(programs, zip(programs.values(), data, strict=True), strict=True)))
        names = {name: sources[id(arm.model)][0] for name, arm in self.arms.items()}
        return data[0], {arm: streams[name] for arm, name in names.items() if name in streams}

    def _describe_arms(self, digest: str, device: str) -> dict[str, Any]:
        models = {}
        described = {}
        for name, arm in self.arms.items():
            if id(arm.model) not in models:
                stream = self.streams[name]
                model = build_model(arm.model, stream, 0, device)
                if (given := getattr(stream[0], "given", None)) is not None:
                    model = as_learnt(cast(Program, model), given)[0]
                facts = configuration.describe_model(arm.model, model, stream)
                if stream is not self.stream:
                    read = configuration.describe_stream(stream)["digest"]
                    facts |= {"data": read} if read != digest else {}
                own = configuration.ModelOnData(model, partial(_prepared, model, stream))
                models[id(arm.model)] = own, facts
            own, facts = models[id(arm.model)]
            Learner(own.model, arm.scheme, arm.coreset)  # refuses what is no scheme or coreset
            if not isinstance(arm.model, Network | None):  # which its settings describe whole
                self.own_models[name] = own
            rows = 0 if arm.coreset else min(len(task.train) for task in self.streams[name])
            scheme = configuration.as_run(arm.scheme, own.model, own.tasks(), rows)
            settings = {"scheme": scheme, "coreset": arm.coreset, "draws": arm.draws}
            described[name] = configuration.describe(settings) | {"model": facts}
        return described


def _prepared(model: Model, stream: Stream) -> Iterator[Task]:
    return (prepare_like(model, task.data, None) for task in stream)


def usual_schemes(model: Any) -> Sequence[str]:
    return ["auto"] if is_several(model) else USUAL_SCHEMES


def require_runs(arms: int, seeds: Sequence[int], orders: Orders) -> None:
    """Refuse too many runs. It needs no data, so it comes before any are read."""
    count = len(orders) if isinstance(orders, Iterable) else orders
    require_count(orders=count)
    require_count(runs=arms * len(seeds) * count)


def list_seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        require_count(seeds=seeds)
        return list(range(seeds))
    listed = list(itertools.islice(seeds, LIMITS["seeds"] + 1))
    if len(listed) > LIMITS["seeds"]:
        raise InputError(f"seeds lists more than the limit of {LIMITS['seeds']:,}")
    if not listed or not all(isinstance(seed, int | np.integer) and seed >= 0 for seed in listed):
        raise InputError(f"seeds must be a count, or a list of whole numbers from 0, not {seeds!r}")
    return sorted(set(map(int, listed)))


def _orders(orders: Orders, stream: Stream) -> list[list[int]]:
    if isinstance(orders, Iterable):
        listed = [list(map(int, order)) for order in orders if isinstance(order, Iterable)]
        if not listed or len(set(map(tuple, listed))) < len(orders):
            raise InputError(
                "orders must be a count, or a list of different task "
                "orders such as [[0, 1], [1, 0]]"
            )
        for order in listed:
            stream.reordered(order)
        return listed
    if orders > (most := math.factorial(len(stream))):
        raise InputError(
            f"{len(stream)} tasks can be run in at most {most:,} orders, not {orders:,}"
        )
    # RandomState's stream is the same in every version of NumPy.
    generator = np.random.RandomState(0)
    found = {tuple(range(len(stream))): None}
    while len(found) < orders:
        found[tuple(generator.permutation(len(stream)).tolist())] = None
    return [list(order) for order in found]
