"""Can one output answer ten questions about a digit, if it is told only which one is asked?

This is the context-dependent processing of Zeng et al. (2019). `bayes-cl reproduce owm-context`
uses all the images, and 4,000 units in each row. To be quick, this takes 500 images, and gives the
two rows without context 1,000 units.
"""

import torch
from torch import nn

import bayes_cl as bcl
from bayes_cl.data.images import digits
from bayes_cl.data.questions import QUESTIONS

(x, digit), (test_x, test_digit) = digits()
x = x[:500]
digit = digit[:500]


def accuracy(network, contexts, heads=False):
    """Learn the questions in turn, and then ask them all."""
    learner = bcl.Learner(bcl.from_module(network, bcl.likelihoods.Bernoulli()), bcl.OWM())
    questions = [
        (torch.tensor(yes), c, name if heads else None)
        for (name, yes), c in zip(QUESTIONS.items(), contexts, strict=True)
    ]
    for yes, c, head in questions:
        learner.update(x, torch.isin(digit, yes), head, c=c.expand(len(x), -1))
    right = [
        (learner.predict(test_x, head, c=c.expand(len(test_x), -1)).mean > 0.5)
        == torch.isin(test_digit, yes)
        for yes, c, head in questions
    ]
    return torch.stack(right).float().mean()


def gate(units):
    return bcl.features.RandomContext(64, 10, units, seed=0)


distinct, alike = torch.eye(10), torch.ones(10, 10)
with_heads = bcl.MultiHead(gate(1000), lambda: nn.Linear(1000, 1))
print(f"context     {accuracy(nn.Sequential(gate(4000), nn.Linear(4000, 1)), distinct):.1%}")
print(f"ten heads   {accuracy(with_heads, alike, heads=True):.1%}")
print(f"no context  {accuracy(nn.Sequential(gate(1000), nn.Linear(1000, 1)), alike):.1%}")
