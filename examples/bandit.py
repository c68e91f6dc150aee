"""A contextual bandit: Thompson sampling against ε-greedy. It writes bandit.png.

The module has an output for each arm. The reward of an arm that was not played is NaN.
"""

import torch
from matplotlib.figure import Figure
from torch import nn

import bayes_cl as bcl

ARMS, FEATURES, NOISE = 8, 5, 0.5
ROUNDS, VISITORS, SEEDS = 150, 4, 3


def thompson(prediction):
    return prediction.sample(1, noise=False)[0].argmax(1)


def epsilon_greedy(prediction, epsilon=0.1):
    explores = torch.rand(VISITORS) < epsilon
    return torch.randint(ARMS, (VISITORS,)).where(explores, prediction.mean.argmax(1))


def regrets(policy, seed):
    torch.manual_seed(seed)
    truth, contexts = torch.randn(FEATURES, ARMS), torch.randn(ROUNDS, VISITORS, FEATURES)
    model = bcl.from_module(nn.Linear(FEATURES, ARMS), bcl.likelihoods.Gaussian(NOISE), 1.0)
    learner = bcl.Learner(model, bcl.Laplace(), seed=seed, check=False)
    for x in contexts:
        played = nn.functional.one_hot(policy(learner.predict(x)), ARMS).bool()
        expected = x @ truth
        learner.update(x, torch.normal(expected, NOISE).where(played, torch.nan))
        yield float(expected.amax(1).sum() - expected[played].sum())


figure = Figure(figsize=(5, 3), layout="constrained")
axis = figure.subplots()
for name, policy in {"Thompson sampling": thompson, "ε-greedy, ε = 0.1": epsilon_greedy}.items():
    mean = torch.tensor([[*regrets(policy, seed)] for seed in range(SEEDS)]).mean(0).cumsum(0)
    axis.plot(VISITORS * torch.arange(1, ROUNDS + 1), mean, label=name)
    print(f"{name}: a regret of {mean[-1]:.0f} after {ROUNDS * VISITORS} visitors")
axis.set(xlabel="visitors", ylabel="cumulative regret")
axis.legend(frameon=False)
figure.savefig("bandit.png", dpi=130)
