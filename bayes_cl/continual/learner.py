"""The loop: each task's posterior becomes the next one's prior."""

from __future__ import annotations

import copy
import itertools
import os
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from bayes_cl.arguments import Arguments
from bayes_cl.continual import checkpoints
from bayes_cl.continual.loop import learn, next_turn
from bayes_cl.continual.prior_scale import choose_scale, described, with_scale
from bayes_cl.continual.refit import predict_ahead, read_either_way, steps_ahead
from bayes_cl.continual.revising.merging import merged, require_mergeable, templates_of
from bayes_cl.continual.revising.retraction import without
from bayes_cl.continual.series import followed
from bayes_cl.continual.spans import spanning
from bayes_cl.continual.state import State
from bayes_cl.continual.step import advance, without_forgetting
from bayes_cl.continual.streamed import StreamedTask
from bayes_cl.continual.suitability import (
    as_needed,
    chosen,
    require_latents_suit,
    require_settings_suit,
    with_account,
    with_choice_told,
)
from bayes_cl.continual.watching import EVENTS, is_plain, repeats
from bayes_cl.engines.svi.pairs import ModulePair, ProgramPair, pair_for
from bayes_cl.errors import (
    Doubt,
    InputError,
    require_choice,
    require_count,
    unknown,
    warn_of_new,
)
from bayes_cl.export import to_arviz
from bayes_cl.frames import is_frame
from bayes_cl.frozen import replace
from bayes_cl.labels import Label, labels_of
from bayes_cl.memory import require_memory
from bayes_cl.models import Model
from bayes_cl.models.generation import generate, new_rows
from bayes_cl.models.mixtures import MIXTURES
from bayes_cl.models.networks.heads import plain
from bayes_cl.models.networks.unlearnt import predict_prior
from bayes_cl.models.prediction import Prediction, drawing_from, predict_sites
from bayes_cl.models.programs.whole.program import whole_view
from bayes_cl.models.tasks import by_name, prepare_like, read_batches, widened
from bayes_cl.pasts import Drawn, Past, WeightedRows
from bayes_cl.pasts.base import grown
from bayes_cl.pasts.carried import discounted
from bayes_cl.pasts.coresets import Coreset, Weighted
from bayes_cl.pasts.drawn import as_particles, carrying, in_order_of, read_coords, read_draws
from bayes_cl.posteriors import Gaussian, Particles, Posterior, Sites
from bayes_cl.posteriors.layout import settled
from bayes_cl.randomness import derive_seed, exclusive, seeded
from bayes_cl.schemes import Auto, Info, Scheme, traits_of
from bayes_cl.schemes.owm.phi import read_phi
from bayes_cl.task import Head, Task, as_head, groupings_of, merge_by_head

_ONLY_A_GAUSSIAN = Doubt(
    "without the rows that were fitted, the past is one Gaussian with the draws' moments, "
    "and later updates inherit its error; give from_draws those rows to avoid that",
    "only a Gaussian",
)


