"""What happens to predictions when units are removed, by setting their outgoing weights to zero."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bayes_cl.continual import Learner
from bayes_cl.diagnostics.pruning.units import Marginals, gaussian_of
from bayes_cl.export.wiring import Hidden
from bayes_cl.models.base import NetworkModel, one_draw
from bayes_cl.models.networks.layers import Operation
from bayes_cl.posteriors import Sites
from bayes_cl.randomness import derive_seed, seeded
from bayes_cl.task import Task

Cut = Mapping[Hidden, np.ndarray]  # the units to remove from each layer

_RANDOM_ORDERS = 3
_POINTS = 10


def ablate(
    model: NetworkModel,
    layers: Sequence[Hidden],
    learner: Learner,
    last: pd.DataFrame,
    tasks: Sequence[Task],
    draws: int,
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The tables `removal`, `ablation` and `transfer`, from the `last` rows of `units`."""
    units = {hidden: last[last["layer"] == hidden.name] for hidden in layers}
    pruned = {hidden: own["unit"][~own["active"]].to_numpy() for hidden, own in units.items()}
    marginals = Marginals.of(gaussian_of(learner, learner.heads[-1]))
    generator = np.random.default_rng(derive_seed(learner.seed, "ablation"))
    curves: list[tuple[dict, Cut]] = []
    groups: list[tuple[dict, Cut]] = []
    for hidden, own in units.items():
        orders = [
            ("kl", own["kl"].to_numpy().argsort()),
            ("magnitude", marginals.incoming(hidden)[0].norm(dim=1).numpy().argsort()),
            *(("random", generator.permutation(hidden.size)) for _ in range(_RANDOM_ORDERS)),
        ]
        sizes = {
            0,
            int(own["active"].sum()),
            *np.geomspace(1, hidden.size, _POINTS).round().astype(int).tolist(),
        }
        curves += [
            (
                {"layer": hidden.name, "order": name, "kept": kept},
                {hidden: order[: hidden.size - kept]},
            )
            for name, order in orders
            for kept in sorted(sizes)
        ]
        groups += [
            (
                {"layer": hidden.name, "recruited_by": task, "units": len(rows)},
                {hidden: rows["unit"].to_numpy()},
            )
            for task, rows in own.groupby("recruited_by")
        ]
    cuts = [{}, pruned, *(cut for _, cut in curves + groups)]
    scored = [_scores(model, learner, task, cuts, draws) for task in tasks]
    metric = scored[0][0]
    scores = np.stack([values for _, values in scored], 1)  # (cuts, tasks, metric and NLL)
    whole = scores[0]
    along = scores[2 : 2 + len(curves)]
    without = scores[2 + len(curves) :]

    removal = pd.DataFrame(
        np.concatenate([whole, scores[1]], 1),
        columns=[metric, "nll", f"{metric}_pruned", "nll_pruned"],
    )
    ablation = pd.DataFrame([label for label, _ in curves]).assign(
        **dict(zip([metric, "nll"], along.mean(1).T, strict=True))
    )
    transfer = pd.DataFrame(
        [
            (*label.values(), task, *change)
            for (label, _), changes in zip(groups, without - whole, strict=True)
            for task, change in enumerate(changes)
        ],
        columns=["layer", "recruited_by", "units", "task", f"{metric}_change", "nll_change"],
    )
    ablation = ablation.groupby(["layer", "order", "kept"], sort=False, as_index=False).mean()
    return removal.rename_axis("task").reset_index(), ablation, transfer


def without_units(point: Sites, cut: Cut) -> Sites:
    point = dict(point)
    for hidden, units in cut.items():
        for name in (reader.weight for reader in hidden.readers if reader.weight in point):
            index = torch.tensor(units, dtype=torch.long, device=point[name].device)
            point[name] = hidden.by_unit(point[name]).index_fill(1, index, 0).view_as(point[name])
    return point


def _scores(
    model: NetworkModel, learner: Learner, task: Task, cuts: Sequence[Cut], draws: int
) -> tuple[str, np.ndarray]:
    """(cuts, 2): accuracy or RMSE, and NLL.

    Every cut sees the same draws, so that differences are exact.
    """
    posterior = gaussian_of(learner, task.head).split(model.layout([task]))[0]
    example = learner.predict(task[:1], draws=2)
    first = model.anatomy([task]).layers[0].weight
    count = draws if example.method == "sampled" else 1
    sums, densities = example.mean.new_tensor([0.0, -math.inf])
    for draw in range(count):
        point = posterior.mean
        if example.method == "sampled":
            with seeded(derive_seed(learner.seed, "ablation", draw)):
                point = {name: value[0] for name, value in posterior.sample(1).items()}
        parts = []
        theta = one_draw(point)
        for batch in task.batches(model.chunk_size(1)):
            hooks = {first: partial(_cached, [])}
            parts.append(
                torch.stack(
                    [
                        model.forward(without_units(point, c), batch.inputs, task.head, hooks)
                        for c in cuts
                    ]
                )
            )
        outputs = torch.cat(parts, 1)
        sums = sums + model.likelihood.moments(outputs, theta, task.y).mean
        densities = densities.logaddexp(
            model.likelihood.over(task.y).log_prob(outputs, theta, task.y)
        )
    mean = sums / count
    nll = math.log(count) - densities.double().mean(1)
    if example.probs is None:
        name = "rmse"
        score = (mean - task.y).double().square().flatten(1).mean(1).sqrt()
    else:
        # A categorical mean has an axis of classes, and a Bernoulli one has none.
        guess = mean.argmax(-1) if mean.dim() > task.y.dim() + 1 else mean > 0.5
        name = "accuracy"
        score = (guess == task.y).double().flatten(1).mean(1)
    return name, torch.stack([score, nll], 1).cpu().numpy()


def _cached(
    kept: list[Tensor], operation: Operation, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """No cut reaches the first layer, which is usually most of the work."""
    if not kept:
        kept.append(operation(x, weight, bias))
    return kept[0].clone()
