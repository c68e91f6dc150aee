"""The groups of an export. docs/arviz.md lists them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayes_cl.engines.importance import pareto_k
from bayes_cl.errors import InputError, require_count, require_positive, warn
from bayes_cl.export import arviz_seam, dimensions
from bayes_cl.export.draws import (
    chain_shape,
    chunks,
    log_likelihood,
    log_ratio,
    replicate,
    simulate,
)
from bayes_cl.export.rows import RowNames, constant_data, observed_data, read_rows
from bayes_cl.export.snapshots import LearnerLike, as_snapshots
from bayes_cl.models import Model
from bayes_cl.models.tasks import widened
from bayes_cl.posteriors import Chains, Gaussian, Layout, Particles, Posterior
from bayes_cl.posteriors.layout import exported_name
from bayes_cl.randomness import derive_seed, seeded
from bayes_cl.task import Head, Task, count_rows

_NOT_CHAINS = (
    "These draws are not a Markov chain, so R-hat and ESS say nothing about the approximation. "
    "Use pareto_k=True, or bayes_cl.audit."
)
_CHAINS = (
    "These are Markov chains. R-hat, ESS and divergences judge how they sampled their target, "
    "and not how well weighted rows or a Gaussian stand for the past in it."
)
_RELIABLE_K = 0.7
_TIME = "time"


@seeded(0)  # even a trial run of the model draws from the generators
@torch.no_grad()
def to_arviz(
    learner: LearnerLike | Sequence[LearnerLike],
    x: Any = None,
    y: Any = None,
    head: Head = None,
    *,
    draws: int = 1000,
    log_likelihood: bool = False,
    pareto_k: bool = False,
    sites: str | Sequence[str] | None = None,
    units: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
    max_gib: float = 2.0,
    **data: Any,
) -> Any:
    """An `InferenceData` under ArviZ 0.23, or a `DataTree` under 1.x.

    It has one chain of equally weighted draws; or the chains of `NUTS`, with their divergences.

    Args:
        learner: a learner, or a list of `learner.snapshot()`s, which adds the dimension `task`.
        x: inputs, for the predictive groups; or named data, as `update` takes them, here or as
            keywords. Or a list of tasks, such as a stream or a list of dicts.
        y: their targets, for `observed_data`.
        head: their head, if the model has heads.
        draws: how many, of the posterior and of the prior. For `NUTS`, the most from each chain.
        log_likelihood: add the pointwise log-likelihood, which `az.loo` and `az.compare` need.
        pareto_k: judge a Gaussian by importance sampling. The rows must be all that the learner has
            seen; a history needs them as a list of its tasks.
        sites: names, prefixes or globs of the sites to keep.
        units: {dimension: indices or a slice} to keep, such as `{"unit_0": [3, 17]}`.
        dims: {site: names of its axes}. A network's layers have names already.
        coords: {dimension: labels}, also of a history's `task` and of the rows.
        max_gib: refuse an export that is larger.
    """
    require_count(draws=draws)
    require_positive(max_gib=max_gib)
    snapshots = as_snapshots(learner)
    history = isinstance(learner, Sequence)
    last = snapshots[max(snapshots)]
    model = last.model
    templates = [last.template(own) for own in last.heads]
    everything = widened(model, [*templates, *read_rows(last, x, y, head, data)])
    templates = everything[: len(templates)]
    tasks = everything[len(templates) :]
    labelled = bool(tasks) and not any(task.roles.blank for task in tasks)
    if (log_likelihood or pareto_k) and not labelled:
        raise InputError("log_likelihood and pareto_k need rows: give x and y, or a list of tasks")
    if (log_likelihood or pareto_k) and model.has_guide:
        raise InputError(
            "log_likelihood and pareto_k need each row's exact likelihood, which a guide only "
            "estimates; use predict(...).importance"
        )
    if pareto_k and history and len(tasks) != len(last.history):
        raise InputError(
            f"pareto_k of a history needs its {len(last.history)} tasks as a list, in their order"
        )
    if pareto_k and draws < 100:
        raise InputError(f"pareto_k needs 100 draws or more, not {draws}")
    head = last.heads[-1] if head is None else last.template(head).head
    posteriors = {
        task: one.posterior_for(head) if head in one.heads else one.posterior
        for task, one in snapshots.items()
    }
    if pareto_k and not all(isinstance(posterior, Gaussian) for posterior in posteriors.values()):
        raise InputError("pareto_k needs the density of a Gaussian posterior; particles have none")

    if pareto_k and any(model.growing(one.layout, templates).growth for one in posteriors.values()):
        raise InputError(
            "pareto_k needs a posterior over all the groups; export one with its own rows"
        )

    draw = next(chunks(model, posteriors[max(snapshots)], templates, 1, 0))[1]
    example = model.constrain(draw, templates)
    sampled = model.layout(templates)
    derived = [site for site in example if site not in sampled and site not in draw]
    shapes = Layout({site: example[site].shape[1:] for site in (*sampled, *derived)})
    selection = dimensions.select(model, templates, shapes, sites, units or {}, dims or {})
    names = RowNames.of(model, (tasks or templates)[0], [*shapes, *selection.indices])
    outer = {"task": list(snapshots)} if history else {}
    outer |= {names.dim: list(range(count_rows(tasks)))} if tasks else {}
    paths = {}
    if model.series and sites is None and not history:
        paths, steps = model.series.timeline(templates[0])
        outer |= {_TIME: list(steps)} if paths else {}
    labels = selection.labels(coords or {}, outer)
    if sites is not None:
        names = replace(names, derived={})
    markov = chain_shape(posteriors.values(), draws)
    chains, length = markov or (1, draws)
    plan = _Plan(model, templates, selection, tasks, names, chains * length, len(snapshots))
    plan = replace(plan, paths=paths)
    plan.require_size(next(iter(example.values())).element_size(), log_likelihood, max_gib)

    arrays = _Arrays(chains, length, len(snapshots))
    for slot, (task, one) in enumerate(snapshots.items()):
        method = one.prediction_method(one.heads[-1])
        seed = derive_seed(one.seed, "arviz", task)
        plan.fill(arrays, slot, posteriors[task], method, seed, log_likelihood)
        if pareto_k:
            plan.add_pareto_k(
                arrays, slot, posteriors[task], tasks[: task + 1] if history else tasks, seed
            )
        if markov and isinstance(own := posteriors[task], Chains):
            diverging = own.diverging[:, :length].flatten()
            arrays.put("sample_stats", "diverging", slice(None), slot, diverging)
            arrays.note(step_size=own.step_size)
        arrays.describe(posteriors[task], one.history[-1].approximation, method)

    groups = plan.datasets(arrays, labels, history)
    if not model.schema(templates).improper:
        prior = _Arrays(1, draws, 1)
        seed = derive_seed(last.seed, "arviz", "prior")
        replace(plan, draws=draws, paths={}).fill(prior, 0, Gaussian(), "sampled", seed, False)
        for name, group in plan.datasets(prior, labels, history=False).items():
            groups[name.replace("posterior", "prior")] = group
    if tasks:
        inputs, columns = constant_data(tasks, names)
        groups["constant_data"] = _dataset(inputs, labels | columns)
    if labelled:
        groups["observed_data"] = _dataset(observed_data(model, draw, tasks, names), labels)
    groups["posterior"].attrs["scheme"] = type(last.scheme).__name__
    groups["posterior"].attrs["note"] = _CHAINS if markov else _NOT_CHAINS
    return arviz_seam.assemble(groups)


class _Arrays:
    """{group: {variable: (chains, draws, snapshots, …)}}, filled in place to hold nothing twice."""

    def __init__(self, chains: int, draws: int, snapshots: int) -> None:
        self.shape = (chains, draws, snapshots)
        self.groups: dict[str, dict[str, np.ndarray]] = {}
        self.facts: dict[str, list[Any]] = {}

    def put(self, group: str, name: str, part: slice, slot: int, values: Tensor) -> None:
        array = values.cpu().numpy()
        own = self.groups.setdefault(group, {})
        if name not in own:
            own[name] = np.empty(self.shape + array.shape[1:], array.dtype)
        own[name].reshape(-1, *own[name].shape[2:])[part, slot] = array  # chain after chain

    def note(self, **facts: Any) -> None:
        for name, value in facts.items():
            self.facts.setdefault(name, []).append(value)

    def describe(self, posterior: Posterior, approximation: str, method: str) -> None:
        self.note(approximation=approximation, prediction=method)
        if isinstance(posterior, Particles):
            self.note(
                particles=len(posterior),
                distinct_particles=posterior.distinct,
                particle_ess=posterior.ess,
            )


@dataclass(frozen=True)
class _Plan:
    model: Model
    templates: list[Task]
    selection: dimensions.Selection
    tasks: list[Task]
    names: RowNames
    draws: int
    snapshots: int
    paths: dict[str, tuple[int, tuple[int, ...]]] = field(default_factory=dict)  # of a series

    def require_size(self, item: int, pointwise: bool, max_gib: float) -> None:
        targets = sum(task.y.numel() * max(item, task.y.element_size()) for task in self.tasks)
        targets += len(self.names.derived) * count_rows(self.tasks) * item
        parts = {
            "parameters": (self.snapshots + 1) * self.selection.layout.size * item,
            "paths": sum(math.prod(shape) for _, shape in self.paths.values()) * item,
            "predictions": (self.snapshots + 1) * targets,
            "log-likelihood": self.snapshots * count_rows(self.tasks) * item * pointwise,
        }
        sizes = {name: self.draws * size / 2**30 for name, size in parts.items() if size}
        if sum(sizes.values()) > max_gib:
            listed = ", ".join(f"{name} {size:.3g}" for name, size in sizes.items())
            raise InputError(
                f"this export would take {sum(sizes.values()):.3g} GiB ({listed}), "
                f"over max_gib={max_gib:g}; choose sites= or units=, take fewer draws "
                "or rows, or raise max_gib"
            )

    def fill(
        self,
        arrays: _Arrays,
        slot: int,
        posterior: Posterior,
        method: str,
        seed: int,
        pointwise: bool,
    ) -> None:
        model = self.model
        tasks = self.tasks
        for part, theta in chunks(model, posterior, self.templates, self.draws, seed):
            with seeded(derive_seed(seed, "observations", part.start)):
                for site, values in self.selection.pick(
                    model.constrain(theta, self.templates)
                ).items():
                    arrays.put("posterior", site, part, slot, values)
                if self.paths:
                    for site, values in model.series.paths(theta, self.templates[0]).items():
                        arrays.put("posterior", site, part, slot, values)
                if tasks:
                    for site, values in simulate(
                        model, theta, tasks, method, posterior.mean
                    ).items():
                        if name := self.names.observed.get(site):
                            values = values.to(tasks[0].y.dtype) if name == "y" else values
                            arrays.put("posterior_predictive", name, part, slot, values)
                if tasks and self.names.derived:
                    given = replicate(model, theta, tasks, draw=False)
                    for site, name in self.names.derived.items():
                        arrays.put("posterior", name, part, slot, given[site])
                if pointwise:
                    terms = log_likelihood(model, theta, tasks)
                    arrays.put("log_likelihood", self.names.likelihood, part, slot, terms)

    def add_pareto_k(
        self, arrays: _Arrays, slot: int, posterior: Any, seen: list[Task], seed: int
    ) -> None:
        for part, theta in chunks(self.model, posterior, self.templates, self.draws, seed):
            arrays.put(
                "sample_stats",
                "log_ratio",
                part,
                slot,
                log_ratio(self.model, posterior, theta, seen),
            )
        k = pareto_k(arrays.groups["sample_stats"]["log_ratio"][0, :, slot])
        arrays.note(pareto_k=k)
        if k > _RELIABLE_K:
            message = (
                f"Pareto k̂ is {k:.2f}, above {_RELIABLE_K}: the Gaussian misses "
                "mass that the posterior has"
            )
            warn(message)

    def datasets(self, arrays: _Arrays, labels: dict[str, Any], history: bool) -> dict[str, Any]:
        groups = {}
        for group, variables in arrays.groups.items():
            named = {
                name: (["chain", "draw", "task", *self._dims(group, name, values.ndim - 3)], values)
                for name, values in variables.items()
            }
            dataset = _dataset(named, labels if history else labels | {"task": [0]})
            groups[group] = dataset if history else dataset.squeeze("task", drop=True)
        groups["posterior"].attrs |= {
            name: values if history else values[0] for name, values in arrays.facts.items()
        }
        return groups

    def _dims(self, group: str, name: str, count: int) -> list[str]:
        if group == "posterior" and name in self.selection.dims:
            return self.selection.dims[name]
        if name in self.paths:
            others = [f"{name}_dim_{axis}" for axis in range(count - 1)]
            return [*others[: self.paths[name][0]], _TIME, *others[self.paths[name][0] :]]
        return self.names.dims(name, count)


def _dataset(variables: Mapping[str, Any], coords: Mapping[str, Any]) -> Any:
    import xarray

    attrs = {"inference_library": "bayes_cl", "inference_library_version": version("bayes-cl")}
    dataset = xarray.Dataset(variables, attrs=attrs)
    dataset = dataset.assign_coords(
        {dim: coords.get(str(dim), np.arange(size)) for dim, size in dataset.sizes.items()}
    )
    renamed = {name: new for name in dataset.variables if (new := exported_name(name)) != name}
    if clash := [name for name, new in renamed.items() if new in dataset.variables]:
        raise InputError(f"{clash[0]!r} would be exported as {renamed[clash[0]]!r}, which is taken")
    return dataset.rename(renamed)
