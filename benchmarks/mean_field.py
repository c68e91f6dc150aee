"""How the optimiser decides mean-field VCL's ELBO, pruning and accuracy on permuted MNIST.

Accuracy is on validation rows.
"""

import argparse
import warnings
from statistics import fmean

import pandas as pd
import torch

import bayes_cl as bcl

ROWS = {  # the prior sd, and the settings of VCL
    "plain": (1.0, {"start": "previous", "precondition": False, "lr": 0.005, "scale_lr": 0.04}),
    "scaled": (1.0, {"start": "previous", "lr": 0.02, "scale_lr": 0.04}),
    "scaled-slow": (1.0, {"start": "previous", "lr": 0.02, "scale_lr": 0.006}),
    "fresh": (1.0, {"start": "fresh", "lr": 0.01, "scale_lr": 0.04}),
    "fresh-slow": (1.0, {"start": "fresh", "lr": 0.01, "scale_lr": 0.006}),
    "narrow": (0.1, {"start": "previous", "lr": 0.02, "scale_lr": 0.006}),
}


def accuracy(learner, task):
    return 100 * float(
        (learner.predict(task.test_x).probs.argmax(1).cpu() == task.test_y).float().mean()
    )


def measure(row, stream, seed, options):
    prior_scale, settings = ROWS[row]
    model = bcl.Network(prior_scale=prior_scale).build(stream, seed, options.device)
    learner = bcl.Learner(model, bcl.VCL(epochs=options.epochs, **settings), seed=seed)
    history, fresh = [], []
    for task in stream:
        learner.update(task.x, task.y)
        history.append(learner.snapshot())
        fresh.append(accuracy(learner, task))
    first, *rest = (info.evidence for info in learner.history)
    active = bcl.pruning(history).counts().groupby("layer")["active"].last()
    return {
        "ELBO of task 1": first,
        "of the rest": fmean(rest),
        **active.add_prefix("active in layer "),
        "accuracy when learnt": fmean(fresh),
        "at the end": fmean(accuracy(learner, task) for task in stream),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"some of {', '.join(ROWS)}")
    parser.add_argument("--data-dir", help="where MNIST is")
    parser.add_argument("--tasks", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    stream = bcl.data.permuted_mnist(options.data_dir, options.tasks).validation(0.1)
    for row in options.rows:
        runs = pd.DataFrame([measure(row, stream, seed, options) for seed in range(options.seeds)])
        print(row, runs.agg(["mean", "sem"]).round(1).to_string(), sep="\n", flush=True)
