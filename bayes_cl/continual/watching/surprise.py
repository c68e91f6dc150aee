"""Whether a batch is far less probable than the model's own simulations of it.

The statistic is the sum of the rows' log predictive densities. If the model is right, the batch and
its simulations are exchangeable. Simulating is dear, so only a batch that has scored much worse for
each row than recent ones is tried.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bayes_cl.errors import Doubt
from bayes_cl.labels import by_column
from bayes_cl.models import Model
from bayes_cl.pasts.coresets.probes import log_likelihoods
from bayes_cl.posteriors import Posterior, Sites
from bayes_cl.randomness import derive_seed, seeded
from bayes_cl.schemes import Info
from bayes_cl.task import Task

SURPRISE = "surprising batch"
_DRAWS = 256
_SIMULATIONS = 16
_MOST_ROWS = 2048
_MARGIN = 10.0  # nats, beyond twice the range of the simulations, which is some 7 of their sds
_VAGUE = 15.0  # nats; where a row's simulations differ by more, the draws are too few to judge it


def is_surprise(info: Info) -> bool:
    return any(doubt.kind == SURPRISE for doubt in info.doubts)


def surprise(
    model: Model,
    before: Posterior,
    task: Task,
    score: float | None,
    history: Sequence[Info],
    seed: int,
) -> Doubt | None:
    recent = [one.score / one.rows for one in history[-4:] if one.score is not None and one.rows]
    if score is None or not recent or task.roles.dependence:
        return None
    if len(task) * max(recent) - score < _MARGIN + 2 * math.sqrt(len(task)):
        return None
    if model.is_neural or model.anatomy([task]).hidden_layers:
        return None
    with seeded(derive_seed(seed, "surprise")), torch.no_grad():
        places = torch.randperm(len(task))[:_MOST_ROWS].sort().values
        task = task[:][places].replace(weights=None)
        real, simulated, judged = _densities(model, before, task)
    totals = simulated[:, judged].sum(1)
    gap = float(totals.median() - real[judged].sum())
    allowed = _MARGIN + 2 * float(totals.max() - totals.min())
    if not gap > allowed:
        return None
    shortfalls = (simulated.median(0).values - real).where(judged, 0).nan_to_num(0, 1e30)
    text = (
        f"this batch is {gap:,.0f} nats less probable than the model's own simulations of it, "
        f"most of all in {_worst(task, places, shortfalls)}. It has been learnt; if it is wrong, "
        f"call learner.retract({len(history)})"
    )
    return Doubt(text, SURPRISE, size=gap / allowed)


def _densities(model: Model, before: Posterior, task: Task) -> tuple[Tensor, Tensor, Tensor]:
    """The rows' log predictive densities (N,), their simulations' (M, N), and which count (N,)."""
    count = _DRAWS + _SIMULATIONS
    known = before.sample(count)
    if any(name not in known for name in model.layout([task])) or (
        model.grow(before, [task]) is not before
    ):  # a new head, or new classes
        return torch.zeros(len(task)), torch.zeros(1, len(task)), torch.zeros(len(task)).bool()
    theta, other = (model.sample_prior(known, [task], count) for _ in range(2))
    terms, again = (log_likelihoods(model, _some(one, 0, _DRAWS), [task]) for one in (theta, other))
    reads_new_groups = (terms != again).any(0) & (terms == terms).all(0)
    imagined = [model.imagined(_some(theta, at, 1), task) for at in range(_DRAWS, count)]
    simulated = torch.stack(
        [_mean(log_likelihoods(model, _some(theta, 0, _DRAWS), [one])) for one in imagined]
    )
    is_sharp = simulated.amax(0) - simulated.amin(0) < _VAGUE
    return _mean(terms), simulated, is_sharp & ~reads_new_groups


def _some(theta: Sites, start: int, count: int) -> Sites:
    return {name: values[start : start + count] for name, values in theta.items()}


def _mean(terms: Tensor) -> Tensor:
    return terms.double().nan_to_num(-math.inf, None, -math.inf).logsumexp(0) - math.log(len(terms))


def _worst(task: Task, places: Tensor, shortfalls: Tensor) -> str:
    """A group, if it has most of the shortfall with few of the rows; and else three rows."""
    for column, grouping in by_column(task.roles.groupings).items():
        if column in task.rows and task.rows[column].dim() == 1:
            entries = task.rows[column].long().cpu()
            sums = entries.bincount(shortfalls)
            share = (entries == sums.argmax()).double().mean()
            if sums.max() > shortfalls.sum() * (1 + share) / 2:
                return f"the rows whose {column} is {grouping.name(int(sums.argmax()))!r}"
    rows = places[shortfalls.argsort(descending=True)[:3]].tolist()
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows))}"
