"""Ten yes-or-no questions about a handwritten digit, one after another, on the same images."""

import torch
from torch import Tensor

from bayes_cl.data import images
from bayes_cl.data.stream import Stream, StreamTask, View

# The digits for which the answer is yes.
QUESTIONS = {
    "odd": (1, 3, 5, 7, 9),
    "over 4": (5, 6, 7, 8, 9),
    "prime": (2, 3, 5, 7),
    "a multiple of 3": (0, 3, 6, 9),
    "a square": (0, 1, 4, 9),
    "a power of 2": (1, 2, 4, 8),
    "a Fibonacci number": (0, 1, 2, 3, 5, 8),
    "from 3 to 7": (3, 4, 5, 6, 7),
    "a divisor of 6": (1, 2, 3, 6),
    "has a loop": (0, 6, 8, 9),
}


def digit_questions(heads: bool = False) -> Stream:
    """A row is an image's 64 pixels and then the question, one-hot. It may have a head too."""
    parts = images.digits()

    def asked(index: int, yes: tuple[int, ...], x: Tensor, digits: Tensor) -> View:
        context = torch.eye(len(QUESTIONS))[index].expand(len(x), -1)
        answers = torch.isin(digits, torch.tensor(yes)).long()
        return View(torch.cat([x, context], 1), answers, torch.arange(len(x)))

    tasks = []
    for index, (name, yes) in enumerate(QUESTIONS.items()):
        train, test = (asked(index, yes, *part) for part in parts)
        tasks.append(StreamTask(name, train, test, 2, index if heads else None))
    return Stream("digit-questions", tuple(tasks), "task" if heads else "domain")
