"""A Pyro or NumPyro function as a model. All that differs between the two is behind a `Runner`."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from typing import Any, Self

import torch
from torch import Tensor

from bayes_cl.arguments import Arguments
from bayes_cl.arrays import as_rows, require_equal_lengths
from bayes_cl.errors import InputError
from bayes_cl.frozen import replace
from bayes_cl.labels import Grouping, as_entries, as_labels, by_column
from bayes_cl.models.base import Model, Moments, count_draws, one_draw
from bayes_cl.models.programs.call import SITE_VALUE, Call, Signature
from bayes_cl.models.programs.evaluation import Evaluation
from bayes_cl.models.programs.latents import integration
from bayes_cl.models.programs.latents.rows import RowJoint
from bayes_cl.models.programs.priors import entries, jittered_start, share_out
from bayes_cl.models.programs.reading.reader import Reader
from bayes_cl.models.programs.reading.structure import Structure
from bayes_cl.models.programs.reading.trials import agree
from bayes_cl.models.programs.run import improper_prior
from bayes_cl.models.programs.runner import Read, Runner
from bayes_cl.models.schema import RowSite, Schema
from bayes_cl.posteriors import Block, Diagonal, Gaussian, Layout, Sites
from bayes_cl.posteriors.growth import Growth
from bayes_cl.randomness import seeded
from bayes_cl.task import Rows, Task


class Program(Model):
    """A function with any signature, whose observed sites and factors are the likelihood."""

    # What to remind the user of when the function fails.
    requirement = "take any number of rows, and any number of groups as an argument"
    joint = RowJoint
    grows_at_random = False

    def __init__(
        self,
        fn: Callable[..., Any],
        rows: Collection[str],
        constants: Collection[str],
        labels: Collection[str] = (),
        any_head: bool = False,
    ) -> None:
        if not callable(fn):
            kind = self.describe()["kind"]
            raise InputError(f"from_{kind} needs the model's function, not {type(fn).__name__}")
        self.fn = fn
        self.signature: Signature = Signature(fn, any_head)
        self.has_heads = self.signature.has_heads
        self.reader = Reader(
            self.signature, self.runner, self.requirement, rows, constants, labels, self.is_neural
        )
        self._focus: str | None = None
        self._reads_blanks: dict[tuple, bool] = {}  # by structure, site and blanks, as traced

    @abstractmethod
    def runner(self, dtype: torch.dtype) -> Runner: ...

    @abstractmethod
    def _squared_scores(self, point: Sites, batch: Task) -> Sites:
        """Σₙ wₙ (∂ log p(rowₙ | θ) / ∂θ)², for the sites that the batch involves."""

    def as_series(self, reason: str) -> Any:
        """The `Series` that tries a filter on it, if its engine has any."""
        return None

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def schema(self, tasks: Sequence[Task]) -> Schema:
        if len(tasks) == 1 and not self.growth:
            return self.structure(tasks[0]).schema
        whole = Schema.join([structure.schema for structure in self.structures(tasks)])
        if not self.growth:
            return whole
        parts = (part for name in whole.improper for part in self.growth.parts(name))
        return replace(whole, improper=tuple(parts))

    def recall(self, schema: Schema) -> None:
        self.reader.recall(schema)

    def read(self, given: Arguments, like: Task | None) -> Task:
        return self.reader.read(given, like, self.device)

    def prepare(self, task: Task) -> Task:
        return self.reader.prepare(self.signature.named(task), self.device)

    def widen(self, earlier: Task, task: Task) -> Task:
        return self.reader.widen(earlier, task)

    def structure(self, task: Task) -> Structure:
        return self.reader.structure(task)

    def structures(self, tasks: Sequence[Task]) -> list[Structure]:
        return list(dict.fromkeys(map(self.structure, tasks)))

    def layout(self, tasks: Sequence[Task]) -> Layout:
        if len(tasks) == 1 and not self.growth:
            return self.structure(tasks[0]).layout
        shapes: dict[str, tuple[int, ...]] = {}
        for structure in self.structures(tasks):
            for name, shape in structure.layout.items():
                if shapes.setdefault(name, shape) != shape:
                    raise InputError(f"site {name!r} has shape {shapes[name]}, and also {shape}")
        return self.growth.split_layout(Layout(shapes))

    def row_joint(self, theta: Sites, task: Task, call: Call | None = None) -> RowJoint:
        call = call or self.structure(task).call
        return self.joint(self._runner(task), call, self._own(theta, task), task)

    def chunk_size(self, draws: int) -> int:
        if self.reader.has_local_sites:  # each draw and row has its nodes of a quadrature
            return max(16, 2**14 // draws)
        return super().chunk_size(draws)

    def growing(self, known: Layout, tasks: Sequence[Task]) -> Program:
        """Old entries keep their posterior. New ones have their prior, given its parents."""
        whole = self._with_growth(Model.growth)
        if (layout := whole.layout(tasks)) == known:
            return whole
        growth = Growth(known, layout)
        return self._with_growth(growth) if growth else whole

    def gaussian_prior(self, tasks: Sequence[Task]) -> Gaussian:
        prior = Gaussian()
        for structure in self.structures(tasks):
            prior |= structure.gaussian.split(prior.loc)[1]
        if not self.growth:
            return prior
        parts = map(self.growth.split, (prior.loc, prior.precision_diagonal()))
        return Gaussian.from_diagonal(*parts)

    def log_prior(self, theta: Sites, tasks: Sequence[Task], sites: Collection[str]) -> Tensor:
        chosen = self.growth.join(entries(self.layout(tasks), sites))
        total = torch.zeros(())
        structures = self.structures(tasks)
        for structure, mask in zip(
            structures, share_out([one.layout for one in structures], chosen), strict=True
        ):
            shares = self._densities(Evaluation.log_priors, theta, structure.template)
            total = total + shares.where(mask.to(shares.device), 0).sum(1)
        return total

    def sample_prior(self, given: Sites, tasks: Sequence[Task], count: int) -> Sites:
        if self.growth:
            return self._sample_parts(given, tasks, count)
        known = Layout({name: values.shape[1:] for name, values in given.items()})
        if (model := self.growing(known, tasks)).growth:
            return model.growth.join(model.sample_prior(given, tasks, count))
        theta = dict(given)
        for structure in self.structures(tasks):
            missing = [name for name in structure.layout if name not in theta]
            if improper := [name for name in missing if name in structure.schema.improper]:
                raise improper_prior(improper[0])
            if missing:
                own = {name: theta[name] for name in structure.layout if name in theta}
                drawn = self._complete(own, structure, count)
                theta |= {name: drawn[name] for name in missing}
        return theta

    def log_likelihood(self, theta: Sites, task: Task) -> Tensor:
        if self.structure(task).call.local:
            return self._integrated(integration.by_quadrature, theta, task)
        return _cropped(self._densities(Evaluation.log_likelihood, theta, task), task)

    def log_weights(self, theta: Sites, task: Task) -> Tensor:
        if self.structure(task).call.local:
            return self._integrated(integration.by_one_draw, theta, task)
        return self.log_likelihood(theta, task)

    def doubts(self, point: Sites, tasks: Sequence[Task]) -> tuple[str, ...]:
        peeked = [task.peek(64) for task in tasks if self.structure(task).call.local]
        joints = [self.row_joint(one_draw(point), task) for task in peeked]
        return next(filter(None, map(integration.doubts, joints)), ())

    def constrain(self, theta: Sites, tasks: Sequence[Task]) -> Sites:
        values: Sites = {}
        for structure in self.structures(tasks):
            call = replace(structure.call, given=())
            found = self._each(Evaluation.values, theta, structure.template, call)
            values |= {name: found[name] for name in (*structure.layout, *structure.schema.shared)}
        return values

    def unconstrain(self, values: Sites, tasks: Sequence[Task]) -> Sites:
        theta: Sites = {}
        for one in self.structures(tasks):
            own = {name: values[name] for name in one.layout}
            rows = one.template.rows
            theta |= one.runner.each(Evaluation.inverse, one.call, own, rows, count_draws(own))
        return {name: theta[name] for name in self.layout(tasks)}

    def focus(self, name: str, task: Task) -> Program:
        focused = copy.copy(self)
        focused._focus = name
        focused._require_inputs(task.peek(1024))
        return focused

    @property
    def in_focus(self) -> bool:
        return self._focus is not None

    def with_outcome(self, task: Task, values: Any) -> Task:
        site = self._site(task)
        if site.support is None:
            raise InputError(f"site {site.name!r} is deterministic, and has no density")
        name = site.column or site.name
        if grouping := self.outcome_labels(task):
            values = as_entries(as_labels(values, name), grouping.labels or (), name)
        given = as_rows(values, name)
        structure = self.structure(task)
        require_equal_lengths({"the inputs": next(iter(task.rows.values())), name: given})
        expected = self.simulate(one_draw(self.structure(task).trial_point()), task.peek(1))[0]
        if given[0].numel() != expected.numel():
            shapes = (
                f"{tuple(given.shape[1:])}, but site {site.name!r} has {tuple(expected.shape[1:])}"
            )
            raise InputError(f"each row of {name} has shape {shapes}")
        given = given.to(self.device, structure.runner.dtype)
        rows = task.rows | {SITE_VALUE + site.name: given}
        if site.column and structure.call.local:  # where a guide will look for them
            rows[name] = given.reshape(rows[name].shape).to(rows[name])
        return self.prepare(task.replace(rows=rows))

    def outcome_labels(self, task: Task) -> Grouping | None:
        columns = [site.column for site in self._sites(task)]
        return by_column(task.roles.groupings).get(columns[0] or "") if len(columns) == 1 else None

    def moments(self, theta: Sites, task: Task) -> Moments:
        if self.structure(task).call.local:
            return integration.moments(lambda: self._moments(theta, task))
        return self._moments(theta, task)

    def _moments(self, theta: Sites, task: Task) -> Moments:
        """Of the one observed site, or of all of them side by side."""
        each = [
            [_cropped(part, task) for part in self._each(Evaluation.moments, theta, task, call)]
            for call in (self._call(task, site) for site in self._sites(task))
        ]
        if len(each) == 1:
            return Moments(*each[0])
        mean, noise = ([moments[index] for moments in each] for index in (0, 1))
        return Moments(self._beside(mean, theta, task), self._beside(noise, theta, task))

    def simulate(self, theta: Sites, task: Task) -> Tensor:
        sites = self._sites(task)
        drawn = self._replicate(theta, task, {site.name for site in sites})
        parts = [drawn[site.name][:, : len(task)] for site in sites]
        return parts[0] if len(parts) == 1 else self._beside(parts, theta, task)

    def replicate(self, theta: Sites, task: Task, draw: bool = True) -> Sites:
        sites = self.structure(task).schema.row_sites
        drawn = self._replicate(theta, task, {site.name for site in sites.values() if draw})
        return {name: drawn[site.name][:, : len(task)] for name, site in sites.items()}

    def initial(self, prior: Gaussian, tasks: Sequence[Task]) -> Sites:
        like = torch.zeros((), dtype=self.structure(tasks[0]).runner.dtype, device=self.device)
        return jittered_start(self, prior, tasks, like)

    def curvature(self, point: Sites, tasks: Sequence[Task], structure: str) -> list[Block] | None:
        if structure != "diagonal" or self.is_small(tasks) or self.schema(tasks).local:
            return None
        # Too large for a Hessian: the Fisher's diagonal, from one simulated outcome for each row.
        layout = Layout({name: value.shape for name, value in point.items()})
        squares = {name: torch.zeros_like(value) for name, value in point.items()}
        for task in tasks:
            for batch in task.batches(max(1, 2**23 // layout.size)):
                imagined = self.imagined(one_draw(point), batch)
                for name, square in self._squared_scores(point, imagined).items():
                    squares[name] += square
        return [Block(tuple(layout), Diagonal(layout.flatten(squares)))]

    def _simulated_columns(self, theta: Sites, task: Task) -> Rows:
        drawn = self.replicate(theta, task)
        sites = self.structure(task).schema.row_sites
        return {
            site.column or SITE_VALUE + site.name: drawn[name][0]
            for name, site in sites.items()
            if site.observed
        }

    def _with_growth(self, growth: Growth) -> Program:
        if growth is self.growth:
            return self
        model = copy.copy(self)
        model.growth = growth
        return model

    def _sample_parts(self, given: Sites, tasks: Sequence[Task], count: int) -> Sites:
        """Site by site, so that a later one is drawn given the old entries of an earlier one."""
        whole = self._with_growth(Model.growth)
        theta = dict(given)
        drawn: Sites = {}
        for name in whole.layout(tasks):
            if missing := [part for part in self.growth.parts(name) if part not in theta]:
                if not drawn:
                    known = self.growth.join(theta)
                    drawn = self.growth.split(whole.sample_prior(known, tasks, count))
                theta |= {part: drawn[part] for part in missing}
                if name not in missing:
                    drawn = {}
        return theta

    def _complete(self, given: Sites, structure: Structure, count: int) -> Sites:
        """Draws of all the sites of one head: those in `given`, and the rest from the prior."""
        rows = structure.template.rows
        return structure.runner.each(Evaluation.unconstrained, structure.call, given, rows, count)

    def _site(self, task: Task) -> RowSite:
        sites = self._sites(task)
        if len(sites) != 1:
            raise InputError("the program does not observe exactly one site; name one to predict")
        return sites[0]

    def _sites(self, task: Task) -> list[RowSite]:
        sites = self.structure(task).schema.row_sites
        if self._focus is not None:
            return [sites[self._focus]]
        return [site for site in sites.values() if site.observed]

    def _call(self, task: Task, focus: RowSite | None) -> Call:
        """Outcomes that the task lacks are drawn, if the site in focus comes after them."""
        structure = self.structure(task)
        if focus is None:
            return structure.call
        sites = list(structure.schema.row_sites.values())
        earlier = sites[: [site.name for site in sites].index(focus.name)]
        drawn = [site.name for site in earlier if set(site.sources) & set(task.roles.blank)]
        given = [one.name for one in earlier if one.support is not None and one.name not in drawn]
        return replace(structure.call, focus=focus.name, drawn=frozenset(drawn), given=tuple(given))

    def _replicate(self, theta: Sites, task: Task, names: set[str]) -> Sites:
        structure = self.structure(task)
        blank = set(task.roles.blank)
        lacking = {
            site.name for site in structure.schema.row_sites.values() if set(site.sources) & blank
        }
        drawn = frozenset(names | lacking)
        observed = (site.name for site in structure.schema.row_sites.values() if site.observed)
        given = tuple(takewhile(lambda name: name not in drawn, observed))
        call = replace(structure.call, drawn=drawn, given=given)
        return self._each(Evaluation.replicate, theta, task, call)

    def _require_inputs(self, task: Task) -> None:
        """A prediction must not move with the placeholders of rows that were left out."""
        if not task.roles.blank:
            return
        structure = self.structure(task)
        key = structure.padded or structure, self._focus, task.roles.blank
        if not self._reads_blanks.get(key, True):
            return
        theta = one_draw(structure.trial_point())

        def predicted(rows: Rows) -> Tensor:
            with seeded(0):
                moments = self.moments(theta, task.replace(rows=rows))
                parts = [moments.mean, moments.noise]
                if not all(part.isfinite().all() for part in parts):  # a Cauchy has no moments
                    parts.append(self.simulate(theta, task.replace(rows=rows)))
            return torch.cat([part.flatten() for part in parts])

        expected = predicted(task.rows)
        for name in task.roles.blank:
            values = task.rows[name]
            others = [(values == 0).to(values), *[values * torch.nan] * values.is_floating_point()]
            for other in others:
                try:
                    same = agree(expected, predicted(task.rows | {name: other}))
                except (IndexError, RuntimeError, ValueError):
                    continue  # they are indices, or are checked
                if not same:
                    raise InputError(f"to predict {self._focus!r}, the program needs {name}")
        is_plain = not (self.is_neural or structure.call.local or task.roles.dependence)
        if is_plain and key not in self._reads_blanks and expected.isfinite().all():
            call, point = self._call(task, self._site(task)), structure.trial_point()
            read = structure.runner.provenance(Evaluation.moments, call, point, task.peek(2).rows)
            self._reads_blanks[key] = any(one & {*task.roles.blank} for one in read)

    def _own(self, theta: Sites, task: Task) -> Sites:
        """The task's sites, each whole. Entries that `theta` lacks are drawn from their priors."""
        structure = self.structure(task)
        layout = structure.layout
        if not theta.keys().isdisjoint(self.growth.added.values()):
            theta = self.growth.join(theta)
        if any(name not in theta or theta[name].shape[1:] != layout[name] for name in layout):
            theta = self._with_growth(Model.growth).sample_prior(theta, [task], count_draws(theta))
        wide = structure.runner.dtype == torch.float64  # as a prediction's rows may be
        return {name: theta[name].double() if wide else theta[name] for name in layout}

    def _each(self, read: Read, theta: Sites, task: Task, call: Call) -> Any:
        if call.local:
            return integration.with_drawn_latents(read, self.row_joint(theta, task, call))
        own = self._own(theta, task)
        return self._runner(task).each(read, call, own, task.rows, count_draws(theta))

    def _runner(self, task: Task) -> Runner:
        return self.structure(task).runner

    def _integrated(
        self, integrate: Callable[[RowJoint], Tensor], theta: Sites, task: Task
    ) -> Tensor:
        """(S, N): log p(row | θ), or log p(the site in focus | the given sites, θ)."""
        if self._focus is None:
            return integrate(self.row_joint(theta, task))
        call = self._call(task, self._site(task))
        both = replace(call, given=(*call.given, str(call.focus)))
        terms = integrate(self.row_joint(theta, task, both))
        if not call.given:
            return terms
        return terms - integration.by_quadrature(self.row_joint(theta, task, call))

    def _densities(self, read: Read, theta: Sites, task: Task) -> Tensor:
        call = self._call(task, None if self._focus is None else self._site(task))
        return self._runner(task).densities(read, call, self._own(theta, task), task.rows)

    def _beside(self, parts: list[Tensor], theta: Sites, task: Task) -> Tensor:
        none = next(iter(theta.values())).new_zeros(count_draws(theta), len(task), 0)
        return torch.cat([none, *(part.reshape(*none.shape[:2], -1) for part in parts)], 2)


def _cropped(values: Tensor, task: Task) -> Tensor:
    """(S, N, …), without any rows of padding."""
    return values if values.shape[1] == len(task) else values[:, : len(task)]
