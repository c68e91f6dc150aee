"""The audit itself: run each scheme, and set it against references after each task."""

from __future__ import annotations

import itertools
import math
import operator
import random
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from bayes_cl.continual import Learner
from bayes_cl.continual.learner import caught_up
from bayes_cl.continual.step import advance
from bayes_cl.diagnostics.auditing import gaps
from bayes_cl.diagnostics.auditing.beliefs import DRAWS, Array, Belief, Evaluator
from bayes_cl.diagnostics.auditing.findings import Traits
from bayes_cl.diagnostics.auditing.gaps import Row
from bayes_cl.diagnostics.auditing.progress import steps
from bayes_cl.diagnostics.auditing.references import Reference, reference
from bayes_cl.diagnostics.auditing.result import COLUMNS, EXACT, Audit, Sketch
from bayes_cl.engines.importance import pareto_k
from bayes_cl.engines.target import Target
from bayes_cl.errors import InferenceWarning, InputError
from bayes_cl.models import Model
from bayes_cl.models.prediction import predict
from bayes_cl.models.tasks import widened
from bayes_cl.pasts import Lesson
from bayes_cl.pasts.coresets import Coreset
from bayes_cl.posteriors import Gaussian, Particles, Posterior, Sites
from bayes_cl.randomness import derive_seed, seeded
from bayes_cl.schemes import ADF, Info, Scheme
from bayes_cl.task import Task, merge_by_head

_PROBE_ROWS = 256
# The two targets.
_WHOLE = "all the data so far"
_STEP = "previous posterior × new likelihood"


