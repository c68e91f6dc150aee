"""Knowing a batch again, as when a job is run twice, by a digest that gives no row away."""

import hashlib

import torch
from torch import Tensor

from bayes_cl.errors import Doubt
from bayes_cl.task import Task

REPEAT = "repeated batch"
_LEAST_ROWS = 8
_LEAST_VALUES = 16  # a batch with fewer might be guessed from its digest, or recur by chance
_MOST_ROWS = 4096
_LUCK = -30.0  # the score below which the same outcomes do not come twice by chance


def no_digests() -> Tensor:
    """(n, 2): an update's number, and its batch's digest."""
    return torch.zeros(0, 2, dtype=torch.long)


def noted(
    digests: Tensor, task: Task, update: int, score: float | None
) -> tuple[Tensor, tuple[Doubt, ...]]:
    """The digests with this batch's, and a warning if it was among them."""
    if len(task) < _LEAST_ROWS:
        return digests, ()
    first = task.peek(_MOST_ROWS)
    telling = first.rows if score is not None and score < _LUCK else first.outcomes
    if not any(len(one.flatten()[:1024].unique()) >= _LEAST_VALUES for one in telling.values()):
        return digests, ()
    digest = hashlib.sha256(repr((task.head, len(task))).encode())
    for name in sorted(first.rows):
        digest.update(first.rows[name].double().numpy(force=True).tobytes())
    own = torch.tensor([[update, int.from_bytes(digest.digest()[:7], "big")]])
    return joined(digests, own)


def joined(digests: Tensor, more: Tensor) -> tuple[Tensor, tuple[Doubt, ...]]:
    digests, more = digests.cpu(), more.cpu()
    doubts = []
    for update, digest in more[torch.isin(more[:, 1], digests[:, 1])].tolist():
        text = (
            f"the batch of update {update} is the same as that of update "
            f"{int(digests[digests[:, 1] == digest][0, 0])}, and now counts twice; if it was given "
            f"again by mistake, call learner.retract({update})"
        )
        doubts.append(Doubt(text, REPEAT))
    return torch.cat([digests, more]), tuple(doubts)
