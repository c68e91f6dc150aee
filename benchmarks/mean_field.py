"""How the optimiser decides mean-field VCL's ELBO, pruning and accuracy on permuted MNIST.

Accuracy is on validation rows.
"""

import argparse
import statistics
import warnings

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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"some of {', '.join(ROWS)}")
    parser.add_argument("--data-dir", help="where MNIST is")
    parser.add_argument("--tasks", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    stream = bcl.data.permuted_mnist(options.data_dir, options.tasks).validation(0.1)
    for row in options.rows:
        prior_scale, settings = ROWS[row]
        model = bcl.Network(prior_scale=prior_scale).build(stream, device=options.device)
        learner = bcl.Learner(model, bcl.VCL(epochs=options.epochs, **settings))
        history, fresh = [], []
        for task in stream:
            learner.update(task.x, task.y)
            history.append(learner.snapshot())
            fresh.append(accuracy(learner, task))
        elbos = [info.evidence for info in learner.history]
        print(
            f"{row}: accuracy {statistics.mean(fresh):.1f} when learnt and "
            f"{statistics.mean(accuracy(learner, task) for task in stream):.1f} at the end; "
            f"ELBO {elbos[0]:.0f} on the first task and "
            f"{statistics.mean(elbos[1:]):.0f} on the others"
        )
        counts = bcl.pruning(history).counts()
        print(counts.pivot(index="layer", columns="after_task", values="active"), flush=True)
