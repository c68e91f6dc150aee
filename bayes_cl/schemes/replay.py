"""Baselines that keep rows and train on them again, beside each new task."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from bayes_cl.errors import DivergenceError, require_positive
from bayes_cl.models import Model, NetworkModel
from bayes_cl.models.base import one_draw
from bayes_cl.posteriors import Gaussian, Particles, Posterior, Sites
from bayes_cl.progress import metered
from bayes_cl.schemes.base import Info, Traits, reproducible
from bayes_cl.schemes.shared.descent import Descent, count_steps, rows_a_step
from bayes_cl.task import Step, Task, count_rows, merge_by_head, minibatches

_OUTPUTS = "recorded outputs"
_REPLAYED_ROWS = 64  # in a step
_LONGEST_STEP = 10.0  # the norm of a gradient; a regression's can be of any size


@dataclass(frozen=True, kw_only=True)
class Replay(Descent):
    """Experience replay (Chaudhry et al., 2019): plain SGD on a network's

        mean −log p(new rows | θ) + mean −log p(rows of the coreset | θ)

    It needs a coreset, usually `coresets.Reservoir`. Its rows count many times, so it is not Bayes.
    """

    @property
    def traits(self) -> Traits:
        return Traits(takes_weights=False, aims_at_posterior=False, replays=self._noted)

    @reproducible
    def update(
        self,
        model: Model,
        prior: Posterior,
        tasks: Sequence[Task],
        seed: int,
        replayed: Sequence[Task] = (),
    ) -> tuple[Particles, Info]:
        network = model.require_network(type(self).__name__)
        start = network.initial(Gaussian(), tasks) | (
            prior.mean if isinstance(prior, Particles) else {}
        )
        point = {name: value.clone().requires_grad_() for name, value in start.items()}
        size = rows_a_step(self.batch_size, tasks, 32)
        steps = count_steps(tasks, size, self.epochs, 2, min(300, count_rows(tasks)))
        memory = self._pooled([self._noted(model, prior, rows) for rows in replayed])
        stretches = network.stretches([*tasks, *memory])
        new, old = minibatches(tasks, size), minibatches(memory, _REPLAYED_ROWS)
        with metered(steps) as tick, network.dropping_out(), torch.enable_grad():
            for _ in range(steps):
                loss = _mean_loss(network, point, next(new))
                if memory:
                    loss = loss + self._replay_loss(network, point, next(old))
                _descend(loss, point, self.lr or 0.1, stretches)
                tick(loss.item)
        found = Particles.point({name: value.detach() for name, value in point.items()})
        return found, Info("a point fitted to this task and to replayed rows", "mean")

    def _noted(self, model: Model, posterior: Posterior, rows: Task) -> Task:
        return rows

    def _pooled(self, replayed: Sequence[Task]) -> list[Task]:
        return merge_by_head(replayed)

    def _replay_loss(self, network: NetworkModel, point: Sites, step: Step) -> Tensor:
        return _mean_loss(network, point, step)


@dataclass(frozen=True, kw_only=True)
class DERpp(Replay):
    """Dark experience replay, DER++ (Buzzega et al., 2020). The replayed rows' loss is

        beta · mean −log p(rows | θ) + alpha · mean (outputs − recorded outputs)²

    A row's outputs are recorded after the update that brought it. Classes that came later are free.
    """

    alpha: float = 0.2
    beta: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(alpha=self.alpha, beta=self.beta)

    @torch.no_grad()
    def _noted(self, model: Model, posterior: Posterior, rows: Task) -> Task:
        if rows.roles.notes:
            return rows
        outputs = model.require_network("DERpp").outputs(one_draw(posterior.mean), rows)[0]
        roles = replace(rows.roles, notes=(_OUTPUTS,))
        return rows.replace(rows=rows.rows | {_OUTPUTS: outputs}, roles=roles)

    def _pooled(self, replayed: Sequence[Task]) -> list[Task]:
        width = max((rows.rows[_OUTPUTS].shape[1] for rows in replayed), default=0)
        widened = ({_OUTPUTS: _padded(rows.rows[_OUTPUTS], width)} for rows in replayed)
        pairs = zip(replayed, widened, strict=True)
        return merge_by_head([rows.replace(rows=rows.rows | own) for rows, own in pairs])

    def _replay_loss(self, network: NetworkModel, point: Sites, step: Step) -> Tensor:
        terms = []
        for rows, weight in step:
            outputs = network.outputs(one_draw(point), rows)[0]
            drift = outputs - _padded(rows.rows[_OUTPUTS], outputs.shape[1])
            drift = drift / network.prior.units.target_spread
            squares = drift.nan_to_num().square().sum(1) / drift.isfinite().sum(1)
            fit = network.likelihood.over(rows.y).log_prob(outputs, point, rows.y)
            terms.append(weight * (self.alpha * squares - self.beta * fit).sum())
        return torch.stack(terms).sum() / _count(step)


def _padded(outputs: Tensor, width: int) -> Tensor:
    return F.pad(outputs, (0, width - outputs.shape[1]), value=torch.nan)


def _mean_loss(network: NetworkModel, point: Sites, step: Step) -> Tensor:
    terms = [weight * network.log_likelihood(one_draw(point), rows).sum() for rows, weight in step]
    return -torch.stack(terms).sum() / _count(step)


def _count(step: Step) -> float:
    return sum(weight * len(rows) for rows, weight in step)


def _descend(loss: Tensor, point: Sites, lr: float, stretches: dict[str, float]) -> None:
    if not loss.isfinite():
        raise DivergenceError("the fit diverged: the loss is not finite; lower lr")
    values, units = [*point.values()], [stretches.get(name, 1.0) for name in point]
    gradients = torch.autograd.grad(loss, values, materialize_grads=True)
    scaled = [one if unit == 1 else one * unit for one, unit in zip(gradients, units, strict=True)]
    rate = lr * _LONGEST_STEP / max(float(torch.nn.utils.get_total_norm(scaled)), _LONGEST_STEP)
    for value, gradient, unit in zip(values, scaled, units, strict=True):
        value.detach().sub_(gradient, alpha=rate * unit)
