"""The loop: each task's posterior becomes the next one's prior."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from bayes_cl.arguments import Arguments
from bayes_cl.continual import checkpoints
from bayes_cl.continual.coresets import Coreset, Weighted
from bayes_cl.continual.coresets.weighted import Summary
from bayes_cl.continual.earlier_fit import as_gaussian, as_particles, read_draws
from bayes_cl.continual.latents import require_latents_suit
from bayes_cl.continual.prior_scale import choose_scale, with_scale
from bayes_cl.continual.refit import compress, refit, require_suitable, without_forgetting
from bayes_cl.continual.state import State
from bayes_cl.continual.step import advance
from bayes_cl.continual.streamed import StreamedTask
from bayes_cl.engines.svi.pairs import ModulePair, ProgramPair, pair_for
from bayes_cl.errors import (
    InferenceWarning,
    InputError,
    require_choice,
    require_count,
    unknown,
)
from bayes_cl.export import to_arviz
from bayes_cl.frames import is_frame
from bayes_cl.memory import require_memory
from bayes_cl.models import Model
from bayes_cl.models.generation import generate, new_rows
from bayes_cl.models.mixtures import MIXTURES
from bayes_cl.models.networks.priors import Scale
from bayes_cl.models.prediction import Prediction, predict_sites
from bayes_cl.models.tasks import prepare_like, read_batches, widened
from bayes_cl.posteriors import Gaussian, Particles, Posterior, Sites
from bayes_cl.posteriors.layout import settled
from bayes_cl.randomness import derive_seed, exclusive, seeded
from bayes_cl.schemes import Info, Scheme
from bayes_cl.schemes.owm.phi import read_phi
from bayes_cl.schemes.shared.gaussians import discounted
from bayes_cl.task import Head, Task, as_head, count_rows, merge_by_head

_ONLY_A_GAUSSIAN = (
    "without the rows that were fitted, the past is one Gaussian with the draws' moments, "
    "and later updates inherit its error; give from_draws those rows to avoid that"
)


class Learner:
    """A model, a scheme and what they have learnt so far.

    An update that fails or is interrupted leaves the learner as it was. Threads take turns.

    Args:
        model: from `from_pyro`, `from_numpyro` or `from_module`.
        scheme: such as `VCL()`, or your own.
        coreset: which rows to keep; one of `bayes_cl.coresets`.
        seed: decides every random choice, whatever the global generators hold.
        check: whether each update checks its own result, and warns if it is not to be trusted.
    """

    def __init__(
        self,
        model: Model,
        scheme: Scheme,
        coreset: Coreset | None = None,
        seed: int = 0,
        check: bool = True,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError("model must come from from_pyro, from_numpyro or from_module")
        if isinstance(scheme, type) or not hasattr(scheme, "update"):
            raise InputError(
                f"scheme must be an instance with an update method, such as VCL(), not {scheme!r}"
            )
        if coreset is not None and not isinstance(coreset, Coreset):
            raise InputError(f"coreset must be such as coresets.Random(40), not {coreset!r}")
        if coreset is not None and type(coreset.scheme or scheme) is not type(scheme):
            raise InputError(
                f"the coreset's scheme must be a {type(scheme).__name__} too, "
                "to go on from its posterior"
            )
        if isinstance(coreset, Weighted):
            require_suitable(scheme)
        if coreset is None and not getattr(scheme, "carries", True):
            raise InputError(
                f"{type(scheme).__name__} learns from a coreset alone, and none was given"
            )
        self.model = model.with_points({})  # it may be another learner's
        self.scheme = scheme
        self.coreset = coreset
        self.seed = int(seed)
        self.check = bool(check)
        self._state = State()
        self._refinements: dict[tuple[int, Head], tuple[Posterior, str]] = {}
        self._refinement_warnings: tuple[str, ...] = ()  # raised already, though in no update

    def __repr__(self) -> str:
        scheme = type(self.scheme).__name__
        return f"Learner({scheme}, {len(self.history)} tasks, {self.stored} rows stored)"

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
        """The coreset's rows from each task; or, if they are weighted, for each head."""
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
        if self._state.draws:
            raise InputError(
                "the draws alone do not show the shapes of the model's data; "
                "call update first, or give from_draws some rows as like="
            )
        if not self.heads:
            raise InputError("the learner has seen no task yet; call update first")
        if (template := self._earlier(as_head(head))) is not None:
            return template
        if head is None:
            raise InputError(f"say which head to use with head=; the learner has {self.heads}")
        raise unknown("head", head, self.heads)

    def prediction_method(self, head: Head = None) -> str:
        """The `method` that `predict` takes for this head by default."""
        return self._refined(self.template(head).head)[1]

    @exclusive
    def update(self, x: Any = None, y: Any = None, head: Head = None, **data: Any) -> Info:
        """Learn one task.

        Give inputs `x` and targets `y`; or the model's own arguments by name, as keywords, one dict
        or one data frame; or a `Dataset` or `DataLoader` of (x, y) pairs or of dicts.
        """
        began = time.perf_counter()
        index = len(self.history)
        seed = derive_seed(self.seed, index)
        with seeded(derive_seed(self.seed, index, "coreset")):
            task = self.read(x, y, head, data)
            if not index and (scale := choose_scale(self.model, [task], seed)) is not None:
                return self._begin_with_scale(scale, task, began)
            require_latents_suit(self.model, self.scheme, self.coreset, task)
            state = self._state.widened(lambda earlier: self.model.widen(earlier, task))
            if state.draws:
                state = self._with_gaussian(state, [task])
            if isinstance(self.coreset, Weighted):
                fit = functools.partial(self._advance, self.model, seed=seed)
                state, info = refit(self.model, self.scheme, self.coreset, state, task, fit)
            else:
                state, info = self._pass_on(state, task, seed)
        return self._conclude(state, info, [task], began)

    @exclusive
    def predict(
        self,
        x: Any = None,
        head: Head = None,
        *,
        draws: int | None = None,
        method: str | None = None,
        **data: Any,
    ) -> Prediction:
        """The predictive distribution of each row.

        Args:
            x: inputs like those of `update`. Or give them by name, and leave the outcomes out.
            head: which head to use, if the model has them.
            draws: how many draws of a Gaussian posterior to average. By default 1,000, or fewer
                for large models.
            method: "sampled", "linearised", "plug-in" or "mean". By default the scheme's choice.
        """
        require_count(draws=draws)
        require_choice("method", method, None, *MIXTURES)
        task = self.read(x, None, head, data, "unused")
        self.model.widen(self.template(task.head), task)  # refuses a site that shrinks
        posterior, default = self._refined(task.head)
        seed = derive_seed(self.seed, "predict")
        return predict_sites(self.model, posterior, task, method or default, draws, seed)

    @exclusive
    def sample(self, count: int, *, seed: int | None = None) -> Sites:
        """{site: (count, *shape)}: draws of `posterior` in the model's own, constrained space.

        Deterministic sites are among them, unless they have a value for each row.
        """
        require_count(count=count)
        posterior = self.posterior
        templates = self._state.templates
        require_memory(
            f"{count:,} draws", 8 * count * posterior.layout.size, "take fewer", copies=2
        )
        with seeded(derive_seed(self.seed, "sample", seed)), torch.no_grad():
            draws = self.model.constrain(posterior.sample(count), templates)
        unknown_sites = self.model.layout(templates).keys() - posterior.layout.keys()
        return {name: value for name, value in draws.items() if name not in unknown_sites}

    @exclusive
    def generate(
        self, count: int, head: Head = None, *, seed: int | None = None, **data: Any
    ) -> Sites:
        """{site: (count, …)}: new rows, with the observed and the deterministic sites of each.

        Their own latents come from the prior. Give any inputs by name, with `count` rows.
        """
        require_count(count=count)
        template = self.template(head)
        task = new_rows(
            template, count, data, lambda given: self.read(given, None, head, {}, "unused")
        )
        self.model.widen(template, task)  # refuses a site that shrinks
        posterior, method = self._refined(template.head)
        with seeded(derive_seed(self.seed, "generate", seed)):
            return generate(self.model, posterior, task, method)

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

    @exclusive
    def read(
        self, x: Any, y: Any, head: Any, data: Mapping[str, Any], outcomes: str = "required"
    ) -> Task:
        """The arguments of `update` as a prepared task. `outcomes` is as in `Arguments`."""
        if isinstance(x, Task):
            return self.prepare(x)
        if not isinstance(x, Dataset | DataLoader):
            given = Arguments.of(x, y, head, data, outcomes)
            like = (
                self._earlier(given.head) if outcomes == "required" else self.template(given.head)
            )
            return prepare_like(self.model, self.model.read(given, like), like)
        if y is not None:
            raise InputError("a Dataset or DataLoader yields its own targets, so leave y out")
        like = self._earlier(as_head(head))

        def read_batch(x: Any, y: Any) -> Task:
            nonlocal like
            batch = prepare_like(
                self.model, self.model.read(Arguments.of(x, y, head, data), like), like
            )
            like = self.model.widen(like, batch) if like else batch.template()
            return batch

        return StreamedTask(x, as_head(head), read_batch)

    def prepare(self, task: Task) -> Task:
        """The task checked against the model and the earlier tasks, and in their dtype."""
        return prepare_like(self.model, task, self._earlier(task.head))

    @exclusive
    def snapshot(self) -> Learner:
        """A learner that stays as this one is now. It shares the tensors, which never change."""
        return copy.copy(self)

    @exclusive
    def to_arviz(self, *args: Any, **options: Any) -> Any:
        """This learner as the installed ArviZ's own data type; see `bayes_cl.to_arviz`."""
        return to_arviz(self, *args, **options)

    @exclusive
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint, atomically and without pickle."""
        checkpoints.save(
            path, self.model, self.scheme, self.coreset, self.seed, self.check, self._state
        )

    @classmethod
    @exclusive
    def load(
        cls,
        path: str | os.PathLike[str],
        model: Model,
        scheme: Scheme | None = None,
        coreset: Coreset | None = None,
    ) -> Learner:
        """Go on from a checkpoint. It holds no code, so give again your own scheme or coreset."""
        scheme, coreset, seed, check, state = checkpoints.load(path, model, scheme, coreset)
        learner = cls(with_scale(model, state.prior_scale), scheme, coreset, seed, check)
        learner.model = learner.model.with_points(state.points)
        learner._state = state
        return learner

    @classmethod
    @exclusive
    def from_draws(
        cls,
        model: Model,
        draws: Any,
        scheme: Scheme,
        x: Any = None,
        y: Any = None,
        head: Head = None,
        *,
        coreset: Coreset | None = None,
        seed: int = 0,
        check: bool = True,
        like: Any = None,
        **data: Any,
    ) -> Learner:
        """Go on from a fit by any sampler. It counts as the first update.

        Given the rows that were fitted, as `update` takes them or as a list of batches, it reduces
        them to a weighted coreset. Without them it carries a Gaussian, and warns of that.

        Args:
            draws: ArviZ data, or {site: (draws, …) or (chains, draws, …)} in the model's own space.
            coreset: with the rows, `Weighted()` unless you give another `Weighted`.
            like: without the rows, a dict or a list of dicts with others of the same shapes, which
                are not learnt. It is needed for heads, and to predict before the next update.
        """
        began = time.perf_counter()
        has_rows = bool(data) or x is not None or y is not None
        if has_rows and like is not None:
            raise InputError("like= stands in for the rows that were fitted; give one or the other")
        learner = cls(model, scheme, coreset or (Weighted() if has_rows else None), seed, check)
        state = State(draws=read_draws(draws))
        with seeded(derive_seed(learner.seed, "from draws")):
            if has_rows:
                tasks = learner._read_several(x, y, head, data)
                state, info = learner._with_rows(state, tasks)
            else:
                tasks = [] if like is None else learner._read_several(like, None, head, {})
                state = learner._with_gaussian(state, tasks, whole=True) if tasks else state
                info = Info("a Gaussian fitted to earlier draws", warnings=(_ONLY_A_GAUSSIAN,))
                warnings.warn(_ONLY_A_GAUSSIAN, InferenceWarning, stacklevel=3)
        learner._conclude(state, info, tasks, began)
        return learner

    def _read_several(self, x: Any, y: Any, head: Head, data: Mapping[str, Any]) -> list[Task]:
        is_list = isinstance(x, list | tuple) and len(x) > 0 and y is None and not data
        if is_list and all(isinstance(one, Mapping | Task) or is_frame(one) for one in x):
            return merge_by_head(widened(self.model, read_batches(self.model, x)))
        return [self.read(x, y, head, data)]

    def _with_gaussian(self, state: State, tasks: Sequence[Task], whole: bool = False) -> State:
        """The state's draws as its carried posterior. Unless `whole`, the tasks are later ones."""
        if not whole and tasks[0].head is not None:
            raise InputError("for a model with heads, give from_draws a batch of each as like=")
        carried = as_gaussian(as_particles(self.model, state.draws, tasks, whole))
        return dataclasses.replace(state, carried=carried, draws={})

    def _with_rows(self, state: State, tasks: Sequence[Task]) -> tuple[State, Info]:
        """The state's draws as the posterior, and the tasks that they fitted as weighted rows."""
        if not isinstance(self.coreset, Weighted):
            raise InputError("from_draws keeps the old rows as coresets.Weighted, and no other")
        require_latents_suit(self.model, self.scheme, self.coreset, tasks[0])
        self.coreset.require_suitable(self.model, tasks)
        posterior = as_particles(self.model, state.draws, tasks, whole=True)
        if count := getattr(self.scheme, "particles", None):
            posterior = Particles(posterior.sample(count), posterior.log_weights.new_zeros(count))
        *others, last = tasks
        summary = functools.reduce(Summary.joined, others, Summary())
        info = Info("the draws of an earlier fit")
        return compress(self.model, self.coreset, State(), summary, last, posterior, info)

    def _pass_on(self, state: State, task: Task, seed: int) -> tuple[State, Info]:
        """The carried posterior takes in the rows that the coreset does not keep."""
        memory: tuple[Task, ...] = ()
        released = [task]
        if self.coreset is not None:
            memory, released = self.coreset.absorb(state.memory, task)
        carried = state.carried
        model = self.model.for_training(task)
        info = Info("nothing: only the coreset has changed", state.method)
        if getattr(self.scheme, "carries", True) and (tasks := merge_by_head(released)):
            carried, info = self._advance(model, self.scheme, carried, tasks, seed)
        points = {head: settled(own) for head, own in model.points.items()}
        return State(carried, memory, state.templates, state.history, points=points), info

    def _begin_with_scale(self, scale: Scale, task: Task, began: float) -> Info:
        """The first update, on a copy, so that the model changes only if it succeeds."""
        tuned = self.snapshot()
        tuned.model = with_scale(self.model, scale)
        tuned._state = dataclasses.replace(self._state, prior_scale=scale)
        info = tuned.update(task)
        details = info.details | {"prior_scale": scale}
        info = dataclasses.replace(info, details=details, seconds=time.perf_counter() - began)
        self.model = tuned.model
        self._state = dataclasses.replace(tuned._state, history=(info,))
        return info

    def _conclude(self, state: State, info: Info, tasks: Sequence[Task], began: float) -> Info:
        """Make the state the learner's own, in one assignment."""
        carried = state.carried
        kept = [rows for rows, _ in carried.data] if isinstance(carried, Particles) else []
        stored = count_rows([*state.memory, *kept])
        info = dataclasses.replace(info, stored=stored, seconds=time.perf_counter() - began)
        latest = {task.head: task.template() for task in tasks}
        others = (other for other in state.templates if other.head not in latest)
        self._refinements = {}
        self.model = self.model.with_points(state.points)
        self._state = dataclasses.replace(
            state,
            templates=(*others, *latest.values()),
            history=(*state.history, info),
            method=info.prediction,
            prior_scale=self._state.prior_scale,
        )
        return info

    def _advance(
        self, model: Model, scheme: Scheme, prior: Posterior, tasks: Sequence[Task], seed: int
    ) -> tuple[Posterior, Info]:
        history = self.history
        if isinstance(self.coreset, Weighted):  # a refit inherits nothing from the earlier fits
            history = tuple(dataclasses.replace(info, check=None) for info in history)
        return advance(
            model,
            scheme,
            prior,
            tasks,
            seed,
            check=self.check,
            history=history,
            raised=self._refinement_warnings,
        )

    def _pair(self) -> ModulePair | ProgramPair:
        if self._state.draws:
            self.template()  # says what is missing
        prior = self.carried
        forgetting = getattr(self.scheme, "forgetting", 1)
        if forgetting != 1 and self.heads and isinstance(prior, Gaussian):
            prior = discounted(self.model, prior, self._state.templates, forgetting)
        return pair_for(self.model, prior, task=len(self.history))

    def _earlier(self, head: Head) -> Task | None:
        return next((other for other in self._state.templates if other.head == head), None)

    @exclusive
    def _refined(self, head: Head) -> tuple[Posterior, str]:
        state = self._state
        if state.fitted is not None:
            return state.fitted, state.method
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
            scheme = without_forgetting(self.coreset.scheme or self.scheme)  # no time has passed
            seed = derive_seed(self.seed, "refine", *key)
            posterior, info = self._advance(self.model, scheme, state.carried, tasks, seed)
            self._refinements[key] = posterior, info.prediction
            self._refinement_warnings += info.warnings
        return self._refinements[key]


def caught_up(learner: Learner, task: Task) -> Task:
    """The task with all the groups that the learner knows, as when tasks come in another order."""
    known = [learner.template(head) for head in learner.heads] if task.constants else []
    return widened(learner.model, [*known, task])[-1]