class Learner:
    """A model, a scheme and what they have learnt so far.

    An update that fails or is interrupted leaves the learner as it was. Threads take turns.

    Args:
        model: from `from_pyro`, `from_numpyro` or `from_module`.
        scheme: such as `VCL()`, or your own. By default `Auto()`, which chooses one.
        coreset: which rows to keep; one of `bayes_cl.coresets`.
        seed: decides every random choice, whatever the global generators hold.
        check: whether each update checks its own result, and warns if it is not to be trusted.
        retractable: how many of the latest updates `retract` can take back. By default 12, for a
            model of at most 1,000 values with no hidden layers; see the manual.
    """

    def __init__(
        self,
        model: Model,
        scheme: Scheme | None = None,
        coreset: Coreset | None = None,
        seed: int = 0,
        check: bool = True,
        retractable: int | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError("model must come from from_pyro, from_numpyro or from_module")
        scheme = Auto() if scheme is None else scheme
        require_settings_suit(scheme, coreset)
        require_count(retractable=retractable or None)
        if retractable and coreset and coreset.budget:
            raise InputError("a coreset's budget leaves no room to keep updates retractable")
        self.model = model.by_rows.with_points({})  # it may be another learner's
        self.scheme = scheme
        self.coreset = coreset
        self.seed = int(seed)
        self.check = bool(check)
        self.retractable = retractable
        self._state = State()
        self._calls = 0  # that have drawn since the last update
        self._refinements: dict[tuple[int, Head], tuple[Posterior, str]] = {}

    def __repr__(self) -> str:
        scheme = type(self.scheme).__name__
        details = self.history[-1].details if self.history else {}
        if "chosen" in details:
            scheme += f" chose {details['chosen']}, as {details['reason']}"
        return f"Learner({scheme}, {len(self.history)} tasks, {self.stored} rows stored)"

    @property
    def history(self) -> Sequence[Info]:
        """What each update did."""
        return self._state.history

    @property
    def heads(self) -> list[Head]:
        """The heads that have been trained, the latest last."""
        return [template.head for template in self._state.templates]

    @property
    def memory(self) -> tuple[Task, ...]:
        """The coreset's rows from each task; or, if they are weighted, for each head."""
        return self._state.past.memory

    @property
    def stored(self) -> int:
        """The rows of data that are held, by the coreset and by the scheme."""
        return self._state.past.stored

    @property
    def carried(self) -> Posterior:
        """The next task's prior. It has not seen the rows that are in the coreset."""
        return self._state.past.carried

    @property
    def posterior(self) -> Posterior:
        """The Gaussian or the particles that predictions for the latest head use."""
        return self.posterior_for(self.heads[-1] if self.heads else None)

    def posterior_for(self, head: Head = None) -> Posterior:
        """The carried posterior, refined on the coreset as it is for this head's predictions."""
        return self._refined(self.template(head).head)[0]

    def template(self, head: Head = None) -> Task:
        """Two made-up rows with the shapes and dtypes of this head's data."""
        if isinstance(self._state.past, Drawn):
            raise InputError(
                "the draws alone do not show the shapes of the model's data; "
                "call update first, or give from_draws some rows as like="
            )
        if not self._state.templates:
            raise InputError("the learner has seen no task yet; call update first")
        if (template := self._earlier(as_head(head))) is not None:
            return template
        if head is None:
            raise InputError(f"say which head to use with head=; the learner has {self.heads}")
        raise unknown("head", head, self.heads)

    def labels(self, plate: str) -> list[Label]:
        """A plate's labels, in the order of its entries. A column that indexes it names it too."""
        return labels_of(groupings_of(self._state.templates), plate)

    def prediction_method(self, head: Head = None) -> str:
        """The `method` that `predict` takes for this head by default."""
        return self._refined(self.template(head).head)[1]

    @exclusive
    def update(self, /, *places: Any, **data: Any) -> Info:
        """Learn one task.

        Give `x, y, head`; or a program's own arguments, by position, as keywords, in one dict or in
        one data frame; or a `Dataset` or `DataLoader` of (x, y) pairs or of dicts.
        """
        began = time.perf_counter()
        x, y, head, data = by_name(self.model, places, data, ("x", "y", "head"))
        state = self._state
        index = len(state.history)
        seed = derive_seed(self.seed, index)
        with seeded(derive_seed(self.seed, index, "coreset")):
            model, task = self._read_either_way(x, y, head, data)
            rows = len(task)
            if task.roles.dependence:  # it stands for the earlier rows too
                rows = task.roles.seen - sum(one.roles.seen for one in state.templates)
                state = replace(state, schemas=(), spans={})
            scale = None if index else choose_scale(model, [task], seed)
            model = with_scale(model, scale)
            state = state.as_wide_as(task)
            state = state.with_templates(model, grown(model, state.templates, [task]))
            choice = chosen(model, self.scheme, self.coreset, [*state.templates, task], state.past)
            require_latents_suit(model, choice.scheme, choice.coreset, task)
            model = model.with_points(state.points).for_training(task)
            if model.network and task.head not in self.heads:
                learnt = state.past.posterior.mean if index else None
                model = model.network.with_statistics(task, learnt)
            template = task.template(self._earlier(task.head))
            turn = next_turn(model, self._state, template, self.coreset, self.retractable)
            fit = partial(learn, model, choice, state, turn=turn, seed=seed, check=self.check)
            task, past, info = (
                followed(model, task, rows, fit) if model.series else (task, *fit(task))
            )
            digests = state.digests
            if self.check and not task.roles.dependence and is_plain(model, [task]):
                digests, again = repeats.noted(digests, task, index, info.score)
                info = replace(info, warnings=info.warnings + again)
        info = with_choice_told(replace(info, rows=rows), choice, past)
        points = {head: settled(own) for head, own in model.points.items()}
        state = replace(state, past=past, points=points, digests=digests)
        if scale is not None:
            state = replace(state, prior_scale=scale)
            info = replace(info, details=info.details | described(scale))
        return self._conclude(model, state, info, [task], began)

    @exclusive
    def retract(self, update: int) -> Learner:
        """Become the learner that never saw the batch of `history[update]`, and return it.

        The history keeps its numbers, and gains an entry for the retraction.
        """
        began = time.perf_counter()
        state, count = self._state, len(self.history)
        if not (isinstance(update, Integral) and -count <= update < count):
            raise InputError(f"there is no update {update!r}; the history has {count} entries")
        seed = derive_seed(self.seed, count)
        with seeded(seed):
            like = self.template(self.heads[-1] if self.heads else None)
            choice = chosen(self.model, self.scheme, self.coreset, state.templates, state.past)
            turn = next_turn(self.model, state, like, self.coreset, self.retractable)
            state, info = without(
                self.model, choice, state, int(update) % count, turn, seed, self.check
            )
        self._conclude(self.model, state, with_choice_told(info, choice, state.past), [], began)
        return self

    @exclusive
    def predict(
        self,
        /,
        *places: Any,
        draws: int | None = None,
        method: str | None = None,
        **data: Any,
    ) -> Prediction:
        """The predictive distribution of each row. Before any update, a module's is the prior's.

        Args:
            places: `x, head`, or a program's own arguments, as in `update`. Leave the outcomes out.
            draws: how many draws of a Gaussian posterior to average. By default 1,000, or fewer
                for large models.
            method: "sampled", "linearised", "moderated", "plug-in" or "mean"; or the scheme's own.
        """
        require_count(draws=draws)
        require_choice("method", method, None, *MIXTURES)
        x, y, head, data = by_name(self.model, places, data, ("x", "head"))
        if self.model.network and not (self.history or isinstance(x, Dataset | DataLoader | Task)):
            given = Arguments.of(x, y, head, data, "unused")
            seed = derive_seed(self.seed, "predict")
            found = predict_prior(self.model.network, given, method, draws, seed)
            return drawing_from(found, itertools.count(self._seed_for("predict", None)))
        task = self.read(x, y, head, data, "unused")
        self.model.widen(self.template(task.head), task)  # refuses a site that shrinks
        posterior, default = self._refined(task.head)
        seed, method = derive_seed(self.seed, "predict"), method or default
        if task.roles.dependence:
            found = predict_ahead(self.model, self.scheme, self._state, task, method, draws, seed)
        else:
            found = predict_sites(self.model, posterior, task, method, draws, seed)
        return drawing_from(found, itertools.count(self._seed_for("predict", None)))

    def forecast(self, steps: int, /, *, draws: int | None = None, **inputs: Any) -> Prediction:
        """The next rows of a series. Its draws are whole paths, each with its own parameters.

        Args:
            inputs: the program's other arrays, with a row for each step.
        """
        require_count(steps=steps)
        return self.predict(draws=draws, **steps_ahead(self.template(), steps, inputs))

    @exclusive
    def sample(self, count: int, *, seed: int | None = None) -> Sites:
        """{site: (count, *shape)}: draws of `posterior` in the model's own, constrained space.

        Each call gives new ones, unless it has the `seed` of another.
        Deterministic sites are among them, unless they have a value for each row. A series that is
        kept has the smoothed path of its state too.
        """
        require_count(count=count)
        posterior = self.posterior
        templates = self._state.templates
        require_memory(
            f"{count:,} draws", 8 * count * posterior.layout.size, "take fewer", copies=2
        )
        with seeded(self._seed_for("sample", seed)), torch.no_grad():
            theta = posterior.sample(count)
            draws = self.model.constrain(theta, templates)
            if self.model.series:
                draws |= self.model.series.paths(theta, templates[0])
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
        self._require_independent("generate", "predict(…).sample")
        task = new_rows(
            template, count, data, lambda given: self.read(given, None, head, {}, "unused")
        )
        self.model.widen(template, task)  # refuses a site that shrinks
        posterior, method = self._refined(template.head)
        with seeded(self._seed_for("generate", seed)):
            return generate(self.model, posterior, task, method)

    @exclusive
    def module(self, head: Head = None) -> nn.Module:
        """A plain copy of the module, in evaluation mode, with the posterior's mean as its weights.

        A `MultiHead` becomes a sequence of its `body` and this `head`, and a `GrowingLinear` an
        `nn.Linear` with a row for each class.
        """
        network = self.model.require_network("learner.module")
        return plain(network.module_at(self.posterior_for(head).mean), as_head(head))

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
        self,
        x: Any,
        y: Any,
        head: Any,
        data: Mapping[str, Any],
        outcomes: str = "required",
        latest: Task | None = None,
    ) -> Task:
        """The arguments of `update` as a prepared task. The last two are as in `Arguments`."""
        if latest is None and self._state.templates:
            latest = self._state.templates[-1]
        if isinstance(x, Task):
            return self.prepare(x)
        if not isinstance(x, (Dataset, DataLoader)):
            given = Arguments.of(x, y, head, data, outcomes, latest)
            like = (
                self._earlier(given.head) if outcomes == "required" else self.template(given.head)
            )
            return prepare_like(self.model, self.model.read(given, like), like)
        if y is not None:
            raise InputError("a Dataset or DataLoader yields its own targets, so leave y out")
        like = self._earlier(as_head(head)) if outcomes == "required" else self.template(head)

        def read_batch(x: Any, y: Any) -> Task:
            nonlocal like
            given = Arguments.of(x, y, head, data, outcomes, latest)
            batch = prepare_like(self.model, self.model.read(given, like), like)
            like = self.model.widen(like, batch) if like else batch.template()
            like = like.replace(roles=batch.roles)
            return batch

        return StreamedTask(x, as_head(head), read_batch, outcomes == "required")

    def prepare(self, task: Task) -> Task:
        """The task checked against the model and the earlier tasks, and in their dtype."""
        task = task.with_groupings(groupings_of(self._state.templates))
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
        settings = self.scheme, self.coreset, self.seed, self.check, self.retractable
        checkpoints.save(path, self.model, *settings, self._state)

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
        scheme, coreset, seed, check, retractable, state = checkpoints.load(
            path, model, scheme, coreset
        )
        learner = cls(model, scheme, coreset, seed, check, retractable)
        learner._take(state, learner.model)
        return learner

    @classmethod
    @exclusive
    def from_draws(
        cls,
        model: Model,
        draws: Any,
        scheme: Scheme | None = None,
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
        sites, coords = read_draws(draws), read_coords(draws)
        past: Past
        with seeded(derive_seed(learner.seed, "from draws")):
            if has_rows:
                tasks = in_order_of(coords, partial(learner._read_several, x, y, head, data))
                past, info = learner._with_rows(sites, tasks)
            else:
                read = partial(learner._read_several, like, None, head, {})
                tasks = [] if like is None else in_order_of(coords, read)
                drawn = Drawn(draws=sites, coords=coords)
                past = carrying(as_particles(model, sites, tasks)) if tasks else drawn
                info = Info("a Gaussian fitted to earlier draws", warnings=(_ONLY_A_GAUSSIAN,))
        learner._conclude(learner.model, State(past), info, tasks, began)
        return learner

    def _read_next(self, x: Any, y: Any, head: Head, data: Mapping[str, Any]) -> Task:
        if not isinstance(past := self._state.past, Drawn):
            return self.read(x, y, head, data)
        return in_order_of(past.coords, lambda one: [self.read(x, y, head, data, latest=one)])[0]

    def _read_several(
        self, x: Any, y: Any, head: Head, data: Mapping[str, Any], latest: Task | None
    ) -> list[Task]:
        is_list = isinstance(x, list | tuple) and len(x) > 0 and y is None and not data
        if is_list and all(isinstance(one, Mapping | Task) or is_frame(one) for one in x):
            return merge_by_head(widened(self.model, read_batches(self.model, x, latest)))
        return [self.read(x, y, head, data, latest=latest)]

    def _with_rows(self, draws: Sites, tasks: Sequence[Task]) -> tuple[Past, Info]:
        """The draws as the posterior, and the tasks that they fitted as weighted rows."""
        if not isinstance(self.coreset, Weighted):
            raise InputError("from_draws keeps the old rows as coresets.Weighted, and no other")
        require_latents_suit(self.model, self.scheme, self.coreset, tasks[0])
        lesson = WeightedRows().lesson(self.model, tasks, 1.0)
        posterior = as_particles(self.model, draws, tasks)
        if count := traits_of(self.scheme).particles:
            posterior = Particles(posterior.sample(count), posterior.log_weights.new_zeros(count))
        past, account = WeightedRows().absorb(self.model, lesson, posterior, self.coreset)
        return past, with_account(Info("the draws of an earlier fit"), account)

    def _conclude(
        self, model: Model, state: State, info: Info, tasks: Sequence[Task], began: float
    ) -> Info:
        """Make the state the learner's own. A warning that is set to be an error comes first."""
        raised = warn_of_new(info.doubts, state.raised)
        raised = {kind: size for kind, size in raised.items() if kind not in EVENTS}
        seconds = round(time.perf_counter() - began, 6)
        info = replace(info, stored=state.past.stored, seconds=seconds, mark=secrets.randbits(48))
        latest = {task.head: task.template(self._earlier(task.head)) for task in tasks}
        others = (other for other in state.templates if other.head not in latest)
        is_streamed = any(isinstance(task, StreamedTask) for task in tasks)
        with seeded(0) if is_streamed else nullcontext():  # a data set may draw as it is read
            spans = spanning(state.spans, tasks)
        state = replace(
            state.with_templates(model, [*others, *latest.values()]),
            spans=spans,
            history=state.history.then(info),
            track=state.track.then(len(state.history), state.past.posterior),
            method=info.prediction,
            raised=raised,
        )
        self._take(state, model)
        return info

    def _take(self, state: State, model: Model) -> None:
        model = whole_view(model, state.schemas)
        model = with_scale(model, state.prior_scale).with_points(state.points)
        vars(self).update(model=model, _state=state, _refinements={}, _calls=0)  # all at once

    def _read_either_way(
        self, x: Any, y: Any, head: Any, data: Mapping[str, Any]
    ) -> tuple[Model, Task]:
        def given() -> Arguments:
            if isinstance(x, Dataset | DataLoader | Task):
                raise InputError("rows that depend on each other must be given as arrays")
            return Arguments.of(x, y, head, data)

        if self.model is not self.model.by_rows:
            given()
        by_rows = partial(self._read_next, x, y, head, data)
        return read_either_way(self.model, self.scheme, self.coreset, self._state, by_rows, given)

    def _require_independent(self, purpose: str, instead: str) -> None:
        for reason in (schema.dependence for schema in self._state.schemas if schema.dependence):
            raise InputError(f"{purpose} needs independent rows, but {reason}; use {instead}")

    def _pair(self) -> ModulePair | ProgramPair:
        self._require_independent("a Pyro model of the next task", "your own, on all the rows")
        if isinstance(self._state.past, Drawn):
            self.template()  # says what is missing
        prior = self.carried
        forgetting = traits_of(self.scheme).forgetting
        if forgetting != 1 and self.heads and isinstance(prior, Gaussian):
            prior = discounted(self.model, prior, self._state.templates, forgetting)
        return pair_for(self.model, prior, task=len(self.history))

    def _seed_for(self, purpose: str, seed: int | None) -> int:
        """The user's, or else one that no other call since the learner began has had."""
        if seed is not None:
            return derive_seed(self.seed, purpose, seed or None)
        self._calls += 1
        return derive_seed(self.seed, purpose, len(self.history), self._calls)

    def _earlier(self, head: Head) -> Task | None:
        return next((other for other in self._state.templates if other.head == head), None)

    @exclusive
    def _refined(self, head: Head) -> tuple[Posterior, str]:
        state = self._state
        past = state.past
        by_head = self.coreset is not None and self.coreset.refine == "head"
        unseen = () if traits_of(self.scheme).replays else past.held
        tasks = merge_by_head([rows for rows in unseen if rows.head == head or not by_head])
        if not tasks:
            if not past.posterior.layout:
                raise InputError(
                    f"nothing is known about head {head!r}: the coreset holds none of its rows"
                )
            return past.posterior, state.method
        key = (len(state.history), head if by_head else None)
        if key not in self._refinements:
            scheme = (self.coreset and self.coreset.scheme) or self.scheme
            choice = chosen(self.model, scheme, self.coreset, state.templates, past)
            scheme = without_forgetting(choice.scheme)
            seed = derive_seed(self.seed, "refine", *key)
            lesson = as_needed(past, choice._replace(coreset=None)).lesson(self.model, tasks, 1.0)
            posterior, info, _ = advance(self.model, scheme, lesson, seed, self.check)
            self._state = replace(state, raised=warn_of_new(info.doubts, state.raised))
            self._refinements[key] = posterior, info.prediction
        return self._refinements[key]


@exclusive
def merge(learners: Iterable[Learner]) -> Learner:
    """One learner that has seen what any of these has. They stay as they are.

    They must have one model and one scheme, and have begun from its prior or from one learner.
    """
    began = time.perf_counter()
    learners = list(learners) if isinstance(learners, Iterable) else []
    if not learners or not all(isinstance(one, Learner) for one in learners):
        raise InputError("merge takes a list of one or more learners")
    first, *others = [one for one in learners if one.heads] or learners[:1]
    whole = first.snapshot()
    if not others:
        return whole
    for other in (first, *others):
        if (other.scheme, other.coreset) != (first.scheme, first.coreset):
            raise InputError(
                "cannot merge learners with different schemes or coresets: "
                f"{first.scheme}, {first.coreset} and {other.scheme}, {other.coreset}"
            )
        require_mergeable(first.model, other.model, first.scheme, other._state)
    states = [one._state for one in (first, *others)]
    model, seed = first.model, derive_seed(first.seed, len(first.history), "merge")
    with seeded(seed):
        vocabulary, templates = templates_of(model, states)
        choice = chosen(model, first.scheme, first.coreset, templates, states[0].past)
        turn = next_turn(model, states[0], templates[-1], first.coreset, first.retractable)
        state, info = merged(model, choice, states, vocabulary, templates, turn, seed, first.check)
    whole._conclude(model, state, with_choice_told(info, choice, state.past), [], began)
    return whole


def unrefined(learner: Learner) -> Learner:
    """The learner without the rows that its coreset holds back, and so with its carried belief."""
    other, state = learner.snapshot(), learner._state
    other._take(replace(state, past=replace(state.past, held=())), other.model)
    return other


def caught_up(learner: Learner, task: Task) -> Task:
    """The task with all the groups that the learner knows, as when tasks come in another order."""
    known = [learner.template(head) for head in learner.heads] if task.constants else []
    return widened(learner.model, [*known, task])[-1]
