"""A past that is Gaussians of each class's inputs. As classes come or go, it fits their draws."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from bayes_cl.errors import InputError
from bayes_cl.models import Model
from bayes_cl.models.base import NetworkModel
from bayes_cl.pasts.base import Account, Lesson, Past
from bayes_cl.pasts.coresets import Coreset, Moments
from bayes_cl.pasts.coresets.moments import Scatter
from bayes_cl.posteriors import Gaussian, Posterior
from bayes_cl.task import Rows, Task

_CHUNK = 512  # rows; adding them takes time as the cube of this
_DRAWS_A_ROW = 20
_OVERDUE = 12  # rows that a class was expected to have; by chance it has none once in e¹²


@dataclass(frozen=True, eq=False)
class Summary:
    """Of one head's rows.

    Attributes:
        template: made-up rows with their shapes.
        classes: the clusters of each, by its label's place.
        low, high: the least and the greatest of all their inputs.
        missed: for each class, the rows that were expected since it was last fitted.
    """

    template: Task
    classes: Mapping[int, tuple[Scatter, ...]] = field(default_factory=dict)
    low: float = math.inf
    high: float = -math.inf
    missed: Mapping[int, float] = field(default_factory=dict)

    def faded(self, by: float) -> Summary:
        classes = {k: tuple(one.faded(by) for one in parts) for k, parts in self.classes.items()}
        return replace(self, classes=classes)

    def adding(self, task: Task, policy: Moments) -> tuple[Summary, set[int]]:
        """With these rows too; and the classes that they have."""
        classes, present, low, high = dict(self.classes), set(), self.low, self.high
        for rows in task.batches(_CHUNK):
            x, y = rows.x.reshape(len(rows), -1), rows.y.reshape(-1)
            weights = x.new_ones(len(x)) if rows.weights is None else rows.weights.to(x)
            low, high = min(low, float(x.min())), max(high, float(x.max()))
            for label in y[weights > 0].unique().tolist():
                own = (y == label) & (weights > 0)
                classes[label] = policy.added(classes.get(label, ()), x[own], weights[own])
                present.add(label)
        return Summary(self.template, classes, low, high), present

    def missed_after(self, rows: int, present: set[int]) -> dict[int, float]:
        """`missed`, after so many more rows that have only these classes."""
        counts = {k: sum(one.count for one in parts) for k, parts in self.classes.items()}
        rate = rows / (sum(counts.values()) or 1)
        return {k: self.missed.get(k, 0) + rate * counts[k] for k in counts.keys() - present}

    def drawn(self, network: NetworkModel, most: int) -> Task:
        """Rows whose weights add up to each class's count.

        Half are the Gaussian's own. The others are smooth and within the inputs' range, as real
        images are; a convolutional network that met neither would rely on the noise.
        """
        like, x, y, weights = self.template, [], [], []
        for label, parts in self.classes.items():
            each = min(most / len(self.classes) / sum(one.count for one in parts), _DRAWS_A_ROW)
            for part in parts:
                half = max(round(each * part.count / 2), 1)
                smooth = part.sample(half, with_rest=False).clamp(self.low, self.high)
                x += [self._taken(network, part.sample(half)), smooth]
                y += [label] * 2 * half
                weights += [part.count / (2 * half)] * 2 * half
        order = torch.randperm(len(y))
        rows = self._rows(torch.cat(x)[order]) | {
            name: like.y.new_tensor(y)[order].view(-1, *like.y.shape[1:]) for name in like.outcomes
        }
        return like.replace(rows=rows, weights=like.x.new_tensor(weights).double()[order])

    def _rows(self, x: Tensor) -> Rows:
        return {name: x.view(-1, *one.shape[1:]) for name, one in self.template.inputs.items()}

    @torch.no_grad()
    def _taken(self, network: NetworkModel, x: Tensor) -> Tensor:
        """The draws (N, D); but within the range if the module needs that, as for a logarithm."""
        head = self.template.head
        extremes = x[torch.stack([x.amin(1).argmin(), x.amax(1).argmax()])]
        outputs = network.forward(network.weights(head), self._rows(extremes), head)
        return x if outputs.isfinite().all() else x.clamp(self.low, self.high)


@dataclass(frozen=True, eq=False)
class Summarised(Past):
    """Forgetting multiplies each class's count by γ.

    While the classes come in their usual mix, the posterior is carried. A network learns to tell
    real rows from drawn ones, and takes that for their class. So a fresh fit takes a batch as it is
    only if it has every class; otherwise draws stand for it too.
    """

    summaries: tuple[Summary, ...] = ()

    @classmethod
    def following(cls, past: Past) -> Self:
        if not isinstance(past, cls) and (past.posterior.layout or past.stored):
            raise InputError(
                "coresets.Moments, which Learner(model) takes for this network, cannot stand for "
                "rows that were learnt without it; go on with the scheme that learnt them"
            )
        return past if isinstance(past, cls) else cls()

    def target(
        self, model: Model, task: Task, forgetting: float, coreset: Coreset | None
    ) -> Lesson:
        assert isinstance(coreset, Moments) and model.network
        before = {one.template.head: one.faded(forgetting) for one in self.summaries}
        like = task.template()
        own = replace(before.pop(task.head, Summary(like)), template=like)
        after, present = own.adding(task, coreset)
        missed = own.missed_after(len(task), present)
        is_usual = own.classes.keys() >= present and max(missed.values(), default=0) < _OVERDUE
        if is_usual and isinstance(self.posterior, Gaussian) and not self._grows(model, task):
            summaries = (*before.values(), replace(after, missed=missed))
            return Lesson(self.posterior, [task], summaries=summaries)
        stands_in = present != after.classes.keys()
        drawn = (*before.values(), after if stands_in else own)
        old = [one.drawn(model.network, coreset.draws) for one in drawn if one.classes]
        summaries = (*before.values(), after)
        return Lesson(
            Gaussian(), [task], old, faded=forgetting, stands_in=stands_in, summaries=summaries
        )

    def lesson(self, model: Model, tasks: Sequence[Task], forgetting: float) -> Lesson:
        assert model.network
        old = [one.faded(forgetting).drawn(model.network, Moments.draws) for one in self.summaries]
        return Lesson(Gaussian(), tasks, old, faded=forgetting)

    def absorb(
        self, model: Model, lesson: Lesson, posterior: Posterior, coreset: Coreset | None
    ) -> tuple[Past, Account]:
        if lesson.turn.window and not lesson.turn.is_discreet:
            raise InputError(
                "each class's moments cannot keep updates retractable; name a scheme, such as OWM()"
            )
        account = Account("draws from each class's moments") if lesson.old else Account()
        return Summarised(posterior, summaries=lesson.summaries), account

    def _grows(self, model: Model, task: Task) -> bool:
        return not model.layout([task]).items() <= self.posterior.layout.items()

    @property
    def apart(self) -> set[int]:
        return set()