@dataclass
class Auditor:
    """One audit of prepared `tasks`.

    Predictions are compared on rows of `probes`, which has a task for each. A series has none:
    its `tasks` are all the rows so far, and the learners are given its `batches`.
    """

    model: Model
    tasks: Sequence[Task]
    probes: Sequence[Task]
    held_out: bool  # whether the probes are test rows
    parameters: bool  # whether to judge the parameters, or the predictions alone
    chains: int
    draws: int | None
    orders: int
    seed: int
    show_progress: bool = False
    batches: Sequence[Any] = ()
    # keep(key, make, like=None) is make(), or what that gave before the audit was stopped; the two
    # agree, as each result has a seed of its own. A learner is read back with another `like` it.
    keep: Callable[..., Any] = field(default_factory=lambda: _make_anew)
    _rows: list[tuple] = field(default_factory=list)
    _references: list[dict[str, Any]] = field(default_factory=list)
    _sketches: dict[tuple[str, int], Sketch] = field(default_factory=dict)
    _remarks: dict[str, list[str]] = field(default_factory=dict)
    _first_scores: dict[tuple[str, int], Array] = field(default_factory=dict)

    def run(self, schemes: Mapping[str, tuple[Scheme, Coreset | None]]) -> Audit:
        reordered = self.orders > 1 and len(self.tasks) > 1
        total = len(schemes) * (1 + len(self.tasks) + reordered) + len(self.tasks)
        with (
            steps(total, self.show_progress) as begin,
            warnings.catch_warnings(),
            seeded(self.seed),
        ):
            warnings.simplefilter("ignore", InferenceWarning)  # the findings carry them
            runs = self._learn_all(schemes, begin)
            share = max(1, _PROBE_ROWS // len(self.tasks))
            self.probes = [probe[:: math.ceil(len(probe) / share)] for probe in self.probes]
            for index in range(len(self.tasks)):
                begin(f"finding the truth after task {index}")
                first = index if self.batches else 0
                seen = merge_by_head(widened(self.model, self.tasks[first : index + 1]))
                probes = [self.probes[task] for task in self._known(seen)]
                evaluator = Evaluator(
                    self.model, seen, widened(self.model, [*seen, *probes])[len(seen) :]
                )
                truth = self._reference(
                    EXACT, index, Target(self.model, Gaussian(), seen), evaluator
                )
                self._describe_truth(index, truth, evaluator)
                for name, learners in runs.items():
                    begin(f"checking {name} after task {index}")
                    with seeded(derive_seed(self.seed, "judge", index)):
                        self._audit_step(name, learners, index, truth, evaluator)
            for name, learners in runs.items() if reordered else ():
                begin(f"running {name} on the tasks in other orders")
                with seeded(derive_seed(self.seed, "orders")):
                    self._reorder(name, learners[-1], truth, evaluator)
        traits = {name: _traits(runs.get(name), self._remarks.get(name, [])) for name in schemes}
        frame = pd.DataFrame(self._rows, columns=COLUMNS)
        references = pd.DataFrame(self._references)
        return Audit(frame, references, not self.parameters, self.held_out, traits, self._sketches)

    def _learn_all(
        self, schemes: Mapping[str, tuple[Scheme, Coreset | None]], begin: Callable[[str], None]
    ) -> dict[str, list[Learner]]:
        """Each scheme's learner after each task. One that fails is left out, unless all do."""
        runs = {}
        errors = []
        for name, (scheme, coreset) in schemes.items():
            begin(f"running {name}")
            try:
                learner = Learner(self.model, scheme, coreset, self.seed)
                runs[name] = self._learn(learner, self.batches or self.tasks, ("learner", name))
            except InputError as error:
                errors.append(error)
                self._remarks[name] = [str(error)]
        if not runs:
            raise errors[0]
        return runs

    def _learn(self, learner: Learner, tasks: Iterable[Task], key: tuple) -> list[Learner]:
        """The learner after each task."""
        snapshots = []
        for index, task in enumerate(tasks):
            learner = self.keep((*key, index), partial(_updated, learner, task), like=learner)
            _predictive_posterior(learner)  # refining on a coreset may fail too
            snapshots.append(learner)
        return snapshots

    def _known(self, seen: Sequence[Task]) -> list[int]:
        """The tasks whose heads and groups are all among those seen."""
        heads = {task.head for task in seen}
        layout = self.model.layout(seen)
        return [
            index
            for index, probe in enumerate(self.probes)
            if probe.head in heads
            and all(
                site in layout and all(map(operator.le, shape, layout[site]))
                for site, shape in self.model.layout([probe]).items()
            )
        ]

    def _reference(self, name: str, index: int, target: Target, evaluator: Evaluator) -> Reference:
        with seeded(derive_seed(self.seed, "reference", index, name == EXACT)):
            found = reference(
                target,
                evaluator,
                self.parameters,
                self.chains,
                self.draws,
                whole=name == EXACT,
                keep=lambda thinning, make: self.keep(("reference", name, index, thinning), make),
            )
        self._references.append(
            {
                "scheme": name,
                "after_task": index,
                "target": _WHOLE if name == EXACT else _STEP,
                "method": "NUTS" if found.chains else "closed form",
                **vars(found.checks),
                "trusted": not found.checks.problem,
                "problem": found.checks.problem,
            }
        )
        return found

    def _describe_truth(self, index: int, truth: Reference, evaluator: Evaluator) -> None:
        if truth.checks.problem:
            return
        self._sketch(EXACT, index, evaluator, truth.posterior, "sampled", truth.belief)
        copies = [copy.forecast.density for copy in truth.copies()]
        rows = self._forgetting(
            EXACT, index, evaluator, [truth.belief.summary.forecast.density, *copies]
        )
        if math.isfinite(truth.log_evidence):
            rows.append(Row("log_evidence", "", truth.log_evidence, truth.evidence_floor))
        if self.parameters:  # the best mean-field fit to a Gaussian has its conditional sds
            correlation = gaps.correlation(truth.belief.values[:, evaluator.sampled])
            ratios = np.linalg.pinv(correlation, hermitian=True).diagonal() ** -0.5
            names = itertools.compress(evaluator.names, evaluator.sampled)
            rows += [
                Row("mean_field_sd_ratio", *pair, math.nan)
                for pair in zip(names, ratios, strict=True)
            ]
        self._record(EXACT, index, "model", rows)

    def _audit_step(
        self, name: str, learners: list[Learner], index: int, truth: Reference, evaluator: Evaluator
    ) -> None:
        learner = learners[index]
        before = learners[index - 1] if index else None
        posterior, method = _predictive_posterior(learner)
        belief = evaluator.belief(posterior, method)
        self._sketch(name, index, evaluator, posterior, method, belief)
        self._record(
            name,
            index,
            "total",
            self._forgetting(name, index, evaluator, [belief.summary.forecast.density]),
        )
        total = self._compare(truth, belief, evaluator)
        self._record(
            name,
            index,
            "total",
            total + _evidence([] if learner.coreset else learner.history, truth, evaluator),
        )

        prior = before.carried if before else Gaussian()
        # Particles have no density.
        if isinstance(posterior, Gaussian) and isinstance(prior, Gaussian) and not self.batches:
            held = [rows for rows in (before.memory if before else ()) if len(rows)]
            fresh = widened(self.model, [*evaluator.seen, *held, self.tasks[index]])
            fresh = merge_by_head(fresh[len(evaluator.seen) :])
            step = Target(self.model.growing(prior.layout, fresh), prior, fresh)
            whole = Target(self.model, Gaussian(), evaluator.seen)
            theta = posterior.sample(DRAWS)
            self._record(name, index, "step", _pareto(posterior, theta, step, _STEP))
            self._record(name, index, "total", _pareto(posterior, theta, whole, _WHOLE))
            if step.layout.size == evaluator.layout.size:
                ideal = self._reference(name, index, step, evaluator) if index else truth
                self._record(name, index, "step", self._compare(ideal, belief, evaluator))
                if not ideal.checks.problem:
                    self._record(
                        name,
                        index,
                        "inherited",
                        self._compare(truth, ideal.belief, evaluator, ideal.floors),
                    )

        if not index and not learner.coreset:
            self._record(
                name, index, "family", total + _evidence(learner.history, truth, evaluator)
            )
        elif not truth.checks.problem:
            seed = derive_seed(self.seed, index)
            lesson = Lesson(Gaussian(), evaluator.seen)
            fit = lambda: advance(self.model, learner.scheme, lesson, seed)[:2]  # noqa: E731
            try:
                batch, info = self.keep(("family", name, index), fit)
            except InputError as error:
                self._remarks.setdefault(name, []).append(
                    f"fitted to all the data at once, it failed: {error}"
                )
            else:
                rows = self._compare(truth, evaluator.belief(batch, info.prediction), evaluator)
                self._record(name, index, "family", rows + _evidence([info], truth, evaluator))

    def _compare(
        self,
        expected: Reference,
        belief: Belief,
        evaluator: Evaluator,
        own: list[gaps.Gaps] | None = None,
    ) -> list[Row]:
        """Nothing if the reference is flagged.

        `own` is the noise of the belief, if it is a reference too.
        """
        if expected.checks.problem:
            return []
        if own is None:
            count = len(belief.theta)
            own = [expected.particle_floor(count)] if count > 1 and not belief.quasi_random else []
        found = gaps.gaps(belief.summary, expected.belief.summary, self.parameters)
        return gaps.rows(found, [*expected.floors, *own], _rounding(evaluator), evaluator.names)

    def _reorder(self, name: str, learner: Learner, truth: Reference, evaluator: Evaluator) -> None:
        """The floor is twice what a change of seed alone does, in the given order."""
        last = len(self.tasks) - 1
        given = evaluator.belief(*_predictive_posterior(learner)).summary

        def rerun(order: Sequence[int]) -> tuple[Belief, gaps.Gaps]:
            seed = derive_seed(self.seed, "again")
            again = Learner(self.model, learner.scheme, learner.coreset, seed, check=False)
            tasks = [self.tasks[index] for index in order]
            again = self._learn(again, tasks, ("order", name, *order))[-1]
            belief = evaluator.belief(*_predictive_posterior(again))
            moved = {"prediction_distance": gaps.hellinger(belief.summary.forecast, given.forecast)}
            if self.parameters and not truth.checks.problem:
                moved["distance"] = gaps.distance(belief.theta, given.theta, truth.belief.theta)
            return belief, moved

        try:
            noise = {metric: 2 * value for metric, value in rerun(range(last + 1))[1].items()}
            for order in _other_orders(last + 1, self.orders - 1, self.seed):
                (belief, moved) = rerun(order)
                label = " ".join(map(str, order))
                errors = [
                    row for row in self._compare(truth, belief, evaluator) if row.metric in moved
                ]
                for source, rows in (
                    ("order", gaps.rows(moved, [noise], _rounding(evaluator), [])),
                    ("reordered", errors),
                ):
                    self._record(name, last, source, [row._replace(subject=label) for row in rows])
        except InputError as error:
            self._remarks.setdefault(name, []).append(
                f"with another seed or task order it failed: {error}"
            )

    def _forgetting(
        self, name: str, index: int, evaluator: Evaluator, densities: list[Array]
    ) -> list[Row]:
        """The mean fall in earlier tasks' log density since each was learnt.

        `densities[1:]` give its noise.
        """
        if not self.probes:
            return []
        owners = np.concatenate([[t] * len(self.probes[t]) for t in self._known(evaluator.seen)])
        logs = np.log(np.clip(densities, 1e-300, None))
        scores = [logs[:, owners == task].mean(1) for task in range(index + 1)]
        self._first_scores[name, index] = scores[index]
        falls = [
            self._first_scores[name, t] - scores[t]
            for t in range(index)
            if (name, t) in self._first_scores
        ]
        if not falls:
            return []
        fall = np.mean(np.broadcast_arrays(*falls), 0)
        without_copies = _rounding(evaluator) if name == EXACT else math.nan
        noise = 2.6 * fall[1:].std() if len(fall) > 1 else without_copies
        return [Row("forgetting", "", float(fall[0]), noise)]

    def _sketch(
        self,
        name: str,
        index: int,
        evaluator: Evaluator,
        posterior: Posterior,
        method: str,
        own: Belief,
    ) -> None:
        """Keep what the plots need: some draws and, with a single input, the predicted curve."""
        curve = None
        probe = (evaluator.probes or evaluator.seen)[0]
        single = len(probe.inputs) == len(probe.outcomes) == probe.x[0].numel() == 1
        if evaluator.probes and single and probe.x.is_floating_point() and probe.head is None:
            inputs = torch.cat([task.x for task in self.tasks])
            low = float(inputs.min())
            high = float(inputs.max())
            x = torch.linspace(low - (high - low) / 8, high + (high - low) / 8, 64).to(inputs)
            grid = probe[torch.zeros(len(x), dtype=torch.long)]
            grid.rows |= dict.fromkeys(probe.inputs, x.view(-1, *inputs.shape[1:]))
            prediction = predict(self.model, posterior, grid, method)
            parts = (x, prediction.mean, prediction.model_variance.sqrt())
            curve = np.stack([part.reshape(len(x), -1)[:, -1].numpy(force=True) for part in parts])
        kept = own.values[: 2**18 // len(evaluator.names) if self.parameters else 0]
        self._sketches[name, index] = Sketch(
            pd.DataFrame(kept, columns=evaluator.names, copy=True), curve
        )

    def _record(self, name: str, index: int, source: str, rows: Iterable[Row]) -> None:
        self._rows += [(name, index, source, *row) for row in rows]


def _make_anew(key: tuple, make: Callable[[], Any], like: Learner | None = None) -> Any:
    return make()


def _updated(learner: Learner, task: Any) -> Learner:
    later = learner.snapshot()
    later.update(caught_up(later, task) if isinstance(task, Task) else task)
    return later


def _predictive_posterior(learner: Learner) -> tuple[Posterior, str]:
    """The posterior that predictions use, and how they use it."""
    return learner.posterior, learner.prediction_method(learner.heads[-1])


def _rounding(evaluator: Evaluator) -> float:
    return 10 * math.sqrt(torch.finfo(evaluator.like.dtype).eps)


def _evidence(updates: Sequence[Info], truth: Reference, evaluator: Evaluator) -> list[Row]:
    estimates = [info.evidence for info in updates if info.evidence is not None]
    if not updates or len(estimates) < len(updates):
        return []
    kind = updates[-1].evidence_kind or ""
    total = sum(estimates)
    noise = truth.evidence_floor + _rounding(evaluator) * (1 + _rounding(evaluator) * abs(total))
    error = Row("log_evidence_error", kind, total - truth.log_evidence, noise)
    return [Row("log_evidence", kind, total, math.nan), *[error] * math.isfinite(error.value)]


@torch.no_grad()
def _pareto(posterior: Gaussian, theta: Sites, target: Target, label: str) -> list[Row]:
    """The floor is 2.6 asymptotic standard errors of k̂, fitted to the largest 3√S ratios."""
    if posterior.layout.size != target.layout.size:
        return []
    k = pareto_k(
        (
            target.log_prob(target.layout.flatten(target.model.growth.split(theta)))
            - posterior.log_prob(theta)
        ).cpu()
    )
    return [Row("pareto_k", label, k, 2.6 * (1 + max(k, 0)) / math.sqrt(3 * math.sqrt(DRAWS)))]


def _other_orders(tasks: int, count: int, seed: int) -> list[tuple[int, ...]]:
    """The reverse order, and then distinct random ones."""
    orders = dict.fromkeys([tuple(range(tasks)), tuple(reversed(range(tasks)))])
    generator = random.Random(seed)
    while len(orders) < min(count + 1, math.factorial(tasks)):
        orders[tuple(generator.sample(range(tasks), tasks))] = None
    return list(orders)[1:]


def _traits(learners: list[Learner] | None, remarks: list[str]) -> Traits:
    if learners is None:
        return Traits("failed", remarks=tuple(remarks))
    last = learners[-1]
    posterior = last.posterior
    own = [f"it warned: {text}" for info in last.history for text in info.warnings]
    if isinstance(posterior, Particles):
        form = "particles" if len(posterior) > 1 else "point"
    else:
        form = posterior.structure
    return Traits(
        form,
        isinstance(last.scheme, ADF),
        last.history[-1].note,
        tuple(dict.fromkeys(own + remarks)),
    )
