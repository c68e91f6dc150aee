"""The loop: each task's posterior becomes the next one's prior."""

from __future__ import annotations

import copy
import dataclasses
import os
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from bayes_cl.continual import checkpoints
from bayes_cl.continual.coresets import Coreset
from bayes_cl.continual.state import State
from bayes_cl.continual.streamed import StreamedTask
from bayes_cl.engines.svi.pairs import ModulePair, ProgramPair, pair_for
from bayes_cl.errors import (
    DivergenceError,
    InferenceWarning,
    InputError,
    require_choice,
    require_count,
    unknown,
)
from bayes_cl.export import to_arviz
from bayes_cl.models import Model
from bayes_cl.models.prediction import Prediction, predict
from bayes_cl.posteriors import Gaussian, Particles, Posterior, Sites
from bayes_cl.randomness import derive_seed, seeded
from bayes_cl.schemes import Info, Scheme
from bayes_cl.schemes.owm.phi import read_phi
from bayes_cl.schemes.shared.gaussians import discounted
from bayes_cl.task import Head, Task, as_head, as_rows, as_task, count_rows, merge_by_head


def advance(
    model: Model, scheme: Scheme, prior: Posterior, tasks: Sequence[Task], seed: int
) -> tuple[Posterior, Info]:
    """One update of a whole posterior. Blocks that the tasks do not touch, such as other heads, pass through."""
    untouched = Gaussian()
    if isinstance(prior, Gaussian):
        prior, untouched = model.extend(prior, tasks).split(model.layout(tasks))
    with seeded(seed):
        posterior, info = scheme.update(model, prior, tasks, seed)
    values = [*posterior.mean.values()]
    if isinstance(posterior, Gaussian):
        values += [block.precision.diagonal().log() for block in posterior.blocks]
        posterior = untouched | dataclasses.replace(posterior, new=frozenset())
    if not all(value.isfinite().all() for value in values):
        raise DivergenceError(
            "the fit diverged: the posterior is not finite; lower lr or rescale the data"
        )
    for message in info.warnings:
        warnings.warn(message, InferenceWarning, stacklevel=4)
    return posterior, info


