"""A row of `bayes-cl reproduce permuted-mnist-long`, several times faster, with each task's ELBO and pruning.

Only the likelihood's gradient is replaced, and it is checked against autograd before each fit. Needs g++ and AVX2.
"""

import argparse
import statistics
from pathlib import Path

import torch
from sparse_problem import SparseProblem

import bayes_cl as bcl
from bayes_cl.diagnostics.pruning.ablation import without_units
from bayes_cl.diagnostics.wiring import hidden_layers
from bayes_cl.experiments.own_models import build_model
from bayes_cl.experiments.presets import PRESETS
from bayes_cl.models import ModuleModel
from bayes_cl.models.prediction import predict
from bayes_cl.posteriors import Gaussian
from bayes_cl.task import Task

PRESET = PRESETS["permuted-mnist-long"]


def fit_guide(model, prior, tasks, start, plan):
    problem = SparseProblem(model, prior, tasks, start, plan, options.threads)
    problem.check()
    return problem.fit()


def accuracies(model, posterior, tasks):
    torch.manual_seed(0)
    guesses = [predict(model, posterior, Task(t.test_x, t.test_y), "sampled", None).probs.argmax(1) for t in tasks]
    scores = [100 * float((guess == task.test_y).float().mean()) for guess, task in zip(guesses, tasks, strict=True)]
    return f"{statistics.mean(scores):.2f} ({' '.join(f'{score:.1f}' for score in scores)})"


def without(posterior, cut):
    """The posterior with the outgoing weights of these units fixed at zero."""
    loc, variance = (without_units(moment, cut) for moment in (posterior.loc, posterior.variance))
    return Gaussian.from_diagonal(loc, {name: 1 / value.clamp_min(1e-20) for name, value in variance.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=PRESET.arms)
    parser.add_argument("--data-dir", help="where MNIST is")
    parser.add_argument("--out", type=Path, required=True, help="a folder of checkpoints, from which it goes on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    ModuleModel.fit_guide = fit_guide
    stream, arm = PRESET.stream(options.data_dir), PRESET.arms[options.row]
    arm = arm if isinstance(arm, bcl.Arm) else bcl.Arm(arm)
    model = build_model(arm.model or PRESET.model, stream, options.seed, "cpu")
    learner = bcl.Learner(model, arm.scheme, arm.coreset, options.seed)
    options.out.mkdir(parents=True, exist_ok=True)
    for count, task in enumerate(stream, 1):
        checkpoint = options.out / f"{options.row}-seed-{options.seed}-task-{count}.ckpt"
        if checkpoint.exists():
            learner = bcl.Learner.load(checkpoint, model)
        else:
            learner.update(task.x, task.y)
            learner.save(checkpoint)
        info = learner.history[-1]
        scores = accuracies(model, learner.carried, stream[:count])
        print(f"task {count}: {info.seconds:.0f} s, ELBO {info.evidence:.0f}, accuracy {scores}")
        units = bcl.pruning(learner)
        if count == 1:
            lower = hidden_layers(model, [learner.template(None)])[0]
            spare = {lower: units.final(lower.name).query("not active").index.to_numpy()}
        alone = accuracies(model, without(learner.carried, spare), stream[:1])
        print("  active units:", *units.counts()["active"])
        print(f"  the first task, on its own lower units: {alone}", flush=True)
    if arm.coreset:
        print(f"refined on the coreset: accuracy {accuracies(model, learner.posterior, stream)}")
