"""What a scheme may ask of a model.

Throughout, `theta` is {site: (S, *shape)}: S values of each site, in unconstrained space.
A `point` is {site: shape}: one value.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from operator import itemgetter
from typing import Any, TypeVar

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from bayes_cl.arguments import Arguments, read_pair
from bayes_cl.errors import InputError
from bayes_cl.labels import Grouping
from bayes_cl.memory import require_memory
from bayes_cl.models.moments import Moments as Moments
from bayes_cl.models.networks.anatomy import Anatomy
from bayes_cl.models.networks.layers import Hook
from bayes_cl.models.networks.likelihoods import Likelihood
from bayes_cl.models.networks.priors import Prior, Scale
from bayes_cl.models.programs.call import Signature
from bayes_cl.models.schema import Schema
from bayes_cl.posteriors import Block, Gaussian, Layout, Posterior, Sites
from bayes_cl.posteriors.growth import Growth
from bayes_cl.task import Head, Rows, Task, as_task

SMALL = 1000  # the most values for which dense matrices and Newton's method are the default
_NO_ANATOMY = Anatomy()

Selector = str | Sequence[str] | Callable[[str], bool] | None
Inputs = Tensor | Rows  # a module's x, or all its inputs by name
Belief = TypeVar("Belief", bound=Posterior)


class Model(ABC):
    """A prior over named sites and a likelihood with one term for each row."""

    device = torch.device("cpu")  # where a loaded checkpoint goes
    terms: Any = None  # its own subclass of a density's `Terms`, if it has one
    is_compiled = False  # whether its engine is JAX, and not torch
    series: Any = None  # the model itself, if it is a `Series`
    signature: Signature | None = None  # a program's arguments
    growth = Growth(Layout({}), Layout({}))  # which sites it holds in two parts; see `growing`

    grows_at_random = True  # whether `grow` may draw

    # Whether it is a program with a guide or modules, which is fitted by minibatches alone.
    is_neural = False
    has_guide = False  # then a row's likelihood is its ELBO in a fit, and elsewhere an estimate
    points: Mapping[Head, Sites] = {}  # each head's point estimates, or BatchNorm's statistics
    free_points: Sequence[Tensor] = ()  # those that a fit moves, in place; see `for_training`

    @abstractmethod
    def prepare(self, task: Task) -> Task:
        """The task on the model's device and in its dtype; `InputError` if it does not fit."""

    @abstractmethod
    def layout(self, tasks: Sequence[Task]) -> Layout:
        """The sites that these tasks involve, with their unconstrained shapes."""

    @abstractmethod
    def gaussian_prior(self, tasks: Sequence[Task]) -> Gaussian:
        """The declared prior of those sites for which it is an independent Gaussian."""

    @abstractmethod
    def log_prior(self, theta: Sites, tasks: Sequence[Task], sites: Collection[str]) -> Tensor:
        """(S,): the declared log density of `sites` given their parents, with the Jacobian."""

    @abstractmethod
    def sample_prior(self, given: Sites, tasks: Sequence[Task], count: int) -> Sites:
        """`given`, joined by draws of the other sites from their declared priors."""

    @abstractmethod
    def log_likelihood(self, theta: Sites, task: Task) -> Tensor:
        """(S, N). A torch model's is differentiable in `theta`."""

    @abstractmethod
    def moments(self, theta: Sites, task: Task) -> Moments:
        """What each draw predicts for `task.x`. Only the shape of `task.y` matters."""

    @abstractmethod
    def simulate(self, theta: Sites, task: Task) -> Tensor:
        """(S, N, …): one observation for each draw and row."""

    @abstractmethod
    def constrain(self, theta: Sites, tasks: Sequence[Task]) -> Sites:
        """The draws in the model's own space."""

    @abstractmethod
    def initial(self, prior: Gaussian, tasks: Sequence[Task]) -> Sites:
        """A point to optimise from: the prior's mean, with the symmetry of new sites broken."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Plain facts about the model, for results and checkpoints."""

    def schema(self, tasks: Sequence[Task]) -> Schema:
        """How the model's sites read these tasks' rows, and each other."""
        return Schema()

    def recall(self, schema: Schema) -> None:
        """Take a saved schema as found, so that it need not be found again."""
        return

    def read(self, given: Arguments, like: Task | None) -> Task:
        """A user's arguments as a task, whose names have the roles that they have in `like`."""
        return read_pair(given, like)

    def total_log_likelihood(self, theta: Sites, task: Task) -> Tensor:
        """(S,): Σₙ wₙ log p(rowₙ | θ), with the task's weights."""
        terms = self.log_likelihood(theta, task)
        return terms.sum(-1) if task.weights is None else terms @ task.weights.to(terms)

    def row_joint(self, theta: Sites, task: Task) -> Any:
        """The joint density of each row and its local sites: a `RowJoint`."""
        raise NotImplementedError

    def log_weights(self, theta: Sites, task: Task) -> Tensor:
        """(S, N): importance weights with the mean p(row | θ), from one draw of a row's latents."""
        return self.log_likelihood(theta, task)

    def doubts(self, point: Sites, tasks: Sequence[Task]) -> tuple[str, ...]:
        """Reasons to doubt that `log_likelihood` is accurate at this point."""
        return ()

    def probe(self, theta: Sites, task: Task) -> Tensor:
        """(S, N): densities that tell this model from others, and need no draw and no training."""
        return self.log_likelihood(theta, task)

    def initial_points(self, task: Task) -> Sites:
        """The point estimates that the task's head has, at the values that the user gave them."""
        return {}

    def with_points(self, points: Mapping[Head, Sites]) -> Model:
        return self

    def for_training(self, task: Task) -> Model:
        """This model, with copies of the point estimates of the task's head as `free_points`."""
        return self

    def noisy_log_likelihood(self, point: Sites, hooks: Mapping[str, Hook], task: Task) -> Tensor:
        """(1,): `total_log_likelihood` of a program, with hooks on the layers of its `anatomy`."""
        raise NotImplementedError

    def unconstrain(self, values: Sites, tasks: Sequence[Task]) -> Sites:
        """The inverse of `constrain` for the latent sites. A likelihood's own are positive."""
        positive = self.network.likelihood.sites if self.network else ()
        return values | {name: values[name].log() for name in positive if name in values}

    def focus(self, name: str, task: Task) -> Model:
        """This model with the moments, draws and likelihood of one of its `row_sites` alone."""
        return self

    def with_outcome(self, task: Task, values: Any) -> Task:
        """The rows of a prediction, with the site in focus observed at these values."""
        y = as_task(task.x, values).y.to(task.y.device)
        return self.prepare(task.replace(rows=task.rows | {"y": y}))

    def outcome_labels(self, task: Task) -> Grouping | None:
        """Those of the site in focus, if it observes a column of labels."""
        return None

    def replicate(self, theta: Sites, task: Task, draw: bool = True) -> Sites:
        """{site: (S, N, …)}: all the `row_sites` jointly, with outcomes drawn or as observed."""
        if draw:
            return {"y": self.simulate(theta, task)}
        return {"y": task.y.expand(count_draws(theta), *task.y.shape)}

    def imagined(self, theta: Sites, task: Task) -> Task:
        """The task with outcomes that one draw of θ has simulated. Missing ones stay missing."""
        rows = dict(task.rows)
        for column, drawn in self._simulated_columns(theta, task).items():
            own = rows.get(column, drawn)
            rows[column] = drawn.to(own).view_as(own).where(own == own, own)
        return task.replace(rows=rows)

    def _simulated_columns(self, theta: Sites, task: Task) -> Rows:
        return {"y": self.simulate(theta, task)[0]}

    def widen(self, earlier: Task, task: Task) -> Task:
        """Earlier rows, as they are once sites have grown as they have in `task`."""
        return earlier

    def growing(self, known: Layout, tasks: Sequence[Task]) -> Model:
        """This model, with what these tasks add to `known` sites as sites of their own."""
        return self

    def grow(self, prior: Belief, tasks: Sequence[Task]) -> Belief:
        """`prior`, with these tasks' new entries joined to the sites that cannot be split."""
        return prior

    def warnings(self, prior: Posterior, tasks: Sequence[Task]) -> tuple[str, ...]:
        """Reasons to doubt that `prior` is the one that the user wants for these tasks."""
        return ()

    def anatomy(self, tasks: Sequence[Task]) -> Anatomy:
        """The layers and other structure that these tasks' rows meet, if it has modules."""
        return _NO_ANATOMY

    @property
    def by_rows(self) -> Model:
        """The model as the user made it, if this is a view of it on all the rows at once."""
        return self

    @property
    def network(self) -> NetworkModel | None:
        """The model itself if it is a network, with what only a network can do."""
        return None

    def require_network(self, purpose: str) -> NetworkModel:
        """`network`, or an `InputError` that names what needs it."""
        if self.network is None:
            raise InputError(
                f"{purpose} needs the layers of a model from from_module; a program has none"
            )
        return self.network

    def require_layers(self, purpose: str, tasks: Sequence[Task]) -> None:
        """As `require_network`, but a program's Bayesian modules will do."""
        if not self.anatomy(tasks).layers:
            self.require_network(purpose)

    def factorises(self, tasks: Sequence[Task]) -> bool:
        """Whether tasks like these, on different heads, are known to share no site."""
        return False

    def is_small(self, tasks: Sequence[Task]) -> bool:
        """Whether to search for modes by Newton's method rather than by minibatches."""
        return self.layout(tasks).size <= SMALL

    def chunk_size(self, draws: int) -> int:
        """How many rows to evaluate at once for this many draws."""
        return max(16, 2**20 // draws)

    def draws_at_once(self, tasks: Sequence[Task]) -> int | None:
        """How many draws to evaluate together, if memory cannot be bounded by taking fewer rows."""
        return None

    def extend(self, prior: Gaussian, tasks: Sequence[Task]) -> Gaussian:
        """`prior`, joined by the declared Gaussian priors of the sites that it lacks."""
        if self.layout(tasks).keys() <= prior.loc.keys():
            return prior
        added = self.gaussian_prior(tasks).split(prior.loc)[1]
        return prior | replace(added, new=frozenset(added.loc))

    def curvature(self, point: Sites, tasks: Sequence[Task], structure: str) -> list[Block] | None:
        """A stand-in for minus the Hessian of the log-likelihood, if the model has one."""
        return None


class NetworkModel(Model):
    """A model in which a module gives outputs, and a likelihood explains the targets by them."""

    module: nn.Module
    likelihood: Likelihood
    prior: Prior

    @property
    def keeps_weights(self) -> bool:
        """Whether the prior is centred on the module's own values."""
        return self.prior.keeps_weights

    @property
    def network(self) -> NetworkModel:
        return self

    @property
    @abstractmethod
    def prior_scale(self) -> Scale: ...

    @abstractmethod
    def with_prior_scale(self, scale: Scale | Prior) -> NetworkModel:
        """This model, with the same module, under another `prior_scale` or a whole prior."""

    @abstractmethod
    def stretches(self, tasks: Sequence[Task]) -> dict[str, float]:
        """The sites whose prior, start and steps have a unit other than 1: see `networks.units`."""

    @abstractmethod
    def with_statistics(self, task: Task, learnt: Sites | None) -> NetworkModel:
        """With `points` for a new head: what its untrained BatchNorm layers measure on these rows.

        `learnt` is the posterior's mean, or None before any update; only then is the body measured.
        """

    @abstractmethod
    def dropping_out(self) -> AbstractContextManager[None]:
        """For now, the module is in training mode, apart from its running statistics."""

    @abstractmethod
    def made_up_targets(self, task: Task) -> Tensor:
        """A y that the likelihood takes, for a task that has only inputs."""

    @abstractmethod
    def module_at(self, point: Sites) -> nn.Module:
        """A copy of the module with these values of its parameters, and with its statistics."""

    @abstractmethod
    def weights(self, head: Head) -> Sites:
        """The module's own values of the Bayesian parameters that this head uses."""

    @abstractmethod
    def forward(
        self, point: Sites, x: Inputs, head: Head, hooks: Mapping[str, Hook] | None = None
    ) -> Tensor:
        """(N, K) outputs at one point. `hooks` take over the layers whose weights they name."""

    @abstractmethod
    def distribution(
        self, point: Sites, x: Inputs, y: Tensor | None, head: Head
    ) -> dist.Distribution:
        """The targets' distribution at one point. `y` says which of its labels count, if any."""

    def count_outputs(self, task: Task) -> int:
        """K, for this task's classes and length of sequence."""
        if task.roles.classes:
            return len(task.roles.classes)
        return self.forward(self.weights(task.head), task.peek(1).inputs, task.head).shape[1]

    @abstractmethod
    def outputs(self, theta: Sites, task: Task) -> Tensor:
        """(S, N, K)."""

    @abstractmethod
    def restricted(self, select: Selector, point: Sites) -> NetworkModel:
        """This model with only `select` Bayesian, and with the parameters of `point` set to it."""


def require_dense(size: int) -> None:
    require_memory(
        f"a full covariance over {size:,} values",
        8 * size**2,
        'use covariance="kronecker" or "diagonal", or infer fewer weights with select=',
    )


def one_draw(point: Sites) -> Sites:
    return {name: value[None] for name, value in point.items()}


def in_parts(read: Callable[[Any], Any], draws: Any, size: int | None) -> Any:
    """`read` of `size` draws at a time. Both it and they are tensors (S, …), or trees of them."""
    count = len(tree_leaves(draws)[0])
    if size is None or count <= size:
        return read(draws)
    starts = range(0, count, size)
    parts = [read(tree_map(itemgetter(slice(start, start + size)), draws)) for start in starts]
    return tree_map(lambda *pieces: torch.cat(pieces), *parts)


def count_draws(theta: Sites) -> int:
    return next(iter(theta.values())).shape[0]