class Learner:
    """A model, a scheme and what they have learnt so far.

    An update that fails or is interrupted leaves the learner as it was.

    Args:
        model: from `from_pyro`, `from_numpyro` or `from_module`.
        scheme: such as `VCL()`, or your own.
        coreset: rows to keep and to refine on before predicting; one of `bayes_cl.coresets`.
        seed: decides every random choice, whatever the global generators hold.
    """

    def __init__(
        self, model: Model, scheme: Scheme, coreset: Coreset | None = None, seed: int = 0
    ) -> None:
        if not isinstance(model, Model):
            raise InputError("model must come from from_pyro, from_numpyro or from_module")
        if isinstance(scheme, type) or not hasattr(scheme, "update"):
            raise InputError(
                f"scheme must be an instance with an update method, such as VCL(), not {scheme!r}"
            )
        if coreset is not None and not isinstance(coreset, Coreset):
            raise InputError(f"coreset must be such as coresets.Random(40), not {coreset!r}")
        if (
            coreset is not None
            and coreset.scheme is not None
            and type(coreset.scheme) is not type(scheme)
        ):
            raise InputError(
                f"the coreset's scheme must be a {type(scheme).__name__} too, to go on from its posterior"
            )
        if coreset is None and not getattr(scheme, "carries", True):
            raise InputError(
                f"{type(scheme).__name__} learns from a coreset alone, and none was given"
            )
        self.model, self.scheme, self.coreset, self.seed = model, scheme, coreset, int(seed)
        self._state = State()
        self._refinements: dict[tuple[int, Head], tuple[Posterior, str]] = {}

    def __repr__(self) -> str:
        return f"Learner({type(self.scheme).__name__}, {len(self.history)} tasks, {self.stored} rows stored)"

    @property
    def history(self) -> tuple[Info, ...]:
        """What each update did."""
        return self._state.history

    @property
    def heads(self) -> list[Head]:
        """The heads that have been trained, the latest last."""
        return [template.head for template in self._state.templates]

    @property
    def memory(self) -> tuple[Task, ...]:
        """The coreset's rows from each task."""
        return self._state.memory

    @property
    def stored(self) -> int:
        """The rows of data that are held, by the coreset and by the scheme."""
        return self.history[-1].stored if self.history else 0

    @property
    def carried(self) -> Posterior:
        """The next task's prior. It has not seen the rows that are in the coreset."""
        return self._state.carried

    @property
    def posterior(self) -> Posterior:
        """The Gaussian or the particles that predictions for the latest head use."""
        return self.posterior_for(self.heads[-1] if self.heads else None)

    def posterior_for(self, head: Head = None) -> Posterior:
        """The carried posterior, refined on the coreset as it is for this head's predictions."""
        return self._refined(self.template(head).head)[0]

    def template(self, head: Head = None) -> Task:
        """Two made-up rows with the shapes and dtypes of this head's data."""
        if not self.heads:
            raise InputError("the learner has seen no task yet; call update first")
        for template in self._state.templates:
            if template.head == as_head(head):
                return template
        if head is None:
            raise InputError(f"say which head to use with head=; the learner has {self.heads}")
        raise unknown("head", head, self.heads)

    def update(self, x: Any, y: Any = None, head: Head = None) -> Info:
        """Learn one task, from tensors, arrays or data frames, or from a `Dataset` or `DataLoader` of (x, y)."""
        began, state, index = time.perf_counter(), self._state, len(self.history)
        with seeded(derive_seed(self.seed, index, "coreset")):
            task = self._read(x, y, head).map(self.prepare)
            template = task.template()
            memory, released = (
                self.coreset.absorb(state.memory, task) if self.coreset else ((), [task])
            )
        tasks = merge_by_head(released) if getattr(self.scheme, "carries", True) else []
        if tasks:
            carried, info = advance(
                self.model, self.scheme, state.carried, tasks, derive_seed(self.seed, index)
            )
        else:
            carried, info = (
                state.carried,
                Info("nothing: only the coreset has changed", state.method),
            )
        kept = [rows for rows, _ in carried.data] if isinstance(carried, Particles) else []
        info = dataclasses.replace(
            info, stored=count_rows([*memory, *kept]), seconds=time.perf_counter() - began
        )
        templates = (*(other for other in state.templates if other.head != task.head), template)
        self._refinements = {}
        self._state = State(carried, memory, templates, (*state.history, info), info.prediction)
        return info

    def predict(
        self, x: Any, head: Head = None, *, draws: int | None = None, method: str | None = None
    ) -> Prediction:
        """The predictive distribution of each row of `x`.

        Args:
            x: inputs like those of `update`.
            head: which head to use, if the model has them.
            draws: how many draws of a Gaussian posterior to average. By default 1,000, or fewer for large models.
            method: "sampled", "linearised" or "mean". By default the scheme's choice.
        """
        require_count(draws=draws)
        require_choice("method", method, None, "sampled", "linearised", "mean")
        template, x = self.template(head), as_rows(x, "x")
        task = self._like(
            template, Task(x, template.y[:1].expand(len(x), *template.y.shape[1:]), template.head)
        )
        posterior, usual = self._refined(template.head)
        with seeded(derive_seed(self.seed, "predict")):
            return predict(self.model, posterior, task, method or usual, draws)

    def sample(self, count: int, *, seed: int | None = None) -> Sites:
        """{site: (count, *shape)}: draws of `posterior` in the model's own, constrained space."""
        require_count(count=count)
        posterior = self.posterior
        with seeded(derive_seed(self.seed, "sample", seed)), torch.no_grad():
            draws = self.model.constrain(posterior.sample(count), self._state.templates)
        return {name: value for name, value in draws.items() if name in posterior.layout}

    def phi(self, layer: int | str | None = None) -> torch.Tensor:
        """OWM's precision Φ = αI + Σ aaᵀ over a layer's inputs a = [x, 1]: (D, D), in float64.

        Args:
            layer: its name in the module, or its place in the forward pass. By default the last.
        """
        return read_phi(self.model, self.posterior, self._state.templates, layer)

    def pyro_model(self) -> Callable[..., Any]:
        """The next task's Pyro model. Its prior is `carried`, which lacks the coreset's rows.

        A program's takes the program's own arguments. A module's is
        `model(x, y=None, head=None, size=None)`, where `size` is the task's number of rows if `x`
        is a batch of it; its sites have the parameters' names.
        """
        return self._pair().model

    def pyro_guide(self) -> Callable[..., Any]:
        """A mean-field guide for `pyro_model`, with the same arguments, that starts at `carried`.

        Its parameters, such as `task2.weight.loc` and `task2.weight.scale` after two updates, live
        in Pyro's parameter store. Training them does not change the learner.
        """
        return self._pair().guide

    def prepare(self, task: Task) -> Task:
        """The task checked against the model and the earlier tasks, and in their dtype."""
        earlier = next((other for other in self._state.templates if other.head == task.head), None)
        task = self.model.prepare(task if earlier is None else self._like(earlier, task))
        return as_task(task.x, task.y, task.head)  # a narrower dtype can overflow

    def snapshot(self) -> Learner:
        """A learner that stays as this one is now. It shares the tensors, which never change."""
        return copy.copy(self)

    def to_arviz(self, *args: Any, **options: Any) -> Any:
        """This learner as the installed ArviZ's own data type. See `bayes_cl.to_arviz` for the options."""
        return to_arviz(self, *args, **options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint, atomically and without pickle."""
        checkpoints.save(path, self.model, self.scheme, self.coreset, self.seed, self._state)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: Model,
        scheme: Scheme | None = None,
        coreset: Coreset | None = None,
    ) -> Learner:
        """Go on from a checkpoint. Code is never stored, so give again a scheme or coreset that holds your own."""
        scheme, coreset, seed, state = checkpoints.load(path, model, scheme, coreset)
        learner = cls(model, scheme, coreset, seed)
        learner._state = state
        return learner

    @staticmethod
    def _read(x: Any, y: Any, head: Any) -> Task:
        if isinstance(x, Dataset | DataLoader):
            if y is not None:
                raise InputError("a Dataset or DataLoader yields its own targets, so leave y out")
            return StreamedTask(x, as_head(head))
        if y is None:
            raise InputError("update needs targets y, unless x is a Dataset or DataLoader")
        return as_task(x, y, head)

    @staticmethod
    def _like(template: Task, task: Task) -> Task:
        if task.x.shape[1:] != template.x.shape[1:]:
            shape, expected = tuple(task.x.shape[1:]), tuple(template.x.shape[1:])
            raise InputError(
                f"each row of x has shape {shape}, but in earlier tasks it had shape {expected}"
            )
        if task.y[0].numel() != template.y[0].numel():
            shape, expected = tuple(task.y.shape[1:]), tuple(template.y.shape[1:])
            raise InputError(
                f"each row of y has shape {shape}, but in earlier tasks it had shape {expected}"
            )
        if not template.x.is_floating_point() and (task.x != task.x.long()).any():
            raise InputError("x must hold whole numbers, since the model uses it as indices")
        y = task.y.reshape(len(task), *template.y.shape[1:])
        return Task(
            task.x.to(template.x),
            y.to(template.y) if template.y.is_floating_point() else y,
            task.head,
        )

    def _pair(self) -> ModulePair | ProgramPair:
        prior = self.carried
        forgetting = getattr(self.scheme, "forgetting", 1)
        if forgetting != 1 and self.heads and isinstance(prior, Gaussian):
            prior = discounted(self.model, prior, self._state.templates, forgetting)
        return pair_for(self.model, prior, task=len(self.history))

    def _refined(self, head: Head) -> tuple[Posterior, str]:
        state = self._state
        by_head = self.coreset is not None and self.coreset.refine == "head"
        tasks = merge_by_head([rows for rows in state.memory if rows.head == head or not by_head])
        if self.coreset is None or not tasks:
            if not state.carried.layout:
                raise InputError(
                    f"nothing is known about head {head!r}: the coreset holds none of its rows"
                )
            return state.carried, state.method
        key = (len(state.history), head if by_head else None)
        if key not in self._refinements:
            scheme: Any = self.coreset.scheme or self.scheme
            if dataclasses.is_dataclass(scheme) and getattr(scheme, "forgetting", 1) != 1:
                scheme = dataclasses.replace(scheme, forgetting=1.0)  # type: ignore[type-var]  # no time has passed
            posterior, info = advance(
                self.model, scheme, state.carried, tasks, derive_seed(self.seed, "refine", *key)
            )
            self._refinements[key] = posterior, info.prediction
        return self._refinements[key]
