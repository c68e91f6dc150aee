"""Label the digits that would tell the most about the weights, or else random ones.

It writes active_learning.png.
"""

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import bayes_cl as bcl

ROUNDS, ASKED, SEEDS = 12, 10, 3

digits = load_digits()
x, y = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)


def accuracies(by_information, seed):
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
    test, pool = order[:500], order[500:]
    model = bcl.from_module(nn.Linear(64, 10), bcl.likelihoods.Categorical(), prior_scale=1.0)
    learner = bcl.Learner(model, bcl.Laplace(), seed=seed, check=False)
    for _ in range(ROUNDS):
        if by_information and learner.history:
            information = learner.predict(x[pool], draws=200).mutual_information
            pool = pool[information.argsort(descending=True)]
        asked, pool = pool[:ASKED], pool[ASKED:]
        learner.update(x[asked], y[asked])
        yield bcl.metrics.accuracy(learner.predict(x[test], method="mean").probs, y[test])


figure = Figure(figsize=(5, 3), layout="constrained")
axis = figure.subplots()
for name, by_information in {"mutual information": True, "random": False}.items():
    mean = torch.tensor([[*accuracies(by_information, seed)] for seed in range(SEEDS)]).mean(0)
    axis.plot(ASKED * torch.arange(1, ROUNDS + 1), 100 * mean, label=name)
    print(f"{name}: {mean[-1]:.1%} with {ROUNDS * ASKED} labels")
axis.set(xlabel="labels", ylabel="test accuracy (%)")
axis.legend(frameon=False)
figure.savefig("active_learning.png", dpi=130)
