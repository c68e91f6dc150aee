"""The choice of a scheme, and of what to keep, for a learner that is given none."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bayes_cl.engines.hierarchy import has_many, is_exact, read
from bayes_cl.models import Model
from bayes_cl.models.base import SMALL, NetworkModel
from bayes_cl.models.networks.priors import CURVE_INPUTS
from bayes_cl.pasts.coresets import Moments, Weighted
from bayes_cl.pasts.coresets.moments import MOST_INPUTS
from bayes_cl.posteriors import Posterior
from bayes_cl.schemes.base import Choice, Info, Traits, require_forgetting
from bayes_cl.schemes.laplace import Laplace
from bayes_cl.schemes.laplace.sparse import SparseLaplace
from bayes_cl.schemes.nuts.sampling import Sampling
from bayes_cl.schemes.owm import OWM
from bayes_cl.schemes.smc import SMC
from bayes_cl.schemes.vcl import VCL
from bayes_cl.task import Task

_SLOW_TO_SAMPLE = 300  # values
_ROWS_A_CLASS = 10  # of those in a batch, for the absence of the others to be no accident


@dataclass(frozen=True, kw_only=True)
class Auto:
    """A refit's posterior, by the cheapest way that the model allows. It is `Learner`'s default.

    It chooses for each batch, and so chooses anew if the model outgrows a way.

    Attributes:
        forgetting: γ in (0, 1]; each update starts from q^γ · p₀^(1−γ).
    """

    forgetting: float = 1.0

    def __post_init__(self) -> None:
        require_forgetting(self.forgetting)

    @property
    def traits(self) -> Traits:
        return Traits(forgetting=self.forgetting, choose=self.choose)

    def update(
        self, model: Model, prior: Posterior, tasks: Sequence[Task], seed: int, **start: Any
    ) -> tuple[Posterior, Info]:
        return self.choose(model, tasks).scheme.update(model, prior, tasks, seed, **start)

    def choose(self, model: Model, tasks: Sequence[Task]) -> Choice:
        """`tasks` has some rows of each head."""
        forgetting = self.forgetting
        anatomy = model.anatomy(tasks)
        size = model.layout(tasks).size
        has_classes = any(task.roles.classes for task in tasks)
        if reason := model.schema(tasks).dependence:
            return Choice((SMC if model.series else Sampling)(forgetting=forgetting), reason)
        if model.is_neural:
            return Choice(VCL(forgetting=forgetting), "the program has networks or point estimates")
        if model.network and (anatomy.hidden_layers or size > SMALL):
            arriving = "the network's classes arrive in turn"
            if anatomy.hidden_layers and _takes_moments(model.network, tasks, has_classes):
                return Choice(Laplace(forgetting=forgetting), arriving, Moments())
            if has_classes and not anatomy.other_sites:
                return Choice(OWM(forgetting=forgetting), arriving)
            if anatomy.hidden_layers and _is_curve(model.network, tasks[-1]):
                return Choice(VCL(forgetting=forgetting), "the network is a curve of few inputs")
            return Choice(Laplace(forgetting=forgetting), "the model is a network")
        if size > SMALL:
            return Choice(SparseLaplace(forgetting=forgetting), "values are too many to sample")
        if size > _SLOW_TO_SAMPLE and has_many(model, tasks) and is_exact(read(model, tasks)):
            return Choice(SparseLaplace(forgetting=forgetting), "the groups' effects are Gaussian")
        sampling = Sampling(forgetting=forgetting)
        if has_classes:
            return Choice(sampling, "a new class changes the likelihood of every row")
        if model.schema(tasks).local:
            return Choice(sampling, "each row has latents of its own")
        return Choice(sampling, "rows are independent and values are few", Weighted())


def _is_curve(network: NetworkModel, task: Task) -> bool:
    """Its tasks are often regions. Curvature cannot keep a unit that is off in one from waking."""
    is_regression = network.likelihood.gaussian_noise is not None
    return is_regression and task.input_size <= CURVE_INPUTS and not network.keeps_weights


def _takes_moments(network: NetworkModel, tasks: Sequence[Task], has_classes: bool) -> bool:
    """A plain last layer is judged by its first batch; after that, the past decides."""
    if has_classes:
        return _starts_afresh(network, tasks)
    first, *later = tasks
    return not later and _starts_afresh(network, tasks) and _awaits_classes(network, first)


def _starts_afresh(network: NetworkModel, tasks: Sequence[Task]) -> bool:
    """Whether drawn inputs can teach it: trained features would find nothing in them."""
    layout, like = network.layout(tasks), tasks[-1].template()
    names = (name for name, _ in network.module.named_parameters())
    is_whole = all(name in layout or name.startswith("heads.") for name in names)
    is_drawable = Moments.suit(network, like) and like.x[0].numel() <= MOST_INPUTS
    return is_whole and is_drawable and not network.keeps_weights


def _awaits_classes(network: NetworkModel, first: Task) -> bool:
    """Whether the batch lacks at least two and at least half of the outputs."""
    outputs = network.count_outputs(first)
    present: set[int] = set()
    for rows in first.batches(1024):
        present.update(rows.y.unique().tolist())
        if len(present) > min(outputs / 2, outputs - 2):
            return False
    return len(first) >= _ROWS_A_CLASS * len(present)
