"""`bayes-cl pruning`."""

from __future__ import annotations

import itertools
import math
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from bayes_cl.cli import options
from bayes_cl.errors import InferenceWarning, InputError, require_positive

if TYPE_CHECKING:
    from bayes_cl.data import Stream
    from bayes_cl.diagnostics.pruning import Pruning
    from bayes_cl.task import Task

_USUAL = "vcl:start=fresh,lr=0.02,scale_lr=0.02,batch_size=256"


def pruning(
    ctx: Context,
    data: options.Data = "split-digits",
    scheme: Annotated[
        str | None,
        Option(metavar="SPEC", help=f"A scheme with a Gaussian posterior. By default {_USUAL}."),
    ] = None,
    epochs: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="For each task. For the default scheme 100, or 1,000 steps if more.",
        ),
    ] = None,
    threshold: Annotated[
        float,
        Option(metavar="NATS", help="A unit is active above this mean KL of its incoming weights."),
    ] = 0.02,
    snr: Annotated[
        float,
        Option(
            min=0,
            metavar="SDS",
            help="…and only if some outgoing weight's mean is this far from zero.",
        ),
    ] = 1.0,
    coreset: options.Coreset = None,
    seed: options.Seed = 0,
    out: options.Out = None,
    data_dir: options.DataDir = None,
    scenario: options.Scenario = None,
    tasks: options.Tasks = None,
    model: options.Model = None,
    hidden: options.Hidden = None,
    prior_scale: options.PriorScale = None,
    target: options.Target = None,
    task_column: options.TaskColumn = None,
    kind: options.Kind = None,
    device: options.Device = "cpu",
) -> None:
    """Find which hidden units each task switches on, and prove it by removing the rest."""
    from bayes_cl.continual import Learner
    from bayes_cl.diagnostics.pruning import analysis
    from bayes_cl.diagnostics.pruning.units import gaussian_of
    from bayes_cl.experiments.inputs.networks import require_device
    from bayes_cl.experiments.inputs.own_models import build_model
    from bayes_cl.experiments.inputs.specs import parse_coreset, parse_scheme, split_arm

    require_positive(threshold=threshold, snr=snr or None)
    require_device(device)
    spec, attached = split_arm(scheme or _USUAL)
    # A bad spec is refused before any data load.
    parse_scheme(spec, {"epochs": epochs} if epochs else None)
    policy = parse_coreset(attached or coreset or "none")
    if model is None:  # the papers saw the effect under N(0, 1)
        prior_scale = prior_scale or "1"
    source = options.model_source(model, hidden, prior_scale)
    stream = options.load_stream(
        data,
        data_dir=data_dir,
        scenario=scenario,
        tasks=tasks,
        target=target,
        task_column=task_column,
        kind=kind,
    )
    if scheme is None and epochs is None:
        epochs = max(100, math.ceil(1000 / math.ceil(len(stream[0].train) / 256)))
    learner = Learner(
        build_model(source, stream, seed, device),
        parse_scheme(spec, {"epochs": epochs} if epochs else None),
        policy,
        seed,
    )
    network = learner.model.require_network("pruning")
    analysis.prunable_layers(network, [learner.prepare(_first_rows(stream))])
    folder = _claim(out, stream)
    history = []
    for index, task in enumerate(stream):
        with warnings.catch_warnings(action="ignore", category=InferenceWarning):
            info = learner.update(task.x, task.y, head=task.head)
            gaussian_of(learner, task.head)
        history.append(learner.snapshot())
        print(
            "; ".join([f"task {index} took {info.seconds:.1f} s", *info.warnings]), file=sys.stderr
        )
    result = analysis.pruning(history, stream, threshold=threshold, snr=snr)
    _write(result, folder, ctx.obj, f"{stream.name}, {stream.scenario}-incremental")
    print(f"{result}\nReport: {folder / 'report.html'}")


def _first_rows(stream: Stream) -> Task:
    from bayes_cl.task import Task

    return Task(stream[0].x[:2], stream[0].y[:2], stream[0].head)


def _claim(out: Path | None, stream: Stream) -> Path:
    """A folder with no earlier report, made before the training so that a mistake costs none."""
    from bayes_cl.experiments.runs.pruning import TABLES

    if out is None:
        names = (
            Path("results", f"pruning-{Path(stream.name).stem}-{number}")
            for number in itertools.count(1)
        )
        out = next(name for name in names if not name.exists())
    elif taken := [
        name
        for name in ("report.html", *(f"{table}.csv" for table in TABLES))
        if (out / name).exists()
    ]:
        raise InputError(f"{out} already holds a {taken[0]}; choose another folder")
    out.mkdir(parents=True, exist_ok=True)
    return out


def _write(result: Pruning, folder: Path, command: str, data: str) -> None:
    from bayes_cl.diagnostics.pruning.report import write_pruning
    from bayes_cl.experiments.runs.pruning import write_tables

    result.learner.save(folder / "learner.safetensors")
    write_tables(result, folder)
    write_pruning(result, folder / "report.html", command, data)
