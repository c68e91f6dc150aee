"""Scores of a generative model: the likelihood of test rows, and a classifier's verdict on samples.

The model observes one site. If it has a deterministic site "pixels", the samples are those means,
as in Nguyen et al. (2018).
"""

from functools import lru_cache
from itertools import islice

import torch
from torch import Tensor, nn

from bayes_cl.continual import Learner
from bayes_cl.data.generative import ClassTask
from bayes_cl.engines.adam import Adam
from bayes_cl.randomness import seeded
from bayes_cl.task import Task, minibatches

SAMPLES = 200  # of each class after each task
IMPORTANCE_DRAWS = 100
_JUDGE_UNITS = 256
_JUDGE_EPOCHS = 4
_JUDGE_BATCH = 128


def score_class(
    learner: Learner, task: ClassTask, draws: int | None
) -> tuple[dict[str, float], str, str]:
    """The metrics, how they were predicted, and the first sample, with a byte a pixel in hex."""
    prediction = learner.predict(task.test_data, draws=draws or IMPORTANCE_DRAWS)
    log_prob, ess = prediction.importance(task.test_x)
    generated = learner.generate(SAMPLES, task.head, seed=0)
    samples = generated.get("pixels", generated[prediction.sites[-1]]).flatten(1).float().cpu()
    judge = _judge(task.train.inputs, task.train.targets)
    verdicts = judge(samples).log_softmax(1)
    on_test_rows = judge(task.test_x.flatten(1).float())
    figures = {
        "log_likelihood": log_prob.double().mean(),
        "ess": ess.mean(),
        "recognised": (verdicts.argmax(1) == task.label).float().mean(),
        "classifier_kl": -verdicts[:, task.label].mean(),
        "test_rows_recognised": (on_test_rows.argmax(1) == task.label).float().mean(),
    }
    picture = (255 * samples[0].clamp(0, 1)).round().byte().numpy().tobytes().hex()
    return {name: float(value) for name, value in figures.items()}, prediction.method, picture


@lru_cache(maxsize=1)
def _judge(images: Tensor, labels: Tensor) -> nn.Module:
    """A classifier of the real training rows, the same for every scheme and seed."""
    rows = Task(images.flatten(1).float(), labels)
    steps = max(400, _JUDGE_EPOCHS * len(rows) // _JUDGE_BATCH)
    with seeded(0), torch.enable_grad():
        hidden = nn.Linear(rows.x.shape[1], _JUDGE_UNITS)
        judge = nn.Sequential(hidden, nn.ReLU(), nn.Linear(_JUDGE_UNITS, int(labels.max()) + 1))
        adam = Adam(list(judge.parameters()), 0.003, steps)
        for [(batch, _)] in islice(minibatches([rows], _JUDGE_BATCH), steps):
            loss = nn.functional.cross_entropy(judge(batch.x), batch.y)
            adam.step(torch.autograd.grad(loss, adam.params))
    return judge.requires_grad_(False)
