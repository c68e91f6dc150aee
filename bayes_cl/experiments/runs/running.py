"""One run: a scheme learns a stream, and is scored and checkpointed after each task."""

from __future__ import annotations

import dataclasses
import json
import math
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from bayes_cl.continual import Learner
from bayes_cl.continual.learner import caught_up
from bayes_cl.data.generative import ClassTask
from bayes_cl.data.stream import Stream, StreamTask
from bayes_cl.diagnostics import metrics
from bayes_cl.errors import InferenceWarning, InputError
from bayes_cl.experiments.inputs.arms import Arm
from bayes_cl.experiments.inputs.named_data import NamedTask
from bayes_cl.experiments.inputs.own_code import one_line
from bayes_cl.experiments.inputs.own_models import build_model
from bayes_cl.experiments.runs.generative import score_class
from bayes_cl.experiments.storage.comparison_folder import ComparisonFolder
from bayes_cl.experiments.storage.folder import recall, store
from bayes_cl.experiments.storage.records import Run, Step
from bayes_cl.labels import with_labels
from bayes_cl.models.prediction import Prediction
from bayes_cl.posteriors import Particles
from bayes_cl.progress import reporting
from bayes_cl.task import Head


@dataclass(frozen=True)
class Job:
    """All that a run needs but the data. `run` is as far as it has come."""

    run: Run
    arm: Arm
    order: list[int]
    evaluate: str
    device: str
    threads: int
    folder: ComparisonFolder | None


def perform(job: Job, stream: Stream, notify: Callable[[Run], object] = lambda run: None) -> Run:
    """Finish the run, or record why it failed. Only a failure to write is raised."""
    # A cluster's worker may not see the folder, and then works without checkpoints.
    folder = job.folder if job.folder and job.folder.holds_experiment() else None
    run = folder.read(job.run) if folder else job.run
    with _threads(job.threads), reporting(bar=False):  # the comparison has its own
        progress = _learn(job, run, stream, folder)
        while not run.finished:
            try:
                run, learner = next(progress)
            except Exception as error:
                return failed(run, error)
            if folder:
                if folder.keeps_checkpoints or not run.finished:
                    store(folder.checkpoint(run), learner)
                folder.write(run)
            notify(run)
    return run


def failed(run: Run, error: BaseException) -> Run:
    return replace(run, error=one_line(error), traceback="".join(traceback.format_exception(error)))


def _learn(
    job: Job, run: Run, stream: Stream, folder: ComparisonFolder | None
) -> Iterator[tuple[Run, Learner]]:
    arm = job.arm
    stream = stream.reordered(job.order)
    model = build_model(arm.model, stream, run.seed, job.device)
    learner = Learner(model, arm.scheme, arm.coreset, run.seed)
    if folder and run.steps:
        # Without its checkpoint the run begins again, and comes to the same figures.
        learner = recall(folder.checkpoint(run), like=learner) or learner
    steps = run.steps[: len(learner.history)]
    for index in range(len(steps), len(stream)):
        last = index == len(stream) - 1
        seen = stream[: index + 1]
        if job.evaluate == "prequential":
            steps += (_prequential_step(learner, seen, arm.draws),)
        else:
            seen = seen if last else replace(seen, ood=None)
            steps += (_step(learner, seen, last or job.evaluate == "each", arm.draws),)
        yield Run(*run.key, steps, finished=last), learner


def _prequential_step(learner: Learner, seen: Stream, draws: int | None) -> Step:
    """Predict the last of `seen`, and then learn it."""
    task = seen[-1]
    figures: dict[str, float] = {}
    method, bins = None, []
    with _inference_warnings() as messages:
        if _can_predict(learner, task):
            prediction = _predict(learner, task, draws)
            figures, counts = metrics.score(prediction, _outcomes(learner, task))
            method, bins = prediction.method, counts.tolist()
    step = _step(learner, seen, False, draws)
    info = learner.history[-1]
    score = _joint_score(learner, task)
    if score is None and figures and _explains_one_site(learner, task):
        score = -len(task.test) * figures["nll"]
        if method != "mean":  # given a point, the rows are independent, and nothing is lost
            note = "; ".join(filter(None, [info.note, "scored row by row"]))
            step = replace(step, info=step.info | {"note": note})
    ahead = {**_in_users_units(figures, seen), "rows": len(task.test)} if figures else {}
    if score is not None:
        ahead = {"score": score - info.rows * math.log(_target_scale(seen)), **ahead}
    if info.score_error is not None:
        ahead["score_error"] = info.score_error
    messages = list(dict.fromkeys(messages + step.warnings))
    return replace(step, warnings=messages, prediction=method, bins=bins, ahead=ahead)


def _joint_score(learner: Learner, task: StreamTask) -> float | None:
    """The update's own, unless it is a bound or a network's evidence: their errors would rank."""
    info, model = learner.history[-1], learner.model
    is_deep = model.is_neural or model.anatomy([learner.template(task.head)]).hidden_layers
    is_rough = info.score_error is None and (is_deep or info.evidence_kind == "ELBO")
    return None if is_rough else info.score


