"""Four claims of Swaroop et al. (2019) about pruning in variational continual learning.

    python benchmarks/pruning_claims.py --data-dir DIR --out results/claims [RUN ...]

Each run saves a checkpoint after every task and goes on from those that it finds, so a second call
only analyses.
"""

import argparse
import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import nn

import bayes_cl as bcl
from bayes_cl.randomness import seeded

# The start of the authors' code, with four times its rate to make up for fewer epochs.
SPLIT = bcl.VCL(
    covariance="diagonal",
    epochs=100,
    batch_size=256,
    lr=0.02,
    scale_lr=0.02,
    samples=1,
    kl_weight=1.0,
    start="fresh",
    initial_variance=math.exp(-6),
    precondition=False,
    local=True,
)
PERMUTED = replace(SPLIT, epochs=50, batch_size=512)
WARM = replace(PERMUTED, epochs=20, start="previous", precondition=True)
CORESET = bcl.coresets.Random(
    40, refine="head", scheme=replace(SPLIT, start="previous", lr=0.005, scale_lr=0.005)
)
LAPLACE = bcl.Laplace(
    covariance="diagonal", epochs=20, batch_size=256, lr=0.003, curvature_weight=1.0
)


class Run(NamedTuple):
    data: str
    tasks: int
    scheme: object
    later: object = None  # the scheme from the second task on, if it differs
    coreset: object = None


RUNS = {
    "split": Run("split-mnist", 5, SPLIT),
    "split-coreset": Run("split-mnist", 3, SPLIT, coreset=CORESET),
    "split-laplace": Run("split-mnist", 5, LAPLACE),
    "permuted": Run("permuted-mnist", 3, PERMUTED),
    "permuted-warm": Run("permuted-mnist", 5, PERMUTED, later=WARM),
}


def make_model(data):
    with seeded(0):
        if data == "split-mnist":
            net = bcl.MultiHead(
                nn.Sequential(nn.Linear(784, 200), nn.ReLU()), lambda: nn.Linear(200, 2)
            )
        else:
            net = nn.Sequential(
                nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10)
            )
    return bcl.from_module(net, bcl.likelihoods.Categorical(), prior_scale=1.0)


def train(name, stream, folder):
    run = RUNS[name]
    model = make_model(run.data)
    learner = bcl.Learner(model, run.scheme, run.coreset, seed=0)
    history = []
    for index, task in enumerate(stream):
        path = folder / f"{name}-{index}.safetensors"
        if not path.exists():
            learner.update(task.x, task.y, head=task.head)
            learner.save(path)
        learner = bcl.Learner.load(path, model, run.later or run.scheme, run.coreset)
        history.append(learner.snapshot())
    return history


def analyse(name, history, stream):
    result = bcl.pruning(
        history, stream, threshold=0.02, snr=1.0, draws=20 if name.startswith("split") else 4
    )
    counts = result.counts()
    by_kl = (
        result.units.assign(over=result.units["kl"] > 0.02)
        .groupby(["layer", "after_task"])["over"]
        .sum()
    )
    print(f"\n== {name}\n{result.summary}")
    print(
        counts.join(by_kl.rename("by KL alone"), on=["layer", "after_task"]).to_string(index=False)
    )
    print(result.sensitivity().T.to_string())
    print(result.removal.round(4).to_string(index=False))
    print(
        result.transfer.pivot(
            index=["layer", "recruited_by"], columns="task", values="accuracy_change"
        ).round(4)
    )
    print(
        result.ablation.pivot(index=["layer", "kept"], columns="order", values="accuracy").round(4)
    )
    for layer in result.layers:
        print(f"medians in layer {layer}:")
        print(
            result.final(layer)
            .groupby("active")[["kl", "outgoing_mass", "outgoing_snr"]]
            .median()
            .round(3)
        )
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=f"some of {', '.join(RUNS)}")
    parser.add_argument("--data-dir", help="where MNIST is")
    parser.add_argument("--tasks", type=int, help="how many, in place of each run's own number")
    parser.add_argument("--out", type=Path, default=Path("results/claims"))
    options = parser.parse_args()
    for name in options.runs:
        stream = bcl.data.load(
            RUNS[name].data, options.data_dir, tasks=options.tasks or RUNS[name].tasks
        )
        result = analyse(name, train(name, stream, options.out), stream)
        if name == "split":
            bcl.plots.incoming(result).savefig(options.out / "pruning.png", dpi=110)
