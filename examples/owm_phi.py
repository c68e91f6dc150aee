"""OWM row by row: Φ gains aaᵀ, and Sherman–Morrison on its inverse gives the next posterior."""

import torch
from torch import nn

import bayes_cl as bcl

ALPHA = 0.5

torch.manual_seed(0)
x = torch.randn(8, 2, dtype=torch.float64)
y = 2 * x[:, 0] - x[:, 1] + 0.1 * torch.randn(8)

model = bcl.from_module(nn.Linear(2, 1, bias=False).double(), bcl.likelihoods.Gaussian(0.1))
learner = bcl.Learner(model, bcl.OWM(alpha=ALPHA))

p = torch.eye(2, dtype=torch.float64) / ALPHA  # Φ⁻¹ before any row
w = torch.zeros(2, dtype=torch.float64)
for row, (a, target) in enumerate(zip(x, y, strict=True)):
    p = p - torch.outer(p @ a, p @ a) / (1 + a @ p @ a)
    w = w + p @ a * (target - a @ w)  # a gradient step, preconditioned by Φ⁻¹

    learner.update(a[None], target[None])
    torch.testing.assert_close(learner.phi().inverse(), p)
    torch.testing.assert_close(learner.posterior.mean["weight"][0], w)
    print(f"row {row}: w = {w.numpy().round(2)}, free capacity {ALPHA * p.trace() / 2:.2f}")