def _can_predict(learner: Learner, task: StreamTask) -> bool:
    """A new head predicts nothing yet, and nor does a class that has just arrived."""
    if task.head not in learner.heads or isinstance(task, ClassTask) or not len(task.test):
        return False
    classes = learner.template(task.head).roles.classes
    return not classes or set(task.test_y.tolist()) <= set(classes)


def _explains_one_site(learner: Learner, task: StreamTask) -> bool:
    schema = learner.model.schema([learner.template(task.head)])
    return len(schema.observed.keys() - schema.penalties) <= 1


def _step(learner: Learner, seen: Stream, evaluate: bool, draws: int | None) -> Step:
    """Learn the last of `seen`, and score them all."""
    data = getattr(seen[-1], "given", None) or caught_up(learner, seen[-1].data)
    with _inference_warnings() as messages:
        began = time.perf_counter()
        info = learner.update(data)
        for known in learner.heads if evaluate else ():
            # Refining on the coreset is training, and is timed as such.
            learner.posterior_for(known)
        seconds = time.perf_counter() - began
        scores = []
        bins = []
        pictures = []
        method = None
        for task in seen if evaluate else ():
            if isinstance(task, ClassTask):
                figures, method, picture = score_class(learner, task, draws)
                scores.append(_in_users_units(figures, seen))
                pictures.append(picture)
                continue
            prediction = _predict(learner, task, draws)
            figures, counts = metrics.score(prediction, _outcomes(learner, task))
            scores.append(_in_users_units(figures, seen))
            if seen.ood is not None:  # under the task's permutation, if it has one
                rows = replace(task.test, inputs=seen.ood, rows=torch.arange(len(seen.ood)))
                outside = learner.predict(rows.x, task.head, draws=draws)
                scores[-1]["auroc"] = metrics.auroc(*map(_entropies, (prediction, outside)))
            bins.append(counts)
            method = prediction.method
    calibration = np.sum(bins, 0).tolist() if bins else []
    return Step(
        _plain(dataclasses.asdict(info)),
        seconds,
        messages,
        _sds(learner, seen[-1].head),
        scores,
        method,
        calibration,
        pictures,
    )


def _predict(learner: Learner, task: StreamTask, draws: int | None) -> Prediction:
    """Outside the task scenario there is no head, so the learner is not told the task."""
    if not isinstance(task, NamedTask):
        return learner.predict(task.test_x, task.head, draws=draws)
    rows = caught_up(learner, task.test_data)
    return learner.predict(rows, draws=draws)[str(task.site)]


def _entropies(prediction: Prediction) -> torch.Tensor:
    return prediction.entropy.reshape(len(prediction.mean), -1).sum(1).cpu()


def _outcomes(learner: Learner, task: StreamTask) -> Any:
    """Those of the test rows, as a user would give them."""
    if not isinstance(task, NamedTask):
        return task.test_y
    site = learner.model.schema([task.batch]).row_sites[str(task.site)]
    return with_labels(task.batch.roles.groupings, site.column, task.test_y)


def _in_users_units(figures: dict[str, float], stream: Stream) -> dict[str, float]:
    if any(map(math.isnan, figures.values())):
        raise InputError("the predictions are not numbers; the fit has diverged")
    if "rmse" not in figures:
        return figures
    scale = _target_scale(stream)
    return {"rmse": figures["rmse"] * scale, "nll": figures["nll"] + math.log(scale)}


def _target_scale(stream: Stream) -> float:
    """A table's target may have been standardised."""
    return float(getattr(stream, "target_scale", 1.0))


def _sds(learner: Learner, head: Head) -> dict[str, list[float]]:
    posterior = learner.carried
    sites = learner.model.layout([learner.template(head)])
    if isinstance(posterior, Particles):
        variances = {
            name: value for name, value in posterior.variance.items() if name in posterior.values
        }
        variances = variances if len(posterior) > 1 else {}
    else:
        variances = posterior.split(sites)[0].variance
    sds = {
        name: value.sqrt().flatten().cpu().numpy()
        for name, value in variances.items()
        if name in sites
    }
    if sds:
        sds["all"] = np.concatenate(list(sds.values()))
    return {name: np.quantile(values, [0.05, 0.5, 0.95]).tolist() for name, values in sds.items()}


def _plain(value: Any) -> Any:
    """As it will read back from JSON."""
    return json.loads(
        json.dumps(value, default=lambda odd: odd.tolist() if hasattr(odd, "tolist") else str(odd))
    )


@contextmanager
def _inference_warnings() -> Iterator[list[str]]:
    """Collect the library's warnings, which belong with the results. Others are shown as usual."""
    messages: list[str] = []
    show = warnings.showwarning

    def collect(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if not issubclass(category, InferenceWarning):
            show(message, category, *place)
        elif str(message) not in messages:
            messages.append(str(message))

    with warnings.catch_warnings(action="always", category=InferenceWarning):
        warnings.showwarning = collect  # type: ignore[assignment]
        yield messages


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
